"""The `deepspeed-clean` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import __version__
from ..errors import DeepSpeedCleanError
from ..reports.base import printable
from . import check, run, show


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command.

    Return 0 if all is well, 1 if the check fails and 2 if nothing could run, or a script's status.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    # DeepSpeed's launcher puts this before all other arguments. It is meant for the script.
    from_launcher = [words.pop(0)] if words and words[0].startswith(("--local_rank=", "--local-rank=")) else []
    own, passed_on = _split(words)
    arguments = _parser().parse_args(own)
    try:
        if arguments.command == "run":
            watch = "remedy" if arguments.remedy else "watch" if arguments.watch else ""
            run.run(
                arguments.script,
                [*from_launcher, *passed_on],
                is_module=arguments.module,
                watch=watch,
                skip=arguments.skip,
                splits_batches=arguments.split_batches,
            )
        if arguments.command == "show":
            print(show.run(arguments.files, arguments.plot))
            return 0
        report = check.run()
    except DeepSpeedCleanError as error:
        message = printable(str(error)) if arguments.command == "show" else error  # It quotes names from outside.
        print(f"deepspeed-clean: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    print(report.model_dump_json(indent=2) if arguments.json else report)
    return 0 if report.passed else 1


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Cut after the script's name. What follows must not pass through argparse, which would drop a `--`."""
    if words[:1] != ["run"]:
        return words, []
    plain = (index for index, word in enumerate(words) if index and not word.startswith("-"))
    script = next((index for index in plain if words[index - 1] != "--skip"), len(words))
    return words[: script + 1], words[script + 1 :]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="deepspeed-clean", description="A real teardown for DeepSpeed engines.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train and destroy real engines on this machine, stock beside patched, and show the memory left"
    checking = commands.add_parser("check", help=summary, description=summary)
    checking.add_argument("--json", action="store_true", help="print the result as JSON")
    summary = "print saved reports; several of one kind, such as each rank's, side by side"
    showing = commands.add_parser("show", help=summary, description=summary)
    showing.add_argument("files", metavar="FILE", nargs="+", type=Path, help="JSON from a report's model_dump_json()")
    showing.add_argument("--plot", metavar="PICTURE", type=Path, help="also draw them, to a .png or .svg file")
    summary = "run an unchanged script with patch() on"
    running = commands.add_parser(
        "run",
        help=summary,
        description=summary,
        usage="%(prog)s [-h] [--watch] [--remedy] [--split-batches] [--skip FIX] [-m] SCRIPT [ARGS ...]",
    )
    running.add_argument("--watch", action="store_true", help="watch each engine that trains, and print its report")
    running.add_argument("--remedy", action="store_true", help="as --watch, and cure the growth that can be cured")
    summary = "have each Trainer repeat a step that runs out of memory, in smaller micro-batches"
    running.add_argument("--split-batches", action="store_true", help=summary)
    running.add_argument("--skip", metavar="FIX", action="append", default=[], help="leave out this fix of patch()")
    running.add_argument("-m", "--module", action="store_true", help="run a module, as python -m does")
    running.add_argument(
        "script", metavar="SCRIPT", help="a script, or a launcher such as torchrun, and its arguments"
    )
    return parser
