"""The code in the frameworks' pages is taken from examples that the tests run, and the links lead somewhere."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def links(page):
    targets = re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text())
    return [page.parent / target for target in targets if "://" not in target]


def source_of(example):
    if example.suffix == ".ipynb":
        return "\n".join("".join(cell["source"]) for cell in json.loads(example.read_text())["cells"])
    return example.read_text()


def unindented(text):
    return "\n".join(line.strip() for line in text.splitlines())


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/frameworks/[a-z]*.md")), ids=lambda page: page.stem)
def test_a_frameworks_page_quotes_its_example(page):
    (example,) = [target for target in links(page) if target.parent.name == "examples"]
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        assert unindented(block) in unindented(source_of(example))


def test_every_link_leads_to_a_file():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    assert [str(target) for page in pages for target in links(page) if not target.exists()] == []
