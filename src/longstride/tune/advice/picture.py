"""`advice.png`. Every mark is named in a legend below its plot, so that no label can cover another."""

from pathlib import Path
from typing import Any

import numpy as np

from longstride._messages import plot_label
from longstride.tune.advice.comparison import Estimate
from longstride.tune.advice.survey import Survey
from longstride.tune.pictures import new_figure, save


def draw(found: Survey, own_size: int, size: int, path: Path) -> None:
    figure, row = new_figure(1 if found.estimate is None else 2, height=4.8)
    _draw_trials(row[0], found)
    if found.estimate is not None:
        _draw_cost(row[1], found.estimate, own_size, size)
    for axes in row:
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, fontsize="small", frameon=False)
    save(figure, path)


def _draw_trials(axes: Any, found: Survey) -> None:
    best = found.best
    trials = [
        trial
        for trial in found.trials
        if (trial.setting.batch_size, trial.steps) == (best.setting.batch_size, best.steps)
    ]
    finished = sorted(
        (trial for trial in trials if trial.status == "finished"), key=lambda each: each.setting.lr
    )
    kinds = list(dict.fromkeys((trial.setting.optimizer, trial.setting.warmup) for trial in trials))
    names, warmups = (list(dict.fromkeys(column)) for column in zip(*kinds, strict=True))
    for name, warmup in kinds:
        alike = [each for each in finished if (each.setting.optimizer, each.setting.warmup) == (name, warmup)]
        style = {"color": f"C{names.index(name)}", "marker": "os^D"[warmups.index(warmup)]}
        label = plot_label(name) + ("" if warmup is None else f", warm-up {warmup:.0%}")
        if alike:
            axes.plot(
                [each.setting.lr for each in alike], [each.loss for each in alike], label=label, **style
            )
    axes.plot(best.setting.lr, best.loss, "ko", markersize=14, fillstyle="none", label="the best of these")
    for index, name in enumerate(names):
        failed = [
            each.setting.lr for each in trials if each.setting.optimizer == name and each.status != "finished"
        ]
        if failed:  # They have no loss, so they sit at the top edge.
            style = {"transform": axes.get_xaxis_transform(), "color": f"C{index}"}
            axes.plot(
                failed, [0.97] * len(failed), "x", label=f"{plot_label(name)}, diverged or dropped", **style
            )
    axes.set(xscale="log", xlabel="learning rate", ylabel="validation loss")
    axes.set_title(f"Measured: batch {best.setting.batch_size:,}, {best.steps:,} updates")
    axes.margins(0.12)


def _draw_cost(axes: Any, estimate: Estimate, own_size: int, size: int) -> None:
    def cost(knee: float, sizes: Any) -> Any:
        return (sizes + knee) / (own_size + knee)

    smallest, largest = estimate.useful
    sizes = np.geomspace(min(smallest, own_size, size) / 1.5, max(largest, own_size, size) * 1.5)
    axes.axvspan(smallest, largest, color="C2", alpha=0.12, label="useful batch sizes")
    axes.plot(sizes, cost(estimate.knee, sizes), color="C0", label=f"a knee of {estimate.knee:,.0f}")
    ends = cost(estimate.low, sizes), cost(estimate.high, sizes)
    axes.fill_between(sizes, *ends, color="C0", alpha=0.2, label="its range")
    axes.plot(own_size, 1, "ks", label=f"the recipe: {own_size:,}")
    label = f"advised: {size:,}" if smallest <= size <= largest else f"outside the useful range: {size:,}"
    axes.plot(size, cost(estimate.knee, size), "o", color="C1", label=label)
    axes.set(xscale="log", xlabel="batch size", ylabel="examples for the same loss, relative")
    axes.set(title="Extrapolated: the whole run", ylim=(0, None))
