"""From the flags of `advise` to the batch sizes and durations of its trials, and their shares of the budget."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor

from longstride._search import stages
from longstride._search.ladder import Setting
from longstride.train.data import Data
from longstride.train.model.build import build_model, build_reference_model
from longstride.train.output.logs.console import say
from longstride.train.recipe.durations import canonical_duration
from longstride.train.recipe.keys import OptimizerTable, Recipe
from longstride.train.recipe.schedule import build_schedule
from longstride.train.recipe_data import data_for
from longstride.train.run import sample_of
from longstride.train.support.errors import TrainingError
from longstride.train.update.optimizer import build_optimizer, check_optimizer
from longstride.tune.advice.resizing import Resizer
from longstride.tune.flags import Flags

_FEWEST_PILOT_UPDATES = 20
# Every trial ends with an evaluation, so a large training set gives up less than a tenth of its examples.
_MOST_HELD_OUT = 10_000
# Batch norm is unreliable on fewer examples than this. A sequence has many tokens, so two sequences are enough.
_SMALLEST_BATCH, _FEWEST_SEQUENCES = 16, 2
# Without --batch-size, the trials take up to 8 times the recipe's batch size, if that leaves a run 100 updates.
_MOST_GROWTH, _UPDATES_LEFT = 8, 100
# The pilot runs are then shorter too, because the main trials must reach their loss to be compared with them.
_PILOT_SHARE_WITHOUT_SIZE = 1 / 24
# This share of the trials' budget goes to the critical batch size: without --batch-size, or from this budget on.
_FOR_THE_COMPARISON, _BUDGET_TO_COMPARE = 0.2, 5
# Two batch sizes must be at least this factor apart to show the critical batch size.
FAR_ENOUGH_APART = 4


class SearchPlan:
    """The plan for the recipe `source`. The other arguments are the flags of `advise`, which this checks.

    Costs are counted in examples on the recipe's model. An example on the reference model counts `reference_share`.

    Attributes:
        own_size, size: The recipe's batch size, and the largest batch size that may be advised.
        is_size_given: Whether the advice must be for `size`. If not, it is for a size near the critical batch size.
        holding_out: The keys that give every run a validation split, if the recipe has none.
        confirms: Whether the budget covers the two whole runs. If not, all of it goes to the trials.
        confirms_on_reference: Whether the whole runs, too, are of the reference model.
        limit, search_limit: The highest cost of all runs together, and of the trials alone.
        for_the_comparison: The part of `search_limit` that is held back to compare batch sizes.
        pilot_run, main_trial: Settings with the batch size and the steps of those two kinds of trial.
    """

    def __init__(
        self,
        source: str,
        given: Flags,
        size: int | None = None,
        budget: float | None = None,
        optimizers: str | None = None,
        length: str | None = None,
        nproc: int = 1,
    ) -> None:
        self.name, self.given, self.nproc = Path(source).stem, given, nproc
        recipe = given.load(source)
        data = _checked_data(recipe)
        self.resizer = resizer = Resizer(recipe, len(data.train), nproc)
        build_schedule(recipe, resizer.timeline)
        if budget is not None and not 0 < budget < math.inf:
            raise TrainingError(f"--budget is a number of whole runs, and must be above 0, not {budget:g}.")
        if size is not None and size > resizer.count:
            raise TrainingError(f"--batch-size {size:,} exceeds the {resizer.count:,} training examples.")
        self.run_examples, self.is_size_given = resizer.examples, size is not None
        self.optimizers = _checked_optimizers(resizer, [] if optimizers is None else optimizers.split(","))
        self.holding_out, self.reference_share = _holding_out(recipe, data), _reference_share(recipe, data)
        self._smallest = (
            max(_FEWEST_SEQUENCES, nproc) if data.sequence_length else max(_SMALLEST_BATCH, 2 * nproc)
        )
        self._default_pilot_share = stages.PILOT_SHARE if size else _PILOT_SHARE_WITHOUT_SIZE
        self._pilot_share = 0 if length is None else _as_share_of_run(resizer, length)

        self.own_size = own = min(resizer.timeline.batch_size, resizer.count)
        leaves_enough = 2 ** math.floor(math.log2(max(1, self.run_examples / _UPDATES_LEFT)))
        self.size = size or min(max(own, min(_MOST_GROWTH * own, leaves_enough)), resizer.count)
        self._share_out(budget)
        for each in sorted({self.size, self.main_trial.batch_size, self.pilot_run.batch_size}, reverse=True):
            resizer.check_schedule_can_be_rescaled(each)

    def own(self, size: int) -> Setting:
        """The whole run of the recipe's own settings at this batch size."""
        return self.resizer.own(size)._replace(on_reference=self.confirms_on_reference)

    def _share_out(self, budget: float | None) -> None:
        resizer, share, count = self.resizer, self.reference_share, len(self.optimizers)
        lengthening = max(1, self._pilot_share / self._default_pilot_share)
        self.budget = budget or share * (stages.WHOLE_RUNS + stages.RUNS_FOR_TRIALS * lengthening)
        self.limit = self.budget * self.run_examples

        # The whole runs must fit at every batch size that may be advised.
        shortest_pilot, shortest = self._trials(0)
        powers = [] if self.is_size_given else range(self.size.bit_length())
        advisable = {self.size, *(max(shortest_pilot.batch_size, 2**power) for power in powers)}
        whole_run = max(resizer.cost(resizer.own(each)) for each in advisable)
        for_first_trials = count * share * resizer.cost(shortest)
        # This budget would cover whole runs of the recipe's model, and a search that is worth confirming.
        needed = (stages.WHOLE_RUNS * whole_run + 3 * for_first_trials) / self.run_examples
        needed = max(needed, stages.WHOLE_RUNS + stages.RUNS_FOR_TRIALS * share)
        self.budget_to_confirm = math.ceil(10 * needed) / 10
        if for_first_trials > self.limit:
            raise TrainingError(
                f"A budget of {self.budget:g} runs is less than one trial of {shortest.steps} updates at batch "
                f"{shortest.batch_size:,} for each optimizer. Give --budget {self.budget_to_confirm:g} or more."
            )

        self.confirms_on_reference = (
            bool(resizer.recipe.reference_model) and self.budget < self.budget_to_confirm
        )
        price = share if self.confirms_on_reference else 1
        held_back = stages.runs_held_back(self.budget / price) * whole_run * price
        self.confirms = held_back + for_first_trials <= self.limit
        self.search_limit = self.limit - held_back if self.confirms else self.limit
        runs = self.search_limit / (share * self.run_examples * count * lengthening)
        self.pilot_run, self.main_trial = self._trials(
            lengthening * stages.trial_scale(runs / stages.RUNS_FOR_TRIALS)
        )

        compares = not self.is_size_given or self.budget / share >= _BUDGET_TO_COMPARE
        self.for_the_comparison = compares * _FOR_THE_COMPARISON * self.search_limit
        # No trial is smaller than the shortest, so the search for each optimizer has room for one trial.
        self.for_the_comparison = min(self.for_the_comparison, self.search_limit - for_first_trials)

    def _trials(self, scale: float) -> tuple[Setting, Setting]:
        """A pilot run and a main trial, at `scale` times their default costs."""
        shares = self._pilot_share or self._default_pilot_share * scale, stages.MAIN_SHARE * scale
        whole, own = self.resizer.own(self.size), self.own_size
        if self.is_size_given:
            pilot, main = (stages.scaled_down(whole, share, self._smallest) for share in shares)
            # Rounding must not bring the two batch sizes too close to compare.
            if self._smallest <= (apart := main.batch_size // FAR_ENOUGH_APART) == pilot.batch_size - 1:
                pilot = pilot._replace(batch_size=apart)
        else:
            # The critical batch size is sought between a small batch size and the largest batch size.
            is_apart = FAR_ENOUGH_APART * own <= self.size
            small = own if is_apart else min(self.size, max(2, self.size // _MOST_GROWTH))
            pilot = stages.scaled_down(self.resizer.own(small), shares[0], smallest=small)
            main = stages.scaled_down(whole, shares[1], smallest=self.size)
        on_reference = bool(self.resizer.recipe.reference_model)
        return pilot._replace(on_reference=on_reference), main._replace(on_reference=on_reference)


def _checked_data(recipe: Recipe) -> Data:
    if not recipe.optimizer.lr:
        raise TrainingError(
            'advise scales optimizer.lr, which this recipe lacks. Write its learning rates as "0.1 lr".'
        )
    data = data_for(recipe)
    for note in data.notes:  # The trials do not print these.
        say(note)
    return data


def _holding_out(recipe: Recipe, data: Data) -> dict[str, Any]:
    """The training set keeps its size, so that a whole run has the real run's updates and its short last batches."""
    if recipe.data.validation is not None:
        return {}
    most = getattr(data.train, "most_evaluated", _MOST_HELD_OUT)
    return {"data.validation": max(1, min(len(data.train) // 10, most)), "data.refill_held_out": True}


def _reference_share(recipe: Recipe, data: Data) -> float:
    """The reference model's weights, as a share of the model's weights. The work of an update goes by that share."""
    if not recipe.reference_model:
        return 1.0
    if recipe.init_weights is not None:
        raise TrainingError(
            "advise trains the reference model, which init_weights does not fit. Remove either key."
        )
    inputs = sample_of(data, 1, recipe.seed).inputs
    reference = build_reference_model(recipe, data, inputs)
    try:
        model = build_model(recipe.model, data, inputs, on_meta=True)
    except TrainingError:  # Some models cannot be built on the meta device.
        model = build_model(recipe.model, data, inputs)
    # The trials may never build the model itself, so what would stop its run is refused here.
    build_optimizer(recipe.optimizer, model, lambda _: 1e-3, reference_model=reference)
    assert reference is not None
    return sum(map(Tensor.numel, reference.parameters())) / sum(map(Tensor.numel, model.parameters()))


def _checked_optimizers(resizer: Resizer, typed: list[str]) -> list[str]:
    if not all(name.strip() for name in typed):
        raise TrainingError("--optimizers takes names between commas, such as adamw,lamb,muon.")
    own = resizer.own(resizer.timeline.batch_size)
    names = [OptimizerTable(name=name).name for name in typed] or [own.optimizer]
    for name in names:
        try:
            check_optimizer(resizer.resized(own._replace(optimizer=name, lr=1e-3)).optimizer, lambda _: 1e-3)
        except TrainingError as error:
            context = "" if name == own.optimizer else f"--optimizers cannot try {name} on this recipe. "
            raise TrainingError(f"{context}{error}") from None
    return list(dict.fromkeys(names))


def _as_share_of_run(resizer: Resizer, length: str) -> float:
    timeline = resizer.timeline.steady
    try:
        steps = timeline.updates(canonical_duration(length))
    except ValueError as error:
        raise TrainingError(f"--length is {length!r}, but {error}.") from None
    if steps < _FEWEST_PILOT_UPDATES:
        raise TrainingError(f"--length is {steps} updates, and advise needs {_FEWEST_PILOT_UPDATES} or more.")
    return timeline.examples_after(steps) / resizer.examples
