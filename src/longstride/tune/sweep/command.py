"""`longstride sweep`: run a grid of recipes, choose on the validation split, and report."""

from collections.abc import Sequence
from pathlib import Path

from longstride._messages import unknown
from longstride.train.output.logs.console import say
from longstride.train.support.errors import TrainingError
from longstride.tune.folder import command_folder
from longstride.tune.sweep import migration, report, widening
from longstride.tune.sweep.grid import Grid, check_mixtures_are_comparable
from longstride.tune.sweep.runner import GridRunner
from longstride.tune.sweep.standings import Standings, mean_of


def sweep(grid: Grid, out: Path | None, by: str | None, jobs: int, widen: Sequence[str]) -> None:
    """Run the sweep, or what is left of it in `out`. The other arguments are the command's flags."""
    if grid.given.data is not None and "data.path" in grid.axes:
        raise TrainingError("--data would replace every value of --over data.path. Leave out one of them.")
    choices = [*(key for key in grid.axes if key != "seed"), "none"]
    by = by or ("batch_size" if "batch_size" in grid.axes else "none")
    if by not in choices:
        raise TrainingError(unknown("--by key", by, choices))
    by = None if by == "none" else by
    grid, widen = grid._replace(defaults=migration.old_defaults(out)), list(dict.fromkeys(widen))
    points = grid.points()
    check_mixtures_are_comparable(points, by)
    for key in widen:
        widening.check_key(key, by, grid, points)

    with command_folder(out, f"{points[0].name}-sweep") as folder:
        say(f"{len(points)} runs, {jobs} at a time. Writing to {folder}")
        for key, value in grid.defaults.items():
            say(f'An earlier release began this sweep, so {key} keeps its old default, "{value}".')
        runner = GridRunner(folder, jobs)
        standings = widening.widen(Standings(runner.run(points), by), widen, grid, runner)
        if standings.target is None:
            for best in standings.chosen:
                best.test_score = mean_of(runner.test_score(each, standings.metric) for each in best.points)
        report.write_and_print(standings, grid, folder)
