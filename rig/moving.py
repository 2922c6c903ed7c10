"""What the tests and benchmarks of `iter_weights`, `save_weights` and `load_weights` share."""

import threading
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import deepspeed_clean
from deepspeed_clean.weights import folders, stream

from . import measure, training


class Scaled(nn.Module):
    """Only its extra state leads to its scale."""

    class Box:
        __slots__ = ("value",)

    def __init__(self):
        super().__init__()
        self.box = self.Box()
        self.scale = 1.0

    scale = property(lambda self: self.box.value, lambda self, value: setattr(self.box, "value", value))

    def forward(self, x):
        return x * self.scale

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


def in_small_pieces(bucket=12_000, file=20_000):
    """So that a small model takes many buckets and files, and some tensors are larger than either."""
    stream.BUCKET_BYTES = stream._LARGEST_MESSAGE_ON_DEVICE = bucket
    folders.FILE_BYTES = file


def streamed(thing, **options):
    return dict(deepspeed_clean.iter_weights(thing, device="cpu", **options))


def state(model, read=training.weights):
    """Needs every rank. The rig's `Net`, read in DeepSpeed's own way, with its persistent buffer."""
    dtype = torch.float32 if read is training.masters else model.shift.dtype
    return read(model) | {"shift": model.shift.to("cpu", dtype, copy=True)}


def other_weights(dtype=torch.bfloat16, seed=7, **sizes):
    torch.manual_seed(seed)
    model = training.Net(**sizes)
    return {name: (tensor + 0.01).to(dtype) for name, tensor in model.state_dict().items() if name != "head.weight"}


def assert_equal(found, expected):
    if isinstance(found, dict) and "shift" in found:  # Only older releases of DeepSpeed cast buffers.
        found, expected = (each | {"shift": each["shift"].bfloat16()} for each in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def in_files(folder):
    """Every tensor of every file there, read without this package."""
    return {
        name: t for path in Path(folder).glob("*.safetensors") for name, t in safetensors.torch.load_file(path).items()
    }


def peak_of_streaming(layers):
    """MiB streamed, and the peak and what is left above the level before. Another thread samples the level."""
    model = nn.Sequential(*(nn.utils.skip_init(nn.Linear, 1430, 1430, dtype=torch.bfloat16) for _ in range(layers)))
    engine = training.Setup(3, optimizer="none").start(model).engine
    start, levels, done = measure.settled(), [], threading.Event()

    def sample():
        while not done.wait(0.0005):
            levels.append(measure.level())

    thread = threading.Thread(target=sample)
    thread.start()
    total = sum(tensor.nbytes for _, tensor in deepspeed_clean.iter_weights(engine, device="cpu"))
    done.set()
    thread.join()
    left = measure.settled() - start
    deepspeed_clean.release(engine, weights="discard")
    return total / measure.MIB, (max(levels) - start) / measure.MIB, left / measure.MIB
