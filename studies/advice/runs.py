"""Trains variations of a recipe in memory, and keeps their scores in a file, so that a study can be stopped."""

import json
import math
import time
from pathlib import Path

from longstride.train import loop
from longstride.train.distributed.joining import join_ranks
from longstride.train.recipe.file import load_recipe
from longstride.train.recipe_data import data_for
from longstride.train.run import build_run
from longstride.train.support.errors import Diverged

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
            started = time.perf_counter()
            kept[key] = _scores(load_recipe(self.source, [*self.given, *overrides]))
            kept[key]["seconds"] = round(time.perf_counter() - started, 2)
            with self._file.open("a") as file:
                print(json.dumps([key, kept[key]]), file=file)
        return kept[key]

    def badness(self, *overrides):
        scores = self.train(*overrides, "data.validation=10%")
        return -scores["accuracy"] if self.metric == "accuracy" else scores["loss"]

    def on_test_set(self, *overrides, seeds=SEEDS):
        return [self.train(*overrides, f"seed={seed}")[self.metric] for seed in seeds]

    def shown(self, score):
        return format(score, ".2%" if self.metric == "accuracy" else ".3f")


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
