"""Muon on several ranks, which divide the matrices among themselves."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import longstride as ls
from longstride.bench import cases, models
from longstride.optim.muon.iteration import Iteration
from tests.ranks import DEVICE, folder, from_all_ranks, line, on_ranks, whole
from tests.support import assert_near, assert_same, give_gradients, run, tensors
from tests.train import recorder

pytestmark = pytest.mark.minimums

OPTIONS = {"lr": 0.05, "ns_dtype": "float32", "second_moment": "row", "max_grad_norm": 1.0}


class Net(nn.Module):
    """Has fewer rows and experts than there are ranks, and sizes that no world divides."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.filters, self.qkv, self.narrow = nn.Conv1d(2, 5, 3), nn.Linear(10, 9), nn.Linear(9, 2)
        self.experts, self.head = nn.Parameter(torch.randn(3, 2, 8)), nn.Linear(8, 1)

    def forward(self, inputs):
        hidden = self.narrow(self.qkv(self.filters(inputs.view(-1, 2, 4)).flatten(1)).tanh())
        return self.head((hidden @ self.experts).tanh().sum(0)).clone()


def optimizer_of(model, **changes):
    blocks = {"qkv.weight": 3} if isinstance(model, Net) else None
    return ls.Muon(ls.muon_groups(model, adamw={"lr_scale": 0.1}, row_blocks=blocks), **OPTIONS | changes)


def train(model, optimizer, steps, share=(0, 1)):
    for step in steps:
        batch = torch.randn(24, 8, generator=torch.Generator().manual_seed(step)).to(DEVICE)
        for part in batch.chunk(share[1])[share[0]].chunk(2 if share[1] > 1 else 1):
            (model(part) - part.sum(1, keepdim=True)).square().sum().mul(share[1] / 24).backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole(model.parameters())


def alone(steps, build=Net):
    model = build().to(DEVICE)
    return train(model, optimizer := optimizer_of(model), range(steps)), optimizer


def my_share():
    return dist.get_rank(), dist.get_world_size()


@contextmanager
def counting():
    """Counts the collectives by name, and the matrices that this rank orthogonalises."""
    counts = Counter()

    def counted(name, function, amount=lambda *_: 1):
        return lambda *args, **kwargs: (counts.update({name: amount(*args)}), function(*args, **kwargs))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_reduce", "all_to_all_single", "broadcast"):
            patch.setattr(dist, name, counted(name, getattr(dist, name)))
        patch.setattr(Iteration, "run", counted("matrices", Iteration.run, lambda _, stack, __: len(stack)))
        yield counts


@on_ranks(2, 3, 4)
def test_muon_under_fsdp2_equals_one_process():
    expected, reference = alone(4)
    for backend in ("auto", "portable"):
        model = fully_shard(Net().to(DEVICE), mesh=line())
        optimizer = optimizer_of(model, backend=backend)
        with counting() as counts:
            assert_near(train(model, optimizer, range(4), my_share()), expected, 1e-4)
        # One convolution, three blocks, one matrix and three experts, once for each update of two passes.
        assert sum(from_all_ranks(counts["matrices"])) == 4 * 8
        norms, expected_norms = (each.stats()["qkv.weight"][:2] for each in (optimizer, reference))
        assert norms == pytest.approx(expected_norms, rel=1e-4)


@on_ranks(2, 3)
def test_muon_replicas_share_any_number_of_matrices_and_stay_bit_identical():
    for count in (1, 2, 5, 7):
        shapes = ([(5, 8), (9, 8), (4, 2, 3, 3)] * 3)[:count]
        params, expected = ([each.detach().to(DEVICE) for each in tensors(shapes)] for _ in range(2))
        options = OPTIONS | {"ns_dtype": "auto"}
        optimizer = ls.Muon(params, **options, process_group=dist.group.WORLD)
        with counting() as counts:
            run(optimizer, 3)
        assert sum(shares := from_all_ranks(counts["matrices"])) == 3 * count
        assert min(shares) > 0 or count < len(shares)
        assert_near(params, run(ls.Muon(expected, **options), 3), 1e-4 if DEVICE == "cpu" else 1e-2)
        kept = [each.tolist() for param in params for each in (param, *optimizer.state[param].values())]
        assert all(theirs == kept for theirs in from_all_ranks(kept))


def follow(plain, params, optimizers, steps, without_gradient=lambda step: None):
    """Step whole weights and their DTensors with the same gradients."""
    for step in steps:
        give_gradients(plain, step)
        for index, (param, weight) in enumerate(zip(params, plain, strict=True)):
            param.grad = distribute_tensor(
                weight.grad, param.device_mesh, param.placements, src_data_rank=None
            )
            if index == without_gradient(step):
                param.grad = weight.grad = None
        for optimizer in optimizers:
            optimizer.step()


def placed(shapes, mesh, placements):
    plain = [each.detach().to(DEVICE) for each in tensors(shapes)]
    spread = [distribute_tensor(each.clone(), mesh, placements, src_data_rank=None) for each in plain]
    return plain, list(map(nn.Parameter, spread))


@on_ranks(4)
def test_muon_takes_every_placement_with_balanced_work_and_two_exchanges():
    square, options = init_device_mesh(DEVICE, (2, 2)), OPTIONS | {"flatten": False, "max_grad_norm": None}
    choices = (Shard(0), Shard(1), Replicate())
    for placements in [(first, second) for first in choices for second in choices]:
        plain, params = placed([(5, 8)] * 4 + [(9, 3)] * 4 + [(4, 3, 5)] * 2, square, placements)
        run(ls.Muon(plain, **options), 2)
        with counting() as counts:
            follow([each.clone() for each in plain], params, [ls.Muon(params, **options)], range(2))
        assert_near(whole(params), plain, 1e-6)
        assert (counts["all_to_all_single"], counts["matrices"]) == (2 * 2, 2 * 4), (placements, counts)
        assert counts["all_reduce"] <= 2 * 2  # For the second moments, and for `stats()`.
        transposed_shards_move_as_whole_transposes_do(square, placements)


def transposed_shards_move_as_whole_transposes_do(mesh, placements):
    """With unequal blocks, and with gradients whose squares overflow."""
    for options in ({"second_moment": None}, {"second_moment": "long", "row_blocks": (5, 2, 2)}):
        options = OPTIONS | {"flatten": False, "max_grad_norm": None} | options
        stored, params = placed([(6, 9), (3, 6, 9)], mesh, placements)
        plain = [each.mT.clone() for each in stored]
        optimizers = ls.Muon(plain, **options), ls.Muon([{"params": params, "transposed": True}], **options)
        for step in range(2):
            give_gradients(plain, step)
            for param, weight in zip(params, plain, strict=True):
                param.grad = distribute_tensor(1e25 * weight.grad.mT, mesh, placements, src_data_rank=None)
            for optimizer in optimizers:
                optimizer.step()
        assert_near([each.mT for each in whole(params)], plain, 1e-5)


@on_ranks(4)
def test_muon_makes_no_group_for_a_mesh_that_is_a_part_of_the_world():
    size = dist.get_world_size
    for mesh in (init_device_mesh(DEVICE, (2, 2)), DeviceMesh(DEVICE, [[0, 2], [1, 3]])):
        for placements in ([Shard(1), Shard(0)], [Replicate(), Shard(0)]):
            plain, params = placed([(5, 8), (9, 3), (1, 4)], mesh, placements)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(dist, "get_world_size", lambda group=None: 8 if group is None else size(group))
                patch.delattr(dist, "new_group")
                follow(plain, params, [ls.Muon(each, **OPTIONS) for each in (plain, params)], range(3))
            assert_near(whole(params), plain, 1e-5)


@on_ranks(4)
def test_muon_under_fsdp2_with_tensor_parallelism_equals_one_process():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 7), nn.Linear(7, 6), nn.Linear(6, 1))

    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(
        build().to(DEVICE), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    fully_shard(model, mesh=mesh["data"])
    got = train(model, optimizer_of(model), range(5), (mesh["data"].get_local_rank(), 2))
    assert_near(got, alone(5, build)[0], 1e-4)


@on_ranks(2)
def test_muon_skips_on_every_rank_and_leaves_matrices_without_a_gradient_alone():
    plain, params = placed([(5, 8), (5, 8), (2, 8)], line(), [Shard(0)])
    optimizers = [ls.Muon(each, **OPTIONS, backend="triton") for each in (plain, params)]
    follow(plain, params, optimizers, range(4), without_gradient=lambda step: step % 3)
    before = [each.clone() for each in whole(params)]
    optimizers[1].found_inf = torch.ones((), device=DEVICE)
    follow(plain, params, optimizers[1:], [4])
    assert_same(whole(params), before)
    del optimizers[1].found_inf
    follow(plain, params, optimizers, [5])
    assert_near(whole(params), plain, 1e-5)


def checkpointed():
    model = fully_shard(Net().to(DEVICE), mesh=line())
    return model, optimizer_of(model), folder() / "muon"


@on_ranks(2)
def test_muon_saves_a_checkpoint():
    model, optimizer, path = checkpointed()
    train(model, optimizer, range(3), my_share())
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)
    assert optimizer.applied_updates == 3


@on_ranks(3, after=2)
def test_muon_resumes_at_another_world_size():
    model, optimizer, path = checkpointed()
    dcp.load(state := dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_near(train(model, optimizer, range(3, 6), my_share()), alone(6)[0], 1e-4)


@on_ranks(2)
def test_muon_is_timed_on_ranks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(models.MATRICES, DEVICE, {"two": lambda: [(8, 24), (12, 12)]})
        rows = list(cases.CASES_ON_RANKS["muon"](cases.Session(torch.device(DEVICE), 1, compiled=False)))
    assert [row["ours"] for row in rows] == ["Muon, sharded", "Muon, replicated"]


@on_ranks(2)
def test_replays_leave_the_collectives_outside_and_equal_eager_steps():
    def result(is_sharded, cuda_graph):
        model = Net().to(DEVICE)
        model = fully_shard(model, mesh=line()) if is_sharded else model
        options = {"ns_dtype": "auto", "backend": "triton", "process_group": dist.group.WORLD}
        optimizer = optimizer_of(model, **options, cuda_graph=cuda_graph)
        weights = train(model, optimizer, range(3))
        return [
            *weights,
            *(state["second_moment"] for state in optimizer.state.values() if "second_moment" in state),
        ]

    def refuse_collectives(graph, function, *arguments, **options):
        assert "c10d" not in str(function)
        return record(graph, function, *arguments, **options)

    record = recorder.Graph.__torch_dispatch__
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cpu":
            recorder.install(patch)
            patch.setattr(recorder.Graph, "__torch_dispatch__", refuse_collectives)
        for is_sharded in (False, True):
            assert_same(result(is_sharded, cuda_graph=True), result(is_sharded, cuda_graph=False))
    assert DEVICE == "cuda" or recorder.counts == {"captures": 2, "replays": 2 * (1 + 2)}
