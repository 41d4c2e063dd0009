"""Named tuples of tensors and options, and their flat form for operators and autograd."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

from torch import Tensor

Record = TypeVar("Record", bound=NamedTuple)
Flat = tuple[Any, ...]


class Layout:
    """Where the fields of some named tuples lie once those are joined end to end.

    It is worked out once from their annotations, so that a call inspects no value.

    Attributes:
        fields: Each field's annotation, by name.
        tensor_fields: The names of those that hold a tensor or None.
        tensors, others: Pick those fields, and the rest, from the flat form.
    """

    def __init__(self, kinds: Iterable[Any]) -> None:
        kinds = list(kinds)
        self.fields = {name: hint for kind in kinds for name, hint in get_type_hints(kind).items()}
        ends = list(itertools.accumulate(len(kind._fields) for kind in kinds))
        assert len(self.fields) == ends[-1], "a field is named twice"
        self._parts = list(zip(kinds, map(slice, [0, *ends], ends), strict=True))

        names = list(self.fields)
        self.tensor_fields = [
            name for name, hint in self.fields.items() if Tensor in (hint, *get_args(hint))
        ]
        tensors = [names.index(name) for name in self.tensor_fields]
        others = [place for place in range(len(names)) if place not in tensors]
        self.tensors, self.others = _picker(tensors), _picker(others)
        self._in_order = _picker([(tensors + others).index(place) for place in range(len(names))])

    def unflatten(self, flat: Flat) -> list[Any]:
        """The named tuples."""
        return [tuple.__new__(kind, flat[part]) for kind, part in self._parts]

    def join(self, tensors: Flat, others: Flat) -> list[Any]:
        """The named tuples, from what `tensors` and `others` picked."""
        return self.unflatten(self._in_order(tensors + others))


def _picker(places: Sequence[int]) -> Callable[[Flat], Flat]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def dense(record: Record, but: str = "") -> Record:
    """The named tuple with its tensors contiguous, as kernels read them, `but` for one field."""
    for name in _tensor_fields(type(record)):
        value = getattr(record, name)
        if value is not None and name != but and not value.is_contiguous():
            record = record._replace(**{name: value.contiguous()})
    return record


@functools.cache
def _tensor_fields(kind: type) -> list[str]:
    return Layout([kind]).tensor_fields
