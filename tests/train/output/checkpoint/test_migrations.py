"""Runs that earlier releases began go on, also where a release trained something else than was meant."""

import shutil

import pytest
import torch

from longstride.train.main import train
from longstride.train.recipe.file import load_recipe
from longstride.train.support.errors import TrainingError
from tests.fixtures.groups.make import HERE, RECIPE
from tests.train import helpers
from tests.train.helpers import FIXTURES, logged, result, run, weights, write_recipe

pytestmark = pytest.mark.minimums

REGROUPED = HERE / "0.2.0" / "run"
RUNS = helpers.FIXTURES / "runs-0.2.0"


def go_on(name, out, *overrides, origin=None):
    if origin is None and not out.exists():
        shutil.copytree(RUNS / name, out)
    return train(load_recipe(RUNS / name / "recipe.toml", overrides), out, show_progress=False, origin=origin)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("padded", 1e-5), ("idle-pattern", 1e-5), ("bfloat16-average", 2e-2)]
)
def test_a_run_ends_as_it_would_have(name, tolerance, tmp_path):
    """The padded run keeps its mean over examples, also through a checkpoint of this release."""
    go_on(name, tmp_path / "run", "max_steps=4")
    go_on(name, tmp_path / "run")
    wanted = torch.load(RUNS / name / "final-weights.pt")
    torch.testing.assert_close(helpers.weights(tmp_path / "run"), wanted, rtol=0, atol=tolerance)


def test_a_run_with_class_weights_goes_on_with_the_whole_batchs_mean(tmp_path):
    for size in (2, 4):
        go_on("class-weights", tmp_path / str(size), f"micro_batch_size={size}")
    helpers.assert_same_weights(tmp_path / "2", tmp_path / "4", 1e-5)


def test_a_losss_parameters_begin_to_train(tmp_path):
    go_on("loss-parameters", tmp_path / "run", "max_steps=4")
    # Adam's first step is as long as its learning rate, if its bias correction starts with that step.
    assert abs(torch.load(tmp_path / "run" / "loss.pt")["scale"] - 1.5) == pytest.approx(0.05, rel=1e-4)


def test_a_run_that_learnt_to_copy_is_told_so_and_can_go_on_as_a_new_run(tmp_path):
    with pytest.raises(TrainingError, match=r"did not shift these labels.*--from"):
        go_on("copier", tmp_path / "old")
    assert go_on("copier", tmp_path / "new", origin=tmp_path / "old")["steps"] == 6


def test_a_new_run_with_a_pattern_that_matches_nothing_is_refused(tmp_path):
    with pytest.raises(TrainingError, match="matches no parameter"):
        train(load_recipe(RUNS / "idle-pattern" / "recipe.toml"), tmp_path)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """The files are never to be made again: they stand for those that users have."""
    saved = FIXTURES / "format-1"
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(saved / "step-00000005.pt", tmp_path / "checkpoints")
    train(load_recipe(saved / "recipe.toml"), tmp_path, show_progress=False)
    assert min(logged(tmp_path, "batch_loss")) == 6
    torch.testing.assert_close(weights(tmp_path), weights(saved), rtol=0, atol=1e-4)


def partly_frozen():
    frozen = torch.nn.Linear(64, 32).requires_grad_(False)
    return torch.nn.Sequential(torch.nn.Flatten(), frozen, torch.nn.ReLU(), torch.nn.Linear(32, 10))


@pytest.mark.parametrize("version", [2, 3])
def test_a_checkpoint_of_several_files_resumes_in_one_process(tmp_path, version):
    saved = FIXTURES / f"format-{version}"
    shutil.copytree(saved / "checkpoints", tmp_path / "checkpoints")
    train(load_recipe(saved / "recipe.toml"), tmp_path, show_progress=False)
    assert min(logged(tmp_path, "batch_loss")) == 6
    torch.testing.assert_close(weights(tmp_path), weights(saved), rtol=0, atol=1e-4)


def assert_first_steps_of_adamw(before, after, names):
    """AdamW's first step is its learning rate, in every element."""
    for name in names:
        moves = (after[name] - (1 - 0.025 * 0.1) * before[name]).abs().flatten().tolist()
        assert moves == pytest.approx([0.025] * len(moves), rel=0.01), name


@pytest.mark.parametrize("way", ["resumed", "branched"])
def test_a_run_of_0_2_0_goes_on_and_what_has_left_muon_starts_afresh(way, tmp_path, longstride):
    (checkpoint,) = (shutil.copytree(REGROUPED, tmp_path / "old") / "checkpoints").glob("*.pt")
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
