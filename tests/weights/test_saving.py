"""`save_weights` leaves a complete save in its folder, the new one or the earlier one, whatever happens."""

import contextlib
import json
import os
import resource
import shutil
import signal
import stat

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from deepspeed_clean import RankError, SaveError, load_weights, save_weights
from deepspeed_clean.weights import folders

from rig import faults, measure, training
from rig.moving import assert_equal, in_files, in_small_pieces, other_weights, state
from rig.ranks import from_all
from rig.setups import over, two_ranks
from rig.training import Setup


def as_transformers_reads(folder):
    if (folder / "model.safetensors").exists():
        return safetensors.torch.load_file(folder / "model.safetensors")
    if not (folder / "model.safetensors.index.json").exists():
        return None
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: safetensors.torch.load_file(folder / file)[name] for name, file in files.items()}


@two_ranks
@over(Setup(2), Setup(3))
def test_each_save_replaces_the_one_before_and_leaves_other_files(ranks, tmp_path, setup):
    run, folder = setup.start(), tmp_path / "new" / "best [1]"
    for file_bytes, is_sharded in ((20_000, True), (20_000, True), (10**6, False), (15_000, True)):
        in_small_pieces(file=file_bytes)
        run.train(1)
        save_weights(run.engine, folder, master=True)
        expected = state(run.model, training.masters)
        assert_equal(as_transformers_reads(folder), expected)
        assert_equal(in_files(folder), expected)
        files = set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())
        assert (len(files) > 1) == is_sharded
        from_all()
        (folder / "tokenizer.json").touch()
        assert set(os.listdir(folder)) == {*files, "model.safetensors.index.json", "tokenizer.json"}
        assert len({stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}) == 1
        from_all()
    later = run.train(1)
    load_weights(run.engine, folder)
    run.steps -= 1
    assert run.train(1) == later


@pytest.mark.parametrize("sizes", [(None, 20_000), (20_000, 20_000), (10**6, 20_000), (20_000, 10**6)], ids=str)
def test_a_kill_at_any_point_leaves_the_earlier_save_or_the_new_one(ranks, tmp_path, sizes):
    """A kill leaves the folder as it is at that moment, so the folder is read at each call that changes it."""
    model, folder, seen = training.Net(), tmp_path / "save", []
    earlier, new = other_weights(torch.float32, seed=1) if sizes[0] else None, other_weights(torch.float32, seed=2)
    if earlier:
        in_small_pieces(file=sizes[0])
        load_weights(model, earlier)
        save_weights(model, folder)
    in_small_pieces(file=sizes[1])
    load_weights(model, new)

    def observed(original):
        def call(*args, **kwargs):
            original(*args, **kwargs)
            found = as_transformers_reads(folder)
            seen.append(bool(found) and found["embed.weight"].equal(new["embed.weight"]))
            assert_equal(found, new if seen[-1] else earlier)
            shutil.copytree(folder, tmp_path / f"killed{len(seen)}")

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((os, "replace"), (type(folder), "unlink"), (safetensors.torch, "save_file")):
            patch.setattr(owner, name, observed(getattr(owner, name)))
        save_weights(model, folder)
    assert seen == sorted(seen) and set(seen) == {False, True}
    for killed in tmp_path.glob("killed*"):
        save_weights(model, killed)
        assert_equal(in_files(killed), new)
        assert len(os.listdir(killed)) == len(os.listdir(folder))


@contextlib.contextmanager
def full_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@two_ranks
def test_a_full_disk_or_a_failed_rank_leaves_the_earlier_save(ranks, tmp_path):
    in_small_pieces(bucket=2**19)
    run, rank = Setup(3).trained(width=800), dist.get_rank()
    save_weights(run.engine, tmp_path)
    earlier, files = in_files(tmp_path), set(os.listdir(tmp_path))
    run.train(1)
    with faults.within(0), full_disk(), pytest.raises(RankError if rank else SaveError, match="too large"):
        save_weights(run.engine, tmp_path, timeout=100)
    for failing in (0, 1):
        fault = faults.at_all_gather(5 * (rank == failing), faults.raising(KeyboardInterrupt))
        with faults.within(0), fault, pytest.raises(KeyboardInterrupt if rank == failing else RankError):
            save_weights(run.engine, tmp_path, timeout=100)
    with pytest.raises(RankError if rank else SaveError, match="exists"):
        save_weights(run.engine, tmp_path / "model.safetensors.index.json")
    from_all()
    assert set(os.listdir(tmp_path)) == files
    assert_equal(in_files(tmp_path), earlier)
    run.train(1)


@pytest.mark.parametrize(("mib", "files"), [(1000, 1), (2000, 8), (20_000, 20)])
def test_how_many_files_a_model_gets(tmp_path, mib, files):
    assert len(folders.model_files(tmp_path, {str(n): measure.MIB for n in range(mib)})) == files


@two_ranks
def test_the_writer_holds_one_file_at_a_time_and_the_others_none(ranks, tmp_path):
    in_small_pieces(bucket=2**20, file=8 * 2**20)
    run, levels = Setup(3, optimizer="none").start(width=512, depth=128), []
    save_weights(run.engine, tmp_path / "first")  # NCCL connects, and CUDA loads kernels.
    start, write = measure.settled(), folders.Draft.write
    # On a GPU, the copy loop's staging slots come on top.
    folders.Draft.write = lambda *args: (levels.append(measure.level() - measure.registered()), write(*args))
    save_weights(run.engine, tmp_path)
    assert len(levels) > 7 if dist.get_rank() == 0 else not levels
    assert max(levels, default=start) - start < 14 * measure.MIB
