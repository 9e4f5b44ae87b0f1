import os
from functools import cache

import pytest

# No test may reach the network, here or in the commands that it starts.
os.environ["HF_HUB_OFFLINE"] = "1"
pytest.register_assert_rewrite("train_harness")


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Gives a model's Subject, and exports each model once."""
    from train_harness import Subject

    return cache(lambda model: Subject(model, tmp_path_factory.mktemp(model.__name__)))
