import inspect
from functools import partial

import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Four: enough for a middle shard, and for a 2 × 2 mesh."""
    yield (ranks := Ranks(4, tmp_path_factory))
    ranks.stop()


@pytest.fixture
def fresh_ranks(tmp_path_factory):
    """For libraries that leave a process changed."""
    yield (ranks := Ranks(2, tmp_path_factory))
    ranks.stop()


def pytest_pyfunc_call(pyfuncitem):
    """A test that names one of these in `usefixtures` runs on each of those ranks."""
    test, values = pyfuncitem.function, pyfuncitem.funcargs
    own = {name: values[name] for name in inspect.signature(test).parameters}
    for name in {"ranks", "fresh_ranks"} & (values.keys() - own.keys()):
        values[name].run(partial(test, **own))
        return True
