import json
import shlex

import pytest

from longstride.train.recipe.file import load_recipe
from longstride.tune import survey
from longstride.tune.probe import Probe, Stretch
from tests.train.helpers import command, result, table, write_recipe

SMALL = "--set", "batch_size=16", "--set", "optimizer.lr=0.01", "--set", "epochs=10", "--set", "device=cpu"


def advice(out):
    return json.loads((out / "advice.json").read_text())


def test_the_last_line_is_flags_with_which_a_32_times_larger_batch_learns(longstride, tmp_path):
    printed = longstride("advise", "digits", *SMALL, "--batch-size", "512", "--out", "advice")
    found, flags = advice(tmp_path / "advice"), shlex.split(printed.splitlines()[-1])
    assert found["knee_range"][0] < found["knee"] < found["knee_range"][1]
    assert len(found["trial_updates"]) == 2
    assert "Uncertainty" in printed
    assert "noise scale grows during training" in printed
    assert (tmp_path / "advice" / "advice.png").read_bytes().startswith(b"\x89PNG")

    advised = load_recipe("digits", flags[1::2])
    assert (advised.batch_size, advised.epochs, advised.schedule.options["warmup"]) == (512, 10, "30%")
    assert 0.01 < advised.optimizer.lr < 0.01 * 32**0.5
    longstride("train", "digits", *flags, "--set", f"epochs={10 * found['examples_ratio']}", "--out", "run")
    assert result(tmp_path / "run")["accuracy"] > 0.95


@pytest.mark.slow
def test_two_ranks_give_the_advice_of_one(longstride, tmp_path):
    longstride("advise", "digits", *SMALL, "--set", "micro_batch_size=8", "--out", "one")
    command(
        "advise", "digits", *SMALL, "--set", "micro_batch_size=8", "--nproc", "2", "--out", tmp_path / "two"
    )
    for key in ("knee", "knee_from_noise_scale"):
        assert advice(tmp_path / "two")[key] == pytest.approx(advice(tmp_path / "one")[key], rel=0.05)


@pytest.fixture
def ideal(monkeypatch):
    """Runs that obey the theory with a knee of 600, diverge above a rate, and show a noise scale of 200."""

    def install(highest_rate=1e9, sizes=range(10**9)):
        def run(recipe, level):
            size, rate = recipe.batch_size, recipe.optimizer.lr
            if rate > highest_rate or size not in sizes:
                return Probe(size, rate, diverged=True)
            levels = [1 / (1 + step / (1 + 600 / size)) for step in range(1, recipe.steps + 1)]
            return Probe(size, rate, levels, [Stretch(0, recipe.steps, 200, 150, 300)])

        monkeypatch.setattr(survey.probe, "run", run)

    return install


@pytest.mark.parametrize("size", [16, 128, 4096])
def test_the_trial_runs_find_a_knee_that_the_noise_scale_misses(ideal, size):
    ideal()
    found = survey.survey(load_recipe("digits"), size, 10**6, 2000, nproc=1)
    assert (found.knee, found.noise_knee) == pytest.approx((600, 200), rel=0.05)


def test_a_rate_that_diverges_is_lowered_and_without_a_second_run_the_noise_scale_is_used(ideal, longstride):
    ideal(highest_rate=0.02)
    assert survey.survey(load_recipe("digits"), 4096, 10**6, 500, nproc=1).first.lr == pytest.approx(0.01)
    ideal(sizes=[512])
    printed = longstride("advise", "digits")
    assert "The knee is near a batch of 200" in printed
    assert "rests on the noise scale alone" in printed


@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.1 * 6), ("adam", 0.1 * 6**0.5)])
def test_the_rate_levels_off_at_the_knee_and_overrides_a_recipes_own_scaling(
    ideal, longstride, optimizer, rate
):
    ideal()
    keys = f"optimizer={{name='{optimizer}',lr=0.05}}", "reference_batch_size=25", "lr_scaling=linear"
    flags = [f"--set={key}" for key in (*keys, "batch_size=50")]
    printed = longstride("advise", "digits", *flags, "--length", "2000", "--batch-size", "514")
    advised = load_recipe("digits", shlex.split(printed.splitlines()[-1])[1::2])
    assert advised.reference_batch_size == advised.batch_size == 514
    assert advised.optimizer.lr == pytest.approx(rate, rel=0.02)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, "--batch-size 41", "there are 40 training examples"),
        ({}, "--length soon", "--length is 'soon'"),
        ({}, "--length 5", "needs 20 or more"),
        ({"optimizer": {"name": "sgd", "lr": 3e38}}, "", "did not fall in any of the short runs"),
        ({"optimizer": "sgd", "schedule": {"value": 0.1}}, "", "advise scales optimizer.lr"),
    ],
)
def test_what_cannot_be_advised_on_gets_a_message_and_leaves_nothing(
    longstride, tmp_path, changes, arguments, message
):
    recipe = write_recipe(tmp_path / "mine.toml", table(**changes))
    assert message in longstride("advise", recipe, *arguments.split(), status=1)
    assert list(tmp_path.iterdir()) == [recipe]
