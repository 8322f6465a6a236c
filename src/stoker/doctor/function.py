"""`stoker doctor FILE.py:FUNCTION`, which examines what a function returns."""

import contextlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from stoker.doctor.estimate import StepCost
from stoker.doctor.examine import Patient, examine
from stoker.frameworks.patching import TorchLoader
from stoker.sizes import format_arguments


class Unusable(Exception):
    """Raised with one line that says what is wrong with the target."""


def _call(target: str) -> Any:
    file, _, name = target.rpartition(":")
    path = Path(file)
    if not file or not name.isidentifier():
        raise Unusable(f"{target} is not FILE.py:FUNCTION, as in train.py:make_dataset.")
    spec = importlib.util.spec_from_file_location(path.stem, path.absolute())
    if not path.is_file() or spec is None or spec.loader is None:
        raise Unusable(f"there is no Python file {file}.")
    sys.path.insert(0, str(path.absolute().parent))
    sys.argv = [file]
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    doing = f"importing {file}"
    try:
        spec.loader.exec_module(module)
        if not callable(function := getattr(module, name, None)):
            own = [
                key for key, x in vars(module).items() if getattr(x, "__module__", 0) == spec.name
            ]
            raise Unusable(
                f"{file} has no function {name}. It defines: {', '.join(own) or 'none'}."
            )
        doing = f"calling {name}()"
        return function()
    except Unusable:
        raise
    except (Exception, SystemExit) as error:
        raise Unusable(f"{doing} raised {type(error).__name__}: {error}") from error


def _loader_from(target: str, batch_size: int) -> TorchLoader[Any]:
    with contextlib.redirect_stdout(sys.stderr):
        value = _call(target)
    if isinstance(value, TorchLoader):
        return value
    if isinstance(value, IterableDataset):
        return TorchLoader(value, batch_size)
    indexable = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    if not indexable or isinstance(value, (str, bytes, dict, tuple)):
        raise Unusable(
            f"{target} returned a value of type {type(value).__name__}, not a dataset or loader."
        )
    if not len(value):
        raise Unusable(f"{target} returned an empty dataset.")
    return TorchLoader(value, batch_size, shuffle=True)


def examine_function(target: str, budget: float, step: float, batch_size: int) -> dict[str, Any]:
    loader = _loader_from(target, batch_size)
    report = examine([Patient(target, loader, StepCost(step))], budget, setup=None)
    if not (advice := report["doctor"])["trials"]:
        raise Unusable(advice["problems"][0])
    for offer in filter(None, (advice["advised"], advice["with_other_draws"])):
        options = {"batch_size": loader.batch_size, "num_workers": loader.num_workers}
        arguments = format_arguments(options | offer["options"])
        offer["edit"] = [f"stoker.DataLoader(dataset, {arguments}, ...)"]
    return report
