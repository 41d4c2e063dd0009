"""Values for small meta tensors, so that the host reads from them what it would from a card."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

_MOST_BYTES = 2**24


class Values:
    """Repeats on the CPU each operation whose inputs are known. What a kernel writes never is."""

    def __init__(self) -> None:
        self._memory: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def knows(self, tensor: Tensor) -> bool:
        return not tensor.is_meta or tensor.untyped_storage() in self._memory

    def of(self, tensor: Tensor) -> Tensor:
        """A view of the values on the CPU."""
        if not self.knows(tensor):
            raise LookupError("the host reads what a kernel wrote, which the estimate cannot know")
        if not tensor.is_meta:
            return tensor
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        memory = self._memory[tensor.untyped_storage()]
        return torch.empty(0, dtype=tensor.dtype).set_(memory, *layout)

    def give(self, tensor: Tensor, values: Tensor) -> Tensor:
        """Says that `tensor` holds `values`, and returns it."""
        storage = tensor.untyped_storage()
        if storage not in self._memory:
            self._memory[storage] = torch.UntypedStorage(storage.nbytes())
        self.of(tensor).copy_(values)
        return tensor

    def follow(self, function: Any, call: Any, read: list[Tensor], written: list[Tensor]) -> None:
        """Notes that `function`, with the arguments and keywords in `call`, has run."""

        def on_cpu(x: Any) -> Any:
            if isinstance(x, Tensor):
                return self.of(x) if self.knows(x) else torch.empty_like(x, device="cpu")
            return torch.device("cpu") if isinstance(x, torch.device) else x

        def can_hold(x: Tensor) -> bool:
            return self.knows(x) or x.nbytes == x.untyped_storage().nbytes() <= _MOST_BYTES

        if all(map(self.knows, read)) and all(map(can_hold, written)):
            args, kwargs = call
            if function.__name__.startswith("new_"):  # which takes only the type from its tensor
                args = (args[0].new_empty(0), *args[1:])
            args, kwargs = tree_map(on_cpu, (args, kwargs))
            for tensor, values in zip(written, tree_leaves(function(*args, **kwargs)), strict=True):
                self.give(tensor, values)
        else:
            for tensor in written:
                self._memory.pop(tensor.untyped_storage(), None)
