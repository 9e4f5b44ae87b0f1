"""hp-export --eval, from a Hugging Face folder to the loss of a file of tokens."""

import json
import subprocess

import numpy as np
import pytest
import torch
import transformers


def test_a_causal_model_is_evaluated_on_a_token_file(command, checkpoint, tmp_path):
    folder, plan, file = tmp_path / "export", tmp_path / "plan", tmp_path / "tokens.bin"
    export = "hp-export", checkpoint, "--batch", 4, "--seq-len", 8, "-o", folder
    status, said = command(*export, "--eval")
    assert (status, str(folder / "eval.mlir") in said) == (0, True)

    model = transformers.GPT2LMHeadModel.from_pretrained(checkpoint, dtype=torch.float32)
    rows = torch.randint(model.config.vocab_size, (7, 8))
    rows.numpy().astype(np.uint16).tofile(file)
    subprocess.run(["hp-opt", folder / "eval.mlir", "--mesh", "fsdp=2", "-o", plan], check=True)
    result = subprocess.check_output(["hp-run", plan, "--weights", folder, "--data", file])
    expected = model(input_ids=rows, labels=rows).loss.item()
    assert json.loads(result)["loss"] == pytest.approx(expected, rel=2e-6)

    # It would otherwise pass for the evaluation of whatever is exported here next.
    assert command(*export)[0] == 0
    assert not (folder / "eval.mlir").exists()
