"""Markdown tables of the results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.cases import Case
from benchmarks.contenders import CONTENDERS, is_peer
from fastalign.backends.verify.report import markdown_table

Results = dict[str, Any]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Without the columns for which nothing was measured."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    return markdown_table(list(zip(*columns, strict=True)) or [header])


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size / 10:
            value = seconds / size
            return f"{value:.{2 if value < 10 else 1}f} {unit}"
    return f"{seconds * 1e6:.0f} µs"


def timed(entry: Results) -> dict[str, Results]:
    """The contenders of a case that ran and agreed."""
    return {name: result for name, result in entry["contenders"].items() if "seconds" in result}


def _fastest_peer(entry: Results) -> Results | None:
    peers = [result for name, result in timed(entry).items() if is_peer(name)]
    return min(peers, key=lambda result: result["seconds"], default=None)


def _speed_up(entry: Results, ours: str = "fastalign") -> str:
    """Over the fastest peer."""
    peer, own = _fastest_peer(entry), timed(entry).get(ours)
    return f"{peer['seconds'] / own['seconds']:.2f}×" if peer and own else ""


def _memory(result: Results | None) -> str:
    return f"{result['extra_mib']:,.0f} MiB" if result else ""


def _share(entry: Results) -> str:
    return f"{entry['least_seconds'] / entry['contenders']['fastalign']['seconds']:.0%}"


def contenders(entry: Results) -> str:
    """One case in full."""
    ours, rows = entry["contenders"]["fastalign"]["seconds"], []
    for name, result in entry["contenders"].items():
        if "error" in result:
            rows.append([CONTENDERS[name].label, result["error"], "", "", ""])
            continue
        time, choices = result["seconds"], (result["setting"], result["widened"] and "in float32")
        if result.get("kept_share") is not None:
            choices = (f"keeps {result['kept_share']:.1%}", "")
        if "backend" in result and not result["setting"]:
            choices = (f"{result['backend']} backend", choices[0])
        setting = ", ".join(str(choice) for choice in choices if choice)
        memory = f"{result['extra_mib']:,.0f} MiB"
        rows.append(
            [CONTENDERS[name].label, duration(time), f"{time / ours:.2f}×", memory, setting]
        )
    header = ("Contender", "Time", "Against fastalign", "Extra memory", "Best setting")
    rates = (
        f"{entry['rates']['flops'] / 1e9:,.0f} GFLOP/s, {entry['rates']['bytes'] / 1e9:,.0f} GB/s"
    )
    return f"{_table(header, rows)}\n\nfastalign reaches {_share(entry)} of the limit ({rates})."


def _group(results: Results, group: str) -> list[tuple[Case, Results]]:
    entries = [entry for entry in results["cases"].values() if entry["group"] == group]
    return [(Case(**entry["case"]), entry) for entry in entries]


def exact(results: Results, group: str = "main") -> str:
    """A group of cases, with the default cache and, where it holds more, with "auto"."""
    header = ["Case", "Shape", "Time", "Over the fastest peer", 'With `"auto"`']
    rows = (
        [
            f"`{case.name}`",
            case.describe(),
            duration(entry["contenders"]["fastalign"]["seconds"]),
            _speed_up(entry),
            _speed_up(entry, "fastalign-auto"),
            _share(entry),
        ]
        for case, entry in _group(results, group)
    )
    return _table([*header, "Share of the limit"], rows)


def shortlist(results: Results) -> str:
    """The real cases, exact and with `grad_noise`."""
    header = ["Case", "Shape", "Exact", "With `grad_noise`"]
    header += ["Time", "Share kept", "Extra memory", "The peer's memory"]
    rows, name = [], "fastalign-shortlist"
    for case, entry in _group(results, "real"):
        ours, head = entry["contenders"][name], ", frozen head" if case.head == "frozen" else ""
        rows.append(
            [
                f"`{case.name}`",
                f"{case.live_tokens:,} tokens of {case.text}{head}",
                _speed_up(entry),
                _speed_up(entry, name),
                duration(ours["seconds"]),
                f"{ours['kept_share']:.1%}",
                _memory(ours),
                _memory(_fastest_peer(entry)),
            ]
        )
    return _table(header, rows)


def distillation(results: Results) -> str:
    """The divergences."""
    return f"{exact(results, 'distillation')}\n\n{peers(results, 'distillation')}"


def sparse(results: Results) -> str:
    """The calls that take K ids for each token."""
    return _table(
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
    return _table(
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


def noting(results: Results) -> str:
    """What a shortlist adds to forward."""
    return _table(
        [
            "Tokens",
            "Forward with `grad_noise`",
            "Against the exact one",
            "Against one under `no_grad`",
        ],
        (
            [
                f"{row['tokens']:,}",
                duration(row["seconds"]["noting"]),
                *(
                    f"{row['seconds']['noting'] / row['seconds'][x] - 1:+.1%}"
                    for x in ("exact", "no_grad")
                ),
            ]
            for row in results["noting"]
        ),
    )


def peers(results: Results, group: str = "main") -> str:
    """Every contender's time and extra memory in a group of cases."""
    entries = _group(results, group)

    def cell(result: Results | None) -> str:
        if result is None or "error" in result:
            return "" if result is None else result["error"]
        return f"{duration(result['seconds'])}, {result['extra_mib']:,.0f} MiB"

    rows = (
        [contender.label, *(cell(entry["contenders"].get(name)) for _, entry in entries)]
        for name, contender in CONTENDERS.items()
    )
    header = ["Contender", *(f"`{case.name}`" for case, _ in entries)]
    return _table(header, (row for row in rows if any(row[1:])))


def shapes(results: Results) -> str:
    """The shapes in between."""
    return exact(results, "shapes")


def accuracy(results: Results) -> str:
    """Errors against float64."""
    rows = []
    for name, errors in results["accuracy"].items():
        logprob, *gradients = errors.values()
        rows.append([CONTENDERS[name].label, f"{logprob:.2g}", *(f"{x:.2%}" for x in gradients)])
    return _table(["Contender", "Worst log-prob", "`dh`", "Worst row of `dh`", "`dW`"], rows)


def machine(results: Results) -> str:
    """Where and when."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"Measured on {results['date']} on {results['hardware']}, with {versions}."
