"""Drop-in use in a framework's own loop: one module for each framework, which imports that framework."""

import deepspeed  # noqa: F401 - first, because under `deepspeed-clean run` this calls `patch()`
