import os
import re
import select
import sys
from importlib.metadata import version

import pytest

from longstride.train.recipe.file import bundled, load_recipe
from tests.processes import finish, start
from tests.train import files
from tests.train.helpers import command, result, table, write_recipe


@pytest.mark.slow
def test_the_demo_reaches_97_percent_on_the_fused_back_end(tmp_path):
    output = command("train", "digits", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    (out,) = (tmp_path / "runs").iterdir()
    assert re.fullmatch(r"digits-\d{8}-\d{6}-n1", out.name)
    outcome = result(out)
    assert outcome["accuracy"] >= 0.97
    expected = {"backend": "numba", "examples": 360, "steps": 180, "batch_size": 512, "world_size": 1}
    assert outcome.items() >= expected.items()
    assert "update 180/180" in output
    assert "\x1b" not in output
    assert "Warning" not in output


def test_a_terminal_gets_a_bar(tmp_path):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    script = (
        f"import os; os.dup2(os.open({os.ttyname(theirs)!r}, os.O_WRONLY | os.O_NOCTTY), 1);"
        "from longstride.__main__ import main; main()"
    )
    recipe = write_recipe(tmp_path / "mine.toml", table())
    process, shown = start("-c", script, "train", recipe, cwd=tmp_path, TERM="xterm"), b""
    while process.poll() is None or select.select([ours], [], [], 0)[0]:
        if select.select([ours], [], [], 0.02)[0]:
            shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    finish(process)
    assert b"\x1b[" in shown
    assert b"examples/s" in shown


def test_a_flag_turns_progress_off_and_runs_in_one_second_get_their_own_folders(longstride, tmp_path):
    recipe = write_recipe(tmp_path / "mine.toml", table())
    assert "update 12/12" in longstride("train", recipe)
    assert "update 12/12" not in longstride("train", recipe, "--no-progress")
    assert len(list(tmp_path.glob("runs/mine-*/result.json"))) == 2


def test_data_and_set_reach_the_run_and_the_scaled_learning_rate_is_printed(longstride, tmp_path):
    data = files.fashion_mnist(tmp_path / "some data")
    scaling = "reference_batch_size=10", "lr_scaling=sqrt", "batch_size=40", "optimizer.lr=0.01", "epochs=2"
    flags = [part for override in scaling for part in ("--set", override)]
    output = longstride("train", "fashion-lamb", "--data", data, "--out", "out", *flags)
    assert "lr 0.01 at batch 10 becomes 0.02 at batch 40" in output
    assert result(tmp_path / "out")["steps"] == 4


def test_a_recipe_finds_the_users_module_in_the_working_folder(longstride, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    (tmp_path / "my_own_model.py").write_text(
        "from torch import nn\n"
        "def build(num_classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.LazyLinear(num_classes))\n"
    )
    output = longstride("train", "digits", "--set", "model.name=my_own_model:build", "--set", "max_steps=2")
    assert "650 weights" in output


def test_recipes_lists_them_and_prints_a_recipe_that_can_be_copied(longstride, tmp_path):
    assert [line.split()[0] for line in longstride("recipes").splitlines()] == list(bundled())
    (tmp_path / "copy.toml").write_text(longstride("recipes", "fashion-lars"))
    assert load_recipe("copy.toml") == load_recipe("fashion-lars")


def test_schedule_shows_every_bundled_recipe_without_its_data(longstride, tmp_path):
    output = longstride("schedule", *bundled())
    assert all(f"{name}: " in output for name in bundled())
    assert re.search(r"785\s+17\s+peak", output)
    assert "•" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.minimums
def test_schedule_overlays_recipes_in_a_file(longstride, tmp_path):
    longstride("schedule", "fashion-lars", "fashion-lamb", "--plot", "rates.svg")
    drawing = (tmp_path / "rates.svg").read_text()
    assert "fashion-lars" in drawing
    assert "fashion-lamb" in drawing
    longstride("schedule", "digits", "--plot", "rates.PNG")
    assert (tmp_path / "rates.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_files_name_is_shown_as_text_in_the_terminal_and_in_a_plot(longstride, tmp_path):
    names = [write_recipe(tmp_path / name, table()).name for name in ("_$a^$.toml", "\x1b[2J.toml")]
    assert "\x1b" not in longstride("schedule", *names, "--plot", "rates.svg")
    assert all(text in (tmp_path / "rates.svg").read_text() for text in ("$a^$", r"\x1b[2J"))
    assert r"\x1b[1m.toml" in longstride("train", "\x1b[1m.toml", status=1)


@pytest.mark.minimums
def test_a_tilde_in_out_and_from_is_the_home_folder(longstride, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    recipe = write_recipe(tmp_path / "mine.toml", table())
    longstride("train", recipe, "--out=~/first", "--set=max_steps=4")
    assert "Going on from" in longstride("train", recipe, "--out=~/second", "--from=~/first")
    assert result(tmp_path / "home" / "second")["steps"] == 12


@pytest.mark.minimums
def test_the_version_is_shown_without_a_command(longstride):
    assert longstride("--version") == f"longstride {version('longstride')}\n"


@pytest.mark.minimums
@pytest.mark.parametrize("name", ["train", "recipes", "schedule", "sweep", "advise", "profile", "bench"])
def test_each_command_has_its_help(longstride, name):
    assert longstride(name, "--help").startswith(f"Usage: longstride {name} [OPTIONS]")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train digit", "Did you mean 'digits'?"),
        ("train digits --set epoch=1", "Did you mean 'epochs'?"),
        ("train digits --set optimizer.dialect=optx", "'optax'"),
        ("train digits --nproc 0", "--nproc must be at least 1"),
        ("train digits --out file", "file is a file"),
        ("train digits --out file/inside", "Cannot write file/inside"),
        ("bench --case resnet5", "Did you mean 'resnet50'?"),
        ("recipes cifar", "Did you mean 'cifar10'?"),
        ("schedule digits --plot rates.txt", ".png, .svg or .pdf"),
        ("schedule digits --plot absent/rates.png", "Cannot write absent/rates.png"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(longstride, tmp_path, arguments, message):
    (tmp_path / "file").touch()
    (line,) = longstride(*arguments.split(), status=1).splitlines()
    assert line.startswith("Error: ")
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_without_the_train_extra_the_command_names_it():
    script = "import sys; sys.modules['typer'] = None; from longstride.__main__ import main; main()"
    (line,) = finish(start("-c", script, fresh=True), status=1).splitlines()
    assert "pip install 'longstride[train]'" in line
