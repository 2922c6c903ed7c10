"""What an engine knows of its own sleep: the roles that are away, and the host buffers that it keeps for next time."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from .._compat import anatomy, fp8
from .._compat.pytorch.storages import Action
from ..diagnose import owners
from ..engines import CONSTRUCTION, TRAINING, Call
from ..errors import DeepSpeedCleanError
from ..memory import parked
from ..reports import Role

# Both go when a teardown empties the engine. By its name, a report counts the second as offload buffers.
_SLEEP = "_deepspeed_clean_sleep"
_IDLE = "_deepspeed_clean_offload_buffers"


class _Sleep:
    """While it lives, calls that cannot work raise."""

    def __init__(self, engine: Any) -> None:
        self.roles: frozenset[Role] = frozenset()
        undo = ExitStack()
        self.end = weakref.finalize(self, undo.close)
        TRAINING.observe(undo, _around_training, engine)
        CONSTRUCTION.observe(undo, _around_construction)


def roles_asleep(engine: Any) -> frozenset[Role]:
    return vars(engine)[_SLEEP].roles if _SLEEP in vars(engine) else frozenset()


def setting_roles(engine: Any, roles: Collection[Role]) -> Action:
    if _SLEEP not in vars(engine):
        vars(engine)[_SLEEP] = _Sleep(engine)
    return partial(setattr, vars(engine)[_SLEEP], "roles", frozenset(roles))


def forget_if_awake(engine: Any) -> None:
    if _SLEEP in vars(engine) and not roles_asleep(engine):
        vars(engine).pop(_SLEEP).end()


def idle_buffers(engine: Any) -> dict[Role, torch.Tensor]:
    """Those in which nothing is parked."""
    return vars(engine).setdefault(_IDLE, {})  # type: ignore[no-any-return]


@contextmanager
def _around_training(call: Call) -> Iterator[None]:
    roles, phase = roles_asleep(call.engine), call.method.phase
    if phase == "checkpoint":
        if roles and not all(slot.is_readable for slot in _slots_of(call.engine)):
            raise DeepSpeedCleanError("This engine is asleep in a file. Call deepspeed_clean.wake(engine) first.")
        params = anatomy.trained_parameters(call.engine)
        try:
            fp8.slice_again(params)
            yield
        finally:
            fp8.view_flat_buffers(anatomy.wrapper_of(call.engine), params if "weights" in roles else ())
        return
    if "weights" in roles or (roles and phase != "forward"):
        raise DeepSpeedCleanError(f"This engine is asleep. Call deepspeed_clean.wake(engine) before {phase}().")
    yield


def _slots_of(engine: Any) -> Iterator[parked.Slot]:
    return filter(None, (parked.slot_of(each.storage) for each in owners.storages_of([engine.module], [engine])))


@contextmanager
def _around_construction(call: Call) -> Iterator[None]:
    """A new engine on a sleeping model would compute with its frozen weights across the link."""
    parked.bring_home(each.storage for each in owners.storages_of([call.model], []))
    yield
