"""The trainers that `patch` knows, and those of their options that it refuses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fastalign.integrations.trl.forward import REFUSED


@dataclass(frozen=True)
class Kind:
    """How one of TRL's trainers uses its policy.

    Attributes:
        outputs: What it reads beside the log-probs.
        attributes: What fastalign reads from it, and must not take for absent if TRL renames it.
        samples: It scores at the temperature that it generates with.
        shuffles: It shuffles the rows of its groups over micro-batches.
        fused: It calls TRL's fused head. Otherwise it is one of the two in `pairs.py`.
    """

    outputs: tuple[str, ...]
    attributes: tuple[str, ...]
    samples: bool = False
    shuffles: bool = False
    fused: bool = True


_GROUPS = ("_metrics", "temperature", "aux_loss_enabled")
_PAIRS = ("_stored_metrics", "aux_loss_enabled", "concatenated_inputs", "concatenated_forward")

KINDS = {
    "SFTTrainer": Kind(("entropy", "is_top1"), ("_metrics", "padding_free")),
    "DPOTrainer": Kind(("entropy", "mean_logits", "is_top1"), ("_metrics", "use_weighting")),
    "KTOTrainer": Kind(("entropy", "mean_logits"), ("_metrics",)),
    "GRPOTrainer": Kind(
        ("entropy",),
        (*_GROUPS, "loss_type", "top_entropy_quantile", "_entropy_bonus_enabled"),
        samples=True,
        shuffles=True,
    ),
    "RLOOTrainer": Kind(("entropy",), _GROUPS, samples=True, shuffles=True),
    "AsyncGRPOTrainer": Kind(("entropy",), _GROUPS, samples=True),
    "ORPOTrainer": Kind(("mean_logits",), (*_PAIRS, "padding_value"), fused=False),
    "CPOTrainer": Kind(("mean_logits",), (*_PAIRS, "pad_token_id", "cpo_alpha"), fused=False),
}


def stock_class(trainer: Any) -> type:
    # By name: importing a trainer that the user has not would load its dependencies too.
    for base in type(trainer).__mro__:
        kind = KINDS.get(base.__name__)
        if kind and base.__module__.startswith("trl.trainer." if kind.fused else "trl."):
            return base
    raise NotImplementedError(
        f"{type(trainer).__module__}.{type(trainer).__name__} is not supported; expected an "
        f"instance of TRL's {', '.join(KINDS)} (AsyncGRPOTrainer from trl, not trl.experimental). "
        "docs/trl.md has a recipe for other trainers."
    )


def check_options(trainer: Any, name: str, share_prefixes: bool) -> None:
    args = trainer.args
    if getattr(getattr(trainer, "vllm_generation", None), "return_sampling_mask", False):
        raise NotImplementedError(REFUSED["support_ids"])
    if name == "AsyncGRPOTrainer":
        if args.score_centering:
            raise NotImplementedError(REFUSED["score_ids"])
        if args.top_p < 1 or args.top_k > 0:
            raise NotImplementedError(REFUSED["support_ids"])
    if name == "SFTTrainer":
        smoothing = args.label_smoothing_factor > 0 and args.loss_type == "nll"
        if smoothing or trainer.compute_loss_func is not None:
            raise NotImplementedError(
                f"With {'label_smoothing_factor' if smoothing else 'compute_loss_func'}, "
                "SFTTrainer takes its loss from the whole logits, and fastalign has nothing to "
                "replace. Leave it out, or leave the trainer unpatched."
            )
    if share_prefixes and (cause := _already_packed(trainer, name)):
        raise NotImplementedError(
            f"share_prefixes=True needs one whole sequence to a row, but {cause}. "
            "Leave share_prefixes off."
        )


def _already_packed(trainer: Any, name: str) -> str | None:
    args, parallel = trainer.args, trainer.accelerator.parallelism_config
    if name == "AsyncGRPOTrainer":
        return "AsyncGRPOTrainer packs its rows, and shares their prefixes itself"
    if name == "SFTTrainer":
        packing = (args.packing or args.eval_packing) and args.packing_strategy != "wrapped"
        if packing or trainer.padding_free:
            return "packing and padding_free join sequences, and leave no padding to remove"
    if parallel is not None and (parallel.cp_enabled or parallel.sp_enabled):
        return "context and sequence parallelism split the rows among processes"
    return None
