"""What `load_weights` takes, as pairs of a name and a tensor. Files are mapped, so only what is used is read."""

import contextlib
import json
import os
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

from .._compat import checkpoints
from ..errors import OptionError
from . import folders

# In transformers' order of preference.
_MODEL_FILES = (
    "model.safetensors",
    folders.index_name(folders.MODEL),
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_NESTS = (
    "state_dict",
    "model_state_dict",
    "module",
    "model",
)  # Where Lightning, DeepSpeed and scripts put the weights.
_LFS_POINTER = b"version https://git-lfs"


def pairs(source: Any, adapter: str | None) -> Iterator[tuple[str, torch.Tensor]]:
    """`adapter` is the model's active one, whose file is preferred in a folder."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        source = _read(_file_in(path, adapter) if path.is_dir() else path)
    elif isinstance(source, Mapping):
        source = _unnested(source).items()
    elif not isinstance(source, Iterable) or isinstance(source, torch.Tensor | torch.nn.Module | bytes):
        raise OptionError(f"source must be a mapping, pairs, a file or a folder, not a {type(source).__name__}.")
    for pair in source:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise OptionError(f"source must give pairs of a name and a tensor, and gave a {type(pair).__name__}.")
        if isinstance(pair[1], torch.Tensor):
            yield pair[0], pair[1]
        elif not pair[0].endswith("_extra_state"):
            raise OptionError(f"{pair[0]!r} in the source is a {type(pair[1]).__name__}, not a tensor.")


def _unnested(saved: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return next((saved[key] for key in _NESTS if isinstance(saved.get(key), Mapping)), saved)


def _file_in(folder: Path, adapter: str | None) -> Path:
    adapters = [*(f"{adapter}/{name}" for name in _ADAPTER_FILES), *_ADAPTER_FILES] if adapter else []
    for name in (*adapters, *_MODEL_FILES):
        if (folder / name).exists():
            return folder / name
    if any((folder / name).exists() for name in _ADAPTER_FILES):
        raise OptionError(f"{folder} has a PEFT adapter, and this model has none. Save it with merge_adapters=True.")
    if tag := checkpoints.tag_in(folder):
        return tag
    raise OptionError(f"{folder} has none of {', '.join(_MODEL_FILES)}.")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OptionError:
        raise
    except pickle.UnpicklingError as error:
        raise OptionError(f"{path} is damaged, or has pickled objects, which are never run.") from error
    except KeyError as error:
        raise OptionError(f"{path} cannot be read: it lacks {error}.") from error
    except (OSError, EOFError, RuntimeError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise OptionError(f"{path} cannot be read: {error}.") from error


def _read(path: Path) -> Iterator[tuple[str, Any]]:
    with _reading(path):
        if path.is_dir():
            yield from checkpoints.weights_in(path, _without_objects)
        elif path.name.endswith(".index.json"):
            weight_map = dict(json.loads(path.read_bytes())["weight_map"])
            for file in dict.fromkeys(weight_map.values()):
                yield from (pair for pair in _read(path.parent / file) if weight_map.get(pair[0]) == file)
        else:
            yield from _tensors_in(path).items()


def _tensors_in(path: Path) -> Mapping[str, Any]:
    """By what the file is, whatever it is called."""
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    if start[8:9] != b"{" and start.startswith((b"PK", b"\x80")):
        _check_pickle(path, is_zip=start.startswith(b"PK"))
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
        if not isinstance(saved, Mapping):
            raise ValueError(f"it holds a {type(saved).__name__}, not a state_dict")
        return _unnested(saved)
    with safetensors.safe_open(path, "pt") as opened:
        return {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 - it is no dictionary


def _check_pickle(path: Path, *, is_zip: bool) -> None:
    if torch.__version__ < "2.6":
        raise ValueError("before PyTorch 2.6, torch.load can run a file's code (CVE-2025-32434); use safetensors")
    if is_zip and not zipfile.is_zipfile(path):
        raise ValueError("it is missing or cut short")


class _Ignored:
    """Is made in place of each pickled object, so that none of the file's code runs."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _without_objects(path: Path) -> Mapping[str, Any]:
    """DeepSpeed's checkpoints have its loss scaler and other objects beside the tensors."""
    with _reading(path):
        _check_pickle(path, is_zip=True)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Ignored, name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)  # type: ignore[no-any-return]
