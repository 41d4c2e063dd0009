import pytest
import torch


@pytest.fixture(autouse=True)
def _poison_fresh_memory():
    """In this mode torch fills `empty` tensors with NaN, so an element left unwritten shows."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)
