"""Keeps track of new engines, and readies a model that has had an engine for the next."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .._compat import anatomy, modules, parallel, parameters, partitions, process, quantized
from ..engine import registry
from ..engine.events import CONSTRUCTION, MethodCall
from ..engine.view import State
from ..errors import RankError
from ..shards import guards, zero3
from ..teardown import workers


def apply(undo: ExitStack) -> None:
    undo.enter_context(registry.ENGINES.kept())
    CONSTRUCTION.observe(undo, _around_construction)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    with process.resuming_zero_init():
        _prepare(call)
        yield
    for module in filter(modules.has_zero3_engine, call.model.modules()):
        guards.detach(module)  # Its shards have an engine again.
    process.replace_linear_again(call.model.parameters())


def _prepare(call: MethodCall) -> None:
    takes_shards = anatomy.stage_in(call.config) == 3 and not anatomy.uses_zenflow(call.config)
    # An inference engine can run on a model that a live ZeRO-3 engine serves.
    guards.check_usable(call.model, takes_shards=takes_shards, trains=call.config is not None)
    _move_shards_to_new_world(call)
    _take_over_shards(call)
    if not registry.find(State.RUNNING, on=call.model):
        for module in call.model.modules():
            parallel.reconnect(module)
    call.engine.bookkeeping.user_settings = modules.user_settings(call.model)
    call.engine.bookkeeping.user_attributes = parameters.user_attributes(call.model.parameters())
    workers.remember_cpu_share(registry.find(State.RUNNING))
    registry.add(call.engine)


def _move_shards_to_new_world(call: MethodCall) -> None:
    if not all(map(partitions.move_to_new_world, filter(partitions.is_partitioned, call.model.parameters()))):
        raise RankError(
            "This model's weights are sharded over a process group that has been destroyed, and the new one has "
            "other ranks. Call deepspeed_clean.release(model) before destroy_process_group()."
        )


def _take_over_shards(call: MethodCall) -> None:
    """Make a model that a teardown left sharded look as if `zero.Init` had built it for this configuration."""
    sharded = list(filter(guards.is_sharded, call.model.modules()))
    params = dict.fromkeys(param for module in sharded for param in module.parameters(recurse=False))
    if params:
        packed = quantized.never_cast(quantized.layers_among(sharded))
        zero3.adapt_shards(list(filter(partitions.is_partitioned, params)), packed, call.config)
