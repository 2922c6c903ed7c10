"""Runs the phases of a teardown in order, and reports on the result."""

import gc
import time
import traceback
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import nn

from .._compat import accelerator, engines, nvme, partitions
from ..diagnose import survivors
from ..errors import DeepSpeedCleanError, TeardownError
from ..meeting import DEFAULT_TIMEOUT
from ..memory import caches, collector, packing, readings
from ..memory.inventory import Entry, Inventory, storage_sizes
from ..reports import Survivor, TeardownReport
from . import graphs, preflight, secure, steps, tombstone, weights
from . import target as targets
from .options import Options, Weights, validate
from .target import Target

# Scalars such as a gradient norm that the user kept are not worth a line in the report, let alone a collection.
_SMALLEST_SURVIVOR = 1024


def release(
    thing: nn.Module,
    *,
    weights: Weights = "auto",
    master: bool = False,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> TeardownReport:
    """Needs every rank whenever weights are gathered. Tears down an engine, or every engine on a model."""
    options = validate(weights, master, timeout)
    epitaph = tombstone.epitaph_of(thing) if targets.is_engine(thing) else None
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
    inventory = _take_inventory(target)
    plan = preflight.check(target, options, inventory)
    try:
        secure.secure(target, plan)
    except DeepSpeedCleanError:
        raise
    except Exception as error:
        raise TeardownError(f"Could not secure the weights, so nothing was released: {error}") from error

    epitaphs = [_begin(facts) for facts in target.engines]
    ceiling = before.allocated + max((param.nbytes for param in target.params), default=0)
    swap_files = {param: path for param in target.partitioned if (path := nvme.parameter_file(param))}
    explained: list[Survivor] = []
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
            "collect survivors": lambda: _collect_survivors(target, inventory),
            "return device memory": lambda: _return_device_memory(target, ceiling),
            "return host memory": caches.empty_host_caches,
            "explain the survivors": lambda: explained.extend(survivors.explain(_survivors(target, inventory))),
        }
    )

    kept = storage_sizes(weights.kept(target))
    gone = sum(entry.nbytes for entry in inventory.entries.values() if entry.reference.expired())
    new = sum(nbytes for key, nbytes in kept.items() if key not in inventory.entries)
    report = TeardownReport(
        rank=plan.meeting.rank,
        stage=target.engines[-1].stage if target.engines else None,
        weights=plan.placement,
        master=options.master,
        weights_bytes=sum(kept.values()),
        freed_bytes=max(gone - new, 0),
        before=before,
        after=readings.take(),
        survivors=tuple(explained),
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


def _take_inventory(target: Target) -> Inventory:
    inventory = Inventory()
    for tensor in weights.kept(target):
        inventory.add("the weights' old storage", tensor, "weights")
    for param in target.params:
        if partitions.is_partitioned(param):
            inventory.add("a gathered parameter", param, "gathered_parameters")
        if param.grad is not None:
            inventory.add("a gradient", param.grad, "gradients")
    inventory.add_parts(target.parts)
    for param in target.partitioned:
        inventory.add_helper("the NVMe swapper", nvme.swapper_of(param), "offload_buffers")
    return inventory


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


def _survivors(target: Target, inventory: Inventory) -> list[Entry]:
    large = [entry for entry in inventory.entries.values() if entry.nbytes >= _SMALLEST_SURVIVOR]
    if all(entry.reference.expired() for entry in large):
        return []
    shards = [partitions.shard(param) for param in target.shared_params if partitions.is_partitioned(param)]
    alive = inventory.alive([*weights.kept(target), *target.shared_params, *shards])
    return [entry for entry in alive if entry.nbytes >= _SMALLEST_SURVIVOR]


def _collect_survivors(target: Target, inventory: Inventory) -> None:
    """A collection costs more than all the rest, so it runs only when there is something for it to free."""
    if _survivors(target, inventory):
        gc.collect()


def _return_device_memory(target: Target, ceiling: int) -> None:
    caches.empty_device_cache()
    packing.close_gaps(weights.kept(target), accelerator.device(), ceiling)
