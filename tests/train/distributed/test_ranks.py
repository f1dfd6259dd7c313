"""Real ranks over gloo on loopback. Starting them is what takes the time, so the tests share runs."""

import shutil
import signal
import time

import pytest
import torch

from longstride.train.main import train
from longstride.train.recipe.file import load_recipe
from longstride.train.recipe.keys import validate
from tests.train import own
from tests.train.helpers import (
    OWN,
    assert_same_weights,
    checkpoints,
    command,
    finish,
    free_port,
    logged,
    random_table,
    result,
    run,
    run_on_ranks,
    seen_by_rank,
    start,
    table,
    torchrun_node,
    write_recipe,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]

FSDP = {"strategy": "fsdp"}
DIGITS = load_recipe("digits", ["device=cpu", "epochs=2"]).model_dump()
NORMED = {"name": f"{OWN}:net", "batch_norm": True}
# SGD, since LAMB would hide a gradient of the wrong size. The last batch has 1 example.
PLAIN = table(data={"name": f"{OWN}:points", "train": 37}, optimizer={"name": "sgd", "lr": 0.5})
SPLIT = table(micro_batch_size=3)
FEW = table(data={"name": f"{OWN}:points", "train": 48, "test": 3}, model=NORMED)
# The last batch has 2 examples.
SYNCED = table(data={"name": f"{OWN}:points", "train": 38}, model=NORMED, sync_batch_norm=True)
TIMM = table(model={"name": f"{OWN}:timm_net"}, sync_batch_norm=True, optimizer=PLAIN["optimizer"])
RANDOM = random_table(batch_size=24, epochs=4, micro_batch_size=4)
RANDOM["model"] = RANDOM["model"] | {"width": 333}
LONG = RANDOM | {"epochs": 15}
TROUBLED = table(loss={"name": f"{OWN}:troubled_loss"})
MOVED = table(data={"name": f"{OWN}:noisy_points"}, weight_average=0.5)
DECAYED = MOVED["optimizer"] | {"no_decay": [], "weight_decay": 0.2}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def one(root):
    jobs = {"plain": PLAIN, "split": SPLIT, "synced": SYNCED, "moved": MOVED}
    for name, recipe in (jobs | {"digits": DIGITS, "timm": TIMM}).items():
        run(root / "1" / name, recipe)
    return root / "1"


@pytest.fixture(scope="module")
def two(root):
    full = root / "2" / "full" / "checkpoints" / "step-00000008.pt.partial"
    overflow = {"precision": "float16", "environment": {"TROUBLE": "overflow 1 3"}}
    jobs = [
        ("digits", DIGITS),
        ("plain", PLAIN),
        ("plain-fsdp", PLAIN | FSDP),
        ("split", SPLIT),
        ("synced", SYNCED),
        ("moved-ddp", MOVED | {"max_steps": 5}),
        ("moved-fsdp", MOVED | FSDP | {"max_steps": 5}),
        ("timm", TIMM),
        ("long", LONG),
        ("nan", TROUBLED | {"environment": {"TROUBLE": "nan 1 6"}}),
        ("full", TROUBLED | {"environment": {"TROUBLE": "full 0 6", "FULL_FILE": str(full)}}),
        ("term", TROUBLED | {"environment": {"TROUBLE": "SIGTERM 1 6"}}),
        ("overflow-ddp", TROUBLED | overflow),
        ("overflow-fsdp", TROUBLED | overflow | FSDP),
        ("no-data", table(by_rank={"1": {"data": {"name": "text", "path": str(root / "absent")}}})),
        ("other-seed", table(by_rank={"1": {"seed": 1}})),
    ]
    outputs = run_on_ranks(2, root / "2", jobs, preload=["timm.layers"])
    (root / "2" / "rank1.txt").write_text(outputs[1])
    return root / "2"


@pytest.fixture(scope="module")
def three(root, two):
    for name in ("moved-ddp", "moved-fsdp"):
        shutil.copytree(two / name, root / "3" / name)
    jobs = [
        ("digits", DIGITS),
        ("plain", PLAIN),
        ("plain-fsdp", PLAIN | FSDP),
        ("synced", SYNCED),
        ("synced-fsdp", SYNCED | FSDP),
        ("moved-ddp", MOVED | FSDP),
        ("moved-fsdp", MOVED),
        ("branched", MOVED | FSDP | {"epochs": 4, "optimizer": DECAYED, "from": str(two / "moved-ddp")}),
    ]
    for strategy in ("ddp", "fsdp"):
        recipe = RANDOM | {"strategy": strategy}
        jobs += [(f"unbroken-{strategy}", recipe), (f"resumed-{strategy}", recipe | {"max_steps": 5})]
        jobs += [(f"resumed-{strategy}", recipe | {"workers": 2})]
    run_on_ranks(3, root / "3", jobs)
    return root / "3"


@pytest.fixture(scope="module")
def four(root):
    run_on_ranks(4, root / "4", [("split", SPLIT), ("few-ddp", FEW), ("few-fsdp", FEW | FSDP)])
    return root / "4"


def assert_same_result(first, second):
    first, second = result(first), result(second)
    assert (first["steps"], first["examples"]) == (second["steps"], second["examples"])
    assert first["loss"] == pytest.approx(second["loss"], abs=1e-3)


def test_digits_gives_the_same_result_on_1_2_and_3_ranks(one, two, three):
    for world_size, folder in enumerate((one, two, three), start=1):
        assert_same_result(folder / "digits", one / "digits")
        assert result(folder / "digits")["world_size"] == world_size


def test_two_torchrun_nodes_give_the_same_result_and_only_the_first_writes(one, tmp_path):
    port, nodes = free_port(), [tmp_path / "node0", tmp_path / "node1"]
    arguments = "-m", "longstride", "train", "digits", "--set", "device=cpu", "--set", "epochs=2"
    processes = []
    for number, folder in enumerate(nodes):
        folder.mkdir()
        processes.append(torchrun_node(number, 2, 1, port, *arguments, cwd=folder))
    first, second = map(finish, processes)

    (out,) = (nodes[0] / "runs").glob("digits-*-n2")
    assert_same_result(out, one / "digits")
    assert not list(nodes[1].iterdir())
    assert "rank 0 of world size 2 on cpu over gloo" in first
    assert "rank 1 of world size 2 on cpu over gloo" in second
    assert f"torch {torch.__version__}" in second
    assert "accuracy" in first
    assert "accuracy" not in second


@pytest.mark.parametrize("name", ["plain", "plain-fsdp"])
def test_ranks_give_the_whole_batchs_gradient_and_loss_even_with_fewer_examples(one, two, three, name):
    for folder in (two, three):
        assert_same_weights(folder / name, one / "plain", 1e-5)
        assert logged(folder / name, "batch_loss") == pytest.approx(logged(one / "plain", "batch_loss"), 1e-4)


def test_the_warm_up_is_the_same_as_1x4_2x2_and_4x1_micro_batches(one, two, four):
    for folder in (two, four):
        assert logged(folder / "split", "lr") == logged(one / "split", "lr")
        assert_same_weights(folder / "split", one / "split", 1e-5)


def test_21_examples_are_each_counted_once_on_1_2_and_4_ranks(one, two, four):
    for folder in (one, two, four):
        assert set(logged(folder / "split", "examples").values()) == {21}
        assert logged(folder / "split", "accuracy") == logged(one / "split", "accuracy")


@pytest.mark.parametrize("name", ["few-ddp", "few-fsdp"])
def test_3_examples_on_4_ranks_with_batch_norm_give_the_metric_of_the_saved_weights(four, name):
    net = own.net(batch_norm=True).eval()
    net.load_state_dict(torch.load(four / name / "weights.pt"))
    inputs, targets = own.points(test=3)[1].tensors
    assert result(four / name)["examples"] == 3
    loss = torch.nn.functional.cross_entropy(net(inputs), targets).item()
    assert result(four / name)["loss"] == pytest.approx(loss, 1e-5)


def test_gradients_are_reduced_once_per_update(two):
    assert seen_by_rank(two, "split", 0)["reductions"] == result(two / "split")["steps"]


def test_replicas_are_bit_identical_after_many_lamb_updates(three):
    (digest,) = {seen_by_rank(three, "digits", rank)["digest"] for rank in range(3)}
    assert digest is not None


def test_other_ranks_print_nothing(two):
    lines = (two / "rank1.txt").read_text().splitlines()
    assert [line for line in lines if not line.startswith("[Gloo]")] == []  # That line is torch 2.9's.


def test_synchronised_batch_norm_equals_one_process(one, two, three):
    for out in (two / "synced", three / "synced", three / "synced-fsdp"):
        assert_same_weights(out, one / "synced", 1e-4)
    assert_same_weights(two / "timm", one / "timm", 1e-4)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_resumed_run_on_3_ranks_equals_the_unbroken_one_bit_for_bit(three, strategy):
    assert seen_by_rank(three, f"resumed-{strategy}", 0)["error"] is None
    assert_same_weights(three / f"resumed-{strategy}", three / f"unbroken-{strategy}")


@pytest.mark.parametrize("name", ["moved-ddp", "moved-fsdp"])
def test_saved_on_2_ranks_it_continues_on_1_and_on_3_with_the_same_learning_rates_and_data(
    one, two, three, tmp_path, name
):
    run(alone := shutil.copytree(two / name, tmp_path / name), MOVED)
    for out in (alone, three / name):
        assert logged(out, "lr") == logged(one / "moved", "lr")
        assert logged(out, "batch_loss") == pytest.approx(logged(one / "moved", "batch_loss"), 1e-4)
        assert_same_weights(out, one / "moved", 1e-5)


def test_a_new_run_with_other_groups_goes_on_from_2_ranks_on_3_as_in_one_process(two, three, tmp_path):
    recipe = validate(MOVED | {"epochs": 4, "optimizer": DECAYED}, "")
    train(recipe, tmp_path, show_progress=False, origin=two / "moved-ddp")
    assert_same_weights(three / "branched", tmp_path, 1e-5)


@pytest.mark.parametrize(
    ("name", "cause", "last"),
    [
        ("nan", "The loss is nan at update 6", 4),
        ("full", "No space left on device", 4),
        ("term", "Stopped by SIGTERM after update 6", 6),
    ],
)
def test_an_accident_on_one_rank_ends_all_with_the_cause_and_a_whole_checkpoint(two, name, cause, last):
    for rank in range(2):
        assert cause in seen_by_rank(two, name, rank)["error"]
    assert checkpoints(two / name)[-1] == f"step-{last:08d}.pt"
    assert run(two / name, TROUBLED)["steps"] == 12


@pytest.mark.parametrize(
    ("name", "cause"), [("no-data", "There are no .txt, Parquet"), ("other-seed", "differ in seed")]
)
def test_bad_input_on_one_rank_ends_all_with_the_cause(two, name, cause):
    for rank in range(2):
        assert cause in seen_by_rank(two, name, rank)["error"]
    assert not (two / name).exists()


def test_an_overflow_on_one_rank_skips_the_update_on_all(two):
    assert result(two / "overflow-ddp")["skipped_updates"] == 1
    assert_same_weights(two / "overflow-ddp", two / "overflow-fsdp", 1e-3)


def test_nproc_survives_a_dead_rank_a_stopped_launcher_and_a_killed_one(two, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.toml", LONG | {"workers": 2})
    out = tmp_path / "broken"
    arguments = "train", recipe, "--out", out, "--nproc", 2

    output = command(*arguments, status=1, TROUBLE="SIGKILL 1 20")
    assert output.endswith("Error: Rank 1 was killed by SIGKILL.\n")
    assert "Traceback" not in output

    output = command(*arguments, status=128 + signal.SIGTERM, TROUBLE="launcher 0 5")
    assert output.count("Stopped by SIGTERM after update") == 1

    # Its ranks must not train on as orphans, holding the folder.
    process, before = start("-m", "longstride", *arguments), checkpoints(out)
    while process.poll() is None and checkpoints(out) == before:
        time.sleep(0.01)
    process.kill()
    finish(process, status=-signal.SIGKILL)
    assert not (out / "result.json").exists()

    command(*arguments)
    assert_same_weights(out, two / "long")


def test_when_a_rank_on_another_node_fails_this_one_ends_with_its_cause(tmp_path):
    recipe, port = write_recipe(tmp_path / "recipe.toml", TROUBLED), free_port()
    arguments = "-m", "longstride", "train", recipe, "--out", tmp_path / "out"
    processes = [torchrun_node(node, 2, 1, port, *arguments, TROUBLE="raise 1 6") for node in range(2)]
    first, second = (finish(process, status=1) for process in processes)
    assert "Error: Rank 1 failed: RuntimeError: the user's code broke" in first
    assert "own.py" in second
    assert checkpoints(tmp_path / "out")[-1] == "step-00000004.pt"
