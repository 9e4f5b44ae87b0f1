"""Times the mHC boundary beside torch.compile, and what mHC adds to a step of hp-run.

Run it on an idle machine. docs/mhc.md has the method.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from compare import BASELINE_ENVIRONMENT, best_seconds, describe_machine, run
from decoder import Config, LanguageModel, next_token_batch
from hyperplan import mhc_boundary
from mhc_model import MhcLanguageModel

BOUNDARIES = ((1024, 4096, torch.bfloat16), (1024, 256, torch.float32))
CONFIG = Config(
    vocabulary=2048, context=128, layers=4, width=256, mlp_width=768, heads=4, key_heads=2
)


def plain_boundary(y, x, pre, post, mix, phi, alpha, bias, gain, eps=1e-6):
    new_x = (mix.mT @ x.float() + post[..., None] * y[..., None, :]).to(x.dtype)
    flat = new_x.float().flatten(-2)
    z = F.linear(flat, phi) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)
    groups = zip(alpha, z.split([4, 4, 16], -1), bias.split([4, 4, 16]), strict=True)
    of_pre, of_post, of_mix = (scale * part + shift for scale, part, shift in groups)
    mix = of_mix.unflatten(-1, (4, 4)).softmax(-1) + eps
    for step in range(1, 40):
        mix = mix / (mix.sum(-2 if step % 2 else -1, keepdim=True) + eps)
    block_input = F.rms_norm((pre[..., None] * new_x).sum(-2), gain.shape, gain, eps)
    return new_x, of_pre.sigmoid() + eps, 2 * of_post.sigmoid(), mix, block_input.to(x.dtype)


def time_boundary(tokens, width, dtype, rounds):
    torch.manual_seed(0)
    y, x = torch.randn(tokens, width, dtype=dtype), torch.randn(tokens, 4, width, dtype=dtype)
    coefficients = torch.rand(tokens, 4), torch.rand(tokens, 4), torch.rand(tokens, 4, 4)
    mapping = torch.randn(24, 4 * width) / (4 * width) ** 0.5, torch.rand(3), torch.randn(24)
    inputs = [t.requires_grad_() for t in (y, x, *coefficients, *mapping, torch.rand(width))]
    upstream = [torch.randn_like(tensor) for tensor in (x, *coefficients, y)]

    def both_ways(boundary):
        outputs = boundary(*inputs)
        return [*outputs, *torch.autograd.grad(outputs, inputs, upstream)]

    def milliseconds(boundary):
        start = time.perf_counter()
        both_ways(boundary)
        return 1000 * (time.perf_counter() - start)

    sides = mhc_boundary, torch.compile(plain_boundary, dynamic=False)
    for index, (got, want) in enumerate(zip(*map(both_ways, sides), strict=True)):
        error = (got.double() - want.double()).norm() / want.double().norm()
        if not error < 1e-2:
            sys.exit(f"error: result {index} differs from torch.compile's by {error:.1e}")
    times = [[milliseconds(side) for side in sides] for _ in range(4 * rounds)]
    ours, theirs = map(min, zip(*times, strict=True))
    print(
        f"boundary, {tokens} tokens of width {width}, {str(dtype).removeprefix('torch.')}: "
        f"{ours:.1f} ms; torch.compile {theirs:.1f} ms, {theirs / ours:.2f}x"
    )


def workload(model):
    torch.manual_seed(0)
    rows = torch.randint(CONFIG.vocabulary, (8, CONFIG.context + 1))
    return model(CONFIG), next_token_batch(rows)


def four_streams():
    return workload(MhcLanguageModel)


def one_stream():
    return workload(LanguageModel)


def time_steps(folder, rounds):
    data, metrics = folder / "data.safetensors", folder / "metrics.jsonl"
    save_file(one_stream()[1], data)
    runs = {folder / function.__name__: [] for function in (four_streams, one_stream)}
    for export in runs:
        run("hp-export", f"{__file__}:{export.name}", "-o", export)
        run("hp-opt", export, "--mesh", "dp=1", "-o", export / "model.plan")
    # Many short runs in turn, because a machine's speed drifts by more than the difference.
    for _ in range(5 * rounds):
        for export, results in runs.items():
            flags = "--weights", export, "--data", data, "--steps", 5, "--metrics", metrics
            run("hp-run", export / "model.plan", *flags)
            results.append([json.loads(line) for line in metrics.read_text().splitlines()])
            metrics.unlink()
    four, one = ([best_seconds([steps]) for steps in results] for results in runs.values())
    ratio = statistics.median(ours / base for ours, base in zip(four, one, strict=True))
    print(f"hp-run step: {1000 * statistics.median(one):.0f} ms without mHC, {ratio - 1:+.1%} with")


def main():
    parser = argparse.ArgumentParser(prog="./dev bench mhc", description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=3, help="scales the number of runs; default: 3"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    # glibc reads its settings when the process starts.
    if not BASELINE_ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | BASELINE_ENVIRONMENT)

    print(describe_machine())
    for size in BOUNDARIES:
        time_boundary(*size, args.rounds)
    with tempfile.TemporaryDirectory() as folder:
        time_steps(Path(folder), args.rounds)


if __name__ == "__main__":
    main()
