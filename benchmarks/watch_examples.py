"""The two examples of `watch()` in each of their variants, in MiB. Flags that it does not know go to the example.

Each variant has a process of its own. They run at the same time, since every figure is the process's own.
"""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor

import deepspeed

from benchmarks import tables
from rig import ranks
from rig.examples import output_of

NUMBER = r"(-?[\d,.]+)"
REENTRANT = "--checkpointing=reentrant"


def verdict_in(output):
    verdict = re.search(r"^Memory over .*: (\S+)$", output, re.MULTILINE)[1]
    return verdict + ", cured" * ("; cured" in output)


def dpo(flags):
    output = output_of("watch_dpo.py", *flags)
    reserved, allocated = re.search(f"peak: {NUMBER} MiB reserved, {NUMBER} MiB", output).groups()
    heap = re.search(f"heap grew by {NUMBER}", output)[1]
    return {"peak reserved": reserved, "peak allocated": allocated, "heap growth": heap, "verdict": verdict_in(output)}


def bart(flags):
    output = output_of("watch_lora_bart.py", "--no-patch", *flags)
    steps = re.findall(f"after backward {NUMBER} MiB at first, {NUMBER} at last", output)
    levels = [float(level.replace(",", "")) for step in steps[len(steps) // 2 :] for level in step]
    return {
        "steps": str(len(steps)),
        "after backward: step 2": steps[1][-1],
        "lowest in the second half": f"{min(levels):,.1f}",
        "highest": f"{max(levels):,.1f}",
        "verdict": verdict_in(output),
    }


EXAMPLES = {
    "dpo": (dpo, [[], ["--no-cudnn-attention"], ["--remedy"]]),
    "bart": (bart, [[], ["--zero-init"], [REENTRANT], ["--zero-init", REENTRANT]]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("example", choices=EXAMPLES)
    arguments, others = parser.parse_known_args()
    measure, variants = EXAMPLES[arguments.example]
    with ThreadPoolExecutor(len(variants)) as pool:
        results = list(pool.map(lambda flags: ranks.run(measure, [*flags, *others])[0], variants))
    rows = [
        (f"`{' '.join(flags)}`" if flags else "As it is", *row.values())
        for flags, row in zip(variants, results, strict=True)
    ]
    tables.save(arguments.example, [("", *results[0]), *rows], deepspeed.__version__)


if __name__ == "__main__":
    main()
