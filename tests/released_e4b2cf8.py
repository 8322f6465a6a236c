"""The programs whose stored states and pickles test_released.py pins for commit e4b2cf8.

Run as a script under that commit, it writes fixtures/released-e4b2cf8.json.xz. Never run it under
a later commit: the fixture stands for what users have stored. Its pickles name this module.
"""

import base64
import copy
import json
import lzma
import pickle
import random
import warnings

import pandas as pd
import released
import torch
from released import DYNAMIC, Noisy, negate, plain, seed
from torch.utils.data import DistributedSampler

import stoker

FIXTURE = released.FIXTURES / "released-e4b2cf8.json.xz"


class CountsPasses:
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 24

    def __iter__(self):
        self.passes += 1
        return iter(sorted(range(24), key=lambda i: random.Random(99 * self.passes + i).random()))


def distributed(**options):
    dataset = Noisy()
    sampler = DistributedSampler(dataset, 1, 0)
    return stoker.DataLoader(dataset, 4, sampler=sampler, num_workers="auto", **options)


RESUMABLE = {
    "distributed": distributed,
    "distributed-generator": lambda: distributed(generator=torch.Generator().manual_seed(3)),
    "counting-sampler": lambda: stoker.DataLoader(Noisy(), 4, sampler=CountsPasses()),
    "replayed-stream-0": lambda: stoker.DataLoader(released.ReplayedStream(), 4),
    **{
        name: released.RESUMABLE[name]
        for name in (
            *("static-persistent", "global-shuffle", "stateful-sampler", "chunk-sampler", "skip"),
            *("stateful-stream", "replayed-stream", "replayed-stream-persistent"),
        )
    },
}


def states_of(name):
    """Return states from the middle and the end of the second epoch of an `epochs()` loop."""
    seed(1)
    states = {}
    with RESUMABLE[name]() as loader:
        for _ in loader.epochs(2):
            for count, _ in enumerate(loader, 1):
                if count == 2:
                    states[f"{name}/middle"] = loader.state_dict()
            states[f"{name}/end"] = loader.state_dict()
    return states


def whole_run(name, state=None):
    """Return the numbers and batches of three epochs, or of what `state` has left of them."""
    seed(2)
    with RESUMABLE[name]() as loader:
        if state is not None:
            loader.load_state_dict(copy.deepcopy(state))
        return plain([(epoch, list(loader)) for epoch in loader.epochs(3)])


LOADERS = released.PICKLED | {
    "cache-options": lambda: released.shuffled(
        Noisy(), num_workers="auto", compile=False, cache_bytes="8MB"
    ),
}


def loader_contents(pickled):
    loader = loads(pickled)
    found = released.unpickled(pickled)
    names = "compile", "cache_bytes", "cache_dir", "cache_dir_bytes"
    found["options"] |= {name: getattr(loader, name) for name in names if hasattr(loader, name)}
    return found


def begun_chunk_sampler():
    sampler = released.chunk_sampler()
    sampler.load_state_dict(released.chunk_state()["state"])
    return sampler


def items(dataset):
    return [dataset[index] for index in range(len(dataset))]


def used_loader():
    options = {"on_error": "skip", "compile": False, **DYNAMIC}
    return released.iterated(stoker.DataLoader(Noisy(bad=(5,)), 4, **options))


OBJECTS = {
    "AUTO": (lambda: stoker.AUTO, lambda x: type(x) is type(stoker.AUTO)),
    "ChunkSampler": (begun_chunk_sampler, list),
    "StokerWarning": (lambda: stoker.StokerWarning("text"), repr),
    "share": (lambda: stoker.share(released.rows()), list),
    "shared-column": (lambda: stoker.share(pd.Series(["a", None, (1, 2)])).array, list),
    "cache": (lambda: stoker.cache(range(6), "4MB", transform=negate), items),
    "cache-default-size": (lambda: stoker.cache(range(6)), items),
    "cache-named": (lambda: stoker.cache(range(6), "4MB", name="released-e4b2cf8"), items),
    "cached-function": (lambda: stoker.cache(negate, "4MB"), lambda x: x(3)),
    "cache-info": (lambda: stoker.cache(range(6), "4MB").info(), lambda x: x._asdict()),
    "per_worker": (lambda: stoker.per_worker(released.rows), lambda x: x()),
    "resident": (lambda: stoker.resident(released.rows(), "cpu"), items),
    "stats": (lambda: used_loader().stats(), lambda x: x.as_dict() | {"prints": bool(str(x))}),
    "explanation": (lambda: used_loader().explain(), lambda x: [x.compiled, bool(str(x))]),
}
"""For each public class but the loader: how to make an instance, and how to read its contents."""


def object_contents(name, pickled):
    return json.loads(json.dumps(plain(OBJECTS[name][1](loads(pickled)))))


def dumps(value):
    return base64.b64encode(pickle.dumps(value, 4)).decode()


def loads(pickled):
    return pickle.loads(base64.b64decode(pickled))


def write_fixture():
    states = {case: state for name in RESUMABLE for case, state in states_of(name).items()}
    loaders = {name: dumps(build()) for name, build in LOADERS.items()}
    objects = {name: dumps(build()) for name, (build, _) in OBJECTS.items()}
    stored = {
        "runs": {name: whole_run(name) for name in RESUMABLE if name.startswith("distributed")},
        "states": {
            case: {"state": state, "epochs": whole_run(case.split("/")[0], state)}
            for case, state in states.items()
        },
        "loaders": {x: {"pickle": y, "gives": loader_contents(y)} for x, y in loaders.items()},
        "objects": {x: {"pickle": y, "gives": object_contents(x, y)} for x, y in objects.items()},
    }
    FIXTURE.write_bytes(lzma.compress(json.dumps(stored).encode()))


if __name__ == "__main__":
    import released_e4b2cf8  # so that the pickles name this module, and not __main__

    warnings.simplefilter("ignore", stoker.StokerWarning)
    released_e4b2cf8.write_fixture()
