"""Whole programs, where nothing is forked."""

import json
import subprocess
import sys

import psutil
import pytest
from spawning import FRESH
from support import assert_gone, run_script, script_command, script_environment, started_script

pytestmark = pytest.mark.timeout(400)


def test_each_worker_imports_the_script_and_ends_as_python_does(tmp_path):
    (folder := tmp_path / "my dätä").mkdir()
    assert not any(psutil.pid_exists(int(pid)) for pid in run_script(folder, FRESH).split())


def test_ctrl_c_is_the_trainers_and_no_worker_outlives_it(tmp_path):
    source = """
    import os, signal, threading, stoker
    from support import Calls

    if __name__ == "__main__":
        def stuck(index):
            signal.raise_signal(signal.SIGINT)
            return threading.Event().wait() if index else os.getpid()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        options = dict(num_workers=1, multiprocessing_context="spawn")
        batches = iter(stoker.DataLoader(Calls(stuck, 2), None, **options))
        worker = next(batches)
        try:
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start() if os.name == "nt" \\
                else threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            next(batches)
        except KeyboardInterrupt:
            print(worker, flush=True)
        input()
    """
    with started_script(tmp_path, source) as trainer:
        worker = psutil.Process(int(trainer.stdout.readline() or trainer.stderr.read()))
        trainer.kill()
        assert_gone([worker])


def test_a_script_that_fails_to_import_says_why(tmp_path):
    source = """
        import pytest, stoker
        assert __name__ == "__main__", "only once"
        if __name__ == "__main__":
            with pytest.raises(AssertionError, match="only once"):
                list(stoker.DataLoader(range(4), num_workers=1, multiprocessing_context="spawn"))
            print("told")
    """
    assert run_script(tmp_path, source) == "told\n"


TRAINING = """
    import sys, torch

    class Données(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return torch.rand(3) + sum(range(2000))

    if __name__ == "__main__":
        print(len(list(torch.utils.data.DataLoader(Données(), 8))), ascii(sys.argv[1:]))
        sys.exit(7)
"""


def stoker_command(folder, *arguments):
    (folder := folder / "my dätä 图").mkdir()
    script_command(folder, TRAINING, "train.py")
    return subprocess.run(
        [sys.executable, "-m", "stoker", *arguments],
        capture_output=True,
        encoding="cp437",
        cwd=folder,
        env=script_environment(PYTHONIOENCODING="cp437"),
        timeout=380,
    )


def test_run_keeps_the_scripts_arguments_output_and_exit_code(tmp_path):
    done = stoker_command(tmp_path, "run", "--html", "图.html", "train.py", 'a "b" 图')
    assert (done.returncode, done.stdout) == (7, """8 ['a "b" \\u56fe']\n"""), done.stderr
    assert "DataLoader over Données" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_run_checks(tmp_path):
    done = stoker_command(tmp_path, "run", "--check", "3", "train.py")
    assert done.returncode == 0 and "equal, bit for bit" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_the_doctor_tries_both_engines(tmp_path):
    done = stoker_command(tmp_path, "doctor", "train.py:Données", "--budget", "5", "--json")
    assert done.returncode == 0, done.stderr
    advice = json.loads(done.stdout)["doctor"]
    assert {trial["engine"] for trial in advice["trials"]} == {"stoker", "torch"}
    assert "torch.rand" in str(advice["explanation"]["lines"]) and not advice["problems"]
