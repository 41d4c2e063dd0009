import importlib.util
import os

import pytest
import torch

from tests.backends.triton.targets import INTERPRETER
from tests.targets import all_targets

_INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]
elif not _INTERPRETING and not torch.cuda.is_available():
    collect_ignore = ["test_kernels.py"]  # test_interpreter.py runs it


@pytest.fixture
def triton_target():
    """Where this process can run the kernels."""
    wanted = INTERPRETER if _INTERPRETING else "triton-gpu"
    (target,) = (target for target in all_targets() if target.id == wanted)
    with target.activate():
        yield target
