"""The programs whose results test_released.py pins.

Run as a script under commit cdf2ff4, it writes fixtures/released*. Never run it under a later
commit: the fixtures stand for what users have stored. The pickles among them name this module.

Every draw here is one that Python, NumPy and torch keep the same between their versions.
"""

import base64
import copy
import dataclasses
import functools
import hashlib
import inspect
import itertools
import json
import lzma
import pickle
import pkgutil
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset, get_worker_info

import stoker

FIXTURES = Path(__file__).parent / "fixtures"
DYNAMIC = {"num_workers": 2, "schedule": "dynamic"}


def seed(value):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def draw(generator):
    if isinstance(generator, torch.Generator):
        return int(torch.randint(10**6, (), generator=generator))
    return int(generator.random() * 10**6)


def global_draws():
    return [draw(generator) for generator in (random, np.random, torch.default_generator)]


def plain(value):
    """As JSON would give it back."""
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


class Noisy(Dataset):
    def __init__(self, size=24, bad=()):
        self.size, self.bad = size, bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.bad:
            raise ValueError(f"sample {index} is damaged")
        return torch.tensor([index, *global_draws()])


class Jitter:
    def __init__(self, rng):
        self.rng = rng

    def __call__(self):
        return draw(self.rng)


class Owning(Noisy):
    """A generator's path is part of its seed, so each of these lies at another kind of path."""

    def __init__(self, first, second, third, fourth):
        super().__init__()
        self.rng, self.transform = first, Jitter(second)
        self.steps, self.by_name = [Jitter(third)], {"noise": fourth}

    def __getitem__(self, index):
        own = [draw(self.rng), self.transform(), self.steps[0](), draw(self.by_name["noise"])]
        return torch.tensor([index, *own])


def unseeded():
    return Owning(
        np.random.default_rng(), np.random.RandomState(), random.Random(), torch.Generator()
    )


def seeded_with_0():
    generator = torch.Generator().manual_seed(0)
    return Owning(np.random.default_rng(0), np.random.RandomState(0), random.Random(0), generator)


def random_collate(samples):
    return torch.stack([*samples, torch.tensor([-1, *global_draws()])])


class OwningCollate(Jitter):
    def __call__(self, samples):
        return torch.stack(samples), draw(self.rng)


class LazySampler:
    """Draws each index when it is asked for."""

    def __len__(self):
        return 300

    def __iter__(self):
        return (sum(global_draws()) % 24 for _ in range(len(self)))


class StatefulSampler:
    def __init__(self):
        self.epoch = self.place = 0

    def __len__(self):
        return 24

    def __iter__(self):
        while self.place < 24:
            self.place += 1
            yield (7 * self.place + self.epoch) % 24
        self.epoch, self.place = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "place": self.place}

    def load_state_dict(self, state):
        self.epoch, self.place = state["epoch"], state["place"]


def worker_id():
    return info.id if (info := get_worker_info()) else 0


class ReplayedStream(IterableDataset):
    def __iter__(self):
        return (torch.tensor([100 * worker_id() + i, *global_draws()]) for i in range(12))


class StatefulStream(IterableDataset):
    start = place = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < 12:
            self.place += 1
            yield torch.tensor([100 * worker_id() + self.place])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


def shuffled(dataset, batch_size=4, **options):
    generator = torch.Generator().manual_seed(3)
    return stoker.DataLoader(dataset, batch_size, shuffle=True, generator=generator, **options)


def chunked(**options):
    dataset = Noisy()
    sampler = stoker.ChunkSampler(dataset, 4, window=2, seed=5)
    return stoker.DataLoader(dataset, 4, sampler=sampler, **options)


def epoch_of(loader, number):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(number)
    return loader


# Batches

SCHEDULES = {
    "static-0": {},
    "static-2": {"num_workers": 2},
    "static-persistent": {"num_workers": 2, "persistent_workers": True},
    "dynamic-0": {"schedule": "dynamic"},
    "dynamic-2": DYNAMIC,
    "dynamic-persistent": DYNAMIC | {"persistent_workers": True},
    "auto": {"num_workers": "auto"},
    "auto-persistent": {"num_workers": "auto", "persistent_workers": True},
}
PROGRAMS = {
    "globals": lambda **x: stoker.DataLoader(
        Noisy(50), 11, shuffle=True, collate_fn=random_collate, **x
    ),
    "unbatched": lambda **x: shuffled(Noisy(6), None, **x),
    "lazy-sampler": lambda **x: stoker.DataLoader(Noisy(), 2, sampler=LazySampler(), **x),
    "seeded-with-0": lambda **x: shuffled(seeded_with_0(), 10, **x),
    "unseeded": lambda **x: shuffled(unseeded(), 10, **x),
    "collates-own": lambda **x: shuffled(
        Noisy(), collate_fn=OwningCollate(np.random.default_rng(0)), **x
    ),
    "stream": lambda **x: stoker.DataLoader(ReplayedStream(), 4, **x),
}
RUNS = [
    *(f"globals/{schedule}" for schedule in SCHEDULES),
    *(f"lazy-sampler/{x}" for x in ("static-0", "static-2", "dynamic-0", "dynamic-2", "auto")),
    *(f"seeded-with-0/{x}" for x in ("static-0", "static-persistent", "dynamic-2", "auto")),
    *(f"unseeded/{x}" for x in ("dynamic-0", "dynamic-persistent", "auto")),
    *(
        f"{x}/{y}"
        for x in ("unbatched", "collates-own", "stream")
        for y in ("static-2", "auto-persistent")
    ),
]


def digests(run):
    """For each of three epochs: the batches, and the trainer's own draws between them."""
    program, schedule = run.split("/")
    seed(1)
    with PROGRAMS[program](**SCHEDULES[schedule]) as loader:
        epochs = [[(plain(batch), global_draws()) for batch in loader] for _ in range(3)]
    return [hashlib.sha256(json.dumps(epoch).encode()).hexdigest()[:16] for epoch in epochs]


# States

RESUMABLE = {
    "static-0": lambda: shuffled(Noisy()),
    "static-2": lambda: shuffled(Noisy(), num_workers=2),
    "static-persistent": lambda: shuffled(Noisy(), num_workers=2, persistent_workers=True),
    "dynamic": lambda: shuffled(Noisy(), **DYNAMIC),
    "dynamic-persistent": lambda: shuffled(Noisy(), persistent_workers=True, **DYNAMIC),
    "auto": lambda: shuffled(Noisy(), num_workers="auto"),
    "global-shuffle": lambda: stoker.DataLoader(Noisy(), 4, shuffle=True, **DYNAMIC),
    "owned-generators": lambda: shuffled(seeded_with_0(), **DYNAMIC),
    "stateful-sampler": lambda: stoker.DataLoader(
        Noisy(), 4, sampler=StatefulSampler(), num_workers=2
    ),
    "chunk-sampler": lambda: chunked(num_workers=2),
    "stateful-stream": lambda: stoker.DataLoader(StatefulStream(), 4, num_workers=2),
    "replayed-stream": lambda: stoker.DataLoader(ReplayedStream(), 4, num_workers=2),
    "replayed-stream-persistent": lambda: stoker.DataLoader(
        ReplayedStream(), 4, num_workers=2, persistent_workers=True
    ),
    "skip": lambda: stoker.DataLoader(
        Noisy(bad=(1, 12, 13, 14, 15, 22)), 4, on_error="skip", **DYNAMIC
    ),
}
STATES = [f"{name}/{place}" for name in RESUMABLE for place in ("middle", "end")]


def state_of(case):
    """Taken in the second epoch, or after it."""
    name, place = case.split("/")
    seed(1)
    with RESUMABLE[name]() as loader:
        list(epoch_of(loader, 0))
        batches = iter(epoch_of(loader, 1))
        list(itertools.islice(batches, 3 if place == "middle" else None))
        return loader.state_dict()


def resumed(case, state):
    """What is left of the state's epoch, if anything, and the epoch after it."""
    name, place = case.split("/")
    seed(2)
    with RESUMABLE[name]() as loader:
        loader.load_state_dict(copy.deepcopy(state))
        return [plain(list(epoch_of(loader, n))) for n in ((1, 2) if place == "middle" else (2,))]


def layout(value):
    """The keys at every level, also inside the texts that hold JSON, without the values."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        return {"json": layout(json.loads(value))}
    if isinstance(value, dict):
        if value.keys() == {"dict"}:
            return {"dict": {str(key): layout(part) for key, part in value["dict"]}}
        return {key: layout(part) for key, part in value.items()}
    if isinstance(value, list):
        return [layout(part) for part in value] if len(value) < 100 else "long list"
    return type(value).__name__


def chunk_sampler():
    return stoker.ChunkSampler(range(30), [7, 3, 12, 8], 2, num_replicas=2, rank=1, seed=4)


def chunk_state():
    sampler = chunk_sampler()
    sampler.set_epoch(3)
    indices = iter(sampler)
    list(itertools.islice(indices, 6))
    return {"state": sampler.state_dict(), "rest": list(indices)}


# Pickles


class Looking(Dataset):
    def __init__(self, look_up):
        self.look_up, self.log = look_up, "not for workers"

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.look_up(index)


class Opening(Looking):
    def __getitem__(self, index):
        return self.look_up()[index]


def negate(value):
    return -value


def with_options():
    return stoker.DataLoader(
        Looking(Noisy(bad=(5,)).__getitem__),
        4,
        prefetch_bytes="64MB",
        exclude=["log"],
        track_changes=False,
        on_error="skip",
        max_restarts=5,
        device="cpu",
        device_transform=negate,
        **DYNAMIC,
    )


def iterated(loader):
    list(loader)
    return loader


def rows():
    return [{"x": torch.full((2,), i), "y": np.arange(2) + i, "z": i} for i in range(12)]


def rebuilt():
    """What Accelerate makes of a stoker loader: the base class, with the source's count."""
    source = stoker.DataLoader(Noisy(), 4, num_workers="auto", device_transform=negate)
    kind = pkgutil.resolve_name("stoker.engined:EnginedLoader")
    return kind(source.dataset, 4, num_workers=source.num_workers)


PICKLED = {
    "plain": lambda: stoker.DataLoader(Noisy(), 4, shuffle=True),
    "workers": lambda: shuffled(Noisy(), num_workers=2, persistent_workers=True),
    "options": with_options,
    "threads": lambda: stoker.DataLoader(range(12), 4, threads=3),
    "auto": lambda: shuffled(Noisy(), num_workers="auto"),
    "AUTO": lambda: shuffled(Noisy(bad=(5,)), num_workers=stoker.AUTO, on_error="skip"),
    "iterated": lambda: iterated(shuffled(Noisy(), num_workers="auto")),
    "rebuilt": rebuilt,
    "share": lambda: stoker.DataLoader(stoker.share(rows()), 4, num_workers=2),
    "cache": lambda: iterated(
        stoker.DataLoader(stoker.cache(range(12), "4MB", transform=negate), 4, num_workers=2)
    ),
    "cached-function": lambda: stoker.DataLoader(Looking(stoker.cache(negate, "4MB")), 4),
    "per_worker": lambda: stoker.DataLoader(
        Opening(stoker.per_worker(functools.partial(range, 50, 62))), 4, num_workers=2
    ),
    "resident": lambda: shuffled(stoker.resident(rows(), "cpu"), num_workers="auto"),
    "tensors": lambda: shuffled(TensorDataset(torch.arange(12)), num_workers="auto"),
    "chunk-sampler": lambda: chunked(**DYNAMIC),
}
OPTIONS = (
    *("schedule", "threads", "prefetch_bytes", "exclude", "track_changes", "on_error"),
    *("max_restarts", "device", "cluster", "batch_size", "persistent_workers", "prefetch_factor"),
)


def unpickled(pickled):
    """Two epochs of a pickled loader, and the options that it shows."""
    seed(2)
    with pickle.loads(base64.b64decode(pickled)) as loader:
        options = {name: getattr(loader, name) for name in OPTIONS if hasattr(loader, name)}
        epochs = [list(epoch_of(loader, number)) for number in range(2)]
    return plain({"options": options, "epochs": epochs})


# Names

CLASSES = (
    "stoker:DataLoader",
    "stoker:ChunkSampler",
    "stoker.engined:EnginedLoader",
    "stoker.data.cache:CachedDataset",
    "stoker.data.cache:CachedFunction",
    "stoker.data.per_worker:PerWorker",
    "stoker.data.share:Shared",
)
OTHER_PATHS = (
    *(f"stoker.options:{name}" for name in ("AUTO", "Cluster", "OnError", "Schedule")),
    *(f"stoker.data.cache:{name}" for name in ("cache", "Cache", "CacheInfo")),
    *(f"stoker.data.{name}:{name}" for name in ("per_worker", "resident", "share")),
    "stoker.data.packing:script_class",  # in a pickle of share() over a script's own class
    "stoker.warn:StokerWarning",  # in a pickled warning or filter
    "stoker.doctor.cli:main",  # in the installed command
)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[x.name, x.kind.name, None if x.default is x.empty else repr(x.default)] for x in found]


def members(path):
    """The public methods and properties that stoker gives a class."""
    own = [x for x in pkgutil.resolve_name(path).__mro__ if x.__module__.startswith("stoker")]
    names = {name for kind in own for name in vars(kind) if not name.startswith("_")}
    return [f"{path}.{name}" for name in sorted(names - {"assemble", "disown"})]


def results():
    """Objects that users get from calls, and whose classes they need not import."""
    with stoker.patch() as patch:
        return {
            "patch": patch,
            "stats": iterated(stoker.DataLoader(range(4))).stats(),
            "cache-info": stoker.cache(range(4), "4MB").info(),
        }


def write_fixtures():
    held = set()

    def note_class(event, arguments):
        if event == "pickle.find_class" and arguments[0].startswith("stoker"):
            held.add(":".join(arguments))

    states = {case: state_of(case) for case in STATES}
    pickles = {
        name: base64.b64encode(pickle.dumps(build(), 4)).decode() for name, build in PICKLED.items()
    }
    stored = {
        "states": {x: {"state": y, "epochs": resumed(x, y)} for x, y in states.items()},
        "pickles": {x: {"pickle": y, "gives": unpickled(y)} for x, y in pickles.items()},
    }
    runs = {run: digests(run) for run in RUNS}
    sys.addaudithook(note_class)
    for pickled in pickles.values():
        dataset = pickle.loads(base64.b64decode(pickled)).dataset
        dataset[0]  # the items of share() are pickles too
    paths = [f"stoker:{name}" for name in stoker.__all__]
    paths += [member for path in CLASSES for member in members(path)]
    callables = {x: y for x in paths if callable(y := pkgutil.resolve_name(x))}
    del callables["stoker:StokerWarning"]
    stats = results()["stats"]
    readable = {
        "digests": runs,
        "chunk_sampler": chunk_state(),
        "unstarted": stoker.DataLoader(range(4)).state_dict(),
        "paths": sorted({*paths, *CLASSES, *OTHER_PATHS, *held}),
        "signatures": {
            path: parameters(function)
            for path, function in callables.items()
            if function.__name__ != "_refuse"
        },
        "attributes": {
            "patch": ["undo", "__enter__", "__exit__"],
            "stats": [*(field.name for field in dataclasses.fields(stats)), "as_dict"],
            "cache-info": list(results()["cache-info"]._fields),
        },
    }
    (FIXTURES / "released.json.xz").write_bytes(lzma.compress(json.dumps(stored).encode()))
    sections = [f'"{name}": {one_a_line(part)}' for name, part in readable.items()]
    (FIXTURES / "released.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


def one_a_line(part):
    if isinstance(part, list):
        return json.dumps(part, indent=2)
    return "{\n" + ",\n".join(f'  "{x}": {json.dumps(y)}' for x, y in part.items()) + "\n}"


if __name__ == "__main__":
    import released  # so that the pickles name this module, and not __main__

    warnings.simplefilter("ignore", stoker.StokerWarning)
    released.write_fixtures()
