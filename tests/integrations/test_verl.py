import pytest
import torch
from torch.testing import assert_close

from fastalign.integrations.verl import linear_cross_entropy


def problem():
    """The same numbers on every platform."""
    hidden = (torch.arange(2 * 3 * 128.0).double() ** 1.5).sin().view(2, 3, 128)
    weight = (torch.arange(300 * 128.0).double() ** 1.3).cos().view(300, 128) * 0.3
    labels = torch.tensor([[0, 299, 17], [128, 255, 256]])
    return hidden.float().requires_grad_(), weight.float().requires_grad_(), labels


def objective(logprobs, entropy):
    return logprobs.square().sum() + (entropy * torch.arange(6)).sum()


def test_against_verls_own_kernels():
    """These figures are verl 0.9.1's, from its Triton kernels in the interpreter."""
    hidden, weight, labels = problem()
    logprobs, entropy = linear_cross_entropy(hidden, weight, labels, 0.7, "none")
    objective(logprobs, entropy).backward()
    expected = [-6.361817, -5.523317, -11.848371, -7.797610, -4.729994, -9.562486]
    assert logprobs.tolist() == pytest.approx(expected, rel=1e-5)
    expected = [3.985487, 4.470491, 4.128285, 3.892354, 3.789892, 4.011566]
    assert entropy.tolist() == pytest.approx(expected, rel=1e-5)
    norms = [hidden.grad.norm().item(), weight.grad.norm().item()]
    assert norms == pytest.approx([138.74271, 459.16849], rel=1e-5)


@pytest.mark.parametrize("reduction", ["none", "sum", "MEAN"])
def test_against_float64(reduction):
    hidden, weight, labels = problem()
    table = (hidden.double() @ weight.double().T / 0.7).flatten(0, 1).log_softmax(-1)
    logprobs, entropy = table.gather(1, labels.view(-1, 1))[:, 0], -(table.exp() * table).sum(1)
    reduced = {"none": logprobs, "sum": logprobs.sum(), "MEAN": logprobs.mean()}[reduction]
    got = linear_cross_entropy(hidden, weight, labels, 0.7, reduction)
    assert_close(got, (reduced.float(), entropy.float()))
    # A caller may change the results in place.
    losses = objective(*(x.mul_(3) for x in got)), objective(3 * reduced, 3 * entropy)
    for ours, theirs in zip(
        *(torch.autograd.grad(x, (hidden, weight)) for x in losses), strict=True
    ):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def test_a_position_without_a_label_keeps_its_entropy():
    hidden, weight, labels = problem()
    logprobs, entropy = linear_cross_entropy(hidden, weight, labels)
    labels[0, 1] = -100
    # Megatron's hidden states are [T, 1, H] beside labels of [1, T].
    got = linear_cross_entropy(hidden.view(6, 1, 128), weight, labels.view(1, 6))
    assert_close(got, (logprobs * (labels != -100).flatten(), entropy))


def test_bad_input():
    hidden, weight, labels = problem()
    with pytest.raises(ValueError, match="reduction"):
        linear_cross_entropy(hidden, weight, labels, 1.0, "max")
    with pytest.raises(ValueError, match=r"\[2, 3, 128\] and labels \[2, 2\]"):
        linear_cross_entropy(hidden, weight, labels[:, 1:])
    with pytest.raises(IndexError, match="300"):
        linear_cross_entropy(hidden, weight, labels + 1)
