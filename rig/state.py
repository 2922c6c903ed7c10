"""Snapshots of a model and of the process. Comparing two shows anything that DeepSpeed left, whatever its name."""

import torch
from deepspeed.runtime.zero import parameter_offload
from torch import nn


def _describe(value):
    if isinstance(value, dict):
        return type(value).__name__, [(key, _describe(entry)) for key, entry in value.items()]
    if isinstance(value, (list, set, tuple)):
        return type(value).__name__, [_describe(entry) for entry in value]
    return value if isinstance(value, (bool, int, float, str, type(None))) else id(value)


def of_model(model):
    """Every attribute and hook, and the identity of every parameter and buffer."""
    found = {}
    for path, module in model.named_modules():
        found[path, "class"] = type(module)
        for name, value in vars(module).items():
            found[path, name] = list(value) if name == "_buffers" else _describe(value)
    for path, param in model.named_parameters():
        found[path, "requires_grad"] = param.requires_grad
        found[path, "grad"] = param.grad is None
        found[path, "hooks"] = _describe([param._backward_hooks, param._post_accumulate_grad_hooks])
        found.update({(path, name): _describe(value) for name, value in vars(param).items()})
    return found


def of_process():
    owners = [nn.functional, nn.Module, nn.Parameter, nn.Linear, nn.Embedding, torch.Tensor]
    found = {(owner.__name__, name): id(value) for owner in owners for name, value in vars(owner).items()}
    found = {key: value for key, value in found.items() if key[1] not in ("__slotnames__", "__annotations__")}
    found["module stack", ""] = len(parameter_offload.FWD_MODULE_STACK)
    return found | {("torch", name): id(getattr(torch, name)) for name in ("empty", "zeros", "ones", "tensor")}


def changes(before, after):
    missing = object()
    return sorted(key for key in before.keys() | after.keys() if before.get(key, missing) != after.get(key, missing))


def assert_same(before, after):
    assert not changes(before, after), changes(before, after)
