"""The peak memory that a run logs."""

import sys
from pathlib import Path

import pytest
import torch

from tests.train.helpers import logged, run, table
from tests.train.whole_batch import named


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_a_run_logs_the_peak_of_memory_that_it_has_freed_again(tmp_path):
    def allocate_after_update_2(row):
        if row["step"] == 2:
            torch.ones(2**27)

    Path("/proc/self/clear_refs").write_text("5")
    outcome = run(tmp_path, table(epochs=1, log=named(allocate_after_update_2)))
    peaks = logged(tmp_path, "peak_memory_gib")
    assert peaks[3] - peaks[2] == pytest.approx(0.5, abs=0.15)
    assert outcome["peak_memory_gib"] >= peaks[4] >= peaks[3]
