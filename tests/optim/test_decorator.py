"""Optimizers that users write with `ls.optimizer`."""

import inspect
import itertools
import math
import pickle
import random

import numpy as np
import pytest
import torch

import longstride as ls
from tests.own_optimizers import TIMM, Adan, Awkward, CautiousAdamW, MyLAMB, OnPlainTensors
from tests.support import (
    BACKENDS,
    assert_near,
    assert_same,
    device_of,
    every_backend,
    give_gradients,
    pairwise,
    params_of,
    run,
    snapshot,
    tensors,
    through_a_file,
)


def name_of(kind):
    return kind.__name__


@every_backend
@pytest.mark.parametrize("kind", TIMM, ids=name_of)
@pytest.mark.minimums
def test_in_at_most_15_lines_it_equals_timms_and_its_own_function(kind, backend):
    assert len(inspect.getsourcelines(kind.function)[0]) <= 15
    options = {"lr": 0.02, "weight_decay": 0.1}
    optimizer = kind(tensors(backend=backend), backend=backend, **options)
    assert_near(run(optimizer, 8), run(TIMM[kind](tensors(), **options), 8), 1e-5)
    assert_near(params_of(optimizer), run(OnPlainTensors(kind, tensors(), **options), 8), 1e-5)
    assert optimizer.backends_used == (backend,)


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_many_passes_maxima_scalars_and_a_copy_of_the_weight(backend, dtype):
    shapes = [(3, 3001), (), (5,)]
    fused = Awkward(tensors(shapes, backend=backend, dtype=dtype), 0.05, backend=backend)
    plain = OnPlainTensors(Awkward, tensors(shapes, dtype=dtype), 0.05)
    for step, optimizer in itertools.product(range(4), (fused, plain)):
        give_gradients(params_of(optimizer), step)
        params_of(optimizer)[step % 3].grad = None
        optimizer.step()
    limit = 1e-5 if dtype == torch.float32 else 1e-12
    assert_near(params_of(fused), params_of(plain), limit)
    for ours, theirs in zip(params_of(fused), params_of(plain), strict=True):
        names = list(fused.state[ours])
        assert_near(fused.state[ours].values(), [plain.state[theirs][name] for name in names], limit)


def test_the_number_of_threads_changes_no_bit():
    def result(threads):
        torch.set_num_threads(threads)
        optimizer = Awkward(tensors([(300_001,), (7,), (9000,)]), 0.05)
        return [*run(optimizer, 2), *(state["peak"] for state in optimizer.state.values())]

    before = torch.get_num_threads()
    try:
        assert_same(result(3), result(1))
    finally:
        torch.set_num_threads(before)


@ls.optimizer(state={"tiny": 0.0, "found": 0.0, "count": 0.0}, squares=["tiny"], scalars=["found", "count"])
def Padded(weight, grad, state, *, lr):
    state.tiny = 1e-12 / grad**2
    state.found, state.count = (-grad.abs()).max() + (1 / weight).mean(), (grad * 0 + 1).sum()
    return weight


@pairwise(backend=BACKENDS, state_dtype=["int8", "bfloat16"])
def test_padding_shows_in_no_reduction_and_in_no_scale(backend, state_dtype):
    weight = torch.full((130, 33), 2.0, device=device_of(backend))
    weight.grad = torch.full_like(weight, 0.5)
    optimizer = Padded([weight], 0.1, backend=backend, state_dtype=state_dtype)
    optimizer.step()
    assert optimizer.state[weight]["tiny_codes" if state_dtype == "int8" else "tiny"].itemsize < 4
    (wide := Padded([weight], 0.1)).load_state_dict(optimizer.state_dict())
    state = wide.state[weight]
    assert (state["found"].item(), state["count"].item()) == (0.0, 130 * 33)
    assert_near([state["tiny"]], [torch.full_like(weight, 4e-12)], 0.07)


@every_backend
def test_exact_state_and_copies_of_the_weight_keep_their_bits_under_int8(backend):
    for kind, name, source in ((Adan, "last", "grad"), (Awkward, "anchor", "data")):
        (start,), (weight,) = (tensors([(64, 65)], backend=backend) for _ in range(2))
        optimizer = kind([weight], 0.01, backend=backend, state_dtype="int8")
        start.grad = run(optimizer, 2)[0].grad
        assert_same([optimizer.state[weight][name]], [getattr(start, source)])
        assert {torch.int8, torch.uint8} <= {
            getattr(each, "dtype", None) for each in optimizer.state[weight].values()
        }


def test_a_copy_of_the_weight_is_taken_at_the_first_real_step_or_when_it_is_missing():
    (weight,) = tensors([(4,)])
    optimizer = Awkward([weight], 0.0)
    weight.grad = torch.zeros(4)
    optimizer.step()  # As distributed checkpointing does, to have the state made.
    weight.data, optimizer.param_groups[0]["lr"] = torch.arange(4.0), 0.1
    run(optimizer, 2)
    assert optimizer.state[weight].pop("anchor").tolist() == [0, 1, 2, 3]
    before = weight.detach().clone()
    run(optimizer, 1)
    assert_same([optimizer.state[weight]["anchor"]], [before])


@every_backend
def test_a_schedule_the_clip_16_bit_weights_and_a_skipped_step(backend):
    schedule = ls.schedules.linear(0.05, 0.01, steps=4)
    params = tensors(backend=backend, dtype=torch.bfloat16)
    plain = OnPlainTensors(Awkward, [param.detach().cpu().float() for param in params], 0.0)
    optimizer = Awkward(params, schedule, backend=backend, max_grad_norm=1.0, fused_grad_scaler=True)
    optimizer.grad_scale = torch.tensor(4.0, device=params[0].device)
    for step, overflows in ((0, 0.0), (1, 1.0), (1, 0.0), (2, 0.0)):
        give_gradients(params, step, scale=math.inf if overflows else 4.0)
        optimizer.found_inf = torch.tensor(overflows, device=params[0].device)
        optimizer.step()
        if not overflows:
            give_gradients(params_of(plain), step)
            torch.nn.utils.clip_grad_norm_(params_of(plain), 1.0)
            plain.param_groups[0]["lr"] = schedule(step)
            plain.step()
    assert (optimizer.applied_updates, optimizer.skipped_updates) == (3, 1)
    assert_near(params, params_of(plain), 2**-8)
    assert_near(*([state["last"] for state in each.state.values()] for each in (optimizer, plain)), 1e-5)


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_a_loaded_pickled_or_rebuilt_optimizer_goes_on_alike(state_dtype):
    def new():
        first, *others = tensors([(70, 70), (3,), (4,)])
        groups = [
            {"params": [first]},
            {"params": others[:1], "rule": Adan},
            {"params": others[1:], "rule": "Lion"},
        ]
        return Awkward(groups, ls.schedules.cosine(0.05, 0.0, steps=9), pull=0.3, state_dtype=state_dtype)

    original, loaded = new(), new()
    for param, source in zip(params_of(loaded), run(original, 2), strict=True):
        param.data.copy_(source)
    saved = through_a_file(original.state_dict())
    assert [group.get("rule") for group in saved["param_groups"]] == [None, "user.Adan", "ls.Lion"]
    loaded.load_state_dict(saved)
    unpickled = pickle.loads(pickle.dumps(original))
    for other in (loaded, unpickled):
        assert [group.get("rule") for group in other.param_groups] == [None, Adan, "Lion"]
    expected = run(original, 2, first=2)
    assert_same(run(loaded, 2, first=2), expected)
    assert_same(run(unpickled, 2, first=2), expected)
    assert Awkward(tensors(), **original.defaults).defaults == original.defaults


def test_a_users_class_with_one_of_our_names_takes_neither_our_states_nor_timms():
    @ls.optimizer(state={"exp_avg": 0.0})
    def Lion(weight, grad, state, *, lr=0.1, betas=(0.9, 0.99), weight_decay=0.0):
        return weight - lr * state.exp_avg.add_(grad)

    import timm.optim

    for source, target in ((ls.Lion, Lion), (Lion, ls.Lion), (timm.optim.Lion, Lion)):
        with pytest.raises(ValueError, match=r"This state is from .*user\.Lion"):
            target(tensors()).load_state_dict(source(tensors()).state_dict())
    assert_same(run(Lion([{"params": tensors(), "rule": "lion"}]), 2), run(ls.Lion(tensors(), 0.1), 2))


@every_backend
@pytest.mark.parametrize("lr", [0.0, 0.1])
def test_stats_come_from_the_functions_norms_or_from_what_it_assigns(backend, lr):
    @ls.optimizer(state={"scale": 2.0}, scalars=["scale"])
    def Reporting(weight, grad, state, *, lr, step):
        state.weight_norm, state.scale = state.scale, state.scale * grad.abs().max()
        state.trust_ratio = state.scale / step
        return weight - lr * grad

    def stats(kind, **options):
        optimizer = kind(tensors([(40,)], backend=backend), lr, backend=backend, **options)
        return run(optimizer, 1)[0].grad, optimizer.stats()[0]

    assert stats(MyLAMB)[1] == pytest.approx(stats(ls.LAMB, weight_decay=0.01)[1], rel=1e-5)
    assert stats(CautiousAdamW)[1] == (None, None, None)
    grad, reported = stats(Reporting)
    assert reported == (None, None, 2 * grad.abs().max().item())


def test_options_are_plain_python_values_and_a_new_number_needs_no_new_kernel():
    @ls.optimizer()
    def Plain(weight, grad, state, lr=0.5, scale=4.0, *, kind="root", times=2, limit=None, negate=False):
        move = grad * (math.sqrt(scale) if kind == "root" else np.float32(scale)) * (-1 if negate else 1)
        for _ in range(times):
            move = move if limit is None else move.clamp(max=limit)
            weight = weight - lr * move
        return weight

    weight = torch.zeros(1)
    weight.grad, optimizer, plans = torch.ones(1), Plain([weight], 1.0, 9.0), []
    changes = [{}, {"scale": 16.0}, {"kind": "linear"}, {"times": 1, "limit": 0.5}]
    for change, expected in zip(changes, (-6.0, -14.0, -46.0, -46.5), strict=True):
        optimizer.param_groups[0].update(change)
        optimizer.step()
        plans.append(optimizer._stepper.last[0].plan)
        assert weight.item() == expected
    assert plans[0] is plans[1] is plans[2] is not plans[3]
    assert list(inspect.signature(Plain).parameters)[:5] == ["params", "lr", "scale", "kind", "times"]
    assert "step" not in optimizer.state[weight]


@every_backend
def test_operations_in_place_and_swaps_do_what_they_do_on_tensors(backend):
    @ls.optimizer(state={"a": 1.0, "b": 2.0, "former": 0.0, "norm": 1.0}, scalars=["norm"])
    def Aliases(weight, grad, state, *, lr):
        size, alias, norm, copy = lr, state.a.detach(), state.norm, state.a.clone()
        size *= 3
        alias += grad
        norm *= state.b.norm().item()
        state.a, state.b, state.former = state.b, state.a, weight.clone()
        return weight.sub_(size * state.b + lr * copy / state.norm)

    fused, plain = (
        Aliases(tensors(backend=backend), 0.1, backend=backend),
        OnPlainTensors(Aliases, tensors(), 0.1),
    )
    assert_near(run(fused, 3), run(plain, 3), 1e-6)
    for name in ("a", "b", "former", "norm"):
        assert_near(*([state[name] for state in each.state.values()] for each in (fused, plain)), 1e-6)


def test_a_function_without_state_still_counts_its_steps():
    kind = ls.optimizer()(lambda weight, grad, state, *, lr, step: weight - lr * step)
    optimizer, loaded = (kind([torch.zeros(1)], 1.0) for _ in range(2))
    assert run(optimizer, 3)[0].item() == -6
    loaded.load_state_dict(optimizer.state_dict())
    assert run(loaded, 1)[0].item() == -4


def branches(weight, grad, state, *, lr):
    return weight if grad.norm() > 1 else weight - lr * grad


def helper(step):
    return math.sqrt(step)


def in_a_helper(weight, grad, state, *, lr, step):
    return weight - lr * helper(step)


def behind_a_switch(weight, grad, state, *, lr, whiten=False):
    return weight - lr * (grad @ grad if whiten else grad)


def assigns(weight, grad, state, *, lr):
    state.norm = grad.square()


def misspells(weight, grad, state, *, lr):
    state.averag = grad


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            branches,
            r"(?s)branches cannot be fused.*torch\.where.*test_decorator.py\", line \d+: return weight if",
        ),
        (in_a_helper, r"(?s)\*\* 0\.5.*line \d+: return math\.sqrt\(step\)"),
        (behind_a_switch, r"(?s)product of matrices.*ls\.Muon.*grad @ grad"),
        (assigns, r"(?s)state\.norm is one number.*state\.norm = grad"),
        (misspells, "Did you mean 'average'"),
        (lambda weight, grad, state, *, lr: torch.mm(weight, grad), "product of matrices"),
        (lambda weight, grad, state, *, lr: weight - min(lr, 1), "clamp"),
        (lambda weight, grad, state, *, lr: weight - grad.mean(0), "with no dim"),
        (lambda weight, grad, state, *, lr: weight - grad.norm(dim=1), "with no dim"),
        (lambda weight, grad, state, *, lr: weight - grad.max(1), "with no dim"),
        (lambda weight, grad, state, *, lr: weight - grad.sum((0, 1)), "with no dim"),
        (lambda weight, grad, state, *, lr: weight - torch.linalg.norm(grad, 2), "these arguments"),
        (lambda weight, grad, state, *, lr: weight - torch.ones(3), "belongs in the state"),
        (lambda weight, grad, state, *, lr: weight - torch.randn_like(grad), "'randn_like' is not among"),
        (lambda weight, grad, state, *, lr: weight - random.random(), "two calls have differed"),
        (lambda weight, grad, state, *, lr: weight[grad > 0], "Select elements with torch.where"),
        (lambda weight, grad, state, *, lr: weight * weight.ndim, "a group of their own"),
        (lambda weight, grad, state, *, lr: weight.to(torch.bfloat16), "chooses dtypes"),
        (lambda weight, grad, state, *, lr: None, "must return the new weight"),
        (lambda weight, grad, state: weight, r"must take \(weight, grad, state, \*, lr\)"),
        (lambda weight, grad, state, *, lr, beta: weight, "'beta' needs a default"),
        (lambda weight, grad, state, *, lr, maximize=False: weight, "Every optimizer has 'maximize'"),
    ],
)
@pytest.mark.minimums
def test_what_cannot_be_fused_is_refused_when_the_class_is_made(function, message):
    with pytest.raises(TypeError, match=message):
        ls.optimizer(state={"average": 0.0, "norm": 0.0}, scalars=["norm"])(function)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"state": {"step": 0.0}}, "cannot have the name 'step'"),
        ({"state": {"my_scales": 0.0}}, "cannot have the name"),
        ({"state": {"mean": "grad"}}, "must start as a number"),
        ({"state": {"mean": "weight"}, "scalars": ["mean"]}, "must start as a number"),
        ({"state": {"mean": 0.0}, "squares": ["means"]}, "Did you mean 'mean'"),
    ],
)
def test_badly_declared_state_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ls.optimizer(**arguments)(lambda weight, grad, state, *, lr: weight)


@pytest.mark.parametrize(
    ("group", "options", "message"),
    [
        ({}, {"bettas": (0.9, 0.9)}, "Did you mean 'betas'"),
        ({}, {"betas": 0.9}, "betas must be like its default"),
        ({"eps": "small"}, {}, "eps must be a number"),
        ({}, {"eps": math.nan}, "eps must be a number"),
        ({}, {"dialect": "timm"}, "Unknown MyLAMB option 'dialect'"),
        ({"rule": Awkward, "weight_decay": 0.1}, {}, "Awkward's function has no such argument"),
    ],
)
def test_a_bad_option_is_refused(group, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MyLAMB([{"params": tensors(), **group}], 0.1, **options)


def test_an_option_that_leads_to_what_cannot_be_fused_changes_nothing():
    kind = ls.optimizer()(
        lambda weight, grad, state, *, lr, rank=0: weight - (grad[:rank] if rank else lr * grad)
    )
    run(optimizer := kind(tensors(), 0.1), 1)
    optimizer.param_groups[0]["rank"] = 2
    before = snapshot(optimizer)
    with pytest.raises(TypeError, match="cannot see a tensor's shape"):
        optimizer.step()
    assert snapshot(optimizer) == before
