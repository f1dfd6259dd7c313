"""What turns a function into a preset, and the pieces that several presets share."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import ParamSpec

from longstride._messages import unknown
from longstride.schedules.arguments import checked
from longstride.schedules.base import Schedule
from longstride.schedules.combinators import concat, lasting, shift
from longstride.schedules.cycles import repeat
from longstride.schedules.shapes import cosine, linear

Arguments = ParamSpec("Arguments")

PRESETS: dict[str, Callable[..., Schedule]] = {}


def preset(compose: Callable[Arguments, Schedule]) -> Callable[Arguments, Schedule]:
    """Register `compose` as `module.name`, check its arguments and record them on its result."""
    preset_id = f"{compose.__module__.rpartition('.')[2]}.{compose.__name__}"

    @functools.wraps(compose)
    def build(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Schedule:
        signature = inspect.signature(compose)
        for name in kwargs.keys() - signature.parameters.keys():
            raise TypeError(unknown(f"{preset_id} argument", name, signature.parameters))
        try:
            bound = signature.bind(*args, **kwargs)
            bound.arguments.update(checked(compose, bound.arguments))
            return compose(*bound.args, **bound.kwargs)._from_preset(preset_id, dict(bound.arguments))
        except (TypeError, ValueError) as error:
            error.args = (f"{preset_id}: {error}",)
            raise

    PRESETS[preset_id] = build
    return build


def warn(message: str, helpers: int = 0) -> None:
    """Warn from inside a preset, or from so many `helpers` below one, pointing at the line that called it."""
    warnings.warn(message, UserWarning, stacklevel=4 + helpers)


def overlong_warmup(warmup: float, run: float, names: str) -> str:
    return (
        f"The warm-up ({warmup:g} updates) is longer than the run ({run:g}), so it never ends: check {names}."
    )


def after_warmup(warmup: float, run: float, names: str) -> float:
    """The updates that the warm-up leaves of the run. `names` are the arguments to blame."""
    if warmup > run:
        raise ValueError(f"the warm-up ({warmup:g} updates) is longer than the run ({run:g}): check {names}.")
    return run - warmup


def under_ramp(schedule: Schedule, start: float, end: float, steps: float) -> Schedule:
    """Hide a schedule's first updates under a line, which unlike `warmup`'s need not meet it."""
    return concat(linear(start, end, steps=steps), shift(schedule, steps=-steps)) if steps else schedule


def wave(high: float, low: float, half_period: float) -> Schedule:
    """A cosine that never stops: past its low point it rises again."""
    return repeat(concat(cosine(high, low, steps=half_period), cosine(low, high, steps=half_period)))


def in_turn(schedules: Sequence[Schedule], durations: Sequence[float], name: str) -> Schedule:
    """Each schedule for its duration, and the last one from then on."""
    if len(schedules) != len(durations) + 1:
        raise ValueError(
            f"there must be one more of schedulers ({len(schedules)}) than of {name} ({len(durations)})."
        )
    pieces = [lasting(piece, steps=steps) for piece, steps in zip(schedules, durations, strict=False)]
    return concat(*pieces, schedules[-1])
