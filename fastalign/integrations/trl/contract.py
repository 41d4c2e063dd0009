"""Checks the installed TRL for what `patch` relies on, since its version number cannot say."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch
import trl
from transformers import AutoConfig, AutoModelForCausalLM

from fastalign.integrations.hf.scoring import Options
from fastalign.integrations.trl.forward import Fused

OLDEST, NEWEST = (1, 15), (1, 20)
"""The first and last release that the tests run on. `make test-trl` runs the first."""

_SETTINGS = {"model", "temperature", "cast_lm_head_to_fp32", "outputs"}
_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def is_tested() -> bool:
    return OLDEST <= tuple(map(int, trl.__version__.split(".")[:2])) <= NEWEST


def changed(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"TRL {trl.__version__} is installed, and fastalign cannot patch it: {what}. Install "
        f"'trl>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}', or update fastalign."
    )


def require(owner: Any, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise changed(f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")


def check_trl() -> frozenset[str]:
    """Refuses a TRL whose head differs from ours. Returns the keywords that only its head takes."""
    from trl.trainer import utils

    require(utils, "add_fused_lm_head", "FusedCausalLMOutput")
    settings = set(inspect.signature(utils.add_fused_lm_head).parameters)
    if settings != _SETTINGS:
        raise changed(f"the settings of its head differ in {sorted(settings ^ _SETTINGS)}")
    if is_tested():
        return frozenset()
    with torch.random.fork_rng(devices=()), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(0)
        unknown = _compare_heads(utils.add_fused_lm_head)
    warnings.warn(
        f"fastalign is tested up to TRL {NEWEST[0]}.{NEWEST[1]}, and TRL {trl.__version__} is "
        "installed. The two heads agree on a small model. Compare a few steps with and without "
        "patch before a long run.",
        stacklevel=3,
    )
    return unknown


def _compare_heads(add_head: Any) -> frozenset[str]:
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = AutoConfig.for_model("llama", num_hidden_layers=1, initializer_range=0.3, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    ours = Fused(model, model.forward, Options(_OUTPUTS, 0.7, "torch"))
    add_head(model, temperature=0.7, outputs=("log_probs", *_OUTPUTS))
    keywords = inspect.signature(model.forward, follow_wrapped=False).parameters.values()
    declared = {x.name for x in keywords if x.kind is x.KEYWORD_ONLY}

    ids = torch.randint(32, (2, 6))
    labels = ids.masked_fill(torch.arange(6) < 2, -100)
    calls: list[dict[str, Any]] = [
        {"labels": labels},
        {"shift_labels": labels, "num_items_in_batch": 5},
    ]
    if {"support_ids", "score_ids"} <= declared:
        support = torch.stack([(ids + 7) % 32, ids, (ids + 1) % 32, torch.full_like(ids, -1)], -1)
        calls.append({"labels": labels, "support_ids": support, "score_ids": support[..., 1:]})
    for inputs in calls:
        try:
            theirs = model(input_ids=ids, fused_lm_head=True, **inputs)
            found = ours(ids, **inputs)
            # Loose enough for matmuls that the user has let run in bfloat16.
            torch.testing.assert_close(dict(found), dict(theirs), rtol=0.02, atol=0.02)
        except (AssertionError, AttributeError, TypeError) as error:
            raise changed("its head takes or returns something else than before") from error
    return frozenset(declared - {"fused_lm_head", *inspect.signature(ours).parameters})
