"""`send_weights()`."""

import contextlib
import itertools
import weakref
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import TypedDict

from .._compat import accelerator
from ..distributed import DEFAULT_TIMEOUT, RankAgreement, collectives, hosts
from ..engine import lost_groups, support
from ..engine.listing import Weight
from ..engine.model import Model
from ..engine.operation import operation
from ..errors import OptionError
from ..integrations import peft_merging, pretrained
from ..integrations.vllm import Generator, Rehearsal
from ..memory import host_buffer
from ..resolve import resolve_one
from . import splits, stream, streaming
from .stream import Channel, Stream
from .streaming import StreamOptions

_UNTIED = (
    "vLLM's model uses one tensor as both its embeddings and its head, and in this model they differ, or one has an "
    "adapter. Start vLLM from a folder that save_weights(..., merge_adapters=True) has written, which unties them."
)

# The weights that each LLM is known to take.
_accepted: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


class _Report(TypedDict):
    """One rank's message."""

    has_generator: bool
    refusal: str | None
    parts: list[Rehearsal]  # Only if other ranks run the rest of its generator's workers.


def send_weights(thing: object, llm: object, *, timeout: float | timedelta = DEFAULT_TIMEOUT) -> None:
    """Needs every rank. Gives a running vLLM the model's weights, with adapters merged, and resets its prefix cache.

    Args:
        thing: An engine, a model, a transformers or TRL Trainer, an Accelerator, a Lightning Trainer or Fabric.
        llm: A vLLM `LLM`, in this process or in its own. A rank that has none passes None.
        timeout: How many seconds to wait for the other ranks, or for vLLM, at any one point.
    """
    with operation("send_weights()", timeout) as call:
        generator = None if llm is None else Generator(llm, call.timeout)
        support.check("send_weights()", model := resolve_one(thing))
        options = StreamOptions(None, False, True, call.timeout, checkpoint_names=True)
        planned = streaming.plan(model, streaming.units_of(model, options), options)
        collectives.ranks_in(planned.groups())
        ranks = hosts.all_ranks() if model.needs_other_ranks else ()
        channel = streaming.open_stream(call, "send_weights()", model, ranks, planned, options)
        _check(llm, generator, model, planned.outputs, call.agreement)
        for engine in model.running if generator and generator.is_in_this_process else ():
            lost_groups.guard(engine)
        call.has_changed = True
        try:
            _send(generator, model, planned, channel)
        except Exception as error:
            error.args = (f"{error} vLLM may have only a part of the weights: send them again before it generates.",)
            raise


def _check(
    llm: object, generator: Generator | None, model: Model, weights: list[Weight], agreement: RankAgreement
) -> None:
    """Needs the ranks of the agreement. Raises on all, unless each generator would take all of every weight."""
    layout, report = splits.layout_of(weights), _Report(has_generator=generator is not None, refusal=None, parts=[])
    try:
        if generator is not None:
            generator.check_idle()
            generator.wake_weights()
        if generator is not None and _accepted.get(llm) != layout:
            if generator.ties_embeddings and pretrained.has_own_head(
                peft_merging.base_model_of(model.module), weights
            ):
                raise OptionError(_UNTIED)
            parts = generator.rehearse(weights)
            if len(parts) < parts[0]["ranks"]:
                report["parts"] = parts
            else:
                report["refusal"] = _mismatch(weights, parts)
    except OptionError as error:
        report["refusal"] = str(error)
    if refusal := agreement.agree("check the generators", report, partial(_first_refusal, weights)):
        raise OptionError(refusal)
    if generator is not None:
        _accepted[llm] = layout


def _first_refusal(weights: list[Weight], reports: Mapping[int, _Report]) -> str | None:
    if not any(each["has_generator"] for each in reports.values()):
        return "No rank has passed an LLM."
    parts = {part["rank"]: part for each in reports.values() for part in each["parts"]}
    refusal = next(filter(None, (each["refusal"] for each in reports.values())), None)
    return refusal or (_mismatch(weights, list(parts.values())) if parts else None)


def _mismatch(weights: list[Weight], parts: Sequence[Rehearsal]) -> str | None:
    """Return why a generator with these workers would not be this model. It may pass over a buffer, such as a mask."""
    for weight, *counts in zip(weights, *(part["taken"] for part in parts), strict=True):
        if weight.kind == "parameter" and not sum(counts):
            return f"vLLM's model has no place for {weight.name!r}."
        if weight.kind == "parameter" and sum(counts) < weight.shape.numel():
            return f"vLLM's model would take only a part of {weight.name!r}, which is {list(weight.shape)}."
    lacking = next(itertools.chain.from_iterable(part["lacking"] for part in parts), None)
    return lacking and f"vLLM's model has {lacking!r}, for which this one has no weight."


def _send(generator: Generator | None, model: Model, planned: Stream, channel: Channel) -> None:
    sizes = [host_buffer.size_for([weight.nbytes]) for weight in planned.outputs]
    buckets = list(stream.runs_of(sizes, sizes))
    with contextlib.ExitStack() as stack:
        send = stack.enter_context(generator.update(max(map(sum, buckets)))) if generator else None
        pairs = streaming.pairs(model, planned, channel, accelerator.device() if send else None)
        stack.enter_context(contextlib.closing(pairs))
        # Inside the stream's block, so that the others hear the real reason, and not that this rank left the loop.
        with channel.agreement.attempt("send the weights"):
            for bucket in buckets if send else ():
                send(list(itertools.islice(pairs, len(bucket))))  # type: ignore[misc]
            next(pairs, None)
