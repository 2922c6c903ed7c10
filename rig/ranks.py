"""Runs a function on fresh ranks. They are forked from a server that has done the slow imports once."""

import faulthandler
import gc
import importlib.metadata
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import sysconfig
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version

HAS_GPU = torch.cuda.is_available()
BACKEND = "nccl" if HAS_GPU else "gloo"
SECONDS = int(os.environ.get("SECONDS_PER_TEST", 600))

os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
# Otherwise the server's imports start the CUDA driver. DeepSpeed 0.20 sets this too, and 0.18 does not.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# With AVX512 or AMX, oneDNN computes in 16 bits and caches a kernel for each shape, which looks like a leak.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])

_side_store = None
_context = multiprocessing.get_context("forkserver")
_DEEPSPEED = [
    "deepspeed",
    # The first engine imports these. The server passes over any that a release lacks.
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed_clean.recovery",
    "deepspeed_clean.scoping",
    "deepspeed_clean.sleeping",
    "deepspeed_clean.snapshots",
    "deepspeed_clean.weights",
    "deepspeed_clean.watching",
]
_IF_IN_USE = {"hypothesis": [], "lightning": []}
# The CUDA driver does not survive a fork. Importing PEFT starts it, and so may DeepSpeed before 0.20.
if not HAS_GPU:
    _IF_IN_USE["transformers"] = ["peft", "transformers.models.llama.modeling_llama", "transformers.trainer"]
    _IF_IN_USE["trl"] = ["trl.trainer.dpo_trainer"]
_IS_FORK_SAFE = not HAS_GPU or Version(importlib.metadata.version("deepspeed")) >= Version("0.20")


def _preloaded():
    """A framework takes seconds to import, so the server has only those that this process has needed."""
    frameworks = [name for top, more in _IF_IN_USE.items() if top in sys.modules for name in (top, *more)]
    shortcuts = ["rig.cpu_info"] * ("PYTEST_CURRENT_TEST" in os.environ)  # A benchmark pays what users pay.
    return [*shortcuts, "pytest", "torch", "torch._inductor.compile_fx", *[*_DEEPSPEED, *frameworks] * _IS_FORK_SAFE]


def run(function, *args, ranks=1, joining=None, **kwargs):
    """Returns what the function returned on each rank. Fails if it raised, crashed or hung on any.

    `joining` is called in place of `join`.
    """
    multiprocessing.set_forkserver_preload(_preloaded())
    with tempfile.TemporaryDirectory() as folder:
        pipes = [_context.Pipe(duplex=False) for _ in range(ranks)]
        processes = [
            _context.Process(target=_main, args=(joining or join, rank, ranks, folder, sender, function, args, kwargs))
            for rank, (_, sender) in enumerate(pipes)
        ]
        for process, (_, sender) in zip(processes, pipes, strict=True):
            process.start()
            sender.close()
        try:
            return _collect([receiver for receiver, _ in pipes])
        except BaseException:
            for log in sorted(Path(folder).glob("*.log")):
                print(f"--- rank {log.stem} ---\n{log.read_text(errors='replace')}")
            raise
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(receivers):
    results, deadline = {}, time.monotonic() + SECONDS
    while len(results) < len(receivers):
        waiting = [receiver for rank, receiver in enumerate(receivers) if rank not in results]
        ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        if not ready:
            pytest.fail("a rank hung", pytrace=False)
        rank = receivers.index(ready[0])
        try:
            outcome, results[rank] = ready[0].recv()
        except EOFError:
            outcome, results[rank] = "failed", "the process died"
        if outcome == "skipped":
            pytest.skip(results[rank])
        if outcome == "failed":
            pytest.fail(f"rank {rank}: {results[rank]}", pytrace=False)
    return [results[rank] for rank in range(len(receivers))]


def _main(joining, rank, world, folder, sender, function, args, kwargs):
    log = os.open(Path(folder, f"{rank}.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    tempfile.tempdir = folder  # What the function leaves there goes with it.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS - 5)
    try:
        joining(rank, world, folder)
        result = "passed", function(*args, **kwargs)
    except pytest.skip.Exception as skip:
        result = "skipped", str(skip)
    except BaseException as error:  # noqa: BLE001 - the parent reports it
        result = "failed", _describe(error)
    if "coverage" in sys.modules and (measuring := sys.modules["coverage"].Coverage.current()):
        measuring.save()  # A rank is killed, and runs no exit handler.
    sys.stdout.flush()
    sender.send(result)
    time.sleep(SECONDS)  # The other ranks may still need this one; the parent ends it.


def join(rank, world, folder, backend=BACKEND, store=None):
    global _side_store
    _side_store = dist.FileStore(f"{folder}/side", -1), rank, world
    shared_gpu = HAS_GPU and torch.cuda.device_count() < world
    local_rank = 0 if shared_gpu else rank
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    if shared_gpu:
        share_the_gpu(rank)
    if HAS_GPU:
        torch.cuda.set_device(local_rank)
    else:
        _allow_fp16()
    store = store or dist.FileStore(f"{folder}/store", world)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timedelta(seconds=SECONDS))

    import deepspeed

    # This optional all-reduce takes a minute to compile, and leaves a large file in /dev/shm for each rank.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    if os.environ.get("GC_FREEZE") != "0":
        gc.freeze()  # Collections, of which DeepSpeed runs many, then skip the imported modules.
    deepspeed.init_distributed(backend if backend in ("gloo", "nccl") else BACKEND)
    torch.set_printoptions(threshold=8, edgeitems=1)  # ZeRO-3 formats whole parameters for messages that it drops.


def share_the_gpu(rank):
    """NCCL refuses two ranks on one GPU only if it believes that they are on one host."""
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")


def from_all(value=None):
    """Needs every rank. Each rank's JSON value, by a way that no broken process group or store affects."""
    store, rank, world = _side_store
    number = store.add(f"count/{rank}", 1)
    store.set(f"{number}/{rank}", json.dumps(value))
    keys = [f"{number}/{each}" for each in range(world)]
    while not store.check(keys):
        time.sleep(0.002)
    return [json.loads(store.get(key)) for key in keys]


def join_again():
    """Needs every rank. A new world, after `destroy_process_group()`."""
    _, rank, world = _side_store
    path = from_all(tempfile.mktemp())[0]
    dist.init_process_group(BACKEND, store=dist.FileStore(path, world), rank=rank, world_size=world)


def _allow_fp16():
    """PyTorch computes in fp16 on any CPU. DeepSpeed allows that only where PyTorch reports fast instructions."""
    import torch._inductor.compile_fx  # It would trip over the replacement below.

    def supported():
        return True

    supported.default = torch.ops.mkldnn._is_mkldnn_fp16_supported.default
    torch.ops.mkldnn._is_mkldnn_fp16_supported = supported


def _describe(error):
    """The traceback, with the simple locals of its last frame in place of pytest's rewritten assertions."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    simple = {name: value for name, value in frame.f_locals.items() if isinstance(value, (bool, int, float, str))}
    return f"{''.join(traceback.format_exception(error, limit=-8))}locals: {repr(simple)[:1000]}"


def call(function, arguments):
    function(**arguments)
