"""Six or ten steps of each framework's own optimizer, recorded by running it."""

import pytest
import torch

import longstride as ls
from tests.support import (
    BACKENDS,
    HAS_GPU,
    assert_near,
    device_of,
    tolerance,
    trace_cases,
)

CASES = trace_cases()


def with_something_new(cases):
    """The cases that are the first to use a dialect or an option of their optimizer."""
    seen = set()
    for case in cases:
        used = {(case["optimizer"], each) for each in (case["dialect"], *case["kwargs"])}
        if not used <= seen:
            yield case
        seen |= used


# Triton's interpreter is slow, so it takes the first three steps of some of the cases.
RUNS = [
    (case, backend, None) for case in CASES for backend in (BACKENDS if HAS_GPU else ("portable", "numba"))
]
if not HAS_GPU:
    RUNS += [(case, "triton", 3) for case in with_something_new(CASES)]


def test_the_traces_cover_all_the_recorded_dialects():
    assert len(CASES) == 138
    assert len({(case["optimizer"], case["dialect"]) for case in CASES}) == 25


@pytest.mark.parametrize(
    ("case", "backend", "steps"), RUNS, ids=[f"{case['name']}-{on}" for case, on, _ in RUNS]
)
@pytest.mark.minimums
def test_trace(case, backend, steps):
    def load(name, values):
        return torch.tensor(values, device=device_of(backend)).reshape(case["params"][name]["shape"])

    params = {name: load(name, spec["values"]) for name, spec in case["params"].items()}
    groups = []
    for name, param in params.items():
        exempt = name in case["exempt"]
        decay = {"weight_decay": 0} if exempt or name in case["no_decay"] else {}
        groups.append(
            {
                "params": [param],
                "rule": case.get("rules", {}).get(name),
                **decay,
                **({"adapt": False} if exempt else {}),
            }
        )
    kind = getattr(ls, case["optimizer"])
    optimizer = kind(groups, lr=1.0, dialect=case["dialect"], backend=backend, **case["kwargs"])
    for lr, grads, expected in list(zip(case["lrs"], case["grads"], case["expected"], strict=True))[:steps]:
        for group in optimizer.param_groups:
            group["lr"] = lr
        for name, param in params.items():
            param.grad = load(name, grads[name])
        optimizer.step()
        assert_near(
            params.values(), [load(name, expected[name]) for name in params], tolerance(case["optimizer"])
        )
    assert optimizer.backends_used == (backend,)
