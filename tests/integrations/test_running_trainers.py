"""With `patch()`, the frameworks save, load, sync and average a running engine's weights within bounded memory."""

import lightning
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import deepspeed_clean
from deepspeed_clean.weights import whole

from rig import hugging_face as hf
from rig import lit
from rig.faults import within
from rig.moving import assert_equal, in_small_pieces
from rig.ranks import HAS_GPU, from_all
from rig.setups import two_ranks, zero2_and_zero3
from rig.training import Net, weights


class Allocations(TorchDispatchMode):
    """Counts the bytes that are copied to new tensors."""

    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket in (torch.ops.aten.clone, torch.ops.aten._to_copy):
            self.total += result.nbytes
        return result


class OwnFormat(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.saved = set(state_dict)
        super()._save(output_dir, state_dict)


def with_lora():
    return peft.get_peft_model(hf.llama(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


def trainer_of(stage, model=hf.llama, kind=transformers.Trainer, **changes):
    config = hf.config_without_optimizer(stage)
    config["zero_optimization"].pop("stage3_gather_16bit_weights_on_model_save", None)
    args = hf.arguments(config, **changes)
    return kind(model(), args, train_dataset=hf.rows(), eval_dataset=hf.rows(4), processing_class=hf.tokenizer())


@two_ranks
@zero2_and_zero3
@pytest.mark.parametrize("kind", [transformers.Trainer, OwnFormat])
@pytest.mark.parametrize("model", [hf.llama, with_lora])
def test_save_model_needs_no_flag_and_only_the_writer_copies(ranks, stage, kind, model, tmp_path):
    deepspeed_clean.patch()
    trainer = trainer_of(stage, model, kind, output_dir=tmp_path)
    trainer.train()
    expected = weights(trainer.model)
    with Allocations() as copies:
        if stage == 3 or dist.get_rank() == 0:
            trainer.save_model()
        from_all()
        trainer.save_model()
    from_all()
    assert dist.get_rank() == 0 or copies.total < 10_000
    assert dist.get_rank() == 1 or kind is not OwnFormat or len(trainer.saved) >= 4
    assert {"training_args.bin", "tokenizer.json"} <= {path.name for path in tmp_path.iterdir()}
    deepspeed_clean.release(trainer, weights="discard")
    loaded = peft.PeftModel.from_pretrained(hf.llama(), tmp_path) if model is with_lora else hf.load(tmp_path)
    found = {
        name: values.bfloat16() for name, values in weights(loaded).items() if model is hf.llama or "lora" in name
    }
    assert_equal(found, {name: expected[name].bfloat16() for name in found})


@two_ranks
@pytest.mark.parametrize(
    ("stage", "model", "only_model"), [(2, hf.llama, False), (3, hf.llama, True), (3, with_lora, True)]
)
def test_the_best_model_is_loaded_without_the_optimizers_state(ranks, stage, model, only_model, tmp_path):
    deepspeed_clean.patch()
    first = {}

    class Keep(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            first.update(first or weights(trainer.model))
            trainer.deepspeed.load_checkpoint = None

    every_step = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "first", "save_only_model": only_model}
    trainer = trainer_of(stage, model, output_dir=tmp_path, label_names=["labels"], **every_step, **best)
    trainer.compute_metrics = lambda _: {"first": -trainer.state.global_step}
    trainer.add_callback(Keep())
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("-1") and trainer.args.save_only_model == only_model
    assert_equal(weights(trainer.model), first)


class FailsAboveTwo(transformers.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        if len(inputs["input_ids"]) > 2 and dist.get_rank() in self.failing:
            raise RuntimeError("CUDA out of memory.")
        return loss


@two_ranks
def test_the_batch_size_is_found_at_zero3(ranks):
    deepspeed_clean.patch()
    trainer = trainer_of(3, kind=FailsAboveTwo, auto_find_batch_size=True, per_device_train_batch_size=4)
    trainer.failing = (0, 1)
    trainer.train()
    found, size = weights(trainer.model), trainer.state.train_batch_size
    deepspeed_clean.release(trainer)
    (direct := trainer_of(3)).train()
    assert size == 2
    assert_equal(found, weights(direct.model))


@two_ranks
def test_a_rank_that_alone_ran_out_of_memory_does_not_start_again(ranks):
    class OneFails(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            if dist.get_rank() == 0:
                raise RuntimeError("CUDA out of memory.")
            from_all()
            raise deepspeed_clean.RankError("In the same step, this rank would wait in a collective.")

    deepspeed_clean.patch()
    whole.TIMEOUT = 0.5
    trainer = trainer_of(3, kind=OneFails, auto_find_batch_size=True)
    with within(30), pytest.raises(deepspeed_clean.RankError, match="the same step"):
        trainer.train()
    if dist.get_rank() == 0:
        from_all()


@two_ranks
def test_trls_reference_sync_gathers_a_bucket_at_a_time_with_the_same_result(ranks):
    preferences = pytest.importorskip("rig.preferences")

    def train():
        trainer, most = preferences.dpo(3, sync_ref_model=True, ref_model_sync_steps=1), []
        callback = next(each for each in trainer.callback_handler.callbacks if type(each).__name__.startswith("Sync"))
        original = type(callback)._sync_target_model

        def measured(*args):
            most.append(sum(p.nbytes for each in (trainer.model, trainer.ref_model) for p in each.parameters()))
            original(*args)

        type(callback)._sync_target_model = staticmethod(measured)
        trainer.train()
        type(callback)._sync_target_model = staticmethod(original)
        found = weights(trainer.ref_model), weights(trainer.model)
        deepspeed_clean.release(trainer, weights="discard")
        return max(most, default=0), found

    stock, expected = train()
    deepspeed_clean.patch()
    in_small_pieces(bucket=500_000)
    most, found = train()
    assert dist.get_rank() == 1 or most < stock / 4
    assert_equal(found, expected)


@two_ranks
def test_lightning_averages_validates_and_resumes_at_zero3_as_at_zero2(ranks, tmp_path):
    if not hasattr(lightning.pytorch.callbacks, "WeightAveraging"):
        pytest.skip("this release of Lightning lacks WeightAveraging")

    class Validating(lit.Module):
        def validation_step(self, tokens):
            self.log("loss", self.net(tokens))

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(tmp_path / f"{self.trainer.strategy.zero_stage_3}{self.current_epoch}")

    def fit(stage, **options):
        callbacks = [lightning.pytorch.callbacks.WeightAveraging(use_buffers=not HAS_GPU)]  # There, no integer ones.
        trainer, module = lit.trainer(stage, callbacks=callbacks, num_sanity_val_steps=0), Validating().bfloat16()
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module, lit.loader(), lit.loader(1), **options)
        assert callbacks[0]._average_model.n_averaged == 4
        assert_equal(weights(module), weights(callbacks[0]._average_model.module))
        return weights(module), trainer.callback_metrics["loss"].cpu()

    deepspeed_clean.patch()
    hf.work_around_gloo()
    expected = fit(2)
    torch.testing.assert_close(fit(3), expected, rtol=0, atol=0.02)
    fit(3, ckpt_path=tmp_path / "True0")


def test_a_model_that_is_not_transformers_own_is_saved_under_every_name(ranks, tmp_path):
    class Model(Net):
        def forward(self, input_ids, **_):
            return {"loss": super().forward(input_ids[0] % 100)}

    deepspeed_clean.patch()
    trainer = trainer_of(3, Model)
    trainer.train()
    trainer.save_model(tmp_path)
    (plain := Net().bfloat16()).load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_equal(weights(plain), weights(trainer.model))
