"""Muon's orthogonalisation, replayed from a CUDA graph. Without a GPU, the trainer's recorder stands in for it."""

import pickle

import pytest
import torch

import longstride as ls
from longstride import _cuda_graphs
from longstride.step.matrices import rounds
from tests.support import HAS_GPU, assert_near, assert_same, give_gradients, params_of, run, tensors
from tests.train import recorder

SHAPES = [(5, 7), (5, 7), (8, 3), (2, 4, 6)]
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replay."""
    if not HAS_GPU:
        recorder.install(monkeypatch)
    seen, capture = [], _cuda_graphs.Pool.capture

    def counted(pool, work):
        replay = capture(pool, work)
        return lambda: seen.append(replay())

    monkeypatch.setattr(_cuda_graphs.Pool, "capture", counted)
    return seen


def muon(**options):
    return ls.Muon(tensors(SHAPES, backend="triton"), 0.05, flatten=False, backend="triton", **options)


def results(optimizer):
    return [*params_of(optimizer), *(value for state in optimizer.state.values() for value in state.values())]


@pytest.mark.parametrize("options", [{}, {"second_moment": "row", "fused_grad_scaler": True}])
def test_replays_equal_eager_steps_over_several_rounds_and_a_skipped_step(options, replays, monkeypatch):
    monkeypatch.setattr(rounds, "_LARGEST_ROUND", {"cpu": 80, "cuda": 80})
    replayed, eager = muon(**options), muon(**options, cuda_graph=False)
    for optimizer, count in ((eager, 0), (replayed, 2 * (1 + 3))):  # Each round's first replay is its check.
        for step in range(4):
            if options:
                optimizer.found_inf = params_of(optimizer)[0].new_tensor(step == 2)
            run(optimizer, 1, first=step)
        assert len(replays) == count
    assert_same(results(replayed), results(eager))
    run(pickle.loads(pickle.dumps(eager)), 2)
    assert len(replays) == count


def test_a_weight_without_a_gradient_keeps_its_state_and_the_graph(replays):
    replayed, eager = muon(second_moment="long"), muon(second_moment="long", cuda_graph=False)
    for optimizer in (replayed, eager):
        run(optimizer, 1)
        for step in range(3):
            give_gradients(params_of(optimizer), step)
            params_of(optimizer)[step].grad = None
            optimizer.step()
    assert len(replays) == 1 + 3
    assert_near(results(replayed), results(eager), 1e-3)


def test_a_new_precision_of_products_gets_a_new_graph(replays):
    run(optimizer := muon(), 3)
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        run(optimizer, 1)
    finally:
        matmul.fp32_precision = before
    assert len(replays) == (1 + 2) + (1 + 1)


def cannot_capture(pool, work):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize(
    ("capture", "reason"),
    [(lambda pool, work: lambda: None, "not give the same"), (cannot_capture, "out of memory")],
)
def test_a_graph_that_fails_its_check_is_dropped_with_one_warning(capture, reason, replays, monkeypatch):
    monkeypatch.setattr(_cuda_graphs.Pool, "capture", capture)
    with pytest.warns(UserWarning, match=f"one by one.*{reason}") as caught:
        run(optimizer := muon(second_moment="row"), 3)
    run(eager := muon(second_moment="row", cuda_graph=False), 3)
    assert len(caught) == 1
    assert_same(results(optimizer), results(eager))
