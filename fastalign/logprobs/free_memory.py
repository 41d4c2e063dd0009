"""How much memory a device could still give, and how running out of it shows."""

from __future__ import annotations

import os
import re
from pathlib import Path

import torch

# A container's limit and its use, in the two versions of Linux's control groups.
_GROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def free_bytes(device: torch.device) -> int:
    """What this process may count on. 0 where that is not known: off Linux, or on another GPU."""
    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held
    found = re.search(r"MemAvailable:\s+(\d+) kB", _read("/proc/meminfo"))
    if device.type != "cpu" or found is None:
        return 0
    free = int(found[1]) * 1024
    for names in _GROUP_FILES:
        limit, used = (_read(f"/sys/fs/cgroup/{name}") for name in names)
        if limit.isdigit() and used.isdigit():
            free = min(free, max(int(limit) - int(used), 0))
    # The ranks on one machine all ask at the same moment.
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain `RuntimeError`, and the native kernels `MemoryError`."""
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "allocate memory" in str(
        error
    )


def _read(path: str) -> str:
    return Path(path).read_text().strip() if os.access(path, os.R_OK) else ""
