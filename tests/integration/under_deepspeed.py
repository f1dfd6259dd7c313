"""Runs a small model under the real DeepSpeed, and the same model in one process."""

import gc
import logging
from functools import cache
from itertools import count

import torch
import torch.distributed as dist
from torch import nn

import longstride as ls
from tests import own_optimizers
from tests.ranks import folder
from tests.support import OPTIMIZERS

STEPS = 4
# The ways in which ZeRO lays tensors out. In stage 3, each group has several sub-groups.
LAYOUTS = {
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2},
    "stage 3": {"stage": 3, "sub_group_size": 60},
    "bfloat16 optimizer": {"stage": 1, "bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
}
KINDS = {name: (getattr(ls, name), options) for name, options in OPTIMIZERS.items()}
KINDS |= {name: (getattr(own_optimizers, name), {"lr": 0.02}) for name in ("MyLAMB", "Awkward")}
_ENGINE_WIDE = ("bf16", "fp16", "data_types", "gradient_clipping", "checkpoint", "optimizer")
_checkpoints = count()


@cache
def deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Plain gloo, with no extension to build.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed refuses float16 on a processor that would be slow at it.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo")
    return deepspeed


def exact_values(shape, seed):
    """Multiples of 3/64, so that 16 bits hold them, and also their averages over two or three ranks."""
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(seed)) * 3 / 64


class Model(nn.Module):
    """Its gradients do not depend on its weights, so a run in 16 bits has the gradients of a run in float32.

    The sizes are odd, so that partitions end in mid-row. One tensor spans three ranks, and some leave ranks empty.
    """

    def __init__(self, width=23):
        super().__init__()
        shapes = {
            "small": (3, 5),
            "wide": (13, width),
            "frozen": (4, 4),
            "kernel": (5, 3, 2, 2),
            "qkv": (9, 7),
        }
        shapes |= {"experts": (5, 7, 3), "head": (3, 11), "bias": (7,), "single": (1,), "gain": (10,)}
        for seed, (name, shape) in enumerate(shapes.items()):
            self.register_parameter(name, nn.Parameter(exact_values(shape, seed) + 1 / 64, name != "frozen"))

    def forward(self, step, deviation=0):
        """`deviation` is how far this rank's gradients are from the average of all ranks' gradients."""
        total = 0
        for index, param in enumerate(self.parameters()):
            grad = exact_values(param.shape, 100 * step + index + 50) + deviation * exact_values(
                param.shape, index
            )
            total = total + (param.float() * grad).sum()
        return total

    def groups(self, is_muon):
        def group(names, for_muon, **options):
            named = [(name, getattr(self, name)) for name in names.split()]
            return {"params": named, **options, **(for_muon if is_muon else {})}

        return [
            group("small wide frozen kernel", {}),
            group("qkv", {"row_blocks": 3}, lr_scale=0.5),
            group("experts", {"flatten": False, "transposed": True}),
            group("head bias single gain", {"rule": "adamw"}, lr_scale=2.0),
        ]


def built(name, *, width=23, scheduled=True, **changes):
    model, (kind, options) = Model(width), KINDS[name]
    options = options | {"max_grad_norm": None} | changes
    if scheduled:
        options["lr"] = ls.schedules.linear(options["lr"], 0.0, steps=STEPS + 1)
    return model, kind(model.groups(kind is ls.Muon), **options)


def engine_of(model, optimizer, layout, scheduler=None):
    zero = {key: value for key, value in layout.items() if key not in _ENGINE_WIDE}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": 0.0,
        "zero_optimization": {"reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6, **zero},
    }
    config |= {key: layout[key] for key in _ENGINE_WIDE if key in layout}
    gc.freeze()  # DeepSpeed collects garbage many times as it starts.
    return deepspeed().initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def train(engine, steps, factor=1.0):
    for step in steps:
        engine.backward(factor * engine(step, 2 * dist.get_rank() - dist.get_world_size() + 1))
        engine.step()
    return engine


def train_alone(model, optimizer, steps=range(STEPS), scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return model


def saved(engine):
    engine.save_checkpoint(place := folder() / f"checkpoint-{dist.get_world_size()}-{next(_checkpoints)}")
    return place


def weights_of(engine):
    """The trained weights in float32. For a model in 16 bits, these are DeepSpeed's master weights."""
    weights = {}
    for name, param in engine.module.named_parameters():
        with deepspeed().zero.GatheredParameters([param]):
            weights[name] = visible = param.detach().clone()
        if param.requires_grad and param.dtype != torch.float32:
            weights[name] = deepspeed().utils.safe_get_full_fp32_param(param)
            if weights[name] is None:  # In stage 0 there is no way to the master weights.
                weights[name] = visible
            assert torch.equal(weights[name].to(visible), visible)
    return weights


def assert_equals(engine, expected, what="", limit=1e-4):
    """Each tensor's error is measured as a share of the way that the tensor has moved."""
    start, weights = dict(Model(expected.wide.size(1)).named_parameters()), weights_of(engine)
    for name, param in expected.named_parameters():
        error, moved = (weights[name] - param).norm(), (param - start[name]).norm()
        assert error <= limit * moved, f"{what}: {name} is off by {error:.3g} of {moved:.3g}"
