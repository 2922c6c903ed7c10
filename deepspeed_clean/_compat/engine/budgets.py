"""How many parameters ZeRO-3's configuration lets it keep whole, and where it gathers them."""

from typing import Any

from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from ...reports import Role
from .. import pytorch
from ..zero3 import partitions
from . import anatomy

FETCHES = (
    (DeepSpeedZeRoOffload, "pre_sub_module_forward_function"),
    (DeepSpeedZeRoOffload, "pre_sub_module_backward_function"),
)


def allowed_bytes(engine: Any) -> dict[Role, int]:
    """Whole at once can be: persistent parameters, three layers in use, prefetched ones, and any needed soon."""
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
