"""What the optimizer tests share."""

import io
import json
from itertools import combinations, product
from pathlib import Path

import pytest
import torch

import longstride as ls

TRACES = Path(__file__).parent / "traces" / "optimizers"

HAS_GPU = torch.cuda.is_available()
FUSED = ["numba", "triton"]
BACKENDS = ["portable", *FUSED]

# Each optimizer with momentum, decay and, where it has one, a trust ratio.
OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01},
    "Adam": {"lr": 0.01, "weight_decay": 0.01, "amsgrad": True},
    "AdamW": {"lr": 0.01, "weight_decay": 0.1},
    "RMSprop": {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.01, "dialect": "tensorflow"},
    "LARS": {"lr": 2.0, "weight_decay": 0.01, "trust_coefficient": 0.02},
    "LARC": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "LAMB": {"lr": 0.02, "weight_decay": 0.01, "max_grad_norm": 1.0},
    "Lion": {"lr": 0.01, "weight_decay": 0.1},
    "AdEMAMix": {"lr": 0.01, "betas": (0.9, 0.99, 0.999), "t_alpha": 5, "t_beta3": 5, "weight_decay": 0.1},
    "NAdam": {"lr": 0.01, "weight_decay": 0.01},
    "NovoGrad": {"lr": 0.02, "weight_decay": 0.01, "amsgrad": True},
    "Muon": {"lr": 0.02, "ns_dtype": "float32", "second_moment": "row", "cautious_decay": True},
}

every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_fused_backend = pytest.mark.parametrize("backend", FUSED)
every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


def pairwise(**axes):
    """Parametrise a test so that each value of an axis meets each value of every other axis at least once.

    On a GPU, where Triton's kernels are quick, the test takes every combination.
    """
    values = [list(axis) for axis in axes.values()]
    rows = list(product(*(range(len(axis)) for axis in values)))
    if not HAS_GPU:
        uncovered, rows = {row: set(combinations(enumerate(row), 2)) for row in rows}, []
        while pairs := uncovered[best := max(uncovered, key=lambda row: len(uncovered[row]))]:
            rows.append(best)
            uncovered = {row: its_pairs - pairs for row, its_pairs in uncovered.items()}
    cases = [tuple(axis[index] for axis, index in zip(values, row, strict=True)) for row in sorted(rows)]
    return pytest.mark.parametrize(tuple(axes), cases)


def device_of(backend):
    """Without a GPU, Triton's kernels run in its interpreter, on CPU tensors."""
    return "cuda" if backend == "triton" and HAS_GPU else "cpu"


def build(name, params, backend="auto", **changes):
    params = _vectors_to_adamw(list(params)) if name == "Muon" else params
    return getattr(ls, name)(params, backend=backend, **OPTIMIZERS[name] | changes)


def _vectors_to_adamw(params):
    """Muon takes only matrices. So each tensor gets a group of its own, in the same order."""
    groups = params if isinstance(params[0], dict) else [{"params": params}]
    return [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [param]}
        | ({"rule": "adamw"} if (param[1] if isinstance(param, tuple) else param).ndim < 2 else {})
        for group in groups
        for param in group["params"]
    ]


def tensors(shapes=((5, 7), (3,), (2, 3, 2, 2)), *, seed=0, backend="portable", dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    values = [torch.randn(shape, generator=generator) for shape in shapes]
    return [value.to(device_of(backend), dtype).requires_grad_() for value in values]


def give_gradients(params, seed, scale=1.0):
    """Values that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(1000 + seed)
    for param in params:
        values = (torch.randn(param.shape, generator=generator) * 32).round() / 32 * scale
        param.grad = torch.empty_like(param).copy_(values)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def run(optimizer, steps, *, first=0):
    for step in range(first, first + steps):
        give_gradients(params_of(optimizer), step)
        optimizer.step()
    return params_of(optimizer)


def tolerance(name):
    """Frameworks round 1 - beta2 at different points, hence the wider tolerance."""
    return 5e-5 if name in ("Adam", "AdamW", "LAMB", "AdEMAMix", "NAdam") else 5e-6


def assert_near(got, expected, limit):
    """Tensor by tensor, the largest difference relative to the largest expected value."""
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
        assert ours.shape == theirs.shape
        if ours.numel():
            error, scale = (ours - theirs).abs().max(), theirs.abs().max()
            assert error <= limit * scale, f"tensor {index} is off by {error:.3g} of {scale:.3g}"


def assert_same(got, expected):
    assert_near(got, expected, 0.0)


def snapshot(optimizer):
    """Everything that a step may change, in a form that == compares."""

    def plain(value):
        return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value

    groups = [
        {key: plain(value) for key, value in g.items() if key != "params"} for g in optimizer.param_groups
    ]
    state = [{key: plain(value) for key, value in s.items()} for s in optimizer.state.values()]
    return [plain(param) for param in params_of(optimizer)], state, groups


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **options)


def trace_cases():
    return [case for path in sorted(TRACES.glob("*.json")) for case in json.loads(path.read_text())["cases"]]
