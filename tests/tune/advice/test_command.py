"""`advise` with real training. The flags that it prints must train the run that it confirmed."""

import json
import shlex

import pytest
import torch

from longstride.train.recipe.file import load_recipe
from longstride.train.support.errors import Interrupted
from longstride.tune.advice.runner import TrialRunner
from tests.train.helpers import OWN, result, table, weights, write_recipe

SMALL = [f"--set={key}" for key in ("batch_size=16", "optimizer.lr=0.0003", "epochs=8", "device=cpu")]


def advice(out):
    return json.loads((out / "advice.json").read_text())


def advise(longstride, tmp_path, *arguments):
    flags = shlex.split(longstride("advise", *arguments, "--out", "advice").splitlines()[-1])
    return flags, advice(tmp_path / "advice")


@pytest.mark.slow
def test_the_demo_is_not_ruined_by_a_learning_rate_that_only_short_runs_survive(longstride, tmp_path):
    flags, _ = advise(longstride, tmp_path, "digits", "--batch-size=640")
    longstride("train", "digits", *flags, "--set=checkpoint_every=none", "--out", "run")
    assert result(tmp_path / "run")["accuracy"] > 0.97


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "arguments"),
    [
        (
            {},
            [
                "--set=optimizer.state_dtype=bfloat16",
                "--set=optimizer.clip_grad_value=0.05",
                "--optimizers=adamw",
            ],
        ),
        (
            {
                "epochs": None,
                "steps": 150,
                "max_steps": 120,
                "schedule": {"name": "cosine", "momentum": "cosine"},
            },
            [],
        ),
        ({"batch_size": [[0, 4], ["50%", 8]], "reference_batch_size": 4, "lr_scaling": "sqrt"}, []),
    ],
)
def test_the_flags_reach_the_very_scores_of_the_confirming_run(longstride, tmp_path, changes, arguments):
    """Batch norm shows the micro-batch's size in the scores, and each epoch ends with a short batch."""
    keys = table(
        epochs=8,
        batch_size=6,
        data={"name": f"{OWN}:points", "train": 140, "validation": 40},
        model={"name": f"{OWN}:net", "batch_norm": True, "dropout": 0.1},
        optimizer={"name": "lamb", "lr": 0.001},
        best_metric="loss",
        log_every=100,
        eval_every="none",
        checkpoint_every="none",
    )
    path = write_recipe(
        tmp_path / "mine.toml", {key: value for key, value in (keys | changes).items() if value}
    )
    flags, found = advise(longstride, tmp_path, path, "--batch-size=24", *arguments)
    assert found["outcome"] == "confirmed"
    longstride("train", path, *flags, "--out", "run")
    assert result(tmp_path / "run").items() >= found["scores"].items()
    assert result(tmp_path / "run")["loss"] < found["own_scores"]["loss"]
    torch.testing.assert_close(weights(tmp_path / found["run"]), weights(tmp_path / "run"), rtol=0, atol=0)
    if arguments:
        optimizer = load_recipe(path, flags[1::2]).optimizer
        assert optimizer.name == "adamw"
        assert optimizer.options.items() >= {"state_dtype": "bfloat16", "clip_grad_value": 0.05}.items()


@pytest.mark.slow
def test_the_recipes_own_settings_are_those_of_changing_only_the_batch_size(longstride, tmp_path):
    given = [
        "--set=data.validation=100",
        "--set=epochs=10",
        "--set=schedule.warmup=5",
        "--set=best_metric=loss",
    ]
    given += ["--set=reference_batch_size=512", "--set=lr_scaling=sqrt"]
    _, found = advise(longstride, tmp_path, "digits", *given, "--batch-size=700")
    longstride("train", "digits", *given, "--set=batch_size=700", "--out", "run")
    assert result(tmp_path / "run").items() >= found["own_scores"].items()


def test_holding_examples_out_leaves_a_whole_run_its_updates(longstride, tmp_path):
    """An epoch has three batches, and would have two without the held-out tenth."""
    path = write_recipe(tmp_path / "mine.toml", table(epochs=12))
    _, found = advise(longstride, tmp_path, path, "--batch-size=19")
    assert next(trial["updates"] for trial in found["trials"] if trial["is_whole_run"]) == 36


QUICK = table(
    data={"name": f"{OWN}:points", "train": 96}, optimizer={"name": "adamw", "lr": 1e-3}, eval_every="none"
)


@pytest.mark.slow
def test_the_confirming_run_is_a_finished_run_that_its_own_recipe_repeats(longstride, tmp_path):
    _, found = advise(longstride, tmp_path, write_recipe(tmp_path / "mine.toml", QUICK), "--batch-size=16")
    kept = tmp_path / found["run"]
    assert result(kept).items() >= found["scores"].items()
    longstride("train", kept / "resolved.toml", "--out", "again")
    torch.testing.assert_close(weights(kept), weights(tmp_path / "again"), rtol=0, atol=0)


@pytest.mark.slow
def test_an_interrupted_search_goes_on_but_a_search_of_other_code_does_not(longstride, tmp_path, monkeypatch):
    code = tmp_path / "advised_loss.py"
    code.write_text(
        "from torch.nn.functional import cross_entropy\ndef loss(out, y): return cross_entropy(out, y)\n"
    )
    path = write_recipe(tmp_path / "mine.toml", QUICK | {"loss": f"{code}:loss"})
    arguments = "advise", path, "--batch-size=16", "--out=advice"

    def stop(*_):
        raise Interrupted("Stopped", 2)

    with monkeypatch.context() as patch:
        patch.setattr(TrialRunner, "_run_whole", stop)
        assert "Run again with --out advice" in longstride(*arguments, status=130)
    printed, first = longstride(*arguments), advice(tmp_path / "advice")
    assert printed.count("from the record") == len(first["trials"]) - 2

    code.write_text(code.read_text() + "# This line is new.\n")
    printed, second = longstride(*arguments), advice(tmp_path / "advice")
    assert "They are not used" in printed
    assert "from the record" not in printed
    assert second["trials"] == first["trials"]
    assert second["run"] != first["run"]
    assert (tmp_path / first["run"] / "weights.pt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("budget", [[], ["--budget=2.5"]])
def test_the_trials_train_the_reference_model_and_only_the_budget_confirms_the_wide_run(
    longstride, tmp_path, budget
):
    given = [
        "digits",
        "--set=model.hidden=[512,512]",
        "--set=reference_model.hidden=[32,32]",
        "--set=epochs=8",
    ]
    given += ["--set=optimizer.lr=0.001", "--set=data.validation=200"]
    printed = longstride("advise", *given, "--batch-size=512", *budget, "--out=advice")
    found = advice(tmp_path / "advice")
    on_model = [trial for trial in found["trials"] if not trial["on_reference"]]
    width = len(weights(tmp_path / found["run"])["1.weight"])
    assert (found["outcome"], len(on_model), width) == (
        ("confirmed", 2, 512) if budget else ("transferred", 0, 32)
    )
    assert ("The wide run is unconfirmed" in printed) == (not budget)
    assert found["cost"] <= (2.5 if budget else 0.05)
    longstride("train", "digits", *shlex.split(found["flags"]), "--out=run")
    assert len(weights(tmp_path / "run")["1.weight"]) == 512
    assert result(tmp_path / "run")["accuracy"] > 0.85
    assert (result(tmp_path / "run")["loss"] == found["scores"]["loss"]) == bool(budget)


@pytest.mark.slow
@pytest.mark.minimums
def test_the_last_line_is_flags_that_train_well_from_a_learning_rate_far_too_low(
    longstride, tmp_path, with_pictures
):
    printed = longstride("advise", "digits", *SMALL, "--batch-size", "256", "--out", "advice")
    found = advice(tmp_path / "advice")
    assert printed.splitlines()[-1] == found["flags"]
    tried = [trial["lr"] for trial in found["trials"]]
    assert min(tried) < found["lr"] < max(tried)
    assert found["lr"] > 20 * 0.0003
    assert (tmp_path / "advice" / "advice.png").read_bytes().startswith(b"\x89PNG")

    longstride("train", "digits", *shlex.split(found["flags"]), "--set=checkpoint_every=none", "--out", "run")
    assert result(tmp_path / "run")["accuracy"] > 0.93
    assert found["outcome"] == "confirmed"
    assert found["examples_trained"] <= 4 * 8 * 1437


@pytest.mark.slow
def test_a_real_run_of_each_optimizer_decides_which_is_advised(longstride, tmp_path):
    longstride("advise", "digits", *SMALL, "--batch-size=128", "--optimizers=sgd,muon", "--out=advice")
    found = advice(tmp_path / "advice")
    trials = [trial for trial in found["trials"] if trial["loss"]]
    trials = [trial for trial in trials if not trial["is_whole_run"]]
    assert {trial["optimizer"] for trial in trials} == {"sgd", "muon"}
    best = min(trials, key=lambda trial: trial["loss"])["optimizer"]
    assert (
        load_recipe("digits", shlex.split(found["flags"])[1::2]).optimizer.name == found["optimizer"] == best
    )


@pytest.mark.slow
def test_two_ranks_give_the_same_advice_as_one_rank(longstride, tmp_path):
    keys = table(data={"name": f"{OWN}:points", "train": 200}, batch_size=20, micro_batch_size=10, epochs=6)
    arguments = "advise", write_recipe(tmp_path / "mine.toml", keys), "--batch-size", "40"
    longstride(*arguments, "--out", "one")
    longstride(*arguments, "--nproc", "2", "--out", "two")
    one, two = advice(tmp_path / "one"), advice(tmp_path / "two")
    assert two["lr"] == pytest.approx(one["lr"], rel=0.05)
    losses = [[trial["loss"] or 0 for trial in found["trials"]] for found in (one, two)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert len(losses[0]) > 3


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, "--batch-size 41", "exceeds the 40 training examples"),
        ({}, "--length soon", "--length is 'soon'"),
        ({}, "--length 5", "needs 20 or more"),
        ({}, "--budget 0", "must be above 0"),
        ({}, "--budget 0.1", "less than one trial"),
        (
            {"epochs": 100, "schedule": {"name": "torch.PolynomialLR"}},
            "--batch-size 40",
            "cannot rescale the schedule",
        ),
        (
            {"epochs": 100, "schedule": {"name": "torch.StepLR", "step_size": 1, "gamma": 0.99}},
            "--batch-size 40",
            "cannot rescale the schedule",
        ),
        (
            {"optimizer": {"name": "sgd", "lr": 0.1, "state_dtype": "int8"}},
            "--optimizers torch.optim:SGD",
            "cannot try torch.optim:SGD",
        ),
        ({"reference_model": {"widht": 4}}, "", "options in reference_model"),
        ({"reference_model": {"batch_norm": True}}, "", "Only the model has the parameter 0.bias"),
        (
            {"reference_model": {"dropout": 0.1}, "optimizer": {"name": "torch.optim:SGD", "lr": 0.1}},
            "",
            "rule for width",
        ),
        ({}, "--optimizers adamw,", "names between commas"),
        ({}, "--optimizers adamw,moun", "Did you mean 'muon'?"),
        ({"optimizer": "sgd", "schedule": {"value": 0.1}}, "", "advise scales optimizer.lr"),
    ],
)
def test_what_cannot_be_advised_on_gets_a_message_and_leaves_nothing(
    longstride, tmp_path, changes, arguments, message
):
    recipe = write_recipe(tmp_path / "mine.toml", table(**changes))
    assert message in longstride("advise", recipe, *arguments.split(), status=1)
    assert list(tmp_path.iterdir()) == [recipe]


def test_there_is_no_advice_if_no_trial_trains(longstride, tmp_path):
    recipe = write_recipe(tmp_path / "mine.toml", table(optimizer={"name": "sgd", "lr": 3e38}))
    assert "did not fall in any of the short runs" in longstride("advise", recipe, "--out=advice", status=1)
    assert not (tmp_path / "advice" / "advice.json").exists()


@pytest.mark.slow
def test_a_run_too_small_to_be_scaled_down_is_its_own_trial(longstride, tmp_path):
    _, found = advise(
        longstride, tmp_path, write_recipe(tmp_path / "mine.toml", table(epochs=2)), "--batch-size=12"
    )
    assert {trial["is_whole_run"] for trial in found["trials"]} == {True}
    assert result(tmp_path / found["run"])["steps"] == 8
