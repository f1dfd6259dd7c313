"""The manual's code runs, its recipes load, its commands parse, and its links lead somewhere."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
import typer

from longstride import cli
from longstride.train.recipe.file import load_recipe
from tests.processes import finish_all, start_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# A shell variable in a command is replaced by this value, which is valid as a number and as a name.
PLACEHOLDER = "1"


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return [code for found, code in CODE_BLOCK.findall(read(page)) if found == language]


def outside_code_blocks(page):
    return CODE_BLOCK.sub("", read(page))


def python_of(page):
    return "\n".join(blocks(page, "python"))


def needs_ranks(page):
    return "init_process_group" in python_of(page)


def commands_of(page):
    """The arguments of each `longstride` command in the page's shell blocks."""
    script = re.sub(r"\$\w+", PLACEHOLDER, "\n".join(blocks(page, "sh")).replace("\\\n", " "))
    commands = []
    for line in re.split(r"[;\n]", re.sub(r"(?m)(^|\s)#.*", "", script)):
        words = shlex.split(line.partition(" > ")[0])
        if "longstride" in words:
            commands.append(words[words.index("longstride") + 1 :])
    return commands


def for_pages(condition):
    """Run a test on each page that meets the condition. pytest would only skip the test if no page did."""
    pages = [page for page in PAGES if condition(page)]
    assert pages, "No page meets the condition, so the test would check nothing."
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


for_every_page = for_pages(Path.exists)


@for_every_page
def test_no_code_block_escapes_the_tests(page):
    assert "```" not in outside_code_blocks(page), "A code block is indented, or is not closed."
    languages = {language for language, _ in CODE_BLOCK.findall(read(page))}
    # The `pycon` blocks are copies of docstrings, which run as doctests. A `text` block is not code.
    assert languages <= {"python", "toml", "sh", "pycon", "text"}


@for_pages(lambda page: python_of(page) and not needs_ranks(page))
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    script = tmp_path / "page.py"
    script.write_text(python_of(page), encoding="utf-8")
    torch.manual_seed(0)
    runpy.run_path(str(script))


@pytest.mark.slow
@for_pages(needs_ranks)
def test_a_pages_distributed_python_runs_on_two_ranks(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(python_of(page), encoding="utf-8")
    first, second = finish_all(start_ranks(2, script, cwd=tmp_path))
    assert "trust_ratio=" in first
    assert "trust_ratio=" in second


@for_pages(lambda page: blocks(page, "toml"))
def test_a_pages_recipes_load(page, tmp_path):
    required = {"epochs": "1", "batch_size": "8", "data": "digits", "model": "mlp", "optimizer": "sgd"}
    for block in blocks(page, "toml"):
        # A fragment is completed with the keys that every recipe needs.
        absent = [
            f"{key}={value}" for key, value in required.items() if not re.search(rf"(?m)^\[?{key}\b", block)
        ]
        (tmp_path / "page.toml").write_text(block, encoding="utf-8")
        load_recipe(tmp_path / "page.toml", absent)


def test_the_recipe_with_your_own_code_trains(longstride, tmp_path, monkeypatch):
    page = ROOT / "docs" / "recipes.md"
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(blocks(page, "python")[-1])
    (tmp_path / "own.toml").write_text(blocks(page, "toml")[-1])
    assert "largest_error 0.0" in longstride("train", "own.toml").splitlines()[-2]


def test_the_contrastive_example_learns_and_does_not_depend_on_its_micro_batches(
    longstride, tmp_path, monkeypatch
):
    page = ROOT / "docs" / "contrastive.md"
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "simclr.py").write_text(python_of(page))
    (tmp_path / "simclr.toml").write_text(*blocks(page, "toml"))

    def scores(name, *flags):
        longstride("train", "simclr.toml", "--out", name, *flags)
        return json.loads((tmp_path / name / "result.json").read_text())

    whole = scores("whole", "--set", "max_steps=3", "--set", "micro_batch_size=512")
    assert scores("split", "--set", "max_steps=3")["loss"] == pytest.approx(whole["loss"], rel=1e-5)
    untrained = scores("untrained", "--set", "max_steps=1", "--set", "optimizer.lr=0")
    assert scores("split")["partner_is_nearest"] > 2 * untrained["partner_is_nearest"]


@for_pages(lambda page: any("longstride " in block for block in blocks(page, "sh")))
def test_a_pages_commands_have_real_flags_and_recipes(page):
    subcommands = typer.main.get_command(cli.app).commands
    commands = commands_of(page)
    assert commands
    for name, *arguments in commands:
        given = subcommands[name].make_context(name, arguments).params
        if name in ("bench", "recipes"):
            continue
        for recipe in given["names"] if name in ("schedule", "sweep") else [given["recipe"]]:
            is_bundled = not recipe.endswith(".toml") and recipe != PLACEHOLDER
            if is_bundled:
                load_recipe(recipe, given["overrides"] or [])


def anchors_of(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", outside_code_blocks(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@for_pages(lambda page: "](" in outside_code_blocks(page))
def test_links_lead_to_files_and_headings(page):
    text = outside_code_blocks(page)
    links = re.findall(r"\]\(([^)\s]+)\)", text)
    assert len(links) == text.count("]("), "The target of a link is empty, or holds a space or a line break."
    for link in links:
        if link.startswith(("http:", "https:")):
            continue
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", read(ROOT / "README.md")))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_the_api_reference_matches_the_docstrings():
    maker = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert read(maker["PAGE"]) == maker["page"](), "Run: python docs/make_api.py"


def test_the_stub_matches_the_optimizers():
    maker = runpy.run_path(str(ROOT / "docs" / "make_stub.py"))
    assert read(maker["STUB"]) == maker["stub"](), "Run: python docs/make_stub.py"


@for_every_page
def test_prose_is_wrapped_at_120_columns(page):
    prose = [line for line in outside_code_blocks(page).splitlines() if not line.startswith("|")]
    assert prose
    assert [line for line in prose if len(line) > 120] == []
