"""The `longstride` command, also run as `python -m longstride`."""

import sys
from importlib.util import find_spec

from longstride import _signals

_TRAIN_EXTRA = (
    *("filelock", "matplotlib", "PIL", "plotext", "pydantic", "rich"),
    *("sklearn", "tensorboard", "tomli_w", "torchvision", "typer"),
)


def main() -> None:
    _signals.listen()
    # Looked for now, since some are imported only when a run has ended.
    if missing := [module for module in _TRAIN_EXTRA if find_spec(module) is None]:
        sys.exit(
            f"Error: The longstride command needs the 'train' extra (missing: {', '.join(missing)}). "
            "Install it with: pip install 'longstride[train]'"
        )
    from longstride.cli import run

    run()


if __name__ == "__main__":
    main()
