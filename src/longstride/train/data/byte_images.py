"""Small images that are kept as bytes, and are normalised and augmented a batch at a time, on any device."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longstride.train.data.normalization import Normalization

_PADDING, _CUTOUT = 4, 8


@dataclass(frozen=True)
class ByteImages:
    """`augment` is a crop from the image with mirrored borders, a flip, and a square that is cut out."""

    images: Tensor
    """Of the shape (examples, channels, height, width)."""
    labels: Tensor
    mean: Tensor
    std: Tensor
    augment: bool = False

    @classmethod
    def normalized_by(cls, images: Tensor, labels: Tensor, by: Normalization) -> "ByteImages":
        mean, std = torch.tensor(by, dtype=torch.float32).view(2, -1, 1, 1)
        return cls(images, labels, mean, std)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        """One example, as it is before augmentation."""
        return self._normalized(self.images[index]), self.labels[index]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.images, self.labels, self.mean, self.std

    def with_tensors(self, images: Tensor, labels: Tensor, mean: Tensor, std: Tensor) -> "ByteImages":
        return replace(self, images=images, labels=labels, mean=mean, std=std)

    @property
    def limits(self) -> list[int]:
        """How many choices there are of the crop's top and left, the flip, and the hole's top and left."""
        height, width = self.images.shape[2:]
        return [2 * _PADDING + 1, 2 * _PADDING + 1, 2, height - _CUTOUT + 1, width - _CUTOUT + 1]

    def draw(self, generator: np.random.RandomState, count: int) -> np.ndarray:
        """The random choices for `count` examples, as the rows that `batch` takes."""
        return np.stack([generator.randint(limit, size=count, dtype=np.int64) for limit in self.limits])

    def batch(self, indices: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = self.images.index_select(0, indices), self.labels.index_select(0, indices)
        if not self.augment:
            return self._normalized(images), labels
        top, left, flips, hole_top, hole_left = choices
        count, _, height, width = images.shape

        def up_to(end: int) -> Tensor:
            return torch.arange(end, device=images.device)

        def in_hole(start: Tensor, length: int) -> Tensor:
            offsets = up_to(length) - start[:, None]
            return (offsets >= 0) & (offsets < _CUTOUT)

        # Every possible crop is a view, so that one gather cuts out all the examples' crops.
        crops = (
            functional.pad(images, [_PADDING] * 4, mode="reflect").unfold(2, height, 1).unfold(3, width, 1)
        )
        images = crops[up_to(count), :, top, left]
        images = torch.where(flips.bool().view(-1, 1, 1, 1), images.flip(-1), images)
        holes = in_hole(hole_top, height)[:, None, :, None] & in_hole(hole_left, width)[:, None, None, :]
        return self._normalized(images).masked_fill_(holes, 0), labels

    def _normalized(self, images: Tensor) -> Tensor:
        return images.to(torch.float32).div_(255).sub_(self.mean).div_(self.std)

    def _contents(self, most: int) -> tuple[Tensor, Tensor]:
        return self.images, self.labels
