"""The loss of TRL's `DistillationTrainer`, which reads both heads itself and has no fused head.

Its `compute_loss` runs `_compute_loss` inside the forward of the student's wrapper, by way of
`_forward_redirection`. That is what gets replaced, since it is given the wrapped model.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastalign import LazyLogits
from fastalign.integrations.hf.call import ModelCall
from fastalign.integrations.hf.divergence import Teacher, head_output_of, teacher_call
from fastalign.integrations.hf.modules import find_language_model, find_projections, undisturbed
from fastalign.integrations.hf.scoring import Options
from fastalign.integrations.trl.attributes import check_stock_methods, replaced
from fastalign.integrations.trl.contract import changed, is_tested, require
from fastalign.integrations.trl.step import log_saved_share, warn_if_unused
from fastalign.logprobs import divergence
from fastalign.logprobs.targets import parse_targets

_METHODS = ("_compute_loss", "_get_last_hidden_state")
_MULTIMODAL = (
    "image_grid_thw",
    "image_position_ids",
    "image_sizes",
    "mm_token_type_ids",
    "pixel_attention_mask",
    "pixel_values",
    "spatial_shapes",
    "token_type_ids",
)


@contextmanager
def use_fastalign_divergence(trainer: Any, kind: type, options: Options) -> Iterator[None]:
    """Replace the loss of `trainer`, whose stock TRL class is `kind`."""
    require(trainer, *_METHODS, "teacher_models" if _has_several(trainer) else "teacher_model")
    if not (teachers := _teachers(trainer)):
        raise NotImplementedError(
            f"This {type(trainer).__name__} has no teacher_model, so there is no head to compare "
            "with. Leave it unpatched. hf.token_divergence takes a server's log-probs as a TopK."
        )
    check_stock_methods(trainer, kind, _METHODS, "hf.token_divergence")
    for teacher in teachers.values():
        find_projections(find_language_model(teacher))
    ours = _Redirection(trainer, kind, options)
    with replaced(trainer, _forward_redirection=ours), warn_if_unused(trainer, ours):
        yield


def _has_several(trainer: Any) -> bool:
    """Whether this TRL takes a dict of teachers, as 1.20 does."""
    return hasattr(trainer, "teacher_models")


def _teachers(trainer: Any) -> dict[str | None, nn.Module]:
    if _has_several(trainer):
        return dict(trainer.teacher_models)
    return {} if trainer.teacher_model is None else {None: trainer.teacher_model}


class _Redirection:
    """Answers for TRL's `_compute_loss`, and leaves any other method to TRL's redirection."""

    def __init__(self, trainer: Any, kind: Any, options: Options) -> None:
        self.trainer, self.kind, self.options = trainer, kind, options
        self.stock = trainer._forward_redirection
        self.unchecked, self.used = not is_tested(), False

    def __call__(self, wrapper: Any, module: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(method, "__func__", None) is not self.kind._compute_loss:
            return self.stock(wrapper, module, method, *args, **kwargs)
        if kwargs or len(args) != 3:
            raise changed("DistillationTrainer._compute_loss takes other arguments than before")
        _, inputs, count = args
        if self.unchecked:
            with undisturbed(wrapper):
                theirs = self.stock(wrapper, module, method, module, inputs, None)
                _compare(self._results(wrapper, inputs, None), theirs)
            self.unchecked = False
        self.used |= torch.is_grad_enabled()
        return self._results(wrapper, inputs, count)

    def _results(self, model: nn.Module, inputs: dict[str, Any], count: Any) -> tuple[Tensor, ...]:
        """Return the loss, the summed entropy, the token count, and each teacher's totals."""
        trainer = self.trainer
        with trainer.accelerator.autocast():
            values = _compare_models(trainer, model, inputs, self.options)
        sums, tokens = values["sums"], values["tokens"]
        total = tokens.sum()
        count = total.clamp(min=1) if count is None else torch.as_tensor(count).to(sums.device)
        results = sums.sum() / count, values["entropy"], total
        by_teacher = torch.stack([sums.detach(), tokens.to(sums.dtype)])
        return (*results, by_teacher) if _has_several(trainer) else results


def _compare_models(
    trainer: Any, model: nn.Module, inputs: dict[str, Any], options: Options
) -> dict[str, Tensor]:
    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
    trained = inputs["completion_mask"] * inputs.get("tool_mask", 1) != 0
    labels = ids.where(F.pad(trained, (inputs["prompt_ids"].shape[1], 0)), -100)
    media = {name: inputs[name] for name in _MULTIMODAL if inputs.get(name) is not None}
    student = ModelCall(model, ids, labels, {"attention_mask": mask, **media}, strict=False)

    teachers, shares = _teachers(trainer), []
    owners = inputs["teacher_id"] if None not in teachers else [None] * len(ids)
    parts: list[tuple[Teacher | None, Tensor]] = []
    for name, teacher in teachers.items():
        own = torch.tensor([owner == name for owner in owners], device=ids.device)
        rows = [row for row, owner in enumerate(owners) if owner == name]
        if not rows and not _is_collective(trainer):
            parts.append((None, own))
            continue
        rows = rows or [0]
        changes = {"input_ids": ids[rows], "attention_mask": mask[rows]}
        call = teacher_call(student, teacher, changes, rows)
        output, share = head_output_of(call, options)
        parts.append((_among(output, rows, ids), own))
        shares.append(share)

    def measure(logits: LazyLogits, labels: Tensor, options: Options) -> dict[str, Tensor]:
        return _sums(logits, labels, parts, trainer.beta, options)

    values, _ = student.run(replace(options, temperature=trainer.temperature), measure)
    for share in (*shares, values.get("saved_share")):
        if share is not None:
            log_saved_share(trainer, share)
    return values


def _is_collective(trainer: Any) -> bool:
    """Under ZeRO-3 every rank must run every teacher."""
    plugin = trainer.args.deepspeed_plugin
    return plugin is not None and plugin.zero_stage == 3


def _among(teacher: Teacher, rows: list[int], batch: Tensor) -> Teacher:
    """Place the teacher's output at those `rows` of the batch."""
    if len(rows) == len(batch):
        return teacher
    in_place = torch.arange(batch[rows].numel()).view(len(rows), -1)
    node = torch.zeros_like(batch)
    node[rows] = (in_place if teacher.node is None else teacher.node).to(node)
    return teacher._replace(node=node)


def _sums(
    student: LazyLogits,
    labels: Tensor,
    teachers: list[tuple[Teacher | None, Tensor]],
    beta: float,
    options: Options,
) -> dict[str, Tensor]:
    """Sum the divergence and count the tokens for each teacher, and sum the student's entropy."""
    kind = {0: "forward_kl", 1: "reverse_kl"}.get(beta, "jsd")  # type: ignore[call-overload]
    choices = divergence.check_options(kind, beta if kind == "jsd" else 0.5)
    sums, tokens, entropy = [], [], torch.zeros((), device=labels.device)
    for teacher, rows in teachers:
        own = labels.where(rows.to(labels.device)[:, None], -100)
        tokens.append((own[:, 1:] != -100).sum())
        if teacher is None:
            sums.append(torch.zeros_like(entropy))
            continue
        logits, places, common = options.rows(student, own)
        targets = parse_targets(places.labels, common)
        found = divergence.over_vocabulary(logits, teacher.at(places), targets, choices)
        sums.append(found[0].sum())
        entropy = entropy + found[1].detach().sum()
    return {"sums": torch.stack(sums), "tokens": torch.stack(tokens), "entropy": entropy}


def _compare(ours: tuple[Tensor, ...], theirs: Any) -> None:
    """Refuse a newer TRL whose loss differs from ours, as it would with a new term."""
    try:
        per_token = [
            [x[0], *(value / ours[2].clamp(min=1) for value in x[1:])] for x in (ours, theirs)
        ]
        # Loose enough for TRL's logits, which half precision rounds.
        torch.testing.assert_close(*per_token, rtol=0.02, atol=0.02, check_dtype=False)
    except (AssertionError, LookupError, TypeError) as error:
        raise changed(
            "on the first batch, DistillationTrainer's own loss and metrics are not those of the "
            "divergence between the two models' forwards"
        ) from error
