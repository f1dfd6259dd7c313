"""Stages of `torch.distributed.pipelining`: the clip takes the norm of all stages, and only the last has a head."""

import copy
import gc
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import longstride as ls
from tests.ranks import DEVICE, on_ranks, whole
from tests.support import BACKENDS, assert_near, assert_same, give_gradients

TOKENS = torch.randint(0, 11, (3, 8, 5), generator=torch.Generator().manual_seed(0))
OPTIONS = {"lr": 0.02, "ns_dtype": "float32", "max_grad_norm": 0.05}


def make_model():
    """Four parts. Nothing in an early part reads that part's last layer."""
    gc.collect()  # The stages of earlier tests.
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 7)),
        nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 10), nn.Tanh(), nn.Linear(10, 8)),
        nn.Sequential(nn.Linear(8, 9)),
        nn.Sequential(nn.Linear(9, 12), nn.Tanh(), nn.Linear(12, 11)),
    ).to(DEVICE)


def stage_of(part, index, count, **options):
    from torch.distributed.pipelining import PipelineStage

    return PipelineStage(part, index, count, torch.device(DEVICE), **options)


def loss_of(logits, tokens):
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def trained_alone():
    optimizer = ls.Muon(ls.muon_groups(model := make_model()), **OPTIONS)
    for tokens in TOKENS.to(DEVICE):
        optimizer.zero_grad()
        loss_of(model(tokens), tokens).backward()
        optimizer.step()
    assert optimizer.grad_norm > OPTIONS["max_grad_norm"]
    return model, optimizer


def train(schedule, optimizer, is_first):
    for tokens in TOKENS.to(DEVICE):
        optimizer.zero_grad()
        schedule.step(tokens) if is_first else schedule.step(target=tokens)
        optimizer.step()


@on_ranks(2)
def test_two_stages_on_each_rank_equal_one_process():
    from torch.distributed.pipelining import ScheduleInterleaved1F1B

    (expected, alone), model, indices = trained_alone(), make_model(), range(dist.get_rank(), 4, 2)
    stages = [stage_of(model[index], index, 4) for index in indices]
    own = nn.ModuleList(stage.submod for stage in stages)
    optimizer = ls.Muon(ls.muon_groups(own), norm_group=dist.group.WORLD, **OPTIONS)
    train(ScheduleInterleaved1F1B(stages, 2, loss_fn=loss_of), optimizer, dist.get_rank() == 0)
    assert_near([optimizer.grad_norm], [alone.grad_norm], 1e-5)
    assert_near(
        own.parameters(), [param for index in indices for param in expected[index].parameters()], 1e-5
    )

    with pytest.raises(ValueError, match="also runs stage"):
        ls.Muon(ls.muon_groups(own[0]), norm_group=dist.group.WORLD, **OPTIONS).step()


@on_ranks(4)
def test_stages_that_are_sharded_too_equal_one_process():
    from torch.distributed.pipelining import ScheduleGPipe

    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("stages", "shards"))
    index, group = mesh.get_local_rank("stages"), mesh.get_group("stages")
    (expected, alone), half = trained_alone(), slice(2 * index, 2 * index + 2)
    stage = stage_of(part := fully_shard(make_model()[half], mesh=mesh["shards"]), index, 2, group=group)
    optimizer = ls.Muon(ls.muon_groups(part), norm_group=group, **OPTIONS)
    train(ScheduleGPipe(stage, 2, loss_fn=loss_of), optimizer, index == 0)
    assert_near([optimizer.grad_norm], [alone.grad_norm], 1e-5)
    assert_near(whole(part.parameters()), expected[half].parameters(), 1e-5)

    with pytest.raises(ValueError, match="they also share tensors"):
        ls.Muon(ls.muon_groups(part), norm_group=dist.group.WORLD, **OPTIONS).step()


@on_ranks(2)
def test_a_traced_stage_takes_its_groups_from_the_original_model():
    from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline

    (expected, _), model = trained_alone(), make_model()
    pipe = pipeline(model, (TOKENS[0, :4].to(DEVICE),), split_spec={"2": SplitPoint.BEGINNING})
    stage = pipe.build_stage(dist.get_rank(), torch.device(DEVICE))
    with pytest.raises(ValueError, match="has been traced"):
        ls.param_groups(stage.submod)
    own = dict(stage.submod.named_parameters())
    groups = ls.muon_groups(model)
    for group in groups:
        group["params"] = [(name, own[name]) for name in group.pop("param_names") if name in own]
    optimizer = ls.Muon(
        [group for group in groups if group["params"]], norm_group=dist.group.WORLD, **OPTIONS
    )
    train(ScheduleGPipe(stage, 2, loss_fn=loss_of), optimizer, dist.get_rank() == 0)
    assert_near(own.values(), map(expected.get_parameter, own), 1e-5)


@on_ranks(2)
def test_what_would_see_only_one_stage_is_refused():
    part = make_model()[1]
    too_early = ls.Muon(ls.muon_groups(part))
    stage = stage_of(part, dist.get_rank(), 4)
    give_gradients(part.parameters(), 0)
    with pytest.raises(ValueError, match="take the layer '3' for the model's head"):
        too_early.step()
    ls.Muon(ls.muon_groups(stage.submod)).step()
    with pytest.raises(ValueError, match="only a part of a pipeline"):
        ls.param_groups(part, layer_decay=0.5)

    (optimizer := ls.LAMB(part.parameters(), lr=0.1, max_grad_norm=math.inf)).step()
    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    with pytest.raises(ValueError, match=r"one stage of a pipeline.*norm_group"):
        optimizer.step()
    assert optimizer.applied_updates == 1
    give_gradients((other := make_model()).parameters(), 0)
    ls.LAMB(other.parameters(), lr=0.1, max_grad_norm=1.0).step()

    with pytest.raises(TypeError, match="norm_group must be a group"):
        ls.SGD(part.parameters(), norm_group=[0, 1])
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(ls.SGD(part.parameters(), norm_group=dist.group.WORLD))


def weight_and_optimizer(backend="auto", **options):
    weight = torch.ones(3, device=DEVICE, requires_grad=True)
    return weight, ls.AdamW([weight], backend=backend, norm_group=dist.group.WORLD, **options)


@on_ranks(2)
def test_an_overflow_in_one_stage_skips_the_step_of_all():
    for backend in BACKENDS if DEVICE == "cpu" else ["auto"]:
        weight, optimizer = weight_and_optimizer(backend, max_grad_norm=1.0, fused_grad_scaler=True)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=4.0)
        for factor in (1.0, math.inf if dist.get_rank() else 1.0):
            before = weight.clone()
            optimizer.zero_grad()
            scaler.scale(factor * weight.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            assert optimizer.skipped_updates or optimizer.grad_norm == pytest.approx(math.sqrt(6))
        assert_same([weight], [before])
        assert (optimizer.applied_updates, optimizer.skipped_updates) == (1, 1)


@on_ranks(2)
def test_the_stages_agree_on_what_is_a_dummy_step():
    for grad_of_first_stage in (torch.zeros(3, device=DEVICE), None):
        weight, optimizer = weight_and_optimizer(lr=0.0, max_grad_norm=1.0)
        weight.grad = torch.ones_like(weight) if dist.get_rank() else grad_of_first_stage
        optimizer.step()
        assert (optimizer.applied_updates, optimizer.grad_norm) == (1, pytest.approx(math.sqrt(3)))

    optimizer = ls.AdamW((model := make_model()).parameters(), max_grad_norm=1.0, norm_group=dist.group.WORLD)
    assert get_optimizer_state_dict(model, optimizer)["state"]
    assert optimizer.applied_updates == 0
