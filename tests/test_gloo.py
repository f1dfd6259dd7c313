"""gloo's threads must be done with Python before a fork and before the interpreter ends."""

import os
import subprocess
import sys

import pytest

# The collective's thread is left wanting the GIL as the interpreter ends, which is then slow to finish.
AT_EXIT = """
import atexit, sys, time, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
import longstride as ls
from longstride.train.distributed import cluster
from longstride.train.recipe import file as recipe_file

rank, folder, use = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
atexit._clear()
weight = torch.ones(4, requires_grad=True)
if use == "shards":
    weight = distribute_tensor(weight, init_device_mesh("cpu", (2,)), [Shard(0)])
    ls.ops.multi_sum_sq([weight], backend="portable")
elif use == "noise":
    with ls.NoiseScale([weight]).measure(1, last=True):
        weight.sum().backward()
elif use == "trainer":
    with cluster.join(recipe_file.load_recipe("digits")):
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
from longstride import _gloo
from longstride.train.data import batches, fetching

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
if not _gloo._threads():
    assert torch.__version__ < "2.14", "gloo's threads have another name"
    raise SystemExit(77)
examples = torch.utils.data.TensorDataset(torch.zeros(2), torch.zeros(2))
pieces = batches.Splitter(0, 1, 2).split(np.arange(2), 0)
loader = fetching.load(fetching.Fetcher(examples, seed=0), pieces, workers=1, pin_memory=False)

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
import sys, time, torch, torch.distributed as dist
from longstride.train.distributed import parallel

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
model = parallel.replicate(torch.nn.Linear(2, 2))
model(torch.ones(2)).sum().backward()
time.sleep(1 - rank)
dist.all_reduce(torch.ones(8), async_op=True)
dist.destroy_process_group()
del model
"""


def run_two_ranks(script, *arguments):
    ranks = [
        subprocess.Popen([sys.executable, "-c", script, str(rank), *arguments], stderr=subprocess.PIPE)
        for rank in range(2)
    ]
    try:
        errors = [rank.communicate(timeout=120)[1].decode() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], errors


def test_a_rank_does_not_hang_as_its_model_is_freed(tmp_path):
    run_two_ranks(AT_FREEING, tmp_path)


@pytest.mark.parametrize("use", ["shards", "noise", "trainer"])
@pytest.mark.slow
def test_ranks_do_not_abort_as_they_end(use, tmp_path):
    run_two_ranks(AT_EXIT, tmp_path, use)


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="only Linux shows a process's threads")
def test_loader_workers_are_forked_once_gloo_has_let_go_of_its_tensors():
    done = subprocess.run([sys.executable, "-c", AT_FORK], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this torch does not name gloo's threads")
    assert done.returncode == 0, done.stderr
