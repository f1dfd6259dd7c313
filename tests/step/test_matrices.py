"""Muon on matrices that store their outputs as columns, and on gradients of extreme sizes."""

import pytest
import torch
import transformers
from torch import nn

import longstride as ls
from longstride.optim.muon.stage import SCALES
from tests.support import (
    assert_near,
    assert_same,
    device_of,
    every_backend,
    give_gradients,
    run,
    tensors,
)

EXACT = {"lr": 0.05, "ns_dtype": "float32"}
# The shape with the outputs first, its `flatten`, and the two dimensions that change places.
LAYOUTS = {
    "matrix": ((12, 5), None, (0, 1)),
    "square": ((12, 12), None, (0, 1)),
    "experts": ((2, 12, 5), False, (1, 2)),
    "convolution": ((12, 2, 2, 2), True, (0, 1)),
}


def assert_moves_as_its_transpose(layout, backend="portable", **options):
    shape, flatten, dims = LAYOUTS[layout]
    plain = tensors([shape] * 2, backend=backend)
    turned = [each.detach().transpose(*dims).contiguous().requires_grad_() for each in plain]
    groups = [{"params": plain}, {"params": turned, "transposed": True}]
    optimizer = ls.Muon(groups, **EXACT, **options, flatten=flatten, backend=backend)
    for step in range(2):
        give_gradients(plain, step)
        for param, other in zip(turned, plain, strict=True):
            param.grad = other.grad.transpose(*dims).contiguous()
        optimizer.step()
    assert_near([each.transpose(*dims) for each in turned], plain, 1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_transposed_tensor_moves_as_its_transpose_does_under_every_option(layout):
    for scale in SCALES:
        assert_moves_as_its_transpose(layout, adjust_lr_fn=scale)
    for blocks in (1, 3, (5, 4, 3)):
        for second_moment in (None, "row", "long"):
            assert_moves_as_its_transpose(layout, row_blocks=blocks, second_moment=second_moment)


@every_backend
def test_every_back_end_takes_transposed_tensors(backend):
    assert_moves_as_its_transpose("matrix", backend)
    assert_moves_as_its_transpose("experts", backend, row_blocks=3, second_moment="row")


def test_the_key_is_checked_and_followed_when_it_is_set_later_and_other_groups_do_not_hold_it():
    early, late = (tensors([(3, 12)]) for _ in range(2))
    run(ls.Muon([{"params": early, "transposed": True}], **EXACT, momentum=0), 1)
    run(optimizer := ls.Muon(late, **EXACT | {"lr": 0.0}, momentum=0), 1)
    assert "transposed" not in optimizer.state_dict()["param_groups"][0]
    optimizer.param_groups[0].update(transposed=True, lr=EXACT["lr"])
    assert_same(run(optimizer, 1), early)
    with pytest.raises(TypeError, match="transposed must be True or False"):
        ls.Muon([{"params": early, "transposed": "yes"}])


def outputs_after_a_step(layer, inputs, **options):
    layer(inputs).sin().sum().backward()
    groups = ls.muon_groups(layer, no_muon=(), **options)
    ls.Muon(groups, **EXACT, second_moment="row").step()
    return layer(inputs)


def test_conv1d_trains_as_the_linear_layer_that_it_equals():
    torch.manual_seed(0)
    layers, inputs = (nn.Linear(4, 12), transformers.Conv1D(12, 4)), torch.randn(9, 4)
    layers[1].load_state_dict({"weight": layers[0].weight.T, "bias": layers[0].bias})
    expected, got = (outputs_after_a_step(layer, inputs, row_blocks={"weight": 3}) for layer in layers)
    assert_near([got], [expected], 1e-5)


def test_a_transposed_convolution_trains_as_the_convolution_that_it_equals():
    torch.manual_seed(0)
    layers, inputs = (nn.Conv1d(2, 12, 3, padding=2), nn.ConvTranspose1d(2, 12, 3)), torch.randn(5, 2, 7)
    layers[1].load_state_dict({"weight": layers[0].weight.transpose(0, 1).flip(2), "bias": layers[0].bias})
    expected, got = (outputs_after_a_step(layer, inputs) for layer in layers)
    assert_near([got], [expected], 1e-5)


def steps_for(sizes, backend, dtype=torch.float32, **options):
    """The steps for one gradient at several sizes, all in one stack."""
    gradient = torch.randn(24, 40, generator=torch.Generator().manual_seed(0), dtype=dtype).sign()
    params = [torch.zeros_like(gradient, device=device_of(backend), requires_grad=True) for _ in sizes]
    for param, size in zip(params, sizes, strict=True):
        param.grad = (size * gradient).to(param.device)
    ls.Muon(params, lr=1.0, momentum=0.0, backend=backend, **options).step()
    return params


@every_backend
@pytest.mark.parametrize("ns_dtype", ["auto", "float32", "bfloat16", "float16"])
def test_the_step_is_the_same_for_a_gradient_of_any_finite_size(backend, ns_dtype):
    (expected,) = steps_for([1.0], backend, ns_dtype=ns_dtype)
    assert expected.norm() > 3
    large, small = (
        [2.0**power for power in (0, 50, 63, 70, 127)],
        [2.0**power for power in (0, -50, -80, -120)],
    )
    for sizes, options in ((large, {}), (large, {"eps_clamp": False}), (small, {"eps": 0.0})):
        got = steps_for(sizes, backend, ns_dtype=ns_dtype, **options)
        assert_near(got, [expected] * len(sizes), 0.02 if options else 1e-6)


def test_float64_has_the_same_range():
    steps = steps_for([1.0, 1e200, 1e-200], "portable", torch.float64, ns_dtype="float64", eps=0.0)
    assert_near(steps[1:], steps[:1] * 2, 1e-12)


@every_backend
def test_below_a_tiny_eps_the_step_shrinks_as_it_does_below_an_ordinary_eps(backend):
    (expected,) = steps_for([1.0], backend, eps=2.0**15)
    assert expected.norm() < 1
    assert_near(steps_for([2.0**-100], backend, eps=2.0**-85), [expected], 1e-6)
