"""Host buffers: their size, their pages, their lifetime, and what bad conditions do to them."""

import ctypes
import os
import re
import resource
import time
from pathlib import Path

import psutil
import pytest
import torch

from deepspeed_clean import DoesNotFitError
from deepspeed_clean._compat import accelerator
from deepspeed_clean.memory import available, host_buffer, pages

from rig import measure
from rig.measure import MIB
from rig.ranks import HAS_GPU

SIZE = 65 * MIB + 1  # PyTorch would pin 128 MiB.
PR_SET_THP_DISABLE = 41


def on_huge_pages():
    return 1024 * int(re.search(r"AnonHugePages: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])


def assert_lives_as_long_as_its_last_view():
    host_buffer.allocate(SIZE)[-9:].fill_(7).data.is_pinned()  # It loads what loads on first use.
    start = measure.rss()
    buffer = host_buffer.allocate(SIZE)
    assert (len(buffer), buffer.data_ptr() % pages.HUGE_PAGE, buffer.is_pinned()) == (SIZE, 0, HAS_GPU)
    assert SIZE <= measure.rss() - start + MIB < SIZE + 5 * MIB
    view = buffer[-9:].fill_(7).data
    del buffer
    assert view.tolist() == [7] * 9 and measure.rss() - start > SIZE - MIB
    del view
    assert measure.rss() - start < 4 * MIB


@pytest.mark.parametrize("condition", ["none", "no huge pages", "low ulimit -l", "one core", "old kernel"])
def test_it_has_the_exact_size_and_goes_with_its_last_view(ranks, condition):
    {
        "none": lambda: None,
        "no huge pages": lambda: ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0),
        "low ulimit -l": lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 4096)),
        "one core": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]),
        "old kernel": lambda: setattr(pages, "_MADV_POPULATE_WRITE", 999),
    }[condition]()
    assert_lives_as_long_as_its_last_view()


def test_it_lies_on_huge_pages(ranks):
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[never]" in setting.read_text():
        pytest.skip("this kernel gives no huge pages")
    start = on_huge_pages()
    buffer = host_buffer.allocate(SIZE)
    assert on_huge_pages() - start >= len(buffer) // 2


def test_memory_that_is_not_there_is_refused(ranks):
    with pytest.raises(DoesNotFitError, match=r"needs [\d.,]+ GiB of host memory.* is available"):
        host_buffer.allocate(psutil.virtual_memory().total - 64 * MIB)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 512 * MIB, resource.RLIM_INFINITY))
    with pytest.raises(DoesNotFitError, match=r"1\.0 GiB could not be mapped"):
        host_buffer.allocate(1024 * MIB)


def test_memory_that_another_process_takes_meanwhile_is_refused_and_what_was_taken_is_returned(ranks):
    host_buffer._BETWEEN_CHECKS, rooms = 32 * MIB, iter([SIZE, MIB])
    available.host_limits = lambda: {"host memory": next(rooms)}
    start = measure.rss()
    with pytest.raises(DoesNotFitError, match=r"needs 33\.0 MiB .* 1\.0 MiB is available") as held:
        host_buffer.allocate(SIZE)
    assert held.tb and measure.rss() - start < 8 * MIB


@pytest.mark.gpu
def test_it_stays_until_a_copy_on_another_stream_has_ended(ranks):
    buffer, target = host_buffer.allocate(SIZE).fill_(3), torch.zeros(SIZE, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        target.copy_(buffer, non_blocking=True)
    with host_buffer.freed_in_background():
        del buffer
    time.sleep(0.1)
    assert measure.registered() >= SIZE
    host_buffer.finish_freeing(60)
    assert not measure.registered() and (target == 3).all()


@pytest.mark.gpu
def test_a_refused_registration_leaves_no_cuda_error(ranks):
    host_buffer._PORTABLE_AND_MAPPED = 0xFFFF
    assert not host_buffer.allocate(SIZE).is_pinned()
    assert torch.ones(3, device="cuda").sum().item() == 3


@pytest.mark.gpu
def test_dropping_it_does_not_ruin_a_capture(ranks):
    buffer, ones, graph = host_buffer.allocate(SIZE), torch.ones(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del buffer
        twos = ones + 1
    graph.replay()
    host_buffer.finish_freeing(60)
    assert twos.tolist() == [2] * 3 and not measure.registered()


def test_a_forked_worker_does_not_get_it_and_cannot_free_it(ranks):
    if not HAS_GPU:
        host_buffer.can_pin, accelerator.register = lambda: True, lambda *_: True
        accelerator.when_idle, accelerator.unregister = lambda _, action: action(), lambda _: None
    held = [host_buffer.allocate(SIZE).fill_(5)]
    if not (child := os.fork()):
        inherited = measure.registered()
        held.clear()
        os._exit(bool(inherited or host_buffer._unused or host_buffer._freeing))
    assert os.waitpid(child, 0)[1] == 0
    assert measure.registered() >= SIZE and (held[0] == 5).all()


@pytest.mark.gpu
def test_its_pages_are_touched_from_the_gpus_node(ranks, tmp_path):
    gpu, cores = torch.cuda.get_device_properties(0), sorted(os.sched_getaffinity(0))
    folder = tmp_path / f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    assert (pages._PCI_DEVICES / folder.name / "local_cpulist").exists()
    folder.mkdir()
    pages._PCI_DEVICES = tmp_path
    for near, expected in ((f"{cores[-1]},4000-4003\n", {cores[-1]}), ("4000-4003\n", set(cores))):
        (folder / "local_cpulist").write_text(near)
        with pages.Workers() as workers:
            assert workers.submit(os.sched_getaffinity, 0).result() == expected
    assert os.sched_getaffinity(0) == set(cores)
