"""Checkpoints that earlier releases wrote. A failure here means that users' files have stopped loading."""

from pathlib import Path

import pytest
import torch

import longstride as ls
from longstride.optim.loading.saved_form import FORMAT_VERSION
from tests.support import (
    OPTIMIZERS,
    assert_near,
    params_of,
    tolerance,
)

pytestmark = pytest.mark.minimums

FIXTURES = Path(__file__).parents[2] / "fixtures" / "optimizers"
SCHEDULE = ls.schedules.warmup(ls.schedules.cosine(0.05, 0.001, steps=6), steps=2)


def label(path):
    return f"{path.parent.name}/{path.stem}"


def assert_goes_on(optimizer, record, limit):
    assert optimizer.applied_updates == 3
    for grads, expected in zip(record["grads"], record["expected"], strict=True):
        for param, grad in zip(params_of(optimizer), grads, strict=True):
            param.grad = grad
        optimizer.step()
        assert_near(params_of(optimizer), expected, limit)
    assert optimizer.applied_updates == 6


def test_every_format_version_has_its_fixtures():
    for version in range(1, FORMAT_VERSION + 1):
        names = {path.stem for path in (FIXTURES / f"v{version}").iterdir()}
        later = {"Lion", "AdEMAMix", "NAdam", "NovoGrad"}
        assert names >= {
            "whole",
            *({*OPTIMIZERS, "LAMB-bfloat16-scheduled"} - later if version == 1 else later),
        }


@pytest.mark.parametrize("backend", ["portable", "numba"])
@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v*/*.pt")), ids=label)
def test_saved_state_goes_on_as_it_did_then(path, backend):
    record, name = torch.load(path, weights_only=True), path.stem.partition("-")[0]
    groups = [{"params": [pair]} for pair in zip(("weight", "bias"), record["weights"], strict=True)]
    groups[1] |= {"rule": "adamw"} if name == "Muon" else {}
    groups[0]["state_dtype"] = record["optimizer"]["param_groups"][0].get("state_dtype", "float32")
    optimizer = getattr(ls, name)(groups, lr=SCHEDULE if "scheduled" in path.stem else 9.0, backend=backend)
    optimizer.load_state_dict(record["optimizer"])
    # As tight for 16-bit weights: a lost remainder or master weight shows as one other rounding.
    assert_goes_on(optimizer, record, tolerance(name))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v*/whole.pickle")), ids=label)
def test_pickled_optimizer_goes_on_with_its_schedule(path):
    optimizer = torch.load(path, weights_only=False)
    record = torch.load(path.with_suffix(".continuation"), weights_only=True)
    assert_goes_on(optimizer, record, tolerance("LARS"))
