"""Every script in examples/ trains, and a run that is stopped and started again equals an unbroken run."""

import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import longstride as ls
from tests.processes import finish, finish_all, start, start_ranks
from tests.support import assert_near, assert_same, params_of
from tests.train.helpers import command, logged

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS, STOP = 24, 8
TESTED_APART = {"with_lightning_fsdp", "with_deepspeed", "with_pipeline", "with_torchtitan"}
IN_ONE_PROCESS = sorted({path.stem for path in EXAMPLES.glob("with_*.py")} - TESTED_APART)
# Inductor has a test of its own, in test_compile.py.
ARGUMENTS = {"with_compile": ["--compiler", "aot_eager"]}

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::ignite")


def reset_accelerate():
    """accelerate keeps its settings in its classes, from one run to the next."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def run_example(name, out, *arguments):
    """Run a script as `python` would, and record the optimizer's steps."""
    record = SimpleNamespace(lrs=[], first=None)

    @torch.compiler.disable
    def before_step(optimizer, *_):
        record.lrs.append([float(group["lr"]) for group in optimizer.param_groups])
        record.first = record.first or [param.detach().clone() for param in params_of(optimizer)]

    @torch.compiler.disable
    def after_step(optimizer, *_):
        record.optimizer = optimizer

    argv = [name, str(out), *ARGUMENTS.get(name, []), *map(str, arguments)]
    with (
        mock.patch.object(sys, "argv", argv),
        mock.patch.dict(os.environ),
        register_optimizer_step_pre_hook(before_step),
        register_optimizer_step_post_hook(after_step),
    ):
        try:
            record.names = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        finally:
            reset_accelerate()
            torch.compiler.reset()
    record.weights = params_of(record.optimizer)
    return record


@torch.no_grad()
def loss_of(names):
    model = names["model"].eval()
    device = next(model.parameters()).device
    if "inputs" not in names:
        batch = torch.utils.data.default_collate(names["data"])
        return model(**{key: value.to(device) for key, value in batch.items()}).loss
    outputs = getattr(model, "layers", model)(names["inputs"].to(device))
    return cross_entropy(outputs, names["targets"].to(device))


@pytest.mark.parametrize("name", IN_ONE_PROCESS)
def test_example_learns_and_resumes_exactly(name, tmp_path):
    whole = run_example(name, tmp_path / "whole")
    first_part = run_example(name, tmp_path / "broken", "--stop", STOP)
    rest = run_example(name, tmp_path / "broken")
    assert (len(first_part.lrs), len(rest.lrs)) == (STOP, STEPS - STOP)
    assert first_part.lrs + rest.lrs == whole.lrs
    assert len({lrs[0] for lrs in whole.lrs}) > STEPS // 2
    assert rest.optimizer.applied_updates == STEPS
    assert set(rest.optimizer.backends_used) <= {"numba", "triton"}
    assert_same(rest.weights, whole.weights)

    trained = loss_of(whole.names)
    for param, first in zip(whole.weights, whole.first, strict=True):
        param.data = first.to(param.device)
    assert trained < 0.8 * loss_of(whole.names)


def test_recomputing_activations_changes_no_bit(tmp_path):
    kept, recomputed = (
        run_example("with_activation_checkpointing", tmp_path / str(count), "--segments", count)
        for count in (1, 4)
    )
    assert_same(recomputed.weights, kept.weights)


def test_timms_factory_gives_the_same_run_with_its_own_lamb(tmp_path):
    import timm.optim

    ours = run_example("with_timm", tmp_path / "ours", "--stop", STOP)
    names = ours.names
    for param, first in zip(ours.weights, ours.first, strict=True):
        param.grad, param.data = param.data, first
    expected = [param.grad for param in ours.weights]
    theirs = timm.optim.create_optimizer_v2(
        names["model"], "lamb", lr=0.3, weight_decay=0.05, layer_decay=0.75
    )
    scheduler = names["CosineLRScheduler"](theirs, t_initial=STEPS, warmup_t=4, t_in_epochs=False)
    for step in range(STOP):
        scheduler.step_update(step)
        theirs.zero_grad()
        cross_entropy(names["model"](names["inputs"]), names["targets"]).backward()
        theirs.step()
    assert len({group["lr"] for group in theirs.param_groups}) > 2
    # The gradient of attention's key bias is pure rounding error, which Adam's division amplifies.
    pairs = [pair for pair in zip(expected, params_of(theirs), strict=True) if pair[0].ndim > 1]
    assert_near(*zip(*pairs, strict=True), 1e-3)


@pytest.mark.parametrize(("name", "kind"), [("lamb", ls.LAMB), ("lars", ls.LARS), ("larc", ls.LARC)])
def test_timms_factory_needs_no_learning_rate(name, kind):
    import timm.optim

    registry, model = timm.optim.OptimizerRegistry(), torch.nn.Linear(2, 2)
    registry.register(timm.optim.OptimInfo("ours", kind, defaults={"dialect": "timm"}))
    theirs = timm.optim.create_optimizer_v2(model, name)
    assert registry.create_optimizer(model, "ours").param_groups[0]["lr"] == theirs.param_groups[0]["lr"]


def test_trainer_builds_the_optimizer_and_its_own_scheduler_from_a_class(tmp_path):
    import timm.optim
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    def train(kind, **options):
        torch.manual_seed(0)
        data = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in torch.randint(1, 9, (32, 6))]
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        model = BertForSequenceClassification(BertConfig(vocab_size=9, **sizes))
        model.gradient_checkpointing_enable()
        settings = TrainingArguments(
            tmp_path, max_steps=6, warmup_steps=2, weight_decay=0.1, use_cpu=True, save_strategy="no"
        )
        try:
            Trainer(model, settings, train_dataset=data, optimizer_cls_and_kwargs=(kind, options)).train()
        finally:
            reset_accelerate()
        return [param for param in model.parameters() if param.ndim > 1]

    with mock.patch.dict(os.environ):
        assert_near(train(ls.LAMB, lr=0.05, dialect="timm"), train(timm.optim.Lamb, lr=0.05), 1e-4)


@pytest.mark.slow
def test_lightning_with_fsdp2_on_two_ranks_resumes_and_equals_one_plain_process(tmp_path):
    for arguments in (["--stop", str(STOP)], []):
        output = finish(start(EXAMPLES / "with_lightning_fsdp.py", tmp_path, *arguments, cwd=tmp_path))
    assert "Restoring states" in output
    assert len(list((tmp_path / "last.ckpt").glob("*.distcp"))) == 2

    torch.manual_seed(0)
    inputs = torch.randn(256, 16)
    targets, nn = inputs[:, :4].argmax(1), torch.nn
    model = nn.Sequential(nn.Linear(16, 33), nn.LayerNorm(33), nn.ReLU(), nn.Linear(33, 4))
    lr = ls.schedules.warmup(ls.schedules.cosine(0.1, 0.0, steps=STEPS - 4), steps=4)
    optimizer = ls.LAMB(ls.param_groups(model), lr=lr, weight_decay=0.01, max_grad_norm=0.5)
    for epoch in range(STEPS // 4):
        # The sampler that Lightning adds shuffles, and the ranks take turns along its order.
        sampler = torch.utils.data.DistributedSampler(inputs, num_replicas=1, rank=0)
        sampler.set_epoch(epoch)
        for batch in torch.tensor(list(sampler)).split(64):
            optimizer.zero_grad()
            cross_entropy(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()
    assert_near(torch.load(tmp_path / "weights.pt").values(), model.parameters(), 1e-4)


def muon_in_a_plain_loop(max_norm):
    torch.manual_seed(0)
    inputs, nn = torch.randn(256, 16), torch.nn
    model = nn.Sequential(nn.Linear(16, 33), nn.ReLU(), nn.Linear(33, 21), nn.ReLU(), nn.Linear(21, 4))
    lr = ls.schedules.warmup(ls.schedules.cosine(0.05, 0.0, steps=STEPS - 4), steps=4)
    optimizer = ls.Muon(ls.muon_groups(model), lr=lr, weight_decay=0.01, ns_dtype="float32")
    for _ in range(STEPS):
        optimizer.zero_grad()
        cross_entropy(model(inputs), inputs[:, :4].argmax(1)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return model.parameters()


def stop_and_resume_on_two_ranks(name, out, before=""):
    """Muon is made to iterate in float32. Some processors would take 16 bits, which magnify the ranks' rounding."""
    code = f"""{before}
import functools, runpy, time, longstride as ls
ls.Muon = functools.partial(ls.Muon, ns_dtype="float32")
runpy.run_path({str(EXAMPLES / name)!r}, run_name="__main__")
time.sleep(0.1)"""
    for arguments in (["--stop", STOP], []):
        output = "".join(finish_all(start_ranks(2, "-c", code, out, *arguments, CUDA_VISIBLE_DEVICES="")))
    assert f"update {STOP}:" not in output
    assert f"update {STOP + 1}:" in output


@pytest.mark.slow
def test_deepspeed_on_two_ranks_resumes_and_equals_one_plain_process(tmp_path):
    without_building = "import deepspeed; deepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False"
    stop_and_resume_on_two_ranks("with_deepspeed.py", tmp_path, without_building)
    assert_near(torch.load(tmp_path / "weights.pt").values(), muon_in_a_plain_loop(1.0), 1e-4)


@pytest.mark.slow
def test_a_pipeline_on_two_ranks_resumes_and_equals_one_plain_process(tmp_path):
    stop_and_resume_on_two_ranks("with_pipeline.py", tmp_path)
    stages = [torch.load(tmp_path / f"stage-{rank}.pt")["model"] for rank in range(2)]
    assert_near((stages[0] | stages[1]).values(), muon_in_a_plain_loop(0.25), 1e-4)


@pytest.mark.slow
@pytest.mark.skipif(find_spec("torchtitan") is None, reason="needs torchtitan, which the Makefile installs")
def test_torchtitans_container_learns_and_resumes_exactly(tmp_path):
    """Importing torchtitan patches torch, so the example gets a process of its own."""

    def trained(out, *arguments):
        output = finish(start(EXAMPLES / "with_torchtitan.py", out, *arguments))
        dcp_to_torch_save(out, out / "whole.pt")
        losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("update ")]
        return losses, torch.load(out / "whole.pt")

    losses, whole = trained(tmp_path / "whole")
    first_losses, _ = trained(tmp_path / "broken", "--stop", STOP)
    later_losses, resumed = trained(tmp_path / "broken")
    assert first_losses + later_losses == losses
    assert losses[-1] < 0.8 * losses[0]
    assert_same(resumed["model"].values(), whole["model"].values())
    optimizers = resumed["optimizers"]
    assert optimizers["param_groups.layers.2.weight.optimizer"] == "Muon"
    assert (
        optimizers["param_groups.layers.2.weight.applied_updates"]
        == optimizers["state.output.bias.step"]
        == STEPS
    )


@pytest.mark.slow
def test_the_tracker_sends_a_runs_metrics_to_mlflow(tmp_path, monkeypatch):
    settings = {
        "TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "ALLOW_FILE_STORE": "true",
        "DISABLE_TELEMETRY": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"MLFLOW_{name}", value)
    command(
        "train",
        "digits",
        "--set=log=examples/to_mlflow.py:log",
        "--set=max_steps=12",
        "--out",
        tmp_path / "out",
    )

    from mlflow import MlflowClient

    (run,) = (client := MlflowClient()).search_runs(["0"])
    assert run.info.status == "FINISHED"
    for key in ("batch_loss", "accuracy"):
        sent = {each.step: each.value for each in client.get_metric_history(run.info.run_id, key)}
        assert sent == logged(tmp_path / "out", key) != {}
