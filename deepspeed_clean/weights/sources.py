"""What `load_weights` takes, and which of a folder's files it means."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from .._compat import checkpoints, fp8
from ..engine import extra_state
from ..errors import OptionError
from ..integrations import peft_adapters
from . import files, folders
from .streaming import WeightStream

_ADAPTER_FILES = (folders.ADAPTER, "adapter_model.bin")


class SourcePart(NamedTuple):
    """A model's weights, or one adapter's. Only extra state may be something other than a tensor."""

    pairs: Iterable[tuple[str, object]]
    is_lasting: bool = False  # A tensor keeps its values when the next is taken.
    is_checkpoint: bool = False  # It is a file that `from_pretrained` would convert.
    adapter: str | None = None
    config_folder: Path | None = None  # Where that adapter's configuration is.


def parts_of(source: object, model: torch.nn.Module) -> list[SourcePart]:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return _in_folder(path, model) if path.is_dir() else [_in_file(path, model)]
    if isinstance(source, Mapping):
        return [SourcePart(_checked(files.unnested(source).items()), is_lasting=True)]
    if isinstance(source, WeightStream):
        return [SourcePart(itertools.chain(source.extra_states().items(), source))]
    if not isinstance(source, Iterable) or isinstance(source, torch.Tensor | torch.nn.Module | bytes):
        raise OptionError(f"source must be a mapping, pairs, a file or a folder, not a {type(source).__name__}.")
    return [SourcePart(_checked(source))]


def _checked(pairs: Iterable[object]) -> Iterator[tuple[str, object]]:
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise OptionError(f"source must give pairs of a name and a tensor, and gave a {type(pair).__name__}.")
        name, value = pair
        if isinstance(value, torch.Tensor):
            yield name, fp8.values_of(value)
        elif name.endswith(extra_state.KEY):
            yield name, value
        else:
            raise OptionError(f"{name!r} in the source is a {type(value).__name__}, not a tensor.")


def _in_file(path: Path, model: torch.nn.Module, adapter: str | None = None) -> SourcePart:
    part = SourcePart(_checked(files.read(path)), is_lasting=True, is_checkpoint=True)
    if path.name not in _ADAPTER_FILES or not (active := peft_adapters.active(model)):
        return part
    adapter = adapter or (path.parent.name if path.parent.name in active else active[0])
    has_config = (path.parent / folders.ADAPTER_CONFIG).exists()
    return part._replace(adapter=adapter, config_folder=path.parent if has_config else None)


def _first_in(folder: Path, names: Iterable[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def _in_folder(folder: Path, model: torch.nn.Module) -> list[SourcePart]:
    adapters, whole, tag = _adapters_in(folder, model), files.named_by_config(folder), checkpoints.tag_in(folder)
    whole = whole or _first_in(folder, folders.MODEL_FILES)
    if (folder / "trainer_state.json").exists():  # A Trainer has written all of them at one moment.
        whole, tag = None if adapters else whole, None if adapters or whole else tag
    if adapters and peft_adapters.was_loaded_from(model, folder):
        whole = None
    meanings = [path for path in (next(iter(adapters.values()), None), whole, tag) if path]
    if len(meanings) > 1:
        raise OptionError(
            f"{folder} has both {meanings[0]} and {meanings[1]}. Pass the path of the one that you mean."
        )
    if adapters and not peft_adapters.names_of(model):
        raise OptionError(f"{folder} has a PEFT adapter, and this model has none. Save it with merge_adapters=True.")
    if tag:
        return [SourcePart(_checked(files.read(tag)))]
    if whole:
        return [_in_file(whole, model)]
    if not adapters:
        raise OptionError(f"{folder} has none of {', '.join(folders.MODEL_FILES)}.")
    return [_in_file(path, model, adapter) for adapter, path in adapters.items()]


def _adapters_in(folder: Path, model: torch.nn.Module) -> dict[str | None, Path]:
    """Return each adapter's file by its name. One that is alone in the folder has none, and goes to the active one."""
    names = peft_adapters.names_of(model)
    found: dict[str | None, Path] = {
        name: path for name in names if (path := _first_in(folder / name, _ADAPTER_FILES))
    }
    if (root := _first_in(folder, _ADAPTER_FILES)) and (not found or "default" in names):
        found.setdefault("default" if found else None, root)
    return found
