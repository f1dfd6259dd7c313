"""The command obeys a stop signal at any moment. Those during training are tested with the checkpoints."""

import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.train.helpers import finish, start, table, wait_for, write_recipe

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="looks at the libraries that processes have loaded")


def has_begun_to_import_torch(process):
    return any("libtorch" in library.path for library in process.memory_maps())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_during_the_imports_ends_the_command_with_one_line(tmp_path, number):
    process = start("-m", "longstride", "train", "digits", cwd=tmp_path)
    while not has_begun_to_import_torch(psutil.Process(process.pid)):
        time.sleep(0.002)
    process.send_signal(number)
    assert finish(process, status=128 + number) == f"Stopped by {number.name}.\n"
    assert not list(tmp_path.iterdir())


def test_code_that_swallows_every_exception_does_not_swallow_a_signal(tmp_path):
    (tmp_path / "stubborn.py").write_text(
        "import contextlib, pathlib, time\n"
        "def data():\n"
        "    while True:\n"
        "        with contextlib.suppress(BaseException):\n"
        "            pathlib.Path('waiting').touch()\n"
        "            time.sleep(1)\n"
    )
    recipe = write_recipe(tmp_path / "recipe.toml", table(data={"name": "stubborn:data"}))
    process = start("-m", "longstride", "advise", recipe, cwd=tmp_path)
    wait_for(process, tmp_path, "waiting")
    process.send_signal(signal.SIGINT)
    assert finish(process, status=128 + signal.SIGINT) == "Stopped by SIGINT.\n"


@pytest.mark.parametrize("arguments", ["train digits --nproc 2", "bench"])
def test_a_signal_while_processes_are_starting_leaves_none_behind(tmp_path, arguments):
    process = start("-m", "longstride", *arguments.split(), cwd=tmp_path)
    launcher, workers = psutil.Process(process.pid), []
    while process.poll() is None and not workers:
        time.sleep(0.01)
        with suppress(psutil.NoSuchProcess):
            started = [child for child in launcher.children() if child.cmdline() != launcher.cmdline()]
            workers = list(filter(has_begun_to_import_torch, started))
    process.send_signal(signal.SIGTERM)
    output = finish(process, status=128 + signal.SIGTERM)
    assert "Stopped by SIGTERM" in output
    assert "Traceback" not in output
    assert [worker.is_running() for worker in workers] in ([False], [False, False])
