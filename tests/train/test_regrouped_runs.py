"""A run goes on although its parameters are now divided into other groups."""

import shutil

import pytest
import torch

from tests.fixtures.groups.make import HERE, RECIPE
from tests.train.helpers import result, run, weights, write_recipe

STORED = HERE / "0.2.0" / "run"


def assert_first_steps_of_adamw(before, after, names):
    """AdamW's first step is its learning rate, in every element."""
    for name in names:
        moves = (after[name] - (1 - 0.025 * 0.1) * before[name]).abs().flatten().tolist()
        assert moves == pytest.approx([0.025] * len(moves), rel=0.01), name


@pytest.mark.parametrize("way", ["resumed", "branched"])
def test_a_run_of_0_2_0_goes_on_and_what_has_left_muon_starts_afresh(way, tmp_path, longstride):
    (checkpoint,) = (shutil.copytree(STORED, tmp_path / "old") / "checkpoints").glob("*.pt")
    before, recipe = torch.load(checkpoint)["model"], write_recipe(tmp_path / "recipe.toml", RECIPE)
    out, flags = (
        (tmp_path / "old", ()) if way == "resumed" else (tmp_path / "new", ("--from", tmp_path / "old"))
    )
    longstride("train", recipe, "--out", out, *flags)
    assert result(out)["steps"] == 6
    assert_first_steps_of_adamw(before, weights(out), ["A_log", "first.weight"])


def test_a_matrix_that_a_branch_moves_to_adamw_starts_afresh(tmp_path, longstride):
    run(tmp_path / "first", RECIPE | {"max_steps": 5})
    changed = RECIPE | {"optimizer": RECIPE["optimizer"] | {"no_muon": ["output", "down.weight"]}}
    recipe = write_recipe(tmp_path / "recipe.toml", changed)
    longstride("train", recipe, "--from", tmp_path / "first", "--out", tmp_path / "second")
    assert_first_steps_of_adamw(weights(tmp_path / "first"), weights(tmp_path / "second"), ["down.weight"])
