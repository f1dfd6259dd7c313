"""The trainer on GPUs over NCCL, and on XLA."""

from importlib.util import find_spec

import pytest
import torch

from tests.train import own
from tests.train.helpers import (
    OWN,
    assert_same_weights,
    command,
    finish,
    free_port,
    logged,
    random_table,
    result,
    run,
    table,
    torchrun_node,
    write_recipe,
)

if find_spec("torch_xla"):
    import torch_xla

    # Autograd counts the devices at a process's first backward pass, and XLA's must exist by then.
    torch_xla.device()

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
EXACT = {"device": "cuda", "precision": "float32"}


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "float32", "bfloat16", "float16"])
def test_digits_trains_on_a_gpu(tmp_path, precision):
    command("train", "digits", "--out", tmp_path, "--set", f"precision={precision}", "--set", "workers=2")
    outcome = result(tmp_path)
    assert (outcome["device"], outcome["backend"]) == ("cuda", "triton")
    assert outcome["accuracy"] >= 0.97


@pytest.mark.gpu
def test_a_run_resumes_on_a_gpu_and_moves_to_the_cpu(tmp_path):
    run(tmp_path / "unbroken", random_table(**EXACT))
    run(tmp_path / "resumed", random_table(**EXACT, max_steps=5))
    run(tmp_path / "resumed", random_table(**EXACT))
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken", 1e-6)
    run(tmp_path / "cpu", table())
    run(tmp_path / "moved", table(**EXACT, max_steps=5))
    run(tmp_path / "moved", table())
    assert_same_weights(tmp_path / "moved", tmp_path / "cpu", 1e-4)


@pytest.mark.gpu
@two_gpus
@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("strategy", ["ddp", "zero2", "fsdp"])
def test_two_gpus_over_nccl_train_and_resume_as_one_does(tmp_path, strategy, nodes):
    model = {"name": f"{OWN}:net", "batch_norm": True}
    recipe = table(**EXACT, strategy=strategy, model=model, sync_batch_norm=True, weight_average=0.5)
    run(tmp_path / "one", recipe)
    arguments = "train", write_recipe(tmp_path / "recipe.toml", recipe), "--out", tmp_path / "two"
    for max_steps in (5, 12):
        limited = *arguments, "--set", f"max_steps={max_steps}"
        if nodes == 1:
            outputs = [command(*limited, "--nproc", 2)]
        else:
            port = free_port()
            processes = [
                torchrun_node(node, 2, 1, port, "-m", "longstride", *limited, CUDA_VISIBLE_DEVICES=str(node))
                for node in range(2)
            ]
            outputs = list(map(finish, processes))
        assert all("over nccl" in output for output in outputs)
    assert_same_weights(tmp_path / "two", tmp_path / "one", 1e-3)
    assert result(tmp_path / "two")["examples"] == 21


@pytest.mark.gpu
@two_gpus
@pytest.mark.parametrize(("trouble", "cause"), [("SIGKILL", "killed by SIGKILL"), ("nan", "loss is nan")])
def test_an_accident_over_nccl_ends_both_ranks(tmp_path, trouble, cause):
    recipe = write_recipe(tmp_path / "recipe.toml", table(**EXACT, loss={"name": f"{OWN}:troubled_loss"}))
    arguments = "train", recipe, "--out", tmp_path / "out", "--nproc", 2
    assert cause in command(*arguments, status=1, TROUBLE=f"{trouble} 1 6")
    assert "Resuming" in command(*arguments)


@pytest.mark.xla
def test_xla_trains_and_resumes_as_the_cpu_does(tmp_path):
    pytest.importorskip("torch_xla", reason="needs torch-xla")
    recipe = table(micro_batch_size=6, weight_average=0.5)
    run(tmp_path / "cpu", recipe)
    run(tmp_path / "xla", recipe | {"device": "xla", "max_steps": 5})
    outcome = run(tmp_path / "xla", recipe | {"device": "xla"})
    assert (outcome["device"], outcome["backend"]) == ("xla", "portable")
    assert logged(tmp_path / "xla", "lr") == logged(tmp_path / "cpu", "lr")
    assert_same_weights(tmp_path / "xla", tmp_path / "cpu", 1e-4)


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("xla", marks=pytest.mark.xla)]
)
def test_a_device_skips_a_bad_batch_and_a_head_as_the_cpu_does(tmp_path, device):
    if device == "xla":
        pytest.importorskip("torch_xla", reason="needs torch-xla")
    broken = {"name": f"{OWN}:noisy_points", "broken": [7]}
    gpt = {"name": "gpt", "vocab_size": 300, "layers": 1, "width": 16, "heads": 2}
    recipes = {
        "skips": table(epochs=1, data=broken, max_skipped_updates=1),
        "gpt": table(
            epochs=2, data="tests.train.varying:tokens", model=gpt, optimizer={"name": "sgd", "lr": 0.5}
        ),
    }
    for name, recipe in recipes.items():
        for each in ("cpu", device):
            outcome = run(tmp_path / name / each, recipe | {"device": each, "precision": "float32"})
            assert outcome["skipped_updates"] == (name == "skips")
        assert_same_weights(tmp_path / name / device, tmp_path / name / "cpu", 1e-4)


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("xla", marks=pytest.mark.xla)]
)
def test_a_loss_module_takes_its_class_weights_to_the_device(tmp_path, monkeypatch, device):
    if device == "xla":
        pytest.importorskip("torch_xla", reason="needs torch-xla")
    seen, forward = [], own.WeightedLoss.forward

    def watched(self, outputs, targets):
        seen.append((self.weight.device.type, outputs.device.type))
        return forward(self, outputs, targets)

    recipe = table(loss={"name": f"{OWN}:WeightedLoss"}, precision="float32")
    run(tmp_path / "cpu", recipe)
    monkeypatch.setattr(own.WeightedLoss, "forward", watched)
    run(tmp_path / device, recipe | {"device": device})
    assert seen[-1] == (device, device)
    assert_same_weights(tmp_path / device, tmp_path / "cpu", 1e-4)


def test_a_run_depends_on_no_default_device(tmp_path):
    recipe = table(data={"name": "digits"}, model={"name": "resnet9", "width": 1}, batch_size=500, epochs=1)
    recipe |= {"weight_average": 0.5, "micro_batch_size": 250, "noise_scale": True}
    run(tmp_path / "plain", recipe)
    with torch.device("meta"):
        run(tmp_path / "meta", recipe | {"max_steps": 2})
        run(tmp_path / "meta", recipe)
    assert_same_weights(tmp_path / "meta", tmp_path / "plain")


@pytest.mark.xla
def test_a_longer_run_on_xla_compiles_nothing_more(tmp_path):
    metrics = pytest.importorskip("torch_xla.debug.metrics", reason="needs torch-xla")
    recipe = table(device="xla", epochs=30, micro_batch_size=6, weight_average=0.9)
    run(tmp_path / "short", recipe | {"max_steps": 12})
    compilations = metrics.metric_data("CompileTime")[0]
    run(tmp_path / "long", recipe | {"max_steps": 100})
    assert metrics.metric_data("CompileTime")[0] <= compilations + 2
