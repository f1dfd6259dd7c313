"""What we assume of torch's private names. The tests of shards, ZeRO, profiles and the compiled check do the rest."""

import re
import sys
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint

import longstride as ls
from longstride import _torch
from tests.support import build, run, tensors

pytestmark = pytest.mark.minimums


def test_an_opaque_function_is_not_traced():
    hidden = _torch.opaque(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda: (torch.compiler.is_compiling(), hidden()), backend="eager")() == (
        True,
        False,
    )


def test_the_version_counts_changes_through_views():
    tensor = torch.zeros(3)
    before = _torch.version(tensor)
    tensor[0].fill_(1)
    assert _torch.version(tensor) == before + 1


def test_grad_scaler_hands_over_the_scale_only_under_the_fused_protocol():
    seen = []
    for fused in (False, True):
        optimizer, scaler = build("SGD", tensors(), fused_grad_scaler=fused), torch.amp.GradScaler("cpu", 8.0)
        run(optimizer, 1)
        optimizer.register_step_pre_hook(lambda live, *_: seen.append(getattr(live, "grad_scale", None)))
        scaler.scale(torch.ones(()))
        scaler.step(optimizer)
    assert seen == [None, 8.0]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch may use another OpenMP")
def test_torchs_openmp_is_reachable():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert _torch.native_library().omp_get_max_threads() == 3
        assert _torch.native_library().GOMP_parallel
    finally:
        torch.set_num_threads(before)


def test_no_other_module_reaches_into_torch():
    sources = [path for path in Path(ls.__file__).parent.rglob("*.py") if path.name != "_torch.py"]
    assert len(sources) > 20
    assert [path.name for path in sources if re.search(r"\btorch(\.\w+)*\._[A-Za-z]", path.read_text())] == []


def test_the_operations_on_lists_are_those_on_each_tensor():
    ones, threes = [torch.ones(2), torch.ones(())], [torch.full((2,), 3.0), torch.tensor(3.0)]
    _torch.lerp_all(ones, threes, 0.25)
    _torch.lerp_all(ones, threes, [torch.tensor(0.5)] * 2)
    _torch.copy_all(threes, ones)
    assert [each.sum() for each in threes] == [4.5, 2.25]


def test_only_an_optimizer_under_the_fused_protocol_takes_the_overflow_flag():
    taken = [
        _torch.takes_overflow_flag(build("SGD", tensors(), fused_grad_scaler=on)) for on in (False, True)
    ]
    assert taken == [False, True]


def test_a_recomputation_is_told_from_both_passes():
    seen = []

    def forward(tensor):
        seen.append(_torch.is_recomputing())
        return tensor.sin()

    (tensor := torch.ones(1, requires_grad=True)).register_hook(
        lambda _: seen.append(_torch.is_recomputing())
    )
    torch.utils.checkpoint.checkpoint(forward, tensor, use_reentrant=False).backward()
    assert seen == [False, True, False]


def test_the_compiler_takes_as_many_variants_as_it_is_allowed():
    graphs, limit = [], 2  # The trainer may have raised the real one in this process.
    with torch._dynamo.config.patch(recompile_limit=limit):
        _torch.allow_compilations(limit + 2)
        double = torch.compile(
            lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
        )
        for size in range(limit + 2):
            double(torch.ones(size + 1))
    assert len(graphs) == limit + 2


def test_the_compilers_failure_is_told_from_that_of_the_code():
    with pytest.raises(Exception, match="ZeroDivisionError") as failure:
        torch.compile(lambda x: x + 1, backend=lambda *_: 1 / 0)(torch.ones(1))
    assert _torch.is_from_compiler(failure.value)
    assert not _torch.is_from_compiler(RuntimeError())
