"""Layers that several branches share, as in DeepSpeed issue 8481, and a ZeRO-3 that should keep nothing whole."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .training import Setup

WIDTH = 32
NOTHING_KEPT = ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size", "param_persistence_threshold")
SETUP = Setup(3, zero={f"stage3_{name}": 0 for name in NOTHING_KEPT})


class Adapted(nn.Module):
    """As LoRA has it. A call may have one input that needs a gradient, or two."""

    def __init__(self, frozen, width):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(not frozen)
        self.down, self.up = nn.Linear(width, 2), nn.Linear(2, width)
        self.gate = nn.Parameter(torch.rand(width, width).div(width), requires_grad=not frozen)

    def forward(self, hidden, context=None):
        update = self.base(hidden) + self.up(self.down(hidden))
        return hidden + torch.tanh(update if context is None else update + context @ self.gate)


class Branches(nn.Module):
    def __init__(self, frozen, reentrant, branches, width=WIDTH):
        super().__init__()
        self.first = nn.Linear(width, width)
        self.layers = nn.ModuleList(Adapted(frozen, width) for _ in range(12))
        self.reentrant, self.branches, self.whole = reentrant, branches, []

    def forward(self, inputs):
        def each_branch(layer, *states):
            context = layer(states[0])
            return context, *(layer(state, context) for state in states[1:])

        states = self.first(inputs).expand(self.branches, -1, -1).unbind()
        for layer in self.layers:
            if self.reentrant is None:
                states = each_branch(layer, *states)
            else:
                states = checkpoint(each_branch, layer, *states, use_reentrant=self.reentrant)
            states[0].register_hook(lambda _: self.whole.append(sum(map(torch.numel, self.parameters()))))
        return sum(states).float().square().mean()
