"""Estimates each GPU case's time from its real schedule. It needs Triton, but no GPU."""

from __future__ import annotations

import argparse

from benchmarks.estimate import page
from benchmarks.estimate.rates import CARDS


def main() -> None:
    names = [card.name for card in CARDS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimate", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--card", choices=names, help="only this one")
    choice.add_argument("--write", action="store_true", help="update docs/gpu-estimates.md")
    options = parser.parse_args()
    cards = tuple(card for card in CARDS if options.card in (None, card.name))
    made = page.tables(cards)
    for card in cards:
        parts = (made[card.name + suffix] for suffix in ("", "_causes", "_counts"))
        print(f"## {card.name}: estimates, not measurements", *parts, sep="\n\n", end="\n\n")
    if options.write:
        page.PAGE.write_text(page.fill(page.PAGE.read_text("utf-8"), made), "utf-8")


if __name__ == "__main__":
    main()
