"""Any model trains as in PyTorch on any mesh. HP_TRAIN_SEEDS=N tries N seeds, for a longer hunt."""

import os

import pytest
from train_composed import draw_case
from train_harness import Subject, assert_alike


@pytest.mark.parametrize("seed", range(int(os.environ.get("HP_TRAIN_SEEDS", "12"))))
def test_random_model_on_a_random_mesh(seed, tmp_path):
    model, flags = draw_case(seed)
    subject = Subject(model, tmp_path)
    print(f"--mesh {flags}\n{subject.build()}")
    assert_alike(subject.train(flags), subject.in_pytorch)
