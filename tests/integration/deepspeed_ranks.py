"""One rank of `test_deepspeed.py`: `deepspeed_ranks.py FOLDER`. It notes what each case does under DeepSpeed."""

import json
import logging
import sys
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import longstride as ls

STEPS = 4
SCHEDULE = ls.schedules.linear(0.02, 0.0, steps=STEPS)


class Case(NamedTuple):
    """`refusal` is a part of the expected message. Without one, the run must equal that of one process."""

    optimizer: str
    stage: int
    options: dict = {}  # noqa: RUF012
    refusal: str = ""
    groups: str = "two"
    follows: bool = False
    bfloat16: bool = False
    resumes: bool = False
    sub_group_size: int = 10**9


CASES = {
    "LAMB-0": Case("LAMB", 0, {"lr": SCHEDULE, "max_grad_norm": 0.5}),
    "Muon-0": Case("Muon", 0, {"ns_dtype": "float32"}),
    "schedule-0-bfloat16": Case("AdamW", 0, {"lr": SCHEDULE}, bfloat16=True),
    "schedule-1": Case("AdamW", 1, {"lr": SCHEDULE}),
    "schedule-2-resumed": Case("AdamW", 2, {"lr": SCHEDULE}, groups="layers", resumes=True),
    "schedule-3-one-group": Case("AdamW", 3, {"lr": SCHEDULE}, groups="one"),
    "number-2-resumed": Case("SGD", 2, {"momentum": 0.9}, groups="layers", resumes=True),
    "int8-2-resumed": Case("AdamW", 2, {"state_dtype": "int8"}, resumes=True),
    "following-3-resumed": Case("AdamW", 3, groups="layers", follows=True, resumes=True),
    "following-3-torch": Case("torch", 3, follows=True),
    **{f"LAMB-{stage}": Case("LAMB", stage, refusal="needs whole tensors") for stage in (1, 2, 3)},
    "LARS-1-bfloat16": Case("LARS", 1, refusal="needs whole tensors", bfloat16=True),
    "LARC-2": Case("LARC", 2, refusal="needs whole tensors"),
    "Muon-2": Case("Muon", 2, refusal="needs whole tensors"),
    **{f"clip-{stage}": Case("SGD", stage, {"max_grad_norm": 0.5}, "a part of the norm") for stage in (1, 3)},
    "schedule-3": Case("AdamW", 3, {"lr": SCHEDULE}, "several times for each update"),
    "schedule-3-sub-groups": Case("AdamW", 3, {"lr": SCHEDULE}, "several times", "one", sub_group_size=100),
    **{f"noise-{stage}": Case("SGD", stage, refusal="NoiseScale cannot measure") for stage in (2, 3)},
}


def built(case):
    torch.manual_seed(0)
    width = 400 if "state_dtype" in case.options else 20  # A small shard would keep its state in float32.
    model = nn.Sequential(
        nn.Linear(12, width), nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, 5)
    )
    groups = ls.param_groups(model, layer_decay=0.5 if case.groups == "layers" else None)
    if case.groups == "one" or case.optimizer == "Muon":
        groups = ls.muon_groups(model) if case.optimizer == "Muon" else model.parameters()
    kind = torch.optim.AdamW if case.optimizer == "torch" else getattr(ls, case.optimizer)
    optimizer = kind(groups, **{"lr": 0.002} | case.options)
    return model, optimizer, ls.Scheduler(optimizer, SCHEDULE, follow_updates=True) if case.follows else None


def loss_of(model, step, part=slice(None), dtype=torch.float32):
    inputs = torch.randn(16, 12, generator=torch.Generator().manual_seed(step))[part]
    return (model(inputs.to(dtype)).float() - inputs[:, :5].roll(1, -1)).square().mean()


def joined(model):
    return torch.cat([param.detach().float().flatten() for param in model.parameters()])


def in_one_process(case):
    model, optimizer, scheduler = built(case)
    start = joined(model)
    for step in range(STEPS):
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()
    return start, joined(model)


def engine_of(case, deepspeed):
    model, optimizer, scheduler = built(case)
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 200_000)
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": case.stage, "sub_group_size": case.sub_group_size, **buckets},
        "bf16": {"enabled": case.bfloat16},
        # In stage 1, this selects DeepSpeed's BF16_Optimizer.
        "data_types": {"grad_accum_dtype": "fp32"} if case.stage == 1 else {},
    }
    given = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler, "config": config}
    return deepspeed.initialize(**given, dist_init_required=False)[0], optimizer


def outcome_of(case, folder, deepspeed):
    engine, optimizer = engine_of(case, deepspeed)
    if "NoiseScale" in case.refusal:
        ls.NoiseScale(engine)
    part, dtype = slice(dist.get_rank(), None, 2), torch.bfloat16 if case.bfloat16 else torch.float32
    for step in range(STEPS):
        if case.resumes and step == 2:
            engine.save_checkpoint(folder)
            engine, optimizer = engine_of(case, deepspeed)
            engine.load_checkpoint(folder)
        engine.backward(loss_of(engine, step, part, dtype))
        engine.step()
    start, expected = in_one_process(case)
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        error = (joined(engine.module) - expected).norm() / (expected - start).norm()
    return {"error": error.item(), "updates": optimizer.param_groups[0]["applied_updates"]}


def main(folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Plain gloo, with no extension to build.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    dist.init_process_group("gloo", timeout=timedelta(seconds=300))
    outcomes = {}
    for name, case in CASES.items():
        try:
            outcomes[name] = outcome_of(case, folder / name, deepspeed)
        except ValueError as error:
            outcomes[name] = {"refusal": str(error)}
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
