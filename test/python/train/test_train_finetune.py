"""The README's path from a checkpoint and a text file to a tuned checkpoint, at a small size."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from train_harness import call, run_plan, train_in_pytorch

from hyperplan.commands import export as hp_export
from hyperplan.commands import tokenize as hp_tokenize

TEXT = Path(__file__).parents[3] / "examples/ferry.txt"
STEPS, BATCH, LENGTH, RATE = 20, 4, 32, 3e-3
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def write_checkpoint(folder):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train([str(TEXT)], vocab_size=401, special_tokens=["<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2 * LENGTH}
    config = GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained(folder)


def succeed(command, *words):
    """In this process, which spares each command the import of transformers."""
    assert command.main([str(word) for word in words], "0") == 0


def test_gpt2_under_fsdp(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    checkpoint, export, saved = tmp_path / "gpt2", tmp_path / "export", tmp_path / "export/saved"
    data, plan = tmp_path / "data.safetensors", tmp_path / "model.plan"
    write_checkpoint(checkpoint)
    rates = [f"--set={name}={rate}" for name, rate in NO_DROPOUT.items()]
    succeed(hp_export, checkpoint, "--batch", BATCH, "--seq-len", LENGTH, *rates, "-o", export)
    succeed(hp_tokenize, export, TEXT, "--seq-len", LENGTH, "-o", data)
    done = call("hp-opt", export / "model.mlir", "--mesh", "fsdp=2", "--strict", "-o", plan)
    assert done.returncode == 0, done.stderr
    training = run_plan(plan, export, data, "--steps", STEPS, "--lr", RATE)

    rows = load_file(data)["input_ids"]
    words = AutoTokenizer.from_pretrained(saved).decode(rows.flatten())
    assert TEXT.read_text().startswith(words)
    steps = rows[torch.arange(STEPS * BATCH) % len(rows)].split(BATCH)
    batches = [{"input_ids": ids, "labels": ids} for ids in steps]
    model = AutoModelForCausalLM.from_pretrained(checkpoint, **NO_DROPOUT).train()
    expected = train_in_pytorch(model, batches, lr=RATE)
    assert training.losses == pytest.approx(expected.losses, abs=1e-3)
    assert training.losses[-1] < training.losses[0] - 0.5

    tuned, loading = AutoModelForCausalLM.from_pretrained(saved, output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(tuned(rows).logits, model(rows).logits, rtol=0, atol=1e-3)
