"""gloo's threads must be done with Python before a fork and before the interpreter ends."""

import os

import pytest

from tests.processes import finish, finish_all, start, start_ranks

pytestmark = pytest.mark.minimums

# The collective's thread still needs the GIL when the interpreter begins to exit, and the exit is slow.
AT_EXIT = """
import atexit, sys, time, torch, torch.distributed as dist
from longstride.train.distributed.joining import join_ranks

dist.init_process_group("gloo")
atexit._clear()
with join_ranks("cpu", 600):
    pass

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

def last_collective():
    dist.barrier()
    sys.setswitchinterval(10)
    dist.all_reduce(torch.ones(1 << 21), async_op=True)
    started = time.monotonic()
    while time.monotonic() < started + 0.5:
        pass

sys.slow = Slow()
atexit.register(last_collective)
"""

AT_FORK = """
import os, weakref, numpy as np, torch, torch.distributed as dist
from longstride.train.data import batches, fetching
from longstride.train.support import gloo

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
if not gloo._threads():
    assert torch.__version__ < "2.14", "gloo's threads have another name"
    raise SystemExit(77)
examples = torch.utils.data.TensorDataset(torch.zeros(2), torch.zeros(2))
specs = batches.Splitter(0, 1, 2).split(np.arange(2), 0)
loader = fetching.load(fetching.Fetcher(examples, seed=0), specs, workers=1, pin_memory=False)

held, held_at_fork = weakref.WeakSet(), []
os.register_at_fork(before=lambda: held_at_fork.append(len(held)))
for large in [torch.empty(1 << 26) for _ in range(4)]:
    held.add(large)
    dist.all_gather([large], torch.empty(1 << 26), async_op=True)
del large
assert len(list(loader)) == 1
assert held_at_fork == [0], held_at_fork
"""

# Rank 0 is late for a last collective, so rank 1's thread still holds its tensor when the model is freed.
AT_FREEING = """
import time, torch, torch.distributed as dist
from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.strategies import DDP, StrategyOptions

dist.init_process_group("gloo")
model = DDP(Cluster(torch.device("cpu"), dist.get_rank(), 2), StrategyOptions()).wrap(torch.nn.Linear(2, 2))
model(torch.ones(2)).sum().backward()
time.sleep(0.5 if dist.get_rank() == 0 else 0)
dist.all_reduce(torch.ones(8), async_op=True)
dist.destroy_process_group()
del model
"""


@pytest.mark.slow
def test_a_rank_does_not_hang_as_its_model_is_freed():
    finish_all(start_ranks(2, "-c", AT_FREEING))


@pytest.mark.slow
def test_ranks_do_not_abort_as_they_exit():
    finish_all(start_ranks(2, "-c", AT_EXIT, fresh=True))


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="only Linux shows a process's threads")
def test_loader_workers_are_forked_once_gloo_has_released_its_tensors():
    output = finish(process := start("-c", AT_FORK), status=None)
    if process.returncode == 77:
        pytest.skip("this torch does not name gloo's threads")
    assert process.returncode == 0, output
