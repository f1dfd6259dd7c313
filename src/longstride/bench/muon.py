"""Muon's step on the matrices of a model: beside torch's and timm's, and on several ranks beside one."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch.distributed as dist

from longstride.bench import models, targets
from longstride.bench.cases import Field, Session, names_in
from longstride.bench.contenders import CONTENDERS
from longstride.bench.models import Shapes
from longstride.bench.rows import Row, compared
from longstride.bench.timing import Runner, Timing, interleave


def _transformer(width: int) -> Shapes:
    return 12 * [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]


def _resnet50() -> Shapes:
    """The convolutions, flattened beforehand since torch's Muon takes nothing else."""
    return [(shape[0], math.prod(shape[1:])) for shape in models.SHAPES["resnet50"]() if len(shape) == 4]


MATRICES: dict[str, dict[str, Callable[[], Shapes]]] = {
    "cpu": {"ViT-S": partial(_transformer, 384), "ResNet-50": _resnet50},
    "cuda": {"GPT-2 small": partial(_transformer, 768)},
}


def alone(session: Session) -> Iterator[Row]:
    for name, shapes in MATRICES[session.device.type].items():
        timings = session.race(Field(shapes(), session.device), names_in(targets.MUON))
        yield from compared(f"the matrices of {name}", targets.MUON, timings, session.device)
        on_device = {key: Timing(each.device_ms) for key, each in timings.items() if each.device_ms}
        yield from compared(f"{name}, device time", [targets.MUON_ON_DEVICE], on_device, session.device)


def on_ranks(session: Session) -> Iterator[Row]:
    """A step is timed until the last rank has finished it."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    device, ours = session.device, CONTENDERS["Muon"]
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    place = partial(distribute_tensor, device_mesh=mesh, placements=[Shard(0)], src_data_rank=None)
    sharing = ours._replace(make=partial(ours.make, process_group=dist.group.WORLD))  # type: ignore[call-arg]
    sharded, replicated = (comparison.ours for comparison in targets.MUON_ON_RANKS)
    for name, shapes in MATRICES[device.type].items():
        whole = Field(shapes(), device)
        runners = {
            sharded: Field(shapes(), device, place).enter(sharded, ours),
            replicated: whole.enter(replicated, sharing),
            targets.ONE_RANK: whole.enter("Muon", ours) if dist.get_rank() == 0 else Runner(lambda: None),
        }
        runners = {key: Runner(*map(_then_wait, runner)) for key, runner in runners.items()}
        timings = interleave(runners, device, session.rounds, fixed=True)
        yield from compared(f"{name} on {mesh.size()} ranks", targets.MUON_ON_RANKS, timings, device)


def _then_wait(work: Callable[[], object]) -> Callable[[], object]:
    return lambda: (work(), dist.barrier())
