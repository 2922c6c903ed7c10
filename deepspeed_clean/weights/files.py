"""Reading files of weights without running any of their code. They are mapped, and so take no memory of their own."""

import collections
import contextlib
import json
import pickle
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

from .._compat import checkpoints
from ..engine import extra_state
from ..errors import OptionError
from . import folders

# Where Lightning, DeepSpeed and scripts put the weights.
_NESTS = ("state_dict", "model_state_dict", "module", "model")
_LFS_POINTER = b"version https://git-lfs"


def unnested(saved: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return next((saved[key] for key in _NESTS if isinstance(saved.get(key), Mapping)), saved)


def named_by_config(folder: Path) -> Path | None:
    """Return the file that a transformers configuration tells `from_pretrained` to prefer, if it does."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return folder / Path(json.loads((folder / "config.json").read_bytes())["transformers_weights"])
    return None


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OptionError, MemoryError):
        raise
    except pickle.UnpicklingError as error:
        raise OptionError(f"{path} is damaged, or has pickled objects, which are never run.") from error
    except KeyError as error:
        raise OptionError(f"{path} cannot be read: it lacks {error}.") from error
    except Exception as error:  # What a damaged pickle raises depends on where it is cut.
        raise OptionError(f"{path} cannot be read: {error}.") from error


def read(path: Path) -> Iterator[tuple[str, object]]:
    """Give the entries of a file, of the files in an index, or of a folder from `engine.save_checkpoint`."""
    with _reading(path):
        if path.is_dir():
            yield from checkpoints.weights_in(path, _without_objects)
        elif path.name.endswith(".index.json"):
            weight_map = dict(json.loads(path.read_bytes())["weight_map"])
            for file in dict.fromkeys(weight_map.values()):
                yield from (pair for pair in read(path.parent / file) if _belongs(pair[0], file, weight_map))
        else:
            yield from _tensors_in(path).items()


def _belongs(name: str, file: str, weight_map: Mapping[str, str]) -> bool:
    return weight_map.get(name) == file or (name not in weight_map and name.endswith(extra_state.KEY))


def _tensors_in(path: Path) -> Mapping[str, object]:
    """Read a file by what it is, whatever it is called."""
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    if start[8:9] != b"{" and start.startswith((b"PK", b"\x80")):
        _check_pickle(path, is_zip=start.startswith(b"PK"))
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
        if not isinstance(saved, Mapping):
            raise ValueError(f"it holds a {type(saved).__name__}, not a state_dict")
        return unnested(saved)
    with safetensors.safe_open(path, "pt") as opened:
        entries = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 - it is no dictionary
        if encoded := (opened.metadata() or {}).get(folders.EXTRA_STATE):
            _check_pickle(path, is_zip=False)
            entries.update(extra_state.decode(encoded))
        return entries


def _check_pickle(path: Path, *, is_zip: bool) -> None:
    if torch.__version__ < "2.6":
        raise ValueError("before PyTorch 2.6, torch.load can run a file's code (CVE-2025-32434); use safetensors")
    if is_zip and not zipfile.is_zipfile(path):
        raise ValueError("it is missing or cut short")


class _Ignored:
    """A stand-in for each pickled object, so that none of the file's code runs."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _IgnoredDict:
    """A stand-in that becomes a plain dictionary. PyTorch's unpickler fills only exact dictionaries and lists."""

    def __new__(cls, *args: object) -> Any:
        return collections.OrderedDict()


class _IgnoredList:
    def __new__(cls, *args: object) -> Any:
        return []


def _stand_in_for(name: str) -> type:
    """Return a harmless class in place of a pickled one.

    Nothing is imported, so an unknown one is judged by its name.
    """
    module, _, short = name.rpartition(".")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(short)
    if issubclass(kind, dict) if isinstance(kind, type) else short.lower().endswith("dict"):
        return _IgnoredDict
    is_list = issubclass(kind, list | collections.deque) if isinstance(kind, type) else short.lower().endswith("list")
    return _IgnoredList if is_list else _Ignored


def _without_objects(path: Path) -> Mapping[str, object]:
    """Load a DeepSpeed checkpoint's file without the loss scaler and the other objects beside its tensors."""
    with _reading(path):
        _check_pickle(path, is_zip=True)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_stand_in_for(name), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)  # type: ignore[no-any-return]
