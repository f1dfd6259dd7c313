"""Draws functions of the step with matplotlib."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from longstride._messages import plot_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DEFAULT_HORIZON = 100
# More points than this add nothing that a picture can show.
_MOST_POINTS = 4_000


def draw(
    curves: Sequence[tuple[str, Callable[[int], float]]], last: int, ax: Axes | None, *, on_screen: bool
) -> Axes:
    """Draw labelled functions from update 0 to `last`, on `ax` or else on new axes."""
    points = min(last, _MOST_POINTS)
    updates = [last * index // max(points, 1) for index in range(points + 1)]
    lines = [(label, [curve(k) for k in updates]) for label, curve in curves]
    ax = ax or _new_axes(on_screen=on_screen)
    for label, values in lines:
        ax.plot(updates, values, label=plot_label(label))
    ax.set(xlabel="update", ylabel="value")
    ax.grid(alpha=0.3)
    return ax


def thumbnail(curve: Callable[[int], float], last: int) -> str | None:
    """A notebook's picture of a function, as SVG; None makes the notebook show the text alone."""
    try:
        ax = _new_axes(on_screen=False, size=(4.8, 2.4))
    except ImportError:
        return None
    picture = io.StringIO()
    draw([("", curve)], last, ax, on_screen=False).figure.figure.savefig(picture, format="svg")
    return picture.getvalue()


def _new_axes(*, on_screen: bool, size: tuple[float, float] = (6.4, 3.6)) -> Axes:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plotting a schedule needs matplotlib: pip install matplotlib") from error
    if not on_screen:
        # pyplot would keep the figure alive, and may look for a display.
        return Figure(figsize=size, layout="constrained").add_subplot()
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout="constrained").add_subplot()
