"""Tests that need a card. Each runs on the `triton` and the `cuda` backend."""

import pytest

from tests.targets import all_targets


def pytest_generate_tests(metafunc):
    asked = metafunc.config.getoption("--target")
    found = [
        pytest.param(target, id=target.id)
        for target in all_targets()
        if target.device == "cuda" and target.backend != "torch"
        if not asked or target.id in asked
    ]
    absent = pytest.param(None, id="no-gpu", marks=pytest.mark.skip(reason="needs a GPU"))
    metafunc.parametrize("card", found or [absent], indirect=True)


@pytest.fixture
def card(request):
    """A `Target` on the current GPU."""
    with request.param.activate():
        yield request.param
