"""Skipping what the installed release of DeepSpeed does not have."""

import importlib.util

import pytest
import torch
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig


def need_zero_options(*names):
    fields = getattr(DeepSpeedZeroConfig, "model_fields", None) or DeepSpeedZeroConfig.__fields__
    known = {*fields, *(field.alias for field in fields.values())}
    if missing := set(names) - known:
        pytest.skip(f"this release of DeepSpeed lacks {missing}")


def need_module(name):
    try:
        found = importlib.util.find_spec(name)
    except ModuleNotFoundError:
        found = None
    if found is None:
        pytest.skip(f"this release of DeepSpeed lacks {name}")


def need_to_unpickle():
    if torch.__version__ < "2.6":
        pytest.skip("this release of PyTorch cannot read a pickle safely")
