"""The operator of the fused preference epilogue."""

from __future__ import annotations

import torch
from torch import Tensor

from fastalign.backends.preference_epilogue import (
    BetaMode,
    Link,
    Pairs,
    PreferenceEpilogue,
    PreferenceOptions,
    PreferenceTerm,
)
from fastalign.logprobs.operators import dense, operator
from fastalign.losses.common.batch import Batch
from fastalign.losses.common.fused import SCALED, Chosen, Fused, epilogue_backend
from fastalign.losses.preference.beta import Beta, DynamicBeta
from fastalign.losses.preference.dpo_options import Variant
from fastalign.losses.preference.pairs import Reference


def run_fused(
    batch: Batch,
    policy: Tensor,
    reference: Reference,
    beta: Beta,
    per_pair: Tensor | None,
    variant: Variant,
) -> Fused:
    """The variant must be one that `is_fused`."""
    if isinstance(beta, DynamicBeta):
        mode = BetaMode.ABSOLUTE_MARGIN if beta.negative == "abs" else BetaMode.CLAMPED_MARGIN
        rule = {"base": float(beta.base), "w": float(beta.w), "k": float(beta.k)}
    elif isinstance(beta, Tensor):
        mode, rule = BetaMode.GIVEN, {}
    else:
        mode, rule = BetaMode.CONSTANT, {"base": float(beta)}
    pairs = Pairs(
        policy=policy,
        reference=reference.values.float(),
        live=batch.sequences.live,
        offsets=batch.sequences.offsets,
        per_pair=None if per_pair is None else per_pair.float(),
        per_token_reference=reference.per_token,
        pair_count=batch.pair_count(),
    )
    link = int(Link[variant.types[0].upper()])
    options = PreferenceOptions(link, int(mode), smoothing=float(variant.smoothing), **rule)
    return preference_epilogue(pairs, options, Chosen(batch.targets.backend))


def _empty(pairs: Pairs, *_: object) -> Fused:
    new, terms = pairs.policy.new_empty, (len(PreferenceTerm), pairs.pair_count)
    return Fused(new(()), new(terms), new(pairs.policy.shape), new(0), new(0))


def _preference_epilogue(pairs: Pairs, options: PreferenceOptions, chosen: Chosen) -> Fused:
    kernels, results = epilogue_backend(chosen.backend, pairs.policy), _empty(pairs)
    assert isinstance(kernels, PreferenceEpilogue)
    kernels.preference_epilogue(dense(pairs), options, (results.terms, results.by_policy))
    torch.sum(results.terms[PreferenceTerm.LOSS], 0, out=results.total)
    return results


preference_epilogue = operator(_preference_epilogue, fake=_empty, derivative=SCALED)
