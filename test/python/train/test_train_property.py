"""Any model trains as in PyTorch on any mesh. HP_TRAIN_SEEDS=N tries N seeds, for a longer hunt."""

import os

import pytest
from train_composed import draw_case, draw_pipeline
from train_harness import Subject, assert_alike

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("HP_TRAIN_SEEDS", "12"))))


@seeds
def test_random_model_on_a_random_mesh(seed, tmp_path):
    model, flags = draw_case(seed)
    subject = Subject(model, tmp_path)
    print(f"--mesh {flags}\n{subject.build()}")
    assert_alike(subject.train(flags), subject.in_pytorch)


@seeds
def test_random_model_in_a_random_pipeline(seed, tmp_path):
    model, flags = draw_pipeline(seed)
    subject = Subject(model, tmp_path)
    print(f"--mesh {flags}\n{subject.build()}")
    assert_alike(subject.train(flags), subject.in_pytorch)
