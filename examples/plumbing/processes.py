"""Several processes: each with a whole model (DDP), or with a shard of every model (FSDP2)."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import gather_object, parse_flag_from_env
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

from .data import note

GENERATE = "idle_network"
#: The sharded models, under numbers that all processes agree on.
_sharded: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count()


def start() -> Accelerator:
    """As the launcher asks. It comes before loading, so that only one process reads the weights."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),
        mixed_precision="no",  # the model autocasts by itself, also where it is not wrapped
        gradient_accumulation_steps=1,
    )
    state = accelerator.state
    if parse_flag_from_env("ACCELERATE_USE_FSDP") and state.distributed_type == "MULTI_CPU":
        # accelerate switches FSDP on only for accelerators, though its FSDP2 code runs on gloo.
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin()
    kind = state.distributed_type.value
    if not (accelerator.is_fsdp2 or kind == "NO" or kind.startswith("MULTI_")):
        raise SystemExit(f"accelerate asks for {kind}; use DDP, or FSDP with fsdp_version 2")
    return accelerator


def shard(accelerator: Accelerator, model: Any) -> None:
    """Shard `model.network`, by the layers of its language model unless the launcher says how.

    A vision tower thus stays in the root's unit, which a batch without images gathers too.
    """
    network = model.network
    plugin = accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin()  # one for each model
    if model.args.precision == "bf16":
        plugin.mixed_precision_policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    plugin.auto_wrap_policy = plugin.auto_wrap_policy or transformer_auto_wrap_policy
    layers = {type(module).__name__ for module in network.get_decoder().modules()}
    layers &= set(network._no_split_modules or ())
    plugin.transformer_cls_names_to_wrap = plugin.transformer_cls_names_to_wrap or sorted(layers)
    if not plugin.transformer_cls_names_to_wrap:
        note("this model names no layers to shard: set fsdp_transformer_layer_cls_to_wrap")
    model.network = accelerator.prepare(network)
    model.number = next(_numbers)
    _sharded[model.number] = model


def meet(call: tuple[Any, ...] = ()) -> None:
    """Wait until all processes make `call`, or none, and meanwhile join the others' calls.

    A sharded model's forward needs every process, but each has its own number of micro-batches
    to score or of prompts to complete, perhaps none. So each says what it is about to call, and
    whoever has nothing like it to do makes that call on a dummy.
    """
    while _sharded:
        calls: list[tuple[Any, ...]] = [each for each in gather_object([call]) if each]
        if not calls or min(calls) == call:
            return
        job, *numbers = min(calls)
        model, *others = (_sharded[number] for number in numbers)
        with torch.no_grad(), _gathered(job, model, *others):
            getattr(model, job)(*others)


@contextlib.contextmanager
def together(*models: Any, job: str = "idle") -> Iterator[None]:
    """Around a call of `models`, whose dummy is the first one's method `job`.

    A call with gradients has no dummy: every process must make it.
    """
    if models[0].number is None:
        yield
    elif torch.is_grad_enabled() and job != GENERATE:
        meet()
        with _gathered(job, *models[1:]):
            yield
    else:
        meet((job, *(model.number for model in models)))
        with _gathered(job, *models):
            yield


@contextlib.contextmanager
def _gathered(job: str, *models: Any) -> Iterator[None]:
    """Afterwards only shards are left. FSDP would keep some weights whole for a backward."""
    units = [unit for model in models for unit in model.modules() if isinstance(unit, FSDPModule)]
    for unit in units if job == GENERATE else ():
        # Once, and not for every token, so that each process can stop when it is done.
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    yield
    for unit in units:
        unit.reshard()
        if job == GENERATE:
            usual = models[0].accelerator.state.fsdp_plugin.reshard_after_forward
            unit.set_reshard_after_forward(usual, recurse=False)
