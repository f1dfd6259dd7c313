import math

import pytest

from longstride._search.ladder import Search, Setting, next_rung, winner
from longstride._search.trial import Trial

START = Setting("sgd", batch_size=10, steps=10, lr=1.0)


def search_with_best_lr(best):
    """A search over a function in place of a recipe. Each trial costs 100, and diverges far above the best."""

    def run(setting, leader):
        distance = math.log(setting.lr / best)
        ending = {} if distance > 2 else {"status": "finished", "scores": {"loss": 1 + distance**2}}
        return Trial(setting, examples=100, **ending)

    return Search(run, lambda setting: 100)


@pytest.mark.parametrize(
    ("tried", "best", "expected"),
    [
        ([0], 0, 1),
        ([0, 1], 0, -1),
        ([0, 1], 1, 2),
        ([-1, 0, 1], 0, None),
        ([0, 1], None, -2),
        ([-2, 0], -2, -1),
    ],
)
def test_the_next_rung_is_an_untried_neighbour_of_the_best(tried, best, expected):
    assert next_rung(tried, best) == expected


@pytest.mark.parametrize("best", [0.0033, 0.8, 40])
def test_the_parabola_finds_a_best_learning_rate_between_the_rungs(best):
    tuned = search_with_best_lr(best).tune_lr(START, factor=2, limit=math.inf)
    assert tuned.is_inside
    assert tuned.estimated_lr == pytest.approx(best, rel=0.01)


def test_a_search_stops_at_its_limit_and_pays_for_no_trial_twice():
    search = search_with_best_lr(50)
    assert search.tune_lr(START, factor=2, limit=99) is None
    for _ in range(2):
        tuned = search.tune_lr(START, factor=2, limit=399)
        assert (tuned.best.setting.lr, tuned.is_inside, search.spent) == (4, False, 300)


@pytest.mark.parametrize(
    ("targets", "loss", "wins"),
    [(143, 0.97, False), (143, 0.9, True), (6000, 0.97, True), (10**6, 0.995, False)],
)
def test_a_gain_that_chance_may_explain_is_not_advised(targets, loss, wins):
    own, tried = (Trial(START, "finished", scores={"loss": each}, targets=targets) for each in (1.0, loss))
    assert winner(own, tried) is (tried if wins else own)
