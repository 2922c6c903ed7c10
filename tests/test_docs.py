"""The code in the docs runs, their tables are the saved results, and their links lead somewhere."""

import copy
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import deepspeed
import pytest
import torch

import deepspeed_clean
from deepspeed_clean.fixes import FIXES

from benchmarks import tables
from rig import refusals
from rig.training import Setup, assert_weights, batch, weights

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
QUOTING = sorted(ROOT.glob("docs/frameworks/[a-z]*.md"))  # Their code is taken from examples that the tests run.
RUNNING = ROOT / "docs/running.md"
GENERATORS = ROOT / "docs/generators.md"  # tests/generators/ runs its code.


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def links(page):
    targets = re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text())
    return [page.parent / target for target in targets if "://" not in target]


def source_of(example):
    if example.suffix == ".ipynb":
        return "\n".join("".join(cell["source"]) for cell in json.loads(example.read_text())["cells"])
    return example.read_text()


def unindented(text):
    return "\n".join(line.strip() for line in text.splitlines())


@pytest.mark.parametrize("page", QUOTING, ids=lambda page: page.stem)
def test_a_frameworks_page_quotes_its_example(page):
    (example,) = [target for target in links(page) if target.parent.name == "examples"]
    for block in snippets(page):
        assert unindented(block) in unindented(source_of(example))


@pytest.mark.parametrize(
    "snippet",
    [
        pytest.param(snippet, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, snippet in enumerate(snippets(page))
        if page not in (*QUOTING, RUNNING, GENERATORS)
    ],
)
def test_a_snippet_runs_and_does_its_job(ranks, tmp_path, snippet):
    """One that imports DeepSpeed must be a whole script. The others get what their page takes for granted."""
    os.chdir(tmp_path)
    variables = {}
    if "import deepspeed\n" not in snippet:
        run = Setup(2).trained() if "train(" not in snippet else None
        variables = {"deepspeed_clean": deepspeed_clean, "model": run.model if run else Setup(2).model()}
        variables["engine"] = run and run.engine
        variables["train"] = lambda model, _: variables.update(engine=Setup(2).trained(model).engine)
        variables["steps_taken"] = taken = []
        variables["edit"] = lambda engine: (replace(run).train(), taken.append(engine.global_steps))
    if "recoverable(" in snippet:  # The middle one is too large for any machine.
        variables["batches"] = [batch(), batch(size=1).expand(2**45), batch()]
    if ".watch(" in snippet:  # Any short run is "steady". A leak shows whether the snippet watches the loop.
        variables |= {"run": run, "leaked": []}
        loop = "for _ in range(60): run.train(1), leaked.append(run.loss.new_zeros(2**18))"
        snippet = snippet.replace("...  # The training loop, unchanged.", loop)
    exec(snippet, variables)
    is_done = "destroyed" in repr(variables["engine"]) or any(tmp_path.glob("*/model.safetensors"))
    if "new_engine" in variables:
        assert variables["new_engine"].global_steps == 1 and is_done
        return
    if "recoverable(" in snippet:
        assert variables["engine"].global_steps == run.steps + 2 and variables["skipped"] == [1]
        return
    if "point" in variables:
        assert variables["engine"].global_steps == run.steps < variables["steps_taken"][-1]
        return
    if ".sleep(" in snippet or ".asleep(" in snippet:
        assert variables["steps_taken"] == [run.steps + 2]
        return
    assert is_done or variables["watch"].report().verdict == "live-tensors"


@pytest.mark.parametrize("ranks", [2])
def test_the_recipes_for_a_running_model_do_at_zero3_what_they_do_to_a_plain_one(ranks):
    deepspeed_clean.patch()
    run, reference = Setup(3).trained(), Setup(3, optimizer="none").start(seed=1)
    twins = {"model": copy.deepcopy(run.model), "reference": copy.deepcopy(reference.model)}
    before = weights(run.model)
    for models in (twins, {"model": run.model, "reference": reference.model}):
        variables = {"torch": torch, "deepspeed": deepspeed, **models}
        variables["train_step"] = lambda model=models["model"]: model.gain.data.add_(1)
        exec("\n".join(snippets(RUNNING)), variables)
    assert weights(run.model)["gain"] > before["gain"]
    assert_weights(twins["model"], weights(run.model))
    assert_weights(twins["reference"], weights(reference.model))


def test_the_benchmarks_tables_are_the_saved_results():
    page = "".join(each.read_text() for each in tables.PAGES)
    assert tables.filled(page) == page, "run python -m benchmarks.tables"
    assert {path.stem for path in tables.RESULTS.glob("*.json")} == set(re.findall(r"<!-- (\S+) -->", page)) - {"end"}


def test_the_table_of_refusals_is_the_packages():
    page = refusals.PAGE.read_text()
    assert refusals.filled(page) == page, "run python -m rig.refusals"


def test_every_fix_is_in_the_docs_under_its_name():
    assert set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/patch.md").read_text(), re.MULTILINE)) == set(FIXES)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}, page


def test_the_compatibility_page_has_the_stacks_and_the_floors():
    page, project = (ROOT / "docs/compatibility.md").read_text(), (ROOT / "pyproject.toml").read_text()
    names = ["python", "pytorch", "deepspeed", "transformers", "accelerate", "peft", "trl", "lightning"]
    for stack in ROOT.glob("stacks/*.yml"):
        pins = dict(re.findall(r"- ([\w-]+)==?([\d.]+)", stack.read_text()))
        assert f"| `{stack.stem}` | {' | '.join(pins[name] for name in names)} |" in page
    floors = dict(re.findall(r'"(\w*)>=([\d.]+)', project))
    titles = {"": "Python", "torch": "PyTorch", "deepspeed": "DeepSpeed", "lightning": "Lightning"}
    for name in (*titles, "transformers", "accelerate"):
        assert f"{titles.get(name, name)} {floors[name]}" in " ".join(page.split())
