"""One rank of a real job: profiles each recipe, and notes what the kernel says that the rank sends in an update."""

import json
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from longstride.bench import link
from longstride.profiling import command, measuring
from longstride.train.distributed.strategies import large_models
from longstride.train.recipe.keys import validate


def profile(folder, name, recipe, ranks=None):
    """Return the profile, with the bytes of its counted update by the kernel's count."""
    count_update, on_wire, recipe = measuring._count_update, [], dict(recipe)

    def counted(*arguments):
        dist.barrier()
        before, counter = link.bytes_sent(), count_update(*arguments)
        dist.barrier()
        on_wire.append(link.bytes_sent() - before)
        return counter

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measuring, "_SECONDS_WANTED", 0)
        patch.setattr(measuring, "_count_update", counted)
        if recipe.pop("large", False):
            patch.setattr(large_models, "_LARGE_MODEL", 1)
        found = command.profile(validate(recipe, name), folder / name, name, None, ranks)
    return found | {"on_wire": on_wire[0]}


if __name__ == "__main__":
    folder, ranks = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None
    if ranks is None:
        dist.init_process_group("gloo")
    for name, recipe in json.loads((folder.parent / "jobs.json").read_text()).items():
        found = profile(folder, name, recipe, ranks)
        if ranks or dist.get_rank() == 0:
            (folder / f"{name}.json").write_text(json.dumps(found))
