"""`deepspeed-clean check`: runs the stock and the patched side in a process each, and judges the result."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from ..errors import DeepSpeedCleanError
from ..reports import CheckReport

_SECONDS_PER_SIDE = 900
_LOG_LINES_SHOWN = 15


def run() -> CheckReport:
    stock, patched = _run_side("stock"), _run_side("patched")
    pairs = zip(stock.runs, patched.runs, strict=True)
    return patched.model_copy(update={"runs": tuple(each for pair in pairs for each in pair)})


def _run_side(side: str) -> CheckReport:
    print(f"Training and destroying engines with {side} DeepSpeed...", file=sys.stderr)
    environment = {
        **os.environ,
        # One rank that talks to nobody, whatever launcher started this command.
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "LOCAL_WORLD_SIZE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # DeepSpeed looks for ninja on the PATH, where it is missing unless the environment is activated.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
    }
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", f"{__package__}.check_side", side, str(result)]
        try:
            done = subprocess.run(
                command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=_SECONDS_PER_SIDE
            )
        except subprocess.TimeoutExpired:
            raise DeepSpeedCleanError(f"the {side} side did not finish within {_SECONDS_PER_SIDE} s.") from None
        if done.returncode or not result.exists():
            log = "\n".join(done.stdout.decode(errors="replace").splitlines()[-_LOG_LINES_SHOWN:])
            raise DeepSpeedCleanError(f"the {side} side failed with status {done.returncode}:\n{log}")
        return CheckReport.model_validate_json(result.read_text())
