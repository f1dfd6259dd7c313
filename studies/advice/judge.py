"""Judge `longstride advise` against a grid of full-length runs, and print the table of `docs/results.md`.

    python studies/advice/judge.py studies/advice/recipes.toml runs/judge [NAME ...]

Finished runs are kept in the folder, so that the command can be stopped, or shared out by name.
"""

import argparse
import tomllib
from pathlib import Path
from statistics import fmean

import tomli_w
from grid import best_of_grid, tune_lr
from runs import SEEDS, Runs

TOLERANCE = 0.005
MORE_SEEDS = (*SEEDS, *range(6, 23))  # The grid has seeds 4 and 5.


def runs_of(name, case, out):
    """Also return the `--set` flags that `advise` starts from."""
    out.mkdir(parents=True, exist_ok=True)
    path = out / f"{name}.toml"
    path.write_text(tomli_w.dumps(case["recipe"]))
    runs = Runs(path, out / f"{name}.jsonl")
    return runs, tune_lr(runs, ())[1] if case["tuned"] else ()


def judge(name, case, out):
    runs, given = runs_of(name, case, out)
    advice, own_flags, advised_flags = runs.advise(case["to"], *given)
    grid_flags = best_of_grid(runs, case["to"])
    own, advised, best = (runs.on_test_set(*flags) for flags in (own_flags, advised_flags, grid_flags))
    if runs.metric == "accuracy" and max(max(each) - min(each) for each in (advised, best)) > 2 * TOLERANCE:
        # Three seeds that differ so much cannot show a gap of the tolerance's size.
        advised, best = (runs.on_test_set(*flags, seeds=MORE_SEEDS) for flags in (advised_flags, grid_flags))
    gap = fmean(best) - fmean(advised)
    behind = f"{100 * gap:.2f} points" if runs.metric == "accuracy" else f"{-gap / fmean(best):.1%}"
    cells = runs.shown(own), runs.shown(advised, advised_flags), runs.shown(best, grid_flags)
    return f"`{name}`", f"{runs.recipe.batch_size} to {case['to']:,}", *cells, behind, f"{advice['cost']:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("recipes", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    cases = tomllib.loads(args.recipes.read_text())
    for name in args.names or cases:
        print(f"| {' | '.join(judge(name, cases[name], args.folder))} |", flush=True)
