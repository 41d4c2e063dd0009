"""Finding the distinct tokens of a batch: the nodes of its sequences' trie, on the host."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, Any]


class Rows:
    """Where the sequences of a `[B, T]` batch lie. A packed row holds several.

    Attributes:
        sequence, column: `[B · T]`: each position's sequence, and its place in that.
        tokens: The flat positions that are not padding.
        bounds: `[sequences + 1]`: each sequence's part of `tokens`.
        offset: Each token's distance from its sequence's first, any padding between included.
    """

    def __init__(self, real: Array, starts: Array | None = None) -> None:
        self.shape, self.is_packed = real.shape, starts is not None
        opens = np.zeros_like(real) if starts is None else starts.copy()
        opens[:, :1] = True
        self.sequence, firsts = opens.cumsum() - 1, np.flatnonzero(opens)
        self.column = np.arange(real.size) - firsts[self.sequence]
        self.tokens, self.count = np.flatnonzero(real), len(firsts)
        self.bounds = np.searchsorted(self.sequence[self.tokens], np.arange(self.count + 1))
        self.offset = self.tokens - self.tokens[self.bounds[self.sequence[self.tokens]]]

    def read(self, keys: Sequence[Tensor]) -> Array:
        """Return `[tokens, keys]` from tensors of the batch's shape, with one sync."""
        bits = [x.view(torch.int32) if x.dtype == torch.float32 else x for x in keys]
        stacked = torch.stack([x.to(keys[0].device, torch.int64) for x in bits], -1)
        return stacked.flatten(0, 1).cpu().numpy()[self.tokens]


class Segment(NamedTuple):
    """The nodes from `start` to `stop`, among which the trie does not fork.

    Attributes:
        path: The nodes from the root to its last one.
    """

    start: int
    stop: int
    path: Array


def sort_sequences(rows: Rows, keys: Array) -> tuple[list[int], list[int]]:
    """Return an order that keeps subtrees together, and what each shares with the one before it."""
    # Padding within a sequence takes up room in a sliding window, so the offset is a key too.
    keys = np.column_stack([keys, rows.offset])
    sequences = [keys[start:stop] for start, stop in pairwise(rows.bounds)]
    order, common = sorted(range(rows.count), key=lambda i: sequences[i].tobytes()), [0]
    for one, other in pairwise(sequences[i] for i in order):
        length = min(len(one), len(other))
        differ = np.flatnonzero(one[:length] != other[:length])
        common.append(int(differ[0]) // keys.shape[1] if len(differ) else length)
    return order, common[: rows.count]


class Trie:
    """Merges the tokens that have equal `keys` and follow equal tokens, in depth-first order.

    Args:
        closes: For each token, whether none up to it attends to a later one. None if all do so.

    Attributes:
        node: Each token's node.
        first: For each node, one of its tokens.
    """

    def __init__(self, rows: Rows, keys: Array, closes: Array | None = None) -> None:
        self.node, path = np.empty_like(rows.tokens), rows.tokens[:0]
        self._branches: list[Segment] = []
        first, count = [path], 0
        for index, common in zip(*sort_sequences(rows, keys), strict=True):
            start, stop = rows.bounds[index : index + 2].tolist()
            if closes is not None:
                common = int(np.flatnonzero(closes[start : start + common]).max(initial=-1)) + 1
            added = stop - start - common
            self.node[start : start + common] = path[:common]
            self.node[start + common : stop] = np.arange(count, count + added)
            path = self.node[start:stop]
            if added:
                self._branches.append(Segment(count, count := count + added, path))
                first.append(np.arange(start + common, stop))
        self.first = np.concatenate(first)

    def segments(self) -> list[Segment]:
        """Cut each sequence's own nodes where a later one branches off."""
        forking = (x for x in self._branches if len(x.path) > x.stop - x.start)
        forks = [path[start - stop - 1] + 1 for start, stop, path in forking]
        cuts, found = np.unique(np.array(forks, dtype=np.int64)), []
        for start, stop, path in self._branches:
            inner = cuts[np.searchsorted(cuts, start, "right") : np.searchsorted(cuts, stop)]
            edges = pairwise([start, *inner.tolist(), stop])
            found += [Segment(a, b, path[: len(path) - stop + b]) for a, b in edges]
        return found

    def ends(self) -> Array:
        """Return where each node's subtree ends. The nodes from it to there descend from it."""
        ends = np.empty_like(self.first)
        for _, stop, path in self._branches:
            ends[path] = stop
        return ends


def cut_by_nodes(rows: Rows, keys: Array, most: int) -> list[list[int]]:
    """Group the sequences into parts of at most `most` nodes. Those that share most join first."""
    order, common = sort_sequences(rows, keys)
    nodes = np.diff(rows.bounds)[order].tolist()  # of the part that starts at each place
    other_end = list(range(rows.count))
    for place in sorted(range(1, rows.count), key=lambda i: -common[i]):
        first, last = other_end[place - 1], other_end[place]
        if (total := nodes[first] + nodes[place] - common[place]) <= most:
            nodes[first], other_end[first], other_end[last] = total, last, first
    parts, start = [], 0
    while start < rows.count:
        parts.append(sorted(order[start : (start := other_end[start] + 1)]))
    return parts
