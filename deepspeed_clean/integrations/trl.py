"""TRL's trainers: where they generate, and handing a model in memory from one to the next, as from SFT to DPO.

TRL chooses the reference model, so the notes only tell the user what it has chosen.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._compat import partitions
from ..engine.view import without_engine
from ..shards import zero3

if TYPE_CHECKING:
    from transformers import Trainer

GENERATION_MODULE, LISTS_WEIGHTS = "trl.generation.vllm_generation", "_iter_named_params"

_REFERENCE_ADAPTER = "ref"
_VLLM_RUNS = (
    "The trainer's colocated vLLM is still running, and keeps its memory. It is trainer.vllm_generation.llm. Its "
    "sleep() frees the GPU, if vllm_enable_sleep_mode was set."
)
_OWN_REFERENCE = (
    "To take the trained weights as the reference, pass ref_model=copy.deepcopy(model), or save the model and load it "
    "from there."
)
_ELEMENTS_COMPARED = 4096
_ROUNDING = {"rtol": 2**-7, "atol": 1e-6}  # One step of bf16.


def is_trls(trainer: Trainer, name: str = "") -> bool:
    return any(kind.__module__.startswith("trl.") and name in ("", kind.__name__) for kind in type(trainer).__mro__)


def _checkpoint_of(model: nn.Module | None) -> str:
    return str(getattr(getattr(model, "config", None), "_name_or_path", ""))


def _adapters(model: nn.Module | None) -> dict[str, object]:
    return getattr(model, "peft_config", None) or {}


def notes(trainer: Trainer, model: nn.Module | None) -> list[str]:
    if is_trls(trainer, "SFTTrainer") and not _adapters(model) and (checkpoint := _checkpoint_of(model)):
        return [f"Given this model and no ref_model, TRL may load {checkpoint!r} as the reference. {_OWN_REFERENCE}"]
    return []


def advice(trainer: Trainer, model: nn.Module | None) -> list[str]:
    """Return advice on a colocated vLLM, and on TRL's reference adapter.

    The adapter stays: the trainer needs it to go on, and it may be the only copy of the weights before this run.
    """
    adapters, found = _adapters(model), [_VLLM_RUNS] if colocated(trainer) is not None else []
    # TRL gives its copy the same configuration object.
    if is_trls(trainer) and adapters.get(_REFERENCE_ADAPTER, False) is adapters.get("default"):
        return [
            *found,
            f"TRL has left its reference adapter, {_REFERENCE_ADAPTER!r}, on the model. It would be saved with yours, "
            f"and is in the way of the next TRL trainer. When you are done with this trainer, call "
            f"model.delete_adapter({_REFERENCE_ADAPTER!r}).",
        ]
    return found


def stale_reference(trainer: Trainer) -> str | None:
    """Return a warning if the reference comes from the policy's checkpoint and the policy has been trained since."""
    policy, reference = (vars(trainer).get(name) for name in ("model", "ref_model"))
    reference = None if reference is None else without_engine(reference)
    if not is_trls(trainer) or policy is None or reference is None or trainer.state.global_step:
        return None
    if (checkpoint := _checkpoint_of(policy)) and checkpoint == _checkpoint_of(reference):
        theirs = dict(reference.named_parameters())
        if any(p.requires_grad and _differ(p, theirs.get(name)) for name, p in policy.named_parameters()):
            return (
                f"The reference model has the weights of {checkpoint!r}, and the policy has been trained since it was "
                f"loaded from there. {_OWN_REFERENCE}"
            )
    return None


def _differ(ours: nn.Parameter, theirs: nn.Parameter | None) -> bool:
    """Return whether two weights differ in the first elements that this rank has of both."""
    if theirs is None or partitions.whole_shape(ours) != partitions.whole_shape(theirs) or theirs.is_meta:
        return False
    shards = {param: zero3.shard_of(param) for param in (ours, theirs) if partitions.is_partitioned(param)}
    if len({shard.ranks for shard in shards.values()}) > 1:
        return False
    layout = next(iter(shards.values()), None)
    parts = (
        shards[p].own_elements() if p in shards else layout.own_part_of(p.data) if layout else p.data.reshape(-1)
        for p in (ours, theirs)
    )
    first, second = (part[:_ELEMENTS_COMPARED].float().cpu() for part in parts)
    return not torch.allclose(first, second, **_ROUNDING)  # type: ignore[arg-type]


def generation_calls(trainer: Trainer) -> list[tuple[object, str, bool]] | None:
    """Return the owner and name of each call that generates, and whether it uses the weights.

    Other trainers get None.
    """
    if not (is_trls(trainer) and hasattr(trainer, "_generate")):
        return None
    calls = [(trainer, "_generate", True)]
    if vars(trainer).get("rollout_func") is not None:
        calls.append((trainer, "rollout_func", False))
    if vars(trainer).get("vllm_generation") is not None:
        calls.append((trainer.vllm_generation, "generate", False))
    return calls


def colocated(trainer: Trainer) -> Any:
    """Return the object through which the trainer uses a vLLM in its own process, or None."""
    generation = vars(trainer).get("vllm_generation")
    return generation if getattr(generation, "llm", None) is not None else None


def lacks_weights(generation: object) -> bool:
    """Return whether a colocated vLLM has dropped its weights, as it does in each of its sleeps."""
    return bool(getattr(generation, "_llm_weights_sleeping", False))


def note_weights_sent(generation: Any) -> None:
    generation._llm_weights_sleeping = False


def set_gather(generation: Any, gather: object) -> None:
    generation._dist = gather
