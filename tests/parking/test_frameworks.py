"""Snapshots of LoRA models, and under Trainers and Accelerators."""

import peft
import pytest
import torch
import transformers

from deepspeed_clean import OptionError, snapshot

from rig import hugging_face as hf
from rig import training
from rig.moving import assert_equal, streamed
from rig.setups import two_ranks, zero2_and_zero3
from rig.training import Setup, device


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
