"""Makes a loss agree with how the `TokenStats` among its inputs were made.

Their log-probs hold 0 wherever they scored nothing. A loss that counted those positions, or that
cut the sequences elsewhere, would be wrong without a sign of it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from fastalign.arguments import INTEGER_DTYPES, both, check_tensor, readable, require, warn
from fastalign.logprobs.stats import origin_of
from fastalign.logprobs.targets import Common, Targets, parse_targets
from fastalign.sequences import Sequences


def parse_with_origins(labels: Tensor, common: Common, sources: Mapping[str, object]) -> Targets:
    """`parse_targets`, with the live mask of the policy's statistics and the boundaries of any.

    Args:
        sources: The models' outputs by the name of their argument, the policy first.
    """
    check_tensor("labels", labels, INTEGER_DTYPES)
    origins = {}
    for name, source in sources.items():
        origin = origin_of(source)
        # Other shapes and devices get their error where the source is read.
        if origin is not None and (origin[0].shape, origin[0].device) == (
            labels.shape,
            labels.device,
        ):
            origins[name] = origin
            if common.get("cu_seqlens") is None:
                common = {**common, "cu_seqlens": origin[1]}
    if not origins:
        return parse_targets(labels, common)

    policy = next(iter(sources))
    scored, _, shift = origins.get(policy, (None, None, None))
    targets = parse_targets(labels, common, within=scored)
    sequences, valid = targets.sequences, targets.sequences.valid
    if shift is not None and common.get("shift", shift) != shift:
        _refuse_other_shift(policy, labels, common, shift)
    for name, (live, offsets, _) in origins.items():
        covered = require(
            (live.reshape(-1) >= sequences.live).all(),
            f"{name} holds no log-prob for some tokens that this loss counts: it was made with "
            "other labels, mask, shift or cu_seqlens. Give both calls the same.",
        )
        valid = both(valid, covered)
        if offsets is not None and offsets is not common.get("cu_seqlens"):
            agrees = require(
                (Sequences.locate(sequences.live, offsets).first() == sequences.first()).all(),
                f"{name} was made with other sequence boundaries than this loss has. Leave "
                "cu_seqlens out of the loss, which then takes them from the statistics.",
            )
            valid = both(valid, agrees)
    targets.sequences = dataclasses.replace(sequences, valid=valid)
    return targets


def _refuse_other_shift(name: str, labels: Tensor, common: Common, shift: bool) -> None:
    message = (
        f"{name} was made with shift={shift}, and this loss has shift={not shift}. A loss cannot "
        "shift finished log-probs: give shift to the call that computes them."
    )
    plain, shifted = (parse_targets(labels, {**common, "shift": x}).ids for x in (False, True))
    if readable(plain) and not plain.equal(shifted):
        raise ValueError(message)
    if not shift:
        warn(message)


def warn_of_lost_shift(logprobs: Tensor, sequences: Sequences) -> None:
    """Bare log-probs carry no origin, but a shift leaves exactly 0 at each first position."""
    if readable(logprobs) and logprobs.numel() > sequences.count > 0:
        first = (
            logprobs.view(sequences.count, -1)[:, 0] if sequences.offsets is None else logprobs[:1]
        )
        if not first.any() and sequences.live[0] and logprobs.any():
            warn(
                "Each sequence of policy starts with a log-prob of exactly 0, as after shift=True, "
                "and this loss counts those tokens. Pass shift=True here too."
            )
