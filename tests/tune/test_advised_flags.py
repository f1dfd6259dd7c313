"""The flags that `advise` prints train the run that it confirmed."""

import json
import shlex

import numpy as np
import pytest

from longstride.train.distributed.cluster import join
from longstride.train.recipe.file import load_recipe, validate
from longstride.train.recipe_data import data_for
from longstride.tune.advice import held_out
from longstride.tune.advice.probe import Prober
from longstride.tune.advice.resizing import Resizer, Setting
from longstride.tune.flags import Flags
from tests.train.helpers import OWN, result, table, write_recipe


def advise(longstride, tmp_path, *arguments):
    flags = shlex.split(longstride("advise", *arguments, "--out", "advice").splitlines()[-1])
    return flags, json.loads((tmp_path / "advice" / "advice.json").read_text())


def test_the_demo_is_not_ruined_by_a_learning_rate_that_only_short_runs_survive(longstride, tmp_path):
    flags, _ = advise(longstride, tmp_path, "digits", "--batch-size=640")
    longstride("train", "digits", *flags, "--set=checkpoint_every=none", "--out", "run")
    assert result(tmp_path / "run")["accuracy"] > 0.97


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
    if arguments:
        optimizer = load_recipe(path, flags[1::2]).optimizer
        assert optimizer.name == "adamw"
        assert optimizer.options.items() >= {"state_dtype": "bfloat16", "clip_grad_value": 0.05}.items()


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


@pytest.mark.parametrize("is_coupled", [False, True])
def test_the_noise_scale_is_measured_unless_the_loss_couples_examples(is_coupled):
    keys = table(data={"name": f"{OWN}:points", "train": 200}, micro_batch_size=10, coupled_loss=is_coupled)
    recipe = validate(keys | {"epochs": 5}, "test")
    with join(recipe) as cluster:
        prober = Prober(Resizer(recipe, 200, ranks=1), cluster, held_out.with_validation(recipe, 20))
        trial = prober.run(Setting("lamb", 40, 0.001, None), 25, None)
    assert (trial.status, bool(trial.stretches)) == ("finished", not is_coupled)


def test_holding_examples_out_leaves_a_whole_run_its_updates(longstride, tmp_path):
    """An epoch has three batches, and would have two without the held-out tenth."""
    _, found = advise(longstride, tmp_path, "digits", "--set=epochs=12", "--batch-size=700")
    assert next(trial["updates"] for trial in found["trials"] if trial["is_whole_run"]) == 36


@pytest.mark.parametrize("kind", ["points", "text"])
def test_the_examples_that_replace_the_held_out_are_never_held_out_examples(tmp_path, kind):
    letters = np.random.RandomState(0).randint(ord("a"), ord("z"), 3000, dtype=np.uint8)
    (tmp_path / "text.txt").write_bytes(letters.tobytes())
    text = {"name": "text", "path": str(tmp_path / "text.txt"), "sequence_length": 16}
    text |= {"cache": str(tmp_path / "cache"), "objective": "causal"}
    recipe = validate(table(**({"data": text, "model": "gpt"} if kind == "text" else {})), "test")
    count, data = len(data_for(recipe).train), held_out.with_validation(recipe, 4)
    trained, scored = (
        [tuple(examples[index][0].tolist()) for index in range(len(examples))]
        for examples in (data.train, data.test)
    )
    assert (len(trained), len(set(trained)), len(scored)) == (count, count - 4, 4)
    assert set(trained).isdisjoint(scored)


def test_a_table_that_is_set_anew_takes_the_users_keys_in_it_out_of_the_flags():
    given = Flags(["optimizer.betas=[0.5,0.9]", "seed=1"])
    flags = given.changed({"optimizer": {"name": "sgd", "max_grad_norm": float("inf")}})
    assert shlex.split(flags)[1::2] == ["seed=1", 'optimizer={name="sgd",max_grad_norm=inf}']
