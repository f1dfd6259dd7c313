"""What a nested schedule costs grows no faster than the square of its depth. The cost is counted in calls."""

import pickle
import sys

import pytest

from longstride import schedules as s

FALL = s.linear(1.0, 0.5, steps=8)
WRAPS = {
    "warp": lambda inner: s.warp(inner, power=1.01),
    "warmup": lambda inner: s.warp(s.warmup(inner, steps=2), power=1.01),
    "overlap": lambda inner: s.warmup(inner, steps=2, overlap=True),
    "shift": lambda inner: s.shift(inner, steps=1),
    "scale": lambda inner: s.scale(inner, 0.9),
    "clamp": lambda inner: s.clamp(inner, low=0.1),
    "lasting": lambda inner: s.lasting(inner, steps=9),
    "concat": lambda inner: s.warp(s.concat(inner, FALL), power=1.01),
    "add": lambda inner: s.warp(s.add(FALL, inner), power=1.01),
    "repeat": lambda inner: s.repeat(inner, times=2, stretch=1.1),
    "whole_steps": lambda inner: s.repeat(inner, times=2, whole_steps=True),
    "ignite": lambda inner: s.ignite.create_lr_scheduler_with_warmup(
        inner, warmup_start_value=0.0, warmup_duration=3, warmup_end_value=0.5
    ),
    "SequentialLR": lambda inner: s.torch.SequentialLR([inner, FALL], [4]),
    "ConcatScheduler": lambda inner: s.ignite.ConcatScheduler([FALL, inner], durations=[4]),
}


def calls(wrap, depth):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call"

    schedule = FALL
    sys.setprofile(note)
    try:
        for _ in range(depth):
            schedule = wrap(schedule)
        values = [schedule(1), schedule(7.5), schedule.length, schedule._constant_from(), schedule._horizon()]
        for twin in (s.from_config(schedule.to_config()), pickle.loads(pickle.dumps(schedule))):
            assert (twin, hash(twin), repr(twin), twin(1)) == (
                schedule,
                hash(schedule),
                repr(schedule),
                values[0],
            )
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("name", WRAPS)
def test_twice_the_depth_takes_at_most_four_times_the_calls(name):
    calls(WRAPS[name], 1)  # This fills the caches of type hints.
    assert calls(WRAPS[name], 14) <= 4 * calls(WRAPS[name], 7)
