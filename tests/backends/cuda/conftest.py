import pytest

from tests.backends.cuda.targets import targets


def pytest_generate_tests(metafunc):
    """`cuda_target` is `target` for this backend alone."""
    if "cuda_target" in metafunc.fixturenames:
        asked = metafunc.config.getoption("--target")
        chosen = [t for t in targets() if (t.id in asked if asked else not t.on_request)]
        metafunc.parametrize("cuda_target", chosen, ids=lambda t: t.id, indirect=True)


@pytest.fixture
def cuda_target(request):
    with request.param.activate():
        yield request.param
