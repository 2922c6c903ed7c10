"""Runs the phases of a teardown in order, and reports on the result."""

import time
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import heap
from .._compat import HOST, accelerator, anatomy, nvme, partitions
from ..distributed import calls, collectives, hosts, log
from ..engine.model import Model
from ..engine.operation import Operation, operation
from ..engine.view import Engine, TeardownRecord
from ..errors import TeardownError, warn_or_log
from ..memory import host_buffer, readings
from ..reports import TeardownReport
from . import graphs, placement, preflight, recover, secure, steps, turns
from . import target as targets
from .accounting import Accounting
from .options import Options, Weights, validate
from .preflight import Plan
from .target import Target

CALL = "release()"
# Only an open write block or an unfinished checkpoint makes these teardowns wait for other ranks at all.
_SECONDS_AFTER_ERROR = 5


def tear_down(module: nn.Module, options: Options) -> TeardownReport:
    """Needs every rank whenever weights are gathered. Tears down an engine, or every engine on a model."""
    with calls.collective(CALL):
        return run(Model.of(module), options)[0]


def run(model: Model, options: Options) -> tuple[TeardownReport, list[TeardownRecord]]:
    """Needs every rank whenever weights are gathered. Returns the report, and the record of each engine."""

    def attempt() -> tuple[TeardownReport, list[TeardownRecord]]:
        with operation(CALL, options.timeout, unexpected=_could_not_secure) as call, host_buffer.freed_in_background():
            # A collection would take longer than all the rest.
            return heap.without_collections(lambda: _run_phases(call, model, options))

    with torch.cuda.device(model.gpu):
        return turns.take(attempt, options.timeout)


def _could_not_secure(error: Exception) -> TeardownError:
    return TeardownError(f"Could not secure the weights, so nothing was released: {type(error).__name__}: {error}")


def _call_again(raw: nn.Module, **options: Any) -> TeardownReport:
    with calls.collective(CALL):
        return tear_down(raw, validate(**options))


def _repeat(first: TeardownReport) -> TeardownReport:
    now = readings.take()
    note = "The engine had been destroyed already, so nothing was done. release(model) can still move the weights."
    changes = {"freed_bytes": 0, "before": now, "after": now, "survivors": (), "notes": (note,), "seconds": 0.0}
    return first.model_copy(update=changes)


def _run_phases(call: Operation, model: Model, options: Options) -> tuple[TeardownReport, list[TeardownRecord]]:
    if model.chosen and (record := model.chosen[0].record) is not None and record.report is not None:
        return _repeat(record.report), []
    started, before = time.perf_counter(), readings.take()
    log("teardown step: check")
    target = targets.find(model)
    recover.resume(target, options)
    away = placement.read_sleeping_weights(target, options)
    accounting = Accounting(target)
    plan = preflight.check(call, target, options, accounting)

    log("teardown step: secure the weights")
    secure.secure(target, plan)

    try:
        call.has_changed = True
        records = [_begin(facts) for facts in target.engines]
        ceiling = before.allocated + away + max((param.nbytes for param in target.params), default=0)
        failures = _take_apart(target, plan, accounting, ceiling)
    except BaseException:  # An interrupt must not leave a model that saves itself as empty tensors.
        if not target.has_whole_engine:
            _run_steps({step.__name__: partial(step, target) for step in steps.AFTER_INTERRUPT})
        raise
    kept, freed = accounting.kept_and_freed()
    report = TeardownReport(
        rank=plan.agreement.rank,
        stage=target.engines[-1].engine.stage if target.engines else None,
        weights=plan.placement,
        master=options.master,
        weights_bytes=kept,
        freed_bytes=freed,
        before=before,
        after=readings.take(),
        survivors=tuple(accounting.survivors),
        failed_steps=tuple(failures),
        notes=tuple(plan.notes),
        seconds=time.perf_counter() - started,
    )
    log("teardown ended after %.3f s, with %d failed steps", report.seconds, len(failures))
    if failures:
        listing = "; ".join(f"{step} ({type(error).__name__}: {error})" for step, error in failures.items())
        arguments = f"weights={options.weights!r}" + (", master=True" if options.master else "")
        message = (
            f"Teardown failed to {listing}. The weights are safe; call it again to finish: "
            f"deepspeed_clean.release(model, {arguments}) on every rank."
        )
        raise TeardownError(message, report) from next(iter(failures.values()))
    for record in records:
        record.report, record.unfinished = report, None
    return report, records


def _take_apart(target: Target, plan: Plan, accounting: Accounting, ceiling: int) -> dict[str, Exception]:
    swap_files = [(weakref.ref(param), path) for param in target.partitioned if (path := nvme.parameter_file(param))]
    shapes = list(map(partitions.whole_shape, target.params))

    def place() -> None:
        with plan.agreement.attempt("place the weights"):
            placement.place(target, plan, ceiling)
            placement.wake_weights(target, plan)

    failures = _run_steps(
        {
            "stop the engine": lambda: steps.stop_engines(target),
            "stop worker processes": lambda: steps.stop_workers(target),
            "release autograd graphs": lambda: graphs.release_graphs(target),
            "remove hooks": lambda: steps.remove_hooks(target),
            "leave shared layers": lambda: steps.leave_shared_layers(target),
            "find process groups": lambda: steps.track_groups(target),
            "clean modules": lambda: steps.clean_modules(target),
            "clean parameters": lambda: steps.clean_parameters(target, keep_gradients=plan.stays and not plan.master),
            "empty the engine": lambda: steps.empty_engines(target),
            # Only now, so that the peak stays low and the weights do not land between the optimizer's blocks.
            "place the weights": place,
            "guard the shards": lambda: steps.guard_shards(target),
            "remove swap files": lambda: steps.remove_swap_files(target, swap_files),
        }
    )
    # An abandoned all-gather blocks the GPU like any other collective.
    plan.is_stuck |= collectives.has_left_any_running() and accelerator.device() != HOST
    failures |= _run_steps(
        {
            "release process groups": lambda: steps.release_groups(target, plan),
            "restore process-wide state": lambda: steps.restore_process(target),
            "collect survivors": accounting.collect_survivors,
            "return device memory": lambda: steps.return_device_memory(target, plan, ceiling),
            "return host memory": lambda: steps.return_host_memory(plan, accounting),
            "explain the survivors": lambda: accounting.explain_survivors(after_failure=bool(failures)),
        }
    )
    return failures or _run_steps({"pass its own check": lambda: steps.verify(target, plan, shapes)})


def _begin(facts: targets.EngineFacts) -> TeardownRecord:
    engine = facts.engine
    record = engine.bookkeeping.teardown = engine.record or TeardownRecord(
        model=engine.model,
        stage=engine.stage,
        splits=facts.splits,
        order=facts.order,
        made_at=engine.made_at,
        config=anatomy.config_of(engine.raw),
        trained=engine.trains,
        unfinished=facts,
        tear_down=_call_again,
    )
    anatomy.mark_destroyed(engine.raw)
    return record


def _run_steps(named: dict[str, Callable[[], None]]) -> dict[str, Exception]:
    """Run every step, whichever fail, and return the failures."""
    failures = {}
    for name, step in named.items():
        try:
            log("teardown step: %s", name)
            step()
        except Exception as error:  # noqa: BLE001 - raised again, with the report, when all steps have run
            traceback.clear_frames(error.__traceback__)  # Their locals may hold half of a model.
            failures[name] = error
    return failures


def release_after_error(engine: Engine, weights: Weights) -> None:
    """Release an engine without gathering. A failure becomes a warning."""
    sharded = any(map(partitions.is_partitioned, engine.params))
    if hosts.world_size() > 1 and weights != "discard" and (sharded or weights == "rank0"):
        weights = "sharded"
    try:
        tear_down(engine.raw, validate(weights, timeout=_SECONDS_AFTER_ERROR))
    except Exception as error:  # noqa: BLE001 - it must not take the place of the first error
        warn_or_log(f"An engine could not be released after an error: {error}")
    else:
        if sharded and weights == "sharded":
            warn_or_log(
                "After the error the weights stay sharded. deepspeed_clean.release(model) on every rank joins them."
            )
