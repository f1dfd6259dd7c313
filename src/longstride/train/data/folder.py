"""Images in `train/CLASS/` and `val/CLASS/` folders, prepared as for ImageNet."""

from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from longstride.train.data.base import Data
from longstride.train.errors import TrainingError
from longstride.train.recipe import Count, Folded, Real

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def held_out_folder(root: Path) -> Path | None:
    return next((root / name for name in ("val", "validation", "test") if (root / name).is_dir()), None)


def image_folder(
    path: Path,
    image_size: Count = 224,
    augment: bool = True,
    interpolation: Annotated[Literal["bilinear", "bicubic"], Folded] = "bilinear",
    eval_crop: Annotated[Real, Field(gt=0, le=1)] = 0.875,
) -> Data:
    """Train on random resized crops and flips; evaluate on the central `eval_crop` of the shorter side."""
    from torchvision.transforms import InterpolationMode, v2

    test_folder = held_out_folder(path)
    if not (path / "train").is_dir() or test_folder is None:
        raise TrainingError(f"{path} must hold train/CLASS/IMAGE and val/CLASS/IMAGE. Point --data at them.")

    mode = InterpolationMode(interpolation)
    finish = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(_MEAN, _STD)]
    central = v2.Compose([v2.Resize(round(image_size / eval_crop), mode), v2.CenterCrop(image_size), *finish])
    unaugmented, test = _scan(path / "train", central), _scan(test_folder, central)

    # Each folder numbers its own classes, which goes wrong silently if one lacks a class.
    if strangers := sorted(set(test.classes) - set(unaugmented.classes)):
        raise TrainingError(f"{test_folder} has classes that {path / 'train'} lacks: {strangers[:5]}.")
    test.samples = [(file, unaugmented.class_to_idx[test.classes[label]]) for file, label in test.samples]

    train = copy(unaugmented)
    if augment:
        crop = v2.RandomResizedCrop(image_size, interpolation=mode)
        train.transform = v2.Compose([crop, v2.RandomHorizontalFlip(), *finish])
    return Data(train, test, unaugmented, num_classes=len(train.classes))


def _scan(folder: Path, transform: Any) -> Any:
    from torchvision.datasets import ImageFolder

    found = None
    with suppress(FileNotFoundError):
        found = ImageFolder(folder, transform, loader=_read_image, is_valid_file=_is_image, allow_empty=True)
    if not found:
        raise TrainingError(f"{folder} must hold one folder of images for each class, and holds none.")
    # Hidden folders, such as .ipynb_checkpoints, are not classes.
    names = found.classes
    found.classes = [name for name in names if not name.startswith(".")]
    found.class_to_idx = {name: index for index, name in enumerate(found.classes)}
    found.samples = [
        (file, found.class_to_idx[names[label]])
        for file, label in found.samples
        if names[label] in found.class_to_idx
    ]
    return found


def _is_image(file: str) -> bool:
    path = Path(file)
    suffixes = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
    # macOS leaves a hidden ._NAME.jpg beside each file that it archives.
    return path.suffix.lower() in suffixes and not path.name.startswith(".")


def _read_image(file: str) -> Any:
    from PIL import Image

    try:
        with Image.open(file) as image:
            return image.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise TrainingError(f"Cannot read the image {file}: {error}. Delete or replace it.") from None
