"""Tune the bundled recipes at three batch sizes with `advise`, for the tables and charts of `docs/results.md`.

    python studies/advice/batch_sizes.py runs/batch-sizes [RECIPE[:SIZE] ...]

Finished runs are kept in the folder. A chart is drawn only if no recipe is named.
"""

import sys
from pathlib import Path
from statistics import fmean

from runs import SEEDS, Runs

from longstride.tune import pictures

FASHION = {"fashion-sgd": "SGD", "fashion-lars": "LARS", "fashion-lamb": "LAMB", "fashion-muon": "Muon"}
LANGUAGE = {"gpt-tiny-adamw": "AdamW", "gpt-tiny-lamb": "LAMB", "gpt-tiny": "Muon"}
SIZES = {
    "digits": (256, 718, 1437),  # At 718, an epoch of 1,437 examples ends with a batch of one.
    **dict.fromkeys(FASHION, (512, 4096, 15_000)),
    **dict.fromkeys(LANGUAGE, (8, 32, 128)),
}
SEQUENCE_LENGTH = 128


def scores_at(name, size, out):
    """Print a row, and return the test scores of the advised settings."""
    runs = Runs(name, out / f"{name}.jsonl", ["steps=2M tokens", "compile=true"] if name in LANGUAGE else [])
    advice, own_flags, advised_flags = runs.advise(size)
    advised = runs.on_test_set(*advised_flags)
    own = advised if own_flags == advised_flags else runs.on_test_set(*own_flags, seeds=SEEDS[:2])
    cells = (
        runs.shown(own, own_flags),
        "kept" if advice["outcome"] == "kept" else runs.shown(advised, advised_flags),
    )
    print(
        f"| `{name}` | {size * (SEQUENCE_LENGTH if name in LANGUAGE else 1):,} | {' | '.join(cells)} |",
        flush=True,
    )
    return advised


def draw(labels, out, path, x_factor, y_factor, **titles):
    figure = pictures.new_figure(panels=1, height=4)
    (axes,) = figure.axes
    for name, label in labels.items():
        sizes = [x_factor * size for size in SIZES[name]]
        scores = [[y_factor * score for score in scores_at(name, size, out)] for size in SIZES[name]]
        axes.plot(sizes, list(map(fmean, scores)), "o-", label=label)
        axes.fill_between(sizes, list(map(min, scores)), list(map(max, scores)), alpha=0.15)
    axes.set(xscale="log", **titles)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    axes.legend(title="mean and range of 3 seeds")
    pictures.save(figure, path)


if __name__ == "__main__":
    out, docs = Path(sys.argv[1]), Path(__file__).parents[2] / "docs"
    for name, _, size in (word.partition(":") for word in sys.argv[2:] or ["digits"]):
        for each in [int(size)] if size else SIZES[name]:
            scores_at(name, each, out)
    if not sys.argv[2:]:
        draw(
            FASHION,
            out,
            docs / "batch-sizes.png",
            1,
            100,
            xlabel="batch size",
            ylabel="test accuracy, in percent",
        )
        draw(
            LANGUAGE,
            out,
            docs / "language.png",
            SEQUENCE_LENGTH,
            1,
            xlabel="batch size, in tokens",
            ylabel="test loss",
        )
