"""Idioms that span the batch, but mix no samples, run in micro-batches and gather nothing."""

import pytest
import torch
import torch.nn.functional as F
import train_families as families
from safetensors.torch import save_file
from torch import nn
from train_harness import ADAMW, assert_alike, call, cases, run_plan, train_in_pytorch

ROWS, LENGTH, FEATURES, PLACEHOLDER = 4, 8, 2, 1


class Captioner(nn.Module):
    """Merges features as LLaVA does, and pools one token of each sample as a classifier does."""

    counts = (FEATURES,) * ROWS

    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Embedding(11, 8), nn.Linear(3, 8)
        self.mix, self.head = nn.Linear(8, 8), nn.Linear(8, 5)

    def forward(self, ids, pixels, last, labels):
        features = torch.cat(list(self.project(pixels)))
        x = self.embed(ids).masked_scatter((ids == PLACEHOLDER)[..., None], features)
        x = torch.stack(self.mix(x).tanh().cumsum(1).unbind(), 1).transpose(0, 1)
        return F.cross_entropy(self.head(x[torch.arange(len(x)), last]), labels)

    def batch(self, step, counts=None):
        marked = torch.rand(ROWS, LENGTH).argsort(1) < torch.tensor(counts or self.counts)[:, None]
        return {
            "ids": torch.randint(2, 11, (ROWS, LENGTH)).masked_fill(marked, PLACEHOLDER),
            "pixels": torch.randn(ROWS, FEATURES, 3),
            "last": torch.randint(-3, 0, (ROWS,)) % torch.tensor([LENGTH, -LENGTH] * 2),
            "labels": torch.randint(5, (ROWS,)),
        }


class UnevenCaptioner(Captioner):
    counts = (5, 0, 1, 2)


def llama_classifier():
    def batch(step):
        ids = families.padded_text(step)
        padded = ids["input_ids"] * ids["attention_mask"]
        return ids | {"input_ids": padded, "labels": torch.randint(2, (families.ROWS,))}

    return families.build("LlamaForSequenceClassification", batch, families.LLAMA)


@cases(
    (Captioner, "dp=1 --microbatches 4"),
    (Captioner, "fsdp=2 --microbatches 2"),
    (Captioner, "cp=2,tp=2 --microbatches 2"),
    (families.llava, "fsdp=2 --microbatches 2"),
    (llama_classifier, "dp=2 --microbatches 2"),
)
def test_microbatches(exported, model, flags):
    exported(model).check(f"{flags} --strict")


def test_no_activation_is_gathered(exported):
    report = exported(Captioner).check("dp=2 --strict")
    moved = sum(entry["bytes"] for entry in report["collectives"] if entry["kind"] != "all_reduce")
    assert moved <= ROWS  # Counting the labels may gather a flag for each.


def test_an_uneven_example_is_gathered_or_refused(exported):
    subject = exported(UnevenCaptioner)
    subject.check("dp=2")
    assert "'aten.masked_scatter.default' mixes" in subject.refusal("dp=1 --microbatches 2")


@pytest.fixture
def uneven_data(exported, tmp_path):
    """Data that does not keep what the export's example promised."""
    subject = exported(Captioner)
    batch = subject.build().batch(0, UnevenCaptioner.counts)
    save_file(batch, tmp_path / "data.safetensors")
    return subject, batch, tmp_path / "data.safetensors"


def test_uneven_data_trains_on_one_device(uneven_data):
    subject, batch, data = uneven_data
    subject.compile("dp=1")
    expected = train_in_pytorch(subject.build(), [batch] * 2, **ADAMW)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in ADAMW.items()]
    assert_alike(run_plan(subject.plan, subject.folder, data, "--steps", 2, *options), expected)


@pytest.mark.parametrize("flags", ["dp=1 --microbatches 2", "dp=2"])
def test_uneven_data_stops_a_split_batch(uneven_data, flags):
    subject, _, data = uneven_data
    subject.compile(flags)
    done = call("hp-run", subject.plan, "--weights", subject.folder, "--data", data, "--steps", 1)
    assert done.returncode == 1
    assert "placeholders for its 2 rows of features" in done.stderr
    assert "test_train_idioms.py" in done.stderr
