"""Reads from the environment whether torchrun, mpirun or srun has started this process, and as which rank."""

import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_LOOPBACK = "127.0.0.1"
# These are below the range from which Linux picks ports for outgoing connections.
_PORTS = range(20_000, 30_000)

# For Open MPI and MPICH: the rank, the world size, the local rank, and the local world size.
_MPI_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


class Placement(NamedTuple):
    """A process's place in a job of several ranks.

    Attributes:
        launcher: "torchrun", "mpirun" or "srun".
        local_rank, local_world_size: None if the launcher does not tell.
        address: The default of MASTER_ADDR, or None if the launcher gives no hint.
        job: A name that all ranks of the job have, and that no other running job has. None if there is no such name.
    """

    launcher: str
    rank: int
    world_size: int
    local_rank: int | None
    local_world_size: int | None
    address: str | None = None
    job: str | None = None

    @property
    def port(self) -> int | None:
        """The default of MASTER_PORT. Other jobs on the node are unlikely to have the same port."""
        return None if self.job is None else _PORTS[zlib.crc32(self.job.encode()) % len(_PORTS)]


def placement() -> Placement | None:
    """This process's place, or None if it runs alone, as a plain command in a SLURM allocation does.

    Launchers are often nested, such as torchrun inside srun. The innermost launcher decides.
    """
    found = _from_torchrun() or _from_mpirun() or _from_srun()
    return found if found and found.world_size > 1 else None


def place_on_node(rank: int, world_size: int) -> tuple[int | None, int | None]:
    """The local rank and the local world size of this rank of a job, each None if no launcher tells it.

    A script may export RANK under srun, or make its own process group there. An outer launcher's variables hold
    only if they describe the same rank of a job of the same size.
    """
    local_rank, local_world_size = _optional_number("LOCAL_RANK"), _optional_number("LOCAL_WORLD_SIZE")
    if local_rank is None or local_world_size is None:
        outer = _from_mpirun() or _from_srun()
        if (
            outer
            and (outer.rank, outer.world_size) == (rank, world_size)
            and local_rank in (None, outer.local_rank)
        ):
            return outer.local_rank, local_world_size or outer.local_world_size
    return local_rank, local_world_size


def _from_torchrun() -> Placement | None:
    # Schedulers set WORLD_SIZE on its own, but only a launcher sets a rank with it.
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return None
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    return Placement("torchrun", rank, world_size, *place_on_node(rank, world_size))


def _from_mpirun() -> Placement | None:
    for rank, size, local_rank, local_size in _MPI_VARIABLES:
        if {rank, size, local_rank} <= os.environ.keys():
            world_size, local_world_size = _number(size), _optional_number(local_size)
            address = _LOOPBACK if local_world_size == world_size else None
            ranks = _number(rank), world_size, _number(local_rank), local_world_size
            return Placement("mpirun", *ranks, address, _mpi_job(is_open_mpi=rank.startswith("OMPI")))
    return None


def _mpi_job(*, is_open_mpi: bool) -> str | None:
    if is_open_mpi:
        return os.environ.get("PMIX_NAMESPACE")
    return os.environ.get("I_MPI_HYDRA_UUID") or _hydra_control_port() or os.environ.get("PMI_KVSNAME")


def _hydra_control_port() -> str | None:
    """The host and port on which MPICH's mpirun listens. MPICH puts no name of the job in the environment.

    On each node, a proxy that has this address among its arguments starts the ranks, perhaps through a script.
    """
    process = os.getppid()
    with suppress(OSError):  # The system is not Linux, or a container hides the proxy.
        while process:
            folder = Path("/proc", str(process))
            if found := re.search(rb"\0--control-port\0([^\0]+)", (folder / "cmdline").read_bytes()):
                return os.fsdecode(found[1])
            # The parent is the second field after the program's name, which stands in parentheses.
            process = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def _from_srun() -> Placement | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks belong to a step.
    if not {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"} <= os.environ.keys() or _is_in_interactive_shell():
        return None
    world_size, local_rank = _number("SLURM_STEP_NUM_TASKS"), _optional_number("SLURM_LOCALID")
    # "4(x2),3" is two nodes of four tasks and one of three.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    local_world_size = per_node[_number("SLURM_NODEID", 0)] if per_node else None
    # The first host of "gpu[07-09,12],login1" is gpu07.
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
    first_host = re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]
    address = _LOOPBACK if local_world_size == world_size else first_host or None
    ranks = _number("SLURM_PROCID"), world_size, local_rank, local_world_size
    job = " ".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return Placement("srun", *ranks, address, job)


def _is_in_interactive_shell() -> bool:
    """`srun -n2 --pty bash` is a step of two tasks, but a command that is typed there runs in the first task only."""
    task = _number("SLURM_TASK_PID", 0)
    if "SLURM_PTY_PORT" not in os.environ or task == os.getpid():
        return False
    # A step that is started from such a shell inherits its variables, but its tasks have no terminal.
    with suppress(OSError):
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    return _number("SLURM_PROCID") == 0


def _optional_number(variable: str) -> int | None:
    return _number(variable) if variable in os.environ else None


def _number(variable: str, default: int = 0) -> int:
    text = os.environ.get(variable, str(default))
    if not text.strip().isdecimal():
        raise OSError(f"The environment variable {variable} must be a whole number, not {text!r}.")
    return int(text)
