"""./dev's set-up, in a copy of the scripts, with a stand-in for the conda client."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
SYSTEM_TOOLS = ["bash", "cat", "dirname", "flock", "mkdir", "nproc", "readlink", "rm", "sed"]
CLIENT = """#!/usr/bin/env bash
while [[ $1 != --prefix ]]; do shift; done
[[ ! -e $2 ]] || exit 2
mkdir "$2"
echo installing >>"$HOME/installations"
echo "the client's chatter"
[[ ! -e $HOME/interrupt ]]
"""


class Machine:
    def __init__(self, home):
        self.home, self.clone = home, home / "a clone"
        shutil.copytree(ROOT / "tools/dev", self.clone / "tools/dev")
        shutil.copy(ROOT / "dev", self.clone)
        self.want("dependencies: [cmake]\n")
        (home / "bin").mkdir()
        for tool in SYSTEM_TOOLS:
            (home / "bin" / tool).symlink_to(shutil.which(tool))

    def want(self, text):
        (self.clone / "environment.yml").write_text(text)

    def add_client(self, name="micromamba"):
        (self.home / "bin" / name).write_text(CLIENT)
        (self.home / "bin" / name).chmod(0o755)

    def dev(self, *words):
        return subprocess.run(
            [self.clone / "dev", *words],
            env={"HOME": self.home, "PATH": self.home / "bin"},
            cwd=self.home,
            capture_output=True,
            text=True,
            check=False,
        )

    def enter(self):
        return self.dev("env", "bash", "-c", 'echo "$CONDA_PREFIX in $PWD"')

    def installations(self):
        return len((self.home / "installations").read_text().splitlines())


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("command", ["demo", "test"])
def test_says_how_to_get_a_client(machine, command):
    result = machine.dev(command)
    assert result.returncode == 1
    assert "Install micromamba" in result.stderr


@pytest.mark.parametrize("client", ["micromamba", "mamba", "conda"])
def test_installs_once_and_keeps_standard_output_clean(machine, client):
    machine.add_client(client)
    for _ in range(2):
        assert machine.enter().stdout == f"{machine.home}/.cache/hyperplan/env in {machine.home}\n"
    assert machine.installations() == 1


def test_installs_again_for_new_packages_but_not_for_comments(machine):
    machine.add_client()
    machine.enter()
    machine.want("# The tools.\ndependencies: [cmake]  # builds\n")
    machine.enter()
    assert machine.installations() == 1
    machine.want("dependencies: [cmake, ninja]\n")
    assert machine.enter().returncode == 0
    assert machine.installations() == 2


def test_recovers_from_an_interrupted_installation(machine):
    machine.add_client()
    (machine.home / "interrupt").touch()
    result = machine.enter()
    assert (result.returncode, result.stdout) == (1, "")
    (machine.home / "interrupt").unlink()
    assert machine.enter().returncode == 0
    assert machine.installations() == 2


@pytest.mark.parametrize("words", [["tset"], ["exec"], ["demo", "now"]])
def test_refuses_wrong_commands_before_any_set_up(machine, words):
    result = machine.dev(*words)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ./dev")


def test_help_needs_no_set_up(machine):
    assert "exec CMD" in machine.dev("help").stdout
