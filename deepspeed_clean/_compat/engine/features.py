"""What an engine's optional features leave on the model, or leave open."""

from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.hybrid_engine import DeepSpeedHybridEngine
from deepspeed.utils import z3_leaf_module as is_leaf
from torch import nn

from ..model import parameters
from . import anatomy


def parameter_attributes(engine: Any, *, was_built: bool) -> set[str]:
    """Names that are DeepSpeed's only under this engine's configuration; otherwise the user set them."""
    state = vars(engine)
    config = state.get("_config")
    # A constructor that failed leaves these without the signs by which they are otherwise known as DeepSpeed's.
    names = set(() if was_built else parameters.FLAT_OPTIMIZER_NAMES)
    if getattr(config, "optimizer_name", None) == "muon":
        names |= {"use_muon", "muon_num_heads", "muon_head_dim"}
    if getattr(config, "torch_autocast_enabled", False):
        names.add("comm_dtype")
    if anatomy.wrapper_of(engine).get("zenflow"):
        names.update(parameters.ZENFLOW_NAMES)
    if state.get("_is_compiled") and getattr(getattr(config, "compile_config", None), "deepcompile", False):
        names.add("param_id")
    if isinstance(engine, DeepSpeedHybridEngine) and state.get("mp_world_size", 1) == 1:
        names.update(parameters.TENSOR_PARALLEL_NAMES)
    return names


def configured_leaves(engine: Any, model: nn.Module) -> list[nn.Module]:
    """The modules that the engine's configuration, rather than the user, made ZeRO-3 leaves."""
    if not any(map(is_leaf, model.modules())):
        return []
    leaves = list(getattr(anatomy.offload_of(engine), "z3_leaf_layers", ()))
    config = getattr(getattr(vars(engine).get("_config"), "zero_config", None), "leaf_module", None)
    if config is not None:
        for name, module in model.named_modules():
            kind = type(module)
            by_class = {kind.__name__, f"{kind.__module__}.{kind.__qualname__}"}.intersection(config.classes)
            if by_class or name in config.names or name.endswith(tuple(config.name_suffixes)):
                leaves.append(module)
    return leaves


def workers_of(engine: Any) -> list[BaseProcess]:
    """The optimizer processes of ZenFlow and SuperOffload."""
    wrapper = anatomy.wrapper_of(engine)
    found = (wrapper.get("process"), getattr(wrapper.get("superoffload_cpu_optimizer"), "cpuadam_process", None))
    return [process for process in found if isinstance(process, BaseProcess)]


def has_pending_checkpoint(engine: Any) -> bool:
    writer = vars(engine).get("checkpoint_engine")
    return bool(hasattr(writer, "is_decoupled") and writer.is_decoupled() and writer.get_commit_info() is not None)


def checkpoint_ranks(engine: Any) -> range:
    return range(dist.get_world_size() if has_pending_checkpoint(engine) and dist.is_initialized() else 0)


def finish_checkpoint(engine: Any) -> None:
    """Needs every rank if a write is pending. Stock `destroy` would finish the files, but not update `latest`."""
    if has_pending_checkpoint(engine):
        engine._commit_decoupled_checkpoint()


def wait_for_updates(engine: Any) -> None:
    optimizer = vars(engine).get("optimizer")
    for name in ("_wait_for_offload_copies", "_wait_for_pending_state_updates", "_bucketwise_wait_inflight_updates"):
        if anatomy.wrapper_of(engine) and hasattr(type(optimizer), name):
            getattr(optimizer, name)()


def is_generating(engine: Any) -> bool:
    """Whether a hybrid engine has rearranged its weights for its inference kernels."""
    return bool(vars(engine).get("_inference_containers") and not engine.module.training)


def finish_updates(engine: Any) -> None:
    """Let weight updates that are under way land, and take temporary changes out of the weights."""
    wait_for_updates(engine)
    for container in vars(engine).get("_inference_containers", ()):
        container.transform_for_training()
    if vars(engine).get("is_lora_fused") and anatomy.stage_of(engine) < 3:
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
