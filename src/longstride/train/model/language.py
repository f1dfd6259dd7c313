"""Observes whether a language model is causal, and refuses a model that does not suit its objective."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from longstride.train.data.base import Data, Misread
from longstride.train.model.pretrained import PretrainedVocabulary
from longstride.train.support.errors import TrainingError

Context = Literal["earlier", "later", "none"]
"""What a position's output depends on: the tokens before it only, also those after it, or no other token."""

# A layer whose weights are all smaller than this passes on too little to be observed.
_NEARLY_ZERO = 1e-3


@torch.no_grad()
def check_suits_text(
    name: str, model: nn.Module, tokens: Tensor, data: Data, precision: torch.dtype, head_size: int | None
) -> None:
    """Refuse a model that would run on the data, and learn something else than was meant.

    `head_size` is the model's vocabulary, if the model skips its head and returns hidden states.
    """
    assert data.vocab_size is not None
    vocab_size, predicts_next = data.vocab_size, data.sequence_length is not None
    # A library's pretrained model was checked before the data was read.
    if ":" in name and data.text and (vocabulary := PretrainedVocabulary.of(model)):
        vocabulary.check(data.text.tokenizer, vocab_size)
    if not isinstance(tokens, Tensor):
        return
    precision = _widest_precision(model, tokens[:1], precision)
    if (
        head_size is None
        and (outputs := _predict(model, tokens[:1], precision)) is not None
        and outputs.ndim == 3
    ):
        head_size = outputs.shape[2]
    if predicts_next and head_size is not None and 1 < head_size < vocab_size:
        raise TrainingError(
            f"The model has a vocabulary of {head_size:,} tokens, but the data's has {vocab_size:,}."
        )
    context = observe_context(model, tokens[:1], vocab_size, precision)
    if predicts_next and context == "later":
        raise Misread(
            f"{name} sees the tokens after each position, so it would copy the next token and not "
            "predict it. Use a causal model, such as gpt or transformers.AutoModelForCausalLM; BERT and its "
            "relatives are causal only with model.is_decoder = true. For the masked objective, use the text data "
            'set with data.objective = "masked".'
        )
    if not predicts_next and context == "earlier":
        raise Misread(
            f"{name} is a causal model: each position sees only the tokens before it. BERT's masked "
            'objective does not suit it. Set data.objective = "causal", or use a masked language model, such as '
            "transformers.BertForMaskedLM."
        )
    if (
        data.text
        and data.text.masks_documents
        and not _keeps_documents_apart(model, tokens, vocab_size, precision)
    ):
        raise TrainingError(
            f"{name} does not keep documents apart by their position_ids, so data.mask_documents would not stop it "
            "from attending to other documents. Set data.mask_documents = false. For a model of transformers, "
            'model.attn_implementation = "sdpa" may help.'
        )


def _keeps_documents_apart(model: nn.Module, tokens: Tensor, vocab_size: int, precision: torch.dtype) -> bool:
    """Change the first of two documents, and see whether the outputs of the second stay the same."""
    # FlashAttention may see the documents only in a batch of one sequence, so this batch has two sequences.
    tokens, half = tokens[:1].repeat(2, 1), tokens.shape[1] // 2
    positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(2, 1)
    positions[:, half:] -= half
    others = torch.cat([(tokens[:, :half] + 1) % vocab_size, tokens[:, half:]], 1)
    with zero_weights_randomized(model):
        before, after = (
            _predict(model, each, precision, position_ids=positions) for each in (tokens, others)
        )
        together = _predict(model, others, precision), _predict(model, tokens, precision)
    if before is None or after is None or together[0] is None or together[1] is None:
        return False
    leak, unmasked = (_largest((first - second)[:, half:]) for first, second in ((before, after), together))  # type: ignore[operator]
    # Only rounding may remain, as when a mixture of experts groups the tokens differently.
    return leak <= 0.25 * unmasked and are_close(before[:, half:], after[:, half:], precision)


def are_close(first: Tensor, second: Tensor, precision: torch.dtype) -> bool:
    """Whether two results of a model differ only as much as rounding can make them differ."""
    eps = max(torch.finfo(dtype).eps for dtype in (first.dtype, precision))
    return _largest(first - second) <= max(8 * eps, 1e-4) * _largest(first)


def _widest_precision(model: nn.Module, tokens: Tensor, of_run: torch.dtype) -> torch.dtype:
    """Float32 shows the smallest influences. But FlashAttention refuses it, and FSDP2 may gather 16-bit weights."""
    if of_run != torch.float32 and not isinstance(model, FSDPModule):
        with suppress(Exception):
            _predict(model, tokens, torch.float32)
            return torch.float32
    return of_run


@torch.no_grad()
def observe_context(
    model: nn.Module, tokens: Tensor, vocab_size: int, precision: torch.dtype = torch.float32
) -> Context | None:
    """Change some tokens, and see which outputs change. Return None unless each position has an output."""
    length = tokens.shape[1]
    if length < 2 or _predict(model, tokens, precision) is None:  # This also gives lazy layers their shapes.
        return None
    with zero_weights_randomized(model):
        outputs = _predict(model, tokens, precision)
        assert outputs is not None

        def influence(changed: slice, watched: slice) -> float:
            others = tokens.clone()
            others[:, changed] = (others[:, changed] + 1) % vocab_size
            moved = _predict(model, others, precision)
            assert moved is not None
            return _largest(moved[:, watched] - outputs[:, watched])

        half = length // 2
        on_later = influence(slice(half), slice(half, None))
        # A model that works in blocks may look ahead only within a block.
        cuts = sorted({half, min(half + 1, length - 1)})
        on_earlier = max(influence(slice(cut, None), slice(cut)) for cut in cuts)
    # Later tokens may change the rounding even in a causal model: a mixture of experts groups tokens by expert.
    dtypes = {
        outputs.dtype,
        precision,
        *(param.dtype for param in model.parameters() if param.is_floating_point()),
    }
    eps = max(torch.finfo(dtype).eps for dtype in dtypes)
    rounding = min(8 * eps, 1e-5) * _largest(outputs)
    # In 16 bits, another rounding moves an output by a step or two. A model that looks ahead moves it by far more.
    regrouping = min(2 * eps * _largest(outputs), 0.25 * on_later)
    if on_earlier > max(rounding, regrouping, (1e-3 if eps < 1e-6 else 0.02) * on_later):
        return "later"
    return "earlier" if on_later > rounding else "none"


def _largest(values: Tensor) -> float:
    """Return the largest finite magnitude. A model may give minus infinity for tokens that it never predicts."""
    return values.nan_to_num(0, 0, 0).abs().max().item()


def _predict(model: nn.Module, tokens: Tensor, precision: torch.dtype, **keywords: Tensor) -> Tensor | None:
    """Return the output for each position, in evaluation mode. Every call draws the same random numbers."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        is_mixed = precision != torch.float32
        with (
            torch.random.fork_rng([tokens.device] if tokens.is_cuda else []),
            torch.autocast(tokens.device.type, precision) if is_mixed else nullcontext(),
        ):
            outputs: Any = model(tokens, **keywords)
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    if isinstance(outputs, Mapping):
        outputs = outputs["logits"] if "logits" in outputs else list(outputs.values())
    outputs = getattr(outputs, "logits", outputs)
    for each in outputs if isinstance(outputs, list | tuple) else [outputs]:
        if isinstance(each, Tensor) and each.is_floating_point():
            if each.shape[:2] == tokens.shape:
                return each
            if each.ndim == 3 and each.shape[::2] == tokens.shape:  # As torch's cross_entropy takes them.
                return each.transpose(1, 2)
            if each.ndim == 2 and len(each) == tokens.numel():
                return each.unflatten(0, tokens.shape)
    return None


@contextmanager
def zero_weights_randomized(model: nn.Module) -> Iterator[None]:
    """Give random values to the weights that start at zero. They would hide what the trained model will see."""
    params = [param for param in model.parameters() if param.is_floating_point() and not is_lazy(param)]
    if any(isinstance(param, DTensor) for param in params):
        params = []  # FSDP2 keeps gathered copies of its own.
    zeros = {param: param.clone() for param in params if param.numel() and param.abs().max() < _NEARLY_ZERO}
    generator = torch.Generator().manual_seed(0)
    try:
        for param in zeros:
            inputs = param[0].numel() if param.ndim > 1 else 100
            param.copy_(torch.randn(param.shape, generator=generator, device="cpu") / inputs**0.5)
        yield
    finally:
        for param, values in zeros.items():
            param.copy_(values)
