"""What the strategies send and hold, and that neither 16-bit gathers nor groups of shards change the result."""

import pytest
import torch

from longstride.train.distributed.strategies.mesh import shard_groups
from longstride.train.recipe.keys import validate
from longstride.train.support.errors import TrainingError
from tests.train import helpers, varying
from tests.train.helpers import OWN, assert_same_weights, result, run, seen_by_rank, table, weights
from tests.train.test_pairs import OPTIMIZERS

VARYING = varying.__name__
SHARDING = ("zero2", "fsdp")
SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9}
BASE = table(epochs=1, micro_batch_size=2, optimizer=SGD, eval_every="none", small_blocks=True)
LAYERS, WIDTH, MICRO_BATCHES = 4, 16, 3
GPT = BASE | {
    "epochs": 2,
    "data": f"{VARYING}:tokens",
    "model": {"name": "gpt", "vocab_size": 300, "layers": LAYERS, "width": WIDTH, "heads": 2},
}


def in_one_process(out, recipe):
    run(out, {key: value for key, value in recipe.items() if key not in ("small_blocks", "large", "watch")})
    return out


def distance(first, second, start):
    """How far apart two runs have ended, as a share of how far the second run has moved from `start`."""
    first, second, start = (
        torch.cat([each.double().flatten() for each in weights(out).values()])
        for out in (first, second, start)
    )
    return ((first - second).norm() / (second - start).norm()).item()


def architecture(name):
    return BASE | {
        "data": {"name": f"{VARYING}:examples_for", "architecture": name},
        "model": {"name": f"{VARYING}:model_of", "architecture": name},
    }


# Two ranks, in 16 bits.

BFLOAT16 = {"precision": "bfloat16"}
# Autocast rounds all the matrices of these models, so nothing but the order of the sums differs from one process.
ROUNDED_ALIKE = {
    "batch norm": BASE | {"model": f"{OWN}:residual_net", "data": {"name": f"{OWN}:points", "train": 48}},
    "uncalled block": BASE | {"model": f"{VARYING}:Uncalled"},
    "torch's foreach": BASE
    | {"optimizer": SGD | {"name": "torch.optim:SGD", "foreach": True, "no_decay": []}},
    "timm's Lamb": BASE
    | {"model": f"{VARYING}:Net", "optimizer": {"name": "timm.optim:Lamb", "lr": 0.02, "max_grad_norm": 0.1}},
    "float32 product": BASE | {"model": f"{VARYING}:WithoutAutocast"},
    "float32 experts, too narrow for 16 bits": architecture("qwen2_moe"),
    "float32 product, large": BASE | {"model": f"{VARYING}:WithoutAutocast", "large": True},
}
# These also have embeddings, which are rounded only when they are gathered.
EMBEDDING = {
    "gpt": GPT | {"weight_average": 0.5, "activation_checkpointing": True},
    "compiled gpt": GPT | {"compile": True, "model": GPT["model"] | {"layers": 1, "logit_cap": 5}},
    "tied biases, large": architecture("bert") | {"large": True},
    "experts, large": architecture("mixtral") | {"large": True},
}
MANY = BASE | {
    "data": {"name": f"{VARYING}:identical_points", "count": 1200},
    "batch_size": 1200,
    "micro_batch_size": 1,
    "small_blocks": False,
}

# The vectors are sharded in float32, as they always were in release 0.2.0, and are whole in bfloat16.
SWITCHING = BASE | {"weight_average": 0.5}
SWITCHES = [{"max_steps": 1}, {"max_steps": 2} | BFLOAT16, {}]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    jobs = [
        (f"{name}-{strategy}", recipe | BFLOAT16 | {"strategy": strategy})
        for name, recipe in (ROUNDED_ALIKE | EMBEDDING).items()
        for strategy in SHARDING
    ]
    for strategy in ("ddp", *SHARDING):
        for dtype in ("float32", "bfloat16"):
            keys = {"strategy": strategy, "reduce_dtype": dtype, "watch": True}
            jobs.append((f"watched-{strategy}-{dtype}", GPT | BFLOAT16 | keys))
    jobs += [("switching", SWITCHING | {"strategy": "fsdp"} | keys) for keys in SWITCHES]
    jobs.append(("many-zero2", MANY | {"strategy": "zero2", "reduce_dtype": "bfloat16"}))
    jobs.append(("many-fsdp", MANY | {"strategy": "fsdp", "reduce_dtype": "bfloat16", "shard_size": 1}))
    helpers.run_on_ranks(2, root, jobs, preload=[helpers.BERT_MODULE, "timm.optim"])
    return root


def on_two_ranks(test):
    return pytest.mark.slow(pytest.mark.minimums(pytest.mark.xdist_group("sharding on two")(test)))


def distances_from_one_process(root, name, recipe):
    alone = in_one_process(root / name, recipe | {"compile": False})
    start = in_one_process(root / f"{name}-start", recipe | {"compile": False, "optimizer": SGD | {"lr": 0}})
    for strategy in SHARDING:
        assert seen_by_rank(root, f"{name}-{strategy}", 0)["error"] is None
    return [distance(root / f"{name}-{strategy}", alone, start) for strategy in SHARDING]


@on_two_ranks
@pytest.mark.parametrize("name", ROUNDED_ALIKE)
def test_weights_gathered_in_16_bits_give_the_update_of_autocast(two, name):
    recipe = ROUNDED_ALIKE[name] | BFLOAT16
    if name == "batch norm":
        # Only rank 0's running statistics are kept, so the parameters alone are compared.
        alone = weights(in_one_process(two / name, recipe))
        for strategy in SHARDING:
            for key, value in weights(two / f"{name}-{strategy}").items():
                assert "running" in key or "batches" in key or torch.allclose(value, alone[key], atol=1e-5)
    else:
        assert max(distances_from_one_process(two, name, recipe)) < 1e-4
    said = [
        each for each in seen_by_rank(two, f"{name}-fsdp", 0)["warnings"] if "gathered in float32" in each
    ]
    assert len(said) == name.startswith("float32")


@on_two_ranks
@pytest.mark.parametrize("name", EMBEDDING)
def test_language_models_in_16_bits_differ_from_one_process_only_by_rounding(two, name):
    assert max(distances_from_one_process(two, name, EMBEDDING[name] | BFLOAT16)) < 0.05
    assert result(two / f"{name}-fsdp")["loss"] == pytest.approx(result(two / name)["loss"], rel=5e-3)
    assert not [each for each in seen_by_rank(two, f"{name}-fsdp", 0)["warnings"] if "gather" in each]


@on_two_ranks
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_strategy_sends_each_weight_as_often_as_it_says_and_in_the_right_dtype(two, dtype):
    in_blocks, in_root, vectors = LAYERS * 12 * WIDTH**2, 2 * 300 * WIDTH, (2 * LAYERS + 1) * WIDTH

    def sent(strategy):
        totals = {}
        for kind, element, count in seen_by_rank(two, f"watched-{strategy}-{dtype}", 0)["collectives"]:
            if count >= vectors:
                totals[kind, element] = totals.get((kind, element), 0) + count
        return totals

    matrices = in_blocks + in_root
    assert sent("ddp") == {("all-reduce", dtype): matrices + vectors}
    assert sent("zero2") == {
        ("gather", "bfloat16"): matrices,
        ("scatter", dtype): matrices,
        ("all-reduce", "float32"): vectors,
    }
    assert sent("fsdp") == {
        ("gather", "bfloat16"): MICRO_BATCHES * (2 * in_blocks + in_root),
        ("scatter", dtype): MICRO_BATCHES * matrices,
        ("all-reduce", "float32"): vectors,
    }


@on_two_ranks
def test_a_sharded_run_resumes_in_another_precision(two):
    for keys in SWITCHES:
        alone = in_one_process(two / "switching-alone", SWITCHING | keys)
    assert result(two / "switching")["steps"] == 4
    assert_same_weights(two / "switching", alone, 1e-5)


@on_two_ranks
def test_after_a_forward_pass_only_fsdp_holds_no_whole_block(two):
    held = {
        name: seen_by_rank(two, f"watched-{name}-float32", 1)["whole_weights"] for name in ("ddp", *SHARDING)
    }
    assert held == {"ddp": LAYERS * 12 * WIDTH**2, "zero2": LAYERS * 12 * WIDTH**2, "fsdp": 0}


@on_two_ranks
@pytest.mark.parametrize("strategy", SHARDING)
def test_hundreds_of_micro_batches_are_added_in_float32_though_they_travel_in_bfloat16(two, strategy):
    recipe = MANY | {"micro_batch_size": None}
    start = in_one_process(two / "many-start", recipe | {"optimizer": SGD | {"lr": 0}})
    assert 0 < distance(two / f"many-{strategy}", in_one_process(two / "many", recipe), start) < 0.01


# Four ranks, in float32.

NET = BASE | {
    "epochs": 2,
    "batch_size": 16,
    "data": {"name": f"{OWN}:points", "train": 33},  # The last batch leaves three ranks without examples.
    "model": {"name": f"{VARYING}:Net", "width": 7, "unused": "always"},
    "weight_average": 0.5,
    "optimizer": {"name": "lamb", "lr": 0.02, "weight_decay": 0.01, "max_grad_norm": 0.5},
}
RECIPES = {
    "lamb": NET,
    "gpt": GPT | {"batch_size": 12, "micro_batch_size": 1},
    "coupled": NET | {"loss": f"{VARYING}:Contrastive"},
    "joined inside": architecture("clip") | {"micro_batch_size": 1},
    "large": NET | {"large": True},
}
ONLY_IN_GROUPS = {
    name: NET | {"optimizer": {"name": name, "weight_decay": 0.01} | options}
    for name, options in OPTIMIZERS.items()
}
# A scheduler has dealt the ranks to two nodes in turn.
DEALT = {
    str(rank): {"environment": {"LOCAL_RANK": str(rank // 2), "LOCAL_WORLD_SIZE": "2"}} for rank in range(4)
}
JOURNEY = [
    {"strategy": "zero2", "shard_size": 2},
    {"strategy": "fsdp"},
    {"strategy": "fsdp", "shard_size": 2, "sharded_checkpoints": False},
    {"strategy": "zero2", "shard_size": 1},
    {"strategy": "ddp"},
    {"strategy": "fsdp", "shard_size": 2},
]


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    root = tmp_path_factory.mktemp("four")
    jobs = [
        (f"{name}-{strategy}", recipe | {"strategy": strategy, "shard_size": 2})
        for name, recipe in RECIPES.items()
        for strategy in SHARDING
    ]
    for number, (name, recipe) in enumerate(ONLY_IN_GROUPS.items()):
        jobs.append((f"groups-{name}", recipe | {"strategy": SHARDING[number % 2], "shard_size": 2}))
    jobs += [
        ("journey", NET | {"epochs": 3, "max_steps": step} | keys)
        for step, keys in enumerate(JOURNEY, start=1)
    ]
    jobs += [
        ("dealt", ONLY_IN_GROUPS["muon"] | {"strategy": "fsdp", "shard_size": "node", "by_rank": DEALT}),
        ("watched", GPT | {"strategy": "fsdp", "shard_size": 2, "micro_batch_size": 1, "watch": True}),
        (
            "drifting",
            BASE | {"strategy": "zero2", "shard_size": 2, "optimizer": SGD | {"name": f"{VARYING}:Drifting"}},
        ),
        ("thirds", BASE | {"strategy": "zero2", "shard_size": 3}),
    ]
    helpers.run_on_ranks(
        4, root, jobs, preload=["transformers.models.clip.modeling_clip"], **helpers.CHECKED_COLLECTIVES
    )
    return root


def on_four_ranks(test):
    return pytest.mark.slow(pytest.mark.xdist_group("sharding on four")(test))


def assert_equals_one_process(root, name, recipe):
    assert seen_by_rank(root, name, 0)["error"] is None
    alone = in_one_process(root / f"{name}-alone", recipe)
    assert_same_weights(root / name, alone, 2e-5)
    assert result(root / name)["loss"] == pytest.approx(result(alone)["loss"], rel=1e-4)
    assert helpers.logged(root / name, "grad_norm") == pytest.approx(
        helpers.logged(alone, "grad_norm"), rel=1e-3, abs=1e-6
    )


@on_four_ranks
@pytest.mark.parametrize("strategy", SHARDING)
@pytest.mark.parametrize("name", RECIPES)
def test_two_groups_of_two_ranks_equal_one_process(four, name, strategy):
    assert_equals_one_process(four, f"{name}-{strategy}", RECIPES[name])


@on_four_ranks
@pytest.mark.parametrize("name", ONLY_IN_GROUPS)
def test_every_optimizer_works_in_groups(four, name):
    assert_equals_one_process(four, f"groups-{name}", ONLY_IN_GROUPS[name])


@on_four_ranks
def test_a_node_whose_ranks_are_not_neighbours_is_a_group(four):
    assert_equals_one_process(four, "dealt", ONLY_IN_GROUPS["muon"])


@on_four_ranks
def test_a_run_moves_through_every_layout_and_ends_in_one_process(four):
    assert result(four / "journey")["steps"] == len(JOURNEY)
    in_one_process(four / "journey", NET | {"epochs": 3})
    assert_equals_one_process(four, "journey", NET | {"epochs": 3})


@on_four_ranks
def test_the_groups_exchange_their_shards_once_in_an_update(four):
    size = sum(each.numel() for each in weights(four / "watched").values())
    sent = {"scatter": 0, "all-reduce": 0, "gather": 0}
    for kind, _, count in seen_by_rank(four, "watched", 0)["collectives"]:
        sent[kind] += count * (count > 100)
    assert (sent["scatter"], sent["all-reduce"]) == (MICRO_BATCHES * size, size // 2)


@on_four_ranks
def test_groups_that_drift_apart_or_do_not_fit_end_the_run(four):
    assert "differs from rank 1's after update 4" in seen_by_rank(four, "drifting", 0)["error"]
    assert "shard_size is 3, which does not divide the 4 ranks" in seen_by_rank(four, "thirds", 2)["error"]


def test_groups_lie_within_nodes():
    dealt = [("a", 0), ("b", 0), ("a", 1), ("b", 1), ("a", 2), ("b", 2), ("a", 3), ("b", 3)]
    assert shard_groups(dealt, "node") == shard_groups(dealt, 4) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert shard_groups(dealt, 2) == [[0, 2], [4, 6], [1, 3], [5, 7]]
    assert shard_groups(dealt, None) == shard_groups(dealt, 64) == [list(range(8))]
    assert shard_groups([("a", 0), ("a", 1)] * 2, "node") == [[0, 1], [2, 3]]
    with pytest.raises(TrainingError, match="one node has 3 and another has 4"):
        shard_groups(dealt[:-1], "node")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"shard_size": 2}, "shard_size needs a strategy that shards"),
        ({"strategy": "fsdp", "shard_size": "nodes"}, 'a whole number above 0, or "node"'),
        ({"reduce_dtype": "float16"}, "reduce_dtype"),
        ({"max_skipped_updates": -1}, "max_skipped_updates is -1"),
    ],
)
def test_bad_values_are_refused(keys, message):
    with pytest.raises(TrainingError, match=message):
        validate(table(**keys), "test")
