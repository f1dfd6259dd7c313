"""`--widen KEY`: adding runs to a sweep whose best value of that key lies at an end of the grid."""

from collections.abc import Sequence
from functools import cache
from itertools import product

from longstride._messages import unknown
from longstride._search.ladder import next_rung
from longstride.train.output.logs.console import say
from longstride.train.support.errors import TrainingError
from longstride.tune.sweep.grid import MULTIPLE, Grid, GridPoint, is_number, value_of
from longstride.tune.sweep.runner import GridRunner
from longstride.tune.sweep.standings import Candidate, Standings

# A score may improve without end, for example with a model's width.
_MOST_ROUNDS = 8


def check_key(key: str, by: str | None, grid: Grid, points: Sequence[GridPoint]) -> None:
    if key in (by, "seed"):
        raise TrainingError(f"No best is chosen among the values of {key}, so it cannot be widened.")
    if key not in grid.axes:
        raise TrainingError(f"{unknown('--widen key', key, grid.axes)} It must be in an --over.")
    values = [value_of(point.recipe, key) for point in points]
    if len(grid.axes[key]) < 2 or not all(is_number(value) and value > 0 for value in values):
        raise TrainingError(
            f"--widen continues the ratio of a key's last two values, so {key} needs at least two, "
            "and all must be positive numbers."
        )


def widen(standings: Standings, keys: Sequence[str], grid: Grid, runner: GridRunner) -> Standings:
    """Add rounds of runs until every best has a worse run on both sides, or the recipe allows no further value."""
    say_once = cache(say)
    for _ in range(_MOST_ROUNDS):
        more = []
        for contest, key in product(standings.contests, keys):
            if (typed := _next_values(contest, key)) is not None:
                axes = grid.axes | {name: [value] for name, value in typed.items()}
                try:
                    more += grid._replace(sources=[contest[0].point.source], axes=axes).points()
                except TrainingError as error:
                    say_once(f"{key} cannot be widened to {typed[key]}. {error}")
        if not more:
            break
        say(f"Widening the grid by {len(more)} {'run' if len(more) == 1 else 'runs'}.")
        standings = Standings([*standings.trials, *runner.run(more)], standings.by)
        # The table lists the added values in their places among the others.
        standings.candidates = [
            candidate
            for contest in standings.contests
            for candidate in sorted(contest, key=lambda each: list(map(each.point.effective, keys)))
        ]
    return standings


def _next_values(contest: Sequence[Candidate], key: str) -> dict[str, str] | None:
    """Return the best candidate's values, with `key` moved one rung beyond the grid. None if no run is needed."""
    values = {candidate: value_of(candidate.point.recipe, key) for candidate in contest}
    ladder = sorted(set(values.values()))
    best = next((candidate for candidate in contest if candidate.is_chosen), None)
    # Without a best, only a learning rate shows which way to go, and only if every run diverged.
    if best is None and (key != "optimizer.lr" or any(each.status != "diverged" for each in contest)):
        return None
    rung = next_rung(range(len(ladder)), None if best is None else ladder.index(values[best]))
    if rung is None:
        return None
    end = best or min(contest, key=values.__getitem__)
    value, ratio = values[end], values[end] / ladder[1 if rung < 0 else -2]
    # The new value is written as the old value was: as a multiple, a whole number or a decimal.
    if multiple := MULTIPLE.fullmatch(end.typed[key]):
        text = f"{float(multiple[1]) * ratio:.3g}x"
    else:
        text = str(round(value * ratio)) if isinstance(value, int) else f"{value * ratio:.3g}"
    typed = end.typed | {key: text}
    # Rounding may lead back to a value that has been tried.
    return None if any(candidate.typed == typed for candidate in contest) else typed
