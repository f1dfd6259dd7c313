"""Threads, forks, the cache on disk, and memory."""

import json
import multiprocessing
import os
import platform
import re
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import longstride as ls
from longstride.backends.numba import compiler, loops, threads, work
from tests.support import OPTIMIZERS, assert_same, build, give_gradients, params_of, run, tensors

# Muon takes matrices, needs scratch for them, and multiplies them with torch's own kernels.
every_elementwise_optimizer = pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "Muon"])
# One tensor that must be cut, several that stay whole, and many that are joined into tasks.
SHAPES = [(300_001,), (50_000,), (40_000,), (33, 1000), *[(100,)] * 12]


@pytest.fixture(autouse=True)
def restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def result(name, count, backend="numba", dtype=torch.float32):
    torch.set_num_threads(count)
    return run(build(name, tensors(SHAPES, dtype=dtype), backend, max_grad_norm=1.0), 2)


@every_elementwise_optimizer
@pytest.mark.parametrize("backend", ["numba", "portable"])
def test_any_number_of_threads_gives_the_same_bits(name, backend):
    expected = result(name, 1, backend)
    for count in (2, 3):
        assert_same(result(name, count, backend), expected)


@pytest.mark.parametrize("name", ["SGD", "LARS"])
@pytest.mark.minimums
def test_each_processors_tuning_gives_the_same_bits(name, monkeypatch, request):
    tunings = {loops.tuning_for(each) for each in (["+avx512f"], ["+sse4a"], ["+sse4a", "+avx512f"])}
    assert len(tunings) == 3
    expected = result(name, 1)
    request.addfinalizer(compiler.compiled.cache_clear)
    for tuning in tunings:
        monkeypatch.setattr(loops, "tuning_for", lambda _, tuning=tuning: tuning)
        compiler.compiled.cache_clear()
        assert_same(result(name, 1), expected)


@pytest.mark.minimums
def test_many_more_threads_than_cores_change_nothing_and_torch_keeps_its_setting():
    expected, count = result("LAMB", 1, dtype=torch.bfloat16), 4 * os.cpu_count() + 1
    assert_same(result("LAMB", count, dtype=torch.bfloat16), expected)
    assert torch.get_num_threads() == count


def test_the_step_follows_torchs_number_of_threads(monkeypatch):
    counts, original = [], threads.run
    monkeypatch.setattr(
        threads, "run", lambda *arguments: (counts.append(arguments[-1]), original(*arguments))
    )
    optimizer = build("SGD", tensors(SHAPES))
    for count in (3, 1, 2):
        torch.set_num_threads(count)
        counts.clear()
        run(optimizer, 1)
        assert max(counts) == count


def test_without_openmp_a_pool_of_threads_gives_the_same_bits(monkeypatch):
    expected = result("LAMB", 1)
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    assert_same(result("LAMB", 3), expected)


@pytest.mark.parametrize("count", [1, 2, 64])
@pytest.mark.parametrize(
    "kinds", [[work.PASS], [work.COUNT, work.PASS, work.COMBINE, work.PASS, work.FINISH]]
)
def test_the_tasks_do_each_action_to_each_element_once_and_in_order(kinds, count):
    sizes = np.array([0, 1, 10**7 + 3, 5000, 2**31 + 5])
    expected = np.array([sizes if kind == work.PASS else np.ones_like(sizes) for kind in kinds])
    covered = np.zeros_like(expected)
    for phase in work.divide(sizes, list(map(work.Action, kinds)), count):
        assert (phase.tasks[0], phase.tasks[-1]) == (0, len(phase.items))
        earlier = covered.copy()
        for tensor, start, stop, first, end in phase.items:
            assert earlier[:first, tensor].tolist() == expected[:first, tensor].tolist()
            for index in range(first, end):
                covered[index, tensor] += stop - start if kinds[index] == work.PASS else 1
    assert covered.tolist() == expected.tolist()


@pytest.mark.minimums
def test_two_callers_at_once_get_what_each_would_alone():
    def job(name):
        torch.set_num_threads(2)
        params = run(build(name, tensors(SHAPES)), 8)
        return [*params, ls.ops.multi_sum_sq(params)]

    names = ["LAMB", "LARS", "LAMB"]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(job, names))
    for name, params in zip(names, together, strict=True):
        assert_same(params, job(name))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_steps_on_several_threads_after_its_parent_has():
    torch.set_num_threads(2)
    optimizer = build("LAMB", tensors(SHAPES))
    first = run(optimizer, 1)[0]
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()

    def child():
        optimizer.step()
        sender.send(first[-100:].tolist())

    process = context.Process(target=child, daemon=True)
    process.start()
    optimizer.step()
    assert receiver.poll(300), "the child hung or died"
    assert receiver.recv() == first[-100:].tolist()
    process.join()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.minimums
def test_the_loops_use_vector_instructions_in_the_elements_precision(monkeypatch):
    optimizer = build("LAMB", tensors())
    run(optimizer, 1)
    (bucket,) = optimizer._stepper.last[0].plan.buckets
    compiled = []
    monkeypatch.setattr(compiler, "_functions", {})
    original = compiler.numba.cfunc

    def uncached(signature, **options):
        return lambda function: compiled.append(original(signature)(function)) or compiled[-1]

    monkeypatch.setattr(compiler.numba, "cfunc", uncached)
    compiler.compiled.__wrapped__(bucket.spec, bucket.passes.each[0])
    assembly = compiled[0]._library.get_asm_str()
    assert re.search(r"sqrtps\s", assembly)
    assert re.search(r"divps\s", assembly)
    assert not re.search(r"cvtps2pd\s+%\w+, %[yz]mm", assembly)


# Numba reads its settings on import. Each line of input is a program and an environment for a child that has
# imported only torch, which spares each child the seconds that this takes.
FORKING = """
import json, os, sys, torch, torch._dynamo
for line in sys.stdin:
    program, environment = json.loads(line)
    if not os.fork():
        os.environ.update(environment)
        sys.path[:0] = [environment["PYTHONPATH"]] if "PYTHONPATH" in environment else []
        exec(program)
        sys.stdout.flush()
        os._exit(0)
    if status := os.wait()[1]:
        sys.exit(f"The child ended with the status {status}.")
"""

STEP = """
import warnings, longstride as ls
seen = []
for dtype in DTYPES:
    weight = torch.ones(3, dtype=dtype)
    weight.grad = torch.ones_like(weight)
    optimizer = ls.SGD([weight], 0.25)
    with warnings.catch_warnings(record=True) as caught:
        optimizer.step()
    assert weight.tolist() == [0.75] * 3
    seen.append({"backend": optimizer.backends_used[0], "warnings": [str(each.message) for each in caught]})
from longstride.backends.numba import compiler
print(json.dumps([seen, [function.cache_hits for function in compiler._functions.values()]]))
"""


@pytest.fixture(scope="module")
def step_in_a_new_process():
    """Returns what each dtype's step used and warned of, and how often each compiled function came from the cache."""
    kept = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORKING], env=kept, text=True, **pipes) as parent:

        def step(dtypes=(torch.float32,), **environment):
            print(json.dumps([f"DTYPES = {dtypes}{STEP}", environment]), file=parent.stdin, flush=True)
            answer = parent.stdout.readline()
            assert answer, "The child failed: see the captured errors."
            return json.loads(answer)

        yield step


@pytest.mark.slow
@pytest.mark.xdist_group("numba-settings")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="float16 needs an extension only on x86")
@pytest.mark.parametrize(
    ("variable", "value", "backends", "reason"),
    [
        ("NUMBA_CPU_NAME", "generic", ["numba", "portable"], "no float16 instructions"),
        ("NUMBA_DISABLE_JIT", "1", ["portable", "portable"], "NUMBA_DISABLE_JIT is set"),
    ],
)
def test_auto_steps_under_numbas_own_settings_and_says_why_it_is_slower(
    variable, value, backends, reason, step_in_a_new_process
):
    seen, _ = step_in_a_new_process((torch.float32, torch.float16), **{variable: value})
    assert [each["backend"] for each in seen] == backends
    assert reason in " ".join(seen[backends.index("portable")]["warnings"])


@pytest.mark.slow
@pytest.mark.xdist_group("numba-settings")
def test_a_read_only_install_caches_in_the_users_folder_or_works_without_a_cache(
    tmp_path, step_in_a_new_process
):
    def hits_and_warnings(home):
        folders = {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(home), "HOME": str(home)}
        (seen,), hits = step_in_a_new_process(**folders)
        assert seen["backend"] == "numba"
        return hits, [message[:28] for message in seen["warnings"]]

    package = shutil.copytree(
        Path(ls.__file__).parent, tmp_path / "longstride", ignore=shutil.ignore_patterns("__pycache__")
    )
    home, nowhere = tmp_path / "home", tmp_path / "nowhere"
    # Permissions do not stop root, but a file in the place of a folder does.
    for blocked in (package / "backends" / "numba" / "__pycache__", nowhere):
        blocked.touch()
    assert hits_and_warnings(home) == ([0, 0, 0], [])
    assert hits_and_warnings(home) == ([1, 1, 1], [])

    for cached in home.rglob("*.nbc"):
        cached.write_bytes(cached.read_bytes()[:100])
    assert hits_and_warnings(home)[0] == [0, 0, 0]
    assert hits_and_warnings(nowhere) == ([0, 0, 0], ["Numba's cache cannot be used"])


@every_elementwise_optimizer
@pytest.mark.parametrize("backend", ["numba", "portable"])
def test_a_step_needs_less_memory_than_the_largest_tensor(name, backend):
    optimizer = build(name, tensors([(1000, 600)] * 3), backend, max_grad_norm=1.0)
    run(optimizer, 1)
    give_gradients(params_of(optimizer), 1)
    optimizer._stepper.forget()
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        before, _ = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        optimizer.step()
        python_peak = tracemalloc.get_traced_memory()[1] - before
    tracemalloc.stop()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    torch_peak = np.cumsum(
        [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    ).max()
    assert 0 < torch_peak + python_peak <= 1000 * 600 * 4
