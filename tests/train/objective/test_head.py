"""A head that never makes all its logits trains and scores as the model with its logits does."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from longstride.train.model.gpt import CappedLinear, gpt
from longstride.train.objective import chunked
from longstride.train.objective.dry_run import head
from longstride.train.output import export
from longstride.train.support.trees import tensors_of
from tests.models import MODELS
from tests.train import helpers, language_models, varying
from tests.train.whole_batch import named, train_once, update_error

pytestmark = pytest.mark.minimums

VOCABULARY, LENGTH, EXAMPLES, CHUNK = 211, 50, 6, 16


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(export, "save_for_transformers", lambda *_: None)
    monkeypatch.setattr(chunked, "_LOGITS_ON_HOST", CHUNK * VOCABULARY)
    monkeypatch.setattr(head, "_POSITIONS_TRIED", 4)


class MostLogits(TorchDispatchMode):
    """Notes the most positions that any tensor has had logits for."""

    positions = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for each in tensors_of(result):
            if each.shape[-1:] == (VOCABULARY,) and all(each.stride()):
                self.positions = max(self.positions, each.numel() // VOCABULARY)
        return result


def llama(**options):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.3, **sizes, **options)
    return transformers.LlamaForCausalLM(config)


BUILDERS = {
    "gpt": lambda: gpt(VOCABULARY, 1, 8, 2),
    "capped gpt": lambda: gpt(VOCABULARY, 1, 8, 2, logit_cap=0.5),
    "tied llama": lambda: llama(tie_word_embeddings=True),
}


def logits_of(model, tokens):
    outputs = model(tokens)
    return getattr(outputs, "logits", outputs)


def uneven_batch():
    """The examples differ in their numbers of counted targets. One example has none, and the first start late."""
    inputs, targets = (each.clone() for each in varying.tokens(VOCABULARY, LENGTH, EXAMPLES)[0].tensors)
    for row, start in zip(targets, (30, 40, LENGTH, 0, 7, 49), strict=True):
        row[:start] = -100
    return inputs, targets


@pytest.mark.parametrize(
    ("name", "smoothing", "average_over"),
    [*((name, 0.0, "auto") for name in BUILDERS), ("gpt", 0.1, "auto"), ("gpt", 0.0, "examples")],
)
def test_the_update_and_the_scores_are_those_of_all_the_logits(tmp_path, name, smoothing, average_over):
    torch.manual_seed(0)
    model, (inputs, targets) = BUILDERS[name](), uneven_batch()
    counted = targets != -100

    def mean(values):
        values = values.view_as(targets) * counted
        if average_over == "examples":
            return (values.sum(1) / counted.sum(1).clamp(min=1)).mean()
        return values.sum() / counted.sum()

    def loss(logits):
        return mean(
            F.cross_entropy(
                logits.flatten(0, 1), targets.flatten(), reduction="none", label_smoothing=smoothing
            )
        )

    keys = {
        "loss": {"label_smoothing": smoothing},
        "average_over": average_over,
        "metrics": {"top5": "top5-accuracy"},
    }
    with MostLogits() as watch:
        result = train_once(tmp_path, model, inputs, targets, EXAMPLES, micro_batch_size=4, **keys)
    assert 0 < watch.positions <= CHUNK

    wanted = loss(logits_of(model, inputs))
    assert helpers.logged(tmp_path, "batch_loss")[1] == pytest.approx(wanted.item(), rel=1e-5)
    assert update_error(helpers.weights(tmp_path), model, wanted) < 1e-4
    model.load_state_dict(helpers.weights(tmp_path))
    logits = logits_of(model.eval(), inputs)
    assert result["loss"] == pytest.approx(loss(logits).item(), rel=1e-5)
    assert result["accuracy"] == pytest.approx(mean(logits.argmax(-1) == targets).item())
    assert (
        0
        < result["top5"]
        == pytest.approx(mean((logits.topk(5).indices == targets[..., None]).any(-1)).item())
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_thousands_of_tokens_are_added_up_as_exactly_as_autocast_adds_them(dtype):
    """torch's own function would keep the loss and the weight's gradient in 16 bits, and overflow in float16."""
    torch.manual_seed(0)
    layer, hidden = nn.Linear(8, VOCABULARY), torch.randn(14_000, 8).add_(1).requires_grad_()
    targets, scale = torch.randint(3, (len(hidden),)), 1e-3

    def outcome(layer, hidden, loss):
        return [
            loss.detach().double(),
            *(each.double() for each in torch.autograd.grad(loss * scale, [hidden, *layer.parameters()])),
        ]

    wide = copy.deepcopy(layer).double(), hidden.detach().double().requires_grad_()
    wanted = outcome(*wide, F.cross_entropy(wide[0](wide[1]), targets, reduction="sum"))
    given = wide if dtype == torch.float64 else (layer, hidden)
    with nullcontext() if dtype == torch.float64 else torch.autocast("cpu", dtype):
        loss = chunked.summed_cross_entropy(*given, targets, None, 0.0, compiles=False)
    for got, exact in zip(outcome(*given, loss), wanted, strict=True):
        assert (got - exact).norm() < max(torch.finfo(dtype).eps, 1e-12) * exact.norm()


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch lacks the function")
def test_torchs_function_is_used_where_it_applies(monkeypatch):
    calls, own = [], F.linear_cross_entropy
    monkeypatch.setattr(
        F, "linear_cross_entropy", lambda *given, **more: calls.append(1) or own(*given, **more)
    )
    for cap in (None, 2.0):
        chunked.summed_cross_entropy(
            CappedLinear(4, 9, cap), torch.ones(3, 4), torch.arange(3), None, 0.0, False
        )
    assert calls == [1]


@pytest.mark.parametrize("kind", ["loss", "metric"])
def test_a_users_own_loss_or_metric_gets_the_logits(tmp_path, kind):
    torch.manual_seed(0)
    model, (inputs, targets), seen = (
        BUILDERS["capped gpt"](),
        varying.tokens(VOCABULARY, 5, EXAMPLES)[0].tensors,
        [],
    )

    def own(logits, labels):
        seen.append(logits.detach())
        return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none").mean(1)

    keys = {"loss": named(own)} if kind == "loss" else {"metrics": {"own": named(own)}}
    result = train_once(tmp_path, model, inputs, targets, EXAMPLES, **keys)
    assert update_error(helpers.weights(tmp_path), model, own(model(inputs), targets).mean()) < 1e-4
    model.load_state_dict(helpers.weights(tmp_path))
    torch.testing.assert_close(seen[-2], model(inputs))
    assert result.get("own", result["loss"]) == pytest.approx(result["loss"])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *((name, None) for name in ("gpt2", "opt", "bert", "mixtral", "mamba", "lora_llama")),
        ("gemma2", "the model changes them"),
        ("lora_embedding_and_head", "is not a plain linear layer"),
    ],
)
def test_a_head_that_cannot_be_skipped_gets_a_warning_with_the_reason(
    tmp_path, monkeypatch, recwarn, name, reason
):
    """That the update of each of these models is right is tested with the many models."""
    if name not in MODELS:
        pytest.skip("needs peft")
    calls, summed = [], chunked.summed_cross_entropy
    monkeypatch.setattr(head, "_LOGITS_WORTH_A_WARNING", 1)
    monkeypatch.setattr(
        chunked, "summed_cross_entropy", lambda *given, **more: calls.append(1) or summed(*given, **more)
    )
    train_once(tmp_path, MODELS[name].build(), *MODELS[name].batch(4), 4)
    said = [str(each.message) for each in recwarn if "makes all its logits" in str(each.message)]
    assert (len(calls), [reason in each for each in said]) == ((1, []) if reason is None else (0, [True]))


def test_a_model_that_computes_more_from_its_logits_keeps_them(tmp_path):
    torch.manual_seed(0)
    model, (inputs, targets) = BUILDERS["gpt"](), uneven_batch()
    model.register_forward_hook(lambda module, _, logits: logits.mul_(2) if module.training else logits)
    train_once(tmp_path, model, inputs, targets, EXAMPLES)
    loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    assert update_error(helpers.weights(tmp_path), model, loss) < 1e-4


def test_a_text_run_makes_few_logits_and_its_tracker_can_still_call_the_model(tmp_path):
    tokens = (
        torch.randint(VOCABULARY, (900,), generator=torch.Generator().manual_seed(0)).numpy().astype("<u2")
    )
    for split in ("train", "val"):
        tokens.tofile(tmp_path / f"{split}.bin")
    model, shapes = llama(), []
    recipe = helpers.table(
        epochs=1,
        data={"name": "tokens", "path": str(tmp_path), "vocab_size": VOCABULARY, "sequence_length": LENGTH},
        model=named(lambda: model),
        log=named(lambda _: shapes.append(model(torch.zeros(1, 2, dtype=torch.int64)).logits.shape)),
        weight_average=0.5,
    )
    with MostLogits() as watch:
        helpers.run(tmp_path / "out", recipe)
    assert watch.positions <= CHUNK
    assert set(shapes) == {(1, 2, VOCABULARY)}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_a_compiled_run_skips_the_head_too(tmp_path, name):
    torch.manual_seed(0)
    model, (inputs, targets), graphs = BUILDERS[name](), uneven_batch(), []

    def backend(graph, _):
        graphs.append(
            [node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder"]
        )
        return graph

    with torch.compiler.set_stance(force_backend=backend):
        train_once(tmp_path, model, inputs, targets, EXAMPLES, compile=True)
    shapes = {tuple(each.shape) for each in tensors_of(graphs)}
    assert (EXAMPLES, LENGTH, 8) in shapes
    assert (EXAMPLES, LENGTH, VOCABULARY) not in shapes
    loss = F.cross_entropy(logits_of(model, inputs).flatten(0, 1), targets.flatten())
    assert update_error(helpers.weights(tmp_path), model, loss) < 1e-4


class OnlyIn16Bits(language_models.Mixing):
    """Refuses float32, as FlashAttention does."""

    def forward(self, tokens):
        if not torch.is_autocast_enabled("cpu"):
            raise RuntimeError("FlashAttention only supports fp16 and bf16 data type")
        return super().forward(tokens)


def test_a_model_that_refuses_float32_is_checked_for_causality_in_the_runs_precision(tmp_path):
    for split in ("train", "val"):
        torch.arange(200).remainder(7).numpy().astype("<u2").tofile(tmp_path / f"{split}.bin")
    data = {"name": "tokens", "path": str(tmp_path), "vocab_size": 7, "sequence_length": 8}
    recipe = helpers.table(epochs=1, data=data, precision="bfloat16")
    assert (
        helpers.run(tmp_path / "causal", recipe | {"model": named(lambda: OnlyIn16Bits(7, "earlier"))})[
            "steps"
        ]
        == 2
    )
    for sees in ("next", "all"):
        with pytest.raises(Exception, match="sees the tokens after each position"):
            helpers.run(tmp_path / sees, recipe | {"model": named(lambda sees=sees: OnlyIn16Bits(7, sees))})
