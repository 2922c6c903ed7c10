"""The table of refusals in docs/reference.md. As a command, it writes that table anew from the package's rules."""

import re
from pathlib import Path

from deepspeed_clean.engine.support import RULES

PAGE = Path(__file__).parents[1] / "docs/reference.md"


def filled(page):
    rows = [f"| {rule.reason} | {', '.join(f'`{verb}`' for verb in rule.refuses)} |" for rule in RULES]
    table = "\n".join(["<!-- refusals -->", "| Because | These are refused |", "|---|---|", *rows, "<!-- end -->"])
    return re.sub(r"<!-- refusals -->\n.*?<!-- end -->", lambda _: table, page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
