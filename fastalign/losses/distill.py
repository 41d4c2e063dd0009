"""Knowledge distillation."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor
from typing_extensions import Unpack

from fastalign.arguments import both, check_choice, check_number, check_tensor, require
from fastalign.backends.interface import accumulator_dtype
from fastalign.logprobs.divergence import Options, check_options, check_teacher, over_vocabulary
from fastalign.logprobs.divergence.top_k import (
    Classes,
    Scores,
    mass,
    over_classes,
    read_classes,
    score_student,
)
from fastalign.logprobs.fields import Query, compute, read_source
from fastalign.logprobs.lazy import LazyLogits, without_noise
from fastalign.logprobs.stats import TokenStats, origin_of, picks_made_with
from fastalign.logprobs.targets import Common
from fastalign.logprobs.top_k import TopK
from fastalign.losses.common.aggregation import AGGREGATIONS, aggregate, token_weights
from fastalign.losses.common.batch import Batch, LossOutput, Source, check_normalizer


def distill_loss(
    student: Source,
    labels: Tensor,
    teacher: Tensor | LazyLogits | TopK,
    *,
    kind: str = "forward_kl",
    jsd_weight: float = 0.5,
    tail: str = "bucket",
    sft_weight: float = 0.0,
    weights: Tensor | None = None,
    aggregation: str = "token_mean",
    normalizer: float | Tensor | None = None,
    **common: Unpack[Common],
) -> LossOutput:
    """`weights · token_divergence + sft_weight · NLL` for each token, under one aggregation.

    Args:
        student: Logits `[..., V]` or a `LazyLogits`. With a `TopK` teacher, also the `TokenStats`
            of `token_stats(..., ids=teacher.ids)`. It alone gets a gradient.
        labels: `[...]`, integers. They say which positions are live, and are the NLL's targets.
        teacher, kind, jsd_weight, tail: As in `token_divergence`.
        sft_weight: The weight of the labels' `−log q`, which is taken at temperature 1.
        weights: `[B]` or `[B, T]`. They multiply the divergence, and change no denominator.
        aggregation: "token_mean", "sequence_mean" (of means) or "sequence_sum" (mean of sums).
        normalizer: Replaces the denominator: the number of live tokens, or of sequences.
        **common: As in `token_logprobs`. There is no factor of the temperature's square.

    Returns:
        The loss, `num_tokens`, and these unweighted means over tokens: `divergence` and, where they
        apply, `nll_loss`, `entropy` (the student's) and `top_k/{teacher,student}_mass`.
    """
    options = check_options(kind, jsd_weight, tail)
    check_teacher(teacher, tail)
    sft_weight = check_number("sft_weight", sft_weight, at_least=0)
    check_choice("aggregation", aggregation, AGGREGATIONS)
    check_normalizer(normalizer)
    batch = Batch(labels, common, student, name="student", teacher=teacher)
    weights = token_weights(batch, weights)
    if isinstance(teacher, TopK):
        losses, logprobs, logged = _from_top_k(
            batch, student, teacher, options, sft_weight != 0, common.get("temperature", 1.0)
        )
    elif isinstance(student, TokenStats):
        raise TypeError(
            "A TokenStats as the student goes only with a TopK teacher. A divergence over the "
            "vocabulary needs the student's logits or LazyLogits."
        )
    else:
        # The divergence comes second, so that the two passes share the head's gradient.
        logprobs = _plain_logprobs(batch, student) if sft_weight != 0 else None
        losses, entropy = over_vocabulary(student, teacher, batch.targets, options)
        logged = {"entropy": entropy}

    logged["divergence"] = losses
    losses = losses if weights is None else losses * weights.to(losses.dtype)
    if logprobs is not None:
        losses, logged["nll_loss"] = losses - sft_weight * logprobs, -logprobs
    count = batch.sequences.live.sum()
    metrics = {name: x.detach().sum() / count.clamp(min=1) for name, x in logged.items()}
    loss = aggregate(batch, batch.sequences.or_nan(losses), aggregation, count, normalizer)
    return batch.output(loss, {**metrics, "num_tokens": count})


def _plain_logprobs(batch: Batch, student: Tensor | LazyLogits) -> Tensor:
    """The labels' log-probs at temperature 1, beside a divergence that reads the same logits."""
    targets = replace(batch.targets, temperature=1.0, inplace_backward=False)
    logprobs: Tensor = compute(
        read_source("student", without_noise(student), targets), targets, Query()
    ).logprobs
    batch.targets.live_rows = targets.live_rows
    return logprobs


def _from_top_k(
    batch: Batch,
    student: Source,
    teacher: TopK,
    options: Options,
    needs_nll: bool,
    temperature: float | Tensor,
) -> tuple[Tensor, Tensor | None, dict[str, Tensor]]:
    """The divergence, the labels' log-probs if they are needed, and more values to log."""
    targets = batch.targets
    if isinstance(student, TokenStats):
        origin = origin_of(student)
        classes = read_classes(
            teacher, targets, None if origin is None else origin[2], picks_made_with(student)[2]
        )
        classes = _check_picks(batch, student, classes, options.tail == "bucket" or needs_nll)
        scores = Scores.of(
            batch.stats("student", student).logprobs, _given(student, teacher), classes
        )
        logprobs = scores.logprobs
    else:
        classes = read_classes(teacher, targets, bool(targets.shift), temperature)
        head = read_source("student", student, targets)
        # The NLL needs the vocabulary's normalizer. At temperature 1, one pass serves both terms.
        shares = needs_nll and not batch.has_temperature
        scores = score_student(head, classes, targets, options.tail, nll=shares)
        logprobs = _plain_logprobs(batch, student) if needs_nll and not shares else scores.logprobs

    divergence = over_classes(scores, classes, *options)
    logged = {"top_k/teacher_mass": mass(classes.logprobs).to(divergence.dtype)}
    if options.tail == "bucket":
        logged["top_k/student_mass"] = mass(scores.id_logprobs.detach()).to(divergence.dtype)
    return divergence, logprobs if needs_nll else None, logged


def _check_picks(batch: Batch, student: TokenStats, classes: Classes, whole: bool) -> Classes:
    """Raises if `student` was made with other ids, or with a support where it must be `whole`."""
    ids, has_support, _ = picks_made_with(student)
    if has_support and whole:
        raise ValueError(
            "student was made with a support, but a bucket and the NLL need log-probs over the "
            "whole vocabulary. Leave support out."
        )
    if ids is None or ids.numel() != classes.ids.numel():
        return classes  # another shape gets its error where the log-probs are read
    agrees = require(
        ((ids.to(batch.device).reshape_as(classes.ids) == classes.ids) | (classes.ids < 0)).all(),
        "student was made with other ids than the teacher's. Make it with ids=teacher.ids.",
    )
    return Classes(classes.ids, classes.logprobs, both(classes.valid, agrees), classes.rounding)


def _given(student: TokenStats, teacher: TopK) -> Tensor:
    """The student's flat `id_logprobs`."""
    values, advice = student.id_logprobs, "Pass token_stats(..., ids=teacher.ids)"
    if values is None:
        raise ValueError(
            f"A TopK teacher needs the id_logprobs of student. {advice}, logits or a LazyLogits."
        )
    check_tensor("student.id_logprobs", values, device=teacher.ids.device)
    if values.shape != teacher.ids.shape:
        raise ValueError(
            f"student.id_logprobs has shape {list(values.shape)} but teacher.ids has shape "
            f"{list(teacher.ids.shape)}. {advice}."
        )
    return values.reshape(-1, values.shape[-1]).to(accumulator_dtype(values.dtype))
