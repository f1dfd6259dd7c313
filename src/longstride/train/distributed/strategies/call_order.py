"""FSDP2 gathers a block when it is called, so ranks that call different blocks would mix up their shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import nn

from longstride import _torch
from longstride.train.support.errors import TrainingError

_IS_SAME_ON_ALL_RANKS = ContextVar("is_same_on_all_ranks", default=False)


@contextmanager
def same_on_all_ranks() -> Iterator[None]:
    """Mark forward passes that every rank runs on the same values. Such passes call the same blocks."""
    token = _IS_SAME_ON_ALL_RANKS.set(True)
    try:
        yield
    finally:
        _IS_SAME_ON_ALL_RANKS.reset(token)


def declares_layer_drop(model: nn.Module) -> bool:
    """Whether a model declares that it skips layers at random, as models from transformers and fairseq do."""
    holders = (each for module in model.modules() for each in (module, getattr(module, "config", None)))
    return any(getattr(holder, "layerdrop", 0) for holder in holders)


class CallOrder:
    """Ends the run before a pass gathers other blocks than the first pass did. The check needs no collective."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        self._expected: dict[bool, list[str]] = {}
        self._calls: list[str] | None = None
        self._is_training = True
        model.register_forward_pre_hook(self._start)
        model.register_forward_hook(self._end)
        for name, module in model.named_modules():
            if module in blocks:
                module.register_forward_pre_hook(partial(self._call, name), prepend=True)

    @_torch.opaque
    def _start(self, model: nn.Module, _: Any) -> None:
        self._calls, self._is_training = None if _IS_SAME_ON_ALL_RANKS.get() else [], model.training

    @_torch.opaque
    def _call(self, name: str, *_: Any) -> None:
        if self._calls is not None:  # Otherwise the backward pass is computing the block's activations again.
            self._calls.append(name)
            expected = self._expected.get(self._is_training, self._calls)
            if expected[len(self._calls) - 1 : len(self._calls)] != [name]:
                raise _refusal(f"{name} out of turn")

    @_torch.opaque
    def _end(self, *_: Any) -> None:
        calls, self._calls = self._calls, None
        if calls is not None and (
            skipped := self._expected.setdefault(self._is_training, calls)[len(calls) :]
        ):
            raise _refusal(f"fewer blocks than before, and left out {skipped[0]}")


def _refusal(what: str) -> TrainingError:
    return TrainingError(
        f"A forward pass has called {what}. With sharded weights, every pass must call the same blocks in the same "
        "order. Set find_unused_parameters = true, which gathers the model as a whole."
    )
