import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests import budget
from tests.targets import all_targets


def pytest_configure():
    # Imports and tracing make millions of objects, and by default every 700 start a collection.
    gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        action="append",
        default=[],
        help="run the tests that take a backend on this one only (see tests/targets.py)",
    )
    parser.addoption(
        "--device", choices=("cpu", "cuda"), help="run them on every backend for this device"
    )
    parser.addoption("--slow", choices=("skip", "only"), help="the slow tests of tests/budget.py")
    parser.addoption("--examples", type=int, help="how many random calls the suite draws")


def pytest_generate_tests(metafunc):
    """Gives `target` each backend in turn, or only the one that a module names as `BACKEND`."""
    if "target" not in metafunc.fixturenames:
        return
    known = {target.id: target for target in all_targets()}
    asked = metafunc.config.getoption("--target")
    if unknown := set(asked) - set(known):
        raise pytest.UsageError(f"no target {sorted(unknown)} here; there are {sorted(known)}")
    chosen = asked or [name for name, target in known.items() if not target.on_request]
    if device := metafunc.config.getoption("--device"):
        chosen = [name for name in chosen if known[name].device == device]
        if not chosen:
            raise pytest.UsageError(f"no target runs on {device} here")
    if backend := getattr(getattr(metafunc, "module", None), "BACKEND", None):
        chosen = [name for name in chosen if known[name].backend == backend]
    metafunc.parametrize("target", [known[name] for name in chosen], ids=chosen, indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if budget.is_left_out(item)])
    items[:] = [item for item in items if not budget.is_left_out(item)]
    if hasattr(config, "workerinput"):
        items[:] = budget.longest_first(items, config.workerinput["workercount"])


@pytest.fixture
def target(request):
    with request.param.activate():
        yield request.param


@pytest.fixture(scope="module")
def in_a_fresh_heap():
    """Calls a function in a process where each large tensor is a mapping of its own.

    In a heap that other tests have used, one temporary after another lands in a different free
    hole, and the peak resident size counts them all.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**17))
            pool.submit(int)  # starts the process
        yield lambda *call: pool.submit(*call).result()


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Trainers and memory gauges collect garbage, which takes a second over all that is loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
