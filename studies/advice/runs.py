"""Trains variations of a recipe in memory, and keeps their scores in a file, so that a study can be stopped."""

import json
import math
import shlex
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

from longstride.train import loop
from longstride.train.distributed.joining import join_ranks
from longstride.train.recipe.file import load_recipe
from longstride.train.recipe.schedule import base_lr
from longstride.train.recipe_data import data_for
from longstride.train.run import build_run
from longstride.train.support.errors import Diverged
from longstride.tune.advice.command import advise
from longstride.tune.advice.plan import SearchPlan
from longstride.tune.flags import Flags

QUIET = ["eval_every=none", "checkpoint_every=none", "device=cpu"]
SEEDS = (1, 2, 3)  # Every search has seed 0.
_DATA = {}


class Runs:
    """`source` is a recipe's name or file. `given` are the `--set` flags that all its runs share."""

    def __init__(self, source, file: Path, given=()):
        self.source, self.given, self._file = str(source), [*QUIET, *given], file
        self.recipe = load_recipe(self.source, self.given)
        self.metric = "loss" if self.recipe.data.name == "python-source" else "accuracy"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()

    def train(self, *overrides):
        """The scores on the test set, or on the validation split if the overrides make one."""
        key = " ".join([*self.given[len(QUIET) :], *overrides])
        kept = dict(map(json.loads, self._file.read_text().splitlines()))
        if key not in kept:
            kept[key] = _scores(load_recipe(self.source, [*self.given, *overrides]))
            with self._file.open("a") as file:
                print(json.dumps([key, kept[key]]), file=file)
        return kept[key]

    def badness(self, *overrides):
        scores = self.train(*overrides, "data.validation=10%")
        return -scores["accuracy"] if self.metric == "accuracy" else scores["loss"]

    def on_test_set(self, *overrides, seeds=SEEDS):
        return [self.train(*overrides, f"seed={seed}")[self.metric] for seed in seeds]

    def advise(self, size, *overrides, budget=None):
        """What advice.json holds, and the overrides of the recipe's own settings and of the advised settings."""
        plan = SearchPlan(self.source, Flags([*self.given, *overrides]), size, budget)
        folder = self._file.with_name(f"{self._file.stem}-{size}-budget-{plan.budget:.3g}")
        folder.mkdir(exist_ok=True)
        with (folder / "printed.txt").open("w") as file, redirect_stdout(file):
            advice = advise(plan, folder)
        own = plan.given.changed(plan.resizer.changes(plan.resizer.own(advice["batch_size"])))
        flags = (shlex.split(each)[1::2] for each in (own, advice["flags"]))
        return advice, *([each for each in words if each not in self.given] for words in flags)

    def shown(self, scores, overrides=None):
        """The mean, with half the range of the seeds. Then the learning rate, the momentum and the warm-up."""
        mean, spread = fmean(scores), (max(scores) - min(scores)) / 2
        text = (
            f"{100 * mean:.2f} ± {100 * spread:.2f}"
            if self.metric == "accuracy"
            else f"{mean:.3f} ± {spread:.3f}"
        )
        if overrides is None:
            return text
        recipe = load_recipe(self.source, [*self.given, *overrides])
        options = recipe.optimizer.options
        momentum = options.get("momentum", options.get("betas", ["default"])[0])
        return f"{text} ({base_lr(recipe):.3g}, {momentum}, {recipe.schedule.options.get('warmup', 0)})"


def _scores(recipe):
    if (key := repr(recipe.data)) not in _DATA:
        _DATA[key] = data_for(recipe)
    with join_ranks(recipe.device, recipe.timeout_seconds) as cluster:
        run = build_run(recipe, _DATA[key], cluster)
        try:
            for _ in loop.updates(run, is_logged=lambda _: False):
                if not math.isfinite(run.passes.loss_meter.all_reduce_loss()):
                    raise Diverged("")
            loop.evaluate(run)
        except Diverged:
            return {"loss": math.inf, "accuracy": 0.0}
    return dict(run.progress.scores)
