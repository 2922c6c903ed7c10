"""Snapshots and sleep of LoRA models, and under Trainers and Accelerators."""

import peft
import pytest
import torch
import transformers

from deepspeed_clean import OptionError, asleep, snapshot
from deepspeed_clean.callbacks.trl import sleep_while_generating
from deepspeed_clean.engine.view import Engine
from deepspeed_clean.reports import ROLES

from rig import hugging_face as hf
from rig import training
from rig.moving import assert_equal, streamed
from rig.setups import two_ranks, zero2_and_zero3
from rig.sleeping import folders, join_with_new_addresses, spoil_free_memory
from rig.training import Setup, device


@pytest.fixture(autouse=True)
def joining():
    return join_with_new_addresses


def lora_engine(stage):
    config = peft.LoraConfig(r=2, lora_dropout=0.1, init_lora_weights=False)
    engine = Setup(stage).start(peft.get_peft_model(hf.llama(), config)).engine
    tokens = torch.arange(12, device=device())[None]

    def train():
        engine.backward(loss := engine(tokens, labels=tokens).loss)
        training.step(engine)
        return loss.item()

    train()
    return engine, train


@two_ranks
@zero2_and_zero3
def test_a_lora_snapshot_is_small(ranks, stage):
    engine, train = lora_engine(stage)
    point = snapshot(engine, trainable_only=True)
    assert point.nbytes < snapshot(engine).nbytes / 20
    expected = [train() for _ in range(3)]
    point.restore()
    assert [train() for _ in range(3)] == expected


def test_merging_is_undone_or_refused(ranks):
    engine, train = lora_engine(2)
    whole, small, weights = snapshot(engine), snapshot(engine, trainable_only=True), streamed(engine)
    expected = [train() for _ in range(2)]
    engine.module.merge_adapter()
    with pytest.raises(OptionError, match="frozen weights"):
        small.restore()
    whole.restore()
    assert_equal(streamed(engine), weights)
    assert [train() for _ in range(2)] == expected


@zero2_and_zero3
def test_a_trainers_callback_goes_back_with_the_schedule(ranks, stage):
    class GoBack(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                self.point = snapshot(trainer)
            elif state.global_step == 4:
                self.point.restore()
            seen.append((trainer.lr_scheduler.get_last_lr(), streamed(trainer, master=True)))

    seen, arguments = [], hf.arguments(hf.config_without_optimizer(stage), max_steps=6, optim="adamw_torch")
    trainer = transformers.Trainer(hf.llama(), arguments, train_dataset=hf.rows(1) * 16, callbacks=[GoBack()])
    trainer.train()
    for later, earlier in ((3, 1), (4, 2)):
        assert seen[later][0] == seen[earlier][0] != seen[0][0]
        assert_equal(seen[later][1], seen[earlier][1])


def test_an_accelerators_scheduler_goes_back(ranks):
    accelerator = hf.accelerator(2)
    engine, optimizer, scheduler, _ = hf.prepared(accelerator, hf.llama())
    batch = {name: row[None].to(device()) for name, row in hf.rows(1)[0].items()}

    def train():
        accelerator.backward(loss := engine(**batch).loss)
        optimizer.step()
        scheduler.step()
        return loss.item(), scheduler.get_last_lr(), scheduler.state_dict()["last_epoch"]

    point, expected = snapshot(accelerator), [train() for _ in range(2)]
    point.restore()
    assert [train() for _ in range(2)] == expected


@two_ranks
@zero2_and_zero3
def test_a_lora_engine_sleeps(ranks, stage):
    _, train = lora_engine(stage)
    expected = [train() for _ in folders()]
    engine, train = lora_engine(stage)
    for folder, loss in zip(folders(), expected, strict=True):
        with asleep(engine, folder=folder) as report:
            assert report.moved["weights"] > 10 * report.moved["optimizer_state"] > 0
            assert "model.norm.weight" in streamed(engine, merge_adapters=True)
            spoil_free_memory()
        assert train() == loss


def test_a_trl_trainer_sleeps_with_its_reference_model_while_it_generates(ranks, tmp_path):
    trl, datasets = pytest.importorskip("trl", "1.0"), pytest.importorskip("datasets")
    for part in (hf.llama(), hf.tokenizer()):
        part.save_pretrained(tmp_path)
    settings = {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}
    args = hf.arguments(hf.config(2), trl.GRPOConfig, **settings)
    prompts = datasets.Dataset.from_dict({"prompt": ["2 4 6"] * 4})
    trainer = trl.GRPOTrainer(str(tmp_path), lambda completions, **_: list(map(len, completions)), args, prompts)
    seen = []

    def look(*_):
        seen.append([len(Engine(each).roles_asleep) for each in (trainer.model_wrapped, trainer.ref_model)])

    trainer.model.register_forward_pre_hook(look)
    for _ in range(2):
        sleep_while_generating(trainer)
    trainer.train()
    assert seen[0] == [len(ROLES) - 2] * 2 and seen[-1] == [
        0,
        0,
    ]  # It generates with its own weights, and then trains.
    with pytest.raises(OptionError, match="GRPOTrainer"):
        sleep_while_generating(hf.trainer(None))
