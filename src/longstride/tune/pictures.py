"""The plots of a sweep and of advice."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from longstride._messages import plot_label
from longstride.train.recipe.units import count_tokens
from longstride.train.storage import write_atomically
from longstride.tune.choice import Goal, Setting
from longstride.tune.grid import is_number
from longstride.tune.knee import Knee, updates_ratio
from longstride.tune.survey import Survey


def draw_sweep(
    settings: Sequence[Setting], goal: Goal, by: str | None, knees: Mapping[str, Knee], path: Path
) -> None:
    """With `by`, a line through each recipe's best. Without, a line for each value of the other keys."""
    figure, (axes,) = _figure(1)
    keys = list(settings[0].typed)
    numeric = [key for key in keys if all(is_number(setting.value(key)) for setting in settings)]
    key = by or next(iter(numeric + keys), None)

    def across(setting: Setting) -> Any:
        if key is not None and key in numeric:
            return setting.value(key)
        return plot_label(setting.source if key is None else setting.typed[key])

    lines: dict[str, list[Setting]] = {}
    for setting in settings:
        others = [] if by else [f"{name}={value}" for name, value in setting.typed.items() if name != key]
        lines.setdefault(" ".join([setting.source, *others]), []).append(setting)
    on_test = by is not None and goal.target is None
    for label, members in lines.items():
        best = [each for each in members if (each.chosen if by else each.score(goal) is not None)]
        best = sorted(best, key=across) if key in numeric else best
        heights = [each.test if on_test else each.score(goal) for each in best]
        (line,) = axes.plot(list(map(across, best)), heights, "o-", label=plot_label(label))
        # In the axes' own units, so that runs without a score sit on the bottom edge.
        failed = [across(each) for each in members if each.score(goal) is None and not by]
        edge = {"transform": axes.get_xaxis_transform(), "color": line.get_color()}
        axes.plot(failed, [0.03] * len(failed), "x", **edge)
        if label in knees and key in numeric:
            sizes = np.geomspace(across(best[0]), across(best[-1]))
            axes.plot(sizes, [knees[label].updates(size) for size in sizes], ":", color=line.get_color())

    places = sorted(set(map(across, settings))) if key in numeric else []
    if places and places[0] > 0 and places[-1] >= 8 * places[0]:
        axes.set_xscale("log")
        if len(places) <= 12:
            typed = {across(each): each.typed[key or ""] for each in settings}
            labels = [typed[place] if count_tokens(typed[place]) else f"{place:,g}" for place in places]
            axes.set_xticks(places, labels)
            axes.set_xticks([], minor=True)
    if goal.target is None:
        axes.set_ylabel(plot_label(f"{'test' if on_test else 'validation'} {goal.name}"))
        if goal.name.endswith("accuracy"):
            axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.4g}%")
    else:
        axes.set_ylabel(f"updates to {goal.target:.1%} validation accuracy")
        if any(setting.chosen for setting in settings):
            axes.set_yscale("log")
    axes.set_xlabel(plot_label(key or "recipe"))
    axes.legend(fontsize="small")
    _save(figure, path)


def draw_advice(found: Survey, advised_size: int, path: Path) -> None:
    """The measured noise scale, and the trade that follows from the knee and from the ends of its range."""
    figure, (noise, trade) = _figure(2)
    first, end, value, low, high = np.array(found.first.stretches).reshape(-1, 5).T
    noise.errorbar((first + end) / 2, value, yerr=[value - low, high - value], fmt="o-", capsize=3)
    noise.set(xlabel="update of the short run", ylabel="noise scale, in examples", ylim=(0, None))
    own_size = found.first.batch_size

    def point(knee: float, size: Any) -> tuple[Any, Any]:
        updates = updates_ratio(knee, size, own_size)
        return updates * size / own_size, updates

    knee, ends = found.knee, (found.low, found.high)
    marked = {own_size: "recipe", advised_size: "advised"}
    sizes = np.geomspace(min(knee / 16, *marked), max(knee * 16, *marked), 100)
    trade.plot(*point(knee, sizes), color="C0")
    for each in ends:
        trade.plot(*point(each, sizes), ":", color="C0")
    powers = range(int(np.ceil(np.log2(max(sizes[0], 1)))), int(np.log2(sizes[-1])) + 1)
    for size in {2**power for power in powers} | marked.keys():
        if size in marked or all(abs(np.log2(size / other)) > 0.5 for other in marked):
            trade.plot(*point(knee, size), "o", color="C1" if size in marked else "C0")
            label = f"{size:,} {marked.get(size, '')}"
            trade.annotate(label, point(knee, size), xytext=(5, 3), textcoords="offset points", fontsize=8)
    trade.set(xscale="log", yscale="log", title="expected cost of each batch size")
    trade.set(xlabel="examples, relative to the recipe", ylabel="updates, relative to the recipe")
    trade.margins(0.12)
    _save(figure, path)


def _figure(panels: int) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1.6 + 4.4 * panels, 3.6), dpi=120, layout="constrained")
    row = figure.subplots(1, panels, squeeze=False)[0]
    for axes in row:
        axes.grid(alpha=0.3)
    return figure, row


def _save(figure: Any, path: Path) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() == "log" and isinstance(axis.get_major_locator(), LogLocator):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
            axis.set_minor_formatter(NullFormatter())
    write_atomically(path, lambda file: figure.savefig(file, format="png"))
