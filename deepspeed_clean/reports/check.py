"""The report of `deepspeed-clean check`."""

from typing import Literal

from .base import Record, format_bytes, format_table


class CheckRun(Record):
    """One configuration, trained and destroyed several times in one process."""

    configuration: str
    patched: bool
    left_bytes: tuple[int, ...]
    weights_intact: bool


class CheckReport(Record):
    """The result of `deepspeed-clean check`."""

    format_version: Literal[1] = 1
    versions: dict[str, str]
    device: str
    weights_bytes: int
    limit_bytes: int
    runs: tuple[CheckRun, ...]
    passed: bool

    def __str__(self) -> str:
        cycles = range(1, len(self.runs[0].left_bytes) + 1)
        rows = [
            (
                run.configuration,
                "patched" if run.patched else "stock",
                *(f"{max(left, 0) / 2**20:.1f}" for left in run.left_bytes),
                "whole" if run.weights_intact else "not whole",
            )
            for run in self.runs
        ]
        limit = format_bytes(self.limit_bytes)
        verdict = (
            f"PASSED: every patched cycle left at most {limit}, and the trained weights."
            if self.passed
            else f"FAILED: a patched cycle left more than {limit}, or did not return the trained weights."
        )
        return "\n".join(
            [
                ", ".join(f"{name} {version}" for name, version in self.versions.items()),
                f"Device: {self.device}. Model: {format_bytes(self.weights_bytes)} of weights.",
                "",
                "MiB that each cycle left beyond the weights, with engine, optimizer and loss still referenced:",
                format_table([("configuration", "teardown", *(f"cycle {n}" for n in cycles), "weights"), *rows]),
                "",
                verdict,
            ]
        )
