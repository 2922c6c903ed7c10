"""What a sleeping engine refuses, and that a sleep or a wake which fails changes nothing."""

import contextlib
import os
import random
import resource
import signal
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist

import deepspeed_clean
from deepspeed_clean import DeepSpeedCleanError, DoesNotFitError, OptionError, SaveError, asleep, sleep, wake
from deepspeed_clean.distributed import hosts
from deepspeed_clean.memory import available, parked

from rig import gpu, measure
from rig.faults import at_event, raising, within
from rig.leaks import LARGE
from rig.measure import MIB
from rig.ranks import HAS_GPU, from_all
from rig.rolling_back import course, start
from rig.setups import over, two_ranks
from rig.sleeping import assert_survives_ctrl_c, files_in, folders, join_with_new_addresses, spoil_free_memory
from rig.training import Setup, batch, device


@pytest.fixture(autouse=True)
def joining():
    return join_with_new_addresses


def is_away(run):
    """All of it or none of it."""
    state = next(iter(run.engine.optimizer.optimizer.state.values()))
    tensors = [run.model.shift, run.model.passes, state["exp_avg"], state["exp_avg_sq"]]
    (answer,) = {not tensor.untyped_storage().resizable() for tensor in tensors}
    return answer


@contextlib.contextmanager
def trains_on_as_if_nothing_happened(setup, **sizes):
    alone = start(setup, **sizes)
    alone.train(1)
    expected = course(alone, 2)
    deepspeed_clean.release(alone.engine, weights="discard")
    run = start(setup, **sizes)
    run.train(1)
    yield run
    assert not is_away(run) and course(run, 2) == expected


def test_training_calls_say_to_wake_it_and_twice_is_harmless(ranks):
    forward = deepspeed.DeepSpeedEngine.forward
    with trains_on_as_if_nothing_happened(Setup(2)) as run:
        wake(run.engine)
        for folder in folders():
            assert sleep(run.engine, folder=folder).moved_bytes and not sleep(run.model, folder=folder).moved_bytes
            for call in (lambda: run.engine(batch()), lambda: run.engine.backward(run.loss), run.engine.step):
                with pytest.raises(DeepSpeedCleanError, match=r"is asleep. Call deepspeed_clean.wake\(engine\)"):
                    call()
            with pytest.raises(OptionError, match="asleep"):
                deepspeed_clean.snapshot(run.engine)
            wake(run.engine, only="weights")
            with pytest.raises(DeepSpeedCleanError, match=r"before step\(\)"):
                run.engine.step()
            wake(run.engine)
            wake(run.engine)
    assert deepspeed.DeepSpeedEngine.forward is forward


def test_a_sleeping_tensor_is_read_and_written_correctly_or_raises(ranks):
    run = Setup(1).trained()
    for folder in folders():
        view = run.model.embed.weight.detach()[3]
        expected = view.cpu().clone()
        with asleep(run.engine, folder=folder):
            spoil_free_memory()
            if HAS_GPU and folder:
                for touch in (view.cpu, view.sum, view.zero_, view.data_ptr, lambda: run.model(batch())):
                    with pytest.raises(RuntimeError, match=r"asleep in a file.*wake\(\)"):
                        touch()
                with pytest.raises(DeepSpeedCleanError, match="asleep in a file"):
                    run.engine.save_checkpoint(folder)
            else:
                assert view.cpu().equal(expected) and run.model(batch()).isfinite()
                view.mul_(2)
                expected *= 2
        assert run.model.embed.weight[3].cpu().equal(expected)


def test_a_block_wakes_only_what_it_put_to_sleep_and_also_after_an_error(ranks):
    with (
        trains_on_as_if_nothing_happened(Setup(3)) as run,
        pytest.raises(ZeroDivisionError),
        asleep(run.engine, keep="weights", folder=folders()[0]),
    ):
        with asleep(run.engine, folder=folders()[0]):
            assert is_away(run)
        with pytest.raises(DeepSpeedCleanError, match="asleep"):
            run.engine.step()
        assert run.model.shift.untyped_storage().resizable()
        raise ZeroDivisionError


def test_bad_arguments(ranks, tmp_path):
    (tmp_path / "file").touch()
    with trains_on_as_if_nothing_happened(Setup(2)) as run:
        for options in ({"keep": "wheights"}, {"keep": [1]}, {"keep": None}, {"folder": 3}, {"folder": ""}):
            with pytest.raises(OptionError, match=r"keep takes roles|folder must be"):
                sleep(run.engine, **options)
        with pytest.raises(OptionError, match="The roles are weights, master_weights"):
            wake(run.engine, only=["kv_cache"])
        with pytest.raises(OptionError, match="Expected a DeepSpeed engine"):
            sleep(None)
        with pytest.raises(SaveError, match=r"file cannot be used.*Nothing was changed"):
            sleep(run.engine, folder=tmp_path / "file")


def test_a_disk_that_fills_up(ranks, tmp_path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with trains_on_as_if_nothing_happened(Setup(2), **LARGE) as run:
        resource.setrlimit(resource.RLIMIT_FSIZE, (12 * MIB, resource.RLIM_INFINITY))  # The weights fit.
        with pytest.raises(DoesNotFitError, match=r"could not be written.*Nothing was changed") as held:
            sleep(run.engine, folder=tmp_path)
        assert held.tb and not files_in(tmp_path)


def test_too_little_host_memory(ranks):
    with trains_on_as_if_nothing_happened(Setup(2), **LARGE) as run:
        call = sleep if HAS_GPU else wake
        sleep(run.engine, folder=folders()[0]) if call is wake else None
        limits, available.host_limits = available.host_limits, lambda: {"host memory": 12 * MIB}
        with pytest.raises(DoesNotFitError, match=r"12\.0 MiB is .*Nothing was changed"):
            call(run.engine)
        assert is_away(run) == (call is wake) and not measure.registered()
        available.host_limits = limits
        wake(run.engine)


@pytest.mark.gpu
@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_device_that_is_still_full(ranks, is_foreseen):
    with trains_on_as_if_nothing_happened(Setup(2), **LARGE) as run:
        sleep(run.engine)
        level = torch.cuda.memory_reserved()
        torch.cuda.set_per_process_memory_fraction((level + 22 * MIB) / torch.cuda.mem_get_info()[1])
        if not is_foreseen:
            available.on_device = lambda _: 2**40
        with pytest.raises(DoesNotFitError, match="Nothing was changed") as held:
            wake(run.engine)
        assert held.tb and is_away(run) and torch.cuda.memory_reserved() <= level
        torch.cuda.set_per_process_memory_fraction(1.0)
        wake(run.engine)


@over(Setup(2), Setup(3))
def test_ctrl_c_at_any_point(ranks, setup):
    draw = random.Random(0)
    with trains_on_as_if_nothing_happened(setup, depth=1) as run:
        for folder in folders():
            assert_survives_ctrl_c(run, folder, is_away, draw, rounds=30)


def test_a_block_that_is_interrupted_on_its_way_in_leaves_the_engine_awake(ranks):
    with trains_on_as_if_nothing_happened(Setup(2), depth=1) as run:
        for folder in folders():
            for _ in range(2):  # The first time has other calls.
                with at_event(0, None) as seen, asleep(run.engine, folder=folder):
                    count = len(seen)
            entered, moments = 0, [count + 1 - 2**power for power in range(count.bit_length())]
            for moment in moments:
                interrupt = at_event(moment, raising(KeyboardInterrupt))
                with contextlib.suppress(KeyboardInterrupt), interrupt, asleep(run.engine, folder=folder):
                    sys.setprofile(None)
                    entered += 1
                assert not is_away(run), moment
            assert entered < len(moments) / 2


def test_a_block_does_not_wake_a_plain_model_that_was_asleep_before(ranks):
    model, folder = torch.nn.Linear(256, 256, device=device()), folders()[-1]
    storage = model.weight.untyped_storage()
    with asleep(model, folder=folder):
        with asleep(model, folder=folder):
            pass
        with pytest.raises(OptionError, match="keep takes roles"), asleep(model, keep="nothing"):
            pass
        assert not storage.resizable()
    assert storage.resizable()


def test_memory_that_is_shared_with_another_process_is_refused(ranks):
    with trains_on_as_if_nothing_happened(Setup(2)) as run:
        ForkingPickler.dumps(run.model.frozen.weight.data)
        with pytest.raises(OptionError, match=r"frozen\.weight is shared with another process"):
            sleep(run.engine, folder=folders()[0])


def test_host_memory_that_numpy_views_stays(ranks):
    run = Setup(2, offload="optimizer", pinned=False).trained(**LARGE)
    array = run.engine.optimizer.single_partition_of_fp32_groups[0].detach().numpy()
    expected = array.copy()
    with asleep(run.engine, folder=folders()[-1]) as report:
        spoil_free_memory()
        assert (array == expected).all() and "NumPy" in str(report)


UNTIDY = """
import atexit, tempfile
import deepspeed_clean
from rig import ranks, training

ranks.join(0, 1, folder := tempfile.mkdtemp(dir={folder!r}))
deepspeed_clean.patch()
runs = [training.Setup(2, offload="optimizer").trained(width=900) for _ in range(3)]
deepspeed_clean.sleep(runs[0].engine)
deepspeed_clean.sleep([run.engine for run in runs[1:]], folder=folder)
atexit.register(lambda: print(deepspeed_clean.release(runs[2].engine, weights="cpu")))
"""


def test_a_script_may_end_asleep_or_release_in_an_exit_handler(tmp_path):
    command = [sys.executable, "-c", UNTIDY.format(folder=str(tmp_path))]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "Released ZeRO-2" in done.stdout and "Traceback" not in done.stderr, done.stderr


@two_ranks
def test_a_rank_sleeps_alone_and_raises_in_time_if_its_gpu_waits_for_another(ranks):
    run = Setup(3).trained()
    if dist.get_rank() == 0:
        with within(0), asleep(run.engine, folder=folders()[0]) as report:
            assert report.moved_bytes
        if HAS_GPU:
            dist.all_reduce(torch.ones(1, device=device()), async_op=True)
            with within(1), pytest.raises(deepspeed_clean.RankError, match="still busy"):
                sleep(run.engine, timeout=1)
    from_all()
    if HAS_GPU and dist.get_rank():
        dist.all_reduce(torch.ones(1, device=device()))
    assert run.train(1)


def test_not_inside_a_backward_pass(ranks):
    run = Setup(2).trained()
    run.model.gain.register_hook(lambda _: sleep(run.engine))
    with pytest.raises(OptionError, match="a backward pass is running"):
        run.train(1)


@pytest.mark.gpu
def test_a_captured_cuda_graph_is_refused_and_someone_elses_is_not(ranks):
    ones, graph = torch.ones(4, device=device()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        twos = ones + 1
    run = Setup(0).trained()
    with asleep(run.engine):
        graph.replay()
    run.model.register_buffer("twos", twos)
    with pytest.raises(OptionError, match="twos belongs to a captured CUDA graph"):
        sleep(run.engine)
    del run.model.twos
    run.model.graph = graph
    with pytest.raises(OptionError, match="would break a captured CUDA graph"):
        sleep(run.engine)


@two_ranks
def test_waking_counts_the_ranks_on_this_host_that_still_sleep(ranks, tmp_path):
    run, rank = Setup(2, offload="optimizer").trained(**LARGE), dist.get_rank()
    sleep(run.engine, folder=tmp_path)
    needed = sum(slot.nbytes for slot in parked.slots() if slot.origin.device.type == "cpu")

    def wake_with(room):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(available, "host_limits", lambda *_: {"host memory": int(room * needed)})
            wake(run.engine)

    peers = set(hosts.other_ranks()) & set(from_all(os.getpid()))  # Other tests sleep on this machine too.
    hosts.other_ranks = lambda: tuple(peers)
    with pytest.raises(DoesNotFitError, match="Waking needs"):
        wake_with(1.5)
    for turn, room in enumerate((2.1, 1.1)):
        from_all()
        if rank == turn:
            wake_with(room)
    run.train(1)


@pytest.mark.gpu
def test_a_pool_that_sleeps_as_vllms_does_leaves_its_room_to_the_engine(ranks):
    run = Setup(2).trained(**LARGE)
    sleep(run.engine)
    gpu.add_unmapped_pool(torch.cuda.mem_get_info()[1])
    wake(run.engine)
    deepspeed_clean.snapshot(run.engine, device="device")
    run.train(1)
