"""A cause of growth as the watch keeps it, and what to do about each."""

from dataclasses import dataclass
from enum import Enum

from ...reports import Phase, Verdict


class Kind(Enum):
    """A verdict, and the advice that fits. A kind that is "steady" gets only a note."""

    TENSORS = (
        "live-tensors",
        "Tensors of earlier steps are still referred to. Keep numbers (.item()) or copies on disk, or bound the "
        "container.",
    )
    GRAPHS = (
        "live-tensors",
        "This keeps the autograd graphs of earlier steps. Add or store loss.detach() or loss.item() instead.",
    )
    GROWING_TENSOR = (
        "live-tensors",
        "This tensor is replaced by a larger one as training goes on, as torch.cat does. Reduce it or write it out.",
    )
    NATIVE_TENSORS = (
        "live-tensors",
        "No Python object refers to this GPU memory, so C++ code holds it. Run the loop after "
        "torch.cuda.memory._record_memory_history() to see where it is allocated.",
    )
    GARBAGE = (
        "garbage-cycles",
        "Reference cycles hold tensors until Python's collector runs, and it is off or too slow. Break the cycle, "
        "call gc.collect() every few steps, or pass remedy=True.",
    )
    FRAGMENTATION = (
        "fragmentation",
        "This is no leak: PyTorch's cache keeps blocks that were cut for other sizes. Pass remedy=True, set "
        "PYTORCH_ALLOC_CONF=expandable_segments:True, or pad batches to a few lengths.",
    )
    GATHERED = (
        "gathered-parameters",
        "These ZeRO-3 parameters are whole when a forward pass starts. If your code gathers them, do so in a "
        "`with GatheredParameters(...)` block and leave it. Older releases of DeepSpeed also leave frozen ones "
        "behind in backward. remedy=True partitions them again.",
    )
    PINNED_CACHE = (
        "pinned-cache",
        "This is no leak: PyTorch keeps freed pinned blocks, for each power of two in size. Pad batches to a few "
        "lengths, or turn off pin_memory in the data loader.",
    )
    HEAP = (
        "host-heap",
        "Host memory that is in no tensor is growing. Bound the container, if one is named; otherwise a heap "
        "profiler such as memray will show the native code that allocates it.",
    )
    HEAP_GAPS = (
        "host-heap",
        "Resident memory grows, though malloc has handed out no more. Either its free pages lie between blocks in "
        "use, which remedy=True or MALLOC_MMAP_THRESHOLD_=65536 cures, or native code maps memory by itself.",
    )
    SHAPE_CACHE = (
        "steady",
        "Host memory grows with each new shape of batch, as cuDNN and oneDNN keep a plan for each. Pad batches to a "
        "few lengths, or call torch.backends.cuda.enable_cudnn_sdp(False). On a CPU, set LRU_CACHE_CAPACITY=16 and "
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY=16.",
    )
    PAGE_CACHE = (
        "page-cache",
        "This is no leak: the kernel caches the files that the process reads, maps or writes, and drops them when "
        "memory is needed. Containers count it as usage. Files in /dev/shm or on another tmpfs are never dropped.",
    )


@dataclass
class Cause:
    kind: Kind
    per_step: float  # Bytes.
    on_gpu: bool = False
    phase: Phase | None = None
    holder: str | None = None
    nbytes: int | None = None  # None for steady growth, whose size follows from its rate.
    since: int = 0
    found_at: int = 0
    # For steady growth: the counter that shows it, that counter's rate, and the length of the windows.
    trace: tuple[str, float, int] | None = None

    @property
    def verdict(self) -> Verdict:
        return self.kind.value[0]

    @property
    def advice(self) -> str:
        return self.kind.value[1]

    @property
    def key(self) -> tuple[Verdict, str | None]:
        """Return a key that is the same when a cause is found again, and for one holder's tensors and graphs."""
        return self.verdict, None if self.kind in (Kind.GARBAGE, Kind.GATHERED) else self.holder
