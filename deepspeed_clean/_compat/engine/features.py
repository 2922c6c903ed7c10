"""Which of DeepSpeed's optional features an engine uses, and what they leave on the model or leave open."""

import importlib
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.hybrid_engine import DeepSpeedHybridEngine
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.utils import z3_leaf_module as is_leaf
from torch import nn

from ...reports import Role
from .. import pytorch
from ..model import parameters
from ..zero3 import nvme, partitions
from . import anatomy

CONFIGURES_AUTO_EP = "_configure_expert_parallel"
FINDS_MOE_BLOCKS = "ep_parser"

FETCHES = (
    (DeepSpeedZeRoOffload, "pre_sub_module_forward_function"),
    (DeepSpeedZeRoOffload, "pre_sub_module_backward_function"),
)


def parameter_attributes(engine: DeepSpeedEngine, *, was_built: bool) -> set[str]:
    """Return the names that are DeepSpeed's only under this engine's configuration. Otherwise the user set them."""
    state = vars(engine)
    config = state.get("_config")
    # A constructor that failed leaves these without the signs by which they are otherwise known as DeepSpeed's.
    names = set(() if was_built else parameters.FLAT_OPTIMIZER_NAMES)
    if getattr(config, "optimizer_name", None) == "muon":
        names |= {"use_muon", "muon_num_heads", "muon_head_dim"}
    if getattr(config, "torch_autocast_enabled", False):
        names.add("comm_dtype")
    if uses_zenflow(engine):
        names.update(parameters.ZENFLOW_NAMES)
    if state.get("_is_compiled") and getattr(getattr(config, "compile_config", None), "deepcompile", False):
        names.add("param_id")
    if isinstance(engine, DeepSpeedHybridEngine) and state.get("mp_world_size", 1) == 1:
        names.update(parameters.TENSOR_PARALLEL_NAMES)
    return names


def configured_leaves(engine: DeepSpeedEngine, model: nn.Module) -> list[nn.Module]:
    """Return the modules that the engine's configuration, rather than the user, made ZeRO-3 leaves."""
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


def workers_of(engine: DeepSpeedEngine) -> list[BaseProcess]:
    """Return the optimizer processes of ZenFlow and SuperOffload."""
    wrapper = anatomy.wrapper_of(engine)
    found = (wrapper.get("process"), getattr(wrapper.get("superoffload_cpu_optimizer"), "cpuadam_process", None))
    return [process for process in found if isinstance(process, BaseProcess)]


def uses_zenflow(engine: DeepSpeedEngine) -> bool:
    return bool(anatomy.wrapper_of(engine).get("zenflow"))


def has_state_in_workers(engine: DeepSpeedEngine) -> bool:
    return (
        uses_zenflow(engine) or bool(workers_of(engine)) or "reflow" in type(vars(engine).get("optimizer")).__module__
    )


def uses_nvme(engine: DeepSpeedEngine) -> bool:
    if anatomy.wrapper_of(engine).get("swap_optimizer"):
        return True
    return anatomy.stage_of(engine) == 3 and any(map(nvme.is_on_disk, anatomy.parameters_of(engine)))


def uses_gds(engine: DeepSpeedEngine) -> bool:
    return bool(getattr(vars(engine).get("_config"), "aio_config", {}).get("use_gds")) and uses_nvme(engine)


def uses_deepcompile(engine: DeepSpeedEngine) -> bool:
    return bool(vars(engine).get("_deepcompile_active") or vars(engine).get("_deepcompile_native_initialized"))


def has_own_cuda_graph(engine: DeepSpeedEngine) -> bool:
    return bool(vars(engine).get("cuda_graph_created"))


def is_capturable(engine: DeepSpeedEngine) -> bool:
    """Return whether the engine or its optimizer is set up to be captured in a CUDA graph."""
    groups = getattr(vars(engine).get("basic_optimizer"), "param_groups", ())
    is_harvesting = getattr(vars(engine).get("_config"), "graph_harvesting", False)
    return is_harvesting or any(group.get("capturable") for group in groups)


def has_own_passes(engine: DeepSpeedEngine) -> bool:
    is_subclass = isinstance(engine, PipelineEngine | DeepSpeedHybridEngine)
    return is_subclass or bool(auto_ep_layers(engine.module))


def has_offloaded_states(engine: DeepSpeedEngine) -> bool:
    return bool(anatomy.wrapper_of(engine).get("offloaded_states"))


def holds_back_gradients(engine: DeepSpeedEngine) -> bool:
    return bool(vars(engine).get("inside_no_sync_ctxt") or vars(engine).get("_inside_coalesce_grad_reduction"))


def has_pending_checkpoint(engine: DeepSpeedEngine) -> bool:
    writer = vars(engine).get("checkpoint_engine")
    return bool(hasattr(writer, "is_decoupled") and writer.is_decoupled() and writer.get_commit_info() is not None)


def checkpoint_ranks(engine: DeepSpeedEngine) -> range:
    return range(dist.get_world_size() if has_pending_checkpoint(engine) and dist.is_initialized() else 0)


def finish_checkpoint(engine: DeepSpeedEngine) -> None:
    """Needs every rank if a write is pending. Stock `destroy` would finish the files, but not update `latest`."""
    if has_pending_checkpoint(engine):
        engine._commit_decoupled_checkpoint()


def wait_for_updates(engine: DeepSpeedEngine) -> None:
    optimizer = vars(engine).get("optimizer")
    for name in ("_wait_for_offload_copies", "_wait_for_pending_state_updates", "_bucketwise_wait_inflight_updates"):
        if anatomy.wrapper_of(engine) and hasattr(type(optimizer), name):
            getattr(optimizer, name)()


def is_generating(engine: DeepSpeedEngine) -> bool:
    """Return whether a hybrid engine has rearranged its weights for its inference kernels."""
    return bool(vars(engine).get("_inference_containers") and not engine.module.training)


def finish_updates(engine: DeepSpeedEngine) -> None:
    """Let weight updates that are under way land, and take temporary changes out of the weights."""
    wait_for_updates(engine)
    for container in vars(engine).get("_inference_containers", ()):
        container.transform_for_training()
    if vars(engine).get("is_lora_fused") and anatomy.stage_of(engine) < 3:
        engine.unfuse_lora_weight()
        engine.is_lora_fused = False


def close_monitors(engine: DeepSpeedEngine) -> None:
    """Close TensorBoard's writer.

    Weights & Biases and Comet runs belong to the process and stay open: the user may still log to them.
    """
    tensorboard: Any = getattr(vars(engine).get("monitor"), "tb_monitor", None)
    if getattr(tensorboard, "summary_writer", None) is not None:
        tensorboard.summary_writer.close()
        tensorboard.summary_writer = None


def restore_methods(engine: DeepSpeedEngine, model: nn.Module) -> None:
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


def _set_method(module: nn.Module, name: str, original: object) -> None:
    if original is None:
        return
    if getattr(original, "__func__", None) is getattr(type(module), name, NotImplemented):
        vars(module).pop(name, None)
    else:
        vars(module)[name] = original


def auto_ep_class() -> type:
    return importlib.import_module("deepspeed.module_inject.auto_ep").AutoEP  # type: ignore[no-any-return]


def auto_ep_layers(model: nn.Module) -> list[Any]:
    return [module for module in pytorch.modules_of(model) if getattr(type(module), "_is_autoep_layer", False)]


def auto_ep_size(engine: DeepSpeedEngine) -> int | None:
    """Return among how many ranks the configuration divides the experts, or None if AutoEP is off."""
    config = engine._config.expert_parallel_config
    return int(config.autoep_size) if config is not None and config.enabled else None


def adopt_auto_ep_layers(engine: DeepSpeedEngine, layers: list[object]) -> None:
    """Do what the engine does only for layers that it has just made."""
    stagings = (vars(layer).get("dw_staging") for layer in layers)
    vars(engine).get("_autoep_dw_stagings", []).extend(each for each in stagings if each is not None)


def allowed_gathered_bytes(engine: DeepSpeedEngine) -> dict[Role, int]:
    """Return how much may be whole at once: persistent parameters, three layers in use, and those fetched ahead."""
    model, params = anatomy.model_of(engine), list(filter(partitions.is_partitioned, anatomy.parameters_of(engine)))
    if model is None or not params or anatomy.stage_of(engine) != 3:
        return {}
    zero, itemsize = engine._config.zero_config, max(param.element_size() for param in params)
    numel = {param: partitions.whole_shape(param).numel() for param in params}
    layers = (
        list(module.parameters()) if vars(module).get("_z3_leaf") else pytorch.parameters_of([module])
        for module in model.modules()
    )
    in_use = 3 * max(sum(numel.get(param, 0) for param in layer) for layer in layers)
    persistent = sum(numel[param] for param in params if partitions.is_persistent(param))
    ahead = (zero.max_live_parameters if zero.prefetch_bucket_size else 0) + zero.max_reuse_distance
    secondary = sum(numel.values()) // zero.zero_hpz_partition_size if zero.zero_hpz_partition_size > 1 else 0
    return {"gathered_parameters": int(min(persistent + in_use + ahead, sum(numel.values())) + secondary) * itemsize}
