"""The room under cgroup limits and NUMA bindings, read from files as the kernel writes them."""

import pytest

from deepspeed_clean.memory import available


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
        (
            "4:memory:/",
            {
                "memory/memory.limit_in_bytes": "9223372036854771712",
                "memory/memory.usage_in_bytes": "450",
                "memory/memory.stat": "hierarchical_memory_limit 500",
            },
            [50],
        ),
        ("0::/", {}, []),
    ],
    ids=["v2 with a limit on the parent", "memory.high", "above it", "v1 in a container", "v1 in a pod", "no limit"],
)
def test_room_under_a_cgroup_limit(tmp_path, membership, files, expected):
    write(tmp_path, {"cgroup": membership} | {f"fs/cgroup/{name}": text for name, text in files.items()})
    assert [left for _, left in available.cgroup_rooms(tmp_path, tmp_path)] == expected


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
    assert [left / 1024 for _, left in available.numa_rooms(tmp_path, tmp_path)] == kib
