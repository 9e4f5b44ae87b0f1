"""Times the export and compilation of GPT-2 beside torch.compile's cold start, and hp-opt on
Llama-3-8B's shape, for a small mesh and for large ones.

usage: ./dev bench compile_time [gpt2] [llama]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import LlamaConfig

MESHES = (
    "tp=8",
    "fsdp=2,tp=4",
    "fsdp=128,tp=8",
    "fsdp=2048,tp=8",
    "pp=8,fsdp=16,tp=8 --microbatches 64",
)
BATCH, LENGTH, ROUNDS = 2048, 8192, 12
HERE = Path(__file__).resolve().parent
# Prints how much longer the first forward and backward take than the second.
COLD_START = """
import time
from workloads import gpt2

model, batch = gpt2()
times = [time.perf_counter()]
model.compile()
for _ in range(2):
    model(**batch).loss.backward()
    times.append(time.perf_counter())
print((times[1] - times[0]) - (times[2] - times[1]))
"""


def seconds_of(*command):
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return time.perf_counter() - start


def time_gpt2():
    with tempfile.TemporaryDirectory() as name:
        export, plan, cache = (Path(name) / part for part in ("export", "model.plan", "cache"))
        exporting = seconds_of("hp-export", f"{HERE / 'workloads.py'}:gpt2", "-o", export)
        compiling = seconds_of("hp-opt", export, "--mesh", "fsdp=2", "-o", plan)
        # Precompiled headers go to the temporary folder, whatever the cache's is.
        cache.mkdir()
        empty = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TMPDIR": str(cache)}
        command = [sys.executable, "-c", COLD_START]
        cold = float(subprocess.check_output(command, cwd=HERE, env=os.environ | empty).split()[-1])
    print(f"gpt2: hp-export {exporting:.1f} s, hp-opt --mesh fsdp=2 {compiling:.1f} s")
    print(f"gpt2: torch.compile {cold:.1f} s; ratio {(exporting + compiling) / cold:.2f}")


def time_llama():
    with tempfile.TemporaryDirectory() as name:
        config, export, plan = (Path(name) / part for part in ("config", "export", "model.plan"))
        LlamaConfig(
            architectures=["LlamaForCausalLM"],
            intermediate_size=14336,
            vocab_size=128256,
            num_key_value_heads=8,
            max_position_embeddings=LENGTH,
        ).save_pretrained(config)
        shape = ("--batch", BATCH, "--seq-len", LENGTH)
        exporting = seconds_of("hp-export", config, "--no-weights", *shape, "-o", export)
        print(f"hp-export: {exporting:.1f} s")
        times = {mesh: [] for mesh in MESHES}
        for _ in range(ROUNDS):
            for mesh, runs in times.items():
                runs.append(seconds_of("hp-opt", export, "--mesh", *mesh.split(), "-o", plan))
    for mesh, runs in times.items():
        print(f"hp-opt --mesh {mesh}: {min(runs):.2f} s")


def main():
    parts = {"gpt2": time_gpt2, "llama": time_llama}
    parser = argparse.ArgumentParser(prog="./dev bench compile_time")
    parser.add_argument("models", nargs="*", choices=parts, help="default: both")
    for model in parser.parse_args().models or parts:
        parts[model]()


if __name__ == "__main__":
    main()
