"""`find_holders` names what was planted, and disturbs nothing."""

import gc
import sys
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import deepspeed_clean
from deepspeed_clean import OptionError, find_holders
from deepspeed_clean.diagnose import holders, walk

from rig.holders import PLANTED, Logger, holders_after, paths
from rig.setups import over
from rig.training import Setup


@pytest.fixture
def train():
    """A user's module."""
    sys.modules["train"] = module = types.ModuleType("train")
    yield module
    del sys.modules["train"]


@pytest.mark.parametrize(("plant", "path"), PLANTED, ids=[plant.__name__ for plant, _ in PLANTED])
def test_a_planted_holder_is_named_and_nothing_else(train, plant, path):
    assert holders_after(plant, train) == [path]


def test_another_threads_variable():
    started, done = threading.Event(), threading.Event()

    def prefetch():
        batch = torch.ones(4)
        references.append(weakref.ref(batch))
        started.set()
        done.wait()

    references = []
    threading.Thread(target=prefetch).start()
    started.wait()
    found = paths(references[0])
    done.set()
    assert found == ["<local batch of prefetch()>"]


def test_a_hook_that_only_cpp_holds(train):
    def plant(train, tensor):
        train.output = torch.ones(1, requires_grad=True) + 1
        train.output.grad_fn.register_prehook(lambda grads: print(tensor))

    (path,) = holders_after(plant, train)
    assert path.startswith("C++ code") and path.endswith("<closure tensor>")


@pytest.mark.parametrize("hold", [torch.utils.dlpack.to_dlpack, lambda tensor: torch._C.ScriptList([tensor])])
def test_a_tensor_that_cpp_holds(train, hold):
    (path,) = holders_after(lambda train, tensor: setattr(train, "held", hold(tensor.detach())), train)
    assert path.startswith("C++ code")


def test_garbage_is_reported_and_not_collected():
    logger = Logger(torch.ones(4))
    logger.itself, tensor = logger, weakref.ref(logger.last)
    gc.disable()
    try:
        del logger
        report = find_holders(tensor)
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert str(report).splitlines()[1:] == ["  <Logger>.last, which is garbage that gc.collect() frees"]


def test_chains_come_shortest_first_up_to_the_limit(train):
    model = nn.Linear(1, 1)
    train.far, train.near, reference = [[[model]]], [model], weakref.ref(model)
    del model
    assert paths(reference) == ["train.near[0]", "train.far[0][0][0]"]
    assert paths(reference, limit=1) == ["train.near[0]"]


def test_it_keeps_nothing_alive():
    tensor, bystander = torch.ones(4), torch.ones(4)
    references = weakref.ref(tensor), weakref.ref(bystander)
    gc.disable()
    try:
        report = find_holders(tensor)
        del tensor, bystander
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert "local tensor" in str(report)
    assert "freed" in str(find_holders(references[0]))


def test_it_leaves_the_callers_locals_as_they_were():
    tensor, variables = torch.ones(4), locals()
    variables = locals()
    find_holders(tensor)
    assert variables["tensor"] is tensor


def test_it_runs_no_code_of_the_programs(train):
    calls = []

    def trap(*args, **kwargs):
        calls.append(args)
        raise AssertionError

    loud = dict.fromkeys(["__repr__", "__str__", "__iter__", "__len__", "__getitem__", "__getattribute__"], trap)
    meta = type("Meta", (type,), {"__eq__": trap, "__hash__": None, "__repr__": trap})
    key = type("Key", (), loud)()
    table = meta("Table", (dict,), loud | {"items": trap, "__class__": property(trap), "__dict__": property(trap)})
    odd = type("Odd", (torch.Tensor,), {"__torch_function__": classmethod(trap), "grad": property(trap)})
    tensor = torch.ones(4)
    train.table = table({key: tensor.as_subclass(odd)})
    recomputed = []
    train.loss = checkpoint(
        lambda x: recomputed.append(1) or x.sin(), torch.ones(1, requires_grad=True), use_reentrant=False
    )

    assert "train.table[<Key>]" in paths(tensor)
    assert (len(calls), recomputed) == (0, [1])


def test_the_time_limit_is_kept_and_reported():
    report = find_holders(weakref.ref(kept := nn.Identity()), timeout=1e-6)
    assert not report.complete and "longer timeout" in str(report), kept


@pytest.mark.parametrize(
    ("thing", "options"), [(3, {}), (nn.Identity(), {"limit": 0}), (nn.Identity(), {"timeout": -1})]
)
def test_bad_arguments(thing, options):
    with pytest.raises(OptionError):
        find_holders(thing, **options)


def test_a_stock_engines_leak_is_explained(ranks):
    gc.unfreeze()
    run = Setup(2).trained()
    optimizer = weakref.ref(run.optimizer.single_partition_of_fp32_groups[0])
    del run
    gc.collect()
    assert all(path.startswith("C++ code") for path in paths(optimizer)) and paths(optimizer)


@over(Setup(0), Setup(2), Setup(3))
@pytest.mark.parametrize("patched", [False, True])
def test_an_engines_own_members_do_not_hold_it(ranks, setup, patched):
    if patched:
        deepspeed_clean.patch()
    engine = setup.trained().engine
    found = [path for path in paths(weakref.ref(engine)) if patched or "FWD_MODULE_STACK" not in path]
    assert found == ["<local engine of test_an_engines_own_members_do_not_hold_it()>"]


def test_what_refers_back_is_a_holder_only_if_something_else_holds_it(train):
    train.model = nn.Identity()
    train.model.logger = Logger(train.model)
    model = weakref.ref(train.model)
    assert paths(model) == ["train.model"]

    train.weight = torch.ones(1, requires_grad=True).clone()
    train.weight.grad_fn.register_hook(lambda *_, logger=train.model.logger: None)
    first, second = paths(model)
    assert first == "train.model" and second.startswith("C++ code") and second.endswith(".last")


def test_an_engine_in_the_last_traceback(ranks):
    def cell():
        engine = Setup(3).start().engine
        references.append(weakref.ref(engine))
        raise KeyError

    deepspeed_clean.patch()
    references = []
    try:
        cell()
    except KeyError as error:
        sys.last_traceback = error.__traceback__
    assert paths(references[0])[0] == "sys.last_traceback<local engine of cell()>"


@over(Setup(2), Setup(3))
def test_the_teardown_report_names_the_holder_of_each_survivor(ranks, setup):
    sys.modules["train"] = train = types.ModuleType("train")
    run = setup.trained(width=200)
    (state,) = run.engine.basic_optimizer.state.values()
    train.CACHE = {"best": [state["exp_avg"][:5]]}
    variance, size = state["exp_avg_sq"], state["exp_avg"].nbytes
    del state
    holders.SECONDS_FOR_SURVIVORS = 120  # The search's usual time can run out on a busy machine.

    report = deepspeed_clean.release(run.engine)

    assert {(each.role, each.nbytes, each.holder) for each in report.survivors} == {
        ("optimizer_state", size, "train.CACHE['best'][0]"),
        ("optimizer_state", size, "<local variance of test_the_teardown_report_names_the_holder_of_each_survivor()>"),
    }, report
    reference = weakref.ref(variance)
    del variance
    assert reference() is None


def test_a_large_container_holds_up_neither_the_search_nor_its_end(ranks):
    sys.modules["train"] = train = types.ModuleType("train")
    train.data = [[row] for row in range(300_000)]
    train.deep = [[[[[[[[torch.ones(9)]]]]]]]]
    train.data[200_000].append(torch.ones(9))
    deep, inside = weakref.ref(train.deep[0][0][0][0][0][0][0][0]), weakref.ref(train.data[200_000][1])
    assert find_holders(inside, timeout=100, limit=1).holders[0].path == "train.data[200000][1]"

    visited, forget = [], walk.Walk.forget
    walk.Walk.forget = lambda self: (visited.append(self.origins.keys() & map(id, train.data)), forget(self))
    assert find_holders(deep, timeout=100, limit=1).holders[0].path == "train.deep" + "[0]" * 8
    assert not visited[0]

    walk.MOST_OBJECTS = 1000
    assert not find_holders(inside, timeout=100).complete
