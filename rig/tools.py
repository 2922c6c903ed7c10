"""Measuring the examples that train with another package, three times in one process."""

import contextlib
import ctypes
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import deepspeed_clean

from . import hugging_face as hf
from . import measure, ranks, stores
from .examples import EXAMPLES, output_of
from .training import weights, work_around_gloo

RATES = ("0.0001", "0.0003", "0.001")
EXAMPLE_OF = {
    "llamafactory": "llama_factory_runs.py",
    "swift": "ms_swift_runs.py",
    "sentence_transformers": "sentence_transformers_runs.py",
}
RAY = "ray_tune_actors.py"

_CLONE_NEWNET = 0x40000000


def as_a_launcher_would(rank, world, folder):
    """A `joining` that leaves it to the tool to make the process group."""
    ranks.join(rank, world, folder)
    port = ranks.from_all(stores.reserve_port())[0]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, **stores.NO_LOOKUPS)
    torch.distributed.destroy_process_group()
    sys.modules["deepspeed.comm.comm"].cdb = None


def save_base(folder):
    if os.environ.get("RANK", "0") == "0":
        for part in (hf.llama(), hf.tokenizer()):
            part.save_pretrained(folder)
    return folder


@contextlib.contextmanager
def observed(levels, release=deepspeed_clean.release):
    """Each training writes down its weights as it ends, and each release adds the MiB in use to `levels`."""
    work_around_gloo()
    loop = transformers.Trainer._inner_training_loop

    def train(trainer, batch_size=None, *args, **kwargs):
        result = loop(trainer, batch_size, *args, **kwargs)
        torch.save(weights(trainer.model), Path(trainer.args.output_dir, f"trained-{os.environ['RANK']}.pt"))
        return result

    def release_and_measure(*args, **kwargs):
        report = release(*args, **kwargs)
        levels.append(measure.settled() / measure.MIB)
        return report

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.Trainer, "_inner_training_loop", train)
        patch.setattr(deepspeed_clean, "release", release_and_measure, raising=False)
        yield


def saved_weights(folder):
    """What each run saved, which must be what it had trained, and differ from the other runs'."""
    found = []
    for rate in RATES:
        (path,) = Path(folder, rate).rglob("model.safetensors")
        saved, trained = safetensors.torch.load_file(path), torch.load(Path(folder, rate, "trained-0.pt"))
        assert len(saved) == len(trained)
        for name, weight in saved.items():
            (match,) = [value for key, value in trained.items() if f".{key}".endswith(f".{name}")]
            assert torch.equal(weight, match), name
        assert not any(is_same(saved, earlier) for earlier in found)
        found.append(saved)
    return found


def is_same(first, second):
    return all(torch.equal(weight, second[name]) for name, weight in first.items())


def growth(levels):
    """MiB per released run, and for the last, which was not released."""
    *released, unreleased = levels
    return (released[-1] - released[0]) / (len(released) - 1), unreleased - released[-1]


def levels_of(example, stage, folder):
    """Needs every rank. MiB in use after each of six released runs, and after one more that is not released."""
    base, levels = save_base(folder / "base"), []
    ranks.from_all()
    for name in ("first", "again"):
        with observed(levels):
            output_of(example, folder / name, "--model", base, "--stage", stage)
        ranks.from_all()

    def keep_the_engine(*args, **kwargs):
        levels.append(measure.settled() / measure.MIB)
        raise SystemExit

    with observed([], keep_the_engine), pytest.raises(SystemExit):
        output_of(example, folder / "unreleased", "--model", base, "--stage", stage)
    return levels[1:]  # An example's first save can follow its first release.


def apart_from_the_network(*_):
    """A `joining` for Ray, which opens several ports. Where it may, it makes a network with only a loopback."""
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def _measured_trial(config):
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    trial = runpy.run_path(str(EXAMPLES / RAY))["trial"]
    with observed([]):
        result = trial(config)
    levels = [measure.settled() / measure.MIB]
    if str(config["rate"]) == RATES[-1]:
        with observed([], lambda: None):
            trial(config | {"output": f"{config['output']}/unreleased"})
        levels.append(measure.settled() / measure.MIB)
    return result | {"levels": json.dumps(levels), "process": os.getpid()}


def levels_with_ray(stage, folder):
    """MiB in use in the actor after each of three trials, and after one more that is not released."""
    import ray

    os.environ.update(RAY_USAGE_STATS_ENABLED="0", PYTHONPATH=str(EXAMPLES.parent))
    ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
    try:
        search, base = runpy.run_path(str(EXAMPLES / RAY))["search"], str(save_base(folder / "base"))
        results = [each.metrics for each in search(_measured_trial, output=str(folder), model=base, stage=stage)]
    finally:
        ray.shutdown()
    assert len(results) == 3 and len({result["process"] for result in results}) == 1
    return [level for result in results for level in json.loads(result["levels"])]
