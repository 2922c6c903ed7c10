"""`deepspeed-clean run`, alone and under each launcher."""

import json
import os
import signal
import subprocess
import sys

import pytest

from rig.ranks import HAS_GPU
from rig.stores import reserve_port

ECHO = """
import json, sys
print(json.dumps([sys.argv, __name__, sys.path[0], "torch" in sys.modules]))
sys.exit(7)
"""

# It knows nothing of the package, and finds out by itself whether its engines are freed.
TRAIN = """
import gc, json, os, pathlib, sys, weakref
import deepspeed, torch

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

def trial():
    model = torch.nn.Linear(8, 8)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 100}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(torch.ones(1, 8, device=engine.device)).sum())
    return weakref.ref(optimizer)

optimizer = trial()
gc.collect()
pathlib.Path(os.environ["RANK"] + ".json").write_text(json.dumps([optimizer() is None, sys.argv[1:]]))
torch.distributed.barrier()
os._exit(int(sys.argv[-1]))
"""


def start(folder, *command, **variables):
    environment = os.environ | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


def run(folder, *words, **variables):
    return start(folder, sys.executable, "-m", "deepspeed_clean", "run", *words, **variables)


@pytest.mark.parametrize("target", [["echo.py"], ["-m", "echo"]], ids=["script", "module"])
def test_a_script_sees_what_python_would_show_it(tmp_path, target):
    (tmp_path / "echo.py").write_text(ECHO)
    words = [*target, "--help", "two words", "--", "-m", "", "--local_rank=3"]

    ours, plain = run(tmp_path, *words), start(tmp_path, sys.executable, *words)

    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")
    assert json.loads(ours.stdout)[-1] is False


@pytest.mark.parametrize(
    ("source", "status"),
    [("1 / 0", 1), ("exit('why')", 1), ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM), ("pass", 0)],
)
def test_the_exit_status_and_the_traceback_are_the_scripts_own(tmp_path, source, status):
    (tmp_path / "script.py").write_text(source)
    done = run(tmp_path, "script.py")
    assert (done.returncode, done.stderr) == (status, start(tmp_path, sys.executable, "script.py").stderr)


def test_a_missing_script_is_explained(tmp_path):
    done = run(tmp_path, "missing.py")
    assert (done.returncode, done.stderr) == (
        2,
        "deepspeed-clean: there is no script or program called 'missing.py'.\n",
    )
    assert "SCRIPT" in run(tmp_path).stderr


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    (tmp_path / "script.py").write_text("import sitecustomize; print(sitecustomize.mine)")
    assert run(tmp_path, "script.py", PYTHONPATH=str(tmp_path)).stdout == "True\n"


@pytest.mark.parametrize(
    "first", ["from deepspeed_clean import release", "import deepspeed_clean.callbacks.transformers"]
)
@pytest.mark.sample(1)
def test_a_script_may_use_the_package_too(tmp_path, first):
    source = f"{first}; import deepspeed; print(deepspeed.DeepSpeedEngine.destroy.__code__)"
    (tmp_path / "script.py").write_text(source)
    assert "deepspeed_clean" in run(tmp_path, "script.py").stdout


def test_a_fix_can_be_skipped(tmp_path):
    source = (
        "import deepspeed; print(deepspeed.DeepSpeedEngine.destroy.__code__, deepspeed.zero.Init.__init__.__code__)"
    )
    (tmp_path / "script.py").write_text(source)
    output = run(tmp_path, "--skip", "full_destroy", "--skip=swap_folder", "script.py").stdout
    assert output.count("deepspeed_clean/") == 1 and "deepspeed/runtime/engine.py" in output


RUN = ["deepspeed_clean", "run", "train.py"]
TORCHRUN = ["torchrun", "--master-addr=127.0.0.1", "--master-port={port}"]
DEEPSPEED = ["deepspeed", "--num_gpus=1", "--master_addr=127.0.0.1", "--master_port={port}"]
ACCELERATE = ["accelerate", "launch", "--use_deepspeed", "--num_processes=1", "--main_process_ip=127.0.0.1"]


@pytest.mark.parametrize(
    ("command", "ranks", "inserted", "status", "freed"),
    [
        pytest.param([*TORCHRUN, "train.py"], 1, [], 0, False, id="stock"),
        pytest.param([*TORCHRUN, "--nproc-per-node=2", "-m", *RUN], 2, [], 0, True, id="torchrun"),
        pytest.param([*DEEPSPEED, "--module", *RUN], 1, ["--local_rank=0"], 5, True, id="deepspeed"),
        pytest.param([*ACCELERATE, "--main_process_port={port}", "-m", *RUN], 1, [], 0, True, id="accelerate"),
        pytest.param(["deepspeed-clean", "run", *TORCHRUN, "train.py"], 1, [], 0, True, id="launcher last"),
    ],
)
@pytest.mark.sample(1)
def test_an_unchanged_script_is_patched_under_a_launcher(tmp_path, command, ranks, inserted, status, freed):
    if ranks > 1 and HAS_GPU:
        pytest.skip("NCCL wants a GPU for each rank")
    (tmp_path / "train.py").write_text(TRAIN)
    port, arguments = reserve_port(), ["--name", "two words", str(status)]

    done = start(tmp_path, *(word.format(port=port) for word in command), *arguments)

    assert done.returncode == status, done.stderr[-3000:]
    for rank in range(ranks):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [freed, [*inserted, *arguments]]


LEAK = """
import gc, sys
import deepspeed, torch

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
gc.disable()
model = torch.nn.Linear(8, 8)
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 100}}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
history = []
for step in range(40):
    engine.backward(engine(torch.ones(1, 8, device=engine.device)).sum())
    engine.step()
    history.append(torch.ones(2**18, device=engine.device))
    cycle = [torch.ones(2**17, device=engine.device)]
    cycle.append(cycle)
"""


@pytest.mark.parametrize("flag", ["--watch", "--remedy"])
@pytest.mark.sample(1)
def test_an_unchanged_script_is_watched(tmp_path, flag):
    (tmp_path / "leak.py").write_text(LEAK)
    rendezvous = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    result = run(tmp_path, flag, "leak.py", MASTER_PORT=reserve_port(), **rendezvous)
    assert result.returncode == 0, result.stderr
    report = result.stderr.partition("deepspeed-clean: Memory over 40 steps on rank 0: live-tensors")[2]
    assert "held by __main__.history" in report and "garbage-cycles" in report
    assert ("collected all garbage" in report) == (flag == "--remedy")


TOO_LARGE = """
import sys
import deepspeed, torch, transformers

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        torch.empty(2**50 * (len(x) > 2), device=x.device)
        return (super().forward(x).mean(),)

config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 2}}
args = transformers.TrainingArguments(".", max_steps=1, deepspeed=config, use_cpu=not torch.cuda.is_available())
print("steps:", transformers.Trainer(Model(2, 1), args, train_dataset=[{"x": [1.0, 2.0], "labels": 0}] * 8).train()[0])
"""


def test_an_unchanged_trainer_splits_its_batches(tmp_path):
    (tmp_path / "train.py").write_text(TOO_LARGE)
    rendezvous = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    result = run(tmp_path, "--split-batches", "train.py", MASTER_PORT=reserve_port(), **rendezvous)
    assert "steps: 1" in result.stdout and result.stderr.count("ran out of memory") == 2, result.stderr
