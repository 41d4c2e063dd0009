"""Describes what users of a release can rely on.

To record a release, run this file with that release's package on the path:

    python tests/release/record.py tests/release/<commit>
"""

import dataclasses
import importlib
import inspect
import json
import sys
from pathlib import Path

import torch

import fastalign as fa

MODULES = ("", ".signals", ".integrations.hf", ".integrations.trl", ".integrations.verl")
GRPO_TYPES = "grpo bnpo dapo dr_grpo gspo luspo cispo sapo vespo gmpo"
DPO_TYPES = (
    "sigmoid hinge ipo robust sigmoid_norm exo_pair udpo discopop nca_pair bco_pair sppo_hard "
    "apo_zero apo_down aot aot_unpaired sft"
)
BASELINE_BATCHES = ([1.0, 3.0], [0.5, 0.25, 4.0], [7.0])


def parameters(function):
    """`[name, kind, default]` of each parameter; the default is None where there is none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    """Every exported callable and public method. A property or a field has no parameters."""
    found = {}
    for module in map(importlib.import_module, (f"fastalign{name}" for name in MODULES)):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value) if callable(value) else []
            if not inspect.isclass(value):
                continue
            members = dict(vars(value))
            if dataclasses.is_dataclass(value):
                members |= {field.name: None for field in dataclasses.fields(value)}
            for member, item in members.items():
                if member == "__call__" or not member.startswith("_"):
                    found[f"{path}.{member}"] = parameters(item) if inspect.isfunction(item) else []
    return found


def calls():
    """Each loss with the options that bring out all of its metrics, as functions of the logits."""
    wave = torch.arange(20, dtype=torch.float64).view(4, 5)
    labels = torch.where(wave % 7 == 3, -100, wave.long() * 5 % 11)
    old, reference = -2 - wave.sin(), -2 - wave.cos()
    gains = torch.tensor([1.0, -0.5, 2.0, -1.5])
    regularized = {"reference": reference, "kl_coef": 0.1, "entropy_coef": 0.01}
    off_policy = {"old_logprobs": old, **regularized}
    common = {"shift": True, "ignore_index": -100, "mask": wave != 9, "temperature": 0.9}
    common |= {"cu_seqlens": None, "backend": "auto", "inplace_backward": False}

    def call(loss, *arguments, **options):
        return lambda logits: loss(logits, labels, *arguments, **options)

    found = {
        "sft": call(fa.sft_loss, **common),
        "dpo/dynamic": call(fa.dpo_loss, reference, beta=fa.DynamicBeta(gains[:2])),
        "dpo/sums": call(fa.dpo_loss, reference.sum(1), beta=gains[::2], use_weighting=True),
        "dpo/forward_kl": call(
            fa.dpo_loss, reference, f_divergence_type="forward_kl", ld_alpha=0.5
        ),
        "kto": call(fa.kto_loss, reference, gains > 0, kl=0.3),
        "cpo": call(fa.cpo_loss),
        "simpo": call(fa.simpo_loss),
        "orpo": call(fa.orpo_loss),
        "ppo": call(fa.ppo_loss, gains, dual_clip=1.5, **off_policy),
        "grpo/on_policy": call(fa.grpo_loss, gains),
        "reinforce": call(fa.reinforce_loss, gains, **regularized),
        "is/sums": call(fa.is_reshape_loss, gains, old_logprobs=old.sum(1), max_weight=2.0),
        "reward": lambda logits: fa.reward_loss(logits[:, 0, 0]),
        "value": lambda logits: fa.ppo_value_loss(
            logits[..., 0], labels, old, old_values=reference
        ),
    }
    for kind in DPO_TYPES.split():
        smoothing = 0.1 if kind in ("robust", "exo_pair", "udpo") else 0.0
        found[f"dpo/{kind}"] = call(
            fa.dpo_loss, reference, loss_type=kind, label_smoothing=smoothing
        )
    for kind in GRPO_TYPES.split():
        found[f"grpo/{kind}"] = call(fa.grpo_loss, gains, loss_type=kind, **off_policy)
    for level in ("token", "sequence"):
        for normalized in (False, True):
            options = {"gamma": "adaptive", "min_ess": 0.9, "max_weight_quantile": 0.8}
            options |= {"level": level, "self_normalize": normalized, **off_policy}
            found[f"is/{level}/{normalized}"] = call(fa.is_reshape_loss, gains, **options)
    return found


def result(call, dtype=torch.float64):
    """The loss, its gradient along one direction, and the metrics."""
    wave = torch.arange(220, dtype=dtype).view(4, 5, 11)
    logits = (2 * (wave * 1.7).sin()).requires_grad_()
    loss, metrics = call(logits)
    slope = (torch.autograd.grad(loss, logits)[0] * wave.cos()).sum()
    return {name: x.item() for name, x in {"loss": loss, "slope": slope, **metrics}.items()}


def write(folder):
    folder.mkdir()
    for name, entries in (
        ("signatures", signatures()),
        ("results", {name: result(call) for name, call in calls().items()}),
    ):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    baseline = fa.signals.MovingBaseline(0.9)
    states = [baseline.state_dict()]
    for rewards in BASELINE_BATCHES[:-1]:
        baseline(torch.tensor(rewards))
        states.append(baseline.state_dict())
    torch.save(states, folder / "moving_baseline.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
