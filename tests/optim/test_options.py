import inspect
import re

import numpy as np
import pytest
import torch

import longstride as ls
from tests.support import (
    OPTIMIZERS,
    assert_same,
    build,
    every_optimizer,
    run,
    snapshot,
    tensors,
)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "NAdam", "RMSprop"])
@pytest.mark.minimums
def test_the_drop_ins_have_torchs_signature_defaults_and_state_names(name):
    ours, theirs = (inspect.signature(getattr(library, name)).parameters for library in (ls, torch.optim))
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]
    extra = {
        "Adam": {"amsgrad": True},
        "AdamW": {},
        "NAdam": {},
        "RMSprop": {"momentum": 0.9, "centered": True},
    }
    states = []
    for library in (ls, torch.optim):
        optimizer = getattr(library, name)(tensors(), **extra.get(name, {"momentum": 0.9}))
        states.append({"step", *optimizer.state[run(optimizer, 1)[0]]})
    assert states[0] == states[1]


@every_optimizer
def test_every_option_is_in_the_signature_the_docstring_and_the_groups(name):
    kind = getattr(ls, name)
    arguments = set(inspect.signature(kind).parameters) - {"unknown"}
    assert arguments >= set(kind._rule.options)
    described = re.findall(r"^ +([\w, ]+): ", kind.__doc__, re.MULTILINE)
    assert arguments - set(", ".join(described).split(", ")) == set()
    group = build(name, tensors()).param_groups[0]
    assert {type(group[option]) for option in kind._rule.options} <= {
        float,
        int,
        bool,
        str,
        tuple,
        type(None),
    }


def test_an_option_left_unset_takes_the_dialects_value_and_none_turns_it_off():
    assert ls.LAMB(tensors(), 0.1, dialect="timm").defaults["max_grad_norm"] == 1.0
    assert ls.LAMB(tensors(), 0.1, dialect="timm", max_grad_norm=None).defaults["max_grad_norm"] is None
    assert ls.RMSprop(tensors(), dialect="tensorflow").defaults["alpha"] == 0.9
    assert ls.RMSprop(tensors(), alpha=0.99, dialect="tensorflow").defaults["alpha"] == 0.99
    dialects = {name: getattr(ls, name)(tensors([(2, 2)]), 0.1).dialect for name in OPTIMIZERS}
    assert list(dialects.values()) == [
        *["torch"] * 4,
        "mlperf",
        "apex",
        "optax",
        "timm",
        "optax",
        "torch",
        "timm",
        "torch",
    ]


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("LAMB", {"weight_decya": 0.1}, TypeError, "Did you mean 'weight_decay'"),
        ("LAMB", {"foreach": True}, TypeError, "Unknown LAMB option 'foreach'"),
        ("LAMB", {"dialect": "tim"}, ValueError, "Did you mean 'timm'"),
        ("LAMB", {"backend": "numpa"}, ValueError, "Did you mean 'numba'"),
        ("LARS", {"trust_coeff": 0.1}, TypeError, "'trust_coefficient'.*dialect='timm'"),
        ("LAMB", {"use_nvlamb": True}, TypeError, "'always_adapt'.*dialect='apex'"),
        ("RMSprop", {"decoupled_decay": True}, TypeError, "'decoupled_weight_decay'.*dialect='timm'"),
        ("SGD", {"lr": -1}, ValueError, "lr must be .* not -1"),
        ("SGD", {"lr": float("nan")}, ValueError, "lr must be"),
        ("SGD", {"lr": "0.1"}, TypeError, "lr must be"),
        ("SGD", {"lr": torch.ones(2)}, ValueError, "lr must have one element"),
        ("SGD", {"lr": lambda step: None}, ValueError, "schedule gives None for update 0"),
        ("SGD", {"momentum": 0, "nesterov": True}, ValueError, "nesterov=True needs a momentum"),
        ("SGD", {"maximize": "no"}, TypeError, "maximize must be True or False"),
        ("SGD", {"differentiable": True}, ValueError, "differentiable=True is not supported"),
        ("Adam", {"betas": (0.9, 1.0)}, ValueError, r"betas\[1\] must be"),
        ("Adam", {"betas": 0.9}, TypeError, "betas must be a pair"),
        ("Adam", {"eps": -1e-8}, ValueError, "eps must be"),
        ("RMSprop", {"alpha": 1.5}, ValueError, "alpha must be"),
        ("LARC", {"trust_coefficient": 0}, ValueError, "trust_coefficient must be"),
        ("LAMB", {"max_grad_norm": 0}, ValueError, "max_grad_norm must be a positive number, or None"),
        ("LAMB", {"min_weight_norm": 3, "max_weight_norm": 2}, ValueError, "is above max_weight_norm"),
    ],
)
def test_a_bad_argument_is_refused_by_name(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(ls, name)(tensors(), **{"lr": 0.1} | arguments)


def test_a_dialect_has_the_default_learning_rate_of_its_original():
    """timm's defaults are compared with the real timm elsewhere. These are from each library's signature."""
    defaults = {
        ("LAMB", "apex"): 1e-3,
        ("LAMB", "keras"): 1e-3,
        ("LAMB", "mxnet"): 1e-3,
        ("LARS", "mxnet"): 0.01,
    }
    for (name, dialect), lr in (defaults | {("RMSprop", "keras"): 1e-3, ("RMSprop", "torch"): 0.01}).items():
        assert getattr(ls, name)(tensors(), dialect=dialect).param_groups[0]["lr"] == lr
    for name in ("LARS", "LARC", "LAMB"):
        with pytest.raises(TypeError, match=f"{name} needs the argument 'lr'"):
            getattr(ls, name)(tensors())
    with pytest.raises(ValueError, match="dialect"):
        ls.LAMB(tensors(), dialect="tim")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"momentum": -1}, "momentum must be"),
        ({"lr_scale": -1}, "lr_scale must be"),
        ({"dialect": "timm"}, "dialect belongs to the whole optimizer"),
        ({"backend": "portable"}, "backend belongs to the whole optimizer"),
        ({"optimizer": "adamw"}, "saves its optimizer's name under that key"),
        ({"max_grad_norm": 1.0}, "max_grad_norm belongs to the whole optimizer"),
    ],
)
def test_a_bad_group_is_refused_and_changes_nothing(extra, message):
    optimizer = build("LARS", tensors())
    run(optimizer, 1)
    before, group = snapshot(optimizer), {"params": tensors(), **extra}
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.add_param_group(group)
    assert snapshot(optimizer) == before
    assert group.keys() == {"params", *extra}
    run(optimizer, 1)


def test_a_group_is_the_callers_dict_and_keeps_keys_of_their_own():
    group = {"params": tensors(), "name": "backbone", "layer_id": 3}
    assert build("LAMB", [group]).param_groups[0] is group
    assert (group["name"], group["eps"]) == ("backbone", 1e-6)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("eps", -1.0, "eps must be"),
        ("lr", float("inf"), "lr of group 1 is inf"),
        ("lr", lambda step: 0.1, "ls.Scheduler"),
        ("max_grad_norm", 5.0, "whole optimizer"),
    ],
)
def test_an_option_spoilt_between_steps_is_refused_before_anything_moves(key, value, message):
    first, *others = tensors()
    optimizer = build("LAMB", [{"params": [first]}, {"params": others}])
    run(optimizer, 1)
    optimizer.param_groups[1][key] = value
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_options_changed_in_place_take_effect():
    def result(betas, decay, change):
        optimizer = ls.AdamW(tensors(), weight_decay=decay)
        optimizer.param_groups[0]["betas"] = betas
        run(optimizer, 2)
        change(optimizer.param_groups[0])
        return run(optimizer, 2, first=2)

    def in_place(group):
        group["betas"][0] = 0.5
        group["weight_decay"].fill_(0.25)

    expected = result((0.9, 0.99), 0.5, lambda group: group.update(betas=(0.5, 0.99), weight_decay=0.25))
    assert_same(result([0.9, 0.99], torch.tensor(0.5), in_place), expected)


def test_numpy_numbers_are_stored_as_plain_ones():
    group = ls.LARS(tensors(), np.float32(0.5), momentum=np.float64(0.9), nesterov=np.True_).param_groups[0]
    assert [type(group[key]) for key in ("lr", "momentum", "nesterov")] == [float, float, bool]


@every_optimizer
def test_the_closure_runs_first_with_gradients_on_and_hooks_fire_once(name):
    params, calls = tensors(), []
    optimizer = build(name, params)
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        params[0].square().sum().backward()
        return "loss"

    with torch.no_grad():
        assert optimizer.step(closure) == "loss"
    assert calls == ["pre", "post"]
    assert not torch.equal(params[0], tensors()[0])
