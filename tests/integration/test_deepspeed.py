"""Under the real DeepSpeed, on CPU ranks, a run either equals that of one process or is refused."""

import warnings
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import longstride as ls
from tests.integration.under_deepspeed import (
    KINDS,
    LAYOUTS,
    STEPS,
    Model,
    assert_equals,
    built,
    deepspeed,
    engine_of,
    saved,
    train,
    train_alone,
    weights_of,
)
from tests.ranks import folder, from_all_ranks, on_ranks
from tests.support import assert_near, assert_same

pytestmark = pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs DeepSpeed")
WITH_WHOLE_TENSORS = ("LARS", "LARC", "LAMB", "NovoGrad", "Muon", "MyLAMB", "Awkward")


def on_cpu_ranks(*worlds, **options):
    return on_ranks(*worlds, devices=["cpu"], **options)


def check_resumed_run(name, layout, limit=1e-4, **options):
    place = saved(train(engine_of(*built(name, **options), layout), range(2)))
    model, optimizer = built(name, **options)
    (engine := engine_of(model, optimizer, layout)).load_checkpoint(place)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="longstride")
        train(engine, range(2, STEPS))
    assert_equals(engine, train_alone(*built(name, **options)), f"{name} with {layout}", limit)
    assert optimizer.applied_updates == STEPS
    return optimizer


@on_cpu_ranks(2, 3)
def test_every_optimizer_resumes_and_equals_one_process():
    """Each rule that needs whole tensors meets each layout. The other rules take turns."""
    for index, name in enumerate(KINDS):
        layouts = list(LAYOUTS.values())
        for layout in (
            layouts if name in WITH_WHOLE_TENSORS else [layouts[(index + dist.get_world_size()) % 4]]
        ):
            assert check_resumed_run(name, layout).backends_used == ("numba",)


@on_cpu_ranks(1)
def test_a_single_rank_has_whole_tensors():
    for name, layout in (("Muon", "stage 2"), ("Muon", "stage 3"), ("NovoGrad", "bfloat16 optimizer")):
        check_resumed_run(name, LAYOUTS[layout])


@on_cpu_ranks(3)
def test_tensors_that_are_reordered_padded_or_in_16_bits_are_found():
    for layout in (
        {"stage": 2, "round_robin_gradients": True},
        {"stage": 2, "parameter_alignment": True, "bf16": {"enabled": True}},
        {"stage": 3, "bf16": {"enabled": True}},
        {"stage": 1, "fp16": {"enabled": True, "loss_scale": 8}},
    ):
        check_resumed_run("Muon", layout)


@on_cpu_ranks(3)
def test_a_rank_that_holds_only_padding_keeps_up():
    def tiny():
        (model := Model()).requires_grad_(False).single.requires_grad_()
        return model, ls.NovoGrad([model.single], lr=0.02)

    for layout in (LAYOUTS["stage 2"], LAYOUTS["stage 3"]):
        place = saved(train(engine_of(*tiny(), layout), range(2)))
        (engine := engine_of(*tiny(), layout)).load_checkpoint(place)
        assert_equals(train(engine, range(2, STEPS)), train_alone(*tiny()))
        assert [state["step"] for state in engine.basic_optimizer.state.values()] == [STEPS]


@on_cpu_ranks(2)
def test_other_back_ends_and_state_in_fewer_bits():
    for backend in ("portable", "triton"):
        assert check_resumed_run("LAMB", LAYOUTS["stage 2"], backend=backend).backends_used == (backend,)
    # Partitions round with other random bits than whole tensors do.
    for name, state_dtype, key in (("LAMB", "bfloat16", "exp_avg"), ("AdamW", "int8", "exp_avg_codes")):
        optimizer = check_resumed_run(name, LAYOUTS["stage 2"], 0.05, state_dtype=state_dtype, width=11_000)
        assert optimizer.state[optimizer.param_groups[0]["params"][0]][key].itemsize < 4


@on_cpu_ranks(2)
def test_stage_0_keeps_whole_tensors_and_its_dummy_step_counts_for_nothing():
    check_resumed_run("LAMB", {"stage": 0}, max_grad_norm=0.5)
    check_resumed_run("Muon", {"stage": 0, "bf16": {"enabled": True}}, 0.2)


@on_cpu_ranks(2)
def test_a_scheduler_follows_updates_and_an_overflow_is_none():
    layout = LAYOUTS["stage 3"] | {"fp16": {"enabled": True, "initial_scale_power": 4}}
    for kind in (ls.LAMB, torch.optim.AdamW):

        def parts(kind=kind):
            optimizer = kind((model := Model()).parameters(), lr=0.02)
            return (
                model,
                optimizer,
                ls.Scheduler(optimizer, ls.schedules.linear(0.02, 0.0, steps=STEPS), follow_updates=True),
            )

        model, optimizer, scheduler = parts()
        engine = train(engine_of(model, optimizer, layout, scheduler), range(2))
        train(train(engine, [2], factor=torch.inf), range(2, STEPS))
        assert (engine.skipped_steps, optimizer.param_groups[0]["applied_updates"]) == (1, STEPS)
        model, optimizer, scheduler = parts()
        assert_equals(engine, train_alone(model, optimizer, scheduler=scheduler), kind.__name__)


@on_cpu_ranks(2)
def test_a_run_follows_changed_options_and_moved_state():
    runs = [built("LAMB", adapt=False), built("LAMB", adapt=False)]
    engine = engine_of(*runs[0], LAYOUTS["stage 2"])
    for step in range(STEPS):
        train(engine, [step])
        train_alone(*runs[1], [step])
        for group in (*runs[0][1].param_groups, *runs[1][1].param_groups):
            group.update(adapt=True, weight_decay=0.1 * step)
        for flat, state in runs[0][1].state.items():  # This is what offload_states and reload_states do.
            flat.data, state["exp_avg"] = flat.data.clone(), state["exp_avg"].clone()
    assert_equals(engine, runs[1][0])


@on_cpu_ranks(2)
def test_stats_and_deepspeeds_own_views_of_the_state_are_by_tensor():
    alone = built("LAMB")
    train_alone(*alone)
    for layout in ("stage 2", "stage 3"):
        model, optimizer = built("LAMB")
        train(engine_of(model, optimizer, LAYOUTS[layout]), range(STEPS))
        measured = {name: each for name, each in optimizer.stats().items() if each.trust_ratio is not None}
        assert measured == {name: pytest.approx(alone[1].stats()[name], rel=1e-4) for name in measured}
        # A rank measures the tensors of which it holds a part.
        assert set().union(*from_all_ranks(set(measured))) == alone[1].stats().keys() - {"frozen"}
        average = deepspeed().utils.safe_get_full_optimizer_state(model.wide, "exp_avg")
        assert_near([average], [alone[1].state[alone[0].wide]["exp_avg"]], 1e-5)


@on_cpu_ranks(2)
def test_the_number_of_collectives_does_not_grow_with_the_tensors():
    def collectives_in_a_step(kind, stage, tensors):
        model = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(tensors)))
        optimizer = kind(model.parameters(), lr=0.01)
        engine = engine_of(model, optimizer, {"stage": stage})
        # The profiler sees every collective, whichever function starts it.
        with torch.profiler.profile() as profile:
            for _ in range(2):
                engine.backward(engine(torch.ones(1, 5)).sum())
                engine.step()
        steps = [event for event in profile.events() if event.name.startswith("Optimizer.step#")]
        return [sum(each.name.startswith("c10d::") for each in step.cpu_children) for step in steps]

    for stage in (2, 3):
        for kind, expected in ((ls.AdamW, 0), (ls.LAMB, 1), (ls.Muon, 3)):
            counts = [collectives_in_a_step(kind, stage, tensors) for tensors in (3, 30)]
            assert counts == [[expected] * 2] * 2, (kind, counts)


def universal(name):
    return folder() / f"universal-{name}"


@on_cpu_ranks(2)
def test_a_checkpoint_converts_to_a_universal_checkpoint():
    from deepspeed.checkpoint import ds_to_universal

    for name in ("LAMB", "Adam"):
        train(engine_of(*built(name), LAYOUTS["stage 2"]), range(2)).save_checkpoint(universal(name), "own")
        if dist.get_rank() == 0:
            arguments = [
                "",
                "--input_folder",
                universal(name) / "own",
                "--output_folder",
                universal(name) / "any",
            ]
            arguments += ["--inject_missing_state", "--num_extract_workers", 1, "--num_merge_workers", 1]
            with mock.patch("sys.argv", list(map(str, arguments))):
                ds_to_universal.main(ds_to_universal.parse_arguments())
        dist.barrier()


@on_cpu_ranks(3, after=2)
def test_a_universal_checkpoint_resumes_on_more_ranks_unless_it_has_lost_state():
    def resumed(name):
        engine = engine_of(*built(name), LAYOUTS["stage 2"] | {"checkpoint": {"load_universal": True}})
        engine.load_checkpoint(universal(name), "any")
        return train(engine, range(2, STEPS))

    assert_equals(resumed("LAMB"), train_alone(*built("LAMB")))
    with pytest.raises(ValueError, match=r"lacks \['max_exp_avg_sq'\]. A universal checkpoint"):
        resumed("Adam")


@on_cpu_ranks(2)
def test_what_cannot_be_right_is_refused_before_any_group_has_changed():
    def refused(message, layout, name="LAMB", tamper=lambda engine: None, **options):
        model, optimizer = built(name, **options)
        engine = engine_of(model, optimizer, LAYOUTS["stage 2"] | layout)
        tamper(engine)
        flats = [flat for group in optimizer.param_groups for flat in group["params"]]
        before = [tensor.clone() for tensor in (*flats, *weights_of(engine).values())]
        with pytest.raises(ValueError, match=message):
            train(engine, [0])
        assert_same([*flats, *weights_of(engine).values()], before)
        assert not any("step" in state for state in optimizer.state.values())

    for stage in (1, 3):
        refused("set gradient_clipping in DeepSpeed's config", {"stage": stage}, "SGD", max_grad_norm=0.5)
        refused(
            "Remove offload_optimizer",
            {"stage": stage, "offload_optimizer": {"device": "cpu", "pin_memory": False}},
        )
    refused("Remove elastic_checkpoint", {"elastic_checkpoint": True})
    refused("use_muon=True", {"optimizer": {"type": "muon", "params": {}}}, "Muon")
    refused(
        "8-bit state", {}, tamper=lambda engine: engine.optimizer.param_groups[-1].update(state_dtype="int8")
    )

    def move_a_tensor(engine):
        engine.module.gain.data = engine.module.gain.data.clone()

    refused(r"layout of DeepSpeed 0\.\d+.*gain does not lie in", {}, tamper=move_a_tensor)
    refused(
        "layout of DeepSpeed.*param_names",
        {},
        tamper=lambda engine: vars(engine.optimizer).pop("param_names"),
    )
    for stage in (2, 3):
        with pytest.raises(ValueError, match="NoiseScale cannot measure"):
            ls.NoiseScale(engine_of(*built("SGD"), {"stage": stage}))


@on_cpu_ranks(2)
def test_an_elementwise_optimizer_needs_no_boundaries():
    check_resumed_run("AdamW", {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": False}})
    engine = engine_of(*built("AdamW"), LAYOUTS["stage 2"])
    del engine.optimizer.param_names
    assert_equals(train(engine, range(STEPS)), train_alone(*built("AdamW")))


def layers():
    torch.manual_seed(0)
    return [nn.Linear(6, 7), nn.LayerNorm(7), nn.Linear(7, 9), nn.Linear(9, 8), nn.Tanh(), nn.Linear(8, 3)]


def routing(groups):
    return {
        name: (group.get("rule"), group.get("weight_decay"))
        for group in groups
        for name in group["param_names"]
    }


@on_cpu_ranks(2)
def test_groups_are_the_same_for_a_model_that_zero_init_has_emptied():
    with deepspeed().zero.Init(dtype=torch.float32):
        emptied = nn.Sequential(nn.Embedding(5, 6), *layers())
    whole = nn.Sequential(nn.Embedding(5, 6), *layers())
    for make in (
        ls.muon_groups,
        lambda model: ls.param_groups(model, no_decay=lambda _, param: param.ndim < 2),
    ):
        assert routing(make(emptied)) == routing(make(whole))
    assert len(ls.Muon(ls.muon_groups(emptied)).param_groups[0]["params"]) == 3
    assert {param.shape for param in emptied.parameters()} == {(0,)}


def check_pipeline_engine(make_optimizer, zero_stage, **for_stages):
    """One update on two stages equals that of the whole model."""
    batch, loss_of = (torch.eye(4, 6), torch.ones(4, 3)), nn.functional.mse_loss
    whole = nn.Sequential(*layers())
    loss_of(whole(batch[0]), batch[1]).backward()
    (alone := make_optimizer(whole)).step()
    stage = deepspeed().pipe.PipelineModule(layers(), 2, loss_fn=loss_of, partition_method="uniform")
    optimizer = make_optimizer(stage, **for_stages)
    engine_of(stage, optimizer, {"stage": zero_stage}).train_batch(iter([batch]))
    assert_near(stage.parameters(), [whole.get_parameter(name) for name, _ in stage.named_parameters()], 1e-5)
    assert optimizer.grad_norm == pytest.approx(alone.grad_norm)


@on_cpu_ranks(2)
def test_a_stage_of_the_pipeline_engine_has_no_false_head_and_needs_norm_group():
    def muon(model, **options):
        return ls.Muon(ls.muon_groups(model), lr=0.02, ns_dtype="float32", max_grad_norm=0.1, **options)

    check_pipeline_engine(muon, 0, norm_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="one stage of a pipeline"):
        check_pipeline_engine(muon, 0)


@on_cpu_ranks(2)
def test_zero_within_the_pipeline_engine_unless_tensors_are_split_further():
    def muon(model):
        """Each stage has two groups, as the manual advises."""
        groups = ls.muon_groups(model, no_decay=["bias", "norm", "embedding", "output"])
        return ls.Muon(groups, lr=0.02, ns_dtype="float32")

    check_pipeline_engine(muon, 1)
    # With this mark, Megatron and DeepSpeed's AutoTP say that other ranks hold the rest of a tensor.
    with (
        mock.patch.object(nn.Parameter, "tensor_model_parallel", True, create=True),
        pytest.raises(ValueError, match="Tensor or expert parallelism has split"),
    ):
        check_pipeline_engine(muon, 1)
