"""Markdown tables of the results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.cases import Case
from benchmarks.contenders import CONTENDERS, is_ours
from fastalign.backends.verify.report import markdown_table

Results = dict[str, Any]

# How often a loss must read or write the logits. The reference's and the teacher's count too.
_PASSES = {"dpo": 4, "grpo": 3, "distill": 5}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Without the columns for which nothing was measured. Short rows end in empty cells."""
    full = ([*row, *[""] * (len(header) - len(row))] for row in rows)
    columns = [column for column in zip(header, *full, strict=True) if any(column[1:])]
    return markdown_table(list(zip(*columns, strict=True)) or [header])


def duration(seconds: float) -> str:
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms")
    return f"{value:.{(value < 100) + (value < 10)}f} {unit}"


def timed(entry: Results) -> dict[str, Results]:
    """The contenders of a case that ran, and gave the right gradient."""
    return {name: row for name, row in entry["rows"].items() if "seconds" in row}


def _cells(row: Results, fastest: float | None) -> list[str]:
    if "seconds" not in row:
        return [row.get("lacks", "failed")]
    share = row["kept_share"] and f"keeps {row['kept_share']:.1%}"
    return [
        duration(row["seconds"]),
        f"{fastest / row['seconds']:.2f}×" if fastest else "",
        f"{row['extra_mib']:,.0f}",
        " ".join(f"{error:.2%}" if error > 1e-4 else f"{error:.0e}" for error in row["errors"]),
        ", ".join(map(str, filter(None, (row["setting"], share, row["widened"] and "float32")))),
    ]


def _shape(case: Case, entry: Results, rates: dict[str, float] | None) -> str:
    """From logits, also fastalign's rate beside that of a copy."""
    line = f"- `{case.name}`: {case.describe()}."
    if rates and not case.hidden and case.only is None and "fastalign" in timed(entry):
        moved = _PASSES[case.loss] * case.live_tokens * case.vocabulary * 2
        rate = moved / entry["rows"]["fastalign"]["seconds"]
        line += f" fastalign moves {rate / 1e9:,.0f} GB/s, {rate / rates['bytes']:.0%} of a copy's."
    return line


def race(results: Results, names: Iterable[str] | None = None, *, brief: bool = False) -> str:
    """The cases called `names`, or all: their shapes, each contender's row, and what failed.

    `brief` is for the manual, and leaves out the settings and the contenders that lack the call.
    """
    shapes, rows = [], []
    failures: dict[str, list[str]] = {}
    for name in (x for x in names or results["cases"] if x in results["cases"]):
        entry = results["cases"][name]
        shapes.append(_shape(Case(**entry["case"]), entry, results.get("rates")))
        others = [row["seconds"] for x, row in timed(entry).items() if not is_ours(x)]
        shown = {x: row for x, row in entry["rows"].items() if not (brief and "lacks" in row)}
        for number, (contender, row) in enumerate(shown.items()):
            label = CONTENDERS[contender].label
            if brief and row.get("kept_share"):
                label += f" (keeps {row['kept_share']:.1%})"
            rows.append(["" if number else name, label, *_cells(row, min(others, default=None))])
            if "failure" in row:
                failures.setdefault(f"{label} failed ({row['failure']})", []).append(name)
    notes = [f"- {what} on {', '.join(where)}." for what, where in failures.items()]
    header = ["Case", "Contender", "Time", "Speed", "Extra MiB", "Gradient error", "Setting"]
    if brief:
        header.pop()
        rows = [cells[: len(header)] for cells in rows]
    return "\n\n".join(filter(None, ["\n".join(shapes), table(header, rows), "\n".join(notes)]))


def steps(results: Results) -> str:
    """Each trainer's runs, beside its first, which is the stock trainer's."""
    rows = []
    for task, runs in results["steps"].items():
        stock = next(iter(runs.values()))
        for name, run in runs.items():
            rows.append([task if run is stock else "", name, *_step(run, stock)])
    header = ["Trainer", "Setting", "Step", "Speed", "Peak MiB", "Not computed", "Losses"]
    return table([*header, "Gradient norm, off by"], rows)


def _step(run: Results, stock: Results) -> list[str]:
    if "failure" in run or "failure" in stock:
        return [run.get("failure") or duration(run["seconds"])]
    norms = zip(run["grad_norm"], stock["grad_norm"], strict=True)
    saved = run.get("fastalign/saved_share")
    return [
        duration(run["seconds"]),
        f"{stock['seconds'] / run['seconds']:.2f}×",
        f"{run['peak_mib']:,.0f}",
        f"{sum(saved) / len(saved):.0%}" if saved else "",
        f"{run['loss'][0]:.4f}, {run['loss'][-1]:.4f}",
        f"{max(abs(norm / expected - 1) for norm, expected in norms):.2%}",
    ]


def trees(results: Results) -> str:
    """Shared prefixes beside the plain forward."""
    rows = (
        [name, x["failure"]]
        if "failure" in x
        else [
            name,
            f"{x['positions'] / x['nodes']:.2f}×",
            *(duration(x[f"{way}_seconds"]) for way in ("plain", "shared")),
            f"{x['plain_seconds'] / x['shared_seconds']:.2f}×",
            f"{x['plain_mib']:,.0f} to {x['shared_mib']:,.0f}",
            f"{x['error']:.0e}",
        ]
        for name, x in results["trees"].items()
    )
    header = ["Batch", "Fewer positions", "Plain", "Shared", "Speed", "Peak MiB"]
    return table([*header, "Gradient, off by"], rows)


def overhead(results: Results) -> str:
    """What finding the prefixes costs."""
    return str(results["overhead"])


def sparse(results: Results) -> str:
    """The calls that take K ids for each token."""
    return table(
        ["With", "Time", "The plain call", "Its time", "Speed-up"],
        (
            [
                f"`{row['call']}`",
                duration(row["seconds"]),
                f"`{row['beside']}`",
                duration(row["plain_seconds"]),
                f"{row['plain_seconds'] / row['seconds']:.2f}×",
            ]
            for row in results["sparse"]
        ),
    )


def epilogues(results: Results) -> str:
    """Fused against plain."""
    return table(
        ["Loss", "Batch", "Fused", "Plain", "Speed-up", "Launches, fused", "Launches, plain"],
        (
            [
                row["loss"],
                "{} × {:,}".format(*row["shape"]),
                *map(duration, row["seconds"].values()),
                f"{row['seconds']['plain'] / row['seconds']['fused']:.1f}×",
                *map(str, row["launches"].values()),
            ]
            for row in results["epilogues"]
        ),
    )


def accuracy(results: Results) -> str:
    """Errors against float64."""
    rows = []
    for name, errors in results["accuracy"].items():
        logprob, *gradients = errors.values()
        rows.append([CONTENDERS[name].label, f"{logprob:.2g}", *(f"{x:.2%}" for x in gradients)])
    return table(["Contender", "Worst log-prob", "`dh`", "Worst row of `dh`", "`dW`"], rows)


def machine(results: Results) -> str:
    """Where and when, and who was not there."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    lines = [f"Measured on {results['date']} on {results['hardware']}, with {versions}."]
    if rates := results.get("rates"):
        lines.append(
            f"There torch multiplies bfloat16 at {rates['flops'] / 1e12:.3g} TFLOP/s, and copies "
            f"at {rates['bytes'] / 1e9:,.0f} GB/s, counting bytes read and written."
        )
    if absent := results.get("absent"):
        reasons = (f"{CONTENDERS[name].label} ({why})" for name, why in absent.items())
        lines.append(f"Left out: {'; '.join(reasons)}.")
    return "\n".join(lines)


def everything(results: Results) -> str:
    """Whatever a run has measured."""
    parts = (steps, trees, overhead, sparse, epilogues, accuracy)
    found = [race] * bool(results.get("cases")) + [x for x in parts if results.get(x.__name__)]
    return "\n\n".join(show(results) for show in (machine, *found))
