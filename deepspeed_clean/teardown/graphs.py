"""Freeing autograd graphs. A finished one still holds every parameter; an unfinished one, its activations too."""

import contextlib
import gc
import sys
import traceback
from collections.abc import Collection, Iterator
from types import CellType, FrameType

from .._compat import autograd, pytorch
from .target import Target


def release_graphs(target: Target) -> None:
    own = {*target.part_ids, *map(id, target.modules)}
    for error in _errors_at_hand():
        _clear_frames(error, own)
    # The last loss is usually all that holds a graph, and knowing it saves a search of the heap.
    for facts in target.engines:
        if (loss := autograd.last_loss(facts.engine)) is not None:
            autograd.cut_off(loss)
    if target.engines and any(map(autograd.is_in_a_graph, target.params)):
        tensors, nodes = autograd.computed_from(target.params)
        for node in nodes:  # Views keep their graphs, so those are emptied too.
            autograd.empty_node(node)
        for tensor in tensors:
            autograd.cut_off(tensor)


def _errors_at_hand() -> Iterator[BaseException]:
    """The exception being handled, the last one that a notebook showed, and their causes."""
    queue, seen = [sys.exc_info()[1], getattr(sys, "last_value", None)], set()
    for error in queue:
        if isinstance(error, BaseException) and id(error) not in seen:
            seen.add(id(error))
            yield error
            queue += [error.__cause__, error.__context__]


def _clear_frames(error: BaseException, own: Collection[int]) -> None:
    """Clear the variables of the frames inside the engine or the model. The caller's own frames keep theirs."""
    trace = error.__traceback__
    while trace is not None and not _is_inside(trace.tb_frame, own):
        trace = trace.tb_next
    for frame, _ in traceback.walk_tb(trace):
        with contextlib.suppress(RuntimeError):  # The frame is still running.
            frame.clear()
            pytorch.forget_call_arguments(frame)


def _is_inside(frame: FrameType, own: Collection[int]) -> bool:
    if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "deepspeed", "deepspeed_clean"):
        return False
    # Not `f_locals`: up to Python 3.12 it makes a copy that outlives `frame.clear()`.
    held = gc.get_referents(frame)
    held += gc.get_referents(*(found for found in held if type(found) in (CellType, tuple)))
    return any(id(found) in own for found in held)
