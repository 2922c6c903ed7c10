"""What the package raises and warns."""

import logging
import sys
import warnings
from collections.abc import Sequence

# The packages through which a user's call reaches this one.
_LIBRARIES = {"accelerate", "contextlib", "deepspeed", "deepspeed_clean", "peft", "torch", "transformers", "trl"}


class DeepSpeedCleanError(RuntimeError):
    """Base of every error that this package raises."""


class OptionError(DeepSpeedCleanError, ValueError, TypeError):
    """An argument has a wrong value or type. Nothing was changed."""


class DoesNotFitError(DeepSpeedCleanError, MemoryError):
    """The weights do not fit where they were asked for."""


class RankError(DeepSpeedCleanError):
    """Another rank did not arrive, failed, or asked for something else."""


class DestroyedError(DeepSpeedCleanError, AttributeError):
    """A destroyed engine or optimizer was used, or an engine that a newer one on its model has replaced.

    It is an AttributeError so that code which probes every object with `hasattr` keeps working.
    """


class NoWeightsError(DeepSpeedCleanError):
    """A model was used whose weights were discarded or left sharded."""


class TeardownError(DeepSpeedCleanError):
    """A step of teardown failed. The weights are safe, and calling again finishes the job."""

    def __init__(self, message: str, report: object = None) -> None:
        super().__init__(message)
        self.report = report  # A `TeardownReport`, or None if nothing was released.


class SaveError(DeepSpeedCleanError, OSError):
    """Files could not be written. An earlier save in that folder is as it was."""


class StepFailedError(DeepSpeedCleanError):
    """A `recoverable` block failed. Every rank has this error, and the engine is as it was before the block."""

    def __init__(self, message: str, ranks: Sequence[int] = (), out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.ranks = list(ranks)  # Those that raised by themselves.
        self.out_of_memory = out_of_memory  # Whether that was the reason on each of them.


class PartialUpdateError(DeepSpeedCleanError):
    """A `recoverable` block failed in the middle of a change, which only some of the weights have had."""


class GeneratorError(DeepSpeedCleanError):
    """vLLM has died, failed or not answered. The engine is as it was."""


class DeepSpeedCleanWarning(UserWarning):
    """The package did something other than what the caller probably expects."""


def with_causes(*errors: object) -> list[BaseException]:
    """Return the exceptions among these, and those that they were raised from or during, each once."""
    found, queue = dict[int, BaseException](), list(errors)
    for error in queue:
        if isinstance(error, BaseException) and id(error) not in found:
            found[id(error)] = error
            queue += [error.__cause__, error.__context__]
    return list(found.values())


def warn(message: str) -> None:
    """Issue a `DeepSpeedCleanWarning` that points at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DeepSpeedCleanWarning, stacklevel=level)


def warn_or_log(message: str) -> None:
    """Warn where an exception would hide another one, or strand the other ranks. Warnings can be set to raise."""
    try:
        warn(message)
    except DeepSpeedCleanWarning:
        logging.getLogger("deepspeed_clean").warning("%s", message)
