"""Random shapes, options and groups: our back ends against each other, and against torch and timm as they run."""

import pytest
import timm.optim
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import longstride as ls
from tests.support import (
    assert_near,
    device_of,
    every_backend,
    give_gradients,
    run,
    tensors,
    tolerance,
)

SHAPES = st.lists(
    st.one_of(
        st.lists(st.integers(2, 7), min_size=1, max_size=4), st.sampled_from([[4097], [130, 70], [16]])
    ),
    min_size=2,
    max_size=4,
)
FLAG, DECAY = st.booleans(), st.sampled_from([0.0, 0.01, 0.3])
BETAS, EPS = st.sampled_from([(0.9, 0.999), (0.5, 0.9), (0.0, 0.99)]), st.sampled_from([1e-8, 1e-3])
MOMENTUM = st.sampled_from(
    [
        {"momentum": 0.0},
        {"momentum": 0.9},
        {"momentum": 0.8, "nesterov": True},
        {"momentum": 0.5, "dampening": 0.3},
    ]
)
PLAIN_MOMENTUM = st.sampled_from([0.0, 0.9])


def options(base=None, **choices):
    chosen = st.fixed_dictionaries({"weight_decay": DECAY, **choices})
    return chosen if base is None else st.builds(lambda one, other: one | other, base, chosen)


RMSPROP = {
    "alpha": st.sampled_from([0.9, 0.99]),
    "eps": st.just(1e-3),
    "momentum": PLAIN_MOMENTUM,
    "centered": FLAG,
}
LARS = {
    "trust_coefficient": st.sampled_from([0.001, 0.1]),
    "eps": EPS,
    "always_adapt": FLAG,
    "trust_clip": FLAG,
}
LAMB = {"betas": BETAS, "eps": EPS} | dict.fromkeys(
    ["bias_correction", "grad_averaging", "trust_clip", "always_adapt", "decoupled_weight_decay"], FLAG
)
ADAM = {"betas": BETAS, "eps": EPS, "amsgrad": FLAG, "maximize": FLAG}
PEERS = {
    "SGD/torch": (torch.optim.SGD, options(MOMENTUM, maximize=FLAG)),
    "Adam/torch": (torch.optim.Adam, options(**ADAM, decoupled_weight_decay=FLAG)),
    "AdamW/torch": (torch.optim.AdamW, options(**ADAM)),
    "NAdam/torch": (
        torch.optim.NAdam,
        options(
            betas=BETAS, eps=EPS, momentum_decay=st.sampled_from([0.0, 0.3]), decoupled_weight_decay=FLAG
        ),
    ),
    "NAdam/timm": (timm.optim.NAdamW, options(betas=BETAS, eps=EPS, maximize=FLAG)),
    "NovoGrad/timm": (
        timm.optim.NvNovoGrad,
        options(betas=BETAS, eps=EPS, amsgrad=FLAG, grad_averaging=FLAG, decoupled_weight_decay=FLAG),
    ),
    "RMSprop/torch": (torch.optim.RMSprop, options(**RMSPROP, maximize=FLAG)),
    "RMSprop/timm": (
        timm.optim.RMSpropTF,
        options(**RMSPROP, lr_in_momentum=FLAG, decoupled_weight_decay=FLAG),
    ),
    "LARS/timm": (timm.optim.Lars, options(MOMENTUM, **LARS)),
    "LARC/timm": (timm.optim.Lars, options(MOMENTUM, **LARS)),
    "LAMB/timm": (timm.optim.Lamb, options(**LAMB)),
}
TIMM_NAMES = {"trust_coefficient": "trust_coeff", "decoupled_weight_decay": "decoupled_decay"}


def train(make, shapes, groups, rates, dtype, channels_last=False):
    params = tensors(shapes, dtype=dtype)
    for param in params:
        if channels_last and param.ndim == 4:
            param.data = param.data.contiguous(memory_format=torch.channels_last)
    optimizer = make([{"params": params[index::2], **group} for index, group in enumerate(groups)])
    for step, rate in enumerate(rates):
        for group in optimizer.param_groups:
            group["lr"] = rate
        give_gradients(params, step)
        optimizer.step()
    return params


RUN = {
    "shapes": SHAPES,
    "rates": st.lists(st.sampled_from([0.0, 0.003, 0.05]), min_size=3, max_size=5),
    "dtype": st.sampled_from([torch.float32, torch.float64]),
    "channels_last": FLAG,
}


@pytest.mark.parametrize("pair", PEERS)
@settings(max_examples=10)
@given(data=st.data(), **RUN)
def test_both_cpu_back_ends_equal_the_live_peer(pair, data, shapes, rates, dtype, channels_last):
    (name, dialect), (peer, choices) = pair.split("/"), PEERS[pair]
    groups = [data.draw(choices), data.draw(choices)]
    names = TIMM_NAMES if dialect == "timm" else {}
    theirs = [{names.get(key, key): value for key, value in group.items()} for group in groups]
    expected = train(lambda groups: peer(groups, lr=0.1), shapes, theirs, rates, dtype)
    for backend in ("portable", "numba"):

        def make(groups, backend=backend):
            return getattr(ls, name)(groups, lr=0.1, dialect=dialect, backend=backend)

        limit = 1e-10 if dtype == torch.float64 and dialect == "torch" else tolerance(name)
        limit = 1e-6 if (name, limit) == ("NAdam", 1e-10) else limit  # torch's mu_product is always float32.
        assert_near(train(make, shapes, groups, rates, dtype, channels_last), expected, limit)


GRADIENT = {
    "maximize": FLAG,
    "grad_multiplier": st.sampled_from([1.0, 0.25]),
    "clip_grad_value": st.sampled_from([None, 0.2]),
}
DESCENT = {"lr_in_momentum": FLAG, "momentum_correction": FLAG}
BOUND = st.sampled_from([None, 2.0])
OURS_ALONE = {
    "RMSprop": options(MOMENTUM, **GRADIENT, **DESCENT, eps=st.just(1e-3), eps_in_sqrt=FLAG, centered=FLAG),
    "LARS": options(
        MOMENTUM, **GRADIENT, **DESCENT, **LARS, adapt=FLAG, decay_in_norm=FLAG, skip_zero_norm=FLAG
    ),
    "LAMB": options(
        **GRADIENT, **LAMB, adapt=FLAG, decay_in_grad=FLAG, min_weight_norm=BOUND, max_weight_norm=BOUND
    ),
}


@pytest.mark.parametrize("name", OURS_ALONE)
@settings(max_examples=10)
@given(data=st.data(), max_grad_norm=st.sampled_from([None, 1.0]), **RUN)
def test_numba_equals_portable_on_options_that_no_peer_has(
    name, data, max_grad_norm, shapes, rates, dtype, channels_last
):
    groups = [data.draw(OURS_ALONE[name]), data.draw(OURS_ALONE[name])]

    def result(backend):
        def make(groups):
            return getattr(ls, name)(groups, lr=0.1, max_grad_norm=max_grad_norm, backend=backend)

        return train(make, shapes, groups, rates, dtype, channels_last)

    assert_near(result("numba"), result("portable"), 1e-12 if dtype == torch.float64 else tolerance(name))


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_each_tensor_counts_its_own_steps_as_in_torch(name):
    extra = {"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {}
    results = []
    for library in (ls, torch.optim):
        params = tensors()
        optimizer = getattr(library, name)(params, lr=0.01, **extra)
        for step in range(7):
            give_gradients(params, step)
            params[step % 2].grad = None
            optimizer.step()
        results.append(params)
    assert_near(*results, tolerance(name))


@pytest.mark.parametrize(
    ("kind", "peer"),
    [(ls.Lion, timm.optim.Lion), (ls.NAdam, torch.optim.NAdam), (ls.NovoGrad, timm.optim.NvNovoGrad)],
)
def test_it_equals_its_peer_and_continues_the_peers_state(kind, peer):
    options = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.3}
    theirs, ours = peer(tensors(), **options), kind(tensors(), **options)
    assert_near(run(ours, 5), weights := run(theirs, 5), 1e-6)
    resumed = kind([each.detach().clone().requires_grad_() for each in weights])
    resumed.load_state_dict(theirs.state_dict())
    assert_near(run(resumed, 5, first=5), run(theirs, 5, first=5), 1e-6)


@every_backend
def test_lions_decay_is_outside_the_sign_and_its_first_step_is_taken_once(backend):
    weight = torch.ones(3, device=device_of(backend), requires_grad=True)
    weight.grad = weight.new_tensor([-0.01, 0.0, float("nan")])
    ls.Lion([weight], lr=0.1, weight_decay=0.1, backend=backend).step()
    assert weight.tolist() == pytest.approx([1.09, 0.99, float("nan")], nan_ok=True)
