"""Times hyperplan.mhc_boundary beside a copy on the GPU, and torch.compile of its formula."""

import argparse
import itertools
import statistics
import sys

import torch
from formula import both_ways, plain_boundary, random_problem

from hyperplan import mhc_boundary

# The rows of a token that must be read or written. Forward, that is y, x, new_x and block_input.
# Backward, it is y, x and the gradients of all four.
FORWARD_ROWS, BACKWARD_ROWS = 10, 15


def milliseconds(work, repeats=30):
    """The median time on the GPU, of calls that follow each other without a pause."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        work()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))


def replayed(work):
    """The same work as a CUDA graph, which leaves Python's overhead out."""
    for _ in range(3):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def copy_bytes_per_millisecond():
    source = torch.randn(1 << 29, device="cuda")
    target = torch.empty_like(source)
    # A graph would make the copy slower, and the comparison flattering.
    return 2 * source.nbytes / milliseconds(lambda: target.copy_(source))


def warm_up(compiled, tokens, width, dtype):
    both_ways(compiled, *random_problem(tokens, width, getattr(torch, dtype)))
    torch.cuda.empty_cache()


def report(tokens, width, dtype, copy_rate, compiled):
    inputs, upstream = random_problem(tokens, width, getattr(torch, dtype))
    forward = milliseconds(replayed(lambda: mhc_boundary(*inputs)))
    total = milliseconds(replayed(lambda: both_ways(mhc_boundary, inputs, upstream)))
    share = (FORWARD_ROWS + BACKWARD_ROWS) * inputs[0].nbytes / total / copy_rate
    print(
        f"{tokens} x {width} {dtype}: forward {forward:.3f} ms, both ways {total:.3f} ms, "
        f"{share:.0%} of the copy's bandwidth"
    )
    if compiled:
        theirs = milliseconds(replayed(lambda: both_ways(compiled, inputs, upstream)))
        print(f"  torch.compile takes {theirs:.3f} ms, {theirs / total:.2f}x as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768])
    parser.add_argument("--width", type=int, nargs="+", default=[7168])
    parser.add_argument("--dtype", nargs="+", choices=["bfloat16", "float32"], default=["bfloat16"])
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--wait", action="store_true", help="time only once stdin has ended")
    args = parser.parse_args()

    sizes = list(itertools.product(args.tokens, args.width, args.dtype))
    compiled = torch.compile(plain_boundary, fullgraph=True, dynamic=False)
    if args.wait:
        if not args.no_compile:
            warm_up(compiled, *sizes[0])
        sys.stdin.read()
    copy_rate = copy_bytes_per_millisecond()
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: "
        f"a copy reads and writes {copy_rate / 1e6:.0f} GB/s"
    )
    for size in sizes:
        report(*size, copy_rate, None if args.no_compile else compiled)


if __name__ == "__main__":
    main()
