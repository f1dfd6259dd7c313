"""The compiled check before a step must pass the usual case, and nothing that the full checks would refuse."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longstride import _torch
from longstride.backends import memory
from longstride.backends.numba import recheck
from tests.support import assert_same, build, params_of, run, tensors

SHAPE = (2, 3, 2, 1, 2, 3)  # torch keeps the sizes of more than five dimensions in another place.


def without_storage(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


CHANGES = {
    "size": lambda tensor: tensor[:1],
    "last size": lambda tensor: tensor[..., :2],
    "dimensions": lambda tensor: tensor[..., None],
    "strides": lambda tensor: tensor.transpose(0, 2),
    "dtype": lambda tensor: tensor.view(torch.int32),
    "device": lambda tensor: tensor.to("meta"),
    "layout": lambda tensor: tensor.to_sparse(),
    "negation": lambda tensor: tensor._neg_view(),
    "type": lambda tensor: torch.nn.Parameter(tensor, requires_grad=False),
    "storage": without_storage,
    "absence": lambda tensor: None,
    "a number": lambda tensor: 1.0,
}


def watch(watched, written):
    footprint = memory.Footprint(watched, written)
    return recheck.Recheck.of(watched, footprint), footprint


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_it_notices(change, is_written, capfd):
    first, second = torch.ones(()), torch.ones(SHAPE)
    check, footprint = watch([first, second], [True, is_written])
    before = footprint.addresses.tolist()
    assert check.follow([first, second.view(SHAPE)])
    assert not check.follow([first, CHANGES[change](second)])
    assert not check.follow([first])
    assert footprint.addresses.tolist() == before
    assert capfd.readouterr().err == ""


def test_only_what_is_read_may_move():
    weight, grad, other = (torch.ones(3) for _ in range(3))
    check, footprint = watch([weight, grad], [True, False])
    assert check.follow((weight, other))
    assert footprint.addresses.tolist() == [weight.data_ptr(), other.data_ptr()]
    weight.data = torch.ones(3)
    assert not check.follow([weight, other])


def test_a_move_that_it_saw_before_a_refusal_is_not_forgotten():
    first, moved, second = (torch.ones(3) for _ in range(3))
    check, footprint = watch([first, second], [False, False])
    assert not check.follow([moved, None])
    assert check.follow([moved, second])
    assert footprint.addresses[0] == moved.data_ptr()


@given(st.lists(st.integers(0, 9), unique=True), st.integers(0, 50), st.integers(1, 9))
def test_it_finds_the_overlaps_that_the_full_check_does(places, start, length):
    buffer = torch.zeros(60)
    weights = [buffer[6 * place : 6 * place + 3] for place in places]
    written = [True] * len(weights) + [False]
    check, _ = watch([*weights, torch.zeros(length)], written)
    moved = [*weights, buffer[start : start + length]]
    assert check.follow(moved) == (not memory.Footprint(moved, written).overlapping)


def test_usual_steps_need_no_other_check(monkeypatch):
    optimizer = build("LAMB", tensors(), "numba")
    run(optimizer, 1)
    monkeypatch.delattr(memory.Layouts, "match")
    run(optimizer, 3, first=1)
    assert optimizer.applied_updates == 4


def test_where_torch_cannot_be_read_steps_are_the_same_after_one_warning(monkeypatch, request):
    quick, slow = (build("LAMB", tensors(), "numba") for _ in range(2))
    run(quick, 3)
    monkeypatch.setattr(_torch, "native_access", lambda: None)
    recheck._native_access.cache_clear()
    request.addfinalizer(recheck._native_access.cache_clear)
    with pytest.warns(UserWarning, match="checks them from Python") as caught:
        run(slow, 3)
    assert len(caught) == 1
    assert_same(params_of(slow), params_of(quick))
