"""An optimizer's state, parameter by parameter. DeepSpeed keeps it for flat tensors that hold parts of many."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from .._compat import anatomy, fp8, optimizers
from . import masters
from .sharded import ShardedTensor

# For a parameter without dimensions, the shape does not tell these from the moments.
_FOR_WHOLE_TENSOR = ("step", "mu_product", "eta", "mu")


class SteppedTensor(NamedTuple):
    """A tensor that an optimizer updates."""

    engine: DeepSpeedEngine
    optimizer: torch.optim.Optimizer
    group: dict[str, object]
    tensor: torch.Tensor
    part: optimizers.MasterPart

    @property
    def state(self) -> dict[str, object]:
        return dict(self.optimizer.state.get(self.tensor, {}))

    def is_per_element(self, key: str, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.shape == self.tensor.shape and key not in _FOR_WHOLE_TENSOR

    def divide(self, values: torch.Tensor) -> dict[nn.Parameter, ShardedTensor]:
        """Return each parameter's elements of a tensor that has this one's shape."""
        return dict(masters.divide(anatomy.wrapper_of(self.engine), self.part._replace(flat=values)))


def stepped_in(engine: DeepSpeedEngine) -> Iterator[SteppedTensor]:
    parts = {part.flat.data_ptr(): part for part in optimizers.master_parts(anatomy.wrapper_of(engine))}
    for optimizer, group, tensor in optimizers.stepped_tensors(engine):
        if tensor.numel():
            part = parts.get(fp8.values_of(tensor).data_ptr()) or optimizers.MasterPart([tensor], tensor)  # type: ignore[list-item]
            yield SteppedTensor(engine, optimizer, group, tensor, part)
