"""`ls.advise`, mostly with a formula in place of training."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

import longstride as ls
from tests.ranks import folder, on_ranks

GIVEN = {"batch_size": 1024, "examples": 102_400, "lr": 0.01, "reference_batch_size": 32}


def bowl(trial, momentum=0.6, warmup=0.2, adds_gradients=False):
    """The best learning rate of a whole run is 0.1."""
    lr = trial.lr / (trial.batch_size / 1024) ** 0.25
    lr *= (1 - momentum) / (1 - trial.momentum) if adds_gradients else 1
    off = math.log(lr / 0.1) ** 2 + math.log((1 - trial.momentum) / (1 - momentum)) ** 2
    return 1 + 0.05 * off + abs(trial.warmup_steps / trial.steps - warmup)


def examples_in(advice):
    return sum(trial.batch_size * trial.steps for trial, _ in advice.trials)


@pytest.mark.parametrize(
    ("lr", "momentum", "warmup", "adds"),
    [
        *((lr, 0.6, 0.05, False) for lr in (1e-3, 0.1, 3.0)),
        *((lr, 0.95, 0.2, True) for lr in (1e-3, 0.1, 3.0)),
        (0.1, 0.8, 0.4, False),
    ],
)
def test_the_best_settings_are_found_from_any_start_within_the_budget(lr, momentum, warmup, adds):
    advice = ls.advise(lambda trial: bowl(trial, momentum, warmup, adds), **GIVEN | {"lr": lr})
    assert (advice.outcome, advice.batch_size, advice.steps) == ("confirmed", 1024, 100)
    assert advice.loss == bowl(advice, momentum, warmup, adds) < 1.02
    assert examples_in(advice) <= 4 * 102_400
    assert all(trial.batch_size % 32 == 0 for trial, _ in advice.trials)
    assert len({trial.name for trial, _ in advice.trials}) == len(advice.trials)
    assert [trial.name for trial, _ in advice.trials if trial.is_full_length][1:] == [advice.name]


def test_a_larger_budget_finds_a_momentum_that_small_batches_hide():
    def run(trial):
        return bowl(trial, momentum=0.6 if trial.batch_size >= 256 else 0.8)

    momenta = [ls.advise(run, **GIVEN, budget=budget).momentum for budget in (4, 8)]
    assert momenta == pytest.approx([0.8, 0.6], abs=0.02)


def test_a_real_loop_trains_better_and_the_advice_repeats_its_confirming_run():
    inputs = torch.randn(2048, 8, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 0, 8)

    def run(trial):
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 1)
        decay = ls.schedules.linear(trial.lr, 0.0, steps=trial.steps - trial.warmup_steps)
        lr = ls.schedules.warmup(decay, steps=trial.warmup_steps)
        optimizer = ls.SGD(model.parameters(), lr=lr, momentum=trial.momentum)
        for rows in torch.randint(2048, (trial.steps, trial.batch_size)):
            (model(inputs[rows])[:, 0] - inputs[rows].sum(1)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (model(inputs)[:, 0] - inputs.sum(1)).square().mean()

    advice = ls.advise(run, batch_size=256, examples=10_240, lr=0.01, reference_batch_size=16)
    assert run(advice).item() == advice.loss < advice.own_loss / 10


def test_the_other_settings_follow_the_published_rules():
    advice = ls.advise(bowl, **GIVEN, beta2=0.9999, weight_decay=0.1, weight_average=0.999)
    assert (advice.beta2, advice.weight_average) == pytest.approx((0.9999**32, 0.999**32), abs=1e-4)
    assert advice.lr * advice.weight_decay == pytest.approx(32 * 0.01 * 0.1, rel=0.01)
    own = advice.trials[-2][0]
    assert (own.lr, own.momentum, own.beta2, own.weight_decay, own.weight_average) == (
        0.01,
        0.9,
        0.9999,
        0.1,
        0.999,
    )
    bounded = [ls.advise(bowl, **GIVEN, beta2=beta2, weight_decay=5) for beta2 in (0.99, 0.9)]
    assert [each.beta2 for each in bounded] == [0.95, 0.9]
    assert bounded[0].lr * bounded[0].weight_decay == pytest.approx(0.1, rel=0.01)


def test_a_loop_without_momentum_pays_for_no_search_of_it():
    advice = ls.advise(lambda trial: 1 + math.log(trial.lr) ** 2, **GIVEN, momentum=None)
    assert {trial.momentum for trial, _ in advice.trials} == {None}


@pytest.mark.parametrize("failure", [math.nan, -math.inf, FloatingPointError(), torch.OutOfMemoryError()])
def test_the_advice_stays_below_a_learning_rate_that_fails(failure):
    def run(trial):
        if trial.lr <= 0.04:
            return bowl(trial)
        if isinstance(failure, Exception):
            raise failure
        return failure

    advice = ls.advise(run, **GIVEN)
    assert advice.outcome == "confirmed"
    assert 0.015 < advice.lr <= 0.04


def test_a_whole_run_that_diverges_leaves_the_users_own_settings():
    advice = ls.advise(
        lambda trial: math.nan if trial.is_full_length and trial.lr > 0.01 else bowl(trial), **GIVEN
    )
    assert (advice.outcome, advice.lr, advice.momentum, advice.warmup_steps) == ("kept", 0.01, 0.9, 5)


@pytest.mark.parametrize(
    ("fails", "message"), [(lambda _: True, "Every trial"), (lambda t: t.is_full_length, "whole")]
)
def test_there_is_no_advice_if_nothing_trains(fails, message):
    with pytest.raises(RuntimeError, match=message):
        ls.advise(lambda trial: math.nan if fails(trial) else bowl(trial), **GIVEN)


def up_to(size):
    def run(trial):
        torch.empty(2**60 if trial.batch_size > size else 1, dtype=torch.uint8)
        return bowl(trial)

    return run


@pytest.mark.parametrize("size", [32, 128, 512])
def test_a_batch_that_runs_out_of_memory_gives_unconfirmed_advice_from_smaller_batches(size):
    with pytest.warns(UserWarning, match="runs out of memory. Let run accumulate"):
        advice = ls.advise(up_to(size), **GIVEN)
    assert (advice.outcome, advice.lr, advice.loss) == ("untested", 0.01, None)
    assert (advice.unconfirmed.batch_size, advice.unconfirmed.lr) == (1024, pytest.approx(0.1, rel=0.2))
    assert examples_in(advice) <= 4 * 102_400


def test_there_is_no_advice_if_the_reference_batch_runs_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError, match="even batch size 32"):
        ls.advise(up_to(0), **GIVEN)


def test_a_budget_without_room_for_whole_runs_changes_nothing():
    with pytest.warns(UserWarning, match="a budget of 1.5 runs is too small"):
        advice = ls.advise(bowl, **GIVEN, budget=1.5)
    assert (advice.outcome, advice.lr) == ("untested", 0.01)
    assert examples_in(advice) <= 1.5 * 102_400


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_search_goes_on_from_its_record_and_trains_nothing_twice(tmp_path, error):
    finished, record = [], tmp_path / "new" / "search.json"

    def run(trial, stops_after=None):
        if len(finished) == stops_after:
            raise error
        finished.append(trial)
        return math.nan if trial.lr > 0.11 else bowl(trial)

    for count in (0, 5, 13):
        with pytest.raises(error):
            ls.advise(lambda trial, count=count: run(trial, count), **GIVEN, record=record)
    resumed = ls.advise(run, **GIVEN | {"lr": np.float64(0.01)}, record=str(record))
    assert finished == [trial for trial, _ in resumed.trials]
    assert resumed == ls.advise(run, **GIVEN)


@pytest.mark.parametrize("content", ["other search", "", "[]", '{"format_version": 2}', "my notes"])
def test_a_file_that_is_not_this_searchs_record_is_refused_and_kept(tmp_path, content):
    record = tmp_path / "search.json"
    ls.advise(bowl, **GIVEN | {"lr": 0.02}, record=record)
    if content != "other search":
        record.write_text(content)
    before = record.read_bytes()
    with pytest.raises(ValueError, match=r"with lr=0\.02, not 0\.01|is not a record"):
        ls.advise(bowl, **GIVEN, record=record)
    assert record.read_bytes() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size": 10.5}, "batch_size must be a whole number"),
        ({"lr": None}, "lr must be a finite number above 0"),
        ({"momentum": 1}, "momentum must be"),
        ({"examples": 100}, "must be at least batch_size"),
        ({"budget": 0.001}, "less than one trial"),
        ({"run": None}, "run must be a function"),
        ({"run": lambda trial: {"loss": 1}}, "as one number"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ls.advise(**{"run": bowl} | GIVEN | changes)


@pytest.mark.slow
def test_it_needs_nothing_beyond_the_core_dependencies():
    code = f"import sys, longstride as ls; ls.advise(lambda trial: trial.lr, **{GIVEN}); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "longstride.advice" in modules
    assert not {"longstride.train", "pydantic", "matplotlib", "typer", "rich", "numba"} & set(modules)


@on_ranks(2, devices=["cpu"])
def test_ranks_with_different_losses_run_the_same_trials():
    rank, record = dist.get_rank(), folder() / f"search-{dist.get_rank()}.json"
    advice = ls.advise(lambda trial: bowl(trial) + (2 * rank - 1) * trial.lr, **GIVEN, record=record)
    assert advice.lr == pytest.approx(0.1, rel=0.1)
    assert advice.loss == pytest.approx(bowl(advice))
    assert (
        len(json.loads(record.read_text())["trials"]) == len(advice.trials)
        if rank == 0
        else not record.exists()
    )
