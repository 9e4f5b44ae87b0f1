import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "train"))
pytest.register_assert_rewrite("fusion_harness", "train_harness")
