"""Stands in for CUDA graphs on the CPU, with the optimizer's kernels in Triton's interpreter.

A capture notes every operation with the very tensors and numbers that it was given, and leaves no change behind. A
replay runs just those again, on the same memory, with none of the Python that was between them. That tests what a
graph freezes, and not CUDA's own rules for a capture.
"""

import math
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from longstride import _cuda_graphs
from longstride.backends import memory
from longstride.backends.triton import kernels
from longstride.train.support import seeding

WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}


class Reads(TorchDispatchMode):
    """Notes what would make the host wait for a device."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in WAITING:
            self.seen.append(function)
        return function(*args, **kwargs or {})

    @contextmanager
    def watching(self):
        tolist = torch.Tensor.tolist
        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(torch.Tensor, "tolist", lambda tensor: self.seen.append("tolist") or tolist(tensor))
            yield self.seen


class Graph(Reads):
    def __init__(self):
        super().__init__()
        self.work, self.memory_before = [], {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        assert name not in WAITING, f"{name} would end a capture"
        if function.is_view or torch.Tag.inplace_view in function.tags or "record_function" in name:
            return function(*args, **kwargs)
        for tensor in tensors_in((args, kwargs)):
            storage = tensor.untyped_storage()
            self.memory_before.setdefault(storage.data_ptr(), (storage, storage.clone()))
        results = finished(function(*args, **kwargs))
        args, kwargs, fixed = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, results))

        def again():
            pairs = zip(tensors_in(fixed), tensors_in(finished(function(*args, **kwargs))), strict=True)
            for old, new in pairs:
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.work.append(again)
        return results


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def finished(results):
    """A collective returns its work, which a graph would wait for."""
    for value in tree_leaves(results):
        if isinstance(value, torch.ScriptObject) and hasattr(value, "wait"):
            value.wait()
    return results


counts = Counter()


class Pool:
    def __init__(self, device):
        self.is_open = True

    def capture(self, work):
        graph, launch, seed = Graph(), kernels.Launch.__call__, torch.get_rng_state()
        with pytest.MonkeyPatch.context() as patch, graph.watching() as reads:
            patch.setattr(memory, "is_capturing", lambda device: True)
            patch.setattr(
                kernels.Launch, "__call__", lambda *given: graph.work.append(lambda: launch(*given))
            )
            work()
        assert reads == []
        for storage, before in graph.memory_before.values():
            storage.copy_(before)
        torch.set_rng_state(seed)
        counts["captures"] += 1

        @torch.no_grad()
        def replay():
            assert self.is_open
            counts["replays"] += 1
            for each in graph.work:
                each()

        return replay

    def close(self):
        self.is_open = False


def observe(work, device):
    with Reads().watching() as reads:
        work()
    return _cuda_graphs.Observed(bool(reads), bytes_borrowed=0, bytes_free=math.inf)


def install(patch):
    """From now on, `counts` has the numbers of captures and replays."""
    launch, states = kernels.Launch.__call__, seeding.generator_states

    def unseen_launch(*arguments):
        with _disable_current_modes():  # The interpreter's own reads are a kernel's.
            launch(*arguments)

    patch.setattr(kernels.Launch, "__call__", unseen_launch)
    patch.setattr(_cuda_graphs, "has_graphs", lambda device: True)
    patch.setattr(_cuda_graphs, "Pool", Pool)
    patch.setattr(_cuda_graphs, "observe", observe)
    # torch's generator on the CPU plays the device's, so only NumPy's and Python's count as the host's.
    patch.setattr(_cuda_graphs, "generator", lambda device: torch.default_generator)
    patch.setattr(seeding, "generator_states", lambda: states()[1:])
    counts.clear()
