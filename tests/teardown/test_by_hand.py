"""After a clean-up by hand, teardown works or refuses. It never reports success and leaves a broken model."""

import pytest
import torch

import deepspeed_clean
from deepspeed_clean import NoWeightsError, OptionError, TeardownError

from rig import by_hand, state
from rig.setups import STAGES, over
from rig.training import Setup, assert_weights, batch, masters, weights


def assert_plain_and_trainable(model, before, trained):
    assert_weights(model, trained)
    state.assert_same(before, state.of_model(model))
    model(batch(on=model.gain.device)).backward()
    assert model.gain.grad is not None


@pytest.mark.parametrize(("ranks", "patched"), [(1, False), (2, True)])
@over(*STAGES, Setup(3, offload="both", optimizer="client"))
@pytest.mark.sample(4)
def test_teardown_after_each_clean_up(ranks, patched, setup):
    if patched:
        deepspeed_clean.patch()
    for index, clean_up in enumerate(by_hand.ALL * 2):
        print(clean_up.__name__)
        model = setup.model()
        before = state.of_model(model)
        run = setup.trained(model, steps=1)
        trained = weights(model)

        clean_up(run)
        deepspeed_clean.release(model if index % 2 else run.engine)

        assert_plain_and_trainable(model, before, trained)
        assert run.optimizer is None or vars(run.optimizer) == {}


@over(Setup(2), Setup(3))
def test_an_optimizer_that_was_taken_off_its_engine_still_gives_its_masters(ranks, setup):
    run = setup.trained()
    expected = masters(run.model)
    by_hand.drop_optimizer(run)
    deepspeed_clean.release(run.engine, master=True)
    assert_weights(run.model, expected)


@over(Setup(2), Setup(3))
def test_an_engine_that_was_parted_from_its_model(ranks, setup):
    model = setup.model()
    before = state.of_model(model)
    run = setup.trained(model)
    trained = weights(model)
    run.engine._modules.clear()
    vars(run.engine).pop("module")

    with pytest.raises(OptionError, match="Pass the model"):
        deepspeed_clean.release(run.engine)
    deepspeed_clean.release(model)

    assert_plain_and_trainable(model, before, trained)


@pytest.mark.parametrize(("stage", "emptied"), [(2, "data"), (3, "ds_tensor"), (3, "the shard's data")])
def test_weights_that_were_emptied_by_hand_are_not_reported_as_kept(ranks, stage, emptied):
    run = Setup(stage).trained()
    param = run.model.layers[0].weight
    if emptied == "ds_tensor":
        param.ds_tensor = None
    else:
        getattr(param, "ds_tensor", param).data = param.new_empty(0)
    with pytest.raises(NoWeightsError, match="emptied by hand"):
        deepspeed_clean.release(run.engine)
    assert "destroyed" not in repr(run.engine)
    assert deepspeed_clean.release(run.engine, weights="discard").weights_bytes == 0


@pytest.mark.parametrize(
    ("module", "name", "message"),
    [
        ("deepspeed_clean.teardown.steps", "remove_hooks", "still hooks a"),
        ("deepspeed_clean.teardown.steps", "clean_modules", "still hooks a"),
        ("deepspeed_clean.teardown.steps", "empty_engines", "was not emptied"),
        ("deepspeed_clean.teardown.placement", "place", "is not whole"),
    ],
)
def test_a_step_that_silently_does_nothing_is_noticed(ranks, module, name, message):
    run = Setup(3).trained()
    trained = weights(run.model)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TeardownError, match=f"its own check.*{message}"):
        patch.setattr(f"{module}.{name}", lambda *args: None)
        deepspeed_clean.release(run.engine)
    deepspeed_clean.release(run.engine)
    assert_weights(run.model, trained)


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("names", [["model"], ["model", "model_wrapped", "deepspeed", "optimizer"]], ids=len)
def test_a_trainer_whose_attributes_were_deleted(ranks, patched, names):
    from rig import hugging_face as hf

    if patched:
        deepspeed_clean.patch()
    trainer = hf.trained(3)
    model, trained = trainer.model, weights(trainer.model)
    for name in names:
        delattr(trainer, name)

    deepspeed_clean.release(trainer)

    assert_weights(model, trained)
    assert model(torch.ones(1, 4, dtype=torch.long)).logits.isfinite().all()
