"""Jobs that srun and mpirun start, and jobs that torchrun restarts."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from longstride import _launcher
from longstride._launcher import Placement
from longstride.train.distributed.rendezvous import open_store
from longstride.train.support.errors import TrainingError
from tests.processes import ROOT, finish, finish_all, free_port, start, start_ranks
from tests.train.helpers import (
    OWN,
    assert_same_weights,
    result,
    run,
    table,
    torchrun_node,
    write_recipe,
)

TROUBLED = table(loss={"name": f"{OWN}:troubled_loss"})
BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}


def srun_task(rank, **changes):
    """What srun gives a task of `srun -n2` on one node."""
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}
    return BATCH_SCRIPT | step | dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], str(rank)) | changes


def open_mpi_task(rank, size, local_rank, local_size):
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    return dict(zip(names, map(str, (rank, size, local_rank, local_size)), strict=True))


@pytest.fixture
def environment(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", dict(variables))


THREE_NODES = {"SLURM_STEP_NUM_TASKS": "11", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}
THREE_NODES |= {"SLURM_LOCALID": "1", "SLURM_STEP_NODELIST": "gpu[07-08,12],login1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (BATCH_SCRIPT, None),
        ({"WORLD_SIZE": "8"}, None),
        (srun_task(0, SLURM_STEP_NUM_TASKS="1", SLURM_STEP_TASKS_PER_NODE="1"), None),
        (srun_task(0, SLURM_PTY_PORT="4000"), None),
        (srun_task(1, RANK="0", WORLD_SIZE="1"), None),
        (srun_task(1), ("srun", 1, 2, 1, 2, "127.0.0.1")),
        (srun_task(9, **THREE_NODES), ("srun", 9, 11, 1, 3, "gpu07")),
        (srun_task(1, RANK="5", WORLD_SIZE="8", LOCAL_RANK="1", LOCAL_WORLD_SIZE="4"), ("torchrun", 5, 8, 1, 4, None)),
        (srun_task(1, RANK="1", WORLD_SIZE="2"), ("torchrun", 1, 2, 1, 2, None)),
        (srun_task(1, RANK="5", WORLD_SIZE="8"), ("torchrun", 5, 8, None, None, None)),
        ({"RANK": "1", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}, ("torchrun", 1, 4, 1, None, None)),
        (srun_task(0) | open_mpi_task(3, 4, 1, 2), ("mpirun", 3, 4, 1, 2, None)),
        (
            {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"},
            ("mpirun", 1, 2, 1, 2, "127.0.0.1"),
        ),
    ],
    ids=[
        *("batch script", "a size alone", "one task", "interactive shell", "opted out"),
        *("one node", "three nodes", "torchrun in srun", "RANK exported under srun", "another job in srun"),
        *("no local size", "Open MPI in an allocation", "MPICH"),
    ],
)  # fmt: skip
def test_a_process_knows_its_place(environment, variables, expected):
    environment(variables)
    found = _launcher.placement()
    assert (found and found[:6]) == expected


def test_the_tasks_of_a_step_share_a_port_that_the_next_step_does_not_use(environment):
    ports = []
    for variables in (srun_task(0), srun_task(1), srun_task(0, SLURM_STEP_ID="1")):
        environment(variables)
        ports.append(_launcher.placement().port)
    assert ports[0] == ports[1] != ports[2]


@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="only Linux shows a process's arguments")
def test_mpich_ranks_share_a_port_that_another_job_does_not_use():
    def port(rank, control_port):
        """The outer shell has the arguments of MPICH's proxy, and the inner shell is a user's script."""
        code = f"import runpy; print(runpy.run_path({_launcher.__file__!r})['placement']().port)"
        variables = {"PMI_RANK": rank, "PMI_SIZE": "2", "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": "2"}
        variables |= {"PYTHON": sys.executable, "CODE": code, "SCRIPT": '"$PYTHON" -S -c "$CODE"; exit'}
        proxy = ["/bin/sh", "-c", '/bin/sh -c "$SCRIPT"; exit', "proxy", "--control-port", control_port]
        return int(subprocess.check_output(proxy, env=os.environ | variables))

    assert port("0", "first:42037") == port("1", "first:42037") != port("0", "first:45747")


def test_a_rank_stays_out_of_another_job_that_has_its_port(environment, monkeypatch):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment({"TORCHELASTIC_USE_AGENT_STORE": "True"})
    monkeypatch.setattr(_launcher, "_PORTS", [server.port])

    def join(rank, job):
        return open_store(Placement("mpirun", rank, 2, rank, 2, "127.0.0.1", job), timedelta(seconds=60))

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(join, 0, "ours")
        with pytest.raises(TrainingError, match=f"Another job uses port {server.port}"):
            join(1, "theirs")
        join(1, "ours").set("from", "our rank")
        assert first.result().get("from") == b"our rank"


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        (open_mpi_task(0, 4, 0, 2), "train digits", "Set MASTER_ADDR"),
        (open_mpi_task(0, 2, 0, 2), "train digits", "Set MASTER_PORT"),
        (srun_task(0), "train digits --nproc 2", "srun has started the ranks already"),
        (srun_task(0), "sweep digits --over seed=0,1", "srun has started 2 copies"),
        ({"RANK": "first", "WORLD_SIZE": "2"}, "train digits", "RANK must be a whole number"),
    ],
)
def test_a_launch_that_cannot_work_gets_a_message(
    longstride, environment, tmp_path, variables, arguments, message
):
    environment(variables | {"OMP_NUM_THREADS": "1"})
    assert message in longstride(*arguments.split(), "--set", "device=cpu", status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_srun_tasks_are_one_job_that_sigusr1_stops_and_mpirun_resumes(tmp_path):
    recipe, out = write_recipe(tmp_path / "recipe.toml", TROUBLED), tmp_path / "out"
    arguments = "-m", "longstride", "train", recipe, "--out", out
    job = {"SLURM_JOB_ID": str(os.getpid()), "TROUBLE": "SIGUSR1 0 6"}
    for task in [start(*arguments, **srun_task(rank, **job)) for rank in range(2)]:
        assert "Stopped by SIGUSR1 after update 6" in finish(task, status=128 + signal.SIGUSR1)

    if not shutil.which("mpirun"):
        pytest.skip("the second half needs Open MPI")
    allowed = dict.fromkeys(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"], "1")
    done = subprocess.run(
        ["mpirun", "--oversubscribe", "-n", "2", sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | allowed,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.stdout.count("Resuming from") == 1, done.stderr
    assert result(out)["world_size"] == 2
    run(tmp_path / "alone", TROUBLED)
    assert_same_weights(out, tmp_path / "alone", 1e-4)


JOIN = """
import os, sys, threading, torch, torch.distributed as dist
from longstride.train.distributed import failures
from longstride.train.distributed.joining import join_ranks

failures._POLL_SECONDS = failures._GRACE_SECONDS = 0.05
"""


@pytest.mark.minimums
@pytest.mark.parametrize("has_own_group", [False, True])
def test_ranks_that_no_launcher_has_placed_find_their_nodes_and_share_the_workers(has_own_group):
    code = f"""{JOIN}
import socket
del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
socket.gethostname = lambda: "aba"[int(os.environ["RANK"])]
if {has_own_group}:
    dist.init_process_group("cpu:gloo")
with join_ranks("cpu", 600) as cluster:
    print("found", cluster.local_rank, cluster.local_world_size, cluster.share_of(32))
"""
    outputs = finish_all(start_ranks(3, "-c", code))
    assert [output.split("found ")[1].strip() for output in outputs] == ["0 2 16", "0 1 32", "1 2 16"]


@pytest.mark.minimums
@pytest.mark.parametrize(("failing", "error"), [(0, "KeyError('a bug')"), (1, "SystemExit('a bug')")])
def test_a_rank_that_is_stuck_ends_with_the_cause_when_another_rank_has_raised(failing, error):
    # The event stands in for a collective of NCCL, which never notices that a rank has gone.
    code = f"""{JOIN}
with join_ranks("cpu", 600) as cluster:
    if cluster.rank == {failing}:
        raise {error}
    threading.Event().wait()
"""
    port = str(free_port())
    tasks = [start("-c", code, **srun_task(rank, MASTER_PORT=port)) for rank in range(2)]
    outputs = [finish(task, status=1) for task in tasks]
    assert (
        f"[rank {1 - failing}] Error: Rank {failing} failed: {error.partition('(')[0]}"
        in outputs[1 - failing]
    )


@pytest.mark.minimums
@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo"])
def test_all_ranks_name_the_variable_when_gloo_cannot_connect(backend):
    # With the second back end, as with NCCL, only the additional gloo group fails.
    code = f"""{JOIN}
real = dist.init_process_group
def spoil():
    if os.environ["RANK"] == "1":
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
if {backend == "gloo"}:
    spoil()
else:
    dist.init_process_group = lambda _, **options: (real({backend!r}, **options), spoil())
with join_ranks("cpu", 600):
    pass
"""
    for task in start_ranks(2, "-c", code):
        output = finish(task, status=1)
        assert "Set GLOO_SOCKET_IFNAME" in output
        assert "It is 'absent0' here" in output


@pytest.mark.minimums
def test_each_attempt_gets_an_empty_store_whatever_the_restart_counts(environment):
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment(
        {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(agent.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    )

    def join(rank, seconds=60):
        return open_store(Placement("torchrun", rank, 3, 0, 1), timedelta(seconds=seconds))

    # A rank that gave up waiting has left its question in the store.
    with pytest.raises(dist.DistError):
        join(1, seconds=0.2)
    for order in ([0, 1, 2], [2, 1, 0]):
        with ThreadPoolExecutor(3) as ranks:
            stores = list(ranks.map(join, order))
        assert [store.add("seen", 1) for store in stores] == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.minimums
def test_torchrun_resumes_after_one_of_two_nodes_is_replaced(tmp_path):
    recipe = write_recipe(tmp_path / "recipe.toml", TROUBLED | {"timeout_seconds": 200})
    port, out = free_port(), tmp_path / "out"
    arguments = "-m", "longstride", "train", recipe, "--out", out
    first = torchrun_node(0, 2, 1, port, "--max-restarts", 1, *arguments)
    try:
        finish(torchrun_node(1, 2, 1, port, *arguments, TROUBLE="SIGKILL 1 6"), status=1)
        # The first node has now counted one restart, and the new one none.
        finish(torchrun_node(1, 2, 1, port, *arguments))
        assert "after update 4" in finish(first)
    finally:
        first.terminate()
    run(tmp_path / "alone", TROUBLED)
    assert_same_weights(out, tmp_path / "alone", 1e-4)
