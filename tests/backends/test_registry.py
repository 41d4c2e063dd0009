"""How "auto" chooses. CPU tensors stand in for a GPU's, and the GPU backends are stand-ins."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fastalign as fa
from fastalign.backends import gpu, registry
from tests.backends import faulty
from tests.backends.faulty import DoesNotCompile, RoundsItsLogits, Sound, WrongFor, WrongGradient

CPU = torch.device("cpu")


@pytest.fixture
def install(monkeypatch):
    """Returns a function that makes its arguments the `triton` and the `cuda` backend."""

    def install(triton, cuda=Sound):
        found = {"torch": registry.load("torch"), "triton": triton("triton"), "cuda": cuda("cuda")}
        monkeypatch.setattr(registry, "load", found.get)
        return found["triton"], found["cuda"]

    monkeypatch.setitem(registry._PREFERRED, "cpu", registry._PREFERRED["cuda"])
    registry._warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield install
    registry._warn_once.cache_clear()


def auto(part="logits", dtype=torch.float32):
    return registry.select("auto", CPU, dtype, part)


def test_a_sound_backend_is_checked_once_for_each_type(install):
    triton, cuda = install(Sound)
    assert auto() is auto() is triton
    assert (triton.calls, cuda.calls) == (1, 0)
    assert auto(dtype=torch.bfloat16) is triton
    assert triton.calls == 2


def test_a_wrong_gradient_warns_once_and_never_reaches_the_user(install):
    install(WrongGradient)
    logits, labels = torch.randn(5, 11, requires_grad=True), torch.arange(5)
    cause = r"from its triton backend.*the logits' gradient is 2\.0e-02.*fastalign check"
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        gradients = [
            torch.autograd.grad(fa.token_logprobs(logits, labels).sum(), logits) for _ in range(2)
        ]
    assert len(caught) == 1
    wanted = torch.autograd.grad(logits.log_softmax(1).diagonal().sum(), logits)
    torch.testing.assert_close(gradients, [wanted, wanted])


def test_a_compile_error_is_reported_with_its_cause_and_not_tried_again(install):
    triton, cuda = install(DoesNotCompile)
    with pytest.warns(RuntimeWarning, match="(?s)raised RuntimeError.*no such instruction"):
        assert auto() is cuda
    assert auto() is cuda
    assert triton.calls == 1


def test_torch_is_the_last_resort(install):
    install(WrongGradient, lambda _: "its extension was not built")
    with pytest.warns(RuntimeWarning, match="falls back") as caught:
        assert auto().name == "torch"
    assert ["not built" in str(warning.message) for warning in caught] == [False, True]


def test_a_fault_costs_only_its_own_part(install):
    triton, cuda = install(RoundsItsLogits)
    assert auto("logits") is triton
    with pytest.warns(RuntimeWarning, match="log-probs from hidden states"):
        assert auto("head") is auto(None) is cuda


@pytest.mark.parametrize("kind", [(40, False, False), (24, True, False), (24, False, True)])
def test_the_check_takes_the_callers_own_head_on_several_chunks(install, kind):
    install(lambda name: WrongFor(name, kind))

    def score(size, biased, capped):
        bias = torch.randn(9) if biased else None
        logits = fa.LazyLogits(
            torch.randn(3, size), torch.randn(9, size), bias, softcap=5.0 if capped else None
        )
        fa.token_logprobs(logits, torch.arange(3))

    score(24, False, False)
    with pytest.warns(RuntimeWarning, match="triton backend.*the head's gradient"):
        score(*kind)


def test_first_use_checks_the_callers_own_two_heads(install):
    install(lambda name: faulty.FaultyDivergence(name, faulty.ignores_the_teachers_softcap))
    hidden, weight, labels = torch.randn(3, 8), torch.randn(9, 8), torch.arange(3)
    student = fa.LazyLogits(hidden, weight)
    fa.token_divergence(student, labels, student)
    with pytest.warns(RuntimeWarning, match="triton backend.*forward_kl divergence"):
        found = fa.token_divergence(student, labels, fa.LazyLogits(hidden, weight, softcap=2.0))
    assert (found > 0).all()


def test_a_named_backend_is_neither_checked_nor_replaced(install):
    triton, _ = install(WrongGradient, lambda _: "its extension was not built")
    assert registry.select("triton", CPU, torch.float32) is triton
    assert triton.calls == 0
    with pytest.raises(RuntimeError, match="'cuda' cannot run here: its extension was not built"):
        registry.select("cuda", CPU, torch.float32)
    with pytest.raises(RuntimeError, match=r"does not take torch\.float64"):
        registry.select("triton", CPU, torch.float64)


def test_float64_goes_to_torch_without_a_warning(install):
    install(Sound)
    assert auto(dtype=torch.float64).name == "torch"


def _capturing(call):
    with mock.patch.object(gpu, "is_capturing", return_value=True):
        call()


def _fake(call):
    with FakeTensorMode():
        call()


def _traced(call):
    make_fx(lambda x: (call(), x + 1)[1])(torch.ones(1))


@pytest.mark.parametrize("during", [_capturing, _fake, _traced])
def test_the_check_waits_for_an_ordinary_call(install, during):
    triton, cuda = install(WrongGradient)
    chosen = []
    during(lambda: chosen.append(auto()))
    assert triton.calls == 0
    with pytest.warns(RuntimeWarning, match="disagrees with float64"):
        chosen.append(auto())
    during(lambda: chosen.append(auto()))
    assert chosen == [triton, cuda, cuda]


class _Forbid(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        raise AssertionError(f"the caller's mode saw {function}")


@contextlib.contextmanager
def _default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.autocast("cpu"),
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: _default_dtype(torch.bfloat16),
        _Forbid,
    ],
    ids=["autocast", "inference", "default_device", "default_dtype", "dispatch_mode"],
)
def test_the_check_and_the_callers_state_leave_each_other_alone(install, setting):
    triton, _ = install(Sound)
    state = torch.get_rng_state()
    with setting():
        assert auto(None) is triton
    assert triton.calls == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_a_full_gpu_is_not_held_against_the_backend(install):
    triton, _ = install(Sound)
    full = mock.patch.object(triton, "logits_forward", side_effect=torch.OutOfMemoryError)
    with full, pytest.raises(torch.OutOfMemoryError):
        auto()
    assert auto() is triton


def test_an_import_that_crashes_is_a_reason():
    with mock.patch("importlib.import_module", side_effect=OSError("libtriton.so is damaged")):
        reason = registry.load.__wrapped__("triton")
    assert reason == "importing it raised OSError: libtriton.so is damaged"
