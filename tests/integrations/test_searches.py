"""With `patch()`, a search or a `model_init` frees the last trial before the next model loads."""

import itertools

import pytest
import transformers
from packaging.version import Version

import deepspeed_clean

from rig import hugging_face as hf
from rig.hugging_face import search
from rig.setups import two_ranks, zero2_and_zero3
from rig.training import assert_weights, weights

pytest.importorskip("optuna")


@zero2_and_zero3
@pytest.mark.sample(1)
def test_each_trial_is_freed_before_the_next_loads(ranks, stage):
    trainer, _, (first, second) = search(stage, 2)
    assert second - first > 10
    deepspeed_clean.release(trainer)

    deepspeed_clean.patch()
    trainer, best, levels = search(stage, 5)

    assert max(later - earlier for earlier, later in itertools.pairwise(levels)) < 1, levels
    assert levels[-1] - levels[0] < 2, levels
    deepspeed_clean.release(trainer)
    assert hf.is_whole(trainer.model)
    assert hf.process_state() == set()
    assert best.objective > 0


@two_ranks
def test_the_best_trial_can_be_trained_again_after_a_search(ranks):
    deepspeed_clean.patch()
    trainer, _, _ = search(3, 2)
    trainer.args.learning_rate = 0.01
    trainer.train()
    deepspeed_clean.release(trainer)

    fresh = hf.trained(3, model_init=lambda: hf.llama(), learning_rate=0.01)
    assert_weights(trainer.model, weights(fresh.model))


@zero2_and_zero3
def test_a_model_that_was_kept_from_an_earlier_run_keeps_its_weights(ranks, stage):
    deepspeed_clean.patch()
    trainer = hf.trained(stage, model_init=lambda: hf.llama())
    first, trained = trainer.model, weights(trainer.model)

    trainer.train()

    assert trainer.model is not first
    deepspeed_clean.release(first)
    assert_weights(first, trained)


@pytest.mark.skipif(Version(transformers.__version__) < Version("5"), reason="it passes no `catch` to Optuna")
def test_a_trial_that_fails_is_freed_too(ranks):
    deepspeed_clean.release(search(3, 1)[0])  # Loads what loads on first use.
    deepspeed_clean.patch()

    def fail(metrics):
        raise MemoryError

    with pytest.raises(ValueError, match="No trials are completed"):
        search(3, 3, levels := [], compute_objective=fail, catch=(MemoryError,))
    assert levels[-1] - levels[-2] < 1, levels
    # A stock search levels off too, one engine above its first trial. The Trainer's constructor took `levels[0]`.
    assert levels[-1] - levels[1] < 2, levels
