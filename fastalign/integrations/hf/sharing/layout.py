"""Where a batch's positions lie in the one row of nodes that the layers get."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastalign.integrations.hf.sharing.trie import Array, Rows, Trie


class Layout:
    """Maps between a `[B, T]` batch, its sequences side by side, and a row of `N` nodes.

    Not a dataclass, whose tensors FSDP would copy at every layer.

    Args:
        padding: The flat positions of padding that must be computed. They are the last nodes.
        causal: True if attention is taken to be causal, None if the model's mask shows that it is,
            and False if some tokens see later ones.

    Attributes:
        first: `[N]`, a position of the flattened batch that holds each node.
        node: `[B, T]`, each position's node. Any node, where the position is not kept.
        kept: `[B, T]`, false at padding that no result depends on.
        real: `[sequences, longest]`, false at padding. Unless rows are packed, that is `[B, T]`.
        end: `[N]`, where each node's subtree ends.
        tree: The `Tree` on which attention runs, or None if it runs on the sequences.
    """

    def __init__(
        self, rows: Rows, trie: Trie, padding: Array, causal: bool | None, device: torch.device
    ) -> None:
        self.rows, self.trie, self.causal, self.device = rows, trie, causal, device
        self.places = np.concatenate([rows.tokens[trie.first], padding])
        self.count = len(self.places)
        self.tree: Any = None
        added = np.arange(len(trie.first), self.count)
        self._node = np.full(len(rows.column), -1)
        self._node[rows.tokens], self._node[padding] = trie.node, added
        self.first, self.end = self.send(self.places), self.send(np.append(trie.ends(), added + 1))
        self.node = self.send(self._anywhere(self._node)).view(rows.shape)
        self.kept = self.send(self._node >= 0).view(rows.shape)
        self._slots = rows.sequence * (width := int(rows.column.max()) + 1) + rows.column
        real = np.zeros((rows.count, width), dtype=bool)
        real.flat[self._slots[rows.tokens]] = True
        self.real = self.send(real)

    def send(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def _anywhere(self, node: Array) -> Array:
        """Spread dropped padding over the nodes, as backward's atomic adds to one would queue."""
        return np.where(node < 0, np.arange(len(node)) % self.count, node)

    def to_row(self, batch: Tensor) -> Tensor:
        """Gather the nodes, `[1, N, ...]`, from a `[B, T, ...]` batch."""
        return _select(batch.flatten(0, 1), self.first)[None]

    def to_batch(self, row: Tensor) -> Tensor:
        """Expand the nodes, `[1, N, ...]`, to a `[B, T, ...]` batch, with 0 at dropped padding."""
        kept = self.kept.to(row.device).view(*self.kept.shape, *[1] * (row.dim() - 2))
        return _select(row[0], self.node).where(kept, 0)

    def prepare_sequences(self) -> None:
        """Make the indices for `over_sequences`, which are as large as the padded sequences."""
        self._grid, self._from_grid = self.node, self.first
        if self.rows.is_packed:
            grid = np.full(self.real.numel(), -1)
            grid[self._slots] = self._node
            self._grid = self.send(self._anywhere(grid)).view_as(self.real)
            self._from_grid = self.send(self._slots[self.places])

    def over_sequences(self, mix: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """Apply a function of `[sequences, longest, ...]` tensors to rows of nodes."""

        def run(*rows: Tensor) -> Tensor:
            output = mix(*(_select(row[0], self._grid) for row in rows))
            return _select(output.flatten(0, 1), self._from_grid)[None]

        return self.isolated(run, *rows)

    def isolated(self, mix: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """Run `mix`, and let a node that is not finite reach only its descendants.

        Masking multiplies by 0, which would carry a NaN to a shared prefix, and so to every row.
        """
        with torch.no_grad():
            bad = ~sum(x[0].flatten(1).sum(1, dtype=torch.float32) for x in rows).isfinite()  # type: ignore[union-attr]
        if bad.is_cpu and not torch.compiler.is_compiling() and not bad.any():
            return mix(*rows)
        output = mix(*(x.masked_fill(_beside(bad, x), 0) for x in rows))
        opened = torch.nn.functional.pad(bad.long(), (0, 1))
        reached = opened.index_add(0, self.end.to(bad.device), -opened[:-1]).cumsum(0)[:-1] > 0
        return output.masked_fill(_beside(reached, output), torch.nan)

    def mixed(self, part: object, mix: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """Every step that mixes tokens comes through here, for the probe to see.

        Args:
            part: The mixer, or for attention whether its module says that it is causal.
        """
        return mix(*rows)


def _select(values: Tensor, index: Tensor) -> Tensor:
    return values.index_select(0, index.flatten().to(values.device)).unflatten(0, index.shape)


def _beside(flags: Tensor, row: Tensor) -> Tensor:
    return flags.view(1, -1, *[1] * (row.dim() - 2))
