"""Which DeepSpeed releases the package has been tested with. Nothing else depends on a version number."""

import functools
import warnings

import deepspeed

from ..errors import DeepSpeedCleanWarning

TESTED = ("0.14.5", "0.15.4", "0.16.9", "0.17.6", "0.18.9", "0.19.9", "0.20.3")


@functools.cache
def warn_once_if_untested() -> None:
    if deepspeed.__version__.partition("+")[0] not in TESTED:
        warnings.warn(
            f"deepspeed_clean has not been tested with DeepSpeed {deepspeed.__version__}, only with "
            f"{', '.join(TESTED)}. It will carry on; run `deepspeed-clean check` to see whether it works.",
            DeepSpeedCleanWarning,
            stacklevel=3,
        )
