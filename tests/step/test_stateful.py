"""Whatever a user does, in whatever order, a fused optimizer agrees with a portable optimizer.

The fused optimizer keeps whatever it has cached. The portable optimizer is the reference. It forgets its plan before
every step, so that a stale plan cannot be a fault that the two share.
"""

import copy
import io
import pickle
from itertools import cycle

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import longstride as ls
from tests.support import (
    OPTIMIZERS,
    build,
    every_optimizer,
    params_of,
    snapshot,
)

GUARD, MARGIN = -768.0, 64

shapes = st.sampled_from([(2, 3, 4, 5), (7, 9), (3, 5, 2, 2), (33,), (1,), (), (0, 3), (3, 2, 53, 107)])
seeds = st.integers(0, 999)
places = st.integers(0, 11)
offsets = st.integers(0, 7)

SHARED = {"weight_decay": [0.0, 0.2], "grad_multiplier": [1.0, 0.25], "maximize": [False, True]}
MOMENTUM = {"momentum": [0.0, 0.5, 0.9], "dampening": [0.0, 0.3]}
ADAM = {"betas": [(0.9, 0.999), (0.5, 0.8)], "eps": [1e-6, 1e-2]}
TRUST = {"adapt": [False, True], "trust_clip": [False, True]}
OPTIONS = {
    "SGD": SHARED | MOMENTUM | {"clip_grad_value": [None, 0.5]},
    "Adam": SHARED | ADAM | {"amsgrad": [False, True]},
    "AdamW": SHARED | ADAM | {"decoupled_weight_decay": [False, True]},
    "RMSprop": SHARED | MOMENTUM | {"alpha": [0.5, 0.9], "lr_in_momentum": [False, True]},
    "LARS": SHARED | MOMENTUM | TRUST | {"trust_coefficient": [0.001, 0.05]},
    "LARC": SHARED | MOMENTUM | TRUST,
    "LAMB": SHARED | ADAM | TRUST | {"max_weight_norm": [None, 2.0]},
    "Lion": SHARED | {"betas": ADAM["betas"]},
    "AdEMAMix": SHARED | {"betas": [(0.9, 0.99, 0.999), (0.5, 0.8, 0.9)], "t_alpha": [None, 5]},
    "NAdam": SHARED | ADAM | {"momentum_decay": [None, 0.1]},
    "NovoGrad": SHARED | ADAM | {"amsgrad": [False, True]},
    "Muon": SHARED | {"momentum": [0.5, 0.9], "nesterov": [False, True]},
}
# Every dtype and set of switches is one more kernel to compile, so each optimizer takes a share of them.
OTHER_DTYPE = dict(zip(OPTIMIZERS, cycle([torch.bfloat16, torch.float16, torch.float64])))


def values(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def exact_weight(optimizer, param):
    """The float32 weight behind a 16-bit one, whose visible half may round either way."""
    state, weight = optimizer.state.get(param, {}), param.detach()
    if weight.dtype == torch.bfloat16 and "weight_remainder" in state:
        joined = (weight.float().view(torch.int32) + state["weight_remainder"]).view(torch.float32)
        return torch.where(weight == 0, 0.0, joined)
    if weight.dtype == torch.float16 and "master_weight" in state:
        return torch.where(state["master_weight"].half() == weight, state["master_weight"], weight)
    return weight


def assert_agree(got, expected, what):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), what
    if expected.numel():
        # Gradients are of order 1, and so are the terms that may cancel in a small result.
        limit = 2e-5 * float(expected.abs().max()) + 1e-6
        assert float((got - expected).abs().max()) <= limit, what


class Session(RuleBasedStateMachine):
    def __init__(self, name, backends_seen):
        super().__init__()
        self.name, self.backends_seen = name, backends_seen
        self.fences, self.retired, self.saved = [], [], None
        self.steps = 0

    def fenced(self, source, offset=0, strides=None):
        """A copy of `source` with guard values on both sides, `offset` elements off any alignment."""
        strides = torch.empty_like(source).stride() if strides is None else strides
        start, end = MARGIN + offset, MARGIN + offset + source.numel()
        memory = torch.full((end + MARGIN,), GUARD, dtype=source.dtype)
        self.fences += [memory[:start], memory[end:]]
        return memory.as_strided(source.shape, strides, start).copy_(source.detach())

    def retire(self, tensor):
        """Keep a tensor that has been replaced, to see that nothing writes to its address any more."""
        self.retired.append((tensor.detach(), tensor.detach().clone()))

    def replace_data(self, param, data):
        self.retire(param)
        param.data = data

    def new_param(self, shape, seed, offset=0):
        return torch.nn.Parameter(self.fenced(values(shape, seed), offset))

    def twins(self, place):
        """Each optimizer, with its parameter at one position."""
        return [(each, params_of(each)[place % len(params_of(each))]) for each in self.pair]

    @initialize(first=st.lists(shapes, min_size=1, max_size=3), scheduled=st.booleans())
    def start(self, first, scheduled):
        lr = OPTIMIZERS[self.name]["lr"]
        self.scheduled = scheduled
        self.lr = ls.schedules.warmup(ls.schedules.cosine(lr, lr / 9, steps=9), steps=2) if scheduled else lr
        self.pair = []
        for backend in ("numba", "portable"):
            params = [self.new_param(shape, seed) for seed, shape in enumerate([(2, 3, 2, 3), *first])]
            self.pair.append(build(self.name, params, backend, lr=self.lr))
        self.train(0, in_place=False)

    @rule()
    def step(self):
        fused, portable = self.pair
        portable.__setstate__({})
        params = params_of(fused)
        grads = [(param.grad, param.grad.clone()) for param in params if param.grad is not None]
        unused = [(param, param.detach().clone()) for param in params if param.grad is None]
        fused.step()
        portable.step()
        self.steps += 1
        self.backends_seen.update(fused.backends_used)
        assert all(torch.equal(now, before) for now, before in grads + unused)
        for ours, theirs in zip(params, params_of(portable), strict=True):
            assert_agree(exact_weight(fused, ours), exact_weight(portable, theirs), "weight")
            state, reference = fused.state.get(ours, {}), portable.state.get(theirs, {})
            assert state.keys() == reference.keys()
            for key in state.keys() - {"weight_remainder"}:
                assert_agree(state[key], reference[key], key)
            # Each step is judged alone: roundings would otherwise grow until they hid a real fault.
            theirs.detach().copy_(ours.detach())
            for key in state:
                reference[key].copy_(state[key])
        for ours, theirs in zip(fused.stats().values(), portable.stats().values(), strict=True):
            for got, expected in zip(ours, theirs, strict=True):
                assert got == (expected if expected is None else pytest.approx(expected, rel=1e-3, abs=1e-6))

    @rule(seed=seeds, in_place=st.booleans())
    def train(self, seed, in_place):
        for optimizer in self.pair:
            for index, param in enumerate(params_of(optimizer)):
                grad = values(param.shape, 1000 + seed + index)
                if in_place and param.grad is not None:
                    param.grad.copy_(grad)
                elif param.requires_grad:
                    param.grad = self.fenced(grad.to(param.dtype), index, torch.empty_like(param).stride())
        self.step()

    @rule(place=places, then_step=st.booleans())
    def drop_gradient(self, place, then_step):
        for _, param in self.twins(place):
            param.grad = None
        self.maybe_step(then_step)

    @rule(set_to_none=st.booleans())
    def zero_grad(self, set_to_none):
        for optimizer in self.pair:
            optimizer.zero_grad(set_to_none)

    @rule(
        place=places,
        seed=seeds,
        offset=offsets,
        layout=st.sampled_from(["contiguous", "reversed", "strided", "expanded"]),
        then_step=st.booleans(),
    )
    def replace_gradient(self, place, seed, offset, layout, then_step):
        for _, param in self.twins(place):
            shape = param.shape
            if layout == "reversed":
                grad = self.fenced(values(shape[::-1], seed).to(param.dtype), offset)
                param.grad = grad.permute(tuple(reversed(range(len(shape)))))
            elif layout == "strided":
                param.grad = self.fenced(values((*shape, 2), seed).to(param.dtype), offset)[..., 0]
            elif layout == "expanded":
                grad = self.fenced(values((), seed).to(param.dtype), offset)
                param.grad = grad.expand(shape)
            else:
                param.grad = self.fenced(values(shape, seed).to(param.dtype), offset)
        self.maybe_step(then_step)
        if layout == "expanded":
            for _, param in self.twins(place):
                # The other rules write to gradients, which an expanded view does not allow.
                param.grad = param.grad.contiguous()

    @rule(place=places, seed=seeds, offset=offsets, zero=st.booleans(), then_step=st.booleans())
    def set_data(self, place, seed, offset, zero, then_step):
        for _, param in self.twins(place):
            new = torch.zeros(param.shape) if zero else values(param.shape, seed)
            self.replace_data(
                param, self.fenced(new.to(param.dtype), offset, torch.empty_like(param).stride())
            )
        self.maybe_step(then_step)

    @rule(place=places, then_step=st.booleans())
    def scale_weight_in_place(self, place, then_step):
        for _, param in self.twins(place):
            param.data.mul_(0.5)
        self.maybe_step(then_step)

    @rule(place=places, then_step=st.booleans())
    def change_dtype(self, place, then_step):
        for _, param in self.twins(place):
            dtype = OTHER_DTYPE[self.name] if param.dtype == torch.float32 else torch.float32
            grad, param.grad = param.grad, None
            self.replace_data(param, self.fenced(param.detach().to(dtype)))
            param.grad = None if grad is None else self.fenced(grad.to(dtype))
        self.maybe_step(then_step)

    @rule(place=places, then_step=st.booleans())
    def change_memory_format(self, place, then_step):
        for _, param in self.twins(place):
            data = param.detach()
            if not data.is_contiguous():
                data = data.contiguous()
            elif data.ndim == 4:
                data = data.contiguous(memory_format=torch.channels_last)
            elif data.ndim == 2:
                data = data.t().contiguous().t()
            self.replace_data(param, self.fenced(data))
        self.maybe_step(then_step)

    @rule(place=places, picks=st.lists(st.integers(0, 99), min_size=1, max_size=4), seed=seeds)
    def change_options(self, place, picks, seed):
        """Move options on to their next values, with a step after each."""
        choices = OPTIONS[self.name] | ({} if self.scheduled else {"lr": [0.0, 0.01, 0.1]})
        for pick in picks:
            option, allowed = list(choices.items())[(pick + seed) % len(choices)]
            for optimizer in self.pair:
                group = optimizer.param_groups[place % len(optimizer.param_groups)]
                position = allowed.index(group[option]) if group[option] in allowed else -1
                group[option] = allowed[(position + 1) % len(allowed)]
            self.train(seed, in_place=True)

    @rule(limit=st.sampled_from([None, 0.5, 1e3]))
    def change_global_clip(self, limit):
        for optimizer in self.pair:
            for group in optimizer.param_groups:
                group["max_grad_norm"] = limit

    @precondition(lambda self: len(self.pair[0].param_groups) < 5)
    @rule(shape=shapes, seed=seeds, offset=offsets, decay=st.sampled_from([0.0, 0.05]))
    def add_group(self, shape, seed, offset, decay):
        for optimizer in self.pair:
            params = [self.new_param(shape, seed, offset)]
            routing = {"rule": "adamw"} if self.name == "Muon" and len(shape) < 2 else {}
            optimizer.add_param_group({"params": params, "weight_decay": decay, "lr_scale": 0.5} | routing)
        self.saved = None

    @rule(place=places)
    def freeze_or_thaw(self, place):
        for _, param in self.twins(place):
            param.requires_grad_(not param.requires_grad)
            param.grad = None

    @rule(offset=offsets, new_dicts=st.booleans())
    def move_state(self, offset, new_dicts):
        """As offloading does. It also puts guard values round the state, which the optimizer allocated."""
        for optimizer in self.pair:
            for param, state in optimizer.state.items():
                for tensor in state.values():
                    self.retire(tensor)
                moved = {key: self.fenced(tensor, offset) for key, tensor in state.items()}
                if new_dicts:
                    optimizer.state[param] = moved
                else:
                    state.update(moved)
        self.step()

    @rule(place=places, then_step=st.booleans())
    def reset_state(self, place, then_step):
        for optimizer, param in self.twins(place):
            for tensor in optimizer.state.pop(param, {}).values():
                self.retire(tensor)
        self.maybe_step(then_step)

    @rule()
    def save(self):
        file = io.BytesIO()
        torch.save(self.pair[0].state_dict(), file)
        self.saved = file.getvalue(), self.steps

    @precondition(lambda self: self.saved is not None)
    @rule(then_step=st.booleans())
    def load(self, then_step):
        file, self.steps = self.saved
        saved = torch.load(io.BytesIO(file), weights_only=True)
        for state in saved["state"].values():
            for tensor in state.values():
                self.retire(tensor)
        for optimizer in self.pair:
            optimizer.load_state_dict(saved)
        self.maybe_step(then_step)

    @rule()
    def exchange_states(self):
        states = [optimizer.state_dict() for optimizer in self.pair]
        for optimizer, state in zip(self.pair, reversed(states), strict=True):
            optimizer.load_state_dict(state)

    @rule(by_pickle=st.booleans(), seed=seeds)
    def go_on_with_a_copy(self, by_pickle, seed):
        old = self.pair[0]
        before = snapshot(old)
        self.pair = [pickle.loads(pickle.dumps(x)) if by_pickle else copy.deepcopy(x) for x in self.pair]
        assert snapshot(self.pair[0]) == before
        self.train(seed, in_place=False)
        assert snapshot(old) == before
        for optimizer in self.pair:
            for param in params_of(optimizer):
                self.replace_data(param, self.fenced(param))

    def maybe_step(self, wanted):
        if wanted:
            self.step()

    @invariant()
    def nothing_else_was_written(self):
        assert all(bool((fence == GUARD).all()) for fence in self.fences)
        assert all(torch.equal(tensor, before) for tensor, before in self.retired)

    @invariant()
    def counts_and_rates_are_right(self):
        for optimizer in self.pair:
            assert optimizer.applied_updates == self.steps
            if self.scheduled:
                for group in optimizer.param_groups:
                    assert group["lr"] == self.lr(self.steps) * group.get("lr_scale", 1.0)


@pytest.mark.slow
@every_optimizer
@pytest.mark.filterwarnings("ignore:The gradient of .* is not laid out")
def test_a_fused_optimizer_agrees_with_a_portable_one_whatever_the_user_does(name):
    backends_seen = set()
    run_state_machine_as_test(
        lambda: Session(name, backends_seen), settings=settings(max_examples=7, stateful_step_count=40)
    )
    assert backends_seen == {"numba"}
