"""However a function is cut into passes, it gives what it gives on whole tensors."""

import random

import pytest
import torch

import longstride as ls
from longstride.rule.passes import SCRATCH, passes_of
from tests.own_optimizers import CautiousAdamW, MyLAMB, OnPlainTensors
from tests.support import assert_near, every_backend, run, tensors

TENSORS = ["state.a", "state.b", "state.c", "kept"]
NUMBERS = ["state.n", "0.7", "({}).mean()", "({}).max()", "({}).norm() / 100"]
FORMS = ["{0}.clone()", "0.5 * {0} + {2} * {1}", "{0} / (1 + {1}**2).sqrt()", "({0} - {2}) / (1 + abs({1}))"]


def random_function(chooser):
    """Assignments that read and overwrite each other's state, with reductions in between."""

    def tensor():
        return chooser.choice([*TENSORS, "weight", "grad"])

    def number():
        return chooser.choice(NUMBERS).format(tensor())

    lines = [
        f"{chooser.choice(TENSORS)} = {chooser.choice(FORMS).format(tensor(), tensor(), number())}"
        for _ in range(7)
    ]
    lines.insert(chooser.randrange(7), f"state.n = 0.5 * state.n + 0.1 * {number()}")
    lines = ["kept = grad", *lines, f"return weight - lr * {number()} * (kept + {tensor()})"]
    exec("def function(weight, grad, state, *, lr):\n    " + "\n    ".join(lines), scope := {})
    return scope["function"]


@every_backend
@pytest.mark.parametrize("seed", range(6))
def test_random_functions_of_several_states_and_reductions(backend, seed):
    state = {"a": 0.3, "b": -0.2, "c": "weight", "n": 0.5}
    kind = ls.optimizer(state=state, scalars=["n"])(random_function(random.Random(seed)))
    # On a CPU, the large tensor lets the small tensor use the scratch.
    shapes = [(40_000 if backend == "numba" else 70,), (33,)]
    fused = kind(tensors(shapes, backend=backend, dtype=torch.float64), 0.1, backend=backend)
    plain = OnPlainTensors(kind, tensors(shapes, dtype=torch.float64), 0.1)
    assert_near(run(fused, 3), run(plain, 3), 1e-10)
    for ours, theirs in zip(fused.state.values(), plain.state.values(), strict=True):
        assert_near(ours.values(), [theirs[name] for name in ours], 1e-10)


def test_state_is_stored_in_the_pass_that_computes_it_and_a_costly_value_is_kept():
    def tensors_by_pass(kind, *extra):
        run(optimizer := kind(tensors(), 0.1), 1)
        (bucket,) = optimizer._stepper.last[0].plan.buckets
        spec = bucket.spec._replace(tensors=(*bucket.spec.tensors, *extra))
        return [(set(each.tensor_names), set(dict(each.stores))) for each in passes_of(spec).each]

    moments, scratch = {"exp_avg", "exp_avg_sq"}, (SCRATCH, torch.float32)
    assert tensors_by_pass(MyLAMB) == [
        ({"weight", "grad", *moments}, moments),
        ({"weight", *moments}, {"weight"}),
    ]
    assert tensors_by_pass(MyLAMB, scratch)[1] == ({"weight", SCRATCH}, {"weight"})
    assert tensors_by_pass(CautiousAdamW, scratch)[0] == ({"grad", "exp_avg"}, {"exp_avg"})
