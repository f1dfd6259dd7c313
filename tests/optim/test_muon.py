"""Muon in one process: against torch, timm and the rule as it is written, and the faults that others have had."""

import copy
import inspect
import math
import pickle

import pytest
import torch

import longstride as ls
from longstride import _torch
from longstride.optim.muon import iteration, stage
from longstride.step.lr_scale import scale_of
from longstride.step.matrices import rounds
from tests.support import (
    HAS_GPU,
    assert_near,
    assert_same,
    device_of,
    every_backend,
    give_gradients,
    run,
    snapshot,
    tensors,
)

SHAPES = [(5, 7), (12, 4), (6, 6), (5, 7), (1, 9)]
EXACT = {"lr": 0.05, "ns_dtype": "float32"}
JORDAN = [(3.4445, -4.7750, 2.0315)] * 5
POLAR = [
    (8.1565545, -22.4832929, 15.8787699),
    (4.0429299, -2.8089175, 0.5000178),
    (3.8916678, -2.7724842, 0.5060648),
    (3.2857537, -2.3681295, 0.4644902),
    (2.3465413, -1.7097828, 0.4232355),
]


def orthogonalised(matrix, polynomials=JORDAN, divisor=None):
    x = matrix.double() / (divisor or matrix.double().norm())
    for a, b, c in polynomials:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def error(got, expected):
    return float((got.cpu().double() - expected.cpu()).norm() / expected.norm())


def assert_same_steps(ours, theirs, steps=10):
    """Each step's change by itself, so that the weights do not hide a difference in it."""
    for step in range(steps):
        changes = []
        for optimizer in (ours, theirs):
            before = [param.detach().double().clone() for param in optimizer.param_groups[0]["params"]]
            after = run(optimizer, 1, first=step)
            changes.append([new.detach() - old for new, old in zip(after, before, strict=True)])
        assert all(each < 1e-4 for each in map(error, *changes))


def update_for(gradient, kind=ls.Muon, **options):
    weight = torch.zeros_like(gradient, requires_grad=True)
    weight.grad = gradient
    kind([weight], lr=1.0, **options).step()
    return -weight.detach()


@pytest.fixture
def torch_in_float32(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    return torch.optim.Muon


@every_backend
@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "eps": 10.0}],
)
def test_against_torch(backend, options, torch_in_float32):
    ours = ls.Muon(tensors(SHAPES, backend=backend), **EXACT, **options, backend=backend)
    assert_same_steps(
        ours, torch_in_float32(tensors(SHAPES), lr=0.05, **options), 3 if backend == "triton" else 10
    )
    assert ours.backends_used == (backend,)


@pytest.mark.parametrize("options", [{}, {"nesterov": True, "weight_decay": 0.2, "safety_factor": 1.05}])
def test_against_timm(options, monkeypatch):
    from timm.optim import muon

    function, shapes = muon.zeropower_via_newtonschulz, [(5, 7), (12, 4), (6, 3, 2, 2), (4, 2, 3)]
    monkeypatch.setattr(muon, function.__name__, lambda *a, **k: function(*a, **k, dtype=torch.float32))
    ours = ls.Muon(tensors(shapes), dialect="timm", ns_dtype=torch.float32, **options)
    assert_same_steps(ours, muon.Muon(tensors(shapes), **options))


def test_with_nesterov_timms_other_tensors_follow_nadam(monkeypatch):
    from timm.optim import muon

    function, options = muon.zeropower_via_newtonschulz, {"nesterov": True, "weight_decay": 0.2}
    monkeypatch.setattr(muon, function.__name__, lambda *a, **k: function(*a, **k, dtype=torch.float32))
    model = torch.nn.Linear(7, 5)
    theirs = muon.Muon(copy.deepcopy(model).parameters(), **options)
    groups = ls.muon_groups(
        model, adamw={"rule": "nadam", "betas": (0.9, 0.95), "eps": 1e-7}, no_muon=(), no_decay=()
    )
    assert_near(
        run(ls.Muon(groups, dialect="timm", ns_dtype="float32", **options), 10), run(theirs, 10), 1e-5
    )


class Written(torch.optim.Optimizer):
    """The rule for one matrix at a time, in float64."""

    def __init__(self, params, lr, decay, share, nesterov, polynomials, safety, scale):
        super().__init__(params, {})
        vars(self).update(locals())

    @torch.no_grad()
    def step(self):
        for w in self.params:
            b = self.state[w]["b"] = 0.95 * self.state[w].get("b", 0) + self.share * w.grad
            d = self.share * w.grad + 0.95 * b if self.nesterov else b
            u = orthogonalised(d, self.polynomials, self.safety * d.norm())
            w.copy_((1 - self.lr * self.decay) * w - self.lr * self.scale(*w.shape) * u)


@pytest.mark.parametrize(
    ("dialect", "written"),
    [
        ("jordan", (0.02, 0.0, 0.05, True, JORDAN, 1.0, lambda r, c: max(1, r / c) ** 0.5)),
        ("moonlight", (1e-3, 0.1, 1.0, True, JORDAN, 1.0, lambda r, c: 0.2 * max(r, c) ** 0.5)),
        ("dion", (0.01, 0.01, 1.0, False, POLAR, 1.02, lambda r, c: (r / c) ** 0.5)),
    ],
)
def test_the_dialects_that_cannot_be_installed_follow_their_rule(dialect, written):
    params, others = (tensors(SHAPES, dtype=torch.float64) for _ in range(2))
    ours, theirs = ls.Muon(params, dialect=dialect, ns_dtype="float32"), Written(others, *written)
    assert_same_steps(ours, theirs)
    assert_near([ours.state[params[0]]["momentum_buffer"]], [theirs.state[others[0]]["b"]], 1e-9)


def test_the_signature_starts_with_torchs():
    ours, theirs = (inspect.signature(kind).parameters.values() for kind in (ls.Muon, torch.optim.Muon))
    described = [[(each.name, each.kind, each.default) for each in some] for some in (ours, theirs)]
    assert described[0][: len(theirs)] == described[1]
    expected = torch.optim.Muon(tensors(SHAPES)).defaults
    assert {name: ls.Muon(tensors(SHAPES)).defaults[name] for name in expected} == expected
    assert ls.Muon(tensors(SHAPES), lr=1e-3, nesterov=True, dialect="timm").defaults["nesterov"] is True


@pytest.mark.minimums
def test_a_run_goes_from_torch_to_us_and_back(torch_in_float32):
    options = {"lr": 0.05, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    first = torch_in_float32(params := tensors(SHAPES), **options)
    run(first, 3)
    (ours := ls.Muon(params, ns_dtype="float32")).load_state_dict(first.state_dict())
    run(ours, 3, first=3)
    (last := torch_in_float32(params)).load_state_dict(ours.state_dict())
    assert_near(run(last, 3, first=6), run(torch_in_float32(tensors(SHAPES), **options), 9), 1e-5)


def with_spectrum(name, rows, columns):
    generator, side = torch.Generator().manual_seed(0), min(rows, columns)
    if name == "random":
        return torch.randn(rows, columns, generator=generator)
    u, v = (torch.linalg.qr(torch.randn(size, side, generator=generator))[0] for size in (rows, columns))
    values = 1 / torch.arange(1, side + 1) if name == "power law" else torch.arange(side) < 4
    matrix = (u * values) @ v.T
    return matrix / matrix.std()


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def automatic(request):
    """`update_for` with each form that `auto` can choose, on any processor. The last is a GPU's."""

    def update(gradient, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_torch, "cpu_prefers_bfloat16", lambda: request.param == "bfloat16")
            if request.param == "float16":
                choose, dtype_of = iteration.choose, stage.Orthogonalise.direction_dtype
                patch.setattr(
                    iteration, "choose", lambda dtype, _, fused: choose(dtype, torch.device("cuda"), fused)
                )
                patch.setattr(
                    stage.Orthogonalise,
                    "direction_dtype",
                    lambda own, weight, label: dtype_of(own, weight.to("meta"), label),
                )
            return update_for(gradient, **options)

    return update


@pytest.mark.parametrize("spectrum", ["random", "power law", "low rank"])
@pytest.mark.minimums
def test_auto_is_no_further_from_float64_than_torch(spectrum, automatic):
    for shape in [(96, 384), (100, 100), (200, 72)]:
        for size in (1e-9, 1.0, 1e4):
            gradient = size * with_spectrum(spectrum, *shape)
            exact = update_for(gradient.double(), ns_dtype="float64")
            assert error(automatic(gradient), exact) <= error(update_for(gradient, torch.optim.Muon), exact)


@pytest.mark.parametrize("options", [{"dialect": "dion"}, {"dialect": "timm"}, {"ns_steps": 8}], ids=str)
def test_auto_is_as_close_as_bfloat16_with_other_coefficients(options, automatic):
    for spectrum in ("random", "power law"):
        gradient = with_spectrum(spectrum, 96, 384)
        exact = update_for(gradient.double(), ns_dtype="float64", **options)
        in_bfloat16 = update_for(gradient, ns_dtype="bfloat16", **options)
        assert error(automatic(gradient, **options), exact) <= error(in_bfloat16, exact)


@pytest.mark.parametrize("shape", [(130, 200), (200, 130), (260, 260)])
def test_the_symmetric_product_of_triton_takes_any_shape(shape):
    gradient = torch.stack([with_spectrum(name, *shape) for name in ("random", "power law")])
    options = {
        "flatten": False,
        "ns_steps": 5 if HAS_GPU else 3,
    }  # Three steps take every form of the product.
    exact = update_for(gradient.double(), ns_dtype="float64", **options)
    assert error(update_for(gradient.to(device_of("triton")), backend="triton", **options), exact) < 0.015


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("nesterov", [False, True])
def test_the_iteration_touches_neither_the_buffer_nor_the_gradient(dtype, nesterov):
    (weight,) = tensors([(4, 6)], dtype=dtype)
    weight.grad = torch.ones_like(weight)
    (optimizer := ls.Muon([weight], lr=0.0, momentum=0.75, nesterov=nesterov, ns_dtype=dtype)).step()
    assert optimizer.state[weight]["momentum_buffer"].unique().tolist() == [0.25]
    assert weight.grad.unique().tolist() == [1]


@every_backend
@pytest.mark.parametrize("second_moment", [None, "row", "long"])
def test_a_convolution_moves_as_its_matrix_does_in_any_layout(backend, second_moment):
    (filters,) = tensors([(16, 3, 3, 3)], backend=backend)
    layouts = [
        filters.clone(),
        filters.contiguous(memory_format=torch.channels_last),
        filters.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0),
        filters.flatten(1).T.contiguous().T,
        filters.flatten(1).clone(),
    ]
    params = [each.detach().requires_grad_() for each in layouts]
    options = EXACT | {"second_moment": second_moment, "adjust_lr_fn": "spectral_unclamped"}
    optimizer = ls.Muon(params, **options, backend=backend)
    for step in range(3):
        for param in params:
            give_gradients([param], step)
        optimizer.step()
    assert_near([param.flatten(1) for param in params], [params[-1]] * len(params), 1e-5)
    for param in params if second_moment else ():
        assert_near(*([optimizer.state[each]["second_moment"]] for each in (param, params[-1])), 1e-4)
    assert optimizer.backends_used == (backend,)


@pytest.mark.parametrize("second_moment", [None, "long"])
@pytest.mark.parametrize("blocks", [1, 3, (8, 2, 2), (5, 4, 3)])
def test_experts_and_blocks_of_rows_are_matrices_of_their_own(blocks, second_moment):
    def pieces(tensor):
        lengths = 12 // blocks if isinstance(blocks, int) else list(blocks)
        return [piece.detach().clone() for expert in tensor for piece in expert.split(lengths)]

    stacked, options = tensors([(2, 12, 5)] * 2), EXACT | {"second_moment": second_moment}
    apart = pieces(torch.cat(stacked))
    optimizers = ls.Muon(stacked, **options, flatten=False, row_blocks=blocks), ls.Muon(apart, **options)
    for step in range(3):
        give_gradients(stacked, step)
        for param, grad in zip(apart, pieces(torch.cat([each.grad for each in stacked])), strict=True):
            param.grad = grad
        for optimizer in optimizers:
            optimizer.step()
    assert_near(pieces(torch.cat(stacked)), apart, 1e-5)


@every_backend
@pytest.mark.parametrize(("form", "dim"), [("row", 1), ("long", 0)])
def test_the_second_moment_and_cautious_decay_follow_their_formulas(backend, form, dim):
    (weight,), moment = tensors([(5, 9)], backend=backend), 0
    options = {
        "momentum": 0,
        "weight_decay": 2.0,
        "second_moment": form,
        "beta2": 0.8,
        "cautious_decay": True,
    }
    optimizer, expected = ls.Muon([weight], **EXACT, **options, backend=backend), weight.detach().double()
    for step in range(4):
        run(optimizer, 1, first=step)
        update = orthogonalised(weight.grad)
        moment = 0.8 * moment + 0.2 * update.square().mean(dim, keepdim=True)
        evened = update / moment.sqrt()
        evened *= update.norm() / evened.norm()
        expected = expected - 0.1 * expected * (evened * expected >= 0) - 0.05 * evened
    assert_near([weight, optimizer.state[weight]["second_moment"]], [expected, moment.flatten()], 1e-5)


def test_what_is_left_of_a_dead_units_momentum_does_not_reach_the_products():
    gradient = with_spectrum("random", 8, 24)
    gradient[0] *= 1e-20
    update = update_for(gradient, ns_dtype="float32")
    assert not update[0].any()
    assert error(update, orthogonalised(gradient)) < 1e-5


def test_the_clip_acts_on_gradients_and_the_step_does_not_depend_on_their_size():
    gradient = with_spectrum("random", 16, 512)
    gradient *= 0.5 / gradient.norm()
    assert_same(
        [update_for(gradient, max_grad_norm=1.0)], [expected := update_for(gradient, ns_dtype="auto")]
    )
    for size in (1e-4, 1e8):
        assert error(update_for(size * gradient, max_grad_norm=1.0), expected) < 0.05
    assert update_for(1e-10 * gradient).norm() < 0.1 * expected.norm()  # That is below eps.
    for options in ({}, {"eps": 0.0, "second_moment": "row"}, {"dialect": "dion", "second_moment": "long"}):
        assert not update_for(0 * gradient, **options).any()


@pytest.mark.parametrize("backend", ["portable", "numba"])
def test_bounds_on_the_scratch_change_no_result(backend, monkeypatch):
    def train():
        params = tensors([(6, 8)] * 7 + [(5, 4, 8)] * 2)
        optimizer = ls.Muon(params, **EXACT, flatten=False, second_moment="row", backend=backend)
        run(optimizer, 3)
        return params, optimizer._stepper.last[0].plan._rounds

    expected, _ = train()
    monkeypatch.setitem(rounds._LARGEST_ROUND, "cpu", 150)
    monkeypatch.setitem(stage._AT_ONCE, "cpu", 100)
    params, used = train()
    assert_near(params, expected, 1e-6)
    assert len(used) == 5
    assert {each.scratch[0].data_ptr(): len(each.scratch[0]) for each in used}.popitem()[1] == 192


@every_backend
def test_a_matrix_without_a_gradient_stays_as_it_is_and_holds_no_other_back(backend):
    options = EXACT | {"second_moment": "row", "backend": backend}
    together, apart = (tensors([(4, 6)] * 3, backend=backend) for _ in range(2))
    optimizers = [ls.Muon(together, **options), *(ls.Muon([param], **options) for param in apart)]
    for step in range(5):
        for params in (together, apart):
            give_gradients(params, step)
            params[step % 3].grad = None
        for optimizer in optimizers:
            optimizer.step()
    assert_near(together, apart, 1e-6)


@every_backend
def test_an_overflow_leaves_the_second_moment_alone(backend):
    optimizer = ls.Muon(tensors(SHAPES, backend=backend), second_moment="row", backend=backend)
    params = run(optimizer, 1)
    before = snapshot(optimizer)[:2]
    params[0].grad.fill_(math.inf)
    optimizer.found_inf = torch.ones((), device=params[0].device)
    optimizer.step()
    assert snapshot(optimizer)[:2] == before


def test_autocast_around_the_step_changes_nothing():
    expected = run(ls.Muon(tensors(SHAPES), **EXACT), 2)
    with torch.autocast("cpu"):
        assert_same(run(ls.Muon(tensors(SHAPES), **EXACT), 2), expected)


def test_stats_has_the_norms_of_the_weight_and_of_the_direction():
    (weight,) = tensors([(5, 7)])
    norm = weight.norm().item()
    run(optimizer := ls.Muon([("w", weight)], momentum=0.5, nesterov=False), 1)
    assert optimizer.stats()["w"] == pytest.approx((norm, 0.5 * weight.grad.norm().item(), None))


def mixed(rate, adamw):
    matrix, vector = tensors([(4, 6), (3,)])
    groups = [{"params": [matrix]}, {"params": [vector], "rule": "adamw", **adamw}]
    return ls.Muon(groups, lr=rate, second_moment="row", ns_coefficients=POLAR, ns_dtype=torch.float32)


SCHEDULE = ls.schedules.linear(0.02, 0.0, steps=10)
DRIVERS = {
    "schedule": (SCHEDULE, {"lr_scale": 0.015}, None),
    "Scheduler": (0.02, {"lr_scale": 0.015}, lambda optimizer: ls.Scheduler(optimizer, SCHEDULE)),
    "two rates": (0.02, {"lr": 3e-4}, lambda optimizer: ls.Scheduler(optimizer, SCHEDULE)),
    "torch's": (
        0.02,
        {"lr_scale": 0.015},
        lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda k: 1 - k / 10),
    ),
}


def driven(name, steps, saved=None):
    rate, adamw, attach = DRIVERS[name]
    optimizer = mixed(rate, adamw)
    scheduler = attach and attach(optimizer)
    if saved:
        optimizer.load_state_dict(saved)
    for step in steps:
        if scheduler:
            scheduler.last_epoch = step
        run(optimizer, 1, first=step)
        if scheduler:
            scheduler.step()
        scales = [1, 1] if name == "schedule" else map(scale_of, optimizer.param_groups)
        rates = [each["lr"] * scale for each, scale in zip(optimizer.param_groups, scales, strict=True)]
        assert rates == pytest.approx([SCHEDULE(step + 1), 0.015 * SCHEDULE(step + 1)])
    return optimizer


@pytest.mark.parametrize("first", DRIVERS)
@pytest.mark.parametrize("second", ["schedule", "Scheduler"])
def test_both_learning_rates_move_and_keep_their_ratio_however_a_run_is_driven_and_resumed(first, second):
    resumed = driven(second, range(3, 6), driven(first, range(3)).state_dict())
    assert resumed.applied_updates == 6


def test_a_fixed_learning_rate_beside_a_schedule_is_refused_unless_it_is_given_as_a_schedule():
    with pytest.raises(ValueError, match=r"would stay at lr=0\.0003.*lr_scale.*constant\(0\.0003\)"):
        mixed(SCHEDULE, {"lr": 3e-4})
    run(optimizer := mixed(SCHEDULE, {"lr": ls.schedules.constant(3e-4)}), 2)
    assert [group["lr"] for group in optimizer.param_groups] == [SCHEDULE(2), 3e-4]


def test_the_state_is_plain_and_a_loaded_copied_or_pickled_run_goes_on_alike(tmp_path):
    params = run(optimizer := mixed(SCHEDULE, {"lr_scale": 0.1}), 3)
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    saved = torch.load(tmp_path / "state.pt", weights_only=True)
    # Distributed checkpoints and JSON make lists of tuples.
    saved["param_groups"][0]["ns_coefficients"] = list(map(list, POLAR))
    loaded = mixed(SCHEDULE, {})
    for group, param in zip(loaded.param_groups, params, strict=True):
        group["params"][0].data.copy_(param)
    loaded.load_state_dict(saved)
    others = [loaded, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    run(optimizer, 2, first=3)
    for other in others:
        run(other, 2, first=3)
        assert snapshot(other) == snapshot(optimizer)
    saved["state"][0]["second_moment"] = torch.zeros(6)
    with pytest.raises(ValueError, match=r"'second_moment' of parameter 0 has shape \(6,\).* for \(4,\)"):
        loaded.load_state_dict(saved)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3,), {}, r"'w' has shape \(3,\)\. Put it in a group with .rule.: .adamw."),
        ((2, 3, 4), {}, "could be a convolution's or that of stacked matrices"),
        ((8, 3), {"row_blocks": 3}, "row_blocks=3 does not divide the 8 rows of parameter 'w'"),
        ((8, 3), {"row_blocks": 10**15}, "does not divide the 8 rows"),
        ((8, 3), {"row_blocks": 10**400}, "does not divide the 8 rows"),
        ((8, 3), {"row_blocks": 2, "transposed": True}, "does not divide the 3 output columns"),
        ((8, 3), {"row_blocks": [4, 0, 4]}, "Each of row_blocks must be a whole number, at least 1"),
        ((8, 3), {"ns_coefficients": (1, 2)}, "three numbers, or three for each step"),
        ((8, 3), {"ns_steps": 2.5}, "whole number from 0 to 99"),
        ((8, 3), {"ns_dtype": torch.int8}, "Unknown ns_dtype 'int8'"),
        ((8, 3), {"adjust_lr_fn": "match_rms"}, "Did you mean 'match_rms_adamw'"),
        ((8, 3), {"momentum_form": "debiased", "momentum": 1.0}, "momentum below 1"),
        ((8, 3), {"use_muon": False}, "use_muon=False, but would take Muon's steps"),
    ],
)
def test_what_cannot_work_is_refused_at_once(shape, options, message):
    with pytest.raises(ValueError, match=message):
        ls.Muon([{"params": [("w", *tensors([shape]))], **options}])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"row_blocks": 3}, "does not divide"), ({"second_moment": "long"}, r"calls for \(6,\)")],
)
def test_a_later_change_that_cannot_work_is_refused_before_anything_moves(change, message):
    run(optimizer := mixed(0.02, {}), 1)
    optimizer.param_groups[0].update(change)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_complex_matrices_are_refused():
    with pytest.raises(TypeError, match="real matrices"):
        update_for(torch.ones(2, 2, dtype=torch.complex64))
