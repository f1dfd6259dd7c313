"""LAMB against torch's fused AdamW inside DeepSpeed's ZeRO, stage 2."""

import statistics
from collections.abc import Iterator
from importlib.util import find_spec
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from longstride.bench import models, targets
from longstride.bench.contenders import CONTENDERS
from longstride.bench.session import Row, Session
from longstride.bench.timing import Runner

MODELS = ("bert-base", "resnet50", "efficientnet-b0")


class _Weights(nn.Module):
    """Only a model's tensors. The matrices and the vectors are a group each, as `ls.param_groups` would make them."""

    def __init__(self, shapes: models.Shapes) -> None:
        super().__init__()
        self.weights = nn.ParameterList(0.05 * torch.randn(shape) for shape in shapes)

    def forward(self) -> Tensor:
        return torch.stack([weight.square().sum() for weight in self.weights]).sum()

    def groups(self) -> list[dict[str, Any]]:
        vectors = {"params": [weight for weight in self.weights if weight.ndim == 1], "weight_decay": 0.0}
        return [
            {"params": [weight for weight in self.weights if weight.ndim > 1]},
            vectors | {"adapt": False},
        ]


def measure(session: Session) -> Iterator[Row]:
    """DeepSpeed's whole step, and the time within that step which the optimizer's calls take."""
    if find_spec("deepspeed") is None:
        session.notes.add("Left out the case zero: DeepSpeed is not installed.")
        return
    for model in MODELS:
        seconds: dict[str, list[float]] = {name: [] for name in targets.names_in(targets.UNDER_ZERO)}
        timings = session.time(
            {name: _runner(model, name, session.device, seconds[name]) for name in seconds}, times=3
        )
        case = f"{model} under ZeRO-2 on {dist.get_world_size()} ranks"
        within = {name: {"ms": 1e3 * statistics.median(each)} for name, each in seconds.items()}
        yield from session.rows(f"{case}, the optimizer alone", targets.UNDER_ZERO, within)
        yield from session.rows(f"{case}, DeepSpeed's step", targets.UNDER_ZERO, timings)


def _runner(model: str, contender: str, device: torch.device, seconds: list[float]) -> Runner:
    """Each update adds the time of its calls of the optimizer to `seconds`."""
    torch.manual_seed(0)
    weights = _Weights(models.SHAPES[model]()).to(device)
    optimizer = CONTENDERS[contender].make(weights.groups())  # type: ignore[arg-type]
    engine = _engine(weights, optimizer)

    def add_time(sign: int) -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds[-1] += sign * perf_counter()

    def backward() -> None:
        engine.backward(engine())
        seconds.append(0.0)
        dist.barrier()

    def before_step(*_: Any) -> None:
        # Without the barrier, LAMB's time would include a wait for the slower rank that AdamW has after its step.
        dist.barrier()
        add_time(-1)

    optimizer.register_step_pre_hook(before_step)
    optimizer.register_step_post_hook(lambda *_: add_time(1))
    for _ in range(2):
        backward()
        engine.step()
    seconds.clear()
    return Runner(engine.step, backward)


def _engine(model: nn.Module, optimizer: torch.optim.Optimizer) -> Any:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1 << 24, "allgather_bucket_size": 1 << 24},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
