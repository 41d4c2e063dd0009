"""Picks the fastest of several ways to do one job on a card, and remembers it on disk.

The ways may round differently. So the first answer for a job stands for the rest of the process,
however it was reached, and a model's log-probs never change under it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import torch

from fastalign.backends import gpu

PIN, FOLDER = "FASTALIGN_TILE", "FASTALIGN_CACHE_DIR"

#: The pin that names the first way, whichever that is for a job.
FIXED = "fixed"

_ROUNDS = 5
# Another way must beat the first by this factor, so that noise does not choose between equals.
_MARGIN = 1.02

#: All that a timing depends on: the card, the shape, the versions and the ways on offer.
Job = Mapping[str, str]


class UnknownPin(ValueError):
    """The environment names a way that does not exist."""


def pinned(offered: Sequence[str], known: Callable[[], Collection[str]]) -> str | None:
    """The way that the user has pinned, if any. `known` gives those of every job on this card."""
    pin = os.environ.get(PIN)
    if not pin or pin in offered:
        return pin or None
    if pin != FIXED:
        if pin not in known():
            names = ", ".join(sorted({FIXED, *known()}))
            raise UnknownPin(f"{PIN} is {pin!r}; on this card it may be one of {names}, or unset.")
        warnings.warn(
            f"{PIN}={pin} does not suit this head, which gets {offered[0]}. "
            f"Its choices are {', '.join(offered)}.",
            stacklevel=2,
        )
    return offered[0]


class Choice:
    """The answer for one job. `offered[0]` is the way that is taken without a timing."""

    def __init__(self, job: Job, offered: Sequence[str]) -> None:
        self._job, self._offered, self._lock = dict(job), offered, threading.Lock()
        self._name: str | None = offered[0] if len(offered) == 1 else None

    def get(self, device: torch.device, prepare: Callable[[str], Callable[[], object]]) -> str:
        """The way's name. `prepare` returns a step that does a sample of the job in a given way."""
        if self._name is None:
            if gpu.is_tracing():
                return self._offered[0]  # nothing real is computed, so nothing is settled
            with self._lock:
                self._name = self._name or self._decide(device, prepare)
        if self._name != self._offered[0] and torch.are_deterministic_algorithms_enabled():
            warnings.warn(
                "Deterministic algorithms were turned on after fastalign had chosen its kernels by "
                "timing, so another run may round differently. Turn them on before the first loss, "
                f"or set {PIN}={FIXED}.",
                stacklevel=2,
            )
        return self._name

    def _decide(self, device: torch.device, prepare: Callable[[str], Callable[[], object]]) -> str:
        if torch.are_deterministic_algorithms_enabled():
            return self._offered[0]
        if name := self._read():
            return name
        if gpu.is_capturing(device):
            return self._offered[0]
        try:
            with gpu.aside(device):
                times = _race(device, self._offered, prepare)
        except torch.OutOfMemoryError:
            return self._offered[0]  # the caller's own batch may still fit
        name = min(times, key=lambda x: times[x] * (1 if x == self._offered[0] else _MARGIN))
        # Of ranks that time at once, the later ones follow the first.
        return self._read() or self._write(name, times)

    def _path(self) -> Path:
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        digest = hashlib.sha256(json.dumps(self._job, sort_keys=True).encode()).hexdigest()
        return Path(os.environ.get(FOLDER) or Path(caches, "fastalign"), f"tile-{digest[:24]}.json")

    def _read(self) -> str | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(self._path().read_bytes())
            if record["job"] == self._job and record["choice"] in self._offered:
                return str(record["choice"])
        return None

    def _write(self, name: str, times: Mapping[str, float]) -> str:
        """A reader sees the old file or the whole new one. A failure only costs a timing."""
        path, record = self._path(), {"job": self._job, "choice": name, "seconds": times}
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                draft = Path(folder, path.name)
                draft.write_text(json.dumps(record, indent=2), encoding="utf-8")
                draft.replace(path)
        return name


def _race(
    device: torch.device, names: Sequence[str], prepare: Callable[[str], Callable[[], object]]
) -> dict[str, float]:
    """Each way's least time, taken in turns. One that does not compile or launch drops out."""
    steps, failures = {}, []
    for name in names:
        try:
            step = prepare(name)
            gpu.seconds(device, step)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failures.append((name, error))
        else:
            steps[name] = step
    if not steps:
        raise failures[0][1]
    for name, failure in failures:
        warnings.warn(f"fastalign leaves out its {name} kernels: {failure!r}", stacklevel=2)
    turns = [{x: gpu.seconds(device, step) for x, step in steps.items()} for _ in range(_ROUNDS)]
    return {name: min(turn[name] for turn in turns) for name in steps}
