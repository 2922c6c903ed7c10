"""`sleep()`, `wake()` and `asleep()`."""

import os
import time
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch

from .. import heap
from .._compat import accelerator
from ..distributed import DEFAULT_TIMEOUT, hosts, seconds_in
from ..engine import support
from ..engine.model import Model
from ..engine.operation import check_flags, operation
from ..errors import OptionError, warn
from ..memory import caches, readings
from ..reports import ROLES, Role, SleepReport
from ..resolve import resolve
from . import moves
from .moves import Sleeper

Roles = Collection[Role] | Role
Folder = str | os.PathLike[str] | None


def sleep(
    thing: object, keep: Roles = (), folder: Folder = None, *, timeout: float | timedelta = DEFAULT_TIMEOUT
) -> SleepReport:
    """Move an engine's device memory to the host, until `wake`, and keep its addresses. It needs no other rank.

    Args:
        thing: An engine, a model, a Trainer, an Accelerator or a Fabric with all of its models, or a list of those.
        keep: Roles that stay on the device, such as "weights". `memory_report` names them all.
        folder: Park the state in unnamed files there, with what the engine has in host memory.
        timeout: How many seconds to wait for the device, on which a collective may be waiting for another rank.
    """
    return _sleep(_models_of(thing), keep, folder, timeout)


def _sleep(models: list[Model], keep: Roles, folder: Folder, timeout: float | timedelta) -> SleepReport:
    check_folder(folder)
    roles, timeout = frozenset(ROLES) - _roles("keep", keep), seconds_in(timeout)
    started, before = time.perf_counter(), readings.take()
    sleepers = [Sleeper(model, roles) for model in models]
    path = None if folder is None else Path(folder).expanduser()
    with _moving("sleep()" if folder is None else "sleep(folder=...)", models, timeout):
        outcome = heap.without_collections(lambda: moves.sleep(sleepers, path, timeout))
    if folder is not None:
        caches.empty_pinned_cache(timeout)
        caches.trim_heap()
    for message in outcome.warnings:
        warn(message)
    return SleepReport(
        rank=hosts.rank(),
        moved=+outcome.moved,
        kept=outcome.kept,
        folder=None if folder is None else os.fspath(folder),
        before=before,
        after=readings.take(),
        in_driver=readings.in_driver(),
        notes=outcome.notes,
        seconds=time.perf_counter() - started,
    )


def wake(
    thing: object,
    only: Roles | None = None,
    *,
    free_buffers: bool = False,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> None:
    """Bring back what `sleep` moved. It needs no other rank.

    Args:
        thing: As for `sleep`.
        only: The roles to bring back now. By default, all.
        free_buffers: Return the pinned host memory, which is otherwise kept to make the next sleep fast.
        timeout: As for `sleep`.
    """
    check_flags(free_buffers=free_buffers)
    roles = _roles("only", ROLES if only is None else only)
    _wake([Sleeper(model, roles) for model in _models_of(thing)], free_buffers, timeout)


def _wake(sleepers: list[Sleeper], free_buffers: bool, timeout: float | timedelta) -> None:
    with _moving("wake()", [each.model for each in sleepers], timeout):
        heap.without_collections(lambda: moves.wake(sleepers, free_buffers=free_buffers))


@contextmanager
def asleep(
    thing: object, keep: Roles = (), folder: Folder = None, *, timeout: float | timedelta = DEFAULT_TIMEOUT
) -> Iterator[SleepReport]:
    """Sleep for the length of the block. What was asleep before the block stays so."""
    models = _models_of(thing)
    # New models hold no other engine during the block.
    awake = [Sleeper(Model(each.given, each.engines), frozenset(ROLES) - moves.roles_asleep(each)) for each in models]
    report = None
    try:
        report = _sleep(models, keep, folder, timeout)
        del models
        yield report
    finally:
        # Ctrl-C, or a warning that is set to raise, can end the call after the memory has moved.
        if report is not None or any(each.roles & moves.roles_asleep(each.model) for each in awake):
            _wake(awake, False, timeout)


def check_folder(folder: object) -> None:
    if folder is not None and (not isinstance(folder, str | os.PathLike) or not os.fspath(folder)):
        raise OptionError(f"folder must be None or a path, not {folder!r}.")


def _roles(name: str, given: object) -> frozenset[Role]:
    """Return the roles that an argument names. The copies that ZeRO-3 has gathered go wherever the weights go."""
    roles = [given] if isinstance(given, str) or not isinstance(given, Collection) else list(given)
    if unknown := [role for role in roles if not isinstance(role, str) or role not in ROLES]:
        raise OptionError(f"{name} takes roles, and {unknown[0]!r} is none. The roles are {', '.join(ROLES)}.")
    return frozenset(role for role in ROLES if role in roles or (role == "gathered_parameters" and "weights" in roles))


def _models_of(thing: object) -> list[Model]:
    return [model for model in resolve(thing).models if model.purpose != "unlisted"]


@contextmanager
def _moving(verb: support.Verb, models: list[Model], timeout: float | timedelta) -> Iterator[None]:
    with operation(verb, timeout, is_local=True) as call, torch.cuda.device(models[0].gpu if models else -1):
        for model in models:
            call.open(verb, model)
        try:
            with readings.io_not_counted():
                yield
        except BaseException as error:
            accelerator.synchronize()  # The device was idle, so this waits only for copies that are no longer wanted.
            traceback.clear_frames(error.__traceback__)  # Their locals hold the memory that those were filling.
            accelerator.empty_cache()
            raise
