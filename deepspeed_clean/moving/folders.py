"""A folder of safetensors files that holds one complete save at every moment: the earlier one, or the new one.

The files are written in a hidden draft folder. Shards then move in under names that the earlier save does not use. One
rename, of the index or of a single file, makes them count, and only then are the earlier ones deleted.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch

from ..errors import OptionError
from ..ranks.deadlines import Task
from ..reports import format_bytes

MODEL, ADAPTER = "model", "adapter_model"
FILE_BYTES = 2**30
_FEWEST_FILES = 8

_DRAFT = ".deepspeed_clean-draft-"


def index_name(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Draft:
    def __init__(self, folder: Path, stem: str, sizes: Mapping[str, int]) -> None:
        """`sizes` has the bytes of each tensor, in the order in which they will come."""
        self._folder, self._stem, self._total = folder, stem, sum(sizes.values())
        if stem == MODEL and (folder / "adapter_config.json").exists():
            raise OptionError(
                f"{folder} has a PEFT adapter, which from_pretrained would apply on top. Use another folder."
            )
        self._single = f"{stem}.safetensors"
        self.files = next(filter(self._are_free, (self._split(sizes, attempt) for attempt in itertools.count(1))))
        self._flushes: list[Task[None]] = []  # The disk takes one file while the next is gathered.

    def _split(self, sizes: Mapping[str, int], attempt: int) -> dict[str, list[str]]:
        """Runs of consecutive tensors. The library would move a tensor that is larger than a file to the front."""
        is_single = self._stem == ADAPTER or self._total <= FILE_BYTES  # PEFT reads one file.
        # The disk is idle until the first file is complete, so a model of a few GiB gets smaller files.
        share = min(max(self._total // _FEWEST_FILES, FILE_BYTES // 4), FILE_BYTES)
        limit = self._total if is_single else max(share, *sizes.values())
        pattern = f"{self._stem}{{suffix}}.safetensors"
        split = huggingface_hub.split_state_dict_into_shards_factory(
            dict(sizes), get_storage_size=int, filename_pattern=pattern, max_shard_size=limit
        )
        tag = f"-v{attempt}" * (attempt > 1 and split.is_sharded)
        return {
            file.replace(self._stem, self._stem + tag, 1): names for file, names in split.filename_to_tensors.items()
        }

    def _are_free(self, files: Mapping[str, list[str]]) -> bool:
        return len(files) == 1 or not any(os.path.lexists(self._folder / file) for file in files)

    def __enter__(self) -> "Draft":
        self._folder.mkdir(parents=True, exist_ok=True)
        for abandoned in self._folder.glob(f"{_DRAFT}*"):  # Of a process that was killed.
            shutil.rmtree(abandoned, ignore_errors=True)
        if (free := shutil.disk_usage(self._folder).free) < self._total:
            raise OSError(f"they take {format_bytes(self._total)}, and {format_bytes(free)} is free")
        self.path = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=self._folder))
        return self

    def __exit__(self, *error: object) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def write(self, file: str, tensors: dict[str, torch.Tensor]) -> None:
        try:
            safetensors.torch.save_file(tensors, self.path / file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        self._flushes.append(Task(lambda: _flush(self.path / file)))

    def commit(self) -> None:
        index = self.path / index_name(self._stem)
        small = [path for path in self.path.iterdir() if path.name not in self.files]
        weight_map = {name: file for file, names in self.files.items() for name in names}
        index.write_text(json.dumps({"metadata": {"total_size": self._total}, "weight_map": weight_map}, indent=2))
        for path in (*small, index):
            _flush(path)
        for flush in self._flushes:
            flush.wait(threading.TIMEOUT_MAX / 2)
            flush.result()
        for file in self.files:
            shutil.copymode(
                index, self.path / file
            )  # safetensors makes them unreadable to others, whatever the umask.
        shards, single = ([], [self._single]) if len(self.files) == 1 else (list(self.files), [])
        order = [*shards, *(path.name for path in small), *single, *[index.name] * (self._stem == MODEL)]
        try:
            self._move_in(order)
        except KeyboardInterrupt:  # Finishing takes no time, and leaves the configuration with its own weights.
            self._move_in([name for name in order if (self.path / name).exists()])
            raise

    def _move_in(self, names: list[str]) -> None:
        for name in names:
            os.replace(self.path / name, self._folder / name)
        with contextlib.suppress(OSError):  # Not every file system can flush a folder.
            _flush(self._folder)
        earlier = re.compile(rf"{self._stem}((-v\d+)?-\d{{5}}-of-\d{{5}})?\.safetensors")
        # A single file counts before an index, so it goes first.
        for path in sorted(self._folder.iterdir(), key=lambda path: path.name != self._single):
            if earlier.fullmatch(path.name) and path.name not in self.files:
                path.unlink()
