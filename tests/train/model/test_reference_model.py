"""With `reference_model`, a built-in model's head starts as μP prescribes, and the optimizer's factors follow."""

import pytest
import torch

from longstride.train.distributed.joining import join_ranks
from longstride.train.recipe.keys import validate
from longstride.train.recipe_data import data_for
from longstride.train.run import build_run
from tests.train.helpers import OWN, table

MLP = {"name": "mlp", "hidden": [8, 256, 256]}
NARROW = {"hidden": [8, 16, 16]}


def started(**changes):
    """The initial weights of a run, and the factor of each weight's learning rate."""
    recipe = validate(table(**{"data": {"name": "digits"}, "model": MLP} | changes), "test")
    with join_ranks("cpu", recipe.timeout_seconds) as cluster:
        run = build_run(recipe, data_for(recipe), cluster)
    groups = run.updater.optimizer.state_dict()["param_groups"]
    factors = {name: group.get("lr_scale", 1) for group in groups for name in group["param_names"]}
    return run.passes.task.model.state_dict(), factors


def test_only_the_head_starts_smaller():
    (plain, _), (shrunk, _) = started(), started(reference_model=NARROW)
    torch.testing.assert_close(shrunk, plain | {"7.weight": plain["7.weight"] / 4}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sgd", [4, 16, 1, 1 / 16, 1]),
        ("adamw", [1, 1, 1 / 16, 1 / 16, 1]),
        ("lamb", [1, 1, 1 / 4, 1, 1]),
    ],
)
def test_the_factors_are_those_for_a_head_in_inverse_proportion_to_the_width(name, expected):
    """They belong to an unchanged layer, a layer with more outputs, a hidden matrix, the head and the head's bias."""
    _, factors = started(reference_model=NARROW, optimizer={"name": name, "lr": 0.01})
    names = "1.weight", "3.weight", "5.weight", "7.weight", "7.bias"
    assert [factors[each] for each in names] == pytest.approx(expected)


def test_a_users_own_model_keeps_its_head():
    own = {"model": {"name": f"{OWN}:net", "width": 64}, "data": table()["data"]}
    (plain, _), (scaled, factors) = started(**own), started(**own, reference_model={"width": 16})
    torch.testing.assert_close(scaled, plain, rtol=0, atol=0)
    assert min(factors.values()) == 0.5
