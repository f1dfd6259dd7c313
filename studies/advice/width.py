"""Tune `gpt` at width 64 and train it at width 256. Compare that with a grid at 256, and print the table.

python studies/advice/width.py runs/width [RECIPE ...]
"""

import sys
from pathlib import Path
from statistics import fmean

from grid import best_of_grid, tune_lr
from runs import Runs

WIDE = [
    *("model.layers=1", "model.width=256", "model.heads=8", "reference_model={width=64,heads=2}"),
    *("steps=500k tokens", "data.eval_tokens=64Ki tokens", "compile=true"),
]
# The bundled AdamW recipe is already tuned at width 64, so its search starts from common settings instead.
STARTS = {
    "gpt-tiny-adamw": [
        "optimizer={name='adamw',lr=0.008,betas=[0.9,0.95],weight_decay=0.01}",
        "optimizer.lr_scales={embedding=20}",
        "schedule.warmup=10%",
    ],
    "gpt-tiny": [],
}


def judge(name, out):
    runs = Runs(name, out / f"{name}.jsonl", [*STARTS[name], *WIDE])
    size = runs.recipe.batch_size
    scaled = best_of_grid(runs, size, warmups=("5%", "20%"), momenta=(0.8, 0.6), finalists=1)
    # The grid may also leave out the reference model, and give all layers one learning rate.
    _, plain = tune_lr(runs, (*scaled[:-1], "reference_model={}"))
    grid_flags = min(scaled, plain, key=lambda flags: runs.badness(*flags))
    best = runs.on_test_set(*grid_flags)
    grid = runs.shown(best, grid_flags) + (", without the reference model" if grid_flags is plain else "")
    for budget in (0.95, None):
        advice, _, advised_flags = runs.advise(size, budget=budget)
        advised = runs.on_test_set(*advised_flags)
        behind = fmean(advised) / fmean(best) - 1
        yield f"`{name}`", f"{advice['cost']:.2f}", runs.shown(advised, advised_flags), grid, f"{behind:.1%}"


if __name__ == "__main__":
    for name in sys.argv[2:] or STARTS:
        for row in judge(name, Path(sys.argv[1])):
            print(f"| {' | '.join(row)} |", flush=True)
