"""docs/model-families.md, from the results of the sweep."""

import re
import textwrap
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

from tests.integrations.families.check import TOLERANCE

PAGE = Path(__file__).parents[3] / "docs" / "model-families.md"
_EITHER = {"right", "refused"}


def failed(result):
    found = {result.get(part, {}).get("status") for part in ("text", "images", "loss")}
    half, text = (result.get(part, {}).get("status") for part in ("half", "text"))
    return "died" in result or bool(found & {"wrong", "crashed"}) or {half, text} == _EITHER


def render(results):
    def having(part, status):
        found = {family: result.get(part, {}) for family, result in results.items()}
        return {family: x for family, x in found.items() if x.get("status") == status}

    right, refused = having("text", "right"), having("text", "refused")
    pictured = having("images", "right")
    unchecked = [family for family in results if family not in right | refused]
    refused |= having("images", "refused")
    worst = max(x["error"] for x in [*right.values(), *pictured.values()])
    paragraphs = [
        "# Model families",
        f"`make test-families` writes this page. It builds each causal and image-text family of "
        f"Transformers {version('transformers')} with a few narrow layers, random weights and "
        f"short windows, and compares with the model's own forward, in float32 on a CPU. A family "
        f"is named by its `config.model_type`.",
        "## Shared prefixes",
        f"With [`share_prefixes=True`](models.md#shared-prefixes), {len(right)} families "
        "are right on "
        f"text and {len(having('text', 'refused'))} are refused. None is wrong. Each gets right, "
        f"left and two-sided padding, a packed row, each way to attend, and its experts' "
        f"balance loss. Right means a relative error under {TOLERANCE:.0e}, in the log-probs and "
        f"in the whole gradient. The largest is {worst:.0e}. In bfloat16 the same families are "
        f"accepted and refused.",
        "### Refused",
        "Your model is [probed](models.md#what-is-not-shared) as it is configured, so "
        "its result can differ from that of its family's default config.",
        _table("Cause", {family: _cause(x["cause"]) for family, x in refused.items()}),
        "### Right",
        _names(right),
        "These were also checked with images, and share equal ones:",
        _names(family for family, x in pictured.items() if not x["unshared"]),
        "## `hf.patch`",
        f"{len(having('loss', 'right'))} families give their own `.loss` and its gradient, with "
        f"`num_items_in_batch`, `shift_labels` and their experts' loss. None is wrong. `patch` "
        f"refuses these:",
        _table("Cause", {x: _cause(y["cause"]) for x, y in having("loss", "refused").items()}),
        "## TRL's own head",
        f"TRL {version('trl')} scores tokens with a fused head of its own. It agrees with the "
        f"model's forward on {len(having('trl', 'same'))} families. On these it gives other "
        f"log-probs, with no error. fastalign follows the model or refuses it, so a patched "
        f"trainer does not take the stock one's steps:",
        _names(having("trl", "differs")),
        "On these it raises an error:",
        _names(having("trl", "fails")),
        "A default config can hide a difference. For `mpt` the sweep sets `logit_scale`, which "
        "only TRL applies, and for `inkling_text` it trims the vocabulary, which TRL does not.",
        "## Not checked",
        f"The sweep could not build these {len(unchecked)} small, or their own forward and "
        f"backward do not run on text alone. The probe still decides for each model.",
        _names(unchecked),
    ]
    wrap = {"width": 100, "break_on_hyphens": False, "break_long_words": False}
    return "\n\n".join(x if x[0] == "|" else textwrap.fill(x, **wrap) for x in paragraphs) + "\n"


def _cause(message):
    """The cause alone, without the model's name, the details and the remedy."""
    if "is an encoder-decoder" in message:
        return "It is an encoder-decoder"
    if "no language-model head" in message:
        return "It has no language-model head"
    cause = re.match(r"\w+: fastalign cannot .*?: (.*?)(?: \((?!\d)|\. |$)", message)[1]
    cause = re.sub(r"^its .* layers are not", "some of its `layer_types` are not", cause)
    cause = re.sub(r"\([\d, ]+\)", "another shape", cause)
    return cause[0].upper() + cause[1:]


def _names(families):
    return ", ".join(f"`{family}`" for family in families) or "None"


def _table(title, causes):
    groups = defaultdict(list)
    for family, cause in causes.items():
        groups[cause].append(family)
    rows = sorted(groups.items(), key=lambda row: -len(row[1]))
    lines = [f"| {cause} | {_names(families)} |" for cause, families in rows]
    return "\n".join([f"| {title} | Families |", "|---|---|", *lines])
