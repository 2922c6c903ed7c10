"""A real teardown for DeepSpeed engines: `patch()`, then `engine.destroy(full=True)`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import (
    DeepSpeedCleanError,
    DeepSpeedCleanWarning,
    DestroyedError,
    DoesNotFitError,
    NoWeightsError,
    OptionError,
    RankError,
    TeardownError,
)
from .reports import TeardownReport

if TYPE_CHECKING:
    from .fixes import patch, unpatch
    from .scoping import scope
    from .teardown import release

__version__ = "0.1.0"

__all__ = [
    "DeepSpeedCleanError",
    "DeepSpeedCleanWarning",
    "DestroyedError",
    "DoesNotFitError",
    "NoWeightsError",
    "OptionError",
    "RankError",
    "TeardownError",
    "TeardownReport",
    "patch",
    "release",
    "scope",
    "unpatch",
]

# Importing DeepSpeed takes seconds and picks an accelerator, so these load on first use.
_LAZY = {"patch": ".fixes", "unpatch": ".fixes", "release": ".teardown", "scope": ".scoping"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
