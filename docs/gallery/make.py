"""Draw the gallery in docs/schedules.md: `python docs/gallery/make.py [FOLDER]`.

Each picture is made from the call printed beside it on that page, so the two cannot disagree.
"""

import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

from longstride import schedules

HERE = Path(__file__).parent
ROW = re.compile(r"^\| `(?P<call>[^`]+)` \|.*\| !\[.*\]\(gallery/(?P<file>\w+\.png)\) \|$", re.MULTILINE)


def main(folder: Path) -> None:
    names = {**vars(schedules), "fall": schedules.cosine(1.0, 0.0, steps=40)}
    for row in ROW.finditer((HERE.parent / "schedules.md").read_text(encoding="utf-8")):
        figure = Figure(figsize=(2.4, 1.2), dpi=100)
        ax = figure.add_axes((0.1, 0.2, 0.83, 0.76))
        schedules.plot(eval(row["call"], names), steps=100, ax=ax)
        ax.set(xlabel="", ylabel="", xticks=[0, 50, 100], yticks=[0, 1], ylim=(-0.05, 1.05))
        ax.tick_params(labelsize=8)
        figure.savefig(folder / row["file"], metadata={"Software": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE)
