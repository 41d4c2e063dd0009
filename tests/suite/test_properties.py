"""Seeded random calls against float64. `--examples N` draws more than the quick default."""

import math
import random
from dataclasses import replace

import torch

from tests.suite.cases import DTYPES, FORMS, assert_matches_float64, build, peaked


def size(draw, largest):
    """Often beside a power of two or a tile's edge, where kernels go wrong."""
    if draw.random() < 0.5:
        return draw.randint(1, largest)
    edge = draw.choice([n for n in (2, 4, 8, 16, 32, 64, 128, 192, 384, 1024, 2048) if n < largest])
    return edge + draw.randint(-1, 1)


def restride(draw, tensor):
    """The same values with their dimensions in any order in memory, among gaps of NaN."""
    order = draw.sample(range(tensor.ndim), tensor.ndim)
    steps = [draw.choice([1, 1, 2]) for _ in order]
    lengths = [tensor.shape[d] * steps[d] + draw.randint(1, 3) for d in order]
    view = tensor.new_full(lengths, math.nan).permute(*(order.index(d) for d in range(tensor.ndim)))
    view = view[tuple(slice(1, 1 + n * s, s) for n, s in zip(tensor.shape, steps, strict=True))]
    return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def draw_case(draw, target, large):
    batch, length = draw.randint(1, 4), size(draw, 70 if large else 9)
    hidden_size = 3 + size(draw, 1100 if large and draw.random() < 0.1 else 140)
    vocabulary = 7 + size(draw, 14_000 if large and draw.random() < 0.1 else 400)
    hidden, weight, labels = peaked((batch, length), hidden_size, vocabulary, live=draw.random())
    form, count, options = draw.choice(FORMS), batch, {"dtype": draw.choice(DTYPES)}
    choices = {
        "bias": lambda: torch.randn(vocabulary),
        "scale": lambda: draw.choice([-1, 1]) * draw.uniform(0.3, 1.3),
        "softcap": lambda: draw.uniform(15, 50),
        "shift": lambda: True,
        "mask": lambda: torch.rand(batch, length) < 0.8,
        "temperature": lambda: draw.choice([draw.uniform(0.7, 2), 0.7 + torch.rand(count)]),
    }
    if draw.random() < 0.3:
        cuts = sorted(draw.randint(0, labels.numel()) for _ in range(draw.randint(0, 4)))
        options["cu_seqlens"], count = torch.tensor([0, *cuts, labels.numel()]), len(cuts) + 1
    if form == "head" and draw.random() < 0.5:
        options["cache_bytes"] = draw.randint(0, 5 * labels.numel() * vocabulary)
    options |= {name: make() for name, make in choices.items() if draw.random() < 0.4}
    case = build(target, form, hidden, weight, labels, **options)
    if draw.random() < 0.5:
        case = replace(case, tensors=tuple(restride(draw, tensor) for tensor in case.tensors))
    return case


def test_random_calls(target, pytestconfig):
    # Emulated kernels take milliseconds for each step of a loop.
    native = target.backend in ("cpu", "torch") or target.device != "cpu"
    for seed in range(pytestconfig.getoption("--examples") or (40 if native else 8)):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        case = draw_case(draw, target, large=native)
        shape = case.labels.shape
        upstream = torch.randn(shape) * (torch.rand(shape) < draw.choice([0.5, 1]))
        # As small as a real entropy bonus. At equal weights a lone token's two gradients can
        # cancel, and one rounding of a logit is then more than 1e-5 of what is left.
        entropy = torch.randn(shape) * upstream / 10 if draw.random() < 0.3 else None
        try:
            assert_matches_float64(case, upstream=upstream, entropy_upstream=entropy)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
