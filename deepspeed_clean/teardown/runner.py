"""Runs the phases of a teardown in order, and reports on the result."""

import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
from torch import nn

from .._compat import accelerator, census, engines, nvme
from ..errors import DeepSpeedCleanError, TeardownError
from ..memory import caches, collector, packing, readings
from ..ranks import collectives, turns
from ..ranks.deadlines import DEFAULT_TIMEOUT
from ..reports import TeardownReport
from . import graphs, preflight, recover, secure, steps, tombstone, verify, weights
from . import target as targets
from .accounting import Accounts
from .options import Options, Weights, validate
from .preflight import Plan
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
    report, epitaphs = tear_down(thing, options)
    for epitaph in epitaphs:
        epitaph.let_go_of_model()
    return report


def is_unreleased(engine: nn.Module) -> bool:
    epitaph = tombstone.epitaph_of(engine)
    return epitaph is None or epitaph.report is None


def tear_down(thing: nn.Module, options: Options) -> tuple[TeardownReport, list[tombstone.Epitaph]]:
    """Needs every rank whenever weights are gathered. The epitaphs that it returns still keep their models alive."""

    def attempt() -> tuple[TeardownReport, list[tombstone.Epitaph]]:
        # Tensors made in inference mode could never be trained. A collection would take longer than all the rest.
        with torch.inference_mode(False), torch.no_grad(), collector.paused():
            return _tear_down(thing, options)

    with torch.cuda.device(targets.device_of(thing) or -1):
        return turns.take(attempt, options.timeout)


def _repeat(first: TeardownReport) -> TeardownReport:
    now = readings.take()
    note = "The engine had been destroyed already, so nothing was done. release(model) can still move the weights."
    changes = {"freed_bytes": 0, "before": now, "after": now, "survivors": (), "notes": (note,), "seconds": 0.0}
    return first.model_copy(update=changes)


def _tear_down(thing: nn.Module, options: Options) -> tuple[TeardownReport, list[tombstone.Epitaph]]:
    epitaph = tombstone.epitaph_of(thing) if census.is_engine(thing) else None
    if epitaph is not None and epitaph.report is not None:
        return _repeat(epitaph.report), []
    started, before = time.perf_counter(), readings.take()
    with _refusing():
        target = targets.find(thing)
        recover.resume(target, options)
        accounts = Accounts(target)
        plan = preflight.check(target, options, accounts.inventory)
    with plan.meeting.attempt("finish the teardown"):
        with _refusing(), plan.meeting.attempt("secure the weights"):
            secure.secure(target, plan)
        try:
            epitaphs = [_begin(facts) for facts in target.engines]
            ceiling = before.allocated + max((param.nbytes for param in target.params), default=0)
            failures = _take_apart(target, plan, accounts, ceiling)
        except BaseException:  # An interrupt must not leave a model that saves itself as empty tensors.
            if not target.has_whole_engine:
                _run_steps({step.__name__: partial(step, target) for step in steps.AFTER_INTERRUPT})
            raise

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
        message = f"Teardown failed to {listing}. The weights are safe; call it again to finish: {_call(options)}."
        raise TeardownError(message, report) from next(iter(failures.values()))
    for epitaph in epitaphs:
        epitaph.report, epitaph.unfinished = report, None
    return report, epitaphs


def _call(options: Options) -> str:
    arguments = f"weights={options.weights!r}" + ", master=True" * options.master
    return f"deepspeed_clean.release(model, {arguments}) on every rank"


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (DeepSpeedCleanError, Warning):
        raise
    except Exception as error:
        message = f"Could not secure the weights, so nothing was released: {type(error).__name__}: {error}"
        raise TeardownError(message) from error


def _take_apart(target: Target, plan: Plan, accounts: Accounts, ceiling: int) -> dict[str, Exception]:
    swap_files = [(weakref.ref(param), path) for param in target.partitioned if (path := nvme.parameter_file(param))]
    shapes = verify.shapes(target)

    def place() -> None:
        with plan.meeting.attempt("place the weights"):
            weights.place(target, plan, ceiling)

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
    plan.is_stuck |= collectives.has_left_any_running() and accelerator.device() != accelerator.HOST
    failures |= _run_steps(
        {
            "release process groups": lambda: steps.release_groups(target, plan),
            "restore process-wide state": lambda: steps.restore_process(target),
            "collect survivors": accounts.collect_survivors,
            "return device memory": lambda: None if plan.is_stuck else _return_device_memory(target, ceiling),
            "return host memory": caches.trim_heap if plan.is_stuck else caches.empty_host_caches,
            "explain the survivors": lambda: accounts.explain_survivors(after_failure=bool(failures)),
        }
    )
    return failures or _run_steps({"pass its own check": lambda: verify.result(target, plan, shapes)})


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
