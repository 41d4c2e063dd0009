"""The tables of docs/gpu-estimates.md."""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks.estimate import rates, steps
from benchmarks.estimate.rates import CARDS, Card
from benchmarks.estimate.steps import STEPS, Step
from benchmarks.estimate.timeline import Estimate
from fastalign.backends.triton.tiles import tiling_for
from fastalign.backends.verify.report import markdown_table

PAGE = Path(__file__).resolve().parents[2] / "docs" / "gpu-estimates.md"
_STEP = "Tokens, H, V"


def milliseconds(seconds: float) -> str:
    value = seconds * 1e3
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def times(card: Card, found: dict[Step, Estimate]) -> str:
    rows = [[_STEP, "Tile", "Estimate, ms", "Whole logits: estimate, ms", "Ratio"]]
    for step, ours in found.items():
        theirs = steps.whole_logits(step, card).seconds
        cells = milliseconds(ours.seconds), milliseconds(theirs), f"{ours.seconds / theirs:.2f}"
        tile = steps.fastest_offer(card, step.hidden) if step.hidden else ""
        tile = tiling_for(card.architecture).paired.name if step.teacher else tile
        rows.append([step.describe(), tile, *cells])
    return markdown_table(rows)


def counts(found: dict[Step, Estimate]) -> str:
    kinds = {
        "Our launches": ("launch",),
        "BLAS calls": ("matmul",),
        "Other operations": ("operation",),
        "Views, allocations": ("view", "allocation"),
        "Syncs": ("sync",),
    }
    rows = [[_STEP, "TFLOP", "GB", *kinds]]
    for step, ours in found.items():
        numbers = [f"{sum(ours.counts[kind] for kind in some):,}" for some in kinds.values()]
        sizes = f"{ours.flops / 1e12:.2f}", f"{ours.bytes / 1e9:.1f}"
        rows.append([step.describe(), *sizes, *numbers])
    return markdown_table(rows)


def causes(found: dict[Step, Estimate]) -> str:
    """Each cause of at least 1% of a step's time."""
    rows = [[_STEP, "The card's time: estimate, ms", "The host's work: estimate, ms"]]
    for step, ours in found.items():
        large = [part for part in ours.parts.items() if part[1] >= ours.seconds / 100]
        listed = ", ".join(f"{cause} {milliseconds(seconds)}" for cause, seconds in large)
        rows.append([step.describe(), listed, milliseconds(ours.host_seconds)])
    return markdown_table(rows)


def cards() -> str:
    rows = [["Card", "BLAS, TFLOP/s", "Memory, TB/s", "Multiprocessors", "Clock, GHz", "GB"]]
    for card in CARDS:
        numbers = card.flops / 1e12, card.bytes / 1e12, card.multiprocessors, card.clock / 1e9
        rows.append([card.name, *(f"{x:,g}" for x in (*numbers, card.memory / 1e9))])
    return markdown_table(rows)


def host() -> str:
    costs = {
        "A view": rates.VIEW,
        "An allocation": rates.ALLOCATION,
        "A torch operation that starts a kernel": rates.OPERATION,
        "A BLAS call": rates.MATMUL,
        "A Triton launch": rates.LAUNCH,
        "Each TMA descriptor of a launch": rates.DESCRIPTOR,
        "A sync, once the card is idle": rates.SYNC,
        "Checks and autograd, for forward and again for backward": rates.PASS,
    }
    rows = [[what, f"{seconds * 1e6:g}"] for what, seconds in costs.items()]
    return markdown_table([["On the host", "Assumed µs"], *rows])


def tables(some: tuple[Card, ...] = CARDS) -> dict[str, str]:
    """Under the names of their places in the page."""
    made = {"cards": cards(), "host": host()}
    for card in some:
        found = {step: steps.fastalign(step, card) for step in STEPS}
        made[card.name] = times(card, found)
        made[f"{card.name}_counts"], made[f"{card.name}_causes"] = counts(found), causes(found)
    return made


def fill(page: str, made: dict[str, str]) -> str:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->` with that table."""
    return re.sub(
        r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{made[found[2]]}\n{found[3]}" if found[2] in made else found[0],
        page,
        flags=re.DOTALL,
    )
