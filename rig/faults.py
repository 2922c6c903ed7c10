"""Faults at chosen points of a teardown, and a clock for calls that must end in time."""

import contextlib
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean.shards import gather

PACKAGE = str(Path(deepspeed_clean.__file__).parent)
SLACK = 8  # Seconds beyond a timeout: the waits that follow it, on a machine that is busy with other tests.


@contextlib.contextmanager
def within(timeout):
    started = time.monotonic()
    try:
        yield
    finally:
        assert time.monotonic() - started < timeout + SLACK


def in_small_messages():
    """So that gathering a small model takes many collectives."""
    gather._LARGEST_MESSAGE, gather._WITH_ROOM = 8192, 2


@contextlib.contextmanager
def at_all_gather(number, action, *, after=False):
    """Run the action before, or just after, this rank starts its all-gather of that number. Yields a list of all."""
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    original, calls = getattr(dist, name), []

    def all_gather(*args, **kwargs):
        calls.append(None)
        is_due = len(calls) == number
        if is_due and not after:
            action()
        work = original(*args, **kwargs)
        if is_due and after:
            action()
        return work

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, name, all_gather)
        yield calls


def raising(error):
    def action(*_):
        raise error("planted")

    return action


@contextlib.contextmanager
def at_event(number, action, files=PACKAGE):
    """Run the action at one of the points where Python would handle a signal: a call, or the end of a built-in's.

    `number` counts all points, or is a place and which time it is reached.
    Yields a list that gets the place of each such point in these files.
    """
    seen = []

    def profile(frame, event, _):
        code = frame.f_code
        if event in ("call", "c_return") and code.co_filename.startswith(files) and not code.co_flags & 0x20:
            seen.append(f"{code.co_filename}:{frame.f_lineno}")
            if len(seen) == number or (seen[-1], seen.count(seen[-1]) if type(number) is tuple else 0) == number:
                action()

    sys.setprofile(profile)
    try:
        yield seen
    finally:
        sys.setprofile(None)
