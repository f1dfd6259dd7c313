import numpy as np
import pytest

from longstride._search.ladder import Setting
from longstride.train.distributed.joining import join_ranks
from longstride.train.recipe_data import data_for
from longstride.tune.advice import runner
from longstride.tune.advice.folder import AdviceFolder
from longstride.tune.advice.plan import SearchPlan
from longstride.tune.flags import Flags, with_changes
from tests.train.helpers import OWN, table, write_recipe


def plan_of(folder, **changes):
    return SearchPlan(str(write_recipe(folder / "mine.toml", table(**changes))), Flags())


def trials_of(folder, *learning_rates, **changes):
    """Run a trial of 25 updates at each learning rate. The first trial leads the others."""
    plan = plan_of(folder, data={"name": f"{OWN}:points", "train": 200}, epochs=10, **changes)
    with join_ranks("cpu", 60) as cluster:
        run = runner.TrialRunner(plan, cluster, AdviceFolder(folder, plan.resizer.recipe, cluster)).run
        first, *others = (Setting("lamb", 40, 25, lr) for lr in learning_rates)
        leader = run(first, None)
        return [leader, *(run(setting, leader) for setting in others)]


@pytest.mark.parametrize("is_coupled", [False, True])
def test_the_noise_scale_is_measured_unless_the_loss_couples_examples(tmp_path, is_coupled):
    (trial,) = trials_of(tmp_path, 0.001, micro_batch_size=10, coupled_loss=is_coupled)
    assert (trial.status, bool(trial.noise_scales)) == ("finished", not is_coupled)


def test_a_trial_that_falls_behind_or_diverges_ends_early_and_writes_only_its_record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    leader, slow, wild = trials_of(tmp_path, 0.1, 1e-6, 3e38, target_accuracy=0.01)
    assert (leader.status, leader.updates, leader.examples, leader.targets) == ("finished", 25, 1000, 20)
    assert (slow.status, slow.examples, slow.scores) == ("dropped", 40 * slow.updates, {})
    assert (wild.status, wild.examples) == ("diverged", 40 * wild.updates)
    assert 0 < wild.updates < 10 <= slow.updates < 25
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.toml", "trials.json"]


def test_a_trial_is_dropped_for_being_far_behind_but_not_for_a_spike():
    leading = [2 / (1 + step) ** 0.5 for step in range(100)]
    assert runner._is_far_behind([2.0] * 40, leading)
    assert not runner._is_far_behind([2.0] * 39, leading)
    assert not runner._is_far_behind([*leading[:45], *[2.0] * 5], leading)


@pytest.mark.parametrize("kind", ["points", "text"])
def test_the_examples_that_replace_the_held_out_are_never_held_out_examples(tmp_path, kind):
    letters = np.random.RandomState(0).randint(ord("a"), ord("z"), 3000, dtype=np.uint8)
    (tmp_path / "text.txt").write_bytes(letters.tobytes())
    text = {"name": "text", "path": str(tmp_path / "text.txt"), "sequence_length": 16}
    text |= {"cache": str(tmp_path / "cache"), "objective": "causal"}
    plan = plan_of(tmp_path, **({"data": text, "model": "gpt"} if kind == "text" else {}))
    count, data = plan.resizer.count, data_for(with_changes(plan.resizer.recipe, plan.holding_out))
    trained, scored = (
        [tuple(examples[index][0].tolist()) for index in range(len(examples))]
        for examples in (data.train, data.test)
    )
    assert (len(trained), len(set(trained)), len(scored)) == (count, count - count // 10, count // 10)
    assert set(trained).isdisjoint(scored)
