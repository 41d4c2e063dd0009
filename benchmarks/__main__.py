"""Measures forward + backward beside naive PyTorch and other libraries: time, memory and error."""

from __future__ import annotations

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path

import torch

from benchmarks import meters, parts, real_model, tables, texts
from benchmarks.accuracy import measure_accuracy
from benchmarks.cases import GROUPS, Case
from benchmarks.contenders import CONTENDERS
from benchmarks.publish import new_file
from benchmarks.race import ROUNDS, Race

_EXTRAS = {
    "sparse": parts.measure_sparse,
    "epilogues": parts.measure_epilogues,
    "accuracy": measure_accuracy,
}


def _parse() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    what = f"cases or groups from benchmarks/cases.py, {', '.join(_EXTRAS)}, or all"
    parser.add_argument("what", nargs="*", default=["main"], help=what)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=GROUPS, default=device)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="timed turns of each contender")
    parser.add_argument("--data", type=Path, help="for the real cases; see docs/benchmarks.md")
    parser.add_argument("--output", type=new_file, help="a new JSON file for the results")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda, but torch finds no GPU")
    groups, wanted = GROUPS[options.device], set(options.what)
    known = ["all", *groups, *_EXTRAS, *(case.name for group in groups.values() for case in group)]
    for name in wanted - set(known):
        parser.error(f"nothing is called {name!r}; choose from {', '.join(known)}")
    cases = [case for x in groups for case in groups[x] if wanted & {"all", x, case.name}]
    for case in cases:
        if case.text and not (options.data and (options.data / texts.FILES[case.text]).is_file()):
            parser.error(f"{case.name} needs --data, a folder that holds {texts.FILES[case.text]}")
    return options, cases


def _with_activations(case: Case, data: Path, folder: str) -> Case:
    path = Path(folder, case.name)
    torch.save(real_model.reply_activations(data, case.text, case.live_tokens), path)
    return dataclasses.replace(case, activations=str(path))


def main() -> None:
    options, cases = _parse()
    results = meters.machine(options.device)

    def save(finished: str) -> None:
        print(f"Measured {finished}", flush=True)
        if options.output is not None:
            options.output.parent.mkdir(parents=True, exist_ok=True)
            options.output.write_text(json.dumps(results, indent=1) + "\n")

    with tempfile.TemporaryDirectory() as folder:
        cases = [_with_activations(x, options.data, folder) if x.text else x for x in cases]
        with Race(cases, options.contenders, options.device) as race:
            if options.device == "cuda":  # on a CPU the steps would cost more than is saved
                race.compile()
            for name in race.run(results, options.rounds):
                save(name)
    for name, measure in _EXTRAS.items():
        if {"all", name} & set(options.what):
            results[name] = measure(options.device)
            save(name)
    print(f"\n{tables.everything(results)}")


if __name__ == "__main__":
    main()
