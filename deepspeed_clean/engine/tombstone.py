"""What is left of an engine or optimizer: an empty object that says that it was destroyed.

Users, trainers and even a loss tensor keep references to these objects, so unlinking them would free nothing.
"""

import functools
from typing import NoReturn

from .._compat import anatomy
from ..errors import DestroyedError
from ..reports import TeardownReport
from .view import ATTRIBUTE, Bookkeeping, Engine, TeardownRecord


def _record_of(thing: object) -> TeardownRecord | None:
    return Engine(thing).record if anatomy.is_engine(thing) else None


def _refuse(tombstone: object, use: str) -> NoReturn:
    raise DestroyedError(
        f"This {type(tombstone).__name__} was destroyed by a full teardown, so {use} is no longer available. "
        "To train the model again, pass it to deepspeed.initialize with a new optimizer."
    )


class _Tombstone:
    """The methods of a destroyed object. They go into a subclass of its class, so that `isinstance` still holds."""

    def __getattribute__(self, name: str) -> object:
        if name == "destroy" or name.startswith("__"):
            return object.__getattribute__(self, name)
        # accelerate's `unwrap_model` looks at `_modules` before it asks for `module`.
        return {} if name == "_modules" else _Tombstone.__getattr__(self, name)

    def __getattr__(self, name: str) -> object:
        if name == "module" and (record := _record_of(self)):  # Python asks here after any AttributeError.
            return record.model
        _refuse(self, repr(name))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        _refuse(self, repr(name))

    def __call__(self, /, *args: object, **kwargs: object) -> NoReturn:
        _refuse(self, "calling it")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse(self, "saving or copying it")

    def __repr__(self) -> str:
        return f"<destroyed {type(self).__name__}>"

    def __dir__(self) -> list[str]:
        return ["destroy"]

    def __del__(self) -> None:
        """Do nothing. The class's own finalizer would find nothing to work on."""

    def destroy(self: object, full: bool = False, **options: object) -> TeardownReport | None:
        """Do nothing, unless `full=True` finishes an engine's teardown that failed part of the way."""
        record = _record_of(self)
        return record.tear_down(self, **options) if full and record is not None else None


@functools.cache
def _tombstone_class(kind: type) -> type:
    # With `_Tombstone` as a base the instance layout would change, and `__class__` could not be assigned.
    members = {name: member for name, member in vars(_Tombstone).items() if callable(member)}
    return type(kind)(kind.__name__, (kind,), {**members, "__slots__": (), "__module__": __name__})


def is_emptied(thing: object) -> bool:
    return type(thing).__module__ == __name__


def empty(thing: object) -> None:
    """Empty an object and make every later use of it an error."""
    if not is_emptied(thing):
        kind: type = type(thing)
        # The CPU optimizers free their native state only here. An engine's finalizer is `destroy()`, which has run.
        if hasattr(kind, "__del__") and not anatomy.is_engine(thing):
            kind.__del__(thing)
        object.__setattr__(thing, "__class__", _tombstone_class(kind))
    state = vars(thing)
    for name in [name for name in state if name != ATTRIBUTE]:
        del state[name]
    if ATTRIBUTE in state:
        state[ATTRIBUTE] = Bookkeeping(teardown=_record_of(thing))
