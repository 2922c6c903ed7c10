"""Compiles the DeepSpeed operators that the tests use, which takes minutes, so that no test has to wait for that."""

import multiprocessing
import os
import sysconfig

NAMES = ("AsyncIOBuilder", "CPUAdamBuilder", "PinMemoryBuilder", "FusedAdamBuilder")


def build(name):
    from deepspeed.accelerator import get_accelerator

    if (builder := get_accelerator().create_op_builder(name)).is_compatible():
        builder.load(verbose=False)


if __name__ == "__main__":
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # For ninja.
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.map(build, NAMES, chunksize=1)
