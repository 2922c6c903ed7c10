"""What `release` accepts, and that it imports no framework by itself."""

import subprocess
import sys

import pytest
import transformers

import deepspeed_clean
from deepspeed_clean import OptionError


@pytest.mark.parametrize("thing", [None, "model", [None], [[]], set(), transformers.Trainer], ids=repr)
def test_any_other_object_gets_the_list_of_what_is_accepted(thing):
    with pytest.raises(
        OptionError, match=r"DeepSpeed engine.*nn\.Module.*TRL Trainer.*Accelerator.*Lightning.*Fabric"
    ):
        deepspeed_clean.release(thing)


def test_nothing_is_imported_before_it_is_needed():
    program = """if True:
        import sys, deepspeed_clean.pytest_plugin, deepspeed_clean.cli
        assert not {"torch", "deepspeed"} & set(sys.modules)
        import deepspeed, torch
        before = set(sys.modules)
        deepspeed_clean.patch()
        deepspeed_clean.release(torch.nn.Linear(1, 1))
        assert not {"transformers", "accelerate", "lightning", "peft", "trl"} & (set(sys.modules) - before)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
