"""Which trials tune an optimizer for a run, and how their result is carried over to that run.

A trial is a smaller version of the run. The best momentum and warm-up depend most on the number of updates, so a
trial keeps the run's updates where it can, and saves examples through a smaller batch.

1. Pilot runs, of a sixteenth of the run, find the momentum and the rough learning rate.
2. The main trials, of a quarter of the run, find the learning rate and the warm-up. If a larger budget leaves
   room, they also tune the momentum again.
"""

import math
from typing import NamedTuple

from longstride._search.ladder import TOO_CLOSE, Search, Setting, Tuned, bottom_of_parabola, rounded
from longstride._search.trial import Trial

# The default budget is the sum of these. The user's own settings and the advice each get one whole run.
WHOLE_RUNS, RUNS_FOR_TRIALS = 2, 2
DEFAULT_BUDGET = WHOLE_RUNS + RUNS_FOR_TRIALS
# These are shares of a run, if the trials have their default budget. See `trial_scale` for other budgets.
PILOT_SHARE, MAIN_SHARE = 1 / 16, 1 / 4
FEWEST_UPDATES = 10
SHORT_WARMUP, FIRST_WARMUP, LONG_WARMUP = 0.05, 0.2, 0.4

# From this budget on, a whole run is held back for a second attempt at confirming.
_BUDGET_FOR_SECOND_ATTEMPT = 6
# The pilot runs leave the cost of so many main trials unspent.
_MAIN_TRIALS = 4
# The momentum is tuned again if so many main trials still fit. The last of them is left for the warm-up.
_TRIALS_FOR_MOMENTUM = 4
# A trial keeps at least so many of the run's updates.
_UPDATES_KEPT = 300
# The factors between the learning rates that are tried.
COARSE, FINE = 3, 2
# On the ladder of momenta, each rung averages over twice as many updates as the rung below.
_LOWEST_MOMENTUM, _HIGHEST_MOMENTUM, _HIGHEST_FIRST_MOMENTUM = 0.1, 0.98, 0.9
# Short trials with one seed cannot tell apart learning rates that differ by less than this share.
_SAME_LR = 0.15
# A shorter warm-up must lower the loss by this share. Its gain in a whole run is usually larger than in a trial.
_GAIN_OF_SHORTER_WARMUP = 0.004
# On the recipes that we tried, the best learning rate grew about as this power of the batch size. It fell about as
# the same power of the number of updates.
_LR_POWER = 1 / 4


class Found(NamedTuple):
    """The results of the two stages.

    Attributes:
        pilot: None if the budget had no room for pilot runs.
        lowest_diverged_lr: Infinite if no trial has diverged.
    """

    pilot: Tuned | None
    main: Tuned
    lowest_diverged_lr: float


def runs_held_back(budget: float) -> int:
    """How many whole runs of the budget the trials must leave."""
    return WHOLE_RUNS + (budget >= _BUDGET_FOR_SECOND_ATTEMPT)


def trial_scale(budget_scale: float) -> float:
    """By what factor the trials grow if their budget grows by `budget_scale`. A larger budget also buys more trials."""
    return min(budget_scale, math.sqrt(budget_scale))


def scaled_down(whole: Setting, share: float, smallest: int, unit: int = 1) -> Setting:
    """A trial with about this share of the run's examples, whose batch size is a multiple of `unit`.

    A long run gives up updates and batch size alike. The critical batch size grows as the root of a run's examples,
    so the trial's batch then lies as near its critical batch size as the run's batch does.
    """
    if share >= 1:
        return whole
    examples = share * whole.batch_size * whole.steps
    steps = max(math.sqrt(share) * whole.steps, min(whole.steps, _UPDATES_KEPT))
    size = min(whole.batch_size, max(smallest, unit * round(examples / steps / unit)))
    steps = min(whole.steps, max(FEWEST_UPDATES, math.floor(examples / size)))
    return whole._replace(batch_size=size, steps=steps)


def carried(lr: float, source: Setting, target: Setting) -> float:
    """Guess the best learning rate for the target's batch size and updates, from the best for the source's."""
    return lr * (target.batch_size / source.batch_size * source.steps / target.steps) ** _LR_POWER


def first_momentum(steps: int) -> float:
    """In our runs of S updates, the best momentum was near 1 - 2/√S, and rarely above 0.9."""
    return round(min(max(1 - 2 / math.sqrt(steps), 0.5), _HIGHEST_FIRST_MOMENTUM), 2)


def tune(search: Search, start: Setting, main: Setting, warmups: list[float], limit: float) -> Found:
    """Run both stages. The limit must have room for one main trial.

    Args:
        start: The first pilot run. If its momentum is None, the momentum is left alone.
        main: Has the batch size and the steps of the main trials.
        warmups: The other warm-ups that may be tried.
    """
    room = limit - search.spent
    pilot_limit = limit - max(search.cost(main), min(_MAIN_TRIALS * search.cost(main), room / 2))
    if pilot := search.tune_lr(start, COARSE, pilot_limit):
        start = pilot.best.setting._replace(lr=pilot.estimated_lr)
        if pilot.is_inside and start.momentum is not None:
            pilot, momentum = _tune_momentum(search, pilot, pilot_limit)
            start = start._replace(lr=pilot.estimated_lr, momentum=momentum)
    first = start._replace(batch_size=main.batch_size, steps=main.steps).with_lr(
        carried(start.lr, start, main)
    )
    tuned = search.tune_lr(first, FINE, limit)
    assert tuned is not None
    if tuned.is_inside:
        if start.momentum is not None and limit - search.spent >= _TRIALS_FOR_MOMENTUM * search.cost(main):
            # The noise of a pilot run's small batch can hide what a lower momentum gains.
            retuned, _ = _tune_momentum(search, tuned, limit - search.cost(main), TOO_CLOSE)
            tuned = retuned._replace(is_near_cliff=tuned.is_near_cliff)
        tuned = _tune_warmup(search, tuned, warmups, limit)
    diverged = [trial.setting for trial in search.trials if trial.status == "diverged"]
    return Found(
        pilot, tuned, min([math.inf, *(each.lr for each in diverged if each.optimizer == start.optimizer)])
    )


def proposal(found: Found, whole: Setting) -> Setting:
    """The setting that the trials suggest for a run with the batch size and the steps of `whole`."""
    pilot, main, estimate = found.pilot, found.main.best.setting, found.main.estimated_lr
    lr = carried(estimate, main, whole)
    if pilot and pilot.is_inside and found.main.is_inside and main.batch_size < whole.batch_size:
        # If the best learning rate grew more than was guessed between the stages, it will go on to do so.
        surprise = estimate / carried(pilot.estimated_lr, pilot.best.setting, main)
        lr *= math.sqrt(min(max(surprise, 1), FINE))
    # What is unstable in a trial is unstable at a larger batch size too, so the learning rate must not grow near it.
    lr = min(lr, estimate if found.main.is_near_cliff else max(estimate, found.lowest_diverged_lr / FINE))
    return whole._replace(
        optimizer=main.optimizer, lr=rounded(lr), warmup=main.warmup, momentum=main.momentum
    )


def _tune_momentum(
    search: Search, leader: Tuned, limit: float, first_margin: float = 0
) -> tuple[Tuned, float]:
    """Move along the ladder of momenta while the loss falls. Return the best trial, and a smoothed best momentum.

    The first move must lower the loss by the share `first_margin`.
    """
    start, best = leader.best.setting, leader.best
    # The coarse ladder may have missed the best learning rate, which would favour every other momentum.
    if abs(math.log(leader.estimated_lr / start.lr)) > _SAME_LR:
        best = _lowest(best, search.attempt(start.with_lr(leader.estimated_lr), best, limit))

    def momentum_at(rung: float) -> float:
        return round(
            min(max(1 - (1 - (start.momentum or 0)) / 2**rung, _LOWEST_MOMENTUM), _HIGHEST_MOMENTUM), 2
        )

    tried, rung = {0: best}, 0
    for direction in (-1, 1):
        while rung + direction not in tried and momentum_at(rung + direction) != momentum_at(rung):
            setting = tried[rung].setting._replace(momentum=momentum_at(rung + direction))
            # SGD's momentum adds gradients up, so a lower momentum needs a higher learning rate. Adam's does not.
            candidates = setting, setting.with_lr(setting.lr / FINE**direction)
            trials = [search.attempt(each, tried[rung], limit) for each in candidates]
            if not any(trials):
                break
            tried[rung + direction] = _lowest(*trials)
            # Where the momentum hardly matters in a pilot run, chance must not lead far from the first guess.
            if _beats(tried[rung + direction], tried[rung], margin=TOO_CLOSE if rung else first_margin):
                rung += direction
    position = float(rung)
    if {rung - 1, rung + 1} <= tried.keys():
        position += bottom_of_parabola(
            *(max(tried[rung + offset].loss, tried[rung].loss) for offset in (-1, 0, 1))
        )
    # A pilot run's noise blurs the differences between momenta, so the first guess keeps some weight.
    position -= min(max(position / 2, -0.5), 0.5)
    return Tuned(tried[rung], True, tried[rung].setting.lr), momentum_at(position)


def _tune_warmup(search: Search, leader: Tuned, warmups: list[float], limit: float) -> Tuned:
    """Take the first of the warm-ups that beats the leader's.

    A longer warm-up keeps a higher learning rate stable. The longer warm-up is therefore tried with a higher
    learning rate, and it is tried first if instability is what limits the leader's learning rate.
    """
    best = leader.best
    for warmup in sorted(warmups, reverse=leader.is_near_cliff):
        setting, is_longer = best.setting._replace(warmup=warmup), warmup > (best.setting.warmup or 0)
        trial = search.attempt(
            setting.with_lr(setting.lr * math.sqrt(FINE)) if is_longer else setting, best, limit
        )
        margin = TOO_CLOSE if is_longer else _GAIN_OF_SHORTER_WARMUP
        if trial and _beats(trial, best, margin):
            return leader._replace(
                best=trial, estimated_lr=trial.setting.lr if is_longer else leader.estimated_lr
            )
    return leader


def _beats(trial: Trial[Setting], leader: Trial[Setting], margin: float) -> bool:
    """Whether a trial lowers the leader's loss by the share `margin`."""
    return trial.loss < leader.loss - margin * abs(leader.loss)


def _lowest(*trials: Trial[Setting] | None) -> Trial[Setting]:
    return min(filter(None, trials), key=lambda trial: trial.loss)
