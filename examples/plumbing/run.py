"""A run's output folder: its options, its metrics and their plot."""

import itertools
import json
import math
import time
from argparse import Namespace
from functools import cached_property
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

HELD_OUT = "held_out/"
#: Of options.json and checkpoint.pt. A file that names none has format 1.
FORMAT = 2
#: The options that name a model, and all that may name a file or a folder.
MODELS = {"model", "reward_model", "safety_model", "teacher"}
PATHS = {*MODELS, "data", "sft_data", "stored"}


class Run:
    """Only the first process writes."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.history: list[dict[str, float]] = []

    @cached_property
    def path(self) -> Path:
        """Made on first use, so that a run which fails at its start leaves nothing behind."""
        args = self.args
        if args.resume:
            return Path(args.resume)
        path = Path(args.output) if args.output else _new_folder(args.trainer)
        path.mkdir(parents=True, exist_ok=True)
        with (path / "options.json").open("x", encoding="utf-8") as file:
            json.dump({"format": FORMAT, **vars(args)}, file, indent=2)
        return path

    def record(self, step: int, metrics: dict[str, float]) -> None:
        self.history.append({"step": step, **metrics})
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(self.history[-1]), file=file)

    def rewind(self, history: list[dict[str, float]]) -> None:
        """The steps after a checkpoint are about to be taken again."""
        self.history = history
        lines = "".join(json.dumps(metrics) + "\n" for metrics in history)
        (self.path / "metrics.jsonl").write_text(lines, encoding="utf-8")

    def plot(self) -> None:
        """One panel for each metric, with its held-out values beside the training ones."""
        logged = dict.fromkeys(name for row in reversed(self.history) for name in row)
        names = list(dict.fromkeys(n.removeprefix(HELD_OUT) for n in logged if n != "step"))
        rows = math.ceil(len(names) / 4)
        figure = Figure(figsize=(13, 2.4 * rows))
        figure.subplots_adjust(0.06, 0.18 / rows, 0.98, 1 - 0.14 / rows, wspace=0.3, hspace=0.5)
        for position, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, 4, position, title=name, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            for key, style, label in (
                (name, "C0-", "training"),
                (HELD_OUT + name, "C1o", "held out"),
            ):
                if points := [(row["step"], row[key]) for row in self.history if key in row]:
                    axes.plot(*zip(*points, strict=True), style, label=label)
            if HELD_OUT + name in logged:
                axes.legend(fontsize="small")
        figure.savefig(self.path / "curves.png", dpi=90)


def _new_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return path
