"""Times forward + backward beside the peers, after checking that they agree."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import functools
import importlib.metadata
import json
import platform
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

import fastalign
from benchmarks import cases, limits, real_model, tables, texts
from benchmarks.accuracy import measure_accuracy
from benchmarks.contenders import CONTENDERS, OWN_BACKENDS
from benchmarks.distillation import measure_sparse
from benchmarks.parts import measure_epilogues, measure_noting
from benchmarks.race import race
from fastalign.backends import registry

_EXTRAS = {
    "accuracy": measure_accuracy,
    "epilogues": measure_epilogues,
    "noting": measure_noting,
    "sparse": lambda device: measure_sparse(device, OWN_BACKENDS[device]),
}
_PACKAGES = ("torch", "triton", "transformers", "trl", "liger-kernel", "flash-attn")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = ", ".join(case.name for case in cases.groups("cpu")["main"])
    parser.add_argument(
        "what",
        nargs="*",
        default=["dpo-chat"],
        help=f"cases ({names}, ...), the groups main, real, distillation, shapes and tokens; "
        f"{', '.join(_EXTRAS)}; or all",
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--backend", choices=registry.NAMES, help="for the cases (default: cpu, or triton on a GPU)"
    )
    parser.add_argument("--peers", nargs="*", choices=list(CONTENDERS)[1:], help="only these")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns of each contender")
    parser.add_argument("--quick", action="store_true", help="try one setting of each peer")
    parser.add_argument("--vocabulary", type=int, help="replace each case's V")
    parser.add_argument(
        "--data",
        type=Path,
        help=f"for the real cases: the folder of {' and '.join(texts.FILES.values())}",
    )
    parser.add_argument("--output", type=Path, help="a new JSON file for the results")
    options = parser.parse_args()
    if options.output is not None and options.output.exists():
        parser.error(f"{options.output} exists; remove it or name another file")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda, but torch finds no GPU")
    groups = cases.groups(options.device)
    known = ["all", *groups, *_EXTRAS, *(case.name for group in groups.values() for case in group)]
    for name in set(options.what) - set(known):
        parser.error(f"nothing is called {name!r}; choose from {', '.join(known)}")
    real = [(group, case) for group in groups for case in groups[group] if case.text]
    for group, case in real:
        if {"all", group, case.name} & set(options.what):
            name = texts.FILES[case.text]
            if options.data is None or not (options.data / name).is_file():
                parser.error(f"{case.name} needs --data, a folder that holds {name}")
            if options.vocabulary:
                parser.error(f"{case.name} has a real model's head, so --vocabulary cannot apply")
    return options


def _machine(device: str) -> dict[str, Any]:
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        instruction_set = getattr(registry.load("cpu"), "instruction_set", "no native backend")
        name = model[1] if model else platform.machine()
        hardware = f"{name}, {torch.get_num_threads()} threads, {instruction_set}"
    versions = {"fastalign": fastalign.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            versions[package] = found.version
    return {"hardware": hardware, "versions": versions, "date": str(datetime.date.today())}


@functools.cache
def _activations(folder: Path, text: str, device: str) -> tuple[torch.Tensor, ...]:
    tokens = max(case.live_tokens for case in cases.groups(device)["real"])
    return real_model.reply_activations(folder, text, tokens, device)


def _real_tensors(case: cases.Case, folder: Path, device: str) -> tuple[torch.Tensor, ...]:
    """The larger model's activations. For a divergence, the smaller one's come first."""
    larger = _activations(folder, case.text, device)
    if case.loss not in cases.DIVERGENCES:
        return larger
    student = real_model.reply_activations(
        folder, case.text, case.live_tokens, device, real_model.MODEL
    )
    return (*student, *larger[:2])


def _measure(case: cases.Case, options: argparse.Namespace) -> dict[str, Any]:
    names = ["fastalign"]
    for name, contender in list(CONTENDERS.items())[1:]:
        wanted = all(only is None or name in only for only in (case.peers, options.peers))
        if wanted and contender.applies(case, options.device):
            if contender.installed():
                names.append(name)
            else:
                print(f"{contender.label} is left out: {contender.package} is not installed")
    with tempfile.NamedTemporaryFile() as file:
        if case.text:
            torch.save(_real_tensors(case, options.data, options.device), file.name)
        prepared = dataclasses.replace(case, activations=file.name)
        results = race(prepared, names, options.device, options.rounds, options.quick)
    rates = limits.measure_rates(case, options.device)
    return {
        "case": dataclasses.asdict(case),
        "rates": rates._asdict(),
        "quick": options.quick,
        "contenders": results,
    }


def main() -> None:
    options = _parse()
    wanted = set(options.what)
    results: dict[str, Any] = {**_machine(options.device), "device": options.device, "cases": {}}
    print(results["hardware"], flush=True)

    def save() -> None:
        if options.output is not None:
            options.output.parent.mkdir(parents=True, exist_ok=True)
            options.output.write_text(json.dumps(results, indent=1) + "\n")

    for group, members in cases.groups(options.device).items():
        for case in members:
            if not wanted & {"all", group, case.name}:
                continue
            case = dataclasses.replace(case, backend=options.backend or "")
            if options.vocabulary:
                case = dataclasses.replace(case, vocabulary=options.vocabulary)
            if case.instruction_set not in (
                "",
                *getattr(registry.load("cpu"), "instruction_sets", ()),
            ):
                print(f"{case.name} is left out: this processor lacks {case.instruction_set}")
                continue
            results["cases"][case.name] = entry = {"group": group, **_measure(case, options)}
            limits.settle(list(results["cases"].values()))
            print(f"\n{case.name}: {case.describe()}\n\n{tables.contenders(entry)}", flush=True)
            save()
    for name, measure in _EXTRAS.items():
        if wanted & {"all", name}:
            results[name] = measure(options.device)
            print(f"\n{getattr(tables, name)(results)}", flush=True)
            save()


if __name__ == "__main__":
    main()
