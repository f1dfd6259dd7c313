"""What a run on tokens needs beyond any other: means over tokens, and a model that suits the objective."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from longstride.train.data import Data
from longstride.train.errors import TrainingError
from longstride.train.recipe.keys import Recipe


def choose_average(recipe: Recipe, task: Any, data: Data, targets: object) -> None:
    """In our own next-token data every target counts, so there the mean over examples is that over tokens."""
    is_packed, loss = data.sequence_length is not None, recipe.loss
    if recipe.average_over == "tokens" and not is_packed:
        if not isinstance(targets, Tensor) or targets.is_floating_point():
            raise TrainingError('average_over = "tokens" needs targets that are one tensor of whole numbers.')
        task.targets_in_example = targets[0].numel()
    is_plain = loss.name.replace("_", "-") == "cross-entropy" and not loss.options.get("label_smoothing")
    by_tokens = is_packed or recipe.average_over == "tokens"
    task.has_perplexity = is_plain and by_tokens and "perplexity" not in recipe.metrics


@torch.no_grad()
def check_suits_text(recipe: Recipe, model: nn.Module, tokens: Tensor, data: Data, resuming: bool) -> None:
    """Point out a model that would run on the data, and learn something else than was meant."""
    assert data.vocab_size is not None
    vocab_size, predicts_next = data.vocab_size, data.sequence_length is not None
    model_size = getattr(getattr(model, "config", None), "vocab_size", None)
    # A model's vocabulary is often padded a little, to a round size.
    if (
        recipe.model.options.get("pretrained")
        and model_size
        and not 0.9 * model_size <= vocab_size <= model_size
    ):
        warnings.warn(
            f"The pretrained model has a vocabulary of {model_size:,} tokens, but the data's has {vocab_size:,}. "
            "Set data.tokenizer to the model's own.",
            stacklevel=2,
        )
    outputs = _predict(model, tokens)
    if not isinstance(outputs, Tensor) or outputs.shape[:2] != tokens.shape or tokens.shape[1] < 2:
        return
    if predicts_next and outputs.ndim == 3 and 1 < outputs.shape[2] < vocab_size:
        raise TrainingError(
            f"The model has a vocabulary of {outputs.shape[2]:,} tokens, but the data's has {vocab_size:,}."
        )

    onwards, backwards = _influences(model, tokens, outputs, vocab_size)
    if predicts_next and backwards > 0.02 * onwards:
        message = (
            f"{recipe.model.name} sees the tokens after each position, so it would copy the next token and not "
            "predict it. Use a causal model, such as gpt or transformers.AutoModelForCausalLM."
        )
    elif not predicts_next and backwards < 1e-3 * onwards:
        message = (
            f"{recipe.model.name} is a causal model: each position sees only the tokens before it. The text "
            'data set trains BERT\'s masked objective, unless you set data.objective = "causal". Do that, or use '
            "a masked language model, such as transformers.BertForMaskedLM."
        )
    else:
        return
    # The author of a model may have a reason, and a run that has begun must be able to end.
    if ":" not in recipe.model.name and not resuming:
        raise TrainingError(message)
    warnings.warn(message, stacklevel=2)


def _influences(model: nn.Module, tokens: Tensor, outputs: Tensor, vocab_size: int) -> list[float]:
    """How much the first half of a sequence affects the outputs of the second, and the other way round."""
    halves = slice(None, tokens.shape[1] // 2), slice(tokens.shape[1] // 2, None)
    influences = []
    for changed, watched in (halves, halves[::-1]):
        others = tokens.clone()
        others[:, changed] = (others[:, changed] + 1) % vocab_size
        influences.append((_predict(model, others) - outputs)[:, watched].abs().max().item())
    return influences


def _predict(model: nn.Module, tokens: Tensor) -> Any:
    """Call the model in evaluation mode, and leave each of its modules in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        outputs = model.eval()(tokens)
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    return getattr(outputs, "logits", outputs)
