"""Writes the tables and plots of docs/benchmarks.md from docs/benchmarks/results.json."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.cases import Case
from benchmarks.contenders import CONTENDERS, is_peer
from benchmarks.tables import Results

DOCS = Path(__file__).resolve().parent.parent / "docs"
PAGE, FOLDER = DOCS / "benchmarks.md", DOCS / "benchmarks"
HEADLINE, SWEPT = "real-dpo-chat", "dpo-chat"

_OURS, _PEER = "#0b6bcb", "#9aa3ad"
_LINES = {"naive": "#c2410c", "liger": "#7e22ce", "trl": "#15803d", "compiled": "#525252"}


def load() -> Results:
    results: Results = json.loads((FOLDER / "results.json").read_text())
    return results


def fill(page: str, results: Results) -> str:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->` with that table."""
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{getattr(tables, found[1])(results)}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def _plot_headline(pyplot: Any, results: Results) -> None:
    entry = results["cases"][HEADLINE]
    ranked = sorted(tables.timed(entry).items(), key=lambda item: -item[1]["seconds"])
    labels = [CONTENDERS[name].label for name, _ in ranked]
    colours = [_PEER if is_peer(name) else _OURS for name, _ in ranked]
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 2.6), sharey=True, layout="constrained")
    panels = (("seconds", "Seconds", "{:.2f}"), ("extra_mib", "Extra memory, MiB", "{:,.0f}"))
    for axis, (key, title, style) in zip(axes, panels, strict=True):
        bars = axis.barh(labels, [result[key] for _, result in ranked], color=colours)
        axis.bar_label(bars, fmt=style, padding=3)
        axis.set(title=title, xticks=[])
        axis.margins(x=0.2)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    shape = Case(**entry["case"]).describe()
    machine = results["hardware"]
    if any(result["widened"] for _, result in ranked):
        machine += "; the peers run in float32, which is faster there"
    figure.suptitle(f"DPO on real chat, forward + backward: {shape}\n{machine}", fontsize=10)
    figure.savefig(FOLDER / "time.png", dpi=110)


def _plot_memory(pyplot: Any, results: Results) -> None:
    entries = [e for name, e in results["cases"].items() if e["group"] == "tokens" or name == SWEPT]
    entries.sort(key=lambda entry: entry["case"]["length"])
    tokens = [entry["case"]["batch"] * entry["case"]["length"] for entry in entries]
    figure, axis = pyplot.subplots(figsize=(9, 3.8), layout="constrained")
    for name, colour in {**_LINES, "fastalign": _OURS}.items():
        memory = [tables.timed(entry).get(name, {}).get("extra_mib") for entry in entries]
        axis.plot(tokens, memory, "o-", color=colour, label=CONTENDERS[name].label)
    axis.set(xscale="log", yscale="log", xlabel="Tokens in the batch", ylabel="Extra memory, MiB")
    axis.set_xticks(tokens, [f"{count:,}" for count in tokens])
    axis.yaxis.set_major_formatter("{x:,.0f}")
    axis.minorticks_off()
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(FOLDER / "memory.png", dpi=110)


def main() -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    results = load()
    pyplot.rcParams["font.size"] = 11
    _plot_headline(pyplot, results)
    if any(entry["group"] == "tokens" for entry in results["cases"].values()):
        _plot_memory(pyplot, results)
    PAGE.write_text(fill(PAGE.read_text(), results))


if __name__ == "__main__":
    main()
