"""When a teardown says that the weights fit, they do: an out-of-memory kill would take them with it."""

import os
import types

import psutil
import pytest
import torch
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanWarning, DoesNotFitError
from deepspeed_clean.memory import packing, room
from deepspeed_clean.ranks import gather
from deepspeed_clean.teardown import fit

from support import measure
from support.measure import MIB
from support.setups import two_ranks
from support.training import Setup, assert_weights, device, weights

SIZE = {"width": 1024, "depth": 7}  # 16 MiB in 16 bits.


def pretend_available(nbytes):
    psutil.virtual_memory = lambda: types.SimpleNamespace(available=nbytes)


def demand(machine="a", needed=60, freed=0, sharers=1, limit="host memory"):
    return fit.Demand(
        needed={"host": needed, "device": 0},
        freed={"host": freed, "device": 0},
        room={"host": 10**6, "device": 0},
        device="cpu",
        machine=machine,
        hostname="the same in every container",
        limits={limit: (100, sharers)} if needed else {},
    )


@pytest.mark.parametrize(
    ("demands", "fits"),
    [
        ([demand()], True),
        ([demand(), demand()], False),
        ([demand(), demand(machine="b")], True),
        ([demand(limit="cgroup 1"), demand(limit="cgroup 2")], True),
        ([demand(freed=10), demand(freed=10)], True),
        ([demand(), demand(needed=0)], True),
        ([demand(sharers=2)], False),
        ([demand(needed=40, sharers=4), demand(needed=40, sharers=4)], False),
        ([demand(freed=60, sharers=8)], True),
    ],
)
def test_fitting_counts_every_rank_under_a_limit(demands, fits):
    assert (fit.shortage(demands) is None) == fits


@two_ranks
def test_a_rank_outside_the_engines_group_counts_whatever_the_launcher_says(ranks):
    """Widening at stage 0 involves no other rank, and yet each will do it."""
    os.environ.update(LOCAL_WORLD_SIZE="1", SLURM_NTASKS_PER_NODE="1")
    run = Setup(0, optimizer="none").trained(**SIZE)
    pretend_available(50 * MIB)
    with pytest.raises(DoesNotFitError, match=r"need 6\d\.\d MiB of host memory for 2 rank"):
        deepspeed_clean.release(run.engine, weights="cpu", master=True)
    dist.barrier()


def test_a_launcher_that_overstates_the_ranks_here_is_not_believed(ranks):
    os.environ.update(LOCAL_WORLD_SIZE="8")
    run = Setup(0, optimizer="none").trained(**SIZE)
    pretend_available(50 * MIB)
    assert deepspeed_clean.release(run.engine, weights="cpu", master=True).weights_bytes > 32 * MIB


@two_ranks
def test_wider_shards_must_fit_too(ranks):
    run = Setup(3, offload="param", pinned=False, optimizer="none").trained(**SIZE)
    trained = weights(run.model)
    pretend_available(8 * MIB)
    for mode in ("sharded", "auto"):
        with pytest.raises(DoesNotFitError, match="Nothing was changed"):
            deepspeed_clean.release(run.engine, weights=mode, master=True)

    pretend_available(40 * MIB)
    with pytest.warns(DeepSpeedCleanWarning, match="stay sharded"):
        deepspeed_clean.release(run.engine, master=True)

    pretend_available(2**40)
    deepspeed_clean.release(run.model)
    assert_weights(run.model, {name: weight.float() for name, weight in trained.items()})


@two_ranks
def test_memory_that_was_counted_on_and_not_freed_is_missed_by_all_ranks_together(ranks):
    run = Setup(3, offload="optimizer", pinned=False).trained(**SIZE)
    trained = weights(run.model)
    pretend_available(25 * MIB)  # As if freeing the optimizer gained nothing: enough for one rank.
    with pytest.raises(deepspeed_clean.TeardownError, match=r"After the engine was freed.*for 2 rank"):
        deepspeed_clean.release(run.engine, weights="cpu")
    deepspeed_clean.release(run.model, weights="rank0")
    if dist.get_rank() == 0:
        assert_weights(run.model, trained)


@pytest.mark.gpu
@two_ranks
def test_the_pinned_cache_is_emptied_before_the_gather(ranks):
    run = Setup(3, offload="optimizer").trained(**SIZE)
    before, during, original = measure.pinned(), [], gather.Gather.run
    gather.Gather.run = lambda *args: (during.append(measure.pinned()), original(*args))
    deepspeed_clean.release(run.engine, weights="cpu")
    assert before > 16 * MIB and during[0] < MIB


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/step/memory.current": "100",
                "job/memory.max": "1000",
                "job/memory.current": "900",
                "job/memory.stat": "anon 600\ninactive_file 200\nactive_file 100",
            },
            [400],
        ),
        ("0::/a", {"a/memory.max": "max", "a/memory.high": "500", "a/memory.current": "100"}, [400]),
        ("0::/a", {"a/memory.max": "1000", "a/memory.high": "500", "a/memory.current": "600"}, [0]),
        (
            "5:cpu,cpuacct:/other\n4:memory:/docker/unseen",
            {
                "memory/memory.limit_in_bytes": "500",
                "memory/memory.usage_in_bytes": "450",
                "memory/memory.stat": "total_inactive_file 25",
            },
            [75],
        ),
        ("0::/", {}, []),
    ],
    ids=["v2 with a limit on the parent", "memory.high", "above memory.high", "v1 in a container", "no limit"],
)
def test_room_under_a_cgroup_limit(tmp_path, membership, files, expected):
    write(tmp_path, {"cgroup": membership} | {f"fs/cgroup/{name}": text for name, text in files.items()})
    assert [left for _, left in room.cgroup_rooms(tmp_path, tmp_path)] == expected


@pytest.mark.parametrize(
    ("allowed", "policy", "kib"),
    [
        ("0-2", "default", []),
        ("0-2", "prefer:1", []),
        ("0-2", "bind:0-2", []),
        ("0-2", "bind:1", [220]),
        ("0-2", "bind=static:0,2", [440]),
        ("0-1", "default", [330]),
        ("0-1", "bind:1-2", [220]),
    ],
)
def test_room_under_a_numa_binding(tmp_path, allowed, policy, kib):
    files = {"status": f"Mems_allowed_list:\t{allowed}", "numa_maps": f"5625e880a000 {policy} file=/bin/python N0=2"}
    files["devices/system/node/has_memory"] = "0-2"
    for node in range(3):
        sizes = {"MemTotal": 9000, "MemFree": 100, "Inactive(file)": 10, "Inactive(anon)": 500}
        lines = (f"Node {node} {name}:   {size * (node + 1)} kB" for name, size in sizes.items())
        files[f"devices/system/node/node{node}/meminfo"] = "\n".join(lines)
    write(tmp_path, files)
    assert [left / 1024 for _, left in room.numa_rooms(tmp_path, tmp_path)] == kib


def test_only_segments_that_moving_would_free_are_repacked():
    def segment(pool, *used):
        blocks = [{"address": address, "state": "active_allocated"} for address in used]
        return {"segment_pool_id": pool, "total_size": 100, "active_size": 10 * len(used), "blocks": blocks}

    segments = [segment((0, 0)), segment((0, 1), 1), segment((0, 0), 2), segment((0, 0), 3, 4)]
    assert packing._alone_in_gappy_segments(segments, {1, 2, 3}) == ([2], 90)


@pytest.mark.gpu
def test_weights_in_a_private_pool_stay_where_they_are(ranks):
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensors = [torch.ones(2 * MIB, dtype=torch.uint8, device=device()) for _ in range(40)]
    tensors = tensors[::10]
    addresses = [tensor.data_ptr() for tensor in tensors]
    packing.close_gaps(tensors, device(), 2**40)
    assert [tensor.data_ptr() for tensor in tensors] == addresses
