"""Changing a weight's dtype without making an infinity of a finite value."""

import torch

from ..errors import OptionError


def cast(name: str, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the values in that dtype, and raise if it has no number near one of them."""
    if not (values.is_floating_point() and dtype.is_floating_point and values.numel()):
        return values.to(dtype)
    limits = torch.finfo(dtype)
    if torch.finfo(values.dtype).max <= limits.max:
        return values.to(dtype)
    lowest, highest = torch.stack(values.aminmax()).tolist()
    if not (limits.min <= lowest and highest <= limits.max):  # Also if there is a NaN.
        finite = values.isfinite()
        # A mask filled with fp32's lowest number lies just beyond bf16's range, within its rounding.
        if (finite & (values.abs() / (1 + limits.eps) > limits.max)).any():
            raise OptionError(f"{name!r} has values that are too large for {dtype}.")
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        values = torch.where(finite, wide.clamp(limits.min, limits.max), wide)
    return values.to(dtype)
