"""The shapes and the models that are timed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

Shapes = Sequence[tuple[int, ...]]


def _torchvision(name: str) -> Shapes:
    import torchvision

    with torch.device("meta"):
        return [tuple(param.shape) for param in torchvision.models.get_model(name).parameters()]


def _bert_base() -> Shapes:
    width, hidden = 768, 3072
    norm: list[tuple[int, ...]] = [(width,), (width,)]

    def linear(outputs: int, inputs: int) -> list[tuple[int, ...]]:
        return [(outputs, inputs), (outputs,)]

    layer = 4 * linear(width, width) + norm + linear(hidden, width) + linear(width, hidden) + norm
    return [(30522, width), (512, width), (2, width), *norm, *12 * layer, *linear(width, width)]


SHAPES: dict[str, Callable[[], Shapes]] = {
    "resnet50": lambda: _torchvision("resnet50"),
    "efficientnet-b0": lambda: _torchvision("efficientnet_b0"),
    "bert-base": _bert_base,
    "lenet": lambda: [tuple(param.shape) for param in lenet()[0].parameters()],
}


def random_tensors(shapes: Shapes, scale: float, device: torch.device, seed: int) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(seed)
    return [
        torch.empty(shape, device=device).uniform_(-scale, scale, generator=generator) for shape in shapes
    ]


def lenet(batch_size: int = 128) -> tuple[nn.Module, Tensor]:
    """The model, and a batch for it."""
    layers = [nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return nn.Sequential(*layers, *head), torch.randn(batch_size, 1, 28, 28)


def transformer() -> tuple[nn.Module, Tensor]:
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers), torch.randn(4, 32, 256)


def resnet50() -> tuple[nn.Module, Tensor]:
    import torchvision

    return torchvision.models.resnet50(), torch.randn(2, 3, 224, 224)
