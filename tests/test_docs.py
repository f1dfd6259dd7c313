"""The manual's code runs, its recipes load, its commands parse, and its links lead somewhere."""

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
from tests.train.helpers import finish, free_port, torchrun_node

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


def pages_with(language):
    found = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


@pages_with("python")
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    script = tmp_path / "page.py"
    script.write_text(code := "\n".join(blocks(page, "python")), encoding="utf-8")
    if "init_process_group" in code:
        assert "trust_ratio=" in finish(torchrun_node(0, 1, 2, free_port(), script))
    else:
        torch.manual_seed(0)
        runpy.run_path(str(script))


@pages_with("toml")
def test_a_pages_recipes_load(page, tmp_path):
    for block in blocks(page, "toml"):
        # A fragment is completed with the keys that every recipe needs.
        needed = {"epochs": "1", "batch_size": "8", "data": "digits", "model": "mlp", "optimizer": "sgd"}
        absent = [
            f"{key}={value}" for key, value in needed.items() if not re.search(rf"(?m)^\[?{key}\b", block)
        ]
        (tmp_path / "page.toml").write_text(block, encoding="utf-8")
        load_recipe(tmp_path / "page.toml", absent)


def test_the_recipe_with_your_own_code_trains(longstride, tmp_path, monkeypatch):
    page = ROOT / "docs" / "recipes.md"
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(blocks(page, "python")[-1])
    (tmp_path / "own.toml").write_text(blocks(page, "toml")[-1])
    assert "largest_error 0.0" in longstride("train", "own.toml").splitlines()[-2]


@pages_with("sh")
def test_a_pages_commands_have_real_flags_and_recipes(page):
    commands = typer.main.get_command(cli.app).commands
    text = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"\blongstride ((?:train|sweep|advise|schedule|bench|recipes)\b[^>;\n]*)", text):
        name, *arguments = shlex.split(re.sub(r"\$\w+", "1", line), comments=True)
        given = commands[name].make_context(name, arguments).params
        for recipe in given.get("names") or filter(None, [given.get("recipe")]):
            if not recipe.endswith(".toml") and recipe != "1":
                load_recipe(recipe, given["overrides"] or [])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text(encoding="utf-8")))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_the_api_reference_is_that_of_the_docstrings():
    maker = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert maker["PAGE"].read_text(encoding="utf-8") == maker["page"](), "Run: python docs/make_api.py"
