"""Two hosts on one machine, between which ranks can talk only over TCP."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from run_harness import call

# UCX tells machines apart by their boot id, and reads their interfaces from /sys.
BECOME_A_HOST = """
set -e
mount -t sysfs sysfs /sys
cat /proc/sys/kernel/random/uuid >"$1"
mount --bind "$1" /proc/sys/kernel/random/boot_id
basename "$1" | xargs hostname
echo ready
exec cat
"""


@dataclass
class Host:
    address: str
    # The words before a command that run it on this host.
    shell: list
    # A process on this host, and the interface that leads to the other.
    pid: int
    interface: str

    def bytes_sent(self):
        for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines():
            name, _, counts = line.partition(":")
            if name.strip() == self.interface:
                return int(counts.split()[8])
        raise LookupError(self.interface)


class NoNamespacesError(Exception):
    pass


def on_loopback():
    shell = ["env", "UCX_TLS=tcp,self", "UCX_NET_DEVICES=lo"]
    return [Host("127.0.0.1", shell, os.getpid(), "lo")] * 2


def entering(pid, *namespaces):
    return ["nsenter", f"--target={pid}", "--user", "--preserve-credentials", *namespaces]


def make_host(stack, folder, number, prefix):
    """Its namespaces have no names, and vanish with this process's end of a pipe."""
    spaces = ["--net", "--mount", "--uts", "--ipc"]
    command = [*prefix, *spaces, "sh", "-c", BECOME_A_HOST, "sh", folder / f"host{number}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    if (said := holder.stdout.readline()) != "ready\n":
        raise NoNamespacesError(said)
    return Host(f"192.0.2.{number}", entering(holder.pid, *spaces), holder.pid, "eth0")


def configure(host, *commands):
    for command in commands:
        if (done := call([*host.shell, "ip", *command.split()])).returncode:
            raise NoNamespacesError(done.stderr)


def in_namespaces(stack, folder):
    """A cable joins them to each other, and to nothing else."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        raise NoNamespacesError(f"there is no {missing[0]}")
    first = make_host(stack, folder, 1, ["unshare", "--map-root-user"])
    second = make_host(stack, folder, 2, [*entering(first.pid), "unshare"])
    configure(first, f"link add eth0 type veth peer name eth0 netns {second.pid}")
    for host in (first, second):
        configure(
            host, f"addr add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up"
        )
    return [first, second]


@contextmanager
def two_hosts(folder):
    with ExitStack() as stack:
        try:
            hosts = in_namespaces(stack, folder)
        except NoNamespacesError as obstacle:
            print(f"The hosts share the loopback interface: {obstacle}")
            hosts = on_loopback()
        yield hosts
