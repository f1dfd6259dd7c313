"""How the model is called, and what is kept of its output."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from longstride.train.data.base import IGNORED

# torchvision leaves the loss to its user. GoogLeNet's weight is its paper's, and Inception v3's is TensorFlow's.
_WEIGHTS_OF_AUXILIARY_HEADS = {"GoogLeNetOutputs": 0.3, "InceptionOutputs": 0.4}


class Prediction(NamedTuple):
    """What a loss and the metrics need of a forward pass.

    Attributes:
        outputs: The model's output, or its `logits` if it has them.
        own_loss: The loss that the model has computed, without the penalty. It is None unless the run trains on it.
        penalty: What the model adds to the loss in training, such as its routers' balancing loss.
        auxiliary: Pairs of a weight and the logits of an auxiliary head, which get the recipe's loss too.
        skips_head: Whether `outputs` are the hidden states that the model's head would have turned into logits.
    """

    outputs: Any
    own_loss: Tensor | None = None
    penalty: Tensor | None = None
    auxiliary: tuple[tuple[float, Tensor], ...] = ()
    skips_head: bool = False


@dataclass(frozen=True)
class ModelCall:
    """How to call a model. The dry run finds that out.

    Attributes:
        passes: What the model is given beside its inputs: the targets as `labels`, a dict of targets as
            keyword arguments, `return_loss=True`, or nothing.
        loss_shifts_labels: Whether the model's own loss shifts its labels, or None if that was not seen.
        label_shift: How far the targets are moved to the left before they are passed as `labels`.
        penalties: The weight that the model's own loss gives to each of these fields of its output.
    """

    passes: Literal["labels", "keywords", "return_loss"] | None = None
    loss_shifts_labels: bool | None = None
    label_shift: int = 0
    uses_own_loss: bool = False
    penalties: dict[str, float] = field(default_factory=dict)

    def labels_from(self, targets: Any) -> Any:
        return shifted(targets, self.label_shift) if self.label_shift else targets

    def run(self, model: nn.Module, inputs: Any, targets: Any) -> Any:
        keywords: dict[str, Any] = {}
        if self.passes == "labels":
            keywords = {"labels": self.labels_from(targets)}
        elif self.passes is not None:
            keywords = dict(targets) if self.passes == "keywords" else {"return_loss": True}
        return model(**inputs | keywords) if isinstance(inputs, dict) else model(inputs, **keywords)

    def prediction(self, output: Any, skips_head: bool = False) -> Prediction:
        fields = ((weight, getattr(output, name, None)) for name, weight in self.penalties.items())
        terms = [weight * value for weight, value in fields if value is not None]
        penalty = sum(terms[1:], terms[0]) if terms else None
        own_loss = None
        if self.uses_own_loss:
            own_loss = output.loss if penalty is None else output.loss - penalty
        auxiliary: Any = ()
        if weight := _WEIGHTS_OF_AUXILIARY_HEADS.get(type(output).__name__):
            auxiliary = tuple((weight, logits) for logits in output[1:] if logits is not None)
        return Prediction(getattr(output, "logits", output), own_loss, penalty, auxiliary, skips_head)


def is_encoder_decoder(model: nn.Module) -> bool:
    """Whether the model's configuration declares an encoder and a decoder, as in transformers."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def shifted(targets: Tensor, steps: int = 1) -> Tensor:
    """Move each sequence of targets to the left, and ignore the positions that this leaves empty."""
    return functional.pad(targets.long(), (-steps, steps), value=IGNORED)
