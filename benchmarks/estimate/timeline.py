"""From a schedule to its time: the host queues work, the card does it, and a sync waits for it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.estimate import rates
from benchmarks.estimate.rates import Card
from benchmarks.estimate.work import Work

_HOST = {
    "view": rates.VIEW,
    "allocation": rates.ALLOCATION,
    "operation": rates.OPERATION,
    "matmul": rates.MATMUL,
    "launch": rates.LAUNCH,
    "sync": rates.SYNC,
    "pass": rates.PASS,
}
WAITING = "waiting for the host"


class Estimate(NamedTuple):
    """`parts` are the card's seconds by cause, and add up to `seconds`. `counts` go by kind."""

    seconds: float
    host_seconds: float
    parts: dict[str, float]
    counts: Counter[str]
    flops: float
    bytes: float

    @property
    def busy_seconds(self) -> float:
        return self.seconds - self.parts[WAITING]


def _on_card(work: Work, card: Card) -> dict[str, float]:
    moving, parts = work.bytes / card.bytes, {"kernel starts": work.kernels * rates.KERNEL_START}
    if not work.flops:
        return parts | {f"`{work.name}`": moving}
    # With fewer tiles than multiprocessors, the rest stand idle.
    used = min(work.tiles or card.multiprocessors, card.multiprocessors)
    multiplying = work.flops / card.flops * card.multiprocessors / used
    multiplying /= rates.TILE_RATE[work.tile_logits] if work.tiles else 1
    issuing = work.instructions / (rates.WARP_INSTRUCTIONS_PER_CYCLE * card.clock)
    epilogues = (issuing + work.tiles * rates.PIPELINE_FILL) / used
    if work.overlaps:  # all but each multiprocessor's last, as far as there is a matmul to hide it
        epilogues = max(epilogues * used / work.tiles, epilogues - multiplying)
    return parts | {
        "multiplying": max(multiplying, moving),
        "epilogues": epilogues,
        "matmuls' float32 results": work.serial_bytes / card.bytes,
    }


def estimate(schedule: Sequence[Work], card: Card) -> Estimate:
    """The time from an idle card until both it and the host are done."""
    host = device = host_seconds = 0.0
    parts: dict[str, float] = defaultdict(float)
    for work in schedule:
        cost = _HOST[work.kind] + work.descriptors * rates.DESCRIPTOR
        host = (max(host, device) if work.kind == "sync" else host) + cost
        host_seconds += cost
        if work.kernels:
            device = max(device, host)
            for cause, seconds in _on_card(work, card).items():
                parts[cause] += seconds
                device += seconds
    total = max(host, device)
    parts[WAITING] = total - sum(parts.values())
    return Estimate(
        total,
        host_seconds,
        dict(sorted(parts.items(), key=lambda part: -part[1])),
        Counter(work.kind for work in schedule),
        sum(work.flops for work in schedule),
        sum(work.bytes + work.serial_bytes for work in schedule),
    )
