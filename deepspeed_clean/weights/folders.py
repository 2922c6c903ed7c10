"""A folder that holds one complete save at every moment: the earlier one, or the new one.

The files are written in a hidden draft folder. Shards then move in under names that the earlier save does not use.
Often one rename, of an index or a single file, now makes the new save count. Where it takes more, as with another
configuration or a second adapter, each of those names first becomes a symbolic link through the draft's `current`.
One rename turns `current` from the earlier files to the new ones, and the files then take the place of their links.
"""

import contextlib
import fcntl
import filecmp
import itertools
import json
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch

from ..distributed.deadlines import Task
from ..memory import capacity

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MODEL_FILES = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")  # In transformers' order.
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
EXTRA_STATE = "deepspeed_clean.extra_state"  # This and the next are keys in a file's metadata.
_MANIFEST = "deepspeed_clean.files"

FILE_BYTES = 2**30
_FEWEST_FILES = 8
_SHARD = re.compile(r"model(-v\d+)?-\d{5}-of-\d{5}\.safetensors")
_DRAFT = ".deepspeed_clean-draft-"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other jobs from saving in it meanwhile."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked process may share the descriptor.
        except BlockingIOError:
            raise OSError("another job is saving there") from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield


def model_files(folder: Path, sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """Divide tensors of these sizes among files, in runs. Shards get names that the folder does not have yet."""
    total = sum(sizes.values())
    if total <= FILE_BYTES:
        return {SINGLE: list(sizes)}
    # The disk is idle until the first file is complete, so a model of a few GiB gets smaller files.
    share = min(max(total // _FEWEST_FILES, FILE_BYTES // 4), FILE_BYTES)
    limit = max(share, *sizes.values())  # The library would move a tensor that is larger than a file to the front.
    split = huggingface_hub.split_state_dict_into_shards_factory(
        dict(sizes), get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=limit
    )
    files = split.filename_to_tensors
    versions = itertools.count(2)
    while split.is_sharded and any(os.path.lexists(folder / file) for file in files):
        stem = f"model-v{next(versions)}"
        files = {file.replace("model", stem, 1): names for file, names in split.filename_to_tensors.items()}
    return files


class Draft:
    def __init__(self, folder: Path, files: Mapping[str, list[str]], nbytes: int) -> None:
        """`files` has the names of the tensors in each weights file, by its path in the folder."""
        self._folder, self._files, self._nbytes = folder, files, nbytes
        self._is_adapter = any(file.endswith(ADAPTER) for file in files)
        self._flushes: list[Task[None]] = []  # The disk takes one file while the next is gathered.

    def __enter__(self) -> "Draft":
        for abandoned in list(self._folder.glob(f"{_DRAFT}*")):  # Of a process that was killed.
            _remove(abandoned)
        if lacking := capacity.shortfall([capacity.demand({self._folder: self._nbytes})]):
            raise OSError(f"they need {lacking}")
        self._draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=self._folder))
        self.path = self._draft / "new"
        return self

    def __exit__(self, *error: object) -> None:
        _remove(self._draft)

    def write_index(self) -> None:
        weight_map = {name: file for file, names in self._files.items() for name in names}
        index = {"metadata": {"total_size": self._nbytes}, "weight_map": weight_map}
        self.path.mkdir(exist_ok=True)
        (self.path / INDEX).write_text(json.dumps(index, indent=2))

    def write(self, file: str, tensors: dict[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
        """Write a weights file. The small files must be in `path` by now, since it lists them."""
        manifest = json.dumps(sorted({*_files_in(self.path), *self._files}))
        try:
            safetensors.torch.save_file(tensors, self.path / file, {"format": "pt", _MANIFEST: manifest, **metadata})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        self._flushes.append(Task(lambda: _flush(self.path / file)))

    def commit(self) -> None:
        small = [name for name in _files_in(self.path) if name not in self._files]
        for name in small:
            _flush(self.path / name)
        for flush in self._flushes:
            flush.wait(threading.TIMEOUT_MAX / 2)
            flush.result()
        for file in self._files:  # safetensors makes them unreadable to others, whatever the umask.
            shutil.copymode(self.path / small[0], self.path / file)
        changed = [name for name in small if not _are_same(self.path / name, self._folder / name)]
        # A single file counts before an index. So it comes before that, and goes before the shards.
        new = sorted([*changed, *self._files], key=lambda name: (name == INDEX, name in (SINGLE, ADAPTER)))
        stale = sorted(self._earlier_files().difference(small, self._files), key=lambda name: name != SINGLE)
        try:
            self._move_in(new, stale)
        except KeyboardInterrupt:  # Finishing takes no time.
            _settle(self._draft)
            self._rename([name for name in new if (self.path / name).exists()], stale)
            raise

    def _earlier_files(self) -> set[str]:
        """Return the files of an earlier save of this kind. Others stay, such as a Trainer's checkpoints."""
        present = set(_files_in(self._folder))
        if self._is_adapter:
            found, weights = {ADAPTER, ADAPTER_CONFIG}, {name for name in present if name.endswith(ADAPTER)}
        else:
            weights = {name for name in present if name == SINGLE or _SHARD.fullmatch(name)}
            found = weights | ({"generation_config.json"} if (self.path / "config.json").exists() else set())
        for name in weights:
            if name in (listed := _manifest_in(self._folder / name)):
                found = found.union(listed)
        return found & present

    def _move_in(self, new: list[str], stale: list[str]) -> None:
        shards = list(filter(_SHARD.fullmatch, new))
        self._rename(shards, [])
        deciding = [name for name in (*new, *stale) if not _SHARD.fullmatch(name)]
        has_earlier = any((self._folder / name).exists() for name in deciding)
        if has_earlier and len({INDEX if name == SINGLE else name for name in deciding}) > 1:
            with contextlib.suppress(OSError):  # Buckets and some shares have no links. There the renames must do.
                self._switch(deciding)
            _settle(self._draft)
        self._rename([name for name in new if (self.path / name).exists()], stale)

    def _switch(self, names: list[str]) -> None:
        shutil.copymode(self._folder, self._draft)
        (self._draft / "current").symlink_to("earlier")
        for name in names:
            path, kept, link = self._folder / name, self._draft / "earlier" / name, self._draft / "link"
            for each in (path, kept):
                each.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                os.link(path.resolve(), kept)
            link.symlink_to(_link_for(self._draft, name))
            os.replace(link, path)
        _flush_folder(self._folder)
        (self._draft / "link").symlink_to(self.path.name)
        os.replace(self._draft / "link", self._draft / "current")
        _flush_folder(self._draft)

    def _rename(self, new: list[str], stale: list[str]) -> None:
        for name in new:
            (self._folder / name).parent.mkdir(exist_ok=True)
            os.replace(self.path / name, self._folder / name)
        _flush_folder(self._folder)
        for path in (self._folder / name for name in stale):
            path.unlink(missing_ok=True)
            if path.parent != self._folder:
                with contextlib.suppress(OSError):  # It has other files.
                    path.parent.rmdir()


def _files_in(folder: Path) -> Iterator[str]:
    """Give the files and links in a folder and in its subfolders, which is as deep as a save goes."""
    paths = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if not path.is_dir())
    return (name for path in paths if not (name := path.relative_to(folder).as_posix()).startswith(_DRAFT))


def _manifest_in(path: Path) -> list[str]:
    with contextlib.suppress(OSError, ValueError, safetensors.SafetensorError), safetensors.safe_open(path, "pt") as f:
        return list(json.loads((f.metadata() or {}).get(_MANIFEST, "[]")))
    return []


def _are_same(new: Path, earlier: Path) -> bool:
    return earlier.is_file() and filecmp.cmp(new, earlier, shallow=False)


def _link_for(draft: Path, name: str) -> Path:
    return Path(*[".."] * name.count("/"), draft.name, "current", name)


def _settle(draft: Path) -> None:
    """Replace each link into a draft by the file that it leads to. That changes nothing for a reader."""
    for name in list(_files_in(draft.parent)) if (draft / "current").exists() else ():
        path = draft.parent / name
        if path.is_symlink() and path.readlink() == _link_for(draft, name):
            if path.exists():
                os.replace(draft / "current" / name, path)
            else:
                path.unlink()


def _remove(draft: Path) -> None:
    _settle(draft)
    shutil.rmtree(draft, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _flush_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Not every file system can.
        _flush(path)
