"""The methods through which an engine passes in its life, and what it counts and logs."""

from collections.abc import Mapping
from typing import NamedTuple

from deepspeed.inference.engine import InferenceEngine
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.pipe.engine import PipelineEngine

from ... import heap
from ...reports import Phase
from .. import closures
from .anatomy import ENGINE_CLASSES


class Method(NamedTuple):
    owner: type
    name: str
    phase: Phase = "between steps"
    ends_phase: bool = True
    only_for: type = object


_TRAINING = (
    Method(DeepSpeedEngine, "forward", "forward"),
    Method(InferenceEngine, "forward", "forward"),
    Method(DeepSpeedEngine, "backward", "backward"),
    Method(DeepSpeedEngine, "_backward_prologue", "backward", ends_phase=False),  # For `loss.backward()`.
    Method(DeepSpeedEngine, "step", "step"),
    Method(DeepSpeedEngine, "_take_model_step", "step", only_for=PipelineEngine),  # It has no `step`.
    Method(DeepSpeedEngine, "save_checkpoint", "checkpoint"),
    Method(DeepSpeedEngine, "save_16bit_model", "checkpoint"),
)


UPDATE = "_take_model_step"
BACKWARD_START = "_backward_prologue" if hasattr(DeepSpeedEngine, "_backward_prologue") else "backward"


def construction() -> list[Method]:
    kinds = filter(closures.is_deepspeeds, heap.with_subclasses(ENGINE_CLASSES))
    return [Method(kind, "__init__") for kind in kinds if "__init__" in vars(kind)]


def destruction() -> list[Method]:
    return [Method(kind, "destroy") for kind in ENGINE_CLASSES]


def training() -> list[Method]:
    return [method for method in _TRAINING if method.name in vars(method.owner)]


def updates(engine: DeepSpeedEngine) -> int:
    """Return how many times the engine has reached the end of an accumulation."""
    return int(vars(engine).get("global_steps", 0))


def has_monitor(engine: DeepSpeedEngine) -> bool:
    return bool(getattr(vars(engine).get("monitor"), "enabled", False))


def write_scalars(engine: DeepSpeedEngine, scalars: Mapping[str, float]) -> None:
    """Log values against the number of samples, as DeepSpeed does its own. The monitor writes on rank 0 only."""
    engine.monitor.write_events([(name, value, engine.global_samples) for name, value in scalars.items()])
