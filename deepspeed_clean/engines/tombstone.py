"""What is left of an engine or optimizer: an empty object that says that it was destroyed.

Users, trainers and even a loss tensor keep references to these objects, so unlinking them would free nothing.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn

from ..errors import DestroyedError
from ..reports import TeardownReport

RECORD = "_deepspeed_clean_record"


@dataclass
class TeardownRecord:
    """All that an engine keeps from the moment when its teardown starts to change it."""

    model: nn.Module  # The engine may be all that its user has kept.
    unfinished: Any  # What another call needs to finish the teardown; None once it is done.
    config: Any  # As it was given to `deepspeed.initialize`, for a framework that starts the engine again.
    trained: bool  # Whether it had an optimizer.
    tear_down: Callable[..., TeardownReport]  # Makes that call.
    report: TeardownReport | None = None


def record_of(engine: Any) -> TeardownRecord | None:
    return vars(engine).get(RECORD)  # type: ignore[no-any-return]


def _refuse(tombstone: Any, use: str) -> NoReturn:
    raise DestroyedError(
        f"This {type(tombstone).__name__} was destroyed by a full teardown, so {use} is no longer available. "
        "To train the model again, pass it to deepspeed.initialize with a new optimizer."
    )


class _Tombstone:
    """The methods of a destroyed object. They go into a subclass of its class, so that `isinstance` still holds."""

    def __getattribute__(self, name: str) -> Any:
        if name == "destroy" or name.startswith("__"):
            return object.__getattribute__(self, name)
        # accelerate's `unwrap_model` looks at `_modules` before it asks for `module`.
        return {} if name == "_modules" else _Tombstone.__getattr__(self, name)

    def __getattr__(self, name: str) -> Any:
        if name == "module" and (record := record_of(self)):  # Python asks here after any AttributeError.
            return record.model
        _refuse(self, repr(name))

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        _refuse(self, repr(name))

    def __call__(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(self, "calling it")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        _refuse(self, "saving or copying it")

    def __repr__(self) -> str:
        return f"<destroyed {type(self).__name__}>"

    def __dir__(self) -> list[str]:
        return ["destroy"]

    def __del__(self) -> None:
        """The class's own finalizer would find nothing to work on."""

    def destroy(self: Any, full: bool = False, **options: Any) -> TeardownReport | None:
        """Harmless. With `full=True` it finishes an engine's teardown that failed part of the way."""
        record = record_of(self)
        return record.tear_down(self, **options) if full and record is not None else None


@functools.cache
def _tombstone_class(kind: type) -> type:
    # With `_Tombstone` as a base the instance layout would change, and `__class__` could not be assigned.
    members = {name: member for name, member in vars(_Tombstone).items() if callable(member)}
    return type(kind)(kind.__name__, (kind,), {**members, "__slots__": (), "__module__": __name__})


def is_emptied(thing: Any) -> bool:
    return type(thing).__module__ == __name__


def empty(thing: Any) -> None:
    """Empty an object and make every later use of it an error."""
    if not is_emptied(thing):
        kind: type = type(thing)
        # The CPU optimizers free their native state only here. An engine's finalizer is `destroy()`, which has run.
        if hasattr(kind, "__del__") and record_of(thing) is None:
            kind.__del__(thing)
        object.__setattr__(thing, "__class__", _tombstone_class(kind))
    state = vars(thing)
    for name in [name for name in state if name != RECORD]:
        del state[name]
