"""Times a bfloat16 Llama step in hp-run, eager PyTorch and torch.compile, and checks they agree.

docs/gpu-tests.md has the method.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from places import INPUTS, RUNNER
from tensor_files import write_tensors

from decoder import Config, LanguageModel, next_token_batch

AIM = 1.1
UNTIMED_STEPS, TIMED_STEPS = 3, 10
LEARNING_RATE = 1e-4
LOSS_TOLERANCE, NORM_TOLERANCE = 1e-2, 3e-2
PROFILE_ROWS = 16


class Baseline:
    """Mixed precision as FSDP2 does it: a bfloat16 model, which follows float32 master weights."""

    def __init__(self, config, rows, device):
        torch.manual_seed(0)
        with torch.device(device):
            self.model = LanguageModel(config).bfloat16()
            self.batch = next_token_batch(
                torch.randint(config.vocabulary, (rows, config.context + 1))
            )
        self.start = {name: p.detach().clone() for name, p in self.model.named_parameters()}
        eager = [*self.model.layers, self.loss]
        compiled = [torch.compile(part, fullgraph=True, dynamic=False) for part in eager]
        self.parts = {"eager PyTorch": eager, "torch.compile": compiled}

    def loss(self, x):
        logits = self.model.head(self.model.norm(x))
        return F.cross_entropy(logits.float().flatten(0, 1), self.batch["labels"].flatten())

    def gradients(self, mode):
        x = self.model.embedding(self.batch["input_ids"])
        for part in self.parts[mode]:
            x = part(x)
        return x.detach(), list(torch.autograd.grad(x, list(self.model.parameters())))

    def train(self, mode):
        """The mean time of a step, the losses, and the first gradient norm."""
        weights = [parameter.detach() for parameter in self.model.parameters()]
        torch._foreach_copy_(weights, list(self.start.values()))
        masters = [weight.float() for weight in weights]
        for master in masters:
            master.grad = torch.empty_like(master)
        wide = [master.grad for master in masters]
        optimizer = torch.optim.AdamW(masters, lr=LEARNING_RATE, fused=True)

        def step():
            loss, narrow = self.gradients(mode)
            torch._foreach_copy_(wide, narrow)
            optimizer.step()
            torch._foreach_copy_(weights, masters)
            return loss

        def clock():
            weights[-1].flatten()[0].item()  # waits for the device
            return time.perf_counter()

        losses = [step()]
        norm = math.hypot(*(gradient.norm().item() for gradient in wide))
        losses += [step() for _ in range(UNTIMED_STEPS - 1)]
        start = clock()
        losses += [step() for _ in range(TIMED_STEPS)]
        return (clock() - start) / TIMED_STEPS, [loss.item() for loss in losses], norm


def run_plan(runner, folder, *flags):
    command = [runner, INPUTS / "benchmark.plan", "--weights=weights", "--data=data", *flags]
    command += [f"--lr={LEARNING_RATE}", "--metrics=metrics"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{done.stderr}error: hp-run ended with status {done.returncode}")
    return [json.loads(line) for line in (folder / "metrics").read_text().splitlines()]


def train_by_plan(runner, folder):
    rows = run_plan(runner, folder, f"--steps={UNTIMED_STEPS + TIMED_STEPS}")
    seconds = statistics.mean(row["seconds"] for row in rows[UNTIMED_STEPS:])
    print(f"hp-run's peak is {rows[-1]['peak_bytes'] / 2**30:.1f} GiB")
    return seconds, [row["loss"] or math.nan for row in rows], rows[0]["grad_norm"]


def show(name, result, flops):
    seconds, losses, norm = result
    print(
        f"{name}: {seconds * 1e3:.2f} ms, {flops / seconds / 1e12:.0f} TFLOP/s; loss from "
        f"{losses[0]:.4f} to {losses[-1]:.4f}, first gradient norm {norm:.4f}"
    )
    return result


def show_profile(runner, folder):
    run_plan(runner, folder, f"--steps={UNTIMED_STEPS + 1}", "--trace=trace")
    events = json.loads((folder / "trace").read_text())["traceEvents"]
    last = max((e for e in events if e.get("cat") == "step"), key=lambda event: event["ts"])
    ops = [e for e in events if e.get("cat") == "op" and e["ts"] >= last["ts"]]
    calls, times = Counter(op["name"] for op in ops), Counter()
    for op in ops:
        times[op["name"]] += op["dur"] / 1e3
    print(f"a traced step takes {last['dur'] / 1e3:.2f} ms, {times.total():.2f} of them in ops:")
    for name, milliseconds in times.most_common(PROFILE_ROWS):
        print(f"{milliseconds:8.2f} ms {calls[name]:4} x {name}")


def disagreements(ours, baselines):
    _, losses, norm = ours
    for mode, (_, their_losses, their_norm) in baselines.items():
        if not math.isclose(norm, their_norm, rel_tol=NORM_TOLERANCE):
            yield f"error: the first gradient norm is {norm}, but {their_norm} in {mode}"
        for step, (loss, theirs) in enumerate(zip(losses, their_losses, strict=True), start=1):
            if not math.isclose(loss, theirs, rel_tol=LOSS_TOLERANCE):
                yield f"error: the loss of step {step} is {loss}, but {theirs} in {mode}"
                break


def time_pytorch(facts, folder, waits):
    """Leaves the weights and the data in `folder`."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    baseline = Baseline(Config(**facts["config"]), facts["rows"], device)
    write_tensors(baseline.start, folder / "weights")
    write_tensors(baseline.batch, folder / "data")
    print(
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, PyTorch "
        f"{torch.__version__}: {sum(map(torch.numel, baseline.start.values())) / 1e6:.0f} M "
        f"parameters, {baseline.batch['labels'].numel()} tokens"
    )
    try:
        baseline.gradients("torch.compile")
    except Exception as failure:  # The other two figures are still worth having.
        print(f"error: torch.compile failed: {str(failure)[:500]}")
        del baseline.parts["torch.compile"]
    torch.cuda.empty_cache()
    if waits:
        sys.stdin.read()
    return {mode: show(mode, baseline.train(mode), facts["flops"]) for mode in baseline.parts}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runner", type=Path, default=RUNNER, help="the hp-run to time")
    parser.add_argument("--wait", action="store_true", help="time only once stdin has ended")
    args = parser.parse_args()
    facts, runner = json.loads((INPUTS / "benchmark.json").read_text()), args.runner.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        baselines = time_pytorch(facts, folder, args.wait)
        torch.cuda.empty_cache()
        ours = show("hp-run", train_by_plan(runner, folder), facts["flops"])
        fastest = min(baselines, key=lambda mode: baselines[mode][0])
        ratio = baselines[fastest][0] / ours[0]
        print(f"hp-run is {ratio:.3f}x as fast as {fastest}; the aim is {AIM}x")
        errors = list(disagreements(ours, baselines))
        print("\n".join(errors) or "the losses and the gradient norms agree")
        show_profile(runner, folder)
    sys.exit(bool(errors) or "torch.compile" not in baselines)


if __name__ == "__main__":
    main()
