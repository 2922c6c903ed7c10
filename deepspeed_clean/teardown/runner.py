"""Runs the phases of a teardown in order, and reports on the result."""

import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import heap
from .._compat import HOST, accelerator, anatomy, nvme
from .._compat.zero3 import partitions
from ..engines import tombstone
from ..engines.tombstone import TeardownRecord
from ..errors import DeepSpeedCleanError, TeardownError
from ..memory import host_buffer, readings
from ..ranks import calls, collectives, log, turns
from ..reports import TeardownReport
from . import asleep, graphs, placement, preflight, recover, secure, steps, verify
from . import target as targets
from .accounting import Accounting
from .options import Options, validate
from .preflight import Plan
from .target import Target


def tear_down(thing: nn.Module, **options: Any) -> TeardownReport:
    """Needs every rank whenever weights are gathered. Tears down an engine, or every engine on a model."""
    with calls.collective("release()"):
        return run(thing, validate(**options))[0]


def run(thing: nn.Module, options: Options) -> tuple[TeardownReport, list[TeardownRecord]]:
    """Needs every rank whenever weights are gathered. Returns the report, and the record of each engine."""

    def attempt() -> tuple[TeardownReport, list[TeardownRecord]]:
        # Tensors made in inference mode could never be trained. A collection would take longer than all the rest.
        with torch.inference_mode(False), torch.no_grad(), host_buffer.freed_in_background():
            return heap.without_collections(lambda: _run_phases(thing, options))

    with torch.cuda.device(targets.device_of(thing) or -1):
        return turns.take(attempt, options.timeout)


def _repeat(first: TeardownReport) -> TeardownReport:
    now = readings.take()
    note = "The engine had been destroyed already, so nothing was done. release(model) can still move the weights."
    changes = {"freed_bytes": 0, "before": now, "after": now, "survivors": (), "notes": (note,), "seconds": 0.0}
    return first.model_copy(update=changes)


def _run_phases(thing: nn.Module, options: Options) -> tuple[TeardownReport, list[TeardownRecord]]:
    record = tombstone.record_of(thing) if anatomy.is_engine(thing) else None
    if record is not None and record.report is not None:
        return _repeat(record.report), []
    started, before = time.perf_counter(), readings.take()
    with _refusing():
        log("teardown step: check")
        target = targets.find(thing)
        recover.resume(target, options)
        away = asleep.prepare(target, options)
        accounting = Accounting(target)
        plan = preflight.check(target, options, accounting.inventory)
    with plan.agreement.attempt("finish the teardown"):
        with _refusing(), plan.agreement.attempt("secure the weights"):
            log("teardown step: secure the weights")
            secure.secure(target, plan)
        try:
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
        stage=target.engines[-1].stage if target.engines else None,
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
        call = f"deepspeed_clean.release(model, weights={options.weights!r}{', master=True' * options.master})"
        message = f"Teardown failed to {listing}. The weights are safe; call it again to finish: {call} on every rank."
        raise TeardownError(message, report) from next(iter(failures.values()))
    for record in records:
        record.report, record.unfinished = report, None
    return report, records


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (DeepSpeedCleanError, Warning):
        raise
    except Exception as error:
        message = f"Could not secure the weights, so nothing was released: {type(error).__name__}: {error}"
        raise TeardownError(message) from error


def _take_apart(target: Target, plan: Plan, accounting: Accounting, ceiling: int) -> dict[str, Exception]:
    swap_files = [(weakref.ref(param), path) for param in target.partitioned if (path := nvme.parameter_file(param))]
    shapes = list(map(partitions.whole_shape, target.params))

    def place() -> None:
        with plan.agreement.attempt("place the weights"):
            placement.place(target, plan, ceiling)
            asleep.wake_weights(target, plan)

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
    return failures or _run_steps({"pass its own check": lambda: verify.result(target, plan, shapes)})


def _begin(facts: targets.EngineFacts) -> TeardownRecord:
    earlier = tombstone.record_of(facts.engine)
    config = earlier.config if earlier else anatomy.config_of(facts.engine)
    trained = earlier.trained if earlier else anatomy.trains(facts.engine)
    vars(facts.engine)[tombstone.RECORD] = record = TeardownRecord(facts.model, facts, config, trained, tear_down)
    anatomy.mark_destroyed(facts.engine)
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
