"""The one buffer of a head's size in which the forwards that await their backward keep a cache.

Each forward takes some of the slots in every row. One that does not fit starts a new buffer, and
the others lose their caches. The last backward turns the buffer into its `dW`.
"""

from __future__ import annotations

import threading
import weakref

from torch import Tensor

from fastalign.backends import gpu
from fastalign.logprobs.slabs import HeadCache, Walk

# Kernels write whole vectors of this many tokens.
_VECTOR = 8

_lock = threading.Lock()

# Under the `id` of the head and of its memory: a view of a head is another tensor, and ZeRO-3 gives
# one head new memory for each forward. Threads do not share, so that a race changes no bit.
_buffers: weakref.WeakValueDictionary[object, GradientBuffer] = weakref.WeakValueDictionary()


class GradientBuffer:
    """Holds each user's cache until the user leaves or dies."""

    def __init__(self, kind: object) -> None:
        self._kind, self._used = kind, 0
        self._tensor: Tensor | None = None
        self._caches: weakref.WeakKeyDictionary[object, HeadCache] = weakref.WeakKeyDictionary()

    @staticmethod
    def join(user: object, walk: Walk, count: int, room: int) -> tuple[GradientBuffer, HeadCache]:
        """Gives `user` a cache of `count` tokens, where a row of the buffer has `room` slots."""
        weight, dtype = walk.head.weight, walk.rows.hidden.dtype
        # Two streams must not share one, since nothing orders their reads and writes.
        kind = weight.shape, weight.dtype, dtype, gpu.stream(weight.device)
        names = [(threading.get_ident(), id(x)) for x in (weight, weight.untyped_storage())]
        with _lock:
            found = [buffer for name in names if (buffer := _buffers.get(name))]
            if found and found[0]._kind == kind and found[0]._used + count <= room:
                buffer = found[0]
            else:
                for old in found:
                    old._close()
                buffer = GradientBuffer(kind)
                buffer._tensor = walk.empty_weight_grad() if room else None
            slots = buffer._tensor
            slots = None if slots is None else slots.view(dtype)[:, buffer._used :]
            cache = buffer._caches[user] = HeadCache(walk, weight.shape[0], count, slots)
            buffer._used += count + -count % _VECTOR
            _buffers.update(dict.fromkeys(names, buffer))
        return buffer, cache

    def claim(self, user: object) -> tuple[HeadCache | None, Tensor | None]:
        """The user's cache if it still has one, and the buffer itself if no other needs it."""
        with _lock:
            cache, tensor = self._caches.get(user), self._tensor
            if cache is None or len(self._caches) > 1:
                return cache, None
            self._close()
        return cache, tensor

    def leave(self, user: object) -> None:
        """Says that the user has read its cache for the last time."""
        with _lock:
            self._caches.pop(user, None)

    def _close(self) -> None:
        self._kind = self._tensor = None
        self._caches.clear()
