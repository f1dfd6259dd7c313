"""Which trials `advise` runs, and in what order.

1. For each optimizer, the two stages of `_search.stages` find the learning rate, the momentum and the warm-up.
2. Longer trials at the pilot runs' batch size show how many examples it needs to do as well as the main trials.
3. Whole runs compare the result with the recipe's own settings.
"""

import math
from dataclasses import dataclass, field

from longstride._search import stages
from longstride._search.ladder import Search, Setting, Tuned, winner
from longstride._search.trial import Trial
from longstride.train.recipe.schedule import base_lr
from longstride.train.support.errors import Diverged
from longstride.tune import critical_batch
from longstride.tune.advice.default_settings import table_for
from longstride.tune.advice.optimizer_keys import has_momentum_to_tune
from longstride.tune.advice.plan import FAR_ENOUGH_APART, SearchPlan
from longstride.tune.advice.runner import TrialRunner

# A learning rate is tuned once it has a worse neighbour on each side.
_TRIALS_TO_COMPARE = 3


@dataclass
class SurveyResult:
    """What the trials showed.

    Attributes:
        cost: The cost of all the trials, in whole runs.
        tuned: Each optimizer's result in the main trials, from the lowest loss to the highest.
        proposed: The setting that the trials suggest for a whole run.
        whole_runs: The recipe's own settings, and then the attempts to beat them. Empty if the budget was too small.
        small_examples: How many examples the pilot runs' batch size needs for the loss of the best main trial.
        why_no_estimate: Why `critical` is None, as a phrase that follows "because".
    """

    trials: list[Trial[Setting]]
    tuned: list[Tuned]
    proposed: Setting
    whole_runs: list[Trial[Setting]] = field(default_factory=list)
    cost: float = 0
    small_examples: float | None = None
    critical: critical_batch.CriticalBatch | None = None
    why_no_estimate: str = ""

    @property
    def best(self) -> Trial[Setting]:
        return self.tuned[0].best


def survey(plan: SearchPlan, runner: TrialRunner) -> SurveyResult:
    """Run all the trials. Every rank calls this, and all ranks make the same choices."""
    search = Search(runner.run, plan.resizer.cost, plan.reference_share)
    results = [_tune(plan, search, name) for name in plan.optimizers]
    results.sort(key=lambda each: each.main.best.loss)
    leading = results[0]
    if not (best := leading.main.best).scores or best.loss >= best.untrained_loss:
        raise Diverged(
            "The loss did not fall in any of the short runs. advise starts from a recipe that trains: change "
            "optimizer.lr, or raise --budget."
        )
    found = SurveyResult(
        search.trials, [each.main for each in results], stages.proposal(leading, plan.own(plan.size))
    )
    found.why_no_estimate = _compare_batch_sizes(plan, search, leading.pilot, found)
    if found.critical and not plan.is_size_given:
        size = min(max(2 ** round(math.log2(found.critical.size)), plan.pilot_run.batch_size), plan.size)
        found.proposed = stages.proposal(leading, plan.own(size))
    if plan.confirms:
        found.whole_runs = _run_whole(plan, search, found.proposed)
    found.cost = search.spent / plan.run_examples
    return found


def _tune(plan: SearchPlan, search: Search, name: str) -> stages.Found:
    """Tune an optimizer, with an equal share of what is left of the budget."""
    resizer, recipe, whole = plan.resizer, plan.resizer.recipe, plan.resizer.own(plan.size)
    lr = stages.carried(base_lr(recipe) or 0, resizer.own(plan.own_size), plan.pilot_run)
    if name != recipe.optimizer.name:
        lr = table_for(name, recipe.optimizer).get("lr", lr)
    momentum = stages.first_momentum(whole.steps) if has_momentum_to_tune(recipe, name) else None
    start = plan.pilot_run._replace(optimizer=name, momentum=momentum).with_lr(lr)

    # A schedule may have no room for a long warm-up, or for any warm-up.
    warmups = [
        warmup
        for warmup in (stages.FIRST_WARMUP, stages.SHORT_WARMUP, stages.LONG_WARMUP)
        if resizer.can_build_schedule(resizer.changes(whole._replace(warmup=warmup)))
    ]
    start = start._replace(warmup=warmups.pop(0) if warmups else None)
    optimizers_left = len(plan.optimizers) - plan.optimizers.index(name)
    limit = search.spent + (plan.search_limit - plan.for_the_comparison - search.spent) / optimizers_left
    return stages.tune(search, start, plan.main_trial, warmups, limit)


def _compare_batch_sizes(plan: SearchPlan, search: Search, pilot: Tuned | None, found: SurveyResult) -> str:
    """Put the critical batch size in `found`, or return the reason why the trials do not show it."""
    best, small, large = found.best, plan.pilot_run.batch_size, plan.main_trial.batch_size
    if not plan.for_the_comparison:
        return "the whole budget went to the search for the settings"
    if FAR_ENOUGH_APART * small > large:
        return f"the trials' batch sizes, {small:,} and {large:,}, are too close to compare"
    if pilot is None or not (pilot.is_inside and found.tuned[0].is_inside):
        return "the budget ran out before both batch sizes were tuned"
    if best.loss > pilot.best.loss:
        return (
            f"batch {large:,} did worse than batch {small:,} did with {pilot.best.examples / best.examples:.0%} as "
            "many examples. That is too early in training to judge by, but suggests a batch well above the "
            "critical size"
        )

    affordable = (plan.search_limit - search.spent) / plan.reference_share / _TRIALS_TO_COMPARE
    start, longer = pilot.best.setting._replace(steps=int(min(affordable, best.examples)) // small), None
    if start.steps >= 2 * pilot.best.updates:
        start = start.with_lr(stages.carried(pilot.estimated_lr, pilot.best.setting, start))
        longer = search.tune_lr(start, stages.COARSE, plan.search_limit)
    if longer is None or not longer.is_inside:
        return f"the budget ran out before batch {small:,} was tuned late enough in training"
    needed = found.small_examples = critical_batch.examples_to_reach(best.loss, pilot.best, longer.best)
    if needed is None:
        return f"the trials at batch {small:,} did not come near enough to the loss of batch {large:,}"
    found.critical = critical_batch.extrapolate(
        {small: needed, large: best.examples}, plan.own_size, plan.run_examples
    )
    side = "above" if (best.examples / needed) ** 2 < large / small else "below"
    uncertain = f"the two batch sizes do not place it within a factor of 2. It may well be {side} both"
    return "" if found.critical else uncertain


def _run_whole(plan: SearchPlan, search: Search, proposed: Setting) -> list[Trial[Setting]]:
    runs = search.confirm(plan.own(proposed.batch_size), proposed, plan.limit)
    if winner(*runs).status != "finished":
        tried = " and ".join(f"{run.setting.lr:.3g}" for run in runs)
        raise Diverged(
            f"There is no advice for batch {proposed.batch_size:,}: whole runs diverged at the learning rates {tried}. "
            "The first is the recipe's own. Lower optimizer.lr, or raise --budget, which makes the trials longer."
        )
    return runs
