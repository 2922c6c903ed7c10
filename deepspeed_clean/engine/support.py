"""The one table of the kinds and states of engine that refuse a call. docs/reference.md shows it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

from .._compat import anatomy, blocks, features, optimizers, partitions, passes, pytorch, quantized, training_state
from ..distributed import calls
from ..errors import DeepSpeedCleanError, NoWeightsError, OptionError
from ..memory import caches, extents
from ..shards import pending, zero3
from .model import Model
from .view import State, modules_in, parameters_in

# A call with an argument is also refused wherever the plain call is.
Verb = Literal[
    "release()",
    'release(weights="rank0")',
    "sleep()",
    "sleep(folder=...)",
    "wake()",
    "snapshot()",
    "snapshot(portable=True)",
    "restore()",
    "restore(into=...)",
    "recoverable()",
    "iter_weights()",
    "save_weights()",
    "send_weights()",
    "load_weights()",
    "load_weights(reset_optimizer=True)",
    "watch()",
    "load_checkpoint()",
]

_COPYING: tuple[Verb, ...] = ("snapshot()", "restore()")
_PORTABLE: tuple[Verb, ...] = ("snapshot(portable=True)", "restore(into=...)")
_STEP: Verb = "recoverable()"
_READING: tuple[Verb, ...] = ("iter_weights()", "save_weights()", "send_weights()")
_WEIGHTS: tuple[Verb, ...] = (*_READING, "load_weights()")
_RESET: Verb = "load_weights(reset_optimizer=True)"
_RELEASE_FIRST = "Call deepspeed_clean.release(model) first."


class Rule(NamedTuple):
    reason: str  # It follows "because".
    applies: Callable[[Model], object]
    refuses: tuple[Verb, ...]
    advice: str = ""
    error: type[DeepSpeedCleanError] = OptionError


def _any_engine(test: Callable[[DeepSpeedEngine], object]) -> Callable[[Model], bool]:
    return lambda model: any(test(engine.raw) for engine in model.current)


def _sharded(model: Model) -> list[torch.nn.Parameter]:
    return list(filter(partitions.is_partitioned, parameters_in(model.given)))


def _is_half_released(model: Model) -> bool:
    is_releasing = any(engine.state is State.RELEASING for engine in model.engines)
    return is_releasing or any(map(pending.is_marked, parameters_in(model.given)))


def _is_in_a_cuda_graph(model: Model) -> bool:
    if extents.are_wanted():
        return False
    if _any_engine(features.has_own_cuda_graph)(model):
        return True
    may_be = _any_engine(features.is_capturable)(model) or any(map(pytorch.has_cuda_graph, modules_in(model.given)))
    return may_be and torch.cuda.is_initialized() and caches.has_private_pools()


def _may_differ_in_a_block(model: Model) -> bool:
    """Return whether an open block is in the way of a gather.

    Each rank sends its part of a gathered parameter, which is right only if all have the same, exact copy.
    """
    for block in blocks.open_on(_sharded(model)):
        params = [param for param in blocks.parameters_of(block) if zero3.shard_of(param).ranks > 1]
        editors = blocks.modifiers(block)
        if any(editors[id(param)] is not None or not zero3.gathers_exactly(param) for param in params):
            return True
    return False


RULES = (
    Rule(
        "the module is only a part of a running engine's model",
        lambda model: model.is_layer,
        ("release()", "sleep()", "wake()", *_COPYING, _STEP, _RESET, "watch()"),
        "Pass that engine, or its whole model.",
    ),
    Rule(
        "the model's teardown has not finished",
        _is_half_released,
        ("sleep()", "wake()", *_COPYING, _STEP, *_WEIGHTS),
        _RELEASE_FIRST,
    ),
    Rule(
        "tensor, expert or pipeline parallelism keeps a part of the model on other ranks",
        lambda model: model.splits,
        ('release(weights="rank0")',),
        "Pass weights='cpu'.",
    ),
    Rule("model parallelism gives each rank other parameters", lambda model: model.splits, _PORTABLE),
    Rule(
        "the engine is asleep",
        lambda model: any(engine.roles_asleep for engine in model.current),
        (*_COPYING, _STEP),
        "Call deepspeed_clean.wake() first.",
    ),
    Rule("a backward pass is running", lambda _: pytorch.is_backward_running(), ("sleep()", *_COPYING, _STEP)),
    Rule(
        "the last backward pass did not finish", _any_engine(training_state.has_unreduced_gradients), ("snapshot()",)
    ),
    Rule(
        "gradients are being accumulated",
        _any_engine(optimizers.is_accumulating),
        (_RESET,),
        "Finish the step first.",
    ),
    Rule(
        "gradients are being held back",
        _any_engine(features.holds_back_gradients),
        (*_COPYING, _STEP),
        "Leave the no_sync() or coalesce_grad_reduction() block first.",
    ),
    Rule(
        "a GatheredParameters block is open",
        lambda model: blocks.open_on([p for e in model.current for p in e.params if partitions.is_partitioned(p)]),
        (*_COPYING, _STEP),
        "Leave it first.",
    ),
    Rule(
        "the ranks may have different values inside a GatheredParameters block",
        _may_differ_in_a_block,
        _READING,
        "Leave it first.",
    ),
    Rule(
        "offload_states() has emptied the parameters",
        _any_engine(anatomy.emptied_parameters),
        _WEIGHTS,
        "Call reload_states() first.",
        NoWeightsError,
    ),
    Rule(
        "offload_states() has moved the engine's state",
        _any_engine(features.has_offloaded_states),
        (*_COPYING, _STEP, _RESET),
        "Call reload_states() first.",
    ),
    Rule(
        "a hybrid engine has rearranged its weights to generate",
        _any_engine(features.is_generating),
        (*_COPYING, *_WEIGHTS),
        "Call engine.train() first.",
    ),
    Rule(
        "an adapter is merged into the weights",
        lambda model: any(vars(module).get("merged_adapters") for module in modules_in(model.given)),
        (*_PORTABLE, "load_weights()"),
        "Call unmerge_adapter() first.",
    ),
    Rule(
        "bitsandbytes has repacked a ZeRO-3 weight to evaluate on this CPU",
        lambda model: any(map(quantized.is_repacked_unlike_its_shard, _sharded(model))),
        _WEIGHTS,
        "deepspeed_clean.release(model) repairs that, and patch() prevents it.",
    ),
    Rule(f"{extents.SWITCH}=0 would break a captured CUDA graph", _is_in_a_cuda_graph, ("sleep()",)),
    Rule("the engine keeps state on NVMe", _any_engine(features.uses_nvme), (*_COPYING, _STEP)),
    Rule("GPUDirect Storage has the addresses of its buffers", _any_engine(features.uses_gds), ("sleep()",)),
    Rule("DeepCompile keeps state in C++", _any_engine(features.uses_deepcompile), ("sleep()", *_COPYING, _STEP)),
    Rule(
        "ZenFlow, SuperOffload and Reflow keep state in workers of their own",
        _any_engine(features.has_state_in_workers),
        ("sleep(folder=...)", *_COPYING, _STEP, _RESET),
    ),
    Rule(
        "ZenFlow has updates under way that would overwrite the new weights",
        _any_engine(features.uses_zenflow),
        ("load_weights()",),
    ),
    Rule(
        "ZenFlow has transposed the ZeRO-3 shards",
        lambda model: any(map(partitions.is_transposed, _sharded(model))),
        _WEIGHTS,
        _RELEASE_FIRST,
    ),
    Rule(
        "Muon and the 1-bit optimizers keep state that cannot be reached",
        _any_engine(optimizers.has_hidden_state),
        (*_PORTABLE, _STEP, _RESET),
    ),
    Rule(
        "a restore has been cut short",
        lambda model: any(engine.bookkeeping.restore_guard for engine in model.current),
        ("snapshot()", _STEP, *_READING),
        "Call restore(into=engine) again.",
    ),
    Rule(
        "a step is under way, whose gradients cannot be carried",
        _any_engine(passes.has_gradients),
        _PORTABLE,
        "Finish the step first.",
    ),
    Rule(
        "there are gradients from before the block, which a failure would lose",
        _any_engine(passes.has_gradients),
        (_STEP,),
        "Put all micro-batches of a step inside one block.",
    ),
    Rule(
        "a failure inside a recoverable() block would undo only a part of it",
        lambda model: calls.is_open(_STEP) and any(engine.trains for engine in model.running),
        ("restore()", "load_weights()", "load_checkpoint()"),
        "Leave the block first.",
    ),
    Rule(
        "pipeline, hybrid and AutoEP engines have state of their own in a step",
        _any_engine(features.has_own_passes),
        (_STEP,),
    ),
    Rule(
        "this release of DeepSpeed is too old",
        _any_engine(lambda engine: not passes.can_be_abandoned(engine)),
        (_STEP,),
        "Install 0.18 or later.",
    ),
)


def refusal(verb: Verb, model: Model) -> DeepSpeedCleanError | None:
    """Return the error of the first rule that refuses this call now, if any does."""
    plain = f"{verb.partition('(')[0]}()"
    for rule in RULES:
        if (verb in rule.refuses or plain in rule.refuses) and rule.applies(model):
            return rule.error(f"{verb} is refused, because {rule.reason}. {rule.advice}".strip())
    return None


def check(verb: Verb, model: Model) -> None:
    if error := refusal(verb, model):
        raise error
