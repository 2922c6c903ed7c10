"""Telling the user that an engine's process group has been destroyed, where PyTorch says only that there is none."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._compat import group_caches
from ..errors import RankError
from .events import TRAINING, Guard, MethodCall
from .view import Engine

_MESSAGE = (
    "This engine's process group has been destroyed. A vLLM in this process does that when it shuts down, or fails to "
    "start. The weights and the optimizer's state are safe. To go on, on every rank: call "
    "torch.distributed.init_process_group() again, take point = deepspeed_clean.snapshot(engine, portable=True), call "
    "deepspeed_clean.release(engine), start a new engine, and call point.restore(into=new_engine)."
)


@contextmanager
def around_training(call: MethodCall) -> Iterator[None]:
    engine, phase = call.engine, call.method.phase
    needs_group = phase in ("backward", "step") or (phase == "forward" and engine.stage == 3)
    if needs_group and group_caches.has_lost_its_group(engine.raw):
        raise RankError(_MESSAGE)
    yield


def guard(engine: Engine) -> None:
    """Check this engine's group before each pass, also without `patch()`."""
    if engine.bookkeeping.group_guard is None:
        engine.bookkeeping.group_guard = guard = Guard()
        TRAINING.observe(guard.undo, around_training, engine)
