"""Freeing the activations of a pass that will never finish. Tracebacks and output tensors both hold them."""

import gc
import sys
import traceback
from collections.abc import Collection, Iterator
from types import CellType, FrameType

from .._compat import autograd
from .target import Target


def release_activations(target: Target) -> None:
    errors = list(_errors_at_hand())
    own = {*target.part_ids, *map(id, target.modules)}
    for error in errors:
        _clear_frames(error, own)
    outputs = [tensor for module in target.modules for tensor in autograd.stored_outputs(module)]
    for tensor in outputs:
        autograd.unhook_output(tensor)
    for module in target.modules:
        autograd.detach_auxiliary_losses(module)
    mid_step = bool(errors or outputs) or any(facts.mid_step for facts in target.engines)
    if target.engines and autograd.may_have_open_graph(target.params, mid_step=mid_step):
        for node in autograd.nodes_after(target.params):
            autograd.empty_node(node)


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
    traceback.clear_frames(trace)


def _is_inside(frame: FrameType, own: Collection[int]) -> bool:
    if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "deepspeed", "deepspeed_clean"):
        return False
    # Not `f_locals`: up to Python 3.12 it makes a copy that outlives `frame.clear()`.
    held = gc.get_referents(frame)
    held += gc.get_referents(*(found for found in held if type(found) in (CellType, tuple)))
    return any(id(found) in own for found in held)
