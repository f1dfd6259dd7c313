"""All that an optimizer's function may call gives what torch gives, on every back end."""

import math
import random
import re
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import longstride as ls
from longstride.rule.functions import FUNCTIONS
from tests.support import device_of, every_backend

SPECIAL = [0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-7, -40.0, 1e12, math.inf, -math.inf, math.nan]
UNARY = "exp expm1 log log1p log2 log10 sin cos tan atan tanh erf floor ceil trunc round sqrt rsqrt abs neg"
UNARY += " square reciprocal sigmoid sign sgn relu nan_to_num isnan isinf isfinite logical_not clone"
BINARY = "add sub mul div true_divide pow fmod remainder floor_divide atan2 hypot maximum minimum max min"
BINARY += " lt le gt ge eq ne logical_and logical_or logical_xor clamp_min clamp_max"
REDUCING = "sum mean norm max min amax amin var std count_nonzero"
# Each is a template over tensors a, b and c, and a number n.
ELEMENTWISE = [
    *(f"torch.{name}({{a}})" for name in UNARY.split()),
    *(f"{{a}}.{name}({{b}})" for name in BINARY.split()),
    *(
        f"({{a}} {op} {{b}})"
        for op in ("+", "-", "*", "/", "//", "%", "**", "<", "<=", ">", ">=", "==", "!=")
    ),
    *(f"({{n}} {op} {{a}})" for op in ("+", "-", "*", "/", "%", "<", ">=")),
    *(f"({{a}} ** {power})" for power in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.5)),
    *(f"(({{a}} > 0) {op} ({{b}} < 1))" for op in "&|^+*"),
    *(
        "((torch.ones_like({a}) > 0) & ({b} > 0))",
        "(-{a})",
        "(+{a})",
        "abs({a})",
        "(0.3 ** {a})",
        "(~({a} > {n}))",
        "{a}.bool()",
        "{a}.copysign({n})",
    ),
    *("{a}.add({b}, alpha={n})", "torch.sub({a}, {b}, alpha={n})", "{a}.clone().mul_({b}).add_({n})"),
    *("{a}.addcmul({b}, {c}, value={n})", "torch.addcdiv({a}, {b}, {c})", "{a}.lerp({b}, 0.25)"),
    *(
        "torch.lerp({a}, {b}, {c})",
        "{a}.clamp(-1, 2)",
        "torch.clip({a}, max={n})",
        "{a}.clamp(min={b}, max={c})",
    ),
    *(
        "torch.where({a} > {b}, {c}, {n})",
        "{a}.where({b} != 0, {c})",
        "torch.tensor(2.0).where({a} > 0, {b}.data)",
        "(torch.tensor(2.0) / {a})",
        "{a}.masked_fill({b} < 0, {n})",
    ),
    *(
        "{a}.nan_to_num(1.0, 2.0, -3.0)",
        "torch.zeros_like({a})",
        "torch.ones_like({a})",
        "torch.full_like({a}, {n})",
    ),
    *("{a}.clone().copy_({b})", "{a}.clone().zero_()", "{a}.clone().fill_({n})", "({a} / {a}.numel())"),
]
WHOLE = [
    *(f"{{a}}.{name}()" for name in REDUCING.split()),
    *(f"torch.{name}({{a}})" for name in ("sum", "mean", "norm", "max", "linalg.norm", "linalg.vector_norm")),
    *(f"{{a}}.norm({order})" for order in (0, 1, 3, "math.inf", "-math.inf", "p='fro'")),
    *("torch.linalg.vector_norm({a}, ord=1)", "{a}.var(correction=0)", "{a}.std(unbiased=False)"),
    *(
        "({a} > 0).any()",
        "({a} > -9).all()",
        "({a} > 0).sum()",
        "torch.ones_like({a}).sum()",
        "{a}.norm().sum()",
    ),
]


def assert_as_torch(sources, x, y, z, backend, tolerance):
    """One optimizer stores every expression of the weight x, the gradient y and the state z."""
    names = [f"result{index}" for index in range(len(sources))]

    def function(weight, grad, state, *, lr):
        scope = {"torch": torch, "math": math, "x": weight, "y": grad, "z": state.z}
        scope["real"] = lambda value: value.to(weight.dtype)
        for name, source in zip(names, sources, strict=True):
            setattr(state, name, eval(source, scope))
        return weight

    x, y, z = (each.to(device_of(backend)) for each in (x, y, z))
    function(x, y, expected := SimpleNamespace(z=z), lr=0.0)
    weight = x.clone()
    optimizer = ls.optimizer(state=dict.fromkeys(["z", *names], 0.0))(function)(
        [weight], 0.1, backend=backend
    )
    weight.grad, optimizer.state[weight]["z"] = y, z.clone()
    optimizer.step()
    for name, source in zip(names, sources, strict=True):
        got = optimizer.state[weight][name]
        wanted = getattr(expected, name).to(got.dtype).expand_as(got)
        wrong = ~torch.isclose(got, wanted, rtol=tolerance, atol=tolerance * 1e-6, equal_nan=True)
        assert not wrong.any(), (source, [each[wrong][0].item() for each in (x, y, z, got, wanted)])


def test_the_templates_and_the_manual_have_every_function():
    dunders = {"truediv", "floordiv", "mod", "and", "or", "xor", "invert", "pos", "nelement"}
    page = (Path(__file__).parents[2] / "docs" / "writing-an-optimizer.md").read_text(encoding="utf-8")
    for text in (" ".join(ELEMENTWISE + WHOLE), " ".join(re.findall(r"^\|.*", page, re.MULTILINE))):
        used = {word.removesuffix("_") for word in re.findall(r"\w+", text.replace("linalg.", "linalg_"))}
        assert FUNCTIONS.keys() - used - dunders == set()


@every_backend
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
@pytest.mark.minimums
def test_each_elementwise_function_on_special_values(backend, dtype, tolerance):
    x, y, z = torch.tensor(list(product(SPECIAL, repeat=3)), dtype=dtype).T.contiguous()
    sources = [template.format(a="x", b="y", c="z", n="-1.5") for template in ELEMENTWISE]
    assert_as_torch(sources, x, y, z, backend, tolerance)


@every_backend
@pytest.mark.parametrize("special", [-7.0, math.inf, -math.inf, math.nan])
@pytest.mark.minimums
def test_each_reduction_sees_one_special_element(backend, special):
    x = -1 - torch.rand(8200, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x[8195 if special > 0 else 4100] = special
    assert_as_torch([template.format(a="x") for template in WHOLE], x, x, x, backend, 1e-12)


def expression(chooser, depth):
    if not depth:
        return chooser.choice("xyz")
    parts = {key: f"real({expression(chooser, depth - 1 - chooser.randrange(depth) // 2)})" for key in "abc"}
    if chooser.random() < 0.2:
        # Without its NaNs and infinities, a tensor has reductions that say something.
        tamed = (
            f"{parts['a']}.nan_to_num(0.3, 1.1, -0.7).clamp(-5, 5)" if chooser.random() < 0.8 else parts["a"]
        )
        return f"({parts['b']} * (0.37 + real({chooser.choice(WHOLE).format(a=tamed)}).tanh()))"
    return chooser.choice(ELEMENTWISE).format(**parts, n=f"({chooser.choice([0.0, 0.7, -1.3, 2])})")


@every_backend
@pytest.mark.parametrize("seed", range(4))
def test_random_expressions(backend, seed):
    chooser, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    x, y, z = values = torch.randn(3, 150, dtype=torch.float64, generator=generator)
    for row in values:
        row[torch.randperm(150, generator=generator)[:16]] = row.new_tensor(
            [0, math.inf, -math.inf, math.nan] * 4
        )
    assert_as_torch([expression(chooser, 3) for _ in range(8)], x, y, z, backend, 1e-7)
