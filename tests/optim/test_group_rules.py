"""A group that names its own rule, inside another optimizer, and the norm that their one clip sees."""

import copy
import pickle

import pytest
import torch

import longstride as ls
from tests.own_optimizers import Adan
from tests.support import (
    OPTIMIZERS,
    assert_near,
    assert_same,
    build,
    device_of,
    every_backend,
    give_gradients,
    params_of,
    run,
    snapshot,
    tensors,
)


def mixed(name="LARS", backend="auto", **changes):
    first, *others = tensors(backend=backend)
    groups = [{"params": [first]}, {"params": others, "rule": "adamw", "lr": 0.01, "betas": (0.8, 0.9)}]
    return build(name, groups, backend, **changes)


@every_backend
@pytest.mark.parametrize("name", ["LARS", "RMSprop"])
def test_each_group_follows_its_own_rule_under_one_clip(name, backend):
    optimizer = mixed(name, backend, max_grad_norm=1.0, eps=0.1)
    first, *others = params = tensors()
    # The decay is shared by all rules, so it comes from the optimizer. Its eps means something else.
    apart = build(name, [first], eps=0.1), torch.optim.AdamW(others, 0.01, (0.8, 0.9), weight_decay=0.01)
    for step in range(4):
        give_gradients(params, step)
        norm = torch.nn.utils.clip_grad_norm_(params, 1.0)
        for each in apart:
            each.step()
        assert_near(run(optimizer, 1, first=step), params, 1e-5)
        assert_near([optimizer.grad_norm], [norm], 1e-6)
    measured = [stats.trust_ratio is not None for stats in optimizer.stats().values()]
    assert measured == [name == "LARS", False, False]


def test_it_saves_loads_and_pickles_and_refuses_a_state_under_another_rule():
    original, resumed = mixed(), mixed()
    for param, source in zip(params_of(resumed), run(original, 2), strict=True):
        param.data.copy_(source)
    resumed.load_state_dict(original.state_dict())
    unpickled = pickle.loads(pickle.dumps(original))
    expected = run(original, 2, first=2)
    assert_same(run(resumed, 2, first=2), expected)
    assert_same(run(unpickled, 2, first=2), expected)

    plain = build("LARS", [{"params": group["params"]} for group in resumed.param_groups])
    before = snapshot(plain)
    with pytest.raises(ValueError, match="under AdamW would go to one under LARS"):
        plain.load_state_dict(original.state_dict())
    assert snapshot(plain) == before


@pytest.mark.parametrize("rule", [*map(str.lower, OPTIMIZERS), ls.LAMB, Adan], ids=str)
def test_a_group_takes_the_steps_of_any_of_our_optimizers_or_of_a_users(rule):
    kind = {name.lower(): getattr(ls, name) for name in OPTIMIZERS}.get(rule, rule)
    first, *others = tensors([(3,), (5, 7), (4, 2)])
    outer = ls.RMSprop(
        [{"params": [first]}, {"params": others, "rule": rule}], 0.01, 0.5, 0.3, weight_decay=0.1
    )
    inherited = {"alpha": 0.5, "eps": 0.3} if kind is ls.RMSprop else {}
    alone = kind(tensors([(3,), (5, 7), (4, 2)])[1:], 0.01, weight_decay=0.1, **inherited)
    for step in range(3):
        for param, twin in zip(params_of(alone), run(outer, 1, first=step)[1:], strict=True):
            param.grad = twin.grad
        alone.step()
    assert_same(others, params_of(alone))


def test_a_stored_rule_that_had_no_effect_in_its_release_has_none_now():
    run(original := build("SGD", tensors()), 2)
    saved, pickled = copy.deepcopy(original.state_dict()), copy.deepcopy(original.__getstate__())
    for state in (saved, pickled):
        state["param_groups"][0]["rule"] = "lion"
    del pickled["longstride"]["cuda_graph"]
    loaded, unpickled = build("SGD", copy.deepcopy(params_of(original))), ls.SGD.__new__(ls.SGD)
    loaded.load_state_dict(saved)
    unpickled.__setstate__(pickled)
    expected = run(original, 2, first=2)
    for optimizer in (loaded, unpickled):
        assert_same(run(optimizer, 2, first=2), expected)
        assert optimizer.param_groups[0]["user_rule"] == "lion"
    with pytest.raises(ValueError, match="under SGD would go to one under Lion"):
        build("SGD", [{"params": tensors(), "rule": "lion"}]).load_state_dict(saved)


def test_its_options_are_adamws_and_an_unknown_rule_is_refused():
    with pytest.raises(ValueError, match=r"betas\[1\] must be"):
        ls.SGD([{"params": tensors(), "rule": "adamw", "betas": (0.9, 1.0)}])
    for name in ("adam_w", torch.optim.AdamW, ["any", "value"]):
        with pytest.raises(ValueError, match=r"Unknown rule .*Choose from: .*adamw"):
            build("SGD", [{"params": tensors(), "rule": name}])
    for name in ("sgd", None):
        assert_same(
            run(build("SGD", [{"params": tensors(), "rule": name}]), 2), run(build("SGD", tensors()), 2)
        )


@every_backend
def test_grad_norm_is_unscaled_unclipped_and_the_callers_to_keep(backend):
    (weight,) = tensors([(2,)], backend=backend)
    optimizer = ls.SGD([weight], 0.1, max_grad_norm=1.0, backend=backend, fused_grad_scaler=True)
    assert optimizer.grad_norm is None
    seen, optimizer.grad_scale = [], weight.new_tensor(4.0)
    for values in ([12.0, 16.0], [0.0, 2.0], [torch.inf, 0.0]):
        weight.grad = weight.new_tensor(values)
        optimizer.found_inf = weight.grad.isinf().sum().float()
        optimizer.step()
        seen.append(optimizer.grad_norm)
    assert [norm.item() for norm in seen] == [5.0, 0.5, torch.inf]
    assert (seen[0].device.type, seen[0].dtype, seen[0].shape) == (device_of(backend), torch.float32, ())
    optimizer.param_groups[0]["max_grad_norm"] = None
    optimizer.step()
    assert optimizer.grad_norm is None
