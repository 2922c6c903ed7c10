"""What the tests of `sleep` share."""

import contextlib
import itertools
import os
import tempfile
from pathlib import Path

import pytest
import torch

import deepspeed_clean

from . import measure, ranks, training
from .faults import at_event, raising
from .ranks import HAS_GPU
from .rolling_back import course


def join_with_new_addresses(*args):
    """On a GPU a tiny model shares its one segment with the test's own tensors, and by default would not move."""
    if HAS_GPU:
        os.environ["DEEPSPEED_CLEAN_KEEP_ADDRESSES"] = "0"
    ranks.join(*args)


def folders():
    """Each value of `folder` with which a sleep moves something here."""
    folder = Path(tempfile.gettempdir(), "asleep")
    return [None, folder] if HAS_GPU else [folder]


def in_use():
    """Bytes on the device that trains."""
    return torch.cuda.memory_allocated() if HAS_GPU else in_memory()


def in_memory():
    """The heap, without the pages of it that the kernel has mapped from a sleep's files."""
    lines = (line for line in Path("/proc/self/maps").read_text().splitlines() if f"{folders()[-1]}/" in line)
    spans = (line.split()[0].split("-") for line in lines)
    return measure.heap() - sum(int(end, 16) - int(start, 16) for start, end in spans)


def files_in(folder):
    """Those that this process has open or mapped, with or without a name."""
    held = Path("/proc/self/maps").read_text().splitlines()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            held.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return [each for each in held if folder is not None and f"{folder}/" in each]


def spoil_free_memory():
    """So that whatever still reads a freed block gets other values."""
    sizes = [2**power for power in range(4, 22)] * 3
    return len([torch.full((size,), 255, dtype=torch.uint8, device=training.device()) for size in sizes])


def assert_survives_ctrl_c(run, folder, is_away, draw, rounds):
    """Wherever a sleep or a wake is interrupted, all has moved or nothing has, and another call finishes it."""
    calls = (lambda: deepspeed_clean.sleep(run.engine, folder=folder)), lambda: deepspeed_clean.wake(run.engine)
    counts = []
    for call in calls * 2:
        with at_event(0, None) as seen:
            call()
        counts.append(len(seen))
    for _ in range(rounds):
        for call, count in zip(calls, counts[2:], strict=True):
            number = count - int(count * draw.random() ** 2)  # Most of the risk is near the end.
            with contextlib.suppress(KeyboardInterrupt), at_event(number, raising(KeyboardInterrupt)):
                call()
            if is_away(run):
                with pytest.raises(deepspeed_clean.DeepSpeedCleanError, match="asleep"):
                    run.engine(training.batch())
            spoil_free_memory()
            call()
            assert is_away(run) == (call is calls[0])


def assert_sleeps(start, steps=6):
    """With a sleep before every forward, backward and step, training goes as in an engine that stays awake."""
    alone = start()
    expected = course(alone, steps)
    deepspeed_clean.release(alone.engine, weights="discard")

    run, places = start(), itertools.cycle(folders())

    def after_a_sleep(call):
        def wrapper(*args, **kwargs):
            with deepspeed_clean.asleep(run.engine, folder=(folder := next(places))) as report:
                assert report.moved_bytes or (folder is None and run.setup.offload)
                spoil_free_memory()
            return call(run.engine, *args, **kwargs)

        return wrapper

    for name in ("forward", "backward", "step"):
        setattr(run.engine, name, after_a_sleep(getattr(type(run.engine), name)))
    assert course(run, steps) == expected
    return run
