"""The files that list other files: a hub folder's index, and an export's manifest."""

import json
import os
import shutil

import pytest

from hyperplan.manifest import MANIFEST_FILE, Manifest

NESTED = "[" * 1_000_000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {"a": "mod', "it is not JSON"),
        pytest.param(NESTED, "it nests too deeply", id="nested"),
        ("[]", 'it has no "weight_map"'),
        ('{"weight_map": {"a": "../model.safetensors"}}', "outside its own folder"),
        (None, "the limit is 64 MiB"),
    ],
)
def test_a_bad_index_is_named(text, cause, command, checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "hub")
    (tmp_path / "hub/model.safetensors").rename(tmp_path / "model.safetensors")
    index = tmp_path / "hub/model.safetensors.index.json"
    index.write_text(text or "")
    if text is None:
        os.truncate(index, 1 << 36)
    flags = ["--batch", 2, "--seq-len", 8, "-o", tmp_path / "out"]
    status, said = command("hp-export", tmp_path / "hub", *flags)
    assert status == 1
    assert f"'{index}' is not a valid index" in said
    assert cause in said
    assert not (tmp_path / "out").exists()


def test_a_manifest_vouches_only_for_files_within_its_folder(tmp_path):
    files = dict.fromkeys(["own", "../other", str(tmp_path / "absolute"), "a\0b"], "0")
    (tmp_path / MANIFEST_FILE).write_text(json.dumps({"files": files, "labels": None}))
    assert Manifest.read(tmp_path).files == {"own": "0"}
    (tmp_path / MANIFEST_FILE).write_text(NESTED)
    assert Manifest.read(tmp_path) == Manifest()
