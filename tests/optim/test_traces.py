"""Six or ten steps of each framework's own optimizer, recorded by running it."""

import pytest
import torch

import longstride as ls
from tests.support import assert_near, device_of, every_backend, tolerance, trace_cases

CASES = trace_cases()


def test_the_traces_cover_all_the_recorded_dialects():
    assert len(CASES) == 133
    assert len({(case["optimizer"], case["dialect"]) for case in CASES}) == 23


@every_backend
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_trace(case, backend):
    def load(name, values):
        return torch.tensor(values, device=device_of(backend)).reshape(case["params"][name]["shape"])

    params = {name: load(name, spec["values"]) for name, spec in case["params"].items()}
    groups = []
    for name, param in params.items():
        exempt = name in case["exempt"]
        decay = {"weight_decay": 0} if exempt or name in case["no_decay"] else {}
        groups.append({"params": [param], **decay, **({"adapt": False} if exempt else {})})
    kind = getattr(ls, case["optimizer"])
    optimizer = kind(groups, lr=1.0, dialect=case["dialect"], backend=backend, **case["kwargs"])
    for lr, grads, expected in zip(case["lrs"], case["grads"], case["expected"], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = lr
        for name, param in params.items():
            param.grad = load(name, grads[name])
        optimizer.step()
        assert_near(
            params.values(), [load(name, expected[name]) for name in params], tolerance(case["optimizer"])
        )
    assert optimizer.backends_used == (backend,)
