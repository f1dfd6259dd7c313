"""Our optimizers and their peers. Each has momentum, decay and, where it can, a trust ratio on every tensor."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import longstride as ls
from longstride.bench.timing import Runner, in_sequence

Maker = Callable[[list[Tensor]], Any]


class Contender(NamedTuple):
    """An optimizer to time.

    Attributes:
        make: Takes the weights, and returns an object with a `step` method. It raises ImportError if the
            optimizer's library is not installed.
        equivalent: For a peer, our optimizer with the same arithmetic, which must reach the same weights.
        bytes_moved: For our optimizers, the fewest bytes that a step must read and write for each weight.
        dtype: The dtype of its weights and gradients.
        compiles: Whether its first step runs a compiler, for up to minutes.
        tolerance: How far its weights may end from those of `equivalent`, as a share of the distance that they have
            moved. torch's float32 norm, which timm uses, is off by a fraction of a percent on BERT's embedding.
    """

    make: Maker
    equivalent: Maker | None = None
    bytes_moved: int | None = None
    dtype: torch.dtype = torch.float32
    compiles: bool = False
    tolerance: float = 0.02


_SGD: dict[str, Any] = {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}
_LARS: dict[str, Any] = _SGD | {"lr": 1.0}
_ADAM: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}
_LAMB: dict[str, Any] = _ADAM | {"max_grad_norm": None}
_RMSPROP: dict[str, Any] = {"lr": 1e-2, "momentum": 0.9, "weight_decay": 1e-4, "eps": 1e-3}

_sgd, _muon = partial(ls.SGD, **_SGD), partial(ls.Muon, **_ADAM)
_adam, _adamw = partial(ls.Adam, **_ADAM), partial(ls.AdamW, **_ADAM)
_lars, _larc = partial(ls.LARS, **_LARS, dialect="timm"), partial(ls.LARC, **_LARS, dialect="timm")
_lamb = partial(ls.LAMB, **_LAMB, dialect="timm")
_rmsprop, _rmsprop_tf = partial(ls.RMSprop, **_RMSPROP), partial(ls.RMSprop, **_RMSPROP, dialect="tensorflow")
_clipped_adamw = partial(_adamw, max_grad_norm=1.0)


@ls.optimizer(state={"exp_avg": 0.0, "exp_avg_sq": 0.0}, squares=["exp_avg_sq"])
def UsersLAMB(
    weight: Tensor,
    grad: Tensor,
    state: Any,
    *,
    lr: Any,
    step: Any,
    betas: Any = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.01,
) -> Tensor:
    """LAMB as a user writes it, with no thought for speed."""
    state.exp_avg = betas[0] * state.exp_avg + (1 - betas[0]) * grad
    state.exp_avg_sq = betas[1] * state.exp_avg_sq + (1 - betas[1]) * grad**2
    root = (state.exp_avg_sq / (1 - betas[1] ** step)).sqrt()
    move = state.exp_avg / (1 - betas[0] ** step) / (root + eps) + weight_decay * weight
    return weight - lr * weight.norm() / move.norm() * move


def _users_lamb_compiled(weights: list[Tensor]) -> Runner:
    """One compiled graph for all the tensors, which changes the weights and the state in place."""
    moments = [(torch.zeros_like(weight), torch.zeros_like(weight)) for weight in weights]
    count = weights[0].new_zeros(())  # In float64, the compiled step takes much longer.

    def step() -> None:
        count.add_(1)
        for weight, (exp_avg, exp_avg_sq) in zip(weights, moments, strict=True):
            state = _Moments(exp_avg, exp_avg_sq)
            weight.copy_(UsersLAMB.function(weight, weight.grad, state, step=count, **_ADAM))
            exp_avg.copy_(state.exp_avg)
            exp_avg_sq.copy_(state.exp_avg_sq)

    torch.compiler.reset()
    return Runner(torch.no_grad()(torch.compile(step, fullgraph=True)))


@dataclass
class _Moments:
    exp_avg: Tensor
    exp_avg_sq: Tensor


def _from(module: str, name: str, **options: Any) -> Maker:
    return lambda weights: getattr(importlib.import_module(module), name)(weights, **options)


def _compiled(make: Maker) -> Maker:
    def make_compiled(weights: list[Tensor]) -> Any:
        torch.compiler.reset()
        optimizer = make(weights)
        optimizer.step = torch.compile(optimizer.step)
        return optimizer

    return make_compiled


def _clip_then_adamw(weights: list[Tensor]) -> Runner:
    clip = partial(torch.nn.utils.clip_grad_norm_, weights, 1.0)
    return Runner(in_sequence(clip, torch.optim.AdamW(weights, **_ADAM, fused=True).step))


def _copy(weights: list[Tensor]) -> Runner:
    """Shows the memory's bandwidth: one plain copy of as many numbers as the model has."""
    source = weights[0].new_ones(sum(weight.numel() for weight in weights))
    return Runner(partial(torch.zeros_like(source).copy_, source))


def _norms(weights: list[Any]) -> Runner:
    """The first pass of LARS alone: reading the weights and the gradients."""
    return Runner(lambda: ls.ops.multi_sum_sq([*weights, *(weight.grad for weight in weights)]))


class _Optax:
    """optax under `jax.jit` with donated buffers. It keeps its own copy of the weights."""

    def __init__(self, build: Callable[[Any], Any], weights: list[Tensor]) -> None:
        import jax
        import optax

        if not weights[0].is_cpu:
            raise ImportError("optax is timed on the CPU only")
        transform = build(optax)

        def update(params: Any, state: Any, grads: Any) -> Any:
            updates, state = transform.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self._jax, self._weights, self._grads = jax, weights, None
        self._params = [jax.numpy.array(weight.detach().numpy()) for weight in weights]
        self._state = transform.init(self._params)
        # By default XLA keeps temporaries as large as the model, on fresh pages at every step.
        options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
        self._update = jax.jit(update, donate_argnums=(0, 1), compiler_options=options)

    def step(self) -> None:
        if self._grads is None:
            self._grads = [self._jax.numpy.array(weight.grad.numpy()) for weight in self._weights]  # type: ignore[assignment, union-attr]
        updated = self._update(self._params, self._state, self._grads)
        self._params, self._state = self._jax.block_until_ready(updated)

    def weights(self) -> list[Tensor]:
        return [torch.from_dlpack(param).clone() for param in self._params]


def _optax_rmsprop(optax: Any) -> Any:
    rmsprop = optax.rmsprop(1e-2, eps=1e-3, initial_scale=1.0, momentum=0.9)
    return optax.chain(optax.add_decayed_weights(1e-4), rmsprop)


def _optax(build: Callable[[Any], Any], equivalent: Maker) -> Contender:
    return Contender(partial(_Optax, build), equivalent, compiles=True)


def _timm(name: str, equivalent: Maker, **options: Any) -> dict[str, Contender]:
    loop, foreach = (_from("timm.optim", name, **options, foreach=choice) for choice in (False, True))
    return {
        f"timm {name}, loop": Contender(loop, equivalent),
        f"timm {name}, foreach": Contender(foreach, equivalent),
        f"timm {name}, compiled": Contender(_compiled(foreach), equivalent, compiles=True),
    }


def _torch(name: str, equivalent: Maker, paths: tuple[str, ...], **options: Any) -> dict[str, Contender]:
    choices = {"fused": {"fused": True}, "foreach": {"foreach": True}, "loop": {"foreach": False}}
    make = partial(_from, "torch.optim", name, **options)
    return {f"torch {name}, {path}": Contender(make(**choices[path]), equivalent) for path in paths}


_int8_peer = partial(Contender, equivalent=_adamw, tolerance=0.1)
# torch and timm iterate in bfloat16, which is off by 1 to 2%.
_muon_peer = partial(Contender, tolerance=0.05)

CONTENDERS: dict[str, Contender] = {
    "copy": Contender(_copy, bytes_moved=8),
    "norms alone": Contender(_norms, bytes_moved=8),
    "SGD": Contender(_sgd, bytes_moved=20),
    "LARS": Contender(_lars, bytes_moved=20),
    "LARC": Contender(_larc, bytes_moved=20),
    "Adam": Contender(_adam, bytes_moved=28),
    "AdamW": Contender(_adamw, bytes_moved=28),
    "AdamW, clip": Contender(_clipped_adamw, bytes_moved=32),
    "AdamW, bfloat16": Contender(_adamw, bytes_moved=26, dtype=torch.bfloat16),
    "LAMB": Contender(_lamb, bytes_moved=28),
    "LAMB, bfloat16": Contender(_lamb, bytes_moved=26, dtype=torch.bfloat16),
    "a user's LAMB": Contender(partial(UsersLAMB, **_ADAM), bytes_moved=28),
    "its function, compiled": Contender(_users_lamb_compiled, _lamb, compiles=True),
    "RMSprop": Contender(_rmsprop, bytes_moved=28),
    "RMSprop, TensorFlow": Contender(_rmsprop_tf, bytes_moved=28),
    **_torch("SGD", _sgd, ("fused", "foreach"), **_SGD),
    **_torch("Adam", _adam, ("fused",), **_ADAM),
    **_torch("AdamW", _adamw, ("fused", "foreach"), **_ADAM),
    **_torch("RMSprop", _rmsprop, ("loop", "foreach"), **_RMSPROP),
    "torch clip, then AdamW": Contender(_clip_then_adamw, _clipped_adamw),
    **_timm("Lars", _lars, **_LARS),
    **_timm("Lamb", _lamb, **_LAMB),
    **_timm("RMSpropTF", _rmsprop_tf, **_RMSPROP),
    "AdamW, int8 state": Contender(partial(_adamw, state_dtype="int8")),
    "AdamW, bfloat16 state": Contender(partial(_adamw, state_dtype="bfloat16")),
    "LAMB, int8 state": Contender(partial(_lamb, state_dtype="int8")),
    "torchao AdamW8bit": _int8_peer(_from("torchao.optim", "AdamW8bit", **_ADAM), compiles=True),
    "bitsandbytes AdamW8bit": _int8_peer(_from("bitsandbytes.optim", "AdamW8bit", **_ADAM)),
    "flashoptim FlashAdamW": _int8_peer(_from("flashoptim", "FlashAdamW", **_ADAM, master_weight_bits=None)),
    "Muon": Contender(_muon),
    "torch Muon": _muon_peer(_from("torch.optim", "Muon", **_ADAM), _muon),
    "timm Muon": _muon_peer(_from("timm.optim", "Muon", **_ADAM), partial(_muon, dialect="timm")),
    "apex FusedLAMB": Contender(
        _from("apex.optimizers", "FusedLAMB", **_ADAM), partial(ls.LAMB, **_ADAM, dialect="apex")
    ),
    "optax lars": _optax(lambda optax: optax.lars(1.0, 1e-4), partial(ls.LARS, **_LARS, dialect="optax")),
    "optax lamb": _optax(lambda optax: optax.lamb(1e-3, weight_decay=0.01), _lamb),
    "optax rmsprop": _optax(_optax_rmsprop, _rmsprop_tf),
}
