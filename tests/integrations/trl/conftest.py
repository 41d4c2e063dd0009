import gc

import pytest


@pytest.fixture(autouse=True)
def frozen_heap():
    """`train` collects garbage, which with all of Transformers loaded takes most of a test."""
    gc.freeze()
    yield
    gc.unfreeze()
