"""Times hp-opt on Llama-3-8B's shape, for a small mesh and for large ones.

usage: ./dev bench compile_time
"""

import subprocess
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


def seconds_of(*command):
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return time.perf_counter() - start


def main():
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


if __name__ == "__main__":
    main()
