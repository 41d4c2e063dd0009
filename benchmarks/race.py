"""Runs one case: a process for each contender, checked against each other, then timed in turns."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import warnings
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any
from unittest import mock

import torch

from benchmarks.cases import Case, Inputs, Loss, make_inputs
from benchmarks.contenders import CONTENDERS, backend_of, is_peer
from benchmarks.limits import float32_is_faster
from benchmarks.meters import MIB, PeakMemory, seconds
from fastalign import kept_share
from fastalign.backends import registry

#: How far a peer's loss and gradients may be from fastalign's, by type.
AGREEMENT = {"bfloat16": 0.03, "float16": 0.01, "float32": 1e-3}
#: A short step is repeated until a sample takes this long.
_SAMPLE_SECONDS = 0.1
#: A peer that takes this many times as long as another, and is slow at all, gets no further turns.
_HOPELESS, _SLOW_SECONDS = 1.25, 4.0
_EXIT_SECONDS = 10


class _Runner:
    """A contender at its best setting, inside its own process."""

    def __init__(self, name: str, case: Case, device: str, quick: bool, widened: bool) -> None:
        if is_peer(name):
            warnings.simplefilter("ignore")
        # Real logits give subnormal probabilities, which can halve a peer's speed on Intel. This
        # comes first, since torch's threads inherit the setting when they start.
        torch.set_flush_denormal(is_peer(name))
        if case.threads:
            torch.set_num_threads(case.threads)
        if case.instruction_set:
            registry.load("cpu").instruction_set = case.instruction_set  # type: ignore[union-attr]
        self.name, self.case, self.device = name, case, device
        self.inputs = make_inputs(case, device, widened)
        contender, trials = CONTENDERS[name], []
        for setting in contender.settings.get(device, (None,))[: 1 if quick else None]:
            self.loss: Loss = contender.build(case, self.inputs, setting)
            time = math.inf
            for _ in range(2):  # the first step also compiles, and loads code
                self.clear()
                with PeakMemory(device) as peak:
                    time = min(time, seconds(self.step, device))
            extra = max(peak.bytes - sum(leaf.nbytes for leaf in self.inputs.leaves), 0)
            report = {"setting": setting, "widened": widened, "extra_mib": extra / MIB}
            report["kept_share"] = kept_share()
            if not is_peer(name):
                report["backend"] = backend_of(case, device, setting)
            trials.append((time, self.loss, report, _fingerprint(self.value, self.inputs)))
            self.clear()
        self.first_time, self.loss, self.report, self.fingerprint = min(trials, key=lambda t: t[0])

    def clear(self) -> None:
        for leaf in self.inputs.leaves:
            leaf.grad = None

    def step(self) -> None:
        self.clear()
        loss = self.loss()
        loss.backward()
        self.value = loss.detach()

    def sample(self) -> float:
        time = seconds(self.step, self.device, math.ceil(_SAMPLE_SECONDS / self.first_time))
        self.clear()
        if self.device == "cuda":
            torch.cuda.empty_cache()
        return time

    def widened_fingerprint(self) -> list[list[float]]:
        inputs = make_inputs(self.case, self.device, widened=True)
        loss = CONTENDERS[self.name].build(self.case, inputs, self.report["setting"])()
        loss.backward()
        return _fingerprint(loss, inputs)


def _fingerprint(loss: torch.Tensor, inputs: Inputs) -> list[list[float]]:
    """The loss, and each gradient's product with one random vector."""
    found = [[loss.item()]]
    for leaf in inputs.leaves:
        assert leaf.grad is not None
        probe = torch.randn(leaf.shape[-1], generator=torch.Generator().manual_seed(0))
        pieces = leaf.grad.flatten(0, -2).split(max(1, 2**22 // len(probe)))
        found.append(torch.cat([x.float() @ probe.to(x.device) for x in pieces]).tolist())
    return found


def _serve(pipe: Connection, *arguments: Any) -> None:
    """Sends the first results, then calls each method that is asked for by name."""
    try:
        runner = _Runner(*arguments)
        pipe.send((runner.report, runner.fingerprint, runner.first_time))
        while method := pipe.recv():
            pipe.send(getattr(runner, method)())
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}")


def _receive(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return "the process died, most likely out of memory"


def _distance(found: list[list[float]], expected: list[list[float]]) -> float:
    pairs = [(torch.tensor(a), torch.tensor(b)) for a, b in zip(found, expected, strict=True)]
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


def _hopeless(times: dict[str, float]) -> list[str]:
    """The peers that further turns would only make the run longer for."""
    peers = {name: time for name, time in times.items() if is_peer(name)}
    pace = min(
        (t for name, t in peers.items() if not CONTENDERS[name].environment), default=math.inf
    )
    return [name for name, time in peers.items() if time > max(_HOPELESS * pace, _SLOW_SECONDS)]


def race(
    case: Case, names: list[str], device: str, rounds: int, quick: bool = False
) -> dict[str, dict[str, Any]]:
    """Each contender's least seconds and extra memory, or its `error`. fastalign comes first."""
    context = multiprocessing.get_context("spawn")
    results: dict[str, dict[str, Any]] = {}
    pipes: dict[str, Connection] = {}
    processes: dict[str, BaseProcess] = {}
    expected = None
    widen = case.hidden > 0 and float32_is_faster(case.dtype, device)

    def retire(name: str) -> None:
        with contextlib.suppress(OSError):
            pipes.pop(name).send(False)
        processes[name].join()

    try:
        for name in names:
            pipe, theirs = context.Pipe()
            arguments = (theirs, name, case, device, quick, widen and is_peer(name))
            processes[name] = context.Process(target=_serve, args=arguments)
            with mock.patch.dict(os.environ, CONTENDERS[name].environment):
                processes[name].start()
            theirs.close()
            if isinstance(reply := _receive(pipe), str):
                if expected is None:
                    raise RuntimeError(f"{name} failed on {case.name}: {reply}")
                results[name] = {"error": reply}
                continue
            report, fingerprint, time = reply
            expected = expected or fingerprint
            distance = _distance(fingerprint, expected)
            results[name] = {**report, "distance": distance, "samples": [time]}
            pipes[name] = pipe
            if is_peer(name) and distance > AGREEMENT[case.dtype]:
                # If it agrees in float32, it computes the same loss and only rounds more.
                pipe.send("widened_fingerprint")
                if not isinstance(reply := _receive(pipe), str):
                    distance = _distance(reply, expected)
            if not distance <= AGREEMENT[case.dtype]:
                results[name] = {"error": f"disagrees with fastalign by {distance:.1%}"}
                retire(name)
            for peer in _hopeless({peer: results[peer]["samples"][0] for peer in pipes}):
                retire(peer)
        # Taking turns exposes every contender to the same drift of the machine.
        for _ in range(rounds):
            for name, pipe in list(pipes.items()):
                pipe.send("sample")
                if isinstance(reply := _receive(pipe), str):
                    results[name] = {"error": reply}
                    del pipes[name]
                else:
                    results[name]["samples"].append(reply)
    finally:
        for pipe in pipes.values():
            with contextlib.suppress(OSError):
                pipe.send(False)
        for process in processes.values():
            process.join(_EXIT_SECONDS)
            process.kill()
    for result in results.values():
        if "samples" in result:
            result["seconds"] = min(result["samples"])  # other load only ever adds time
    return results
