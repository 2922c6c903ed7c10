"""The scripts in examples/ do what they say."""

import code
import json
import re
import sys

import pytest
import torch
import transformers
from lightning.pytorch import strategies

from rig import hugging_face as hf
from rig import lit, measure
from rig import ranks as runner
from rig.examples import EXAMPLES, output_of
from rig.ranks import HAS_GPU
from rig.setups import one_and_two_ranks


@pytest.mark.parametrize("stage", ["1", "2", "3"])
def test_the_sweep_is_flat_only_with_the_patch(ranks, stage):
    def growth(*arguments):
        start = measure.settled()
        output = output_of("sweep_without_destroy.py", "--stage", stage, *arguments)
        return (measure.settled() - start) / output.count("after trial") / measure.MIB

    growth("--trials=1", "--no-patch")
    assert growth("--trials=1", "--no-patch") > 10
    growth("--trials=1")
    assert growth("--trials=3") < 1  # Over so few engines, PyTorch's flight recorder is still filling.


@one_and_two_ranks
def test_each_lora_edit_is_merged_into_the_model(ranks):
    losses = re.findall(r"loss ([\d.]+) -> ([\d.]+)", output_of("lora_zero3.py"))
    assert len(losses) == 3
    assert all(float(after) < float(before) / 2 for before, after in losses)


def assert_trained_from(base, folder):
    """The folder holds a whole model, which differs from the base by more than rounding."""
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16).state_dict()
        for path in (base, folder)
    )
    assert all(torch.allclose(before[name], after[name], atol=0.01) for name in before)
    assert not all(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize(
    ("name", "needs", "said", "saved"),
    [
        ("trainer_sweep.py", "optuna", "The next model is whole: 1,934,592 parameters", ""),
        ("peft_merge.py", "peft", "Generated: 2 4 6 8 10 12 14 16", ""),
        ("trl_dpo.py", "trl", "Also released a ZeRO-3 engine", "beta-0.5"),
    ],
    ids=["trainer", "peft", "trl"],
)
@pytest.mark.sample(1)
def test_a_trainer_example_saves_a_trained_model(ranks, tmp_path, name, needs, said, saved):
    pytest.importorskip(needs)
    for part in (hf.llama(), hf.tokenizer()):
        part.save_pretrained(tmp_path / "base")

    output = output_of(name, tmp_path / "out", "--model", tmp_path / "base")

    assert said in output, output
    assert_trained_from(tmp_path / "base", tmp_path / "out" / saved)


@pytest.mark.parametrize("ranks", [2])
def test_the_best_model_comes_back_after_training_diverges(ranks, tmp_path):
    *before, diverged, after = map(float, re.findall(r"loss (\S+)", output_of("keep_best.py", tmp_path)))
    assert after < min(before) and diverged > 10 * max(before)


def test_the_generator_follows_the_policy(ranks, tmp_path):
    for part in (hf.llama(), hf.tokenizer()):
        part.save_pretrained(tmp_path)
    output = output_of("weights_to_generator.py", "--model", tmp_path)
    assert "Generated: 2 3 5 7 11 13 17 19" in output
    assert float(output.split()[-1]) < 1e-3


def grpo(folder, *flags):
    pytest.importorskip("trl")
    for part in (hf.llama(), hf.tokenizer()):
        part.save_pretrained(folder)
    return output_of("grpo_sleep.py", "--model", folder, *flags).split("Rewards:")[1]


def test_grpo_gives_the_same_with_sleep_and_under_a_cap_runs_only_with_it(tmp_path):
    roomy, tight = ["--cache-gib=0.01"], ["--cap-gib=1", "--cache-gib=0.94"] if HAS_GPU else ["--cache-gib=0.01"]
    assert runner.run(grpo, tmp_path, *tight) == runner.run(grpo, tmp_path, *roomy, "--no-sleep")
    if HAS_GPU:
        with pytest.raises(pytest.fail.Exception, match="OutOfMemoryError"):
            runner.run(grpo, tmp_path, *tight, "--no-sleep")


def test_the_accelerate_loop_goes_on_from_the_trained_weights(ranks):
    first, second = map(float, re.findall(r"ZeRO-\d: loss ([\d.]+)", output_of("accelerate_loop.py")))
    assert second < first


def test_the_lightning_example_writes_ordinary_checkpoints(ranks, tmp_path):
    strategies.DeepSpeedStrategy = lit.strategy_class()
    output_of("lightning_fit.py", tmp_path)
    for stage in (2, 3):
        saved = torch.load(tmp_path / f"zero{stage}.ckpt", weights_only=False)
        assert saved["state_dict"]["layers.0.weight"].shape == (32, 256)


def test_the_notebook_frees_what_its_last_traceback_holds(ranks):
    cells = json.loads((EXAMPLES / "notebook_error.ipynb").read_text())["cells"]
    define, fail, release, retry = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    kernel = code.InteractiveInterpreter()
    for cell in (define, retry):  # Loads what loads on first use.
        kernel.runcode(cell)
    torch.nn.Linear(1024, 1024)(torch.ones(2048, 1024))  # On some processors, 6 MiB stay allocated for this shape.
    start, first_loss = measure.settled(), kernel.locals.pop("loss")

    kernel.runcode(fail)
    assert isinstance(sys.last_value, torch.OutOfMemoryError)
    assert measure.settled() - start > 50 * measure.MIB

    kernel.runcode(release)
    assert sys.last_traceback is not None
    assert measure.settled() - start < 2 * measure.MIB

    kernel.runcode(retry)
    assert kernel.locals["loss"] != first_loss


def test_the_memory_example_names_its_mistake(ranks, tmp_path):
    output = output_of("where_is_memory.py", tmp_path)
    assert re.search(r"optimizer_state .* MiB", output)
    assert "held by __main__.BEST['moment'][0]" in output
    assert (tmp_path / "segments.png").exists() == torch.cuda.is_available()


def test_dpo_with_varying_lengths_is_no_leak(ranks, tmp_path):
    output = output_of("watch_dpo.py", "--tiny", "--steps=40", "--remedy", "--plot", tmp_path / "timeline.svg")
    assert "Memory over 40 steps on rank 0: steady" in output
    assert "<svg" in (tmp_path / "timeline.svg").read_text()


@pytest.mark.parametrize(
    "flags", [[], ["--zero-init", "--checkpointing=reentrant"]], ids=["plain", "init-checkpointing"]
)
@pytest.mark.sample(1)
def test_lora_on_bart_does_not_grow(ranks, flags):
    output = output_of("watch_lora_bart.py", "--tiny", "--accumulation=2", *flags)
    assert "Memory over 32 steps on rank 0: steady" in output


def overlong_dpo(folder, *flags):
    flags += ("--words=1000",) * runner.HAS_GPU  # There it trains in 16 bits.
    return output_of("dpo_overlong.py", "--model", folder, "--room-gib=0.4", *flags).split("Losses:")[1].split()


def test_dpo_with_overlong_pairs_runs_out_of_real_memory_and_finishes_only_with_the_split(tmp_path):
    pytest.importorskip("trl")
    for part in (hf.llama(), hf.tokenizer()):
        part.save_pretrained(tmp_path)
    losses, _ = runner.run(overlong_dpo, tmp_path, ranks=2)
    assert len(losses) == 4 and float(losses[-1]) < float(losses[0])
    with pytest.raises(pytest.fail.Exception, match=r"OutOfMemoryError|can't allocate memory"):
        runner.run(overlong_dpo, tmp_path, "--no-split", ranks=2)
