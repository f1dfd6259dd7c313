"""The cases of the benchmark, by name. Each case yields rows of the report."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import longstride as ls
from longstride.bench import host, models, targets, zero
from longstride.bench.contenders import CONTENDERS
from longstride.bench.session import Row, Session, Workload
from longstride.bench.timing import Runner, in_sequence, interleave


def _model(name: str, session: Session) -> Iterator[Row]:
    """Every optimizer on the shapes of one model, with the memory bandwidth that it reaches."""
    workload = Workload(models.SHAPES[name](), session.device)
    for suite in targets.SUITES:
        timings = session.time({"copy": workload.runner("copy")} | session.runners(suite, workload.runner))
        for row in session.rows(name, suite, timings):
            for key, contender in (("gb_per_s", row["ours"]), ("copy_gb_per_s", "copy")):
                moved = workload.size * (CONTENDERS[contender].bytes_moved or 0)
                row[key] = moved / timings[contender]["ms"] / 1e6
            yield row


def _model_on_ranks(name: str, session: Session) -> Iterator[Row]:
    workload = Workload(models.SHAPES[name](), session.device, sharded=True)
    runners = {
        contender: Runner(step, in_sequence(prepare, dist.barrier))
        for contender, (step, prepare) in session.runners(targets.SHARDED, workload.runner).items()
    }
    return session.rows(f"{name} on {dist.get_world_size()} ranks", targets.SHARDED, session.time(runners))


def _muon(session: Session) -> Iterator[Row]:
    for name, shapes in models.MATRICES[session.device.type].items():
        timings = session.time(session.runners(targets.MUON, Workload(shapes(), session.device).runner))
        yield from session.rows(f"the matrices of {name}", targets.MUON, timings)
        on_device = {key: {"ms": each["device_ms"]} for key, each in timings.items() if each.get("device_ms")}
        yield from session.rows(f"{name}, device time", targets.MUON_ON_DEVICE, on_device)


def _muon_on_ranks(session: Session) -> Iterator[Row]:
    """Several ranks against one rank. A step is timed until the last rank has finished it."""
    ours = CONTENDERS["Muon"]
    sharing = ours._replace(make=partial(ours.make, process_group=dist.group.WORLD))  # type: ignore[call-arg]
    sharded, replicated = (comparison.ours for comparison in targets.MUON_ON_RANKS)
    for name, shapes in models.MATRICES[session.device.type].items():
        whole = Workload(shapes(), session.device)
        runners = {
            sharded: Workload(shapes(), session.device, sharded=True).runner("Muon"),
            replicated: whole.runner("Muon", sharing),
            targets.ONE_RANK: whole.runner("Muon") if dist.get_rank() == 0 else Runner(lambda: None),
        }
        for key, (step, prepare) in runners.items():
            runners[key] = Runner(in_sequence(step, dist.barrier), in_sequence(prepare, dist.barrier))
        timings = session.time(runners)
        yield from session.rows(f"{name} on {dist.get_world_size()} ranks", targets.MUON_ON_RANKS, timings)


def _quantised_state(session: Session) -> Iterator[Row]:
    for name in ("resnet50", "bert-base"):
        runners = session.runners(targets.INT8, Workload(models.SHAPES[name](), session.device).runner)
        yield from session.rows(f"state in fewer bits, {name}", targets.INT8, session.time(runners))


def _experts(session: Session) -> Iterator[Row]:
    """As in a mixture of experts, a different half of the weights has gradients at each step."""
    workload = Workload([(4096,)] * 400, session.device, without_gradient=200)
    timings = session.time(session.runners(targets.EXPERTS, workload.runner), times=20)
    return session.rows("another half of 400 tensors at each step", targets.EXPERTS, timings)


def _overhead(session: Session) -> Iterator[Row]:
    runners = session.runners(targets.OVERHEAD, Workload([(64,)] * 2000, session.device).runner)
    return session.rows("2,000 tensors of 64 elements", targets.OVERHEAD, session.time(runners))


def _scaling(session: Session) -> Iterator[Row]:
    ours, tenth = targets.names_in(targets.TENFOLD)
    count, size = 32, 1 << 18
    for case, larger in (("tensors", [(size,)] * 10 * count), ("elements", [(10 * size,)] * count)):
        shapes = {tenth: [(size,)] * count, ours: larger}
        runners = {name: Workload(shapes[name], session.device).runner(ours) for name in shapes}
        yield from session.rows(f"ten times the {case}", targets.TENFOLD, session.time(runners))


def _training_step(session: Session) -> Iterator[Row]:
    """The forward pass, the backward pass and the optimizer's step together."""
    for case, build in (("LeNet", models.lenet), ("a small transformer", models.transformer)):
        runners = session.runners(targets.WHOLE_STEP, partial(_training_runner, build, session.device))
        whole = {name: Runner(in_sequence(passes, step)) for name, (step, passes) in runners.items()}
        yield from session.rows(f"training step of {case}", targets.WHOLE_STEP, session.time(whole, times=10))


def _share_of_step(session: Session) -> Iterator[Row]:
    """The share of a training step that the optimizer takes."""
    build = partial(_training_runner, models.resnet50, session.device)
    runners = session.runners(targets.SHARE_OF_STEP, build)
    runners["passes"] = Runner(runners["LARS"].prepare)
    timings = interleave(runners, session.device, max(1, session.rounds // 2), fixed=True)
    for timing in timings.values():
        timing["share"] = timing["ms"] / (timing["ms"] + timings["passes"]["ms"])
    return session.rows("within a ResNet-50 training step, batch 2", targets.SHARE_OF_STEP, timings)


def _training_runner(build: Callable[[], tuple[Any, Tensor]], device: torch.device, contender: str) -> Runner:
    """The optimizer's step, prepared by a real forward and backward pass."""
    torch.manual_seed(0)
    network, batch = build()
    network, batch = network.to(device), batch.to(device)
    optimizer = CONTENDERS[contender].make(list(network.parameters()))
    with torch.no_grad():
        wanted = torch.randn_like(network(batch))

    def backward() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(network(batch), wanted).backward()

    return Runner(optimizer.step, backward)


def _noise_scale(session: Session) -> Iterator[Row]:
    def update(network: nn.Module, optimizer: Any, batches: list[Tensor], noise: Any = None) -> None:
        network.zero_grad()
        for number, batch in enumerate(batches, start=1):
            loss = network(batch).logsumexp(1).square().mean() / len(batches)
            with noise.measure(len(batch), last=number == len(batches)) if noise else nullcontext():
                loss.backward()
        optimizer.step()

    ours, peer = targets.names_in(targets.NOISE_SCALE)
    for count, size in ((8, 512), (4, 128)):
        network, batch = models.lenet(size)
        network, batch = network.to(session.device), batch.to(session.device)
        plain = partial(update, network, ls.LAMB(network.parameters(), lr=1e-3), count * [batch])
        runners = {ours: Runner(partial(plain, ls.NoiseScale(network))), peer: Runner(plain)}
        timings = session.time(runners, times=6)
        yield from session.rows(f"LeNet, {count} micro-batches of {size}", targets.NOISE_SCALE, timings)


def _of_trainer(module: str, session: Session) -> Iterator[Row]:
    """Importing the trainer takes a second, and every command imports this module."""
    return import_module(f"{__package__}.{module}").measure(session)


CASES: dict[str, Callable[[Session], Iterator[Row]]] = {
    **{name: partial(_model, name) for name in models.SHAPES},
    "muon": _muon,
    "int8": _quantised_state,
    "host": host.measure,
    "experts": _experts,
    "overhead": _overhead,
    "scaling": _scaling,
    "training": _training_step,
    "noise": _noise_scale,
    "share": _share_of_step,
    "trainer": partial(_of_trainer, "trainer"),
    "language": partial(_of_trainer, "language"),
    "tokenising": partial(_of_trainer, "tokenising"),
}
CASES_ON_RANKS: dict[str, Callable[[Session], Iterator[Row]]] = {
    **{name: partial(_model_on_ranks, name) for name in models.SHAPES},
    "muon": _muon_on_ranks,
    "zero": zero.measure,
    "exchange": partial(_of_trainer, "exchange"),
}
