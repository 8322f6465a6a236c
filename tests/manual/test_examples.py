import subprocess
import sys
from pathlib import Path

import pytest
from deferring import write_photos

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments):
    command = [sys.executable, str(EXAMPLES / name), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=110, check=False)


def test_the_demo_trains_to_equal_losses():
    done = run_example("demo.py", "--epochs", "2")
    assert done.returncode == 0, done.stderr
    assert "The losses are equal" in done.stdout and "once a batch" in done.stdout


def test_the_demo_trains_on_a_folder(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        write_photos(tmp_path / name)
    done = run_example("demo.py", "--data", str(tmp_path), "--epochs", "1")
    assert "The losses are equal" in done.stdout, done.stderr


@pytest.mark.parametrize("folder", [".", "missing"])
def test_the_demo_explains_a_wrong_folder(tmp_path, folder):
    done = run_example("demo.py", "--data", str(tmp_path / folder))
    assert done.returncode == 1
    assert "for each class" in done.stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("active_learning.py", "epoch 7: 240 labels"),
        ("inference.py", "request 3: 21 images"),
        ("on_device.py", "resident: 10 epochs"),
    ],
)
def test_example(name, expected):
    done = run_example(name)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout
