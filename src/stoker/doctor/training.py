"""Lets a script train for a few steps under `stoker doctor`, and then examines its loaders.

Runs in the script. Of several processes, the first to iterate over a loader is examined.
"""

import atexit
import functools
import inspect
import json
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from stoker.doctor.edits import LoaderCall, call_that_makes
from stoker.doctor.estimate import StepCost
from stoker.doctor.examine import Patient, batch_size_of, examine
from stoker.doctor.loops import TimedLoop
from stoker.doctor.script import MEASURING, REPORT
from stoker.doctor.undo import LOOP_BEGAN
from stoker.engine.sampling.epoch import length
from stoker.frameworks.patching import TorchLoader
from stoker.frameworks.trainers import build_later_loaders, is_in_trainer
from stoker.frameworks.wrapping import wrap_on_import
from stoker.metrics import clock
from stoker.registry import name_of
from stoker.system import forks

_STEP_SHARE, _TRIAL_SHARE = 1 / 6, 2 / 3
"""The shares of the budget for timing the step, and for the trials."""
_MAX_LOADERS, _MAX_UNFED_STEPS = 4, 50
_PARENT_SECONDS = 30
_BUSY_SHARE = 0.2
_NATIVE_WRITERS = {
    ("torch.serialization", "save"): "f",
    ("torch.jit._serialization", "save"): "f",
    ("safetensors.torch", "save_file"): "filename",
    ("h5py._hl.files", "make_fid"): "name",
}
"""Functions that write where the journal cannot see, with the parameter that names the file."""


class MadeLoader(NamedTuple):
    name: str
    reference: "weakref.ref[TorchLoader[Any]]"
    dataset: Any
    call: LoaderCall | None


class ScriptDoctor:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._orders, self._folder = orders, Path(orders["folder"])
        self._made: list[MadeLoader] = []
        self._iterated: dict[int, TorchLoader[Any]] = {}
        self._in_inference: set[int] = set()
        """The ids of the datasets that the script reads under `torch.inference_mode()`."""
        self._passes: dict[int, int] = {}
        """How often an epoch reads a dataset, by its id, if that was seen in mid-epoch."""
        self._loops: weakref.WeakSet[TimedLoop] = weakref.WeakSet()
        self._fed: TimedLoop | None = None
        """The loop that trains."""
        self._latest: TimedLoop | None = None
        self._backwards: list[float] = []
        """The times of the backward passes since the latest batch."""
        self._chosen_pid, self._stopping = 0, threading.Lock()

    def _is_examined(self) -> bool:
        """Return whether this process is the one to examine, which the first to ask becomes."""
        if not self._chosen_pid:
            try:
                (self._folder / "chosen").touch(exist_ok=False)
                self._chosen_pid = os.getpid()
            except OSError:
                self._chosen_pid = -1
        return self._chosen_pid == os.getpid() and not self._stopping.locked()

    def on_made(self, loader: TorchLoader[Any]) -> None:
        name, call = name_of(loader, "made"), call_that_makes(loader)
        self._made.append(MadeLoader(name, weakref.ref(loader), loader.dataset, call))

    def on_iter(self, loader: TorchLoader[Any], begin: Callable[[], Any]) -> Any:
        if not self._is_examined():
            return begin()
        if torch.is_inference_mode_enabled():
            self._in_inference.add(id(loader.dataset))
        if (fed := self._fed) is not None and loader.dataset is not fed.loader.dataset:
            # One batch may be a mere look, which is a part of the step. A second one is a pass.
            return TimedLoop(loader, begin(), 0.0, functools.partial(self._stop_in_pass, fed))
        # An epoch has ended unseen: it was cut short by a limit on its steps, or read ahead.
        if self._fed is not None or (id(loader) in self._iterated and len(self._backwards) > 1):
            self.stop(self._fed)
        (self._folder / LOOP_BEGAN).touch()
        self._iterated[id(loader)] = loader
        loop = TimedLoop(loader, begin(), _STEP_SHARE * self._orders["budget"], self.stop)
        self._loops.add(loop)
        self._latest = loop
        return loop

    def _stop_in_pass(self, fed: TimedLoop, other: TimedLoop) -> NoReturn:
        """Stop in a pass over another loader, which is taken to recur after as many steps."""
        other.close_workers()
        self._passes[id(other.loader.dataset)] = max(1, (length(fed.loader) or 0) // fed.count)
        self.stop(fed)

    def on_backward(self) -> None:
        if not self._is_examined():
            return
        latest = max(self._loops, key=lambda loop: loop.handed_at, default=None)
        if latest is not None and latest.handed_at:
            latest.on_backward()
        elif is_in_trainer():  # it has read a whole short epoch ahead, and would go on to save
            self.stop(self._fed)
        # Backward passes also come before training, so it takes a loop's next batch to tell.
        if self._backwards and self._backwards[0] < (0.0 if latest is None else latest.handed_at):
            self._fed = latest if self._fed is None else self._fed
            self._backwards.clear()
        if not self._backwards and not self._iterated:
            (self._folder / LOOP_BEGAN).touch()
        self._backwards.append(clock())
        is_long = clock() - self._backwards[0] > self._orders["budget"]
        if is_long or len(self._backwards) >= _MAX_UNFED_STEPS:
            self.stop(self._fed)

    def on_exit(self) -> None:
        has_failed = hasattr(sys, "last_value")
        if self._made and not has_failed and self._is_examined():
            is_inference = self._fed is None and not self._backwards
            self._leave_report(self._latest if is_inference else self._fed)

    def stop(self, loop: TimedLoop | None) -> NoReturn:
        """Report, and wait to be killed. An exception could be caught by the script."""
        self._leave_report(loop)
        time.sleep(_PARENT_SECONDS)
        os._exit(1)

    def _leave_report(self, loop: TimedLoop | None) -> None:
        self._stopping.acquire()  # any other thread that gets here waits for the end
        (self._folder / MEASURING).touch()
        try:
            report = self._examine(loop)
        except Exception as error:
            traceback.print_exc()
            report = {"loaders": [], "doctor": {"problems": [f"The doctor failed: {error!r}"]}}
        forks.flush_output()
        (partial := self._folder / "partial").write_text(json.dumps(report))
        partial.replace(self._folder / REPORT)

    def _examine(self, loop: TimedLoop | None) -> dict[str, Any]:
        for each in list(self._loops):
            each.close_workers()
        _kept, notes = build_later_loaders(), []  # held, since only weak references are recorded
        if not (patients := self._patients(loop)):
            problem = "The script trains without a torch DataLoader, which stoker could replace."
            return {"loaders": [], "doctor": {"problems": [problem]}}
        if len(patients) > _MAX_LOADERS:
            notes.append(f"Only the first {_MAX_LOADERS} of {len(patients)} loaders were tried.")
        if loop is not None and not loop.trains:
            notes.append("The loop that was timed has no backward pass, so it may not be training.")
        elif len(patients) == 1 and loop is not None:
            notes.append("A loader that the script makes after its first steps is not counted.")
        if loop is not None and loop.queued_share > _BUSY_SHARE:
            notes.append(
                f"The machine is busy: the step waited for a core {loop.queued_share:.0%} of its "
                "time. Do not rely on these times or on the result; run again when it is idle."
            )
        began = time.time() if loop is None else loop.began + loop.warm_up_seconds
        budget = _TRIAL_SHARE * self._orders["budget"]
        report = examine(patients[:_MAX_LOADERS], budget, began - self._orders["began"])
        report["doctor"].setdefault("notes", []).extend(notes)
        return report

    def _loaders(self, loop: TimedLoop | None) -> list[TorchLoader[Any]]:
        """Return one loader for each dataset, since frameworks rebuild the user's loaders."""
        alive = [made.reference() for made in reversed(self._made)]
        by_dataset: dict[int, TorchLoader[Any]] = {}
        for loader in [None if loop is None else loop.loader, *self._iterated.values(), *alive]:
            if loader is not None and length(loader) != 0:
                by_dataset.setdefault(id(loader.dataset), loader)
        return list(by_dataset.values())

    def _patients(self, loop: TimedLoop | None) -> list[Patient]:
        given = self._orders["step"]
        step = StepCost(given) if given is not None else None
        step = step or (None if loop is None else loop.step) or StepCost()
        patients: list[Patient] = []
        for loader in self._loaders(loop):
            own = [x for x in self._made if x.reference() is loader]
            alike = [x for x in self._made if x.dataset is loader.dataset]
            made = next((x for x in own + alike if x.call), next(iter(own + alike), None))
            name, scale = made.name if made else name_of(loader, "first read"), 1.0
            if patients:  # another loader's step is taken to be a forward pass
                scale = batch_size_of(loader) / batch_size_of(patients[0].loader)
                scale *= 1.0 if loop is None else loop.forward_share
            if name in (x.name for x in patients):
                name += f" (loader {len(patients) + 1})"
            key, call = id(loader.dataset), made and made.call
            use = self._passes.get(key, 1), key in self._in_inference
            patients.append(Patient(name, loader, step.times(scale), call, *use))
        return patients


def _announce_write(parameter: str, write: Any, /, *arguments: Any, **keywords: Any) -> Any:
    given = inspect.signature(write).bind(*arguments, **keywords).arguments
    if (mode := given.get("mode", "w")) != "r":
        flags = os.O_WRONLY | os.O_TRUNC if mode == "w" else os.O_RDWR
        sys.audit("open", given.get(parameter), "w", flags)
    return write(*arguments, **keywords)


def start(orders: dict[str, Any]) -> None:
    doctor = ScriptDoctor(orders)
    build, begin, backward = TorchLoader.__init__, TorchLoader.__iter__, torch.autograd.backward

    @functools.wraps(build)
    def build_and_record(loader: TorchLoader[Any], *arguments: Any, **options: Any) -> None:
        build(loader, *arguments, **options)
        doctor.on_made(loader)

    @functools.wraps(begin)
    def begin_and_time(loader: TorchLoader[Any]) -> Any:
        return doctor.on_iter(loader, functools.partial(begin, loader))

    @functools.wraps(backward)
    def note_and_go_backward(*arguments: Any, **keywords: Any) -> Any:
        doctor.on_backward()
        return backward(*arguments, **keywords)

    setattr(TorchLoader, "__init__", build_and_record)  # noqa: B010
    setattr(TorchLoader, "__iter__", begin_and_time)  # noqa: B010
    torch.autograd.backward = note_and_go_backward
    for (module, name), parameter in _NATIVE_WRITERS.items():
        wrap_on_import(module, name, functools.partial(_announce_write, parameter))
    atexit.register(doctor.on_exit)
