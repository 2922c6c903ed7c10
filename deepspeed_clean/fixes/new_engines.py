"""Keeps track of new engines, and readies a model that has had an engine for the next."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .._compat import census, engines, modules, parallel, partitions, process, quantized, workers
from ..teardown import guards
from .construction import Build, observe


def apply(undo: ExitStack) -> None:
    undo.enter_context(census.REGISTER.kept())
    observe(undo, _welcome)


@contextmanager
def _welcome(build: Build) -> Iterator[None]:
    try:
        _prepare(build)
        yield
    except BaseException:
        process.resume_zero_init()
        raise
    process.replace_linear_again(build.model.parameters())


def _prepare(build: Build) -> None:
    takes_shards = engines.stage_in(build.config) == 3 and not engines.uses_zenflow(build.config)
    # An inference engine can run on a model that a live ZeRO-3 engine serves.
    guards.check_usable(build.model, takes_shards=takes_shards, trains=build.config is not None)
    _take_over_shards(build)
    if not any(engines.model_of(engine) is build.model for engine in census.running()):
        for module in build.model.modules():
            parallel.reconnect(module)
    modules.remember_user_settings(build.engine, build.model)
    workers.remember_cpu_share(census.running())
    census.REGISTER.add(build.engine)


def _take_over_shards(build: Build) -> None:
    """Make a model that a teardown left sharded look as if `zero.Init` had built it for this configuration."""
    sharded = list(filter(guards.is_sharded, build.model.modules()))
    params = dict.fromkeys(param for module in sharded for param in module.parameters(recurse=False))
    if params:
        packed = quantized.never_cast(quantized.layers_among(sharded))
        partitions.adapt_shards(list(filter(partitions.is_partitioned, params)), packed, build.config)
