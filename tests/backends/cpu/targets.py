"""One target for each instruction set that this processor has."""

import functools
from unittest import mock

from fastalign.backends import registry
from tests.targets import Target


def targets():
    backend = registry.load("cpu")
    if isinstance(backend, str):
        return [Target("cpu", "cpu")]  # every test then fails with the reason
    return [
        Target(
            f"cpu-{name}",
            "cpu",
            activate=functools.partial(mock.patch.object, backend, "instruction_set", name),
        )
        for name in backend.instruction_sets
    ]
