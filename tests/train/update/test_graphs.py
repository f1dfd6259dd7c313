"""Updates that are replayed: from real CUDA graphs with a GPU, and from `recorder` without one."""

import warnings

import pytest
import torch

from longstride import _cuda_graphs
from longstride.train.distributed.cluster import Cluster
from longstride.train.distributed.strategies import StrategyOptions, choose_strategy
from longstride.train.recipe.keys import validate
from longstride.train.support import seeding
from longstride.train.support.errors import Diverged, TrainingError
from longstride.train.update.graphs import replayer
from longstride.train.update.graphs.safety import wants_graphs
from longstride.train.update.updater import Updater
from tests.support import HAS_GPU, device_of
from tests.train import files, recorder
from tests.train.helpers import (
    OWN,
    assert_same_weights,
    logged,
    random_table,
    result,
    run,
    run_on_ranks,
    seen_by_rank,
    table,
)

# cuDNN need not round alike twice.
TOLERANCE = 1e-3 if HAS_GPU else 0.0
needs_recorder = pytest.mark.skipif(HAS_GPU, reason="is about the recorder's counts or the CPU")


@pytest.fixture(params=["triton"])
def on_device(request, monkeypatch):
    """Makes a recipe run on a GPU, or on the recorder's stand-in for one."""
    if not HAS_GPU:
        recorder.install(monkeypatch)

    def adapted(recipe, **changes):
        optimizer = recipe["optimizer"] | {"backend": request.param}
        return (
            {"precision": "float32"}
            | recipe
            | {"device": device_of("triton"), "optimizer": optimizer}
            | changes
        )

    return adapted


def assert_same_run(first, second):
    assert_same_weights(first, second, TOLERANCE)
    for key in ("batch_loss", "lr", "loss"):
        # A skipped update logs no loss.
        values = [{step: value or 0 for step, value in logged(out, key).items()} for out in (first, second)]
        assert values[0] == pytest.approx(values[1], rel=TOLERANCE, abs=0)


def everything(**changes):
    """Dropout, batch norm, accumulation, a clip, a schedule, an average, a short last batch and a growing one."""
    recipe = random_table(loss={"name": "cross-entropy"}, batch_size=[[0, 12], ["3 epochs", 20]], epochs=6)
    recipe["optimizer"] = recipe["optimizer"] | {"max_grad_norm": 0.5}
    return recipe | {"log_every": 3, "mixup": 0.4} | changes


@pytest.mark.slow
def test_a_replayed_run_and_its_resumption_equal_the_eager_one(tmp_path, on_device, monkeypatch):
    monkeypatch.setattr(replayer, "_REPLAYS_OF_A_STEP", 7)
    assert not run(tmp_path / "eager", on_device(everything(), cuda_graphs=False))["cuda_graphs"]
    assert run(tmp_path / "replayed", on_device(everything(), cuda_graphs=True))["cuda_graphs"]
    assert_same_run(tmp_path / "replayed", tmp_path / "eager")
    if not HAS_GPU:
        # Passes of 6 in 12, 4 in 8, 5 in 20 and 4 in 4; and the step, which is captured anew twice.
        # Of 21 steps, 5 are eager. Of 51 passes, those of the first 3 updates and the first of 3 kinds are.
        assert recorder.counts == {"captures": 4 + 3, "replays": 16 + 42}
    for max_steps in (9, None):
        run(tmp_path / "resumed", on_device(everything(), cuda_graphs=True, max_steps=max_steps))
    assert_same_weights(tmp_path / "resumed", tmp_path / "eager", TOLERANCE)


@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "muon", "second_moment": "row", "adamw": {"lr_scale": 0.1}},
        {"name": "tests.own_optimizers:Adan"},
    ],
    ids=["muon", "own"],
)
def test_muon_and_a_users_optimizer_replay_as_they_run_eagerly(tmp_path, on_device, optimizer):
    recipe = table(optimizer=optimizer | {"lr": 0.02})
    for name in (False, True):
        assert run(tmp_path / str(name), on_device(recipe, cuda_graphs=name))["cuda_graphs"] == name
    assert_same_run(tmp_path / "True", tmp_path / "False")


@pytest.mark.slow
def test_replays_round_8_bit_state_as_eager_steps_do(tmp_path, on_device):
    optimizer = {"name": "lamb", "lr": 0.05, "state_dtype": "int8"}
    recipe = table(model={"name": f"{OWN}:net", "width": 700}, optimizer=optimizer, max_steps=6)
    for name in (False, True):
        assert run(tmp_path / str(name), on_device(recipe, cuda_graphs=name))["cuda_graphs"] == name
    assert_same_run(tmp_path / "True", tmp_path / "False")


def test_gpt_replays_with_scheduled_options_and_so_does_a_mean_over_tokens(tmp_path, on_device):
    data = {
        "name": "tokens",
        "path": str(files.nanogpt(tmp_path, range(99))),
        "vocab_size": 99,
        "sequence_length": 4,
    }
    schedule = {"momentum": {"name": "linear", "end": 0.5}, "weight_decay": "cosine"}
    keys = {
        "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
        "schedule": schedule,
    }
    gpt = table(data=data, model={"name": "gpt", "layers": 1, "width": 4, "heads": 1}, **keys)
    uneven = table(
        data=f"{OWN}:uneven_sequences", model=f"{OWN}:bigrams", average_over="tokens", batch_size=3, **keys
    )
    for name, recipe in {"gpt": gpt, "uneven": uneven}.items():
        for graphs in (False, True):
            assert (
                run(tmp_path / name / str(graphs), on_device(recipe, cuda_graphs=graphs))["cuda_graphs"]
                == graphs
            )
        assert_same_run(tmp_path / name / "True", tmp_path / name / "False")


def test_replays_skip_what_overflows_in_float16_as_eager_updates_do(tmp_path, on_device):
    # The gradients are so large that the scale must fall for longer than the warm-up lasts.
    loss = {"name": f"{OWN}:absolute_error", "scale": 200.0}
    recipe = table(data={"name": f"{OWN}:regression"}, model={"name": f"{OWN}:net", "outputs": 1}, loss=loss)
    for name in (False, True):
        run(tmp_path / str(name), on_device(recipe, precision="float16", cuda_graphs=name))
    assert (
        5
        <= result(tmp_path / "True")["skipped_updates"]
        == result(tmp_path / "False")["skipped_updates"]
        < 11
    )
    assert_same_run(tmp_path / "True", tmp_path / "False")


def test_auto_replays_a_model_that_we_know_on_augmented_images(tmp_path, on_device):
    data = {"name": "cifar10", "path": str(files.cifar10(tmp_path))}
    recipe = table(data=data, model={"name": "resnet9", "width": 1}, batch_size=25, cutmix=1.0)
    recipe["optimizer"] = {"name": "sgd", "lr": 0.1}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Updates run without")
        assert run(tmp_path / "auto", on_device(recipe))["cuda_graphs"]
    run(tmp_path / "eager", on_device(recipe, cuda_graphs=False))
    assert_same_run(tmp_path / "auto", tmp_path / "eager")


@pytest.mark.slow
def test_a_compiled_pass_is_replayed(tmp_path, on_device):
    recipe = table(compile=True, epochs=2, last_batch="drop")
    with torch.compiler.set_stance(force_backend=None if HAS_GPU else "aot_eager"):
        for name in (False, True):
            run(tmp_path / str(name), on_device(recipe, cuda_graphs=name))
    assert result(tmp_path / "True")["cuda_graphs"]
    assert_same_run(tmp_path / "True", tmp_path / "False")


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ("item", "the forward or backward pass waits for the device"),
        ("numpy", "draws random numbers on the host"),
        ("python", "draws random numbers on the host"),
        ("counter", r"assigns to model\.calls"),
        ("buffer", r"assigns to model\.level"),
        ("unused", "unused gets no gradient"),
        ("hidden", "a replay and an eager pass disagree"),
    ],
)
def test_true_refuses_a_model_that_a_graph_would_freeze(tmp_path, on_device, quirk, reason):
    with pytest.raises(TrainingError, match=f"cuda_graphs = true, but .*{reason}"):
        run(
            tmp_path,
            on_device(
                table(model={"name": f"{OWN}:Quirky", "quirk": quirk}, batch_size=10), cuda_graphs=True
            ),
        )
    assert recorder.counts["captures"] == (quirk == "hidden" and not HAS_GPU)


def test_a_draw_from_torchs_own_host_generator_is_noticed():
    before = seeding.generator_states()
    assert seeding.generator_states() == before
    torch.rand(1)
    assert seeding.generator_states() != before


def test_auto_says_once_why_it_runs_eagerly_and_then_equals_an_eager_run(tmp_path, on_device, monkeypatch):
    recipe = table(model={"name": "mlp", "num_classes": 3, "hidden": [4]}, batch_size=10, max_steps=6)
    run(tmp_path / "eager", on_device(recipe, cuda_graphs=False))
    full = lambda work, device: _cuda_graphs.Observed(bool(work()), 2**30, 2**30)  # noqa: E731
    for name, (patched, value) in {
        "they need 2.0 GiB": ((_cuda_graphs, "observe"), full),
        "a replay and an eager pass disagree": (
            (_cuda_graphs.Pool, "capture"),
            lambda pool, work: lambda: None,
        ),
    }.items():
        with monkeypatch.context() as patch:
            patch.setattr(*patched, value)
            with pytest.warns(UserWarning, match=f"because {name}") as said:
                assert not run(tmp_path / name, on_device(recipe))["cuda_graphs"]
        assert sum("CUDA graphs" in str(each.message) for each in said) == 1
        assert_same_run(tmp_path / name, tmp_path / "eager")
    with pytest.warns(UserWarning, match=f"the model {OWN}:net decides in Python. Set cuda_graphs = true"):
        assert not run(tmp_path / "own", on_device(table(max_steps=4)))["cuda_graphs"]


@pytest.mark.parametrize("key", ["noise_scale", "activation_checkpointing"])
def test_true_refuses_what_the_recipe_rules_out_before_anything_is_written(tmp_path, on_device, key):
    with pytest.raises(TrainingError, match=f"because {key}"):
        run(tmp_path / "out", on_device(table(micro_batch_size=6, **{key: True}), cuda_graphs=True))
    assert not (tmp_path / "out").exists()


def test_true_is_refused_on_the_cpu_and_auto_says_nothing(tmp_path):
    with pytest.raises(TrainingError, match="because the device is cpu"):
        run(tmp_path / "out", table(cuda_graphs=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Updates run without")
        assert not run(tmp_path / "out", table(max_steps=1))["cuda_graphs"]


@pytest.mark.parametrize("graphs", [False, True])
def test_an_update_that_logs_nothing_reads_nothing_to_the_host(tmp_path, on_device, monkeypatch, graphs):
    recipe = table(model={"name": f"{OWN}:net", "batch_norm": True}, weight_average=0.9, micro_batch_size=6)
    recipe |= {
        "batch_size": 10,
        "log_every": 100,
        "eval_every": "none",
        "checkpoint_every": "none",
        "mixup": 1.0,
    }
    reads, prepare = {}, Updater.prepare_update
    with recorder.Reads().watching() as seen:
        # This also counts what the loop reads between one update and the next.
        monkeypatch.setattr(
            Updater, "prepare_update", lambda *given: reads.update({given[1]: len(seen)}) or prepare(*given)
        )
        run(tmp_path, on_device(recipe, precision="float16", cuda_graphs=graphs))
    assert reads[0] < reads[1]  # The first update is logged.
    assert reads[4 if graphs else 1] == reads[10]


def test_a_replayed_loss_that_is_not_finite_is_found_later_and_never_saved(tmp_path, on_device):
    recipe = table(data={"name": f"{OWN}:regression"}, model={"name": f"{OWN}:net", "outputs": 1}, loss="mse")
    recipe |= {"optimizer": {"name": "sgd", "lr": 300.0}, "schedule": "constant", "eval_every": "none"}
    with pytest.raises(Diverged, match=r"The loss is inf at update [5-9]") as eagerly:
        run(tmp_path / "eager", on_device(recipe, cuda_graphs=False))
    with pytest.raises(Diverged) as replayed:
        run(tmp_path / "out", on_device(recipe, cuda_graphs=True, log_every=100, checkpoint_every="none"))
    assert str(replayed.value) == str(eagerly.value)
    assert not (tmp_path / "out" / "checkpoints").exists()


@needs_recorder
@pytest.mark.slow
def test_two_ranks_under_ddp_replay_their_reductions(tmp_path, on_device):
    # The ranks' micro-batches differ in size, and rank 1 has a padding batch in the last batch.
    recipe = everything(batch_size=13, micro_batch_size=4, epochs=6, recorder=True, mixup=None)
    recipe |= {"data": {"name": f"{OWN}:points", "train": 27}, "epochs": 6, "log_every": 7}
    recipe["model"] = recipe["model"] | {"batch_norm": False}
    normed = recipe | {
        "data": {"name": f"{OWN}:points", "train": 26},
        "model": everything()["model"],
        "epochs": 8,
    }
    jobs = [
        (f"{name}-{graphs}", on_device(each, cuda_graphs=graphs))
        for name, each in {"padding": recipe, "normed": normed}.items()
        for graphs in (False, True)
    ]
    jobs.append(("fsdp", on_device(recipe, cuda_graphs=True, strategy="fsdp")))
    run_on_ranks(2, tmp_path, jobs)
    for name in ("padding", "normed"):
        assert result(tmp_path / f"{name}-True")["cuda_graphs"]
        assert_same_run(tmp_path / f"{name}-True", tmp_path / f"{name}-False")
    assert "because FSDP2" in seen_by_rank(tmp_path, "fsdp", 1)["error"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["skipped updates", "head", "capped head"])
def test_skipped_updates_and_a_chunked_head_are_replayed(tmp_path, on_device, name):
    if name == "skipped updates":
        recipe = everything(epochs=4, batch_size=12, mixup=None, max_skipped_updates=2)
        recipe["data"] = recipe["data"] | {"broken": [7]}
    else:
        gpt = {"name": "gpt", "vocab_size": 300, "layers": 1, "width": 8, "heads": 2}
        gpt["logit_cap"] = 2.0 if name == "capped head" else None
        recipe = table(epochs=7, data="tests.train.varying:tokens", model=gpt, eval_every="none")
        recipe["optimizer"] = {"name": "sgd", "lr": 0.5}
    run(tmp_path / "eager", on_device(recipe, cuda_graphs=False))
    outcome = run(tmp_path / "replayed", on_device(recipe, cuda_graphs=True))
    assert (outcome["cuda_graphs"], outcome["skipped_updates"]) == (True, 4 * (name == "skipped updates"))
    assert_same_run(tmp_path / "replayed", tmp_path / "eager")


def test_auto_leaves_ddp_alone(on_device):
    recipe, cluster = validate(table(model={"name": "mlp"}), ""), Cluster(torch.device("cuda"), 0, 2)
    with pytest.warns(UserWarning, match="have not been run under DDP"):
        assert not wants_graphs(recipe, choose_strategy("ddp", cluster, StrategyOptions()))


def test_a_subclass_of_our_optimizer_is_replayed_and_auto_asks_only_if_it_has_its_own_step(
    tmp_path, on_device
):
    recipe = table(model={"name": "mlp", "num_classes": 3, "hidden": []}, batch_size=10, max_steps=5)
    recipe["optimizer"] = {"name": f"{OWN}:DecayingLAMB", "lr": 0.05}
    assert run(tmp_path / "inherited", on_device(recipe))["cuda_graphs"]
    recipe["optimizer"] = {"name": f"{OWN}:CountingLAMB", "lr": 0.05}
    with pytest.warns(UserWarning, match="the optimizer .*CountingLAMB decides in Python"):
        assert not run(tmp_path / "own step", on_device(recipe, max_steps=1))["cuda_graphs"]
