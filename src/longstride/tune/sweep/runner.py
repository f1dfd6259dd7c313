"""Runs the trials of a sweep, several at a time. Each trial has a folder, where it resumes or is found finished."""

import os
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path

from longstride._search.trial import Trial
from longstride.train.distributed.launch import run_jobs
from longstride.train.main import score_on_test_split, train
from longstride.train.output.folder import remove_outdated
from longstride.train.output.logs.console import json_safe, say
from longstride.train.support.errors import DIVERGED_ADVICE, Diverged, Interrupted, TrainingError
from longstride.tune.folder import read_json, write_json
from longstride.tune.sweep import migration
from longstride.tune.sweep.grid import GridPoint
from longstride.tune.sweep.inputs import Inputs


class GridRunner:
    def __init__(self, folder: Path, jobs: int) -> None:
        self._folder, self._jobs, self._inputs = folder, jobs, Inputs()

    def run(self, points: Sequence[GridPoint]) -> list[Trial[GridPoint]]:
        """Train the points that have not finished, and return the trials of all the points."""
        for point in points:
            self._inputs.check_can_keep(self._folder / point.folder, point.recipe)
        remove_outdated(self._folder, "sweep.json", "sweep.csv", "sweep.png")
        waiting = [point for point in points if self._ended_trial(point) is None]
        if len(waiting) < len(points):
            say(f"{len(points) - len(waiting)} of {len(points)} runs have finished already.")
        numbered = [(f"[{number}/{len(waiting)}]", point) for number, point in enumerate(waiting, start=1)]
        if (jobs := min(self._jobs, len(waiting))) > 1:
            self._inputs.check_code_is_as_imported()
            run_jobs(self._train, numbered, jobs)
        else:
            for each in numbered:
                self._train(each)
        return [self._ended_trial(point) or Trial(point) for point in points]

    def test_score(self, point: GridPoint, metric: str) -> float | None:
        """Score a finished run's weights on the test split, unless that has been done before."""
        out = self._folder / point.folder
        if not (out / "test.json").exists():
            scores = score_on_test_split(point.recipe, out / "weights.pt", saved=migration.data_state(out))
            write_json(out / "test.json", json_safe(scores))
        return read_json(out / "test.json").get(metric)

    def _train(self, numbered: tuple[str, GridPoint]) -> None:
        number, point = numbered
        out = self._folder / point.folder
        try:
            with open(os.devnull, "w") as null, redirect_stdout(null), self._inputs.record(out, point.recipe):
                result = train(point.recipe, out, show_progress=False)
            metric = result["best"]["metric"]
            score = "none" if result[metric] is None else f"{result[metric]:.4g}"
            say(f"{number} {point}: {metric} {score} after {result['steps']:,} updates")
        except Diverged as error:
            reason = str(error).removesuffix(DIVERGED_ADVICE).strip()
            write_json(out / "diverged.json", {"diverged": reason})
            say(f"{number} {point}: diverged. {reason}")
        except Interrupted:
            raise
        except TrainingError as error:
            # As with `train`, a refused recipe leaves nothing behind.
            if not (out / "resolved.toml").exists():
                with suppress(OSError):
                    remove_outdated(out, migration.INPUTS_FILE, ".lock")
                    out.rmdir()
            raise TrainingError(f"{point}: {error}") from None

    def _ended_trial(self, point: GridPoint) -> Trial[GridPoint] | None:
        """Read a trial from its folder. None if the run has neither finished nor diverged."""
        out = self._folder / point.folder
        if not (out / "result.json").exists():
            return Trial(point, "diverged") if (out / "diverged.json").exists() else None
        result = read_json(out / "result.json")
        metric = result["best"]["metric"]
        has_missed = point.recipe.target_accuracy is not None and result["stopped_by"] != "target_accuracy"
        return Trial(
            point,
            "missed the target" if has_missed else "finished",
            updates=result["steps"],
            examples=result["examples_trained"],
            scores={name: result[name] for name in ("loss", "accuracy", metric) if result[name] is not None},
            metric=metric,
            maximises=point.recipe.maximises(metric),
            seconds=result["seconds"],
        )
