"""Steps on several ranks: under FSDP2, DDP and ZeroRedundancyOptimizer, and on bare DTensors."""

import copy
import math
from contextlib import contextmanager
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import longstride as ls
from longstride import _torch
from tests.own_optimizers import TIMM, Awkward, OnPlainTensors
from tests.ranks import DEVICE, folder, from_all_ranks, line, on_ranks, whole
from tests.support import OPTIMIZERS, assert_near, assert_same, build, give_gradients, run, tensors

pytestmark = pytest.mark.minimums

SCHEDULE = ls.schedules.warmup(ls.schedules.linear(0.02, 0.0, steps=10), steps=4)


def make_model():
    """Sizes that no world divides, and tensors with fewer rows than ranks."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Tanh(), nn.Linear(7, 1)).to(DEVICE)


def sharded(model, mesh=None):
    fully_shard(model[0], mesh=mesh or line())
    return fully_shard(model, mesh=mesh or line())


def train(model, optimizer, steps, *, first=0, alone=False):
    for step in range(first, first + steps):
        batch = torch.randn(12, 5, generator=torch.Generator().manual_seed(step)).to(DEVICE)
        batch = batch if alone else batch.chunk(dist.get_world_size())[dist.get_rank()]
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole(model.parameters())


def one_process(name, steps, **changes):
    model = make_model()
    optimizer = build(name, ls.param_groups(model), **changes)
    return train(model, optimizer, steps, alone=True), optimizer


def assert_same_stats(optimizer, reference):
    for key, stats in reference.stats().items():
        assert list(optimizer.stats()[key]) == [each and pytest.approx(each, rel=1e-4) for each in stats]


@contextmanager
def counting_all_reduces():
    calls, original = [], dist.all_reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dist, "all_reduce", lambda *args, **kwargs: (calls.append(1), original(*args, **kwargs))[1]
        )
        yield calls


@on_ranks(2, 3)
def test_fsdp2_equals_one_process():
    for name in sorted(OPTIMIZERS.keys() - {"Muon"}):  # Muon has its own file.
        expected, reference = one_process(name, 3, max_grad_norm=1.0)
        for backend in ("auto", "portable", "triton") if name == "LAMB" else ("auto", "portable"):
            model = sharded(make_model())
            optimizer = build(name, ls.param_groups(model), backend, max_grad_norm=1.0)
            assert_near(train(model, optimizer, 3), expected, 1e-5)
            assert_same_stats(optimizer, reference)
            assert ("portable" in optimizer.backends_used) == (backend == "portable")


@on_ranks(2, 3)
def test_a_users_optimizer_on_uneven_and_empty_shards_equals_timms_or_its_own_function():
    for kind, backend in product([*TIMM, Awkward], ("auto", "portable", "triton")):
        reference, model = make_model(), sharded(make_model())
        options = {"lr": 0.02} | ({"weight_decay": 0.1} if kind in TIMM else {})
        for each in (reference, model):
            nn.init.constant_(each[1].bias, 0.1)  # The user's LAMB has no guard against a norm of zero.
        oracle = TIMM.get(kind, partial(OnPlainTensors, kind))(reference.parameters(), **options)
        optimizer, steps = (
            kind(model.parameters(), backend=backend, **options),
            2 if backend == "triton" else 7,
        )
        assert_near(train(model, optimizer, steps), train(reference, oracle, steps, alone=True), 1e-5)
        scalars = [state[name].item() for state in optimizer.state.values() for name in kind._rule.scalars]
        assert from_all_ranks(scalars) == [scalars] * dist.get_world_size()


@on_ranks(2, 3)
def test_a_maximum_over_shards_has_every_ranks_nan_and_infinity():
    @ls.optimizer(state={"high": 0.0, "low": 0.0}, scalars=["high", "low"])
    def Extremes(weight, grad, state, *, lr):
        state.high, state.low = grad.max(), grad.min()
        return weight

    for special, row, backend in product((math.nan, math.inf, -3.0), (0, 1), ("auto", "portable", "triton")):
        grad = -torch.ones(2, 3, device=DEVICE)
        grad[row, 1] = special
        param = nn.Parameter(distribute_tensor(grad.clone(), line(), [Shard(0)]))
        param.grad, optimizer = param.detach().clone(), Extremes([param], 0.1, backend=backend)
        optimizer.step()
        found = [optimizer.state[param][name].item() for name in ("high", "low")]
        assert found == pytest.approx([grad.max().item(), grad.min().item()], nan_ok=True)


@on_ranks(2)
def test_sharded_experts_that_sometimes_have_no_gradient_equal_one_process():
    plain = [weight.detach().to(DEVICE).requires_grad_() for weight in tensors()]
    mesh = line()
    params = [nn.Parameter(distribute_tensor(weight.detach().clone(), mesh, [Shard(0)])) for weight in plain]
    optimizers = [build("LAMB", weights) for weights in (plain, params)]
    for step in range(6):
        give_gradients(plain, step)
        plain[step % len(plain)].grad = None
        for param, weight in zip(params, plain, strict=True):
            param.grad = None if weight.grad is None else distribute_tensor(weight.grad, mesh, [Shard(0)])
        for optimizer in optimizers:
            optimizer.step()
        assert_near(whole(params), plain, 1e-5)


@on_ranks(2, 3)
def test_state_is_sharded_like_its_parameter_and_a_rank_with_only_empty_shards_keeps_count():
    (weight,) = tensors([(1, 6)], dtype=torch.bfloat16)
    param = nn.Parameter(distribute_tensor(weight.detach().to(DEVICE), line(), [Shard(0)]))
    optimizer = build("LAMB", [param])
    expected = run(build("LAMB", [weight]), 1)
    param.grad = distribute_tensor(weight.grad.to(DEVICE), param.device_mesh, [Shard(0)])
    optimizer.step()
    assert_same(whole([param]), expected)
    assert _torch.local_shard(param).shape == param.to_local().shape == (int(dist.get_rank() == 0), 6)
    state = dict(optimizer.state[param])
    assert (state.pop("step").item(), optimizer.applied_updates) == (1, 1)
    assert {(value.placements, value.to_local().shape) for value in state.values()} == {
        (param.placements, param.to_local().shape)
    }


@on_ranks(2)
def test_a_gradient_that_becomes_a_partial_sum_between_steps_is_added_up():
    def placed(value, placement):
        return DTensor.from_local(torch.full((3,), value, device=DEVICE), line(), [placement])

    param = placed(0.0, Replicate()).requires_grad_()
    optimizer = ls.SGD([param], lr=1.0)
    for placement in (Replicate(), Replicate(), Partial(), Replicate()):
        param.grad = placed(1.0, placement)
        optimizer.step()
    assert param.to_local().tolist() == [-3.0 - dist.get_world_size()] * 3
    plain = torch.ones(3)
    assert _torch.local_shards([plain, param])[0] is plain
    assert _torch.shard_specs([plain, param]) == [None, *_torch.shard_specs([param.grad])]


@on_ranks(4)
def test_every_placement_in_one_group_takes_one_all_reduce_and_one_for_the_clip():
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "tensor"))
    across, copied = Shard(1), Replicate()
    placements = [
        (Shard(0), across),
        (Shard(0), copied),
        (copied, across),
        (copied, copied),
        (Shard(0), Shard(0)),
        None,
    ]
    plain = tensors([(5, 3)] * len(placements))

    def place(value, placement):
        value = value.detach().to(DEVICE, copy=True)
        return value if placement is None else distribute_tensor(value, mesh, placement)

    params = [nn.Parameter(place(*pair)) for pair in zip(plain, placements, strict=True)]
    reference, optimizer = build("LAMB", plain), build("LAMB", params)
    for step in range(3):
        run(reference, 1, first=step)
        for param, source, placement in zip(params, plain, placements, strict=True):
            param.grad = place(source.grad, placement)
        params[3].grad = DTensor.from_local(plain[3].grad.to(DEVICE) / 2, mesh, (copied, Partial()))
        with counting_all_reduces() as calls:
            optimizer.step()
        assert len(calls) == 2
    assert_near(whole(params), plain, 1e-6)
    assert_same_stats(optimizer, reference)
    assert_near([ls.ops.multi_sum_sq(params)], [ls.ops.multi_sum_sq(plain)], 1e-6)
    assert_near([ls.ops.clip_grad_norm_(params, 0.5)], [ls.ops.clip_grad_norm_(plain, 0.5)], 1e-6)
    assert_near(whole(param.grad for param in params), [param.grad for param in plain], 1e-6)


@on_ranks(4)
def test_hybrid_sharding_equals_one_process():
    model = sharded(make_model(), init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard")))
    assert_near(train(model, build("LAMB", ls.param_groups(model)), 10), one_process("LAMB", 10)[0], 1e-5)


@on_ranks(2, 3)
def test_the_ops_chain_on_shards_equals_lars():
    plain, mesh = tensors([(5, 3), (1, 4)]), line()
    params = [distribute_tensor(param.detach().to(DEVICE, copy=True), mesh, [Shard(0)]) for param in plain]
    buffers, lrs = [torch.zeros_like(param) for param in params], torch.full((2,), 5.0, device=DEVICE)
    reference = ls.LARS(plain, 5.0, momentum=0.9, weight_decay=0.05, dialect="mxnet")
    for step in range(3):
        run(reference, 1, first=step)
        grads = [distribute_tensor(param.grad.to(DEVICE), mesh, [Shard(0)]) for param in plain]
        rates = ls.ops.multi_lars(lrs, ls.ops.multi_sum_sq(params), ls.ops.multi_sum_sq(grads), lrs / 100)
        ls.ops.multi_sgd_(params, grads, rates, lrs / 100, buffers=buffers, momentum=0.9)
    assert_near(whole(params), plain, 1e-6)


@on_ranks(2)
def test_an_overflow_in_one_shard_makes_every_rank_skip():
    for fused in (False, True):
        model, scaler = sharded(make_model()), torch.amp.GradScaler(DEVICE, init_scale=4.0)
        optimizer = build("LAMB", model.parameters(), fused_grad_scaler=fused)
        for overflow in (True, False):
            scaler.scale(model(torch.ones(2, 5, device=DEVICE)).sum()).backward()
            if overflow and dist.get_rank() == 1:
                model[0].weight.grad.to_local()[0, 0] = math.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert (optimizer.applied_updates, optimizer.skipped_updates, scaler.get_scale()) == (1, fused, 2.0)
        assert all(param.isfinite().all() for param in whole(model.parameters()))


@on_ranks(2)
def test_ddp_replicas_stay_bit_identical_whatever_their_threads():
    torch.set_num_threads(1 + dist.get_rank())
    for views in (False, True):
        model = make_model()
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=views)
        optimizer = build("LAMB", ls.param_groups(wrapped))
        assert_near(train(wrapped, optimizer, 10), one_process("LAMB", 10)[0], 1e-5)
        weights = [param.tolist() for param in train(wrapped, optimizer, 30, first=10)]
        assert from_all_ranks(weights) == [weights] * dist.get_world_size()
        assert "portable" not in optimizer.backends_used
    torch.set_num_threads(1)


@on_ranks(2, 3)
def test_zero_redundancy_equals_one_process_and_resumes_and_refuses_a_global_clip():
    def make(model, **changes):
        options = OPTIMIZERS["LAMB"] | {"lr": SCHEDULE, "max_grad_norm": None} | changes
        return ZeroRedundancyOptimizer(ls.param_groups(model), ls.LAMB, **options)

    model = DistributedDataParallel(make_model())
    optimizer = make(model)
    train(model, optimizer, 3)
    for rank in range(dist.get_world_size()):
        optimizer.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            saved = copy.deepcopy(optimizer.state_dict())
    resumed = make(model)
    resumed.load_state_dict(saved)
    assert_near(
        train(model, resumed, 3, first=3), one_process("LAMB", 6, lr=SCHEDULE, max_grad_norm=None)[0], 1e-5
    )
    with pytest.raises(ValueError, match="only its share of the tensors"):
        make(model, max_grad_norm=1.0)


@on_ranks(2)
def test_flattened_shards_are_refused():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for original_parameters in (False, True):
        model = FullyShardedDataParallel(
            make_model(), device_id=torch.device(DEVICE), use_orig_params=original_parameters
        )
        give_gradients(list(model.parameters()), 0)
        with pytest.raises(ValueError, match="FSDP1 has flattened"):
            build("LARS", model.parameters()).step()


def checkpoint_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


@on_ranks(2)
def test_a_checkpoint_is_saved_in_mid_warm_up():
    model = sharded(make_model())
    optimizer = build("LAMB", ls.param_groups(model), lr=SCHEDULE)
    checkpoint_state(model, optimizer)
    train(model, optimizer, 3)
    dcp.save(checkpoint_state(model, optimizer), checkpoint_id=folder() / "checkpoint")
    assert optimizer.applied_updates == 3


@on_ranks(3, after=2)
def test_that_checkpoint_resumes_at_another_world_size():
    model = sharded(make_model())
    optimizer = build("LAMB", ls.param_groups(model), lr=SCHEDULE)
    state = checkpoint_state(model, optimizer)
    dcp.load(state, checkpoint_id=folder() / "checkpoint")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_near(train(model, optimizer, 4, first=3), one_process("LAMB", 7, lr=SCHEDULE)[0], 1e-5)
