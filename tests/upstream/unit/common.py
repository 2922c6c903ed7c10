"""DeepSpeed's source release has no tests, so this is the one name that the series' tests import from them."""


class DistributedTest:
    """Each method runs on `world_size` fresh ranks."""

    world_size = 2
