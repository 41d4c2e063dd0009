import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Four: enough for a middle shard, and for a 2 × 2 mesh."""
    ranks = Ranks(4, tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.fixture
def fresh_ranks(tmp_path_factory):
    """For libraries that leave a process changed."""
    ranks = Ranks(2, tmp_path_factory)
    yield ranks
    ranks.stop()
