"""Signals, exits and unusual hosts."""

import os
import signal
import threading

import psutil
import pytest
from support import FORK, PATIENCE, Calls, assert_gone, big, run_script, started_script

import stoker
from stoker.pools.process.launcher import FINISH_SECONDS

CONTEXTS = ["fork", "spawn"]


def whole_job(trainer):
    process = psutil.Process(trainer.pid)
    return [*process.children(recursive=True), process]


@pytest.mark.parametrize("context", CONTEXTS)
def test_ctrl_c_gives_one_traceback(tmp_path, context):
    source = """
        import signal, sys, time, stoker
        from support import Calls
        options = dict(num_workers=2, multiprocessing_context=sys.argv[1])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dataset = Calls(lambda i: i < 2 or time.sleep(999))
        for i, _ in enumerate(stoker.DataLoader(dataset, **options)):
            print(i, flush=True)
    """
    with started_script(tmp_path, source, context) as trainer:
        assert trainer.stdout.readline() + trainer.stdout.readline() == "0\n1\n"
        job = whole_job(trainer)
        for process in job:
            process.send_signal(signal.SIGINT)
        errors = trainer.communicate(timeout=PATIENCE)[1]
        assert (errors.count("Traceback"), errors.count("KeyboardInterrupt")) == (1, 1)
        assert_gone(job)


@pytest.mark.parametrize("context", CONTEXTS)
def test_after_sigterm_to_the_whole_job_the_trainer_can_finish(tmp_path, context):
    source = """
        import os, signal, sys, stoker
        from support import Calls
        options = dict(num_workers=2, multiprocessing_context=sys.argv[1])
        loader = stoker.DataLoader(Calls(int, 50), None, **options)
        signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"handler\\n"))
        batches = iter(loader)
        print(next(batches), next(batches), flush=True)
        input()
        print(sum(batches), loader.state_dict()["epoch"]["delivered"])
    """
    with started_script(tmp_path, source, context) as trainer:
        assert trainer.stdout.readline() == "0 1\n"
        for process in whole_job(trainer):
            process.terminate()
        assert trainer.stdout.readline() == "handler\n"
        assert trainer.communicate("\n", PATIENCE) == (f"{sum(range(2, 50))} 50\n", "")


@pytest.mark.parametrize("context", CONTEXTS)
def test_sigkill_of_the_trainer_leaves_nothing(tmp_path, context):
    source = """
        import ctypes, sys, stoker
        from support import Calls, big
        options = dict(num_workers=2, multiprocessing_context=sys.argv[1])
        dataset = Calls(lambda i: big(i) if i < 2 else ctypes.PyDLL(None).sleep(999))
        batches = iter(stoker.DataLoader(dataset, **options))
        held = next(batches), next(batches)
        print(flush=True)
        input()
    """
    with started_script(tmp_path, source, context) as trainer:
        trainer.stdout.readline()
        job = whole_job(trainer)
        named = [x.path for p in job for x in p.memory_maps() if x.path.startswith("/dev/shm")]
        trainer.kill()
        trainer.wait()
        assert_gone(job, FINISH_SECONDS + 2)
        assert named == []


def test_a_killed_trainers_worker_finishes_its_sample_and_no_other(tmp_path):
    source = """
        import os, pathlib, sys, psutil, stoker
        from support import Calls, assert_gone
        trainer = psutil.Process()
        def write(index):
            print(flush=True)
            assert_gone([trainer])
            psutil.wait_procs([psutil.Process().parent()], 0.5)  # the launcher gives it time
            pathlib.Path(sys.argv[1], f"{index}.done").touch()
        next(iter(stoker.DataLoader(Calls(write), 8, num_workers=1)))
    """
    with started_script(tmp_path, source, tmp_path) as trainer:
        trainer.stdout.readline()
        job = whole_job(trainer)
        trainer.kill()
        trainer.wait()
        assert_gone(job)
    assert [path.name for path in tmp_path.glob("*.done")] == ["0.done"]


@pytest.mark.parametrize("moment", ["leaving", "flushing"])
def test_sigterm_for_a_worker_that_is_already_ending_prints_nothing(tmp_path, moment):
    source = """
        import os, signal, sys, stoker
        from support import Calls
        def terminate():
            os.write(1, b"SIGTERM\\n")
            signal.raise_signal(signal.SIGTERM)
        def leaving(_index):
            real = signal.signal
            def just_too_late(*arguments):
                signal.signal = real
                terminate()
                return real(*arguments)
            signal.signal = just_too_late
        def flushing(_index):
            class Output:
                def flush(self):
                    sys.stdout = sys.__stdout__
                    terminate()
            sys.stdout = Output()
            signal.raise_signal(signal.SIGTERM)
        with stoker.DataLoader(Calls(globals()[sys.argv[1]], 1), None, num_workers=1) as loader:
            try:
                list(loader)
            except RuntimeError as error:
                assert sys.argv[1] == "flushing" and "SIGTERM" in str(error)
    """
    with started_script(tmp_path, source, moment) as trainer:
        assert trainer.communicate(timeout=PATIENCE) == ("SIGTERM\n", "")
        assert trainer.returncode == 0


def total(context="fork"):
    loader = stoker.DataLoader(Calls(big), num_workers=2, multiprocessing_context=context)
    return sum(batch.numpy().mean() for batch in loader)


@pytest.mark.parametrize("context", CONTEXTS)
def test_in_a_daemon_forked_from_a_process_that_is_using_a_loader(context):
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    with stoker.DataLoader(Calls(int), None, **options) as loader:
        batches = iter(loader)
        assert next(batches) == 0

        def child():
            os._exit(0 if total(context) == 28 and list(loader) == list(range(8)) else 1)

        process = FORK.Process(target=child, daemon=True)
        process.start()
        process.join(PATIENCE)
        assert process.exitcode == 0
        assert list(batches) == list(range(1, 8))


@pytest.mark.parametrize("workers", [2, "auto"])
def test_workers_outlive_the_thread_that_started_them(workers):
    loader, made = stoker.DataLoader(Calls(int, 50), None, num_workers=workers), []
    thread = threading.Thread(target=lambda: made.append(iter(loader)) or next(made[0]))
    thread.start()
    thread.join(PATIENCE)
    assert list(made[0]) == list(range(1, 50))


@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "reap"])
def test_beside_subprocesses_a_sigchld_handler_and_a_long_tmpdir(tmp_path, handler):
    folder = tmp_path.joinpath(*["long" * 25] * 5)
    folder.mkdir(parents=True)
    source = f"""
        import contextlib, os, signal, subprocess, stoker
        from support import Calls, big
        def reap(*_):
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]: pass
        def epoch(context):
            options = dict(num_workers=2, multiprocessing_context=context)
            with stoker.DataLoader(Calls(big), **options) as loader:
                return len(list(loader))
        own = subprocess.Popen(["sh", "-c", "read x; exit 7"], stdin=subprocess.PIPE)
        epoch("fork")
        own.stdin.close()
        print(epoch("fork"), own.wait())
        signal.signal(signal.SIGCHLD, {handler})
        print([epoch(context) for context in ("fork", "spawn") * 3])
    """
    assert run_script(tmp_path, source, TMPDIR=str(folder)) == f"8 7\n{[8] * 6}\n"
