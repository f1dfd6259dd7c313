"""A recipe's data, prepared as its model expects: images with its normalisation, text with its tokenizer."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from longstride.train.data.base import Data, Expectations, explaining_misreads
from longstride.train.data.catalog import known_size, load_data
from longstride.train.data.text.masked import MASKED_BYTES
from longstride.train.data.text.tokenizer import BYTES, Tokenizer
from longstride.train.distributed.strategies import STRATEGIES
from longstride.train.distributed.strategies.large_models import is_large
from longstride.train.model import description, pretrained
from longstride.train.model.build import build_model
from longstride.train.model.description import Description
from longstride.train.model.language import observe_context
from longstride.train.model.pretrained import PretrainedVocabulary
from longstride.train.model.weight_files import file_in
from longstride.train.output.checkpoint.contents import Checkpoint
from longstride.train.output.checkpoint.files import CHECKPOINTS, list_checkpoints
from longstride.train.output.weights import WEIGHTS_FILE
from longstride.train.recipe.keys import Recipe
from longstride.train.support import plugins
from longstride.train.support.errors import TrainingError, describe


def data_for(recipe: Recipe, saved: Mapping[str, Any] | None = None, *, only_scores: bool = False) -> Data:
    """Load the data.

    If the run continues from a checkpoint, `saved` is the state of its `DataIdentity`. The run then keeps the
    preparation that it began with.
    """
    expectations = ModelExpectations(recipe, saved)
    expectations.needs_training_set = (
        not only_scores or recipe.eval_train or recipe.data.validation is not None
    )
    with explaining_misreads(has_checkpoint=saved is not None):
        return load_data(recipe.data, expectations)


def is_tokenized(recipe: Recipe) -> bool:
    """Whether the data is text. Its examples then depend on the model, which chooses the tokenizer."""
    return recipe.data.name.replace("_", "-") in ("text", "python-source")


def count_examples(recipe: Recipe) -> int:
    """Count the training examples that a new run of this recipe would have."""
    if is_tokenized(recipe):
        return len(data_for(recipe).train)
    return known_size(recipe.data) or len(load_data(recipe.data).train)


def describe_initial_weights(path: Path) -> Description:
    """Describe a file or folder of weights, which may be one of the trainer's checkpoints."""
    if (checkpoint := Checkpoint.peek(path)) is None:
        return description.of_files(path)
    if checkpoint.is_migrated:  # 0.2.0 described only the final weights of a run.
        return description.of_run(path.parents[1]) if path.parent.name == "checkpoints" else Description()
    saved = checkpoint.data_state
    return Description(
        tuple(saved["classes"]), saved["text"].get("tokenizer"), saved["text"].get("vocabulary")
    )


def data_state_of(weights: Path) -> Mapping[str, Any] | None:
    """Return how the run that made these weights prepared its data, if a checkpoint tells that."""
    folder = weights.parents[1] if weights.parent.name == description.FOR_TRANSFORMERS else weights.parent
    is_final = weights.name == WEIGHTS_FILE or folder != weights.parent
    paths = list_checkpoints(folder / CHECKPOINTS)[::-1] if is_final else [weights]
    if (checkpoint := next(filter(None, map(Checkpoint.peek, paths)), None)) is None:
        return None
    saved = checkpoint.data_state
    # The exported copy of the tokenizer moves with the run's folder.
    if is_final and saved["text"] and (tokenizer := description.of_run(folder).tokenizer):
        saved["text"] = saved["text"] | {"tokenizer": tokenizer}
    return saved


class ModelExpectations(Expectations):
    """Answers a data set's questions. The model is built for a trial only if nothing else tells."""

    def __init__(self, recipe: Recipe, saved: Mapping[str, Any] | None) -> None:
        self._recipe, self._saved = recipe, saved
        self.saved_text = {} if saved is None else saved["text"]
        self._library, self._class_name = pretrained.library_of(recipe.model)
        self._trial_model: nn.Module | None = None

    def normalization(self) -> Any:
        saved = self._saved
        return pretrained.normalization_of(self._recipe.model) if saved is None else saved["normalization"]

    def tokenizer(self, given: str | None, default: str, length: int) -> Tokenizer:
        """Take the recipe's tokenizer, or the pretrained model's, or the loaded weights' tokenizer, or `default`."""
        weights, described = self._loaded_weights()
        vocabulary = self._pretrained_vocabulary()
        if given is not None:
            tokenizer = Tokenizer.named(given)
        elif vocabulary is not None:
            tokenizer = vocabulary.tokenizer() or Tokenizer.named(default)
        else:
            tokenizer = _tokenizer_of_weights(weights, described, default)
            if self._library == "own":  # Only the built model shows whether it is pretrained.
                vocabulary = PretrainedVocabulary.of(self._build(tokenizer, length))
            if vocabulary is not None:
                tokenizer = vocabulary.tokenizer() or Tokenizer.named(default)
        if vocabulary is not None:
            vocabulary.check(tokenizer, tokenizer.size)
            tokenizer = replace(tokenizer, size=min(tokenizer.size, vocabulary.size))
        if described.vocabulary not in (None, tokenizer.vocabulary_digest):
            raise TrainingError(
                f"{weights} was trained with another vocabulary than that of {tokenizer.name}, so the model would "
                f"take each token for another. Its tokenizer was {described.tokenizer}: set data.tokenizer to that."
            )
        return tokenizer

    def check_token_files(self, vocab_size: int) -> None:
        if vocabulary := self._pretrained_vocabulary():
            vocabulary.check(None, vocab_size)

    def objective(self, tokenizer: Tokenizer, length: int, has_mask_rate: bool) -> str:
        """What a class declares is confirmed later, by `check_suits_text`, on the model that will be trained."""
        if self._recipe.model.name == "gpt":
            return "causal"
        if self._library == "transformers" and (declared := self._declared_by_class(self._class_name)):
            return declared
        model = self._build(tokenizer, length)
        context, cause = None, "it does not give an output for each position"
        if any(param.is_meta for param in model.parameters()):
            cause = "it is too large to be tried on every rank"
        else:
            try:
                device = next(model.parameters()).device
                context = observe_context(model, _sample(tokenizer, length).to(device), tokenizer.size)
            except Exception as error:
                cause = f"a trial of it on the CPU has failed ({describe(error)})"
        if context in ("earlier", "later"):
            return "causal" if context == "earlier" else "masked"
        inner = pretrained.transformers_model_in(model)
        for kind in () if inner is None else type(inner).__mro__:
            if declared := self._declared_by_class(kind.__name__):
                return declared
        if context == "none":  # Such a model can be trained on either objective.
            return "masked" if has_mask_rate else self.saved_text.get("objective", "causal")
        if "objective" in self.saved_text:
            return str(self.saved_text["objective"])
        raise TrainingError(
            f"Cannot tell whether the model {self._recipe.model.name} is causal, as {cause}. Set data.objective to "
            '"causal" for next-token training, or to "masked" for BERT\'s objective.'
        )

    def _pretrained_vocabulary(self) -> PretrainedVocabulary | None:
        if self._library != "transformers" or (name := self._recipe.model.options.get("pretrained")) is None:
            return None
        with plugins.building("model", self._recipe.model.name):
            return PretrainedVocabulary.named(name)

    def _loaded_weights(self) -> tuple[str, Description]:
        """Name and describe the weights that will be loaded into the model after it is built."""
        if self._saved is not None:
            saved = self.saved_text
            return "The checkpoint", Description((), saved.get("tokenizer"), saved.get("vocabulary"))
        if (path := self._recipe.init_weights) is not None:
            return path, describe_initial_weights(file_in(Path(path).expanduser()))
        return "", Description()

    def _declared_by_class(self, name: str) -> str | None:
        plugins.require("transformers", f"The model {self._recipe.model.name}")
        from transformers.models.auto import modeling_auto as auto

        is_causal = name in ("AutoModelForCausalLM", *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        is_masked = name in ("AutoModelForMaskedLM", *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values())
        if is_causal == is_masked or (is_masked and self._recipe.model.options.get("is_decoder")):
            return None
        return "causal" if is_causal else "masked"

    def _build(self, tokenizer: Tokenizer, length: int) -> nn.Module:
        """Build the model once for a trial. A model that is too large stays on the meta device."""
        if self._trial_model is not None:
            return self._trial_model
        is_causal = str(self._recipe.data.options.get("objective")).strip().lower() == "causal"
        may_mask = tokenizer.loaded is None and self._recipe.data.name == "text" and not is_causal
        nothing: Any = ()
        data = Data(nothing, nothing, nothing, vocab_size=MASKED_BYTES.size if may_mask else tokenizer.size)
        build = partial(build_model, self._recipe.model, data, _sample(tokenizer, length))
        # The model that is trained will give the same warnings.
        with warnings.catch_warnings(action="ignore"):
            with suppress(TrainingError):  # Some models cannot be built on the meta device.
                if STRATEGIES[self._recipe.strategy].shards_weights and is_large(
                    model := build(on_meta=True)
                ):
                    self._trial_model = model
            if self._trial_model is None:
                self._trial_model = build()
        return self._trial_model


def _tokenizer_of_weights(weights: str, described: Description, default: str) -> Tokenizer:
    of_data = Tokenizer.named(default)
    # The weights may have been trained with the data's vocab.txt, which has since moved with the data.
    is_same = described.vocabulary == of_data.vocabulary_digest if described.vocabulary else default != BYTES
    if described.tokenizer is None or is_same:
        return of_data
    try:
        return Tokenizer.named(described.tokenizer)
    except TrainingError as error:
        raise TrainingError(
            f"{weights} was trained with the tokenizer {described.tokenizer}. Set data.tokenizer to where that "
            f"tokenizer is now. {error}"
        ) from None


def _sample(tokenizer: Tokenizer, length: int) -> torch.Tensor:
    """Make one sequence of ordinary tokens. Special tokens lie at either end of a vocabulary."""
    low, generator = tokenizer.size // 4, torch.Generator().manual_seed(0)
    return torch.randint(low, 2 * low + 1, (1, length), generator=generator, device="cpu")
