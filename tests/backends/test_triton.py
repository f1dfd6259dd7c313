"""Launches, reads to the host, compilation for real GPUs, and the self-check that `auto` gives each kernel."""

import json
import os
import subprocess
import sys
from itertools import cycle, product
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import longstride as ls
from longstride.backends import selection
from longstride.backends.triton import TritonBucket, kernels, matrices, self_check, source
from longstride.rule.traced import Traced
from tests.own_optimizers import AdaBelief, Awkward
from tests.support import (
    HAS_GPU,
    OPTIMIZERS,
    assert_near,
    build,
    device_of,
    give_gradients,
    params_of,
    run,
    tensors,
)

DEVICE = device_of("triton")
SCHEDULE = ls.schedules.linear(0.1, 0.0, steps=10)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Muon's orthogonalisation adds launches of its own.
WITHOUT_MUON = [name for name in OPTIMIZERS if name != "Muon"]


class Watch(TorchFunctionMode):
    """Notes the launches of our kernels, and of torch's, and fails on a read to the host."""

    READS = frozenset(
        [
            "item",
            "tolist",
            "numpy",
            "cpu",
            "__bool__",
            "__float__",
            "__int__",
            "__index__",
            "__array__",
            "nonzero",
        ]
    )
    FREE = frozenset(
        [
            "__get__",
            "__len__",
            "data_ptr",
            "numel",
            "size",
            "stride",
            "dim",
            "is_contiguous",
            "is_floating_point",
            "__hash__",
            "__getitem__",
            "__eq__",
            "to",
            "pin_memory",
            "clone",  # Of an upload's source, in place of pinning it.
            "new_empty",
            "empty",
            "empty_like",
            "unbind",
            "_set_grad_enabled",
            "is_complex",
            "is_neg",
        ]
    )

    def __init__(self, monkeypatch):
        super().__init__()
        self.launches, self.inside, launch = [], False, kernels.Launch.__call__

        def noted(launched, *arguments):
            self.launches.append(launched.kernel.__name__)
            self.inside = True
            launch(launched, *arguments)
            self.inside = False

        monkeypatch.setattr(kernels.Launch, "__call__", noted)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        if not self.inside and Traced not in types:
            assert name not in self.READS, f"{name} reads to the host"
            if name not in self.FREE and "record_function" not in name:
                self.launches.append(f"torch.{name}")
        return function(*args, **kwargs or {})


def test_the_watch_catches_a_read_and_a_torch_operation(monkeypatch):
    one = torch.ones(())
    with Watch(monkeypatch) as watch:
        one.sqrt()
        with pytest.raises(AssertionError, match="reads to the host"):
            float(one)
    assert watch.launches == ["torch.sqrt"]


@pytest.mark.parametrize(
    ("name", "count"), [*((name, 3) for name in WITHOUT_MUON), ("SGD", 30), ("LAMB", 30)]
)
def test_the_same_few_launches_at_any_size_and_no_read_to_the_host(name, count, monkeypatch):
    params = tensors([(9000,), *[(5,)] * (count - 1)], backend="triton")
    differing = {
        "weight_decay": 0.0,
        "adapt": False,
        "clip_grad_value": 1.0,
        "lr": torch.tensor(0.1, device=DEVICE),
    }
    groups = [{"params": params[:2]}, {"params": params[2:], **differing}]
    optimizer = build(name, groups, "triton", lr=SCHEDULE, max_grad_norm=1.0, fused_grad_scaler=True)
    optimizer.found_inf, optimizer.grad_scale = torch.zeros((), device=DEVICE), torch.ones((), device=DEVICE)
    give_gradients(params, 0)
    with Watch(monkeypatch) as watch:
        optimizer.step()
    give_gradients(params, 1)
    watch.launches.clear()
    with watch:
        optimizer.step()
    measuring = ["before", "add_up"] if name in ("LARS", "LARC", "LAMB", "NovoGrad") else []
    scalars = ["finish"] if name in ("NAdam", "NovoGrad") else []
    assert watch.launches == ["torch.copy_", "grad_squares", "tick", *measuring, "after", *scalars]


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        ("SGD", ["tick", "after"]),
        ("AdamW", ["tick", "after"]),
        ("LARS", ["tick", "before", "add_up", "after"]),
        ("LAMB", ["tick", "before", "add_up", "after"]),
    ],
)
def test_under_a_schedule_a_step_uploads_once_if_anything_has_changed_and_else_not_at_all(
    name, launches, monkeypatch
):
    optimizer = build(name, tensors(backend="triton"), "triton", lr=SCHEDULE, max_grad_norm=None)
    params, watch = run(optimizer, 1), Watch(monkeypatch)

    def observed():
        watch.launches.clear()
        with watch:
            optimizer.step()
        return watch.launches

    assert observed() == launches
    earlier = [param.grad for param in params]
    give_gradients(params, 1)
    optimizer.param_groups[0]["weight_decay"] = 0.3
    assert params[0].grad.data_ptr() != earlier[0].data_ptr()
    assert observed() == ["torch.copy_", *launches]
    assert observed() == launches


def test_a_function_that_changes_its_mind_is_followed_and_not_its_table():
    def result(backend):
        factor = [1.0]
        optimizer = build("SGD", tensors(backend=backend), backend, lr=lambda k: factor[0] * SCHEDULE(k))
        run(optimizer, 2)
        factor[0] = 0.25
        return run(optimizer, 2, first=2)

    assert_near(result("triton"), result("numba"), 1e-6)


def test_a_second_device_follows_the_first_ones_control_vector_and_counts_its_own_steps():
    optimizer = build("AdamW", tensors(backend="triton"), "triton")
    params = run(optimizer, 1)
    (workspace,) = optimizer._stepper.last[0].plan.workspaces
    for skip in (0.0, 1.0):
        vector = torch.tensor([skip, 0.5, 3.0, 0.1], dtype=torch.float64, device=DEVICE)
        workspace.control.follow(vector)
        assert torch.equal(workspace.buffers.control, vector)
        assert [optimizer.state[param]["step"].item() for param in params] == [2, 2, 2]


def test_the_ops_read_nothing_to_the_host_and_their_launches_do_not_grow(monkeypatch):
    watch, counts = Watch(monkeypatch), []
    for count in (2, 12):
        params = tensors([(5,)] * count, backend="triton")
        give_gradients(params, 0)
        grads, ones = [param.grad for param in params], torch.ones(count, device=DEVICE)
        for _ in range(2):
            watch.launches.clear()
            with watch:
                sums = ls.ops.multi_sum_sq(grads, backend="triton")
                lrs = ls.ops.multi_lars(ones, sums, sums, ones, backend="triton")
                ls.ops.multi_sgd_(params, grads, lrs, ones, backend="triton")
                ls.ops.clip_grad_norm_(params, 1.0, backend="triton")
        counts.append(len(watch.launches))
    assert counts[0] == counts[1]


@pytest.mark.slow
def test_the_kernels_compile_for_sm_80_and_sm_90_with_128_bit_accesses_and_no_atomics():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.backends.compile_ahead"]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)
    names = {"tick", "count_steps", "add_up", "grad_squares", "before", "after", "triangle", "convert"}
    names |= {"measure", "finish"}
    assert {(kernel["name"], kernel["capability"]) for kernel in compiled} == {
        (n, c) for n in names for c in (80, 90)
    }
    for kernel in compiled:
        assert kernel["binary_bytes"] > 0
        assert kernel["atomics"] == 0
        assert kernel["tensor_cores"] == (kernel["name"] == "triangle")
        assert (
            kernel["wide_loads"]
            >= kernel["source_loads"]
            >= (kernel["name"] in ("grad_squares", "before", "after"))
        )
        assert kernel["wide_stores"] >= kernel["source_stores"] >= (kernel["name"] == "after")


@pytest.fixture
def auto_means_triton(monkeypatch):
    monkeypatch.setitem(selection._FUSED, DEVICE, "triton")
    monkeypatch.setattr(self_check, "_faults", {})


# A dtype's loads and stores are the same for every rule, so the interpreter takes one dtype for each.
@pytest.mark.parametrize(
    ("name", "dtype"),
    list(product(WITHOUT_MUON, DTYPES) if HAS_GPU else zip(WITHOUT_MUON, cycle(DTYPES))),
)
@pytest.mark.filterwarnings("error")
def test_sound_kernels_pass_their_self_check_which_draws_no_random_numbers(name, dtype, auto_means_triton):
    optimizer, before = build(name, tensors(backend="triton", dtype=dtype)), torch.get_rng_state()
    run(optimizer, 1)
    assert optimizer.backends_used == ("triton",)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kind", "state_dtype"), [(Awkward, "int8"), (AdaBelief, "float32")])
def test_the_kernels_of_a_users_optimizer_pass_their_self_check(kind, state_dtype, auto_means_triton):
    run(optimizer := kind(tensors([(64, 65)], backend="triton"), 0.1, state_dtype=state_dtype), 1)
    assert optimizer.backends_used == ("triton",)


def wrong_update(monkeypatch):
    def kernel(spec, program):
        text = source._Writer(spec, program).source()
        return source._define(program.name, text.replace(" - v", " + v") if program.name == "after" else text)

    monkeypatch.setattr(source, "kernel", kernel)


def no_compiler(monkeypatch):
    def launch(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(kernels.Launch, "__call__", launch)


def dead_tick(monkeypatch):
    launch = kernels.Launch.__call__
    monkeypatch.setattr(
        kernels.Launch, "__call__", lambda self, *rest: self.kernel is kernels.tick or launch(self, *rest)
    )


@pytest.mark.parametrize(
    ("spoil", "reason"), [(wrong_update, "disagreed"), (no_compiler, "C compiler"), (dead_tick, "disagreed")]
)
def test_auto_warns_once_and_gets_the_right_values_past_a_bad_kernel(
    spoil, reason, auto_means_triton, monkeypatch
):
    spoil(monkeypatch)
    optimizer = build("LAMB", tensors(backend="triton"), lr=SCHEDULE)
    with pytest.warns(UserWarning, match=f"slower 'portable'.*{reason}") as caught:
        run(optimizer, 3)
    assert (len(caught), optimizer.backends_used) == (1, ("portable",))
    assert_near(params_of(optimizer), run(build("LAMB", tensors(), "portable", lr=SCHEDULE), 3), 5e-6)


@pytest.mark.parametrize(
    "faulty",
    [
        {},
        {"product": lambda left, right, *_: left @ right},
        {"cast": lambda source, out, *_: out.copy_(source)},
        {"norms": lambda source: source.double().sum((1, 2), keepdim=True)},
    ],
    ids=["sound", "product", "cast", "norms"],
)
def test_auto_takes_the_matrix_kernels_only_if_they_are_sound(
    faulty, auto_means_triton, monkeypatch, recwarn
):
    monkeypatch.setattr(TritonBucket, "matrix_kernels", TritonBucket.matrix_kernels._replace(**faulty))
    params = run(ls.Muon(tensors([(5, 7)], backend="triton", dtype=torch.bfloat16), lr=0.1), 2)
    assert ["slower matrix products" in str(each.message) for each in recwarn] == ([True] if faulty else [])
    assert_near(params, run(ls.Muon(tensors([(5, 7)], dtype=torch.bfloat16), lr=0.1), 2), 0.01)


@pytest.mark.parametrize(("capability", "uses_kernel"), [((7, 0), False), ((7, 5), False), ((8, 0), True)])
def test_neither_muon_nor_its_self_check_builds_the_product_below_sm_80(capability, uses_kernel, monkeypatch):
    built, triangle, ask = [], matrices._triangle, matrices._reaches_tensor_cores.__wrapped__
    monkeypatch.setattr(matrices, "_triangle", lambda *key: built.append(key) or triangle(*key))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        answer = ask(torch.device("cuda", 0))
    monkeypatch.setattr(matrices, "_reaches_tensor_cores", lambda device: answer)
    params = run(ls.Muon(tensors([(130, 140)], backend="triton"), ns_steps=1, backend="triton"), 1)
    assert_near(params, run(ls.Muon(tensors([(130, 140)]), ns_steps=1, backend="portable"), 1), 0.01)
    assert bool(built) == uses_kernel
    if not uses_kernel:
        assert self_check.matrix_fault.__wrapped__(TritonBucket.matrix_kernels, torch.device(DEVICE)) is None
        assert not built


def test_triton_when_named_refuses_the_cpu_outside_its_interpreter(monkeypatch):
    monkeypatch.setattr(kernels, "INTERPRETED", False)
    with pytest.raises(ValueError, match="need a CUDA device"):
        run(build("SGD", tensors(), "triton"), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITHOUT_MUON)
def test_no_step_waits_for_the_gpu_not_even_the_first(name):
    params = tensors(backend="triton")
    optimizer = build(name, params, lr=ls.schedules.warmup(SCHEDULE, steps=2), fused_grad_scaler=True)
    scaler = torch.amp.GradScaler("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            scaler.scale(sum(param.square().sum() for param in params)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (optimizer.backends_used, optimizer.applied_updates) == (("triton",), 4)


@pytest.mark.gpu
def test_one_optimizer_spans_the_cpu_and_a_gpu():
    optimizer = build("LAMB", [*tensors(backend="triton"), *tensors(seed=1)])
    assert_near(run(optimizer, 3), run(build("LAMB", [*tensors(), *tensors(seed=1)]), 3), 5e-6)
    assert optimizer.backends_used == ("numba", "triton")
