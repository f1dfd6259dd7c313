"""Runs the trials of `advise` with the trainer: short trials in memory, and whole runs in folders of their own."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress

import torch

from longstride import NoiseScale
from longstride._search.ladder import Setting
from longstride._search.trial import NoiseStretch, Trial
from longstride.train.distributed.cluster import Cluster
from longstride.train.main import train, train_in_memory
from longstride.train.output.logs.console import say
from longstride.train.output.logs.metrics import METRICS_FILE
from longstride.train.recipe.keys import Recipe
from longstride.train.recipe_data import data_for
from longstride.train.support.errors import Diverged
from longstride.tune.advice.folder import AdviceFolder
from longstride.tune.advice.plan import SearchPlan
from longstride.tune.flags import with_changes

# A high learning rate looks bad in mid-run and may still end best. A trial is therefore dropped only after 40% of its
# updates, when the leader has a loss that is lower by 5%, and had a lower loss after a third as many updates.
_JUDGED_FROM, _EXCESS, _LAG = 0.4, 0.05, 3
# A trial whose loss has blown up must end this share below the untrained loss to count as having recovered.
_LEAST_FALL = 0.02
# The noise scale is measured over stretches of at least a tenth of the trial. A stretch goes on until the top of its
# range is at most twice the bottom.
_MOST_STRETCHES, _WIDEST_RANGE = 10, 2.0


class TrialRunner:
    """Every rank has a runner and makes the same calls, and all ranks get the same trials."""

    def __init__(self, plan: SearchPlan, cluster: Cluster, folder: AdviceFolder) -> None:
        self._plan, self._resizer, self._cluster, self._folder = plan, plan.resizer, cluster, folder
        self._untrained_loss = math.nan
        with cluster.fail_on_all_ranks():
            self._data = data_for(with_changes(plan.resizer.recipe, plan.holding_out))

    def run(self, setting: Setting, leader: Trial | None) -> Trial[Setting]:
        """Train a setting, unless the folder has its result."""
        # If the whole runs are of the model itself, even a full-length run of the reference model is only a trial.
        is_narrow_trial = setting.on_reference and not self._plan.confirms_on_reference
        is_short = is_narrow_trial or self._resizer.is_short(setting)
        trial, source = self._folder.recorded(setting, needs_folder=not is_short), " (from the record)"
        if trial is None:
            trial, source = self._run_short(setting, leader) if is_short else self._run_whole(setting), ""
            self._folder.add(trial)
        if math.isnan(self._untrained_loss):
            self._untrained_loss = trial.untrained_loss
        if self._cluster.is_main:
            ending = f"loss {trial.loss:.4f}" if trial.scores else trial.status
            say(f"{setting}: {ending} after {trial.updates:,} updates{source}")
        return trial

    def _run_whole(self, setting: Setting) -> Trial[Setting]:
        """This is a run of `longstride train`, which resumes if it was interrupted."""
        changes = self._plan.holding_out | dict.fromkeys(("target_accuracy", "log"))
        recipe, result = with_changes(self._resizer.resized(setting), changes), None
        out = self._folder.for_run(recipe)
        with suppress(Diverged), open(os.devnull, "w") as null, redirect_stdout(null):
            result = train(recipe, out, show_progress=False)
        rows = []
        with self._cluster.fail_on_all_ranks():
            if self._cluster.is_main:
                rows = [json.loads(line) for line in (out / METRICS_FILE).read_bytes().splitlines()]
        rows = self._cluster.broadcast(rows)
        # A run that diverges is charged in full, as the trainer does not say when it stopped.
        trial = Trial(setting, updates=setting.steps, examples=self._resizer.cost(setting), folder=out.name)
        peak = max((row.get("batch_loss") or -math.inf for row in rows), default=-math.inf)
        if result is None or self._has_collapsed(peak, result["loss"]):
            return trial
        names = next(row for row in reversed(rows) if "loss" in row).keys() - {"step", "epoch"}
        scores = {
            name: math.nan if value is None else value for name, value in result.items() if name in names
        }
        metric = result["best"]["metric"]
        return self._finished(trial, scores, "loss" if metric.startswith("train_") else metric)

    def _run_short(self, setting: Setting, leader: Trial | None) -> Trial[Setting]:
        """Stop early if the trial diverges or falls far behind the `leader`."""
        trial, recipe, result = Trial(setting), self._recipe_for(setting), None
        losses, running_totals = [], [0.0]

        def after_update(loss: float, noise: NoiseScale | None) -> bool:
            trial.updates += 1
            losses.append(loss)
            running_totals.append(running_totals[-1] + loss)
            recent = math.ceil(trial.updates / 4)
            trial.smoothed_losses.append((running_totals[-1] - running_totals[-1 - recent]) / recent)
            if not math.isfinite(loss):
                return False
            if leader is not None and _is_far_behind(trial.smoothed_losses, leader.smoothed_losses):
                trial.status = "dropped"
                return False
            if noise is not None:
                _record_noise_scale(trial, noise)
            return True

        with suppress(Diverged):
            result = train_in_memory(
                recipe,
                self._cluster,
                data=self._data,
                after_update=after_update,
                score_untrained=self._note_untrained_loss if math.isnan(self._untrained_loss) else None,
            )
        trial.examples = self._resizer.cost(setting._replace(steps=trial.updates))
        trial.untrained_loss = self._untrained_loss
        if result is None or self._has_collapsed(max(losses), result.scores["loss"]):
            return trial
        return self._finished(trial, result.scores, result.best_metric)

    def _finished(self, trial: Trial[Setting], scores: dict[str, float], metric: str) -> Trial[Setting]:
        recipe = self._resizer.recipe
        # Another metric has replaced a metric of the training set.
        if recipe.best_metric not in (None, metric):
            recipe = recipe.model_copy(update={"best_mode": None})
        trial.status, trial.scores, trial.untrained_loss = "finished", scores, self._untrained_loss
        trial.metric, trial.maximises = metric, recipe.maximises(metric)
        trial.targets = int(scores["examples"]) * (self._data.sequence_length or 1)
        return trial

    def _recipe_for(self, setting: Setting) -> Recipe:
        """Turn off what a trial does not need. None of these keys affects the weights."""
        # CUDA graphs cannot measure the noise scale, which `train_in_memory` measures without the recipe's key.
        changes: dict[str, object] = dict.fromkeys(("cuda_graphs", "noise_scale", "eval_train"), False)
        changes |= dict.fromkeys(("eval_every", "checkpoint_every", "target_accuracy", "mlperf_log", "log"))
        if (self._resizer.recipe.best_metric or "").startswith("train_"):
            changes |= dict.fromkeys(("best_metric", "best_mode"))
        return with_changes(self._resizer.resized(setting), changes | self._resizer.squeezing(setting))

    def _note_untrained_loss(self, scores: dict[str, float]) -> None:
        self._untrained_loss = scores["loss"]

    def _has_collapsed(self, peak_loss: float, final_loss: float) -> bool:
        """A model whose loss has blown up often settles at chance level, with a finite loss."""
        start, scale = self._untrained_loss, abs(self._untrained_loss)
        return peak_loss > start + scale and final_loss > start - _LEAST_FALL * scale


def _is_far_behind(losses: Sequence[float], leading: Sequence[float]) -> bool:
    """Compare the lowest of `losses` so far with the leader's losses, so that a passing spike drops no trial."""
    step = len(losses)
    if not _JUDGED_FROM * len(leading) <= step < len(leading):
        return False
    return min(losses) > max(leading[step // _LAG], leading[step - 1] + _EXCESS * abs(leading[step - 1]))


def _record_noise_scale(trial: Trial[Setting], noise: NoiseScale) -> None:
    """If the current stretch is long and precise enough, add it to the trial and start the next stretch."""
    first = trial.noise_scales[-1].end if trial.noise_scales else 0
    is_last = trial.updates == trial.setting.steps
    if is_last or (trial.updates - first) * _MOST_STRETCHES >= trial.setting.steps:
        value, low, high, *_ = noise.estimate()
        if value and low and high and (is_last or high <= _WIDEST_RANGE * low):
            trial.noise_scales.append(NoiseStretch(first, trial.updates, value, low, high))
            unused = NoiseScale([torch.zeros(1, requires_grad=True)])
            noise.load_state_dict(unused.state_dict())
