"""Combines the processes' measurements, and shows them as tables and as a chart."""

import platform
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from longstride.bench.models import SHAPES
from longstride.bench.session import Row

_IDENTITY = ("case", "threads", "ours", "against", "target")
_PACKAGES = ("longstride", "torch", "numba", "triton", "timm", "optax")
# The chart has a group of bars for each of our optimizers. Each series has a colour, and a contender in each group.
_GROUPS = ("LARS", "LAMB", "RMSprop, TensorFlow")
_SERIES = {
    "longstride": ("#0b6e99", _GROUPS),
    "timm, faster path": ("#c9822b", [f"timm {name}, faster path" for name in ("Lars", "Lamb", "RMSpropTF")]),
    "torch's fused SGD or AdamW (no trust ratio)": ("#aab0b6", ["torch SGD, fused", "torch AdamW, fused"]),
}


def summarise(outcomes: Sequence[dict[str, Any]], device: str) -> dict[str, Any]:
    """Each figure's median over the processes. A ratio is always taken within one process."""
    repeats: dict[tuple[Any, ...], list[Row]] = {}
    for row in (row for outcome in outcomes for row in outcome["rows"]):
        repeats.setdefault(tuple(row[key] for key in _IDENTITY), []).append(row)
    rows = []
    for same in repeats.values():
        row = same[0] | {key: median(each[key] for each in same) for key in same[0] if key not in _IDENTITY}
        met = None if row["target"] is None else row["ratio"] <= row["target"]
        rows.append(row | {"ratios": [each["ratio"] for each in same], "met": met})
    cases = list(dict.fromkeys(row["case"] for row in rows))
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "hardware": torch.cuda.get_device_name() if device == "cuda" else _processor(),
        "versions": versions,
        "rows": sorted(rows, key=lambda row: (cases.index(row["case"]), row["threads"])),
        "notes": sorted({note for outcome in outcomes for note in outcome["notes"]}),
    }


def show(results: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    console.width = max(console.width, 120) if console.is_terminal else 160
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    console.print(f"{results['hardware']}; {versions}")
    for (case, threads), group in groupby(results["rows"], lambda row: (row["case"], row["threads"])):
        cells = [_cells(row) for row in group]
        table = Table(title=f"{case}, {threads} thread(s)", title_justify="left", box=box.SIMPLE_HEAD)
        headings = list(dict.fromkeys(heading for row in cells for heading in row))
        for heading in headings:
            table.add_column(heading, justify="left" if heading in ("ours", "against", "target") else "right")
        for row in cells:
            table.add_row(*map(row.get, headings))
        console.print(table)
    if first := results.get("first_step_seconds"):
        cold, warm = first["cold"], first["warm"]
        console.print(f"First step in a new process: {cold:.2f} s with a cold cache, {warm:.2f} s warm.")
    for note in results["notes"]:
        console.print(note)


def _cells(row: Row) -> dict[str, str]:
    cells = {
        "ours": row["ours"],
        "against": row["against"],
        "our ms": f"{row['ours_ms']:.3f}",
        "their ms": f"{row['peer_ms']:.3f}",
        "ratio": f"{row['ratio']:.2f}",
        "spread": f"{min(row['ratios']):.2f}-{max(row['ratios']):.2f}",
        "target": "" if row["met"] is None else f"{row['target']:.2f} {'met' if row['met'] else 'missed'}",
    }
    if "gb_per_s" in row:
        cells["GB/s (copy)"] = f"{row['gb_per_s']:.0f} ({row['copy_gb_per_s']:.0f})"
    for key in ("launches", "uploads"):
        if key in row:
            met = "met" if row[key] <= row[f"most_{key}"] else "missed"
            cells[f"{key} (target)"] = f"{row[key]:.0f} ({row[f'most_{key}']:.0f} {met})"
    pairs = {
        "share": ("share of the step", ".1%"),
        "examples_per_s": ("examples/s", ",.0f"),
        "tokens_per_s": ("tokens/s", ",.0f"),
        "mfu": ("MFU", ".1%"),
        "gib": ("peak GiB", ".2f"),
        "bytes_per_weight": ("bytes for each weight", ".2f"),
        "host_ms": ("host ms", ".2f"),
        "device_ms": ("device ms", ".2f"),
        "launches": ("launches", ".0f"),
    }
    for key, (heading, style) in pairs.items():
        if f"ours_{key}" in row:
            cells[f"{heading} (theirs)"] = f"{row[f'ours_{key}']:{style}} ({row[f'peer_{key}']:{style}})"
            if (most := row.get(f"most_{key}")) is not None:
                met = "met" if row[f"ours_{key}"] <= most else "missed"
                cells[f"at most ({heading.split()[0]})"] = f"{most:{style}} {met}"
    return cells


def draw(results: dict[str, Any], path: Path) -> None:
    """Draw the step times at the highest thread count: ours, timm's, and those of torch's nearest fused optimizer."""
    from matplotlib.figure import Figure

    threads = max(row["threads"] for row in results["rows"] if row["case"] in SHAPES)
    times: dict[str, dict[str, float]] = defaultdict(dict)
    for row in results["rows"]:
        if row["case"] in SHAPES and row["threads"] == threads:
            times[row["case"]][row["ours"]] = row["ours_ms"]
            # Our LAMB is also a peer in another suite. That time was not taken in turns with timm's.
            if row["against"] not in _GROUPS:
                times[row["case"]][row["against"]] = row["peer_ms"]
    figure, bars = Figure(figsize=(1.4 + 3 * len(times), 3.2), layout="constrained"), {}
    for axes, case in zip(figure.subplots(1, len(times), sharey=True, squeeze=False)[0], times, strict=True):
        for offset, (label, (color, names)) in enumerate(_SERIES.items(), start=-1):
            for place, name in enumerate(names):
                if name in times[case]:
                    bars[label] = axes.barh(place + 0.27 * offset, times[case][name], 0.25, color=color)
                    axes.bar_label(bars[label], fmt=_milliseconds, padding=2, fontsize=8)
        axes.set(title=case, xlabel="ms per step", ylim=(len(_GROUPS) - 0.6, -0.5))
        axes.set_yticks(range(len(_GROUPS)), [name.replace(", ", ",\n") for name in _GROUPS])
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars.keys(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{results['hardware']}, {threads} thread(s)", fontsize=10)
    figure.savefig(path, dpi=110)


def _milliseconds(time: float) -> str:
    return f"{time:,.0f}" if time >= 100 else f"{time:.3g}"


def _processor() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1].strip()
    return platform.processor() or platform.machine()
