"""The weights in a folder from `engine.save_checkpoint`, which is all that a Trainer saves under ZeRO-3 by default."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine

_WHOLE = "mp_rank_00_model_states.pt"
_PER_RANK = f"zero_pp_rank_{{}}_{_WHOLE}"


def tag_in(folder: Path) -> Path | None:
    """Return the folder with the files: this one, or the one that its `latest` names."""
    if (folder / "latest").is_file():
        folder /= (folder / "latest").read_text().strip()
    return folder if any(folder.glob("*model_states.pt")) else None


def saved_as_frozen(engine: DeepSpeedEngine, checkpoint: Mapping[str, Any]) -> set[torch.Tensor]:
    """Return the parameters whose values ZeRO-2 or ZeRO-3 has saved apart from the optimizer's."""
    names = checkpoint.get("frozen_param_fragments") or ()
    return {param for param, name in engine.param_names.items() if name in names}


def weights_in(folder: Path, load: Callable[[Path], Mapping[str, Any]]) -> Iterator[tuple[str, object]]:
    """Yield a checkpoint's weights.

    Under ZeRO-3 the trained ones are the fp32 masters, joined from every rank's file.
    """
    if any(path for pattern in ("*mp_rank_01*", "layer_*", "*expp_rank*") for path in folder.glob(pattern)):
        raise ValueError("it was saved under tensor, expert or pipeline parallelism; use engine.load_checkpoint")
    if (folder / _WHOLE).exists():
        yield from load(folder / _WHOLE)["module"].items()
        return
    first = load(folder / _PER_RANK.format(0))
    ranks = range(first["dp_world_size"])
    models = [first, *(load(folder / _PER_RANK.format(rank)) for rank in ranks[1:])]
    yield from ((name, first["module"][name]) for name in first["buffer_names"])
    trained = {name for shapes in first["param_shapes"] or () for name in shapes}
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        if name not in trained:  # One that was frozen after the engine had started is in both.
            yield name, _joined(name, [each["frozen_param_fragments"][name] for each in models], shape)
    yield from ((name, state) for name, state in first["module"].items() if name.endswith("_extra_state"))
    precision = "bf16_" if any(folder.glob("bf16_*")) else ""
    paths = (folder / f"{precision}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in ranks)
    flats = [load(path)["optimizer_state_dict"]["fp32_flat_groups"] for path in paths]
    for shapes, *parts in zip(first["param_shapes"], *flats, strict=True):
        lengths = [-(-shape.numel() // len(ranks)) for shape in shapes.values()]
        if any(len(part) != sum(lengths) for part in parts):
            raise ValueError("it was saved with NVMe offload, MiCS or AutoEP; use engine.load_checkpoint")
        for (name, shape), *shards in zip(shapes.items(), *(part.split(lengths) for part in parts), strict=True):
            yield name, _joined(name, shards, shape)


def _joined(name: str, shards: list[torch.Tensor], shape: torch.Size) -> torch.Tensor:
    if any(shard.numel() != -(-shape.numel() // len(shards)) for shard in shards):
        raise ValueError(f"the shards of {name!r} are not all in it; use engine.load_checkpoint")
    return torch.cat([shard.detach().view(-1) for shard in shards])[: shape.numel()].view(shape)
