"""Bad input to the primitive gets an error that says what was given."""

import math

import pytest
import torch

import fastalign as fa

LOGITS, LABELS = torch.zeros(2, 3, 5), torch.zeros(2, 3, dtype=torch.long)
HIDDEN, WEIGHT = torch.zeros(2, 3, 4), torch.zeros(5, 4)
LAZY, EXPANDED = fa.LazyLogits(HIDDEN, WEIGHT), torch.zeros(5, requires_grad=True).expand(2, 3, 5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"labels": LABELS[:, :-1]}, ValueError, r"\[2, 3, 5\] but labels has shape \[2, 2\]"),
        ({"labels": LABELS[..., None]}, ValueError, r"\[2, 3, 5\].*\[2, 3, 1\]"),
        ({"labels": LABELS.float()}, TypeError, "labels has dtype torch.float32"),
        ({"labels": LABELS.tolist()}, TypeError, "labels must be a tensor, got list"),
        ({"logits": LOGITS.long()}, TypeError, "logits has dtype torch.int64"),
        ({"logits": LOGITS.to_sparse()}, TypeError, "dense"),
        ({"logits": LOGITS[..., :0]}, ValueError, "non-empty"),
        ({"logits": LOGITS.to("meta")}, ValueError, "is on meta but labels is on cpu"),
        ({"mask": torch.ones(3)}, ValueError, r"mask has shape \[3\].*\[2, 3\]"),
        ({"temperature": 0}, ValueError, "temperature must be finite and > 0, got 0"),
        ({"temperature": math.nan}, ValueError, "temperature must be finite"),
        ({"temperature": "1"}, TypeError, "must be a number"),
        ({"temperature": torch.ones(3)}, ValueError, r"one for each sequence: \[2\]"),
        ({"temperature": torch.tensor([1.0, -1.0])}, ValueError, "got -1.0"),
        ({"temperature": torch.ones(2, requires_grad=True)}, ValueError, "no gradient"),
        ({"cu_seqlens": torch.tensor([0, 4, 5])}, ValueError, "number of labels, 6"),
        ({"cu_seqlens": torch.tensor([0, 4, 3, 6])}, ValueError, "must rise"),
        ({"cu_seqlens": torch.tensor([1, 6])}, ValueError, "must rise from 0"),
        ({"cu_seqlens": torch.tensor([[0, 6]])}, ValueError, r"\[sequences \+ 1\]"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
        ({"ignore_index": 2**70}, ValueError, "ignore_index"),
        ({"shift": 2}, TypeError, "True or False"),
        ({"backend": "gpu"}, ValueError, "backend must be one of 'auto', 'cpu'"),
        ({"backend": "cpu", "logits": LOGITS.double()}, RuntimeError, "does not take"),
        ({"backend": "cuda"}, RuntimeError, "backend='cuda' cannot run here"),
        ({"shifted": True}, TypeError, "Unexpected keyword argument 'shifted'"),
        ({"outputs": ("entropies",)}, ValueError, "got 'entropies'"),
        ({"outputs": "entropy"}, TypeError, "sequence of names"),
        ({"logits": LAZY, "inplace_backward": True}, ValueError, "overwrites a tensor of logits"),
        ({"logits": EXPANDED, "inplace_backward": True}, ValueError, "share memory"),
        ({"logits": torch.zeros(()).expand(2, 3, 2**31)}, ValueError, "entries; the limit is"),
    ],
)
def test_token_stats_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        fa.token_stats(**{"logits": LOGITS, "labels": LABELS, **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": WEIGHT.T}, ValueError, r"\[2, 3, 4\] and weight \[4, 5\]"),
        ({"weight": torch.zeros(0)}, ValueError, "ZeRO-3"),
        ({"weight": WEIGHT.to(torch.int8)}, TypeError, "weight has dtype torch.int8"),
        ({"weight": WEIGHT.to("meta")}, ValueError, "weight is on meta"),
        ({"bias": torch.zeros(4)}, ValueError, r"bias has shape \[4\]"),
        ({"softcap": 0}, ValueError, "softcap must be finite and > 0"),
        ({"scale": torch.tensor(2.0)}, TypeError, "scale must be a number"),
        ({"cache_bytes": -1}, ValueError, "cache_bytes must be finite and ≥ 0"),
        ({"cache_bytes": "all"}, ValueError, "cache_bytes, if not a number, must be one of 'auto'"),
        *(({"grad_noise": x}, ValueError, "grad_noise must be") for x in (-0.01, 0.26, math.nan)),
        *(({"grad_noise": x}, TypeError, "grad_noise must be") for x in ("0.01", None, True)),
    ],
)
def test_lazy_logits_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        fa.LazyLogits(**{"hidden": HIDDEN, "weight": WEIGHT, **arguments})


def test_lazy_logits_cannot_be_changed_behind_its_checks():
    with pytest.raises(AttributeError):
        LAZY.weight = torch.zeros(5, 2)


def test_a_head_that_changes_shape_after_its_checks_is_refused():
    weight = WEIGHT.clone()
    logits = fa.LazyLogits(HIDDEN, weight)
    weight.data = torch.zeros(5, 2)
    with pytest.raises(ValueError, match=r"weight \[5, 2\]"):
        fa.token_logprobs(logits, LABELS)


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("lazy", [False, True])
def test_freed_memory_is_not_read(when, lazy):
    """FSDP frees a parameter by shrinking its storage, and leaves its shape as it was."""
    tensor = (WEIGHT if lazy else LOGITS).clone().requires_grad_()
    source = fa.LazyLogits(HIDDEN, tensor) if lazy else tensor
    earlier = fa.token_logprobs(source, LABELS).sum()
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        fa.token_logprobs(source, LABELS) if when == "forward" else earlier.backward()


def test_a_lazily_negated_view_is_read_as_its_values():
    logits = torch.randn(2, 3, 5)
    found = fa.token_logprobs(torch._neg_view(logits), LABELS)
    assert torch.equal(found, fa.token_logprobs(-logits, LABELS))


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 3), (2, 2, 2, 2)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_any_leading_dimensions_and_integer_type(shape, dtype):
    logits, labels = torch.randn(*shape, 200), torch.full(shape, 156, dtype=dtype)  # −100 mod 256
    torch.testing.assert_close(fa.token_logprobs(logits, labels), logits.log_softmax(-1)[..., 156])


@pytest.mark.parametrize("call", [fa.token_logprobs, fa.sft_loss])
def test_too_many_positions_are_refused_before_anything_is_allocated(call, monkeypatch):
    labels = torch.zeros(1, dtype=torch.int8).expand(2**31)
    monkeypatch.setattr(torch.Tensor, "long", lambda _: pytest.fail("the labels were copied"))
    with pytest.raises(ValueError, match="2147483648 positions; the limit"):
        call(torch.zeros(1, 2).expand(2**31, 2), labels)
