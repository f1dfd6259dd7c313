"""What we assume of torch's private names. The tests of shards, ZeRO and the compiled check cover the rest."""

import re
import sys
from pathlib import Path

import pytest
import torch

import longstride as ls
from longstride import _torch
from tests.support import build, run, tensors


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
