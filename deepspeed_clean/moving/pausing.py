"""`sleep()`, `wake()` and `asleep()`."""

import os
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from .. import heap
from .._compat import accelerator
from ..engines import State, registry
from ..errors import DoesNotFitError, OptionError, SaveError
from ..integrations import framework_of
from ..memory import caches, readings
from ..parking import sleeper, sleeping
from ..parking.sleeping import Sleeper
from ..ranks import DEFAULT_TIMEOUT, hosts, seconds_in
from ..reports import ROLES, Role, SleepReport
from ..teardown import target
from . import subject
from .subject import Subject

T = TypeVar("T")
Roles = Collection[Role] | Role
Folder = str | os.PathLike[str] | None


def sleep(
    thing: Any, keep: Roles = (), folder: Folder = None, *, timeout: float | timedelta = DEFAULT_TIMEOUT
) -> SleepReport:
    """Moves an engine's device memory to the host, until `wake`. It needs no other rank.

    Args:
        thing: An engine, a model, a Trainer, an Accelerator or a Fabric with all of its models, or a list of those.
        keep: Roles that stay on the device, such as "weights". `memory_report` names them all.
        folder: Park the state in unnamed files there, with what the engine has in host memory.
        timeout: How many seconds to wait for the device, on which a collective may be waiting for another rank.
    """
    if folder is not None and (not isinstance(folder, str | os.PathLike) or not os.fspath(folder)):
        raise OptionError(f"folder must be None or a path, not {folder!r}.")
    roles, timeout = frozenset(ROLES) - _roles("keep", keep), seconds_in(timeout)
    started, before, subjects = time.perf_counter(), readings.take(), _subjects(thing)
    sleepers = [Sleeper(each.model, each.engines, roles) for each in subjects]
    path = None if folder is None else Path(folder).expanduser()
    moved, kept, notes = _move(subjects, timeout, lambda: sleeping.sleep(sleepers, path, timeout))
    if folder is not None:
        caches.empty_pinned_cache(timeout)
        caches.trim_heap()
    return SleepReport(
        rank=hosts.rank(),
        moved=moved,
        kept=kept,
        folder=None if folder is None else os.fspath(folder),
        before=before,
        after=readings.take(),
        notes=tuple(notes),
        seconds=time.perf_counter() - started,
    )


def wake(
    thing: Any, only: Roles | None = None, *, free_buffers: bool = False, timeout: float | timedelta = DEFAULT_TIMEOUT
) -> None:
    """Brings back what `sleep` moved. It needs no other rank.

    Args:
        thing: As for `sleep`.
        only: The roles to bring back now. By default, all.
        free_buffers: Return the pinned host memory, which is otherwise kept to make the next sleep fast.
        timeout: As for `sleep`.
    """
    subject.check_flags(free_buffers=free_buffers)
    roles, timeout, subjects = _roles("only", ROLES if only is None else only), seconds_in(timeout), _subjects(thing)
    sleepers = [Sleeper(each.model, each.engines, roles) for each in subjects]
    _move(subjects, timeout, lambda: sleeping.wake(sleepers, free_buffers=free_buffers))


@contextmanager
def asleep(
    thing: Any, keep: Roles = (), folder: Folder = None, *, timeout: float | timedelta = DEFAULT_TIMEOUT
) -> Iterator[SleepReport]:
    """`sleep`, and at the end of the block `wake`. What was asleep before the block stays so."""
    subjects = _subjects(thing)
    awake = [frozenset(ROLES).difference(*map(sleeper.roles_asleep, each.engines)) for each in subjects]
    report = sleep(subjects, keep, folder, timeout=timeout)
    try:
        yield report
    finally:
        subjects = [Subject(each.model, _running(each.engines)) for each in subjects]
        sleepers = [Sleeper(each.model, each.engines, roles) for each, roles in zip(subjects, awake, strict=True)]
        _move(subjects, seconds_in(timeout), lambda: sleeping.wake(sleepers, free_buffers=False))


def _roles(name: str, given: Any) -> frozenset[Role]:
    roles = [given] if isinstance(given, str) or not isinstance(given, Collection) else list(given)
    if unknown := [role for role in roles if not isinstance(role, str) or role not in ROLES]:
        raise OptionError(f"{name} takes roles, and {unknown[0]!r} is none. The roles are {', '.join(ROLES)}.")
    return sleeping.with_companions(roles)  # type: ignore[arg-type]


def _running(engines: list[Any]) -> list[Any]:
    return [engine for engine in engines if registry.state_of(engine) in (State.RUNNING, State.STOPPED)]


def _subjects(thing: Any) -> list[Subject]:
    if isinstance(thing, Subject):
        return [thing]
    if isinstance(thing, list | tuple):
        return [found for each in thing for found in _subjects(each)]
    if isinstance(thing, nn.Module) or (framework := framework_of(thing)) is None:
        return [subject.of(thing)]
    managed = [each for each in framework.managed_models(thing) if each.role != "unlisted"]
    return [subject.of(given) for each in managed for given in _running(each.engines) or [each.model]]


def _move(subjects: list[Subject], timeout: float, action: Callable[[], T]) -> T:
    with torch.cuda.device(next(filter(None, (target.device_of(each.model) for each in subjects)), -1)):
        for each in subjects:
            each.wait_for_updates(timeout)
        with _refusals(), torch.inference_mode(False), readings.io_not_counted():
            return heap.without_collections(action)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        accelerator.synchronize()  # The device was idle, so this waits only for copies that are no longer wanted.
        traceback.clear_frames(error.__traceback__)  # Their locals hold the memory that those were filling.
        accelerator.empty_cache()
        if isinstance(error, torch.cuda.OutOfMemoryError):
            raise DoesNotFitError(f"The device is full. Nothing was changed; call it again later. {error}") from None
        if isinstance(error, OptionError | DoesNotFitError | SaveError):
            raise type(error)(f"{error} Nothing was changed.") from None
        raise
