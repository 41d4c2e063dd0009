"""The divergence of a student from a teacher, for each token."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from typing_extensions import Unpack

from fastalign.arguments import check_choice, check_number
from fastalign.backends.divergence import Kind
from fastalign.logprobs.divergence.ops import compare
from fastalign.logprobs.divergence.top_k import TAILS, over_classes, read_classes, score_student
from fastalign.logprobs.lazy import LazyLogits
from fastalign.logprobs.stats import check_inplace, check_logits
from fastalign.logprobs.targets import Common, Targets, parse_targets
from fastalign.logprobs.top_k import TopK

KINDS = {kind.name.lower(): int(kind) for kind in Kind}


class Options(NamedTuple):
    """Which divergence, checked."""

    kind: str = "forward_kl"
    jsd_weight: float = 0.5
    tail: str = "bucket"


def check_teacher(teacher: object, tail: str) -> None:
    """Raises for what is no teacher, and for a `tail` that this teacher would ignore."""
    if not isinstance(teacher, (Tensor, LazyLogits, TopK)):
        raise TypeError(
            f"teacher must be logits, a LazyLogits or a TopK, got {type(teacher).__name__}. "
            "token_stats(..., return_top_k=K).top_k is a TopK, and so is TopK(ids, logprobs)."
        )
    check_tail(teacher, tail)


def check_tail(teacher: object, tail: str) -> None:
    """The last of those checks, which holds for a model too."""
    if tail != "bucket" and not isinstance(teacher, TopK):
        raise ValueError("Only a TopK teacher has a tail; this one would ignore it. Leave it out.")


def check_options(kind: str, jsd_weight: float, tail: str = "bucket") -> Options:
    """Raises for a value that is unknown, or that would be ignored."""
    check_choice("tail", tail, TAILS)
    check_choice("kind", kind, tuple(KINDS))
    jsd_weight = check_number("jsd_weight", jsd_weight, above=0, below=1)
    if kind != "jsd" and jsd_weight != 0.5:
        raise ValueError(
            f"kind={kind!r} would ignore jsd_weight; leave it out, or pass kind='jsd'."
        )
    return Options(kind, jsd_weight, tail)


def token_divergence(
    student: Tensor | LazyLogits,
    labels: Tensor,
    teacher: Tensor | LazyLogits | TopK,
    *,
    kind: str = "forward_kl",
    jsd_weight: float = 0.5,
    tail: str = "bucket",
    **common: Unpack[Common],
) -> Tensor:
    """How far the student's distribution `q` is from the teacher's `p`, at each live position.

    Args:
        student: Logits `[..., V]` with any strides, or a `LazyLogits`. It alone gets a gradient.
        labels: `[...]`, integers. They only say which positions are live.
        teacher: Like `student`, with its own H, bias, scale and softcap. Or a `TopK`, which lines
            up with the labels and is never shifted.
        kind: "forward_kl" for `KL(p ‖ q)`, "reverse_kl" for `KL(q ‖ p)`, or "jsd".
        jsd_weight: `b` in `b KL(p ‖ m) + (1 − b) KL(q ‖ m)`, with `m = b p + (1 − b) q`.
        tail: For a `TopK`. "bucket" adds one class that holds each side's remaining mass, and
            "renormalize" rescales both sides over the K ids.
        **common: As in `token_logprobs`. The temperature divides both sides' logits. A `TopK` must
            have been made at that temperature.

    Returns:
        The shape of `labels`, float32 (float64 for float64 input), 0 at ignored positions.
    """
    options, targets = check_options(kind, jsd_weight, tail), parse_targets(labels, common)
    check_teacher(teacher, tail)
    if isinstance(teacher, TopK):
        check_inplace(student, targets)
        classes = read_classes(teacher, targets)
        divergence = over_classes(score_student(student, classes, targets, tail), classes, *options)
    else:
        divergence, _ = over_vocabulary(student, teacher, targets, options)
    return divergence.view(targets.sequences.shape).clone()


def over_vocabulary(
    student: Tensor | LazyLogits,
    teacher: Tensor | LazyLogits,
    targets: Targets,
    options: Options,
    names: tuple[str, str] = ("student", "teacher"),
) -> tuple[Tensor, Tensor]:
    """Flat: the divergence, and the student's entropy, which has no gradient."""
    check_logits(names[0], student, targets)
    check_logits(names[1], teacher, targets)
    if targets.inplace_backward:
        raise ValueError("A divergence would ignore inplace_backward=True; leave it out.")
    return compare(student, teacher, targets, KINDS[options.kind], options.jsd_weight)
