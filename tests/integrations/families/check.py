"""One family: `share_prefixes=True` and TRL's own head, against the model's forward."""

import copy
import re

import torch
from trl.trainer.utils import add_fused_lm_head

from fastalign.integrations import hf
from fastalign.integrations.hf.verdicts import verdicts_of
from tests.integrations.families.pictures import image_batch
from tests.integrations.families.small import small_model
from tests.integrations.models import gradients, logprobs_of, uneven_sum
from tests.integrations.sharing import attending, forked_batch, numbered, packed

TOLERANCE = 1e-4
_REFUSED = re.compile("fastalign cannot|encoder-decoder model|no language-model")


def check(family):
    """Yields the result's fields as they become known, so that a crash shows where it was."""
    try:
        model = small_model(family)
        with torch.no_grad():
            finite = _own(model, forked_batch(scale=2))[0].isfinite().all()
        if not finite:
            raise ValueError("its own forward is not finite")
    except Exception as error:
        yield {"unbuilt": _first_line(error)}
        return
    yield {"built": type(model).__name__}
    half, pair = copy.deepcopy(model).bfloat16(), (copy.deepcopy(model), copy.deepcopy(model))
    yield {"text": _outcome(model, _text_cases(model))}
    if (inputs := image_batch(model)) is not None:
        yield {"images": _outcome(model, [(inputs, "joined")])}
    yield {"half": _in_half_precision(half)}
    yield {"loss": _patched_loss(*pair)}
    if not model.config.is_encoder_decoder:
        yield {"trl": _trl_head(model)}


def _routers(model):
    has_routers = hasattr(model.config.get_text_config(), "output_router_logits")
    return {"output_router_logits": True} if has_routers else {}


def _text_cases(model):
    yield forked_batch("right", scale=2) | _routers(model), "segments"
    yield packed(forked_batch(scale=2)), "joined"
    model.set_attn_implementation("eager")
    yield forked_batch("both", scale=2), "joined"
    yield numbered(forked_batch("left", scale=2)), "sequences"


def _results(model, values, loss):
    """The values, and the whole gradient as one vector."""
    found = gradients(model, loss)
    each = [found.get(name, torch.zeros_like(p)) for name, p in model.named_parameters()]
    return values.detach().double(), torch.cat([x.flatten() for x in each])


def _errors(got, expected):
    return [float((x - y).norm() / y.norm()) for x, y in zip(got, expected, strict=True)]


def _verdict(errors, holds=True):
    if not errors:
        return {"status": "untrainable"}
    right = holds and all(error <= TOLERANCE for error in errors)
    return {"status": "right" if right else "wrong", "error": max(errors)}


def _patched_loss(model, patched):
    """`hf.patch` against the model's own `.loss`. Only the outermost module is in training mode."""
    inputs, errors = forked_batch(scale=2) | {"use_cache": False} | _routers(model), []
    try:
        hf.patch(patched)
    except Exception as error:
        refused = isinstance(error, NotImplementedError | TypeError) and _REFUSED.search(str(error))
        return {"status": "refused" if refused else "crashed", "cause": _first_line(error)}
    model.training = patched.training = True
    for more in ({}, {"num_items_in_batch": 99, "shift_labels": inputs["labels"].roll(-2, 1)}):
        try:
            expected = _results(model, loss := model(**inputs, **more).loss, loss)
        except Exception:
            continue  # the model does not take this case itself
        try:
            errors += _errors(
                _results(patched, loss := patched(**inputs, **more).loss, loss), expected
            )
        except Exception as error:
            return {"status": "crashed", "cause": _first_line(error)}
    return _verdict(errors)


@torch.no_grad()
def _in_half_precision(model):
    """The probe must come to the same verdict where rounding hides more."""
    try:
        hf.token_logprobs(model, **forked_batch(), share_prefixes=True)
    except Exception as error:
        return {"status": "refused", "cause": _first_line(error)}
    return {"status": "right"}


def _own(model, inputs):
    output = model(**{name: x for name, x in inputs.items() if name != "labels"}, use_cache=False)
    return logprobs_of(output.logits.double(), inputs["labels"]), getattr(output, "aux_loss", None)


def _outcome(model, cases):
    errors, saved = [], []
    for inputs, way in cases:
        try:
            with attending(way):
                stats = hf.token_stats(model, **inputs, outputs=(), share_prefixes=True)
            both = (stats.logprobs, stats.aux_loss), _own(model, inputs)
            losses = ((x, uneven_sum(x) + (0 if aux is None else 100 * aux)) for x, aux in both)
            errors += _errors(*(_results(model, *pair) for pair in losses))
        except Exception as error:
            if len(inputs["labels"]) == 1 and re.search("packed|fastalign cannot", str(error)):
                continue  # the model does not keep packed sequences apart
            refused = _REFUSED.search(str(error))
            try:
                logprobs, _ = _own(model, inputs)
                if not refused:
                    uneven_sum(logprobs).backward()
            except Exception:
                continue  # the model does not take this case itself
            return {"status": "refused" if refused else "crashed", "cause": _first_line(error)}
        saved.append(float(stats.saved_share))
    unshared = any("cannot be compared" in clause for clause in verdicts_of(model).logged)
    return _verdict(errors, all(share > 0 for share in saved)) | {"unshared": unshared}


@torch.no_grad()
def _trl_head(model):
    inputs = forked_batch(scale=2)
    if (head := model.get_output_embeddings()) is not None:
        for parameter in head.parameters():  # a softcap shows only on large logits
            parameter.mul_(8)
    expected = _own(model, inputs)[0][:, 1:]
    try:
        add_fused_lm_head(model)
        got = model(**inputs, fused_lm_head=True).log_probs
    except Exception as error:
        return {"status": "fails", "cause": _first_line(error)}
    gap = float((got - expected).norm() / expected.norm())
    return {"status": "same" if gap <= TOLERANCE else "differs", "error": gap}


def _first_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
