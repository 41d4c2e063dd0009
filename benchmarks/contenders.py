"""fastalign and its peers, each as a function from a case's inputs to the loss."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fastalign as fa
from benchmarks import distillation
from benchmarks.cases import DIVERGENCES, Case, Inputs, Loss

BETA, EPSILON = 0.1, 0.2
OWN_BACKENDS = {"cpu": "cpu", "cuda": "triton"}

#: From `[n, H]` (or logits), the weight (or None) and `[n]` labels to `[n]` log-probs.
Scorer = Callable[[Tensor, Any, Tensor], Tensor]


@dataclass(frozen=True)
class Contender:
    """One way to compute a case's loss.

    Attributes:
        build: Takes the case, its inputs and one of `settings`.
        settings: Values of its main knob, by device. The fastest counts; the first usually is.
        package: Must be installed.
        starts: Whether it takes "hidden" states, "logits" or both.
        environment: Variables for its process.
        serves: Whether a case has a use for it.
    """

    label: str
    build: Callable[[Case, Inputs, Any], Loss]
    settings: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    package: str = "torch"
    starts: tuple[str, ...] = ("hidden", "logits")
    devices: tuple[str, ...] = ("cpu", "cuda")
    losses: tuple[str, ...] = ("dpo", "grpo", "logprobs")
    environment: dict[str, str] = field(default_factory=dict)
    serves: Callable[[Case], bool] = lambda _: True

    def applies(self, case: Case, device: str) -> bool:
        start = "hidden" if case.hidden else "logits"
        fits = start in self.starts and device in self.devices and case.loss in self.losses
        return fits and self.serves(case)

    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def is_peer(name: str) -> bool:
    return not name.startswith("fastalign")


def backend_of(case: Case, device: str, setting: str | None = None) -> str:
    """Never "auto", which could fall back and have another backend timed under this one's name."""
    return setting or case.backend or OWN_BACKENDS[device]


def _fastalign(case: Case, inputs: Inputs, setting: str | None, **head: Any) -> Loss:
    chosen = backend_of(case, inputs.hidden.device.type, setting)

    def source(hidden: Tensor, weight: Tensor | None) -> Tensor | fa.LazyLogits:
        return hidden if weight is None else fa.LazyLogits(hidden, weight, **head)

    def loss() -> Tensor:
        policy = source(inputs.hidden, inputs.weight)
        if case.loss == "dpo":
            reference = source(inputs.reference_hidden, inputs.reference_weight)
            return fa.dpo_loss(policy, inputs.labels, reference, beta=BETA, backend=chosen).loss
        if case.loss in DIVERGENCES:
            teacher = fa.LazyLogits(inputs.reference_hidden, inputs.reference_weight)  # type: ignore[arg-type]
            return fa.distill_loss(
                policy, inputs.labels, teacher, kind=case.loss, backend=chosen
            ).loss
        if case.loss == "grpo":
            return fa.grpo_loss(policy, inputs.labels, inputs.advantages, backend=chosen).loss
        logprobs = fa.token_logprobs(policy, inputs.labels, backend=chosen)
        return _objective(case.loss, logprobs, logprobs, inputs.labels, inputs.advantages)

    return loss


def _objective(
    loss: str, policy: Tensor, reference: Tensor, labels: Tensor, gain: Tensor
) -> Tensor:
    """The loss from `[B, T]` log-probs that are 0 where ignored."""
    if loss == "dpo":
        chosen, rejected = (policy - reference).sum(1).chunk(2)
        return -functional.logsigmoid(BETA * (chosen - rejected)).mean()
    if loss == "logprobs":
        return -(policy * gain[:, None]).mean()
    live, ratio, gain = labels >= 0, (policy - policy.detach()).exp(), gain[:, None]
    losses = -torch.minimum(ratio * gain, ratio.clamp(1 - EPSILON, 1 + EPSILON) * gain)
    return ((losses * live).sum(1) / live.sum(1)).mean()


def _from_scorer(case: Case, inputs: Inputs, scorer: Scorer, *, live_only: bool = True) -> Loss:
    """The loss around a peer's per-token log-probs."""
    labels = inputs.labels.flatten()

    def score(hidden: Tensor, weight: Tensor | None, rows: Tensor | None) -> Tensor:
        hidden = hidden.flatten(0, 1)
        if rows is None:
            return scorer(hidden, weight, labels).view_as(inputs.labels)
        found = scorer(hidden[rows], weight, labels[rows]).float()
        return found.new_zeros(len(labels)).index_put((rows,), found).view_as(inputs.labels)

    def loss() -> Tensor:
        rows = (labels >= 0).nonzero()[:, 0] if live_only and case.live < 1 else None
        reference = labels
        if case.loss == "dpo":
            with torch.no_grad():
                reference = score(inputs.reference_hidden, inputs.reference_weight, rows)
        policy = score(inputs.hidden, inputs.weight, rows)
        return _objective(case.loss, policy, reference, inputs.labels, inputs.advantages)

    return loss


def naive_logprobs(hidden: Tensor, weight: Tensor | None, labels: Tensor) -> Tensor:
    """Whole logits, widened to float32 as Transformers does."""
    logits = hidden if weight is None else hidden @ weight.T
    return -functional.cross_entropy(logits.float(), labels, reduction="none")


def _gathered_logprobs(hidden: Tensor, weight: Tensor | None, labels: Tensor) -> Tensor:
    """The same for live rows, in the form that the compiler does best with."""
    logits = (hidden if weight is None else hidden @ weight.T).float()
    columns = torch.arange(logits.shape[1], device=logits.device)
    return torch.where(columns == labels[:, None], logits, 0).sum(1) - logits.logsumexp(1)


def compiled_scorer(form: str) -> Scorer:
    function = naive_logprobs if form == "cross_entropy" else _gathered_logprobs
    return torch.compile(function, fullgraph=True, dynamic=False)


def trl_scorer(chunk: int) -> Scorer:
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import selective_log_softmax

    def scorer(hidden: Tensor, weight: Tensor | None, labels: Tensor) -> Tensor:
        if weight is None:
            return selective_log_softmax(hidden[None], labels[None])[0]
        options = (1.0, chunk, None, 1.0, ())
        return ChunkedLogProbFunction.apply(hidden, weight, None, labels, *options)[0]

    return scorer


def linear_cross_entropy_scorer(chunk: int) -> Scorer:
    if not hasattr(functional, "linear_cross_entropy"):
        raise ImportError("this torch has no linear_cross_entropy")
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk, chunking_method=None)
    return lambda hidden, weight, labels: (
        -functional.linear_cross_entropy(hidden, weight, labels, reduction="none", options=options)
    )


def liger_kernel_scorer(_: None) -> Scorer:
    """Liger's GPU kernels: from hidden states it picks CuTe or cuTile by itself."""
    from liger_kernel.ops import fused_linear_scaled_cross_entropy as fused
    from liger_kernel.transformers.functional import liger_cross_entropy

    def scorer(hidden: Tensor, weight: Tensor | None, labels: Tensor) -> Tensor:
        if weight is None:  # it overwrites the logits, which the next run needs
            return -liger_cross_entropy(hidden.clone(), labels, reduction="none")
        return -fused.LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, labels)

    return scorer


def _cut_scorer(_: None) -> Scorer:
    from cut_cross_entropy import linear_cross_entropy

    return lambda *tensors: -linear_cross_entropy(*tensors, reduction="none")


def _flash_scorer(_: None) -> Scorer:
    from flash_attn.ops.triton.cross_entropy import cross_entropy_loss

    def scorer(hidden: Tensor, weight: Tensor | None, labels: Tensor) -> Tensor:
        logits = hidden if weight is None else hidden @ weight.T
        return -cross_entropy_loss(logits, labels, inplace_backward=weight is not None)[0]

    return scorer


def _liger(case: Case, inputs: Inputs, chunk: int) -> Loss:
    """Liger's fused losses take the padded batch; `chunk` counts pairs or sequences."""
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss, LigerFusedLinearGRPOLoss

    hidden, weight, reference_hidden, reference_weight, labels, advantages = inputs
    if case.loss == "dpo":
        dpo = LigerFusedLinearDPOLoss(beta=BETA, chunk_size=chunk)
        return lambda: dpo(weight, hidden, labels, None, reference_hidden, reference_weight)[0]
    grpo = LigerFusedLinearGRPOLoss(0.0, use_ref_model=False, chunk_size=chunk, loss_type="grpo")
    return lambda: grpo(hidden, weight, labels.clamp(min=0), labels >= 0, advantages)[0]


def _on_live_rows(make: Callable[[Any], Scorer]) -> Callable[[Case, Inputs, Any], Loss]:
    return lambda case, inputs, setting: _from_scorer(case, inputs, make(setting))


def _naive(case: Case, inputs: Inputs, _: None) -> Loss:
    return _from_scorer(case, inputs, naive_logprobs, live_only=False)


_FORMS = dict.fromkeys(("cpu", "cuda"), ("logsumexp", "cross_entropy"))
_GPU, _HIDDEN = ("cuda",), ("hidden",)
_ALL = (*Contender.losses, *DIVERGENCES)
_KL_FORMS = dict.fromkeys(("cpu", "cuda"), ("log_softmax", "logsumexp"))
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
_DISTILS = partial(Contender, losses=DIVERGENCES)

CONTENDERS = {
    "fastalign": Contender("fastalign", _fastalign, losses=_ALL),
    "fastalign-cuda": Contender(
        "fastalign, cuda backend", _fastalign, {"cuda": ("cuda",)}, devices=_GPU, losses=_ALL
    ),
    "fastalign-shortlist": Contender(
        "fastalign, grad_noise=0.01",
        partial(_fastalign, grad_noise=0.01),
        serves=lambda case: bool(case.text),
    ),
    "fastalign-auto": Contender(
        'fastalign, cache_bytes="auto"',
        partial(_fastalign, cache_bytes="auto"),
        losses=_ALL,
        serves=lambda case: case.head == "trains" and case.live_tokens > case.hidden > 0,
    ),
    "naive": Contender("naive PyTorch", _naive),
    "compiled": Contender("live rows, compiled", _on_live_rows(compiled_scorer), _FORMS),
    "compiled-huge-pages": Contender(
        "live rows, compiled, huge pages",
        _on_live_rows(compiled_scorer),
        _FORMS,
        devices=("cpu",),
        environment=_HUGE_PAGES,
    ),
    "liger": Contender(
        "Liger",
        _liger,
        {"cpu": (4, 1), "cuda": (1, 4)},
        "liger_kernel",
        _HIDDEN,
        losses=("dpo", "grpo"),
    ),
    "trl": Contender(
        "TRL, live rows",
        _on_live_rows(trl_scorer),
        {"cpu": (2048, 32768), "cuda": (8192, 32768)},
        "trl",
    ),
    "linear-cross-entropy": Contender(
        "F.linear_cross_entropy, live rows",
        _on_live_rows(linear_cross_entropy_scorer),
        {"cpu": (1024, 256), "cuda": (1024, 4096)},
        starts=_HIDDEN,
    ),
    "liger-kernels": Contender(
        "Liger's Triton and CuTe kernels",
        _on_live_rows(liger_kernel_scorer),
        package="liger_kernel",
        devices=_GPU,
    ),
    "cut-cross-entropy": Contender(
        "Cut Cross-Entropy", _on_live_rows(_cut_scorer), {}, "cut_cross_entropy", _HIDDEN, _GPU
    ),
    "flash-attn": Contender(
        "flash-attn's cross-entropy", _on_live_rows(_flash_scorer), {}, "flash_attn", devices=_GPU
    ),
    "naive-divergence": _DISTILS("whole logits", distillation.naive),
    "compiled-divergence": _DISTILS("whole logits, compiled", distillation.compiled, _KL_FORMS),
    "compiled-divergence-huge-pages": _DISTILS(
        "whole logits, compiled, huge pages",
        distillation.compiled,
        _KL_FORMS,
        devices=("cpu",),
        environment=_HUGE_PAGES,
    ),
    "trl-divergence": _DISTILS("TRL's ChunkedDivergenceFunction", distillation.trl, package="trl"),
    "liger-divergence": _DISTILS(
        "Liger's fused JSD",
        distillation.liger,
        {"cpu": (1024, 256), "cuda": (1024, 4096)},
        "liger_kernel",
    ),
}
