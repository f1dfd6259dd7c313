"""Captured steps. With a GPU these use real CUDA graphs.

Without one, a recorder stands in: it notes the launches and the copies of a step without running them, and
replays exactly those, with no other Python. That tests our book-keeping, not CUDA's rules for a capture.
"""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import longstride as ls
from longstride.backends import memory
from longstride.backends.triton import kernels
from longstride.step import learning_rates
from tests.own_optimizers import Awkward
from tests.support import (
    HAS_GPU,
    OPTIMIZERS,
    assert_same,
    build,
    device_of,
    give_gradients,
    params_of,
    run,
    snapshot,
    tensors,
)

SCHEDULE = ls.schedules.warmup(ls.schedules.cosine(0.05, 0.01, steps=3), steps=2, start=0.01)
spoils_a_gpu = pytest.mark.skipif(
    HAS_GPU, reason="a failed assertion on a GPU ends all of the process's work there"
)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work, self.unrecorded = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name == "copy_":
            self.work.append(lambda: function(*args))
            return args[0]
        if name == "eq":
            result = function(*args)
            self.work.append(lambda: result.copy_(function(*args)))
            return result
        if name == "_assert_async":
            return self.work.append(lambda: function(*args))
        if not (function.is_view or "empty" in name or "record_function" in name):
            self.unrecorded.append(name)
        return function(*args, **kwargs or {})

    def replay(self):
        for work in self.work:
            work()


def capture(optimizer):
    if HAS_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            optimizer.step()
        return graph
    recorder, launch = Recorder(), kernels.Launch.__call__
    with pytest.MonkeyPatch.context() as patch, recorder:
        patch.setattr(memory, "is_capturing", lambda device: True)
        patch.setattr(
            kernels.Launch, "__call__", lambda *arguments: recorder.work.append(lambda: launch(*arguments))
        )
        optimizer.step()
    assert recorder.unrecorded == []
    return recorder


class Captured:
    """An optimizer after one eager step and a capture, with gradients at new addresses for the capture."""

    def __init__(self, name="LAMB", between=lambda optimizer: None, **changes):
        self.optimizer = build(name, tensors([(5, 7), (3,)], backend="triton"), "triton", **changes)
        self.params = run(self.optimizer, 1)
        between(self.optimizer)
        give_gradients(self.params, 0)
        self.grads, self.group = [param.grad for param in self.params], lambda: self.optimizer.param_groups[0]
        self.graph = capture(self.optimizer)

    def replay(self, steps, *, first=1):
        for step in range(first, first + steps):
            give_gradients(self.params, step)
            for static, param in zip(self.grads, self.params, strict=True):
                static.copy_(param.grad)
            self.graph.replay()
        return self.params


def eager(name="LAMB", **changes):
    return build(name, tensors([(5, 7), (3,)], backend="triton"), "triton", **changes)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "Muon"])
def test_replays_through_a_schedule_and_past_its_end_equal_eager_steps(name):
    captured, reference = Captured(name, lr=SCHEDULE), eager(name, lr=SCHEDULE)
    assert_same(captured.replay(6), run(reference, 7))
    assert (captured.optimizer.applied_updates, captured.group()["lr"].item()) == (7, SCHEDULE(7))
    assert captured.optimizer.state_dict()["param_groups"] == reference.state_dict()["param_groups"]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("as_tensor", [False, True])
def test_replays_follow_a_scheduler_that_writes_a_number_or_a_tensor(as_tensor):
    def lr():
        return torch.tensor(0.05, device=device_of("triton")) if as_tensor else 0.05

    schedulers = []

    def attach(optimizer):
        schedulers.append(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
        schedulers[-1].step()

    captured, reference = Captured(between=attach, lr=lr()), eager(lr=lr())
    run(reference, 1)
    attach(reference)
    for step in range(1, 4):
        assert_same(captured.replay(1, first=step), run(reference, 1, first=step))
        for scheduler in schedulers:
            scheduler.step()


def test_a_users_optimizer_replays_all_its_passes_and_follows_a_changed_option():
    optimizers = [Awkward(tensors(backend="triton"), SCHEDULE, backend="triton") for _ in range(2)]
    for optimizer in optimizers:
        run(optimizer, 1)
    graph = capture(optimizers[0])
    for pull in (0.1, 0.7):
        for optimizer in optimizers:
            optimizer.param_groups[0]["pull"] = pull
        graph.replay()
        optimizers[1].step()
    assert_same(*map(params_of, optimizers))


def test_a_changed_decay_or_clip_is_honoured_and_a_changed_switch_is_refused():
    captured, reference = Captured(), eager()
    run(reference, 1)
    for group in (captured.group(), reference.param_groups[0]):
        group["weight_decay"] = 0.5
        group.update(max_grad_norm=0.1)
    for key, value in [("decay_in_grad", True), ("max_grad_norm", None), ("lr", torch.ones(()))]:
        with pytest.raises(RuntimeError, match="CUDA graph has captured"):
            captured.group()[key] = value
    assert_same(captured.replay(2), run(reference, 2, first=1))


def test_eager_steps_and_copies_go_on_between_replays():
    captured = Captured(lr=SCHEDULE)
    captured.replay(2)
    run(captured.optimizer, 1, first=3)
    captured.replay(1, first=4)
    twin = copy.deepcopy(captured.optimizer)
    assert_same(run(twin, 1, first=5), run(eager(lr=SCHEDULE), 6))
    assert type(twin.param_groups[0]) is dict


@spoils_a_gpu
def test_a_replay_past_the_end_of_the_table_fails_and_moves_nothing(monkeypatch):
    monkeypatch.setattr(learning_rates, "_LOOK_AHEAD", 4)
    endless = ls.schedules.inverse_sqrt(0.05, timescale=2)
    with pytest.warns(UserWarning, match="rates up to update 3 only"):
        captured = Captured(lr=endless)
    captured.replay(3)
    with pytest.raises(RuntimeError, match="out of date"):
        captured.replay(1, first=4)
    assert_same(captured.params, run(eager(lr=endless), 4))


def test_eager_steps_extend_the_table_for_as_long_as_the_run_goes(monkeypatch):
    monkeypatch.setattr(learning_rates, "_LOOK_AHEAD", 4)
    endless = ls.schedules.inverse_sqrt(0.05, timescale=2)
    optimizer = eager("SGD", lr=endless, fused_grad_scaler=True)
    optimizer.found_inf = torch.zeros((), device=device_of("triton"))
    assert_same(run(optimizer, 11), run(eager("SGD", lr=endless), 11))
    assert optimizer.param_groups[0]["lr"].item() == endless(11)


def test_after_a_load_a_new_capture_goes_on():
    captured = Captured()
    with pytest.warns(UserWarning, match="now fail if they are replayed"):
        captured.optimizer.load_state_dict(captured.optimizer.state_dict())
    run(captured.optimizer, 1, first=1)
    captured.grads = [param.grad for param in captured.params]
    captured.graph = capture(captured.optimizer)
    assert_same(captured.replay(2, first=2), run(eager(), 4))


@spoils_a_gpu
@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
        lambda optimizer: optimizer.add_param_group({"params": tensors()}),
    ],
    ids=["load", "add"],
)
def test_a_replay_of_an_outdated_graph_fails(change):
    captured = Captured()
    with pytest.warns(UserWarning, match="now fail if they are replayed"):
        change(captured.optimizer)
    before = snapshot(captured.optimizer)
    with pytest.raises(RuntimeError, match="out of date"):
        captured.replay(1)
    assert snapshot(captured.optimizer) == before


@pytest.mark.parametrize("as_tensor", [False, True])
def test_replays_apply_an_lr_scale_and_a_change_of_it(as_tensor):
    lr = torch.tensor(0.5, device=device_of("triton")) if as_tensor else 0.5
    captured = Captured("SGD", lambda optimizer: optimizer.param_groups[0].update(lr_scale=0.5), lr=lr)
    reference = eager("SGD", lr=0.5)
    run(reference, 1)
    for step, scale in enumerate((0.5, 0.25, 1.0), start=1):
        if step > 1:
            captured.group()["lr_scale"] = scale
        reference.param_groups[0]["lr"] = 0.5 * scale
        assert_same(captured.replay(1, first=step), run(reference, 1, first=step))


def test_a_capture_that_would_be_wrong_is_refused():
    optimizer = eager()
    give_gradients(params_of(optimizer), 0)
    with pytest.raises(RuntimeError, match="run one step outside it"):
        capture(optimizer)
    params_of(optimizer)[1].grad = None
    optimizer.step()
    with pytest.raises(RuntimeError, match="leave parameter 1 out for good"):
        capture(optimizer)
    with pytest.raises(RuntimeError, match="option that is a tensor"):
        Captured(weight_decay=torch.tensor(0.1))


def test_grad_norm_follows_the_replays():
    captured, reference = Captured(), eager()
    run(reference, 3)
    captured.replay(2)
    assert captured.optimizer.grad_norm == reference.grad_norm


def test_a_tensor_learning_rate_of_any_dtype_is_read_on_the_device():
    def lr():
        return torch.tensor(0.5, dtype=torch.bfloat16, device=device_of("triton"))

    optimizer, reference = eager("SGD", lr=lr()), eager("SGD", lr=0.5)
    run(optimizer, 1), run(reference, 1)
    optimizer.param_groups[0]["lr"].fill_(0.25)
    reference.param_groups[0]["lr"] = 0.25
    assert_same(run(optimizer, 1, first=1), run(reference, 1, first=1))
