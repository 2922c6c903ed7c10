"""Keeps track of new engines, and readies a model that has had an engine for the next."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .._compat import anatomy, modules, parallel, partitions, process, quantized
from ..engines import CONSTRUCTION, Call, State, origin, registry
from ..errors import RankError
from ..teardown import workers
from ..weights import guards, zero3


def apply(undo: ExitStack) -> None:
    undo.enter_context(registry.ENGINES.kept())
    CONSTRUCTION.observe(undo, _around_construction)


@contextmanager
def _around_construction(call: Call) -> Iterator[None]:
    with process.resuming_zero_init():
        _prepare(call)
        yield
    process.replace_linear_again(call.model.parameters())


def _prepare(call: Call) -> None:
    takes_shards = anatomy.stage_in(call.config) == 3 and not anatomy.uses_zenflow(call.config)
    # An inference engine can run on a model that a live ZeRO-3 engine serves.
    guards.check_usable(call.model, takes_shards=takes_shards, trains=call.config is not None)
    _move_shards_to_new_world(call)
    _take_over_shards(call)
    if not registry.find(State.RUNNING, on=call.model):
        for module in call.model.modules():
            parallel.reconnect(module)
    modules.remember_user_settings(call.engine, call.model)
    workers.remember_cpu_share(registry.find(State.RUNNING))
    registry.ENGINES.add(call.engine)
    origin.remember(call.engine)


def _move_shards_to_new_world(call: Call) -> None:
    if not all(map(partitions.move_to_new_world, filter(partitions.is_partitioned, call.model.parameters()))):
        raise RankError(
            "This model's weights are sharded over a process group that has been destroyed, and the new one has "
            "other ranks. Call deepspeed_clean.release(model) before destroy_process_group()."
        )


def _take_over_shards(call: Call) -> None:
    """Make a model that a teardown left sharded look as if `zero.Init` had built it for this configuration."""
    sharded = list(filter(guards.is_sharded, call.model.modules()))
    params = dict.fromkeys(param for module in sharded for param in module.parameters(recurse=False))
    if params:
        packed = quantized.never_cast(quantized.layers_among(sharded))
        zero3.adapt_shards(list(filter(partitions.is_partitioned, params)), packed, call.config)
