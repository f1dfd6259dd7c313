"""Saving and resuming in one process."""

import os
import shutil
import signal
import time

import pytest
import torch
from filelock import FileLock

from longstride.train.support.errors import Interrupted, TrainingError
from tests.train import own
from tests.train.helpers import (
    OWN,
    assert_same_weights,
    checkpoints,
    command,
    contents,
    finish,
    logged,
    random_table,
    result,
    run,
    start,
    table,
    weights,
    write_recipe,
)

pytestmark = pytest.mark.minimums


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run(out, random_table())
    return out


def assert_same_run(first, second):
    assert_same_weights(first, second)
    assert logged(first, "batch_loss") == logged(second, "batch_loss")


def test_a_resumed_run_with_dropout_and_augmentation_equals_the_unbroken_one(tmp_path, unbroken):
    # In the warm-up, at the end of an epoch and within one; with and without workers.
    for max_steps, workers in [(1, 0), (4, 2), (7, 0), (None, 1)]:
        torch.seed()
        run(tmp_path, random_table(max_steps=max_steps, workers=workers))
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": {"name": "sgd", "lr": 0.1}},
        {"optimizer": {"name": "lars", "lr": 1.0, "dialect": "mxnet", "momentum": 0.9}},
        {"optimizer": {"name": "rmsprop", "lr": 0.01, "dialect": "tensorflow", "momentum": 0.9}},
        {"model": {"name": f"{OWN}:Blocks"}},
        {"precision": "float16", "loss": {"name": f"{OWN}:troubled_loss"}},
    ],
    ids=["no state", "momentum correction", "accumulator", "tied and unused weights", "loss scale"],
)
def test_every_kind_of_state_survives_a_resume(tmp_path, trouble, changes):
    trouble("overflow", at=2)
    run(tmp_path / "unbroken", table(**changes))
    trouble("overflow", at=2)
    run(tmp_path / "resumed", table(**changes, max_steps=5))
    run(tmp_path / "resumed", table(**changes))
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")
    first, second = (torch.load(path) for path in tmp_path.glob("*/checkpoints/step-00000012.pt"))
    assert first["scaler"] == second["scaler"]


@pytest.mark.parametrize(("name", "update"), [("SIGINT", 6), ("SIGUSR1", 8), ("SIGTERM", 12)])
def test_a_signal_saves_the_update_under_way_and_stops(tmp_path, unbroken, trouble, name, update):
    trouble(name, at=2 * update - 1)
    handler = signal.getsignal(getattr(signal, name))
    with pytest.raises(Interrupted, match=f"{name} after update {update}"):
        run(tmp_path, random_table())
    assert checkpoints(tmp_path)[-1] == f"step-{update:08d}.pt"
    assert signal.getsignal(getattr(signal, name)) is handler
    run(tmp_path, random_table())
    assert logged(tmp_path, "loss") == logged(unbroken, "loss")
    assert_same_run(tmp_path, unbroken)


def test_a_signal_cuts_an_evaluation_short_and_the_resumed_run_makes_up_for_it(tmp_path, monkeypatch):
    recipe = table(metrics={"confidence": f"{OWN}:signalling_metric"}, micro_batch_size=3)
    run(tmp_path / "unbroken", recipe)
    monkeypatch.setattr(own, "calls", 0)
    monkeypatch.setenv("SIGNAL_IN_EVALUATION", "SIGTERM")
    with pytest.raises(Interrupted, match="after update 4, which is saved"):
        run(tmp_path / "stopped", recipe)
    assert (own.calls, logged(tmp_path / "stopped", "loss")) == (3, {})
    run(tmp_path / "stopped", recipe)
    assert logged(tmp_path / "stopped", "loss") == logged(tmp_path / "unbroken", "loss")


def test_a_signal_while_the_results_are_written_is_obeyed_after_them(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "longstride.train.output.logs.curves.save_curves", lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(Interrupted, match="Stopped by SIGTERM"):
        run(tmp_path, table())
    assert result(tmp_path)["steps"] == 12


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_with_the_unbroken_runs_weights(tmp_path):
    # Wide enough that saving takes most of the time.
    recipe = random_table(epochs=8, checkpoint_every=1, workers=1)
    recipe["model"] = recipe["model"] | {"width": 50_000}
    run(tmp_path / "unbroken", recipe)
    out = tmp_path / "killed"
    arguments = "train", write_recipe(tmp_path / "recipe.toml", recipe), "--out", out

    for moment in ["step-*0[3-9].pt.partial", "step-*1[2-9].pt", "step-*2?.pt.partial"]:
        process = start("-m", "longstride", *arguments)
        while process.poll() is None and not any(out.glob(f"checkpoints/{moment}")):
            time.sleep(0.0005)
        os.killpg(process.pid, signal.SIGKILL)
        finish(process, status=-signal.SIGKILL)
    assert "Resuming from" in command(*arguments)
    assert_same_run(out, tmp_path / "unbroken")
    assert not list(out.rglob("*.partial"))


def test_after_a_save_fails_halfway_the_last_whole_checkpoint_resumes(tmp_path, unbroken):
    resource = pytest.importorskip("resource")
    run(tmp_path, random_table(max_steps=5))
    before = {name: (tmp_path / "checkpoints" / name).read_bytes() for name in checkpoints(tmp_path)}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["best.pt"]) // 2, limits[1]))
    try:
        with pytest.raises(TrainingError, match=r"Cannot write .*checkpoints.*: File too large"):
            run(tmp_path, random_table())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {name: (tmp_path / "checkpoints" / name).read_bytes() for name in checkpoints(tmp_path)} == before

    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 1, "batch_lo')
    run(tmp_path, random_table())
    assert_same_run(tmp_path, unbroken)


def test_the_latest_few_and_the_best_are_kept(tmp_path):
    outcome = run(tmp_path, table(keep_checkpoints=2, eval_every=1, best_metric="loss", best_mode="max"))
    assert checkpoints(tmp_path) == ["best.pt", "step-00000008.pt", "step-00000012.pt"]
    losses = logged(tmp_path, "loss")
    best = torch.load(tmp_path / "checkpoints" / "best.pt", weights_only=True)
    assert best["progress"]["step"] == outcome["best"]["step"] == max(losses, key=losses.get) < 8


@pytest.mark.parametrize("file", ["weights.pt", "checkpoints/step-00000012.pt"])
def test_a_run_starts_from_the_weights_of_another(tmp_path, unbroken, file):
    frozen = table(model=random_table()["model"], optimizer={"name": "sgd", "lr": 0})
    run(tmp_path / "new", frozen | {"init_weights": str(unbroken / file)})
    assert torch.equal(weights(tmp_path / "new")["0.weight"], weights(unbroken)["0.weight"])
    with pytest.raises(TrainingError, match=r"do not fit the model.*0\.bias"):
        run(tmp_path / "other", table(init_weights=str(unbroken / file)))


def test_resuming_with_another_recipe_says_what_differs_and_changes_nothing(tmp_path, capsys):
    run(tmp_path, table(max_steps=2))
    before = contents(tmp_path)
    with pytest.raises(TrainingError, match="batch_size was 12 and is now 8; seed was 0 and is now 1"):
        run(tmp_path, table(batch_size=8, seed=1))
    assert contents(tmp_path) == before
    run(tmp_path, table(micro_batch_size=3))
    assert "micro_batch_size was none and is now 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("function", "defaults", "message"),
    [
        (own.points, (39, 21), "trained on 40 examples, but the data now has 39"),
        (own.net, (False, 0.0, 3, 8), r"0\.weight is \(16, 6\) in the file and \(8, 6\)"),
    ],
)
def test_resuming_after_the_users_code_changed_is_refused(tmp_path, monkeypatch, function, defaults, message):
    run(tmp_path, table(max_steps=2))
    monkeypatch.setattr(function, "__defaults__", defaults)
    with pytest.raises(TrainingError, match=message):
        run(tmp_path, table())


def test_resuming_on_as_many_other_examples_is_refused(tmp_path, monkeypatch):
    run(tmp_path, table(max_steps=2))
    monkeypatch.setattr(own, "points", lambda: (own._points(40, 5), own._points(21, 1)))
    with pytest.raises(TrainingError, match=r"not the same.*--from"):
        run(tmp_path, table())


def test_a_data_set_that_is_split_at_random_is_split_alike_after_a_resume(tmp_path):
    recipe = table(data={"name": f"{OWN}:randomly_split_points"})
    for name, max_steps in [("unbroken", None), ("resumed", 5), ("resumed", None)]:
        torch.seed()
        run(tmp_path / name, recipe | {"max_steps": max_steps})
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")


def test_a_run_that_goes_on_and_fails_leaves_no_results_of_its_earlier_end(tmp_path, trouble, with_curves):
    recipe = table(loss={"name": f"{OWN}:troubled_loss"})
    trouble()
    run(tmp_path, recipe | {"max_steps": 4, "mlperf_log": "bert"})
    trouble("raise", at=6)
    with pytest.raises(RuntimeError, match="the user's code broke"):
        run(tmp_path, recipe)
    assert not {"result.json", "weights.pt", "curves.png"} & {path.name for path in tmp_path.iterdir()}
    assert "run_stop" not in (tmp_path / "mlperf.log").read_text()


def test_a_run_that_starts_again_does_not_keep_the_best_of_the_one_before(tmp_path, trouble):
    recipe = table(loss={"name": f"{OWN}:troubled_loss"})
    trouble()
    run(tmp_path, recipe)
    for path in [tmp_path / "weights.pt", *tmp_path.glob("checkpoints/step-*")]:
        path.unlink()
    trouble("raise", at=2)
    with pytest.raises(RuntimeError, match="the user's code broke"):
        run(tmp_path, recipe)
    assert checkpoints(tmp_path) == []


def _flip_a_weight(path):
    raw = bytearray(path.read_bytes())
    raw[raw.index(torch.load(path)["model"]["0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(raw)


class _Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:6000]), "truncated or corrupt"),
        (lambda path: path.write_bytes(b""), "truncated or corrupt"),
        (_flip_a_weight, "checksum"),
        (lambda path: torch.save({"model": _Payload()}, path), "more than tensors"),
        (lambda path: torch.save({"model": {}}, path), "not a checkpoint"),
        (lambda path: torch.save(torch.load(path) | {"format_version": 4}, path), "format version 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_resumes(
    tmp_path, unbroken, monkeypatch, damage, message
):
    monkeypatch.chdir(tmp_path)
    out = shutil.copytree(unbroken, tmp_path / "out")
    damage(last := out / "checkpoints" / "step-00000012.pt")
    with pytest.raises(TrainingError, match=f"{last}.*{message}"):
        run(out, random_table())
    assert not (tmp_path / "ran").exists()
    last.unlink()
    run(out, random_table())
    assert_same_run(out, unbroken)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(TrainingError, match="Another run is using"):
        run(tmp_path, table())


def test_weights_without_a_checkpoint_are_not_overwritten(tmp_path):
    (tmp_path / "weights.pt").write_text("mine")
    with pytest.raises(TrainingError, match="would overwrite"):
        run(tmp_path, table())
