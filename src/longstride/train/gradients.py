"""The passes of an update, which leave the gradient of the global batch's loss in the parameters."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longstride import _torch
from longstride.train.blocks import keeping_buffers
from longstride.train.data.batches import MicroBatch, Piece, derive_seed
from longstride.train.objective.layout import Layout, Part, is_stand_in
from longstride.train.objective.trees import leaves_of, map_tensors, tensors_of
from longstride.train.objective.weighing import OverTargets
from longstride.train.run import Run


def compute_gradients(run: Run, batches: Iterator[MicroBatch], step: int) -> None:
    """Take this rank's micro-batches of update `step` from `batches`."""
    if run.task.is_coupled and run.is_split:
        _through_whole_batch(run, list(_of_one_update(batches)), step)
        _finish(run)
        return

    for batch in _of_one_update(batches):
        _seed(run, step, batch.piece)
        # The replayer calls the function that it is given, or replays a CUDA graph of it.
        run.replayer.run_pass(partial(_accumulate, run), batch)
        if not batch.piece.last:
            run.cluster.keep_pace()
    _finish(run)
    if isinstance(weighing := run.task.objective.weighing(), OverTargets):
        # Only now is it known how many targets the batch has counted.
        factor = run.tally.correct_weight(assumed=batch.piece.batch_size * weighing.usual_weight)
        _torch.scale_all(_torch.local_shards(run.updater.gradients()), factor)


def _ranks_factor(run: Run) -> int:
    """DDP and FSDP2 divide by the number of ranks, so the loss is multiplied by that number.

    In float16 a larger loss overflows sooner, so the skipped updates would depend on the number of ranks. In float16
    the gradients are therefore multiplied after the reduction.
    """
    return 1 if run.scaler.is_enabled() else run.cluster.world_size


def _finish(run: Run) -> None:
    run.reducer.finish_update()
    if _ranks_factor(run) != run.cluster.world_size:
        factor = torch.full((), float(run.cluster.world_size), device=run.cluster.device)
        _torch.scale_all(_torch.local_shards(run.updater.gradients()), factor)


def _of_one_update(batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
    for batch in batches:
        yield batch
        if batch.piece.last:
            return


def _seed(run: Run, step: int, piece: Piece) -> None:
    run.cluster.seed(derive_seed("forward", run.recipe.seed, step, piece.position))


def _accumulate(run: Run, batch: MicroBatch) -> None:
    """Add one micro-batch's part to the gradient of the global batch's mean loss."""
    inputs, targets, piece = batch
    weighing = run.task.objective.weighing()
    with run.reducer.reducing(piece):
        total, weight = run.parallel_task(inputs, targets)
        # A padding batch only keeps its rank in step with the others, and weighs nothing.
        loss = total / (piece.batch_size * weighing.usual_weight) if piece.examples else total * 0
        with run.noise.measure(piece.examples, last=piece.last) if run.noise else nullcontext():
            run.reducer.backward(piece, [run.scaler.scale(loss * _ranks_factor(run))])
    if piece.examples:
        run.tally.add(loss)
        if isinstance(weighing, OverTargets):
            run.tally.weight += weight


def _through_whole_batch(run: Run, batches: Sequence[MicroBatch], step: int) -> None:
    """For a loss that couples examples: gradient caching, after Gao and others, arXiv 2101.06983.

    Each micro-batch runs up to the cut, and its activations are dropped. The loss on the joined values gives their
    gradients. Each micro-batch then runs again, with the same random numbers and buffers, and is given its share of
    those gradients.
    """
    cut = run.task.objective.cut
    assert cut is not None
    layout = cut.layouts[True]

    def record(batch: MicroBatch) -> Any:
        _seed(run, step, batch.piece)
        # The model may change its inputs in place.
        return run.parallel_task(*map_tensors(Tensor.clone, batch[:2]), only_to_cut=True)

    def as_part(values: Any, batch: MicroBatch) -> Part:
        tree = layout.without_unneeded(cut.with_batch(values, batch.inputs, batch.targets))
        return Part(tree, batch.piece.position, batch.piece.examples)

    if len(batches) == 1 and not cut.modules:  # The activations of a rank's only micro-batch can stay.
        with run.reducer.reducing(piece := batches[0].piece):
            values = record(batches[0])
            gradients = _loss_gradients(run, [as_part(values, batches[0])], piece, step)
            _backward(run, layout, values, gradients, piece)
        return

    parts = []
    with keeping_buffers(run.model):
        for batch in batches:
            # Gradients stay on, since without them a model may take other kernels, which draw other dropout masks.
            with run.reducer.reducing(batch.piece, may_reduce=False):
                parts.append(as_part(record(batch), batch))
            run.cluster.keep_pace()
    gradients = _loss_gradients(run, parts, batches[0].piece, step)
    del parts
    for batch in batches:
        with run.reducer.reducing(batch.piece):
            _backward(run, layout, record(batch), gradients, batch.piece)
        run.cluster.keep_pace()


def _loss_gradients(run: Run, parts: Sequence[Part], piece: Piece, step: int) -> list[Tensor | None]:
    """Compute the whole batch's loss, alike on every rank, and return the gradient of each joined value.

    The parameters behind the cut, such as a temperature, get their whole gradient here.
    """
    task, cut = run.task, run.task.objective.cut
    assert cut is not None
    values, inputs, targets = cut.layouts[True].join(parts, piece.batch_size, run.cluster)
    for tensor in tensors_of(values):
        tensor.requires_grad_(tensor.is_floating_point() and not is_stand_in(tensor))
    run.cluster.seed(derive_seed("loss", run.recipe.seed, step))
    # A loss may change its arguments in place.
    given = values if cut.modules else map_tensors(Tensor.clone, values)
    total, weight = task.training_loss(cut.resume(task, given, inputs, targets), targets)
    loss = total / (weight + (weight == 0))
    # Every rank computes the gradient of the parameters behind the cut, so each rank adds only its share.
    # Only one rank runs a given micro-batch, so `_backward` multiplies its gradient by the number of ranks again.
    run.scaler.scale(loss * (_ranks_factor(run) / run.cluster.world_size)).backward()
    run.tally.add(loss / run.cluster.world_size)
    return [getattr(leaf, "grad", None) for leaf in leaves_of(values)]


def _backward(
    run: Run, layout: Layout, values: Any, gradients: Sequence[Tensor | None], piece: Piece
) -> None:
    tensors, shares, part = [], [], Part(None, piece.position, piece.examples)
    for value, gradient, rows in zip(leaves_of(values), gradients, layout.leaves, strict=False):
        if gradient is None or not value.requires_grad:
            continue
        if not piece.examples:
            share = torch.zeros_like(value)
        elif rows is None:
            share = gradient * (piece.examples / piece.batch_size)
        else:
            share = rows.of_part(gradient, part)
        tensors.append(value)
        shares.append(share * run.cluster.world_size)
    run.reducer.backward(piece, tensors, shares)
