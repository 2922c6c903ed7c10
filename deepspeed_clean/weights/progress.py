"""The progress bar for recovering weights."""

import threading
from typing import Any

from tqdm import tqdm

SECONDS_BEFORE_SHOWING = 2.0


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # Otherwise tqdm starts a thread that never ends.


_Bar.set_lock(threading.RLock())  # The default lock is a semaphore, shared between processes.


def bar(description: str, total_bytes: int, rank: int) -> Any:
    """A bar that shows on rank 0, and only if the work turns out to be slow."""
    return _Bar(
        desc=description,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        delay=SECONDS_BEFORE_SHOWING,
        disable=rank != 0 or not total_bytes,
    )
