"""The plot of a run's metrics."""

from pathlib import Path
from typing import Any

from longstride.train.support.storage import write_atomically


def save_curves(records: list[dict[str, Any]], split: str, path: Path) -> None:
    """Draw the records of the metrics file, with a panel for each kind of value."""
    from matplotlib.figure import Figure

    panels = {
        "loss": {"batch_loss": "batch", "train_loss": "training set", "loss": f"{split} set"},
        "accuracy": {"train_accuracy": "training set", "accuracy": f"{split} set"},
        "learning rate": {"lr": ""},
        "gradient norm": {"grad_norm": ""},
        "examples": {"noise_scale": "noise scale", "batch_size": "batch size"},
    }
    logged = {key for record in records for key in record}
    for name in ("loss", "accuracy"):
        panels[name] |= {key: key.rpartition("/")[0] for key in sorted(logged) if key.endswith(f"/{name}")}
    panels = {title: curves for title, curves in panels.items() if logged & curves.keys()}
    figure = Figure(figsize=(4 * len(panels), 3.2), layout="constrained")
    for number, (title, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), number, title=title, xlabel="update")
        axes.grid(alpha=0.3)
        for key, label in curves.items():
            if points := [(record["step"], record[key]) for record in records if key in record]:
                axes.plot(*zip(*points, strict=True), label=label, marker="." if len(points) < 50 else "")
        if any(curves.values()):
            axes.legend()
    write_atomically(path, lambda file: figure.savefig(file, format="png"))
