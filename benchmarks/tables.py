"""The latest result of each benchmark, in results/. As a command, it writes them into docs/benchmarks/."""

import datetime
import importlib.metadata
import json
import os
import re
import shlex
import sys
from pathlib import Path

import torch

from deepspeed_clean.reports import format_table

RESULTS = Path(__file__).with_name("results")
PAGES = sorted(Path(__file__).parents[1].glob("docs/benchmarks/*.md"))


def hardware():
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else 'a CPU'}"


def save(name, rows, variant=""):
    """Print a table, headings first, and keep it as the latest of its name on this kind of device."""
    rows = [list(map(str, row)) for row in rows]
    print(format_table(rows))
    result = {
        "command": shlex.join(["python", "-m", sys.modules["__main__"].__spec__.name, *sys.argv[1:]]),
        "hardware": hardware(),
        "versions": {package: importlib.metadata.version(package) for package in ("torch", "deepspeed")},
        "date": datetime.date.today().isoformat(),
    }
    write("-".join(filter(None, [name, "gpu" if torch.cuda.is_available() else "cpu", variant])), result, rows)


def write(name, result, rows):
    """A line for each row, so that a diff can be read."""
    fields = [f'"{key}": {json.dumps(value)}' for key, value in result.items()]
    fields.append('"rows": [\n    ' + ",\n    ".join(map(json.dumps, rows)) + "\n  ]")
    (RESULTS / f"{name}.json").write_text("{\n  " + ",\n  ".join(fields) + "\n}\n")


def markdown(name):
    result = json.loads((RESULTS / f"{name}.json").read_text())
    headings, *rows = (f"| {' | '.join(row)} |" for row in result["rows"])
    versions = result["versions"]
    return "\n".join(
        [
            headings,
            "|---" * len(result["rows"][0]) + "|",
            *rows,
            "",
            f"`{result['command']}` on {result['hardware']}; "
            f"PyTorch {versions['torch']}, DeepSpeed {versions['deepspeed']}; {result['date']}.",
        ]
    )


def filled(page):
    """The page with each table between `<!-- NAME -->` and `<!-- end -->` taken from results/NAME.json."""

    def table(match):
        return f"<!-- {match[1]} -->\n{markdown(match[1])}\n<!-- end -->"

    return re.sub(r"<!-- (\S+) -->\n.*?<!-- end -->", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text()))
