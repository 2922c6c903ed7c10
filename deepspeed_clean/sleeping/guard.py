"""Makes the calls that cannot work on a sleeping engine raise."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

from .._compat import fp8
from .._compat.pytorch.storages import BuiltinCall
from ..engine.events import CONSTRUCTION, TRAINING, Guard, MethodCall
from ..engine.inventory import Inventory
from ..engine.view import Engine
from ..errors import DeepSpeedCleanError
from ..memory import parked, parking
from ..reports import Role


def setting_roles(engine: Engine, roles: Collection[Role]) -> BuiltinCall:
    """Guard the engine, and return the action that records which of its roles are asleep."""
    if engine.bookkeeping.sleep_guard is None:
        guard = Guard()
        TRAINING.observe(guard.undo, _around_training, engine)
        CONSTRUCTION.observe(guard.undo, _around_construction)
        engine.bookkeeping.sleep_guard = guard
    return partial(setattr, engine.bookkeeping, "roles_asleep", frozenset(roles))


def forget_if_awake(engine: Engine) -> None:
    if not engine.roles_asleep:
        engine.bookkeeping.sleep_guard = None


@contextmanager
def _around_training(call: MethodCall) -> Iterator[None]:
    engine, roles, phase = call.engine, call.engine.roles_asleep, call.method.phase
    if phase == "checkpoint":
        if roles and not _is_readable(engine):
            raise DeepSpeedCleanError("This engine is asleep in a file. Call deepspeed_clean.wake(engine) first.")
        params = engine.mastered_params
        try:
            fp8.slice_again(params)
            yield
        finally:
            engine.view_flat_buffers(params if "weights" in roles else ())
        return
    if "weights" in roles or (roles and phase != "forward"):
        raise DeepSpeedCleanError(f"This engine is asleep. Call deepspeed_clean.wake(engine) before {phase}().")
    yield


def _is_readable(engine: Engine) -> bool:
    slots = (parked.slot_of(storage) for _, storage in Inventory(engines=[engine]).storages())
    return all(slot.is_readable for slot in slots if slot is not None)


@contextmanager
def _around_construction(call: MethodCall) -> Iterator[None]:
    """Wake the model of a new engine, which would otherwise compute with its frozen weights across the link."""
    parking.unpark(storage for _, storage in Inventory([call.model]).storages())
    yield
