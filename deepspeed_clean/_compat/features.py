"""What an engine's optional features leave on the model, or leave open."""

from typing import Any

import torch.distributed as dist
from deepspeed.runtime.hybrid_engine import DeepSpeedHybridEngine
from torch import nn

from . import engines, parameters

_ZENFLOW = (
    "selected_indices",
    "partition_selected_indices",
    "selected_shape",
    "selected_grad",
    "temp_selected_param",
    "exp_avg",
    "exp_avg_sq",
    "exp_avg_cpu_data",
    "exp_avg_sq_cpu_data",
    "avg_critic_sum",
    "non_critic_sum",
    "complete_column_offset",
    "complete_numel",
    "group_id",
)
_TENSOR_PARALLEL = (
    "gather_params",
    "_tp_partition",
    "tensor_model_parallel",
    "ds_is_replaced_module",
    "ds_autotp_universal_checkpoint_meta",
)
# Not Muon's: `deepspeed.initialize` sets those before it builds the engine, so they would look like the user's.
OPTIONAL_NAMES = (*_ZENFLOW, *_TENSOR_PARALLEL, "comm_dtype", "param_id")


def parameter_attributes(engine: Any) -> set[str]:
    """Names that are DeepSpeed's only under this engine's configuration; otherwise the user set them."""
    state = vars(engine)
    config = state.get("_config")
    # A constructor that failed leaves these without the signs by which they are otherwise known as DeepSpeed's.
    names = set(parameters.FLAT_OPTIMIZER_NAMES if engines.is_half_built(engine) else ())
    if getattr(config, "optimizer_name", None) == "muon":
        names |= {"use_muon", "muon_num_heads", "muon_head_dim"}
    if getattr(config, "torch_autocast_enabled", False):
        names.add("comm_dtype")
    if engines.wrapper_of(engine).get("zenflow"):
        names.update(_ZENFLOW)
    if state.get("_is_compiled") and getattr(getattr(config, "compile_config", None), "deepcompile", False):
        names.add("param_id")
    if isinstance(engine, DeepSpeedHybridEngine) and state.get("mp_world_size", 1) == 1:
        names.update(_TENSOR_PARALLEL)
    return names


def has_pending_checkpoint(engine: Any) -> bool:
    writer = vars(engine).get("checkpoint_engine")
    return bool(hasattr(writer, "is_decoupled") and writer.is_decoupled() and writer.get_commit_info() is not None)


def checkpoint_ranks(engine: Any) -> range:
    return range(dist.get_world_size() if has_pending_checkpoint(engine) and dist.is_initialized() else 0)


def finish_checkpoint(engine: Any) -> None:
    """Needs every rank if a write is pending. Stock `destroy` would finish the files, but not update `latest`."""
    if has_pending_checkpoint(engine):
        engine._commit_decoupled_checkpoint()


def finish_updates(engine: Any) -> None:
    """Let weight updates that are under way land, and take temporary changes out of the weights."""
    optimizer = vars(engine).get("optimizer")
    for name in ("_wait_for_offload_copies", "_wait_for_pending_state_updates", "_bucketwise_wait_inflight_updates"):
        if engines.wrapper_of(engine) and hasattr(type(optimizer), name):
            getattr(optimizer, name)()
    for container in vars(engine).get("_inference_containers", ()):
        container.transform_for_training()
    if vars(engine).get("is_lora_fused") and engines.stage_of(engine) < 3:
        engine.unfuse_lora_weight()
        engine.is_lora_fused = False


def close_monitors(engine: Any) -> None:
    """Weights & Biases and Comet runs belong to the process and stay open: the user may still log to them."""
    tensorboard: Any = getattr(vars(engine).get("monitor"), "tb_monitor", None)
    if getattr(tensorboard, "summary_writer", None) is not None:
        tensorboard.summary_writer.close()
        tensorboard.summary_writer = None


def restore_methods(engine: Any, model: nn.Module) -> None:
    """Undo what the profiler, the hybrid engine and `engine.compile()` put in place of the modules' methods."""
    state = vars(engine)
    if "flops_profiler" in state:
        state["flops_profiler"].end_profile()
        for module in model.modules():
            _set_method(module, "extra_repr", vars(module).get("extra_repr"))
    for modules, forwards in (("_orig_modules", "_orig_fwds"), ("_orig_modules_others", "_orig_fwds_others")):
        for module, forward in zip(state.get(modules, ()), state.get(forwards, ()), strict=True):
            _set_method(module, "forward", forward)
    if isinstance(engine, DeepSpeedHybridEngine):
        _set_method(model, "forward", state.get("_orig_module_forward"))
        _set_method(model, "generate", state.get("_generate"))
    if state.get("_is_compiled"):
        vars(model).pop("_compiled_call_impl", None)


def _set_method(module: nn.Module, name: str, original: Any) -> None:
    if original is None:
        return
    if getattr(original, "__func__", None) is getattr(type(module), name, NotImplemented):
        vars(module).pop(name, None)
    else:
        vars(module)[name] = original
