"""A head that is split by vocabulary over a process group.

Each rank walks its own columns. The ranks exchange per-token moments in forward and the hidden
states' gradient in backward; a group is named by a string, so that operators can take it.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Shard(NamedTuple):
    """This rank's place in the vocabulary. `group` is None for a whole head."""

    start: int
    vocabulary: int
    group: ProcessGroup | None

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, stacked."""
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(parts, tensor, group=self.group)
        return torch.stack(parts)

    def add_up(self, tensor: Tensor) -> None:
        """Sums `tensor` over the ranks, in place."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)


def localize(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, group: ProcessGroup | None
) -> tuple[Tensor, Tensor, Tensor | None, str | None]:
    """Unwraps DTensors, and returns plain tensors with the name of the head's group."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is not None:
        if isinstance(hidden, module.DTensor):
            hidden = hidden.full_tensor()
        if isinstance(weight, module.DTensor):
            if group is not None or tuple(weight.placements) != (module.Shard(0),):
                raise ValueError(
                    f"weight is a DTensor with placements {weight.placements}; expected "
                    "(Shard(0),) on a one-dimensional mesh, and no process_group."
                )
            group, weight = weight.device_mesh.get_group(), weight.to_local()
        if bias is not None and isinstance(bias, module.DTensor):
            bias = bias.to_local()
    return hidden, weight, bias, None if group is None else group.group_name


def locate(weight: Tensor, targets: Tensor, group_name: str | None) -> Shard:
    """Finds this rank's columns, and checks that the ranks score the same tokens."""
    if group_name is None:
        return Shard(0, len(weight), None)
    group = dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    checksum = (
        targets % 1_000_003 * torch.arange(1, len(targets) + 1, device=targets.device)
    ).sum()
    mine = torch.stack([checksum.new_tensor(len(weight)), checksum])
    sizes, checksums = Shard(0, 0, group).gather(mine).T.tolist()
    if len(set(checksums)) > 1:
        raise ValueError(
            "The head is sharded but its ranks hold different labels, as under FSDP2. Use "
            "fastalign.integrations.hf, or call the loss inside the head's forward."
        )
    return Shard(sum(sizes[: dist.get_rank(group)]), sum(sizes), group)
