"""The `deepspeed-clean` command."""

import argparse
import sys
from collections.abc import Sequence

from ..errors import DeepSpeedCleanError
from . import check


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 if all is well, 1 if the check fails, 2 if it could not be run."""
    parser = argparse.ArgumentParser(prog="deepspeed-clean", description="A real teardown for DeepSpeed engines.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train and destroy real engines on this machine, stock beside patched, and show the memory left"
    checking = commands.add_parser("check", help=summary, description=summary)
    checking.add_argument("--json", action="store_true", help="print the result as JSON")
    arguments = parser.parse_args(argv)
    try:
        report = check.run()
    except DeepSpeedCleanError as error:
        print(f"deepspeed-clean: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    print(report.model_dump_json(indent=2) if arguments.json else report)
    return 0 if report.passed else 1
