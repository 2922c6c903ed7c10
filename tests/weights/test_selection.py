"""`iter_weights(only=...)` gives what was asked for, and gathers nothing else."""

import pytest
import torch
import torch.distributed as dist

from deepspeed_clean import OptionError, RankError, iter_weights

from rig import families, training
from rig.setups import two_ranks
from rig.training import Setup


@two_ranks
def test_names_patterns_and_what_is_trained(ranks):
    run = Setup(3).trained()
    expected = training.weights(run.model)
    for only, names in {
        "layers.1.weight": ["layers.1.weight"],
        ("*.bias", "layers.0.*"): ["layers.0.weight", *(name for name in expected if name.endswith(".bias"))],
        "trainable": [name for name in expected if not name.startswith("frozen")],
        (): [],
    }.items():
        found = dict(stream := iter_weights(run.engine, only=only))
        assert list(found) == names == [each.name for each in stream.metadata()]
        assert all(torch.equal(found[name].cpu(), expected[name]) for name in names)
    ((name, tied),) = iter_weights(run.engine, only="head.weight", master=True)
    assert name == "head.weight" and torch.equal(tied.cpu(), training.masters(run.model)["embed.weight"])


@two_ranks
def test_one_weight_costs_only_its_own_bytes(ranks, monkeypatch):
    run, received = Setup(3).start(width=300), []
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    gather = getattr(dist, name)
    monkeypatch.setattr(
        dist, name, lambda whole, *args, **kw: received.append(whole.nbytes) or gather(whole, *args, **kw)
    )
    ((_, bias),) = iter_weights(run.engine, only=iter(["layers.2.bias"]))
    assert bias.nbytes <= sum(received) < bias.nbytes + 100


def test_an_adapter_and_the_layers_that_it_is_merged_into(ranks):
    engine = Setup(3).start(families.with_lora("neox")).engine
    assert len(names := iter_weights(engine, only="trainable").names) == 4 and all(".lora_" in name for name in names)
    merged = dict(iter_weights(engine, merge_adapters=True))
    assert len(iter_weights(engine, merge_adapters=True, only="trainable")) == 4
    for pattern in ("*1.attention.query_key_value.weight", "*1.attention.query_key_value.bias"):
        ((name, values),) = iter_weights(engine, merge_adapters=True, only=pattern)
        assert torch.equal(values, merged[name])
    with pytest.raises(OptionError, match="Pass merge_adapters=True"):
        iter_weights(engine, checkpoint_names=True)


@two_ranks
def test_bad_selections(ranks):
    engine = Setup(3).start().engine
    for only, message in {"layer.*": "matches no weight", ("gain", 3): "not int", 3: "not int"}.items():
        with pytest.raises(OptionError, match=message):
            iter_weights(engine, only=only)
    with pytest.raises(RankError):
        list(iter_weights(engine, only=f"layers.{dist.get_rank()}.weight"))
