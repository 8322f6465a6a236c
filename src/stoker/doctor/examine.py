"""`stoker doctor`: measures each loader under four settings, and says which edit to make."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from stoker import ranks, torch_internals
from stoker.doctor import estimate
from stoker.doctor.edits import LoaderCall, edit_for
from stoker.doctor.estimate import (
    AUTO,
    CACHE,
    PROMISED_EPOCHS,
    SWAP,
    TORCH,
    LoaderResults,
    StepCost,
)
from stoker.doctor.measuring import Measurement, measure
from stoker.doctor.trials import TrialSetting, own_options, trial_options
from stoker.engine.config import spec_of, why_torchs_engine
from stoker.engine.context import LoaderContext
from stoker.engine.sampling.epoch import length
from stoker.frameworks.patching import TorchLoader
from stoker.metrics import clock
from stoker.options import Options
from stoker.pipeline import may_cache
from stoker.profiling.apart import SPAWN_SECONDS, TrialFailed, TrialHung, in_subprocess
from stoker.profiling.explanation import explain_loader
from stoker.profiling.lines import CACHE_IS_OFF
from stoker.sizes import format_arguments
from stoker.stats.verdict import WAITING

_OPTIONS: dict[str, dict[str, Any]] = {SWAP: {}, CACHE: {"cache_bytes": "auto"}}
_OPTIONS[AUTO] = {"num_workers": "auto"}
_CACHE_DOES_NOT_PAY = "the cache could keep this, but its trial showed no gain worth an edit"
_FORKS_HANG = (
    "Loading hangs in a fork of the script, under torch too, so the trials were spawned. A library "
    "has most likely started threads: with workers, read no sample in the main process."
)
_PATIENCE_SECONDS = 60.0
"""A trial needs a few batches however slow they are, and fails only after so long."""
_MEASURED_SHARE = 0.75
"""The share of a trial's time that is measured. The rest starts and ends its processes."""


class Patient(NamedTuple):
    """A loader to examine. The first one is the training loader."""

    name: str
    loader: TorchLoader[Any]
    step: StepCost
    call: LoaderCall | None = None
    passes: int = 1
    is_inference: bool = False
    """Whether the script reads it under `torch.inference_mode()`, where less is compiled."""

    @contextlib.contextmanager
    def own_modes(self) -> Iterator[None]:
        """Replace the modes in which the script was stopped, which may be its validation's."""
        with torch.inference_mode(self.is_inference), torch.autocast("cpu", enabled=False):
            yield


def batch_size_of(loader: TorchLoader[Any]) -> int:
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else 1


def explained(
    loader: TorchLoader[Any], options: Options, findings: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Return what `explain(profile=True)` says of a loader with those options, as plain data."""
    context = LoaderContext()
    vars(context.profile.decision).update(findings or {})
    found = explain_loader(loader, options, context, profile=True)
    lines = [line._asdict() for line in found.lines]
    notes = dataclasses.replace(found, cache="", steps=[]).details()
    return {"headline": found.headline, "notes": notes, "lines": lines}


def _settings(loader: TorchLoader[Any]) -> dict[str, TrialSetting]:
    workers, own = int(loader.num_workers), own_options(loader)
    swap = TrialSetting("stoker", workers, dynamic=own is not None and own.schedule == "dynamic")
    settings = {TORCH: TrialSetting("torch", workers), SWAP: swap}
    if may_cache(spec_of(loader, trial_options(loader, swap))):
        settings[CACHE] = swap._replace(caches=True)
    if not torch_internals.is_stream(loader):  # a stream's worker count decides its data
        settings[AUTO] = TrialSetting("stoker", "auto")
    return settings


def _current(loader: TorchLoader[Any], settings: dict[str, TrialSetting]) -> str:
    if (own := own_options(loader)) is None:
        return TORCH
    if own.auto and AUTO in settings:
        return AUTO
    return CACHE if own.has_cache(loader.num_workers) and CACHE in settings else SWAP


def _agree(one: Measurement, other: Measurement, epochs: int = 2) -> bool:
    if one.is_whole and other.is_whole and one.batches != other.batches:
        return False
    return all(
        x == other.contents.get(key, x) for key, x in one.contents.items() if key[0] < epochs
    )


class _Examination:
    def __init__(self, budget: float) -> None:
        self.problems: list[str] = []
        self._budget, self._deadline = budget, clock() + budget
        self.forks = not SPAWN_SECONDS
        """Whether trials are forked. A fork hangs on a thread pool that the script has started."""

    def _trial(
        self, patient: Patient, setting: TrialSetting, seconds: float, most: float | None = None
    ) -> Measurement:
        started, measured = clock(), _MEASURED_SHARE * seconds
        run = functools.partial(measure, patient.loader, setting, measured, os.getpid(), most)
        try:
            with patient.own_modes():
                return in_subprocess(run, max(self._budget, _PATIENCE_SECONDS), self.forks)  # type: ignore[no-any-return]
        except TrialHung:
            if not self.forks or setting.engine != "torch":
                raise
            self.forks = False
        finally:
            if not self.forks:  # only the measured time counts against the budget
                self._deadline += clock() - started - seconds
        return self._trial(patient, setting, seconds, most)

    def results_of(
        self, patient: Patient, share: float, earlier: list[LoaderResults]
    ) -> LoaderResults | None:
        """Try a loader's settings in that share of the time that is left.

        With no time left, it still gets those that the earlier loaders gain from. Leaving it out
        would overstate the whole run's gain, and give half of an edit.
        """
        loader, name = patient.loader, patient.name
        if reason := why_torchs_engine(loader):
            self.problems.append(f"{name}: torch's own iterator runs {reason}.")
            return None
        settings = _settings(loader)
        sizes = batch_size_of(loader), length(loader), length(loader.dataset)
        results = LoaderResults(patient.step, ranks.cores_for_rank(), *sizes)
        results.current, results.passes = _current(loader, settings), patient.passes
        trials = len(settings) + (not earlier)  # the training loader's baseline is tried twice
        seconds = max(0.0, share * (self._deadline - clock()) / trials)
        if earlier and not seconds:
            chosen = {estimate.choose(earlier, keeps_batches=x) for x in (True, False)} - {None}
            needed = {x if x in settings else SWAP for x in chosen} | {TORCH, results.current}
            settings = {key: setting for key, setting in settings.items() if key in needed}
            self.problems.append(f"{name}: time ran out. Raise --budget to try every setting.")
        for key, setting in settings.items():
            if os.isatty(2):
                print(f"stoker: trying {setting}", file=sys.stderr, flush=True)
            try:
                results.measured[key] = self._trial(patient, setting, seconds)
            except TrialFailed as error:
                self.problems.append(f"{name}: {setting} failed: {error}")
                if key == TORCH:
                    break
        if not {TORCH, results.current} <= results.measured.keys():
            return None
        self._compare(patient, results, settings[TORCH])
        if not earlier and estimate.choose([results], keeps_batches=False):
            self._confirm(patient, results, settings[results.current], seconds)
        return results

    def _confirm(
        self, patient: Patient, results: LoaderResults, current: TrialSetting, seconds: float
    ) -> None:
        """Measure the script's own setting again, and keep the quicker of the two.

        Otherwise one disturbed trial would make every other setting look like a gain.
        """
        with contextlib.suppress(TrialFailed):
            both = results.measured[results.current], self._trial(patient, current, seconds)
            quicker = min(both, key=lambda x: results.seconds(x.later, results.step))
            results.measured[results.current] = quicker

    def _compare(self, patient: Patient, results: LoaderResults, stock: TrialSetting) -> None:
        """Compare each setting's batches with torch's, and make sure of a difference.

        A dataset's own generator makes a second epoch depend on where the first was left. So torch
        runs again, and stops where the setting did.
        """
        oracle = results.measured[TORCH]
        results.equal = {key: _agree(oracle, x) for key, x in results.measured.items()}
        for key in SWAP, CACHE:
            if results.equal.get(key) is not False:
                continue
            try:
                again = self._trial(patient, stock, 0.0, results.measured[key].cut)
            except TrialFailed:
                return
            if _agree(oracle, again, epochs=2 if again.cut == oracle.cut else 1):
                results.equal[key] = _agree(again, results.measured[key])
            else:
                results.equal |= dict.fromkeys(results.measured.keys() - {TORCH})


def _trials(name: str, loader: TorchLoader[Any], results: LoaderResults) -> list[dict[str, Any]]:
    samples, rows = results.batches * results.batch_size, []
    for key, found in results.measured.items():
        alone, whole = results.epochs(key, StepCost()), results.epochs(key)
        rows.append(
            {
                "loader": name,
                "setting": key,
                "engine": "torch" if key == TORCH else "stoker",
                "workers": "auto" if key == AUTO else int(loader.num_workers),
                "is_current": key == results.current,
                "first_samples_per_second": samples / alone[0],
                "samples_per_second": samples / alone[1],
                "first_epoch_seconds": whole[0],
                "epoch_seconds": whole[1],
                "equal": results.equal[key],
                "compared_batches": len(found.contents),
                "memory": results.memory(key),
                "cache_bytes": results.cache_bytes(key)[0],
            }
        )
    return rows


Examined = list[tuple[Patient, LoaderResults]]


def _offer(examined: Examined, setting: str, setup: float | None) -> dict[str, Any]:
    """Return a setting's edit, and its gain in runs of several lengths."""
    loaders, calls = [results for _, results in examined], []
    for patient, results in examined:
        if (nearest := results.nearest(setting)) == TORCH:  # the setting failed, or was not tried
            continue
        options = dict(_OPTIONS[nearest])
        if patient.loader.persistent_workers and results.current == TORCH:
            options["track_changes"] = False  # or later epochs could differ from torch's
        calls.append((patient.call, options))
    gains = {str(n): estimate.gain(loaders, setting, n, setup or 0.0) for n in PROMISED_EPOCHS}
    edit = edit_for(calls, _OPTIONS[setting])
    if loaders[0].current != TORCH:
        edit = [f"Add {format_arguments(_OPTIONS[setting])} to the options that stoker is given."]
    return {
        "setting": setting,
        "options": _OPTIONS[setting],
        "gain": estimate.gain(loaders, setting, estimate.RUN_EPOCHS),
        "gain_by_epochs": gains,
        "edit": edit,
    }


def _summary(patient: Patient, results: LoaderResults, advice: dict[str, Any]) -> dict[str, Any]:
    """Return a loader's figures under the advised setting, with the doctor's advice in them."""
    offer = advice["advised"] or {"setting": SWAP, "options": {}, "gain": None}
    summary = results.measured[results.nearest(offer["setting"])].summary
    if not summary:
        return {}
    stats = summary["stats"] | {"change": offer["options"], "gain": offer["gain"], "notes": []}
    stats |= {"advice": "\n".join(offer.get("edit", ())), "evidence": "Measured by the doctor."}
    stats |= {"verdict": "model"} if advice["model_is_limit"] else {}
    return summary | {"name": patient.name, "stats": stats, "rows": []}


def _explanation(patient: Patient, results: LoaderResults, setting: str) -> dict[str, Any]:
    loader, key = patient.loader, results.nearest(setting)
    if key == TORCH:
        return {}
    options = trial_options(loader, _settings(loader)[key])
    with patient.own_modes():
        found = explained(loader, options, results.measured[key].findings)
    for line in found["lines"]:
        if line["reason"] == CACHE_IS_OFF[0]:
            line.update(reason=_CACHE_DOES_NOT_PAY, cure="")
    return found


def examine(patients: list[Patient], budget: float, setup: float | None) -> dict[str, Any]:
    """Return the report. `setup` is the time that a script takes to reach its first step."""
    examination = _Examination(budget)
    examined: Examined = []
    for done, patient in enumerate(patients):
        weight = 1 if done else 2  # the training loader matters most
        share = weight / (weight + len(patients) - done - 1)
        results = examination.results_of(patient, share, [x for _, x in examined])
        if results is not None:
            examined.append((patient, results))
    advice: dict[str, Any] = {"problems": examination.problems, "setup_seconds": setup}
    advice["trials"] = [row for x, y in examined for row in _trials(x.name, x.loader, y)]
    if not examined or examined[0][0] is not patients[0]:
        return {"loaders": [], "doctor": advice}
    loaders = [results for _, results in examined]
    advice["notes"] = [
        f"{patient.name} has no length, so its epoch is taken to be {results.batches:,} batches."
        for patient, results in examined
        if not results.has_known_length
    ]
    if repeated := [patient for patient, _ in examined if patient.passes > 1]:
        advice["notes"] += [
            f"{x.name} is read in mid-epoch, so the whole run counts {x.passes:,} passes an epoch."
            for x in repeated
        ]
    elif any(results.has_known_length for results in loaders[1:]):
        advice["notes"].append("The estimate assumes that each loader is read once an epoch.")
    same, best = (estimate.choose(loaders, keeps_batches=x) for x in (True, False))
    advice |= {
        "step_seconds": patients[0].step.seconds,
        "waiting_share": loaders[0].waiting_share,
        "model_is_limit": best is None and loaders[0].waiting_share < WAITING,
        "advised": same and _offer(examined, same, setup),
        "with_other_draws": _offer(examined, best, setup) if best and best != same else None,
    }
    if not examination.forks and not SPAWN_SECONDS:
        advice["notes"].append(_FORKS_HANG)
    elif not advice["model_is_limit"]:
        advice["explanation"] = _explanation(*examined[0], same or SWAP)
    summaries = [_summary(*pair, advice) for pair in examined]
    return {"loaders": list(filter(None, summaries)), "doctor": advice}
