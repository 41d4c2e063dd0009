"""Answers TRL's `model(..., fused_lm_head=True)` with fastalign's primitive."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fastalign.integrations.hf.modules import undisturbed
from fastalign.integrations.hf.patching import replace_forward, restore_forward
from fastalign.integrations.hf.scoring import Options, head_of, repeatable, score

_SWITCH = "_fastalign_head"


@contextmanager
def use_fastalign_head(fused: Fused) -> Iterator[None]:
    def answer(self: PreTrainedModel, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.pop("fused_lm_head", False):
            return own(*args, **kwargs)
        is_copy = self is not fused.model
        head = Fused(self, own, fused.options, fused.unknown_keywords) if is_copy else fused
        return head(*args, **kwargs)

    replace_forward(fused.model, _SWITCH, answer)
    try:
        yield
    finally:
        restore_forward(fused.model, _SWITCH)


@dataclass(eq=False)
class Fused:
    """The `fused_lm_head=True` branch of the forward that TRL gives a model.

    Attributes:
        unknown_keywords: Those that a newer TRL's head takes, and fastalign has never seen.
        unchecked: TRL's own head has computed the reference log-probs, and may have misread them.
    """

    model: PreTrainedModel
    stock: Callable[..., Any]
    options: Options
    unknown_keywords: frozenset[str] = frozenset()
    on_saved_share: Callable[[float], None] | None = None
    unchecked: bool = False
    mixed_precision: bool = False
    used: bool = False
    detach_entropy: bool | None = None
    smoothing: float = 0.0

    def __call__(
        self,
        input_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        shift_labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        router_aux_loss_coef: float | None = None,
        **kwargs: Any,
    ) -> Any:
        # Imported late, so that an older TRL is refused with the cause, not by an ImportError.
        from trl.trainer.utils import FusedCausalLMOutput

        for name in self.unknown_keywords:
            if kwargs.pop(name, None) is not None:
                raise NotImplementedError(
                    f"fastalign does not know {name} of TRL's head. Call unpatch(trainer)."
                )
        self.used |= torch.is_grad_enabled()
        shift = shift_labels is None
        targets = labels if shift else shift_labels
        if targets is None:
            raise ValueError("fused_lm_head=True needs labels or shift_labels.")
        config = self.model.config.get_text_config()
        inputs = {**kwargs, "input_ids": input_ids, "use_cache": False, "return_dict": True}
        if getattr(config, "output_router_logits", False):
            inputs.setdefault("output_router_logits", True)
        if self.unchecked:
            self._check_references(repeatable(inputs), targets)

        values, output = self._score(inputs, targets, shift, support_ids, score_ids)
        log_probs = values.pop("logprobs")
        mask = targets[:, int(shift) :].to(log_probs.device) != -100
        count = mask.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        loss, aux_loss = -log_probs.sum() / count, None
        if inputs.get("output_router_logits"):
            aux_loss = _aux_loss(output, config, inputs.get("attention_mask"), like=loss)
            if router_aux_loss_coef is None:
                router_aux_loss_coef = getattr(config, "router_aux_loss_coef", 0.0)
            loss = loss + router_aux_loss_coef * aux_loss.to(loss.device)
        return FusedCausalLMOutput(
            loss=loss, log_probs=log_probs, label_mask=mask, aux_loss=aux_loss, **values
        )

    def _score(
        self,
        inputs: dict[str, Any],
        labels: Tensor,
        shift: bool,
        support: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> tuple[dict[str, Tensor], Any]:
        outputs, epsilon = self.options.outputs, self.smoothing
        options = replace(
            self.options,
            outputs=(*outputs, "mean_logprobs") if epsilon else outputs,
            shift=shift,
            detach_entropy=self.detach_entropy,
            support=support,
            ids=ids,
        )
        head = head_of(self.model, self.stock, inputs)
        values, output = score(self.model, head, self.stock, inputs, labels, options)
        if options.share_prefixes and self.on_saved_share:
            self.on_saved_share(values["saved_share"])
        found = {name: values[name] for name in ("logprobs", *outputs)}
        if epsilon:
            found["logprobs"] = found["logprobs"].lerp(values["mean_logprobs"], epsilon)
        if ids is not None:
            # An id that the model rules out has −∞, which TRL would multiply by 0.
            scores = values["id_logprobs"]
            found["score_log_probs"] = scores.clamp(min=torch.finfo(scores.dtype).min)
        # TRL leaves out the first position. Copies, since FSDP2 warns of a view.
        return {name: value[:, int(shift) :].clone() for name, value in found.items()}, output

    @torch.compiler.disable
    def _check_references(self, inputs: dict[str, Any], labels: Tensor) -> None:
        """Where TRL's head misreads the model, its references would bias every log-ratio."""
        with undisturbed(self.model):
            theirs = self.stock(**inputs, labels=labels, fused_lm_head=True).log_probs
            ours, _ = self._score(inputs, labels, shift=True)
        # TRL rounds its logits, so the two differ in proportion to their size.
        half = self.mixed_precision or self.model.dtype.itemsize < 4
        live = labels[:, 1:].to(theirs.device) != -100
        allowed = (0.1 if half else 0.005) * (1 + ours["mean_logits"][live].abs().mean())
        gap = (ours["logprobs"] - theirs)[live].abs().mean()
        if gap > allowed:
            raise NotImplementedError(
                f"precompute_ref_log_probs ran on TRL's own head, whose log-probs for "
                f"{type(self.model).__name__} are off by {gap:.3g} a token from the model's "
                "forward. Set precompute_ref_log_probs=False."
            )
        self.unchecked = False


def _aux_loss(output: Any, config: Any, attention_mask: Tensor | None, like: Tensor) -> Tensor:
    """Return the model's own balance loss, or Mixtral's if it has none, as TRL does."""
    if isinstance(getattr(output, "aux_loss", None), Tensor):
        return output.aux_loss
    if not hasattr(output, "router_logits"):
        raise NotImplementedError(
            f"router_aux_loss_coef is not 0, but the model's {type(output).__name__} has no "
            "router_logits. Set router_aux_loss_coef=0."
        )
    if not output.router_logits:
        return torch.zeros_like(like)
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    experts = output.router_logits[0].shape[-1]
    return load_balancing_loss_func(
        output.router_logits, experts, config.num_experts_per_tok, attention_mask
    )
