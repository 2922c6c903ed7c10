"""Ways in which a program can hold a tensor, each with the chain that `find_holders` should give."""

import collections
import functools

import torch
from torch import nn

from deepspeed_clean import find_holders


def paths(thing, **options):
    report = find_holders(thing, timeout=120, **options)  # The default can run out on a busy machine.
    assert report.complete
    return [holder.path for holder in report.holders]


def holders_after(plant, train):
    """The chains to a storage, apart from the variable through which the test asks."""
    tensor = torch.ones(64, 64, requires_grad=True)
    probe = tensor.detach()
    plant(train, tensor)
    del tensor
    return [
        path for path in paths(probe) if path not in ("<local probe of holders_after()>", "<local thing of paths()>")
    ]


class Slotted:
    __slots__ = ("kept",)


class Logger:
    def __init__(self, last):
        self.last = last

    def log(self):
        return self.last


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, extra):
        ctx.extra = extra
        return inputs.clone()


def in_containers(train, tensor):
    train.CACHE = {"best": [tensor]}


def as_a_view(train, tensor):
    train.history = collections.deque([0, tensor.detach()[3, :2]])


def in_a_slot(train, tensor):
    train.state = Slotted()
    train.state.kept = {(1, "a"): tensor}


def in_a_bound_method(train, tensor):
    train.callbacks = (functools.partial(Logger(tensor).log),)


def in_a_closure(train, tensor):
    train.report = lambda: tensor


def in_a_default(train, tensor):
    train.score = lambda weights=tensor: weights


def in_a_class(train, tensor):
    train.Tracker = type("Tracker", (), {"seen": {tensor}})


def in_a_module(train, tensor):
    train.model = nn.ModuleDict({"layers": nn.Sequential(nn.Identity(), nn.Identity())})
    train.model.layers[1].register_buffer("table", tensor)


def in_a_module_hook(train, tensor):
    train.model = nn.Identity()
    train.model._forward_hooks[7] = lambda *_: tensor


def in_a_gradient_hook(train, tensor):
    train.weight = torch.ones(1, requires_grad=True)
    train.weight._backward_hooks = collections.OrderedDict(mine=lambda grad: tensor)


def as_a_gradient(train, tensor):
    train.weight = torch.ones(64, 64, requires_grad=True)
    train.weight.grad = tensor.detach()


def saved_in_a_graph(train, tensor):
    train.losses = [(torch.ones(64, requires_grad=True) * tensor.detach()).sum() + 1]


def as_a_leaf_of_a_graph(train, tensor):
    train.total = (tensor + 1).sum()


def in_a_functions_context(train, tensor):
    train.output = Saving.apply(torch.ones(1, requires_grad=True), [tensor]) + 1


def in_a_traceback(train, tensor):
    def step(batch):
        raise KeyError

    def attempt():
        try:
            step(held.pop())
        except KeyError as error:
            return error

    held = [tensor]
    del tensor
    train.error = attempt()


def in_a_generator(train, tensor):
    def batches(data):
        yield from range(3)

    train.loader = batches(tensor)
    next(train.loader)


def in_an_array(train, tensor):
    train.metrics = {"scores": tensor.detach().numpy()}


def in_a_cache(train, tensor):
    train.mask = functools.lru_cache(lambda size: held.pop())
    held = [tensor]
    train.mask(3)


PLANTED = [
    (in_containers, "train.CACHE['best'][0]"),
    (as_a_view, "train.history[1]"),
    (in_a_slot, "train.state.kept[(1, 'a')]"),
    (in_a_bound_method, "train.callbacks[0].func.__self__.last"),
    (in_a_closure, "train.report<closure tensor>"),
    (in_a_default, "train.score.__defaults__[0]"),
    (in_a_class, "train.Tracker.seen<member>"),
    (in_a_module, "train.model.layers[1].table"),
    (in_a_module_hook, "train.model._forward_hooks[7]<closure tensor>"),
    (in_a_gradient_hook, "train.weight._backward_hooks['mine']<closure tensor>"),
    (as_a_gradient, "train.weight.grad"),
    (saved_in_a_graph, "train.losses[0].grad_fn<saved by MulBackward0 as other>"),
    (as_a_leaf_of_a_graph, "train.total.grad_fn<leaf of the graph>"),
    (in_a_functions_context, "train.output.grad_fn.extra[0]"),
    (in_a_traceback, "train.error.__traceback__<local batch of step()>"),
    (in_a_generator, "train.loader<local data of batches()>"),
    (in_an_array, "train.metrics['scores'].base"),
    (in_a_cache, "train.mask<Tensor>"),
]
