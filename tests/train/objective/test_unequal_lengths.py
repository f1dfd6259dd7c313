"""A user's own examples of unequal length give the update of the same examples run one at a time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from longstride.train.model.gpt import gpt
from longstride.train.support.errors import TrainingError
from tests.train import helpers
from tests.train.whole_batch import LR, named, update_error

LENGTHS = [3, 9, 5, 5, 2, 8, 6]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def rows(lengths=LENGTHS):
    return [
        torch.randint(3, 20, (length,), generator=torch.Generator().manual_seed(length)) for length in lengths
    ]


def from_transformers(name, **options):
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(vocab_size=20, **options))


def train(out, model, examples, **keys):
    recipe = {"steps": 1, "batch_size": len(examples), "micro_batch_size": 4, "device": "cpu"}
    recipe |= {"data": named(lambda: (examples, examples)), "model": named(lambda: copy.deepcopy(model))}
    return helpers.run(out, recipe | {"optimizer": {"name": "sgd", "lr": LR, "backend": "portable"}} | keys)


def own_loss(model, examples, shifts=False):
    """transformers' own loss on each example alone, weighted by the example's number of targets."""
    total = count = 0
    for inputs, targets in examples:
        tokens, labels = (
            torch.as_tensor(inputs["input_ids"] if isinstance(inputs, dict) else inputs),
            torch.tensor(targets),
        )
        weight = (labels.reshape(-1)[shifts:] != -100).sum()
        total, count = total + weight * model(tokens[None], labels=labels[None]).loss, count + weight
    return total / count


CASES = {
    "lists for a causal model, with a prompt": lambda: (
        from_transformers("LlamaForCausalLM", **SIZES),
        [({"input_ids": row.tolist()}, [-100, *row[1:].tolist()]) for row in rows()],
    ),
    "bare tokens for an encoder": lambda: (
        from_transformers("BertForSequenceClassification", initializer_range=0.5, **SIZES, **NO_DROPOUT),
        [(row, len(row) % 2) for row in rows()],
    ),
    "a mask of its own": lambda: (
        from_transformers("BertForTokenClassification", initializer_range=0.5, **SIZES, **NO_DROPOUT),
        [({"input_ids": row, "attention_mask": row > 0}, (row % 2).tolist()) for row in rows()],
    ),
    "a classifier that looks for its padding token": lambda: (
        from_transformers("LlamaForSequenceClassification", pad_token_id=2, **SIZES),
        [({"input_ids": row.numpy()}, len(row) % 2) for row in rows()],
    ),
    "targets of their own length": lambda: (
        from_transformers(
            "T5ForConditionalGeneration",
            d_model=8,
            d_ff=8,
            d_kv=4,
            num_layers=1,
            dropout_rate=0,
            decoder_start_token_id=0,
        ),
        [({"input_ids": row}, other.tolist()) for row, other in zip(rows(), rows()[::-1], strict=True)],
    ),
    "a rare short example": lambda: (
        from_transformers("BertForSequenceClassification", initializer_range=0.5, **SIZES, **NO_DROPOUT),
        [({"input_ids": row}, number % 3 % 2) for number, row in enumerate(rows([6, 2, *[6] * 38]))],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_update_is_that_of_transformers_on_each_example_alone(tmp_path, name):
    model, examples = CASES[name]()
    scores = train(tmp_path, model, examples)
    shifts = "causal" in name
    assert update_error(helpers.weights(tmp_path), model, own_loss(model, examples, shifts)) < 1e-4
    model.load_state_dict(helpers.weights(tmp_path))
    assert scores["loss"] == pytest.approx(own_loss(model, examples, shifts).item(), rel=1e-5)


def test_a_causal_model_needs_no_mask(tmp_path):
    model, examples = gpt(20, layers=1, width=16, heads=2), [(row[:-1], row[1:]) for row in rows()]
    train(tmp_path, model, examples)
    total = sum(
        F.cross_entropy(model(inputs[None])[0], targets, reduction="sum") for inputs, targets in examples
    )
    assert (
        update_error(helpers.weights(tmp_path), model, total / sum(len(each) for _, each in examples)) < 1e-4
    )


class MeanOfTokens(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).mean(1)


def counting_padding(outputs, targets):
    return F.cross_entropy(outputs.transpose(1, 2), targets.clamp(min=0))


@pytest.mark.parametrize(
    ("model", "examples", "keys", "message"),
    [
        (MeanOfTokens(20, 2), [(row, 1) for row in rows()], {}, "padding changes the model's outputs"),
        (
            MeanOfTokens(20, 2),
            [(row, 1) for row in rows([6, 2, *[6] * 38])],
            {},
            "was not tried on padding",
        ),
        (
            nn.Embedding(20, 20),
            [(row, row) for row in rows()],
            {"loss": named(counting_padding)},
            "changes the loss",
        ),
        (nn.Embedding(20, 1), [(row, row.float()) for row in rows()], {"loss": "mse"}, "whole numbers"),
        (nn.Conv1d(1, 2, 1), [(row[None].float(), 1) for row in rows()], {}, r"input has the shape \(1, 3\)"),
    ],
)
def test_padding_that_would_be_trained_on_is_refused(tmp_path, model, examples, keys, message):
    with pytest.raises(TrainingError, match=message):
        train(tmp_path, model, examples, **keys)


def test_micro_batches_of_one_example_need_no_padding(tmp_path):
    model, examples = MeanOfTokens(20, 2), [(row, len(row) % 2) for row in rows()]
    train(tmp_path, model, examples, micro_batch_size=1)
    loss = sum(F.cross_entropy(model(row[None]), torch.tensor([target])) for row, target in examples) / len(
        examples
    )
    assert update_error(helpers.weights(tmp_path), model, loss) < 1e-4


def test_named_test_sets_get_their_own_scores_and_together_the_scores_of_all_their_targets(tmp_path):
    model, examples = gpt(20, layers=1, width=16, heads=2), [(row[:-1], row[1:]) for row in rows()]
    sets = {"few": examples[:2], "many": examples[2:]}
    scores = train(
        tmp_path / "named", model, examples, data=named(lambda: (examples, sets)), best_metric="few/loss"
    )
    for number, (prefix, test) in enumerate([("", examples), ("few/", sets["few"])]):
        alone = train(tmp_path / str(number), model, examples, data=named(lambda test=test: (examples, test)))
        for name in ("loss", "accuracy", "examples"):
            assert scores[prefix + name] == pytest.approx(alone[name])
    with pytest.raises(TrainingError, match="no test examples in 'few'"):
        train(tmp_path / "empty", model, examples, data=named(lambda: (examples, {"few": []})))
