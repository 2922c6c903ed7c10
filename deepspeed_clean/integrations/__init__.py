"""The frameworks that hide an engine: one file for each, with its private names.

None imports its framework until it is handed one of the framework's objects.
"""

from . import accelerate, lightning, transformers
from .framework import Framework

FRAMEWORKS: tuple[Framework, ...] = (transformers.TRAINER, accelerate.ACCELERATOR, lightning.TRAINER, lightning.FABRIC)
