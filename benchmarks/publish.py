"""Writes the tables and plots of docs/benchmarks.md from the results in docs/benchmarks/."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import meters, tables
from benchmarks.cases import GROUPS
from benchmarks.contenders import CONTENDERS, is_ours
from benchmarks.tables import Results

DOCS = Path(__file__).resolve().parent.parent / "docs"
PAGE, FOLDER = DOCS / "benchmarks.md", DOCS / "benchmarks"

#: For each device: its results, its plot, and the cases in that plot.
_FILES = {"cpu": ("cpu.json", "time.png"), "cuda": ("gpu.json", "gpu.png")}
_PLOTTED = [f"{loss}{start}" for start in ("", "-logits") for loss in ("dpo", "grpo", "distill")]
_OURS, _OTHERS = "#0b6bcb", "#9aa3ad"


def replace_marked(page: str, text_for: Callable[[str], str]) -> str:
    """Replaces what stands between each `<!-- name -->` and the next `<!-- end -->`."""
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{text_for(found[1])}".rstrip() + "\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def report(found: Results, device: str, output: Path | None) -> None:
    """Prints what a benchmark has measured, and saves it for `main`."""
    results = meters.machine(device) | found
    print(tables.everything(results), flush=True)
    if output is not None:
        output.write_text(json.dumps(results, indent=1) + "\n")


def new_file(name: str) -> Path:
    """The type of an option that names an output."""
    if Path(name).exists():
        raise argparse.ArgumentTypeError(f"{name} exists; remove it or name another file")
    return Path(name)


def load() -> dict[str, Results]:
    """By device."""
    paths = {device: FOLDER / names[0] for device, names in _FILES.items()}
    return {device: json.loads(x.read_text()) for device, x in paths.items() if x.exists()}


def fill(page: str, results: dict[str, Results]) -> str:
    def text_for(name: str) -> str:
        device = "cuda" if name.startswith("gpu") else "cpu"
        found, group = results.get(device, {}), "main" if name in ("exact", "gpu") else name
        show = name.removeprefix("gpu_")
        if group in GROUPS[device] and "cases" in found:
            text = tables.race(found, [case.name for case in GROUPS[device][group]], brief=True)
            plot = f"![Time and extra memory](benchmarks/{_FILES[device][1]})\n\n"
            return plot + text if group == "main" and {*_PLOTTED} & {*found["cases"]} else text
        if show in found or (found and show == "machine"):
            return str(getattr(tables, show)(found))
        # A device without results says so once, and not under each of its tables.
        return "Not measured." if found or show == "machine" else ""

    return replace_marked(page, text_for)


def plot(results: Results, path: Path) -> None:
    """For each case a pair of panels, of time and of memory."""
    from matplotlib.figure import Figure

    cases = {x: tables.timed(results["cases"][x]) for x in _PLOTTED if x in results["cases"]}
    heights = [len(rows) + 1 for rows in cases.values()]
    figure = Figure(figsize=(9, 0.6 + 0.27 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(cases), 2, sharey="row", squeeze=False, height_ratios=heights)
    for (name, rows), axes in zip(cases.items(), grid, strict=True):
        labels = [CONTENDERS[x].label for x in rows]
        colours = [_OURS if is_ours(x) else _OTHERS for x in rows]
        panels = (
            ("seconds", "time", tables.duration),
            ("extra_mib", "extra memory", "{:,.0f} MiB".format),
        )
        for axis, (key, title, style) in zip(axes, panels, strict=True):
            values = [row[key] for row in rows.values()]
            bars = axis.barh(labels, values, color=colours)
            axis.bar_label(bars, list(map(style, values)), padding=3)
            axis.set(xticks=[], xlim=(0, 1.3 * max(values, default=0) or 1))
            axis.set_title(f"{name}: {title}", loc="left", fontsize="medium", fontweight="bold")
            axis.spines[["top", "right", "bottom"]].set_visible(False)
        axes[0].invert_yaxis()
    figure.suptitle(f"Forward + backward on {results['hardware']}")
    figure.savefig(path, dpi=100)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        help="runs that replace their device's results; later ones add to the first",
    )
    new: dict[str, Results] = {}
    for path in parser.parse_args(arguments).files:
        run = json.loads(path.read_text())
        merged = new.setdefault(run["device"], run)
        if run.get("rehearsal") or run["hardware"] != merged["hardware"]:
            parser.error(f"{path} is from a rehearsal, or from other hardware than the first file")
        for key in {"cases", "steps"} & {*run}:
            run[key] = merged.get(key, {}) | run[key]
        merged.update(run)
    for device, run in new.items():
        for entry in run.get("cases", {}).values():
            entry["case"].pop("activations", None)  # a temporary file's name
        (FOLDER / _FILES[device][0]).write_text(json.dumps(run, indent=1) + "\n")
    results = load()
    for device, run in results.items():
        if {*_PLOTTED} & {*run.get("cases", ())}:
            plot(run, FOLDER / _FILES[device][1])
    PAGE.write_text(fill(PAGE.read_text(), results))


if __name__ == "__main__":
    main()
