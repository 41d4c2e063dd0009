"""The divergence's kernels compile for every architecture, and their host code waits for nothing.

One of them takes seconds to compile, so each architecture gets only the pass that keeps most.
"""

import pytest
import torch

import fastalign as fa
from tests.backends.triton.stand_in import CARDS, measure_two_heads, on_card, stand_in_card
from tests.backends.triton.test_compilation import (
    TENSOR_CORES,
    WIDE_LOAD,
    WIDE_STORE,
    count,
    distinct,
)


@pytest.mark.parametrize("architecture", [x for x in CARDS if x != "sm_80"])
def test_two_heads_are_measured_in_one_kernel(architecture):
    """sm_80 has the tile of sm_86, and more shared memory."""
    with stand_in_card(architecture) as card:
        measure_two_heads(5001, 32_768)
        measure_two_heads(1, 17)
    tiles, _ = distinct(card)
    assert tiles.kernel.asm["ttir"].count("tt.dot") == 2
    assert count(TENSOR_CORES[architecture], tiles)
    assert count(WIDE_LOAD, tiles)
    assert tiles.kernel.metadata.shared <= CARDS[architecture][1]


def test_logits_take_three_launches_and_no_sync():
    with stand_in_card("sm_90") as card:
        for vocabulary in (50_257, 262_144):
            card.clear()
            card.answers += [0.5, 0.5]  # the stand-in also counts reading the host's `jsd_weight`
            student, teacher = (on_card(2, 2049, vocabulary, trains=x) for x in (True, False))
            labels = on_card(2, 2049, dtype=torch.long)
            found = fa.token_divergence(student, labels, teacher, shift=True, backend="triton")
            found.sum().backward()
            assert card.names == ["compare_tiles", "fold_gaps", "compare_tiles"]
            assert not card.answers
    measure, _, gradient = distinct(card)
    assert count(WIDE_LOAD, measure) >= 8
    assert count(WIDE_STORE, gradient) >= 4
