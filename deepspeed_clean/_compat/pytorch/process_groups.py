"""The methods of `ProcessGroup`, through which `torch.distributed` starts every collective, and their arguments."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypedDict

import torch
import torch.distributed as dist

_c10d: Any = dist.distributed_c10d

_ALL_TO_ALL = ("alltoall", "alltoall_base", "all_to_all_single")
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter", "barrier", "monitored_barrier"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    # PyTorch 2.13's names.
    *("all_gather_single", "all_gather_single_coalesced", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *_ALL_TO_ALL,
)
METHODS = [name for name in (*_COLLECTIVES, "send", "recv") if name in vars(dist.ProcessGroup)]
RECEIVES_FROM_ANY = "recv_anysource"
STARTS_BATCH, ENDS_BATCH = "_start_coalescing", "_end_coalescing"


class Signature(TypedDict):
    """A call of one of `METHODS`, without the values in its tensors. JSON can hold it."""

    method: str
    args: list[Any]
    kwargs: dict[str, Any]


# It takes a shape, a dtype, a type of device, and whether the collective writes to the tensor.
MakeTensor = Callable[[Sequence[int], torch.dtype, str, bool], torch.Tensor]


def all_groups() -> list[dist.ProcessGroup]:
    return list(_c10d._world.pg_map)


class _Outline(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def without_values(arguments: Sequence[Any]) -> list[Any]:
    """Return arguments that keep no tensor alive. Every collective pays for this, so the rest is left for later."""
    return [
        _Outline(each.shape, each.dtype, each.device)
        if isinstance(each, torch.Tensor)
        else without_values(each)
        if type(each) in (list, tuple)
        else each
        for each in arguments
    ]


def signature_of(method: str, arguments: Sequence[object], keywords: Sequence[str]) -> Signature:
    """Describe a call from the result of `without_values`. The last arguments have these keywords."""
    described, count = _describe(list(arguments)), len(arguments) - len(keywords)
    return Signature(method=method, args=described[:count], kwargs=dict(zip(keywords, described[count:], strict=True)))


def _describe(value: Any) -> Any:
    if isinstance(value, _Outline):
        return {"shape": value.shape, "dtype": str(value.dtype), "device": value.device.type}
    if isinstance(value, list):
        return list(map(_describe, value))
    if isinstance(value, timedelta):
        return {"seconds": value.total_seconds()}
    if isinstance(value, torch.device):
        return {"place": value.type}
    if isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType):
        return {"op": str(getattr(value, "op", value)).rpartition(".")[2].removeprefix("PREMUL_")}
    if type(value).__name__.endswith("Options"):
        names = (name for name in ("reduceOp", "rootRank", "device") if hasattr(value, name))
        return {"options": type(value).__name__, "fields": {name: _describe(getattr(value, name)) for name in names}}
    return value


def peers_in(signature: Signature, rank: int) -> tuple[int, int, int] | None:
    """Return the sender, the receiver and the tag of a point-to-point call that this rank of the group made."""
    if signature["method"] not in ("send", "recv"):
        return None
    peer, tag = [*signature["args"], *signature["kwargs"].values()][1:3]
    return (rank, peer, tag) if signature["method"] == "send" else (peer, rank, tag)


def differs_by_rank(signature: Signature) -> bool:
    """Return whether a counterpart depends on every other rank's call, and not on just one."""
    return signature["method"] in _ALL_TO_ALL


def counterpart(made: Mapping[int, Signature], rank: int, size: int) -> Signature:
    """Return the call with which this rank of the group completes those that other ranks have made."""
    source, first = next(iter(made.items()))
    method, args = first["method"], list(first["args"])
    if method in ("send", "recv"):
        _, _, tag = peers_in(first, source) or (0, 0, 0)
        return Signature(method="recv" if method == "send" else "send", args=[args[0], source, tag], kwargs={})
    if method == "allgather" and isinstance(args[1], list):  # The parts may differ in size.
        args[1] = [args[0][0][rank]]
    elif method == "reduce_scatter" and isinstance(args[0], list):
        args[0] = [args[1][0][rank]]
    elif method in ("gather", "scatter"):
        whole, part = (0, 1) if method == "gather" else (1, 0)
        args[whole] = [args[part] * size] if args[2]["fields"]["rootRank"] == rank else []
    elif method == "alltoall":
        for ours, theirs in ((0, 1), (1, 0)):
            args[ours] = [
                made[r]["args"][theirs][rank] if r in made else _with_rows(args[0][0], 0) for r in range(size)
            ]
    elif method in _ALL_TO_ALL and (args[2] or args[3]):
        for ours, theirs in ((0, 1), (1, 0)):
            args[ours + 2] = [_rows_for(rank, size, made[r]["args"], theirs) if r in made else 0 for r in range(size)]
            args[ours] = _with_rows(first["args"][theirs], sum(args[ours + 2]))
    return Signature(method=method, args=args, kwargs=first["kwargs"])


def _rows_for(rank: int, size: int, args: list[Any], side: int) -> int:
    """Return how many rows of its output or its input an all-to-all exchanges with this rank."""
    return int(args[side + 2][rank] if args[side + 2] else args[side]["shape"][0] // size)


def _with_rows(tensor: dict[str, Any], rows: int) -> dict[str, Any]:
    return {**tensor, "shape": [rows, *tensor["shape"][1:]]}


def arguments_for(signature: Signature, make: MakeTensor) -> tuple[list[object], dict[str, object]]:
    """Return arguments that have this signature. Every method writes only to its first."""
    args = [_build(each, make, is_written=not place) for place, each in enumerate(signature["args"])]
    return args, {name: _build(each, make, is_written=True) for name, each in signature["kwargs"].items()}


def _build(value: Any, make: MakeTensor, is_written: bool) -> object:
    match value:
        case list():
            return [_build(each, make, is_written) for each in value]
        case {"shape": shape, "dtype": dtype, "device": device}:
            return make(shape, getattr(torch, dtype.removeprefix("torch.")), device, is_written)
        case {"seconds": seconds}:
            return timedelta(seconds=seconds)
        case {"place": place}:
            return torch.empty(0, device=place).device
        case {"op": name}:
            return getattr(dist.ReduceOp, name)
        case {"options": kind, "fields": fields}:
            options = getattr(torch._C._distributed_c10d, kind)()
            for name, field in fields.items():
                setattr(options, name, _build(field, make, is_written))
            return options
    return value


def forget_deferred() -> None:
    """Drop the collectives that a coalescing block has put off. After an exception PyTorch keeps that block open."""
    _c10d._world.pg_coalesce_state.clear()
