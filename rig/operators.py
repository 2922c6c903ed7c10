"""Compiles the DeepSpeed operators that the tests use, which takes minutes, so that no test has to wait for that."""

from deepspeed.accelerator import get_accelerator

from . import ranks  # noqa: F401 - it puts ninja on the PATH

if __name__ == "__main__":
    for name in ("AsyncIOBuilder", "CPUAdamBuilder", "PinMemoryBuilder"):
        if (builder := get_accelerator().create_op_builder(name)).is_compatible():
            builder.load(verbose=False)
