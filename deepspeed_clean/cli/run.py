"""`deepspeed-clean run`: becomes the script's own process, so that arguments, signals and exit status are its own."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..errors import DeepSpeedCleanError

_STARTUP = Path(__file__).with_name("startup")


def run(
    target: str,
    arguments: Sequence[str],
    *,
    is_module: bool,
    watch: str = "",
    skip: Sequence[str] = (),
    splits_batches: bool = False,
) -> NoReturn:
    """Replace this process by the script's. `watch` is "watch", "remedy" or empty."""
    command = [sys.executable, *_interpreter_flags(), "-m", target] if is_module else _command_for(target)
    paths = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": paths} | ({"DEEPSPEED_CLEAN_WATCH": watch} if watch else {})
    variables |= {"DEEPSPEED_CLEAN_SKIP": " ".join(skip)} if skip else {}
    variables |= {"DEEPSPEED_CLEAN_SPLIT_BATCHES": "1"} if splits_batches else {}
    try:
        os.execve(command[0], [*command, *arguments], {**os.environ, **variables})
    except OSError as error:
        raise DeepSpeedCleanError(f"cannot run {target}: {error.strerror}.") from None


def _command_for(target: str) -> list[str]:
    """Return the command for a script, or else for a program such as `torchrun` that starts scripts."""
    path = Path(target)
    if path.is_file() or (path / "__main__.py").is_file():
        return [target] if _is_other_program(path) else [sys.executable, *_interpreter_flags(), target]
    program = shutil.which(target) or shutil.which(target, path=sysconfig.get_path("scripts"))
    if program is None:
        raise DeepSpeedCleanError(f"there is no script or program called {target!r}.")
    return [program]


def _is_other_program(path: Path) -> bool:
    return path.is_file() and path.suffix not in (".py", ".pyc", ".pyz") and os.access(path, os.X_OK)


def _interpreter_flags() -> list[str]:
    """Return the flags that this Python must pass on.

    Launchers start Python unbuffered, so that the ranks' output appears at once.
    """
    return ["-u"] if getattr(sys.stdout, "write_through", False) else []
