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
# The plan without generated kernels goes first, so that a fault in one costs no other figure.
PLANS = {"hp-run without fusion": "unfused.plan", "hp-run": "fused.plan"}
RUN_SECONDS = 60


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


def run_plan(runner, plan, folder, *flags):
    """Its standard output and error."""
    command = [runner, INPUTS / plan, "--weights=weights", "--data=data", *flags]
    command += [f"--lr={LEARNING_RATE}", "--metrics=metrics"]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=RUN_SECONDS, check=True
    )
    return done.stdout, done.stderr


def train_by_plan(runner, plan, folder):
    _, said = run_plan(runner, plan, folder, f"--steps={UNTIMED_STEPS + TIMED_STEPS}")
    for line in said.splitlines():
        if line.startswith("note: "):
            print(line)
    rows = [json.loads(line) for line in (folder / "metrics").read_text().splitlines()]
    seconds = statistics.mean(row["seconds"] for row in rows[UNTIMED_STEPS:])
    print(f"{plan} has a peak of {rows[-1]['peak_bytes'] / 2**30:.1f} GiB")
    return seconds, [row["loss"] or math.nan for row in rows], rows[0]["grad_norm"]


def show(name, result, flops):
    seconds, losses, norm = result
    print(
        f"{name}: {seconds * 1e3:.2f} ms, {flops / seconds / 1e12:.0f} TFLOP/s; loss from "
        f"{losses[0]:.4f} to {losses[-1]:.4f}, first gradient norm {norm:.4f}"
    )
    return result


def show_profile(runner, plan, folder):
    profile, _ = run_plan(runner, plan, folder, f"--steps={UNTIMED_STEPS + 1}", "--profile")
    *tables, _by_module = profile.split("\n\n")
    print("\n".join(tables))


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
        fastest = min(baselines, key=lambda mode: baselines[mode][0])
        failed, timed = "torch.compile" not in baselines, []
        for label, plan in PLANS.items():
            try:
                ours = show(label, train_by_plan(runner, plan, folder), facts["flops"])
            except subprocess.SubprocessError as failure:
                print(f"error: {label}: {failure}\n{failure.stderr}")
                failed = True
                continue
            timed.append(plan)
            speed = baselines[fastest][0] / ours[0]
            print(f"{label} is {speed:.3f}x as fast as {fastest}; the aim is {AIM}x")
            errors = list(disagreements(ours, baselines))
            print("\n".join(errors) or "the losses and the gradient norms agree")
            failed |= bool(errors)
        if timed:
            show_profile(runner, timed[-1], folder)
    sys.exit(failed)


if __name__ == "__main__":
    main()
