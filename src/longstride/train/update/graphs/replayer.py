"""Runs the passes and the step of an update: eagerly at first, and then from CUDA graphs.

There is one graph for each kind of micro-batch, and one for the step. A pass adds to gradients that stay in place,
so any number of passes of any kinds can make up an update.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from longstride import _cuda_graphs, _torch
from longstride.train.data.batches import MicroBatch, MicroBatchSpec
from longstride.train.distributed.cluster import Cluster
from longstride.train.objective.task import Task
from longstride.train.support.trees import map_tensors, tensors_of
from longstride.train.update.graphs import safety
from longstride.train.update.loss_meter import LossMeter

# Eager updates before the first capture. DDP rearranges its buckets after one update, and times ten.
_WARM_UP, _WARM_UP_OF_DDP = 3, 13
_UPDATES_WATCHED = 2
# An eager step uploads the learning rates of at least the next 2**16 updates. A graph can read no later learning rate.
_REPLAYS_OF_A_STEP = 60_000
_PASS, _STEP = "the forward or backward pass", "the optimizer's step"


@dataclass
class _PassGraph:
    """The graph for one kind of micro-batch. The graph reads `fixed`, whose tensors keep their addresses."""

    fixed: MicroBatch
    shapes: Any
    replay: Callable[[], None] | None = None

    def take(self, batch: MicroBatch) -> MicroBatch:
        for target, source in zip(tensors_of(self.fixed[:2]), tensors_of(batch[:2]), strict=True):
            target.copy_(source)
        return self.fixed._replace(spec=batch.spec)


class Replayer:
    """If graphs turn out to be unsafe, the run goes on without them. With `insists`, that is an error."""

    def __init__(
        self, task: Task, loss_meter: LossMeter, cluster: Cluster, *, is_on: bool, insists: bool
    ) -> None:
        self._task, self._loss_meter, self._cluster, self._insists = task, loss_meter, cluster, insists
        self._pool = _cuda_graphs.Pool(cluster.device) if is_on else None
        self._warm_up = _WARM_UP if cluster.world_size == 1 else _WARM_UP_OF_DDP
        self._kinds: dict[Any, _PassGraph] = {}
        self._replay_step: Callable[[], None] | None = None
        self._replays_left = 0
        self.has_replayed = False

    @property
    def needs_gradients_in_place(self) -> bool:
        """Gradients are freed during the warm-up, which shows whether every weight gets a gradient in every update."""
        return self._pool is not None and self._warm_up <= 1

    @property
    def is_warming_up(self) -> bool:
        """Whether graphs are wanted, and some are still to be captured."""
        return self._pool is not None and self._replay_step is None

    def run_pass(self, work: Callable[[MicroBatch], None], batch: MicroBatch) -> None:
        if self._pool is None:
            return work(batch)
        key, shapes = self._key(batch.spec), map_tensors(lambda each: (each.shape, each.dtype), batch[:2])
        if (kind := self._kinds.get(key)) is None:
            # The first pass of a kind is not watched, since it may wait for cuDNN's autotuner or for the compiler.
            kind = self._kinds[key] = _PassGraph(map_tensors(torch.empty_like, batch), shapes)
            return work(kind.take(batch))
        if shapes != kind.shapes:
            self.give_up("batches of one size differ in their shapes, or in values that are not tensors")
            return work(batch)

        fixed = kind.take(batch)
        if kind.replay is not None:
            kind.replay()
        elif self._warm_up > _UPDATES_WATCHED:
            work(fixed)
        elif self._warm_up:
            self._watch(lambda: work(fixed), _PASS)
        else:
            self._capture_pass(lambda: work(fixed), kind, batch)
        return None

    def run_step(self, work: Callable[[], None]) -> None:
        if self._pool is not None and self._warm_up:
            self.give_up(safety.missing_gradient(self._task))
        if self._pool is None or self._warm_up > 1:
            work()
        elif self._warm_up:
            self._watch(work, _STEP)
        elif self._replay_step is not None and not self._replays_left:
            work()
            self._replay_step = None
        else:
            if self._replay_step is None:
                # A capture warns that the graph will run out of learning rates. `_replays_left` makes a new capture
                # before then. The eager steps have already shown every other warning.
                with warnings.catch_warnings(action="ignore", category=UserWarning):
                    self._replay_step, self._replays_left = self._pool.capture(work), _REPLAYS_OF_A_STEP
            self._replay_step()
            self._replays_left -= 1
        self._warm_up = max(0, self._warm_up - 1)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool, self._kinds, self._replay_step = None, {}, None

    def _key(self, spec: MicroBatchSpec) -> Any:
        """All that a pass decides in Python. The key is the same on every rank, so that the ranks capture together."""
        reduces = (spec.first, spec.last) if self._cluster.world_size > 1 else None
        return spec.batch_size, spec.pass_size, reduces

    def _watch(self, work: Callable[[], None], what: str) -> None:
        self.give_up(safety.watch(work, what, self._task, self._cluster.device))

    def _capture_pass(self, work: Callable[[], None], kind: _PassGraph, batch: MicroBatch) -> None:
        """Run the pass eagerly, and once more from the same state as a graph. The eager result is kept."""
        task, generator = self._task, _cuda_graphs.generator(self._cluster.device)
        results: dict[str, list[Tensor]] = {
            "loss": [self._loss_meter.running, self._loss_meter.weight],
            "gradients": [param.grad for param in task.parameters() if param.grad is not None],
            "buffers": [buffer.detach() for buffer in task.buffers()],
        }
        before, seed = map_tensors(Tensor.clone, results), generator.get_state()
        self._watch(work, _PASS)
        if self._pool is None:
            return
        eager = map_tensors(Tensor.clone, results)

        kind.replay = self._pool.capture(work)
        _torch.copy_all(tensors_of(results), tensors_of(before))
        generator.set_state(seed)
        kind.take(batch)  # The model may have changed its inputs.
        kind.replay()
        wrong = [name for name in results if safety.differs(before[name], eager[name], results[name])]
        _torch.copy_all(tensors_of(results), tensors_of(eager))
        self.give_up(f"a replay and an eager pass disagree on the {wrong[0]}" if wrong else None)
        self.has_replayed = self._pool is not None

    def give_up(self, reason: str | None) -> None:
        """Stop using graphs, if there is a reason."""
        if reason is not None:
            self.close()
            self.has_replayed = False
            safety.refuse(reason, insists=self._insists, is_main=self._cluster.is_main)
