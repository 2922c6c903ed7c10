"""Runs the phases of a teardown in order, and reports on the result."""

import time
import traceback
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import nn

from .._compat import accelerator, census, engines, nvme
from ..errors import DeepSpeedCleanError, TeardownError
from ..meeting import DEFAULT_TIMEOUT
from ..memory import caches, collector, packing, readings
from ..reports import TeardownReport
from . import graphs, preflight, secure, steps, tombstone, weights
from . import target as targets
from .accounting import Accounts
from .options import Options, Weights, validate
from .target import Target


def release(
    thing: nn.Module,
    *,
    weights: Weights = "auto",
    master: bool = False,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> TeardownReport:
    """Needs every rank whenever weights are gathered. Tears down an engine, or every engine on a model."""
    options = validate(weights, master, timeout)
    epitaph = tombstone.epitaph_of(thing) if census.is_engine(thing) else None
    if epitaph is not None and epitaph.report is not None:
        return _repeat(epitaph.report)
    report, epitaphs = tear_down(thing, options)
    for epitaph in epitaphs:
        epitaph.let_go_of_model()
    return report


def is_unreleased(engine: nn.Module) -> bool:
    epitaph = tombstone.epitaph_of(engine)
    return epitaph is None or epitaph.report is None


def tear_down(thing: nn.Module, options: Options) -> tuple[TeardownReport, list[tombstone.Epitaph]]:
    """Needs every rank whenever weights are gathered. The epitaphs that it returns still keep their models alive."""
    # Tensors made in inference mode could never be trained. A collection would take longer than all the rest.
    with torch.inference_mode(False), torch.no_grad(), collector.paused():
        return _tear_down(thing, options)


def _repeat(first: TeardownReport) -> TeardownReport:
    now = readings.take()
    note = "The engine had been destroyed already, so nothing was done. release(model) can still move the weights."
    changes = {"freed_bytes": 0, "before": now, "after": now, "survivors": (), "notes": (note,), "seconds": 0.0}
    return first.model_copy(update=changes)


def _tear_down(thing: nn.Module, options: Options) -> tuple[TeardownReport, list[tombstone.Epitaph]]:
    started, before = time.perf_counter(), readings.take()
    target = targets.find(thing)
    accounts = Accounts(target)
    plan = preflight.check(target, options, accounts.inventory)
    try:
        secure.secure(target, plan)
    except DeepSpeedCleanError:
        raise
    except Exception as error:
        raise TeardownError(f"Could not secure the weights, so nothing was released: {error}") from error

    epitaphs = [_begin(facts) for facts in target.engines]
    ceiling = before.allocated + max((param.nbytes for param in target.params), default=0)
    swap_files = {param: path for param in target.partitioned if (path := nvme.parameter_file(param))}
    failures = _run_steps(
        {
            "stop the engine": lambda: steps.stop_engines(target),
            "stop worker processes": lambda: steps.stop_workers(target),
            "release autograd graphs": lambda: graphs.release_graphs(target),
            "remove hooks": lambda: steps.remove_hooks(target),
            "leave shared layers": lambda: steps.leave_shared_layers(target),
            "clean modules": lambda: steps.clean_modules(target),
            "clean parameters": lambda: steps.clean_parameters(target, keep_gradients=plan.stays and not plan.master),
            "empty the engine": lambda: steps.empty_engines(target),
            # Only now, so that the peak stays low and the weights do not land between the optimizer's blocks.
            "place the weights": lambda: weights.place(target, plan, ceiling),
            "guard the shards": lambda: steps.guard_shards(target),
            "remove swap files": lambda: steps.remove_swap_files(target, swap_files),
            "release process groups": lambda: steps.release_groups(target),
            "restore process-wide state": lambda: steps.restore_process(target),
            "collect survivors": accounts.collect_survivors,
            "return device memory": lambda: _return_device_memory(target, ceiling),
            "return host memory": caches.empty_host_caches,
            "explain the survivors": accounts.explain_survivors,
        }
    )

    kept, freed = accounts.kept_and_freed()
    report = TeardownReport(
        rank=plan.meeting.rank,
        stage=target.engines[-1].stage if target.engines else None,
        weights=plan.placement,
        master=options.master,
        weights_bytes=kept,
        freed_bytes=freed,
        before=before,
        after=readings.take(),
        survivors=tuple(accounts.survivors),
        failed_steps=tuple(failures),
        notes=tuple(plan.notes),
        seconds=time.perf_counter() - started,
    )
    if failures:
        listing = "; ".join(f"{step} ({type(error).__name__}: {error})" for step, error in failures.items())
        message = f"Teardown failed to {listing}. The weights are safe; call it again to finish."
        raise TeardownError(message, report) from next(iter(failures.values()))
    for epitaph in epitaphs:
        epitaph.report, epitaph.unfinished = report, None
    return report, epitaphs


def _begin(facts: targets.EngineFacts) -> tombstone.Epitaph:
    earlier = tombstone.epitaph_of(facts.engine)
    epitaph = tombstone.Epitaph(facts.model, facts, earlier.config if earlier else engines.config_of(facts.engine))
    tombstone.inscribe(facts.engine, epitaph)
    engines.mark_destroyed(facts.engine)
    return epitaph


def _run_steps(named: dict[str, Callable[[], None]]) -> dict[str, Exception]:
    """Run every step, whichever fail, and return the failures."""
    failures = {}
    for name, step in named.items():
        try:
            step()
        except Exception as error:  # noqa: BLE001 - raised again, with the report, when all steps have run
            traceback.clear_frames(error.__traceback__)  # Their locals may hold half of a model.
            failures[name] = error
    return failures


def _return_device_memory(target: Target, ceiling: int) -> None:
    caches.empty_device_cache()
    packing.close_gaps(weights.kept(target), accelerator.device(), ceiling)
