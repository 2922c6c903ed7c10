"""Control of a DeepSpeed engine's memory: end it, pause it, roll it back, move its weights, and explain it."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import (
    DeepSpeedCleanError,
    DeepSpeedCleanWarning,
    DestroyedError,
    DoesNotFitError,
    GeneratorError,
    NoWeightsError,
    OptionError,
    PartialUpdateError,
    RankError,
    SaveError,
    StepFailedError,
    TeardownError,
)
from .reports import (
    EnginesReport,
    HoldersReport,
    MemoryReport,
    SegmentsReport,
    SleepReport,
    TeardownReport,
    WatchReport,
)

if TYPE_CHECKING:
    from .diagnose.by_role import live_engines, memory_report
    from .diagnose.by_segment import segments
    from .diagnose.holders import find_holders
    from .fixes import patch, unpatch
    from .recovery import recoverable
    from .scoping import scope
    from .sleeping import asleep, sleep, wake
    from .snapshots import snapshot
    from .teardown import release
    from .watching import watch
    from .weights import iter_weights, load_weights, save_weights, send_weights

__version__ = "0.1.0"

__all__ = [
    "DeepSpeedCleanError",
    "DeepSpeedCleanWarning",
    "DestroyedError",
    "DoesNotFitError",
    "EnginesReport",
    "GeneratorError",
    "HoldersReport",
    "MemoryReport",
    "NoWeightsError",
    "OptionError",
    "PartialUpdateError",
    "RankError",
    "SaveError",
    "SegmentsReport",
    "SleepReport",
    "StepFailedError",
    "TeardownError",
    "TeardownReport",
    "WatchReport",
    "asleep",
    "find_holders",
    "iter_weights",
    "live_engines",
    "load_weights",
    "memory_report",
    "patch",
    "recoverable",
    "release",
    "save_weights",
    "scope",
    "segments",
    "send_weights",
    "sleep",
    "snapshot",
    "unpatch",
    "wake",
    "watch",
]

# Importing DeepSpeed takes seconds and picks an accelerator, so these load on first use.
_LAZY = {
    "find_holders": ".diagnose.holders",
    "live_engines": ".diagnose.by_role",
    "memory_report": ".diagnose.by_role",
    "segments": ".diagnose.by_segment",
    "iter_weights": ".weights",
    "load_weights": ".weights",
    "save_weights": ".weights",
    "send_weights": ".weights",
    "snapshot": ".snapshots",
    "sleep": ".sleeping",
    "wake": ".sleeping",
    "asleep": ".sleeping",
    "patch": ".fixes",
    "unpatch": ".fixes",
    "recoverable": ".recovery",
    "release": ".teardown",
    "scope": ".scoping",
    "watch": ".watching",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module("deepspeed")  # First, because under `deepspeed-clean run` this calls `patch()`.
    return getattr(import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
