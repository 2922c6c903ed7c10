"""What the plots share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import DeepSpeedCleanError, OptionError

PathOrNone = str | os.PathLike[str] | None
MIB = 2**20


def check_path(path: PathOrNone) -> None:
    if path is not None and Path(path).suffix.lower() not in (".png", ".svg"):
        raise OptionError(f"The path must end in .png or .svg, not {str(path)!r}.")


@contextmanager
def new_figure(path: PathOrNone, height: float) -> Iterator[Any]:
    """A figure that is saved at the end of the block, if there is a path."""
    try:
        from matplotlib.figure import Figure  # Not pyplot, which would keep every figure alive.
    except ImportError:
        raise DeepSpeedCleanError("Drawing needs matplotlib: pip install 'deepspeed-clean[plot]'.") from None
    figure = Figure(figsize=(10, height), layout="constrained")
    yield figure
    if path is not None:
        figure.savefig(path, dpi=110)
