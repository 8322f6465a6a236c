"""Training programs composed from the habits that real ones have, for test_differential.py.

A field's name says what it may depend on: `drawn_*` on random draws, and `worker_*` on which
worker loaded it. Any other is the same under every loader.
"""

import copy
import random

import numpy as np
import torch
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    DistributedSampler,
    Subset,
    TensorDataset,
    get_worker_info,
)
from torch.utils.data._utils.collate import default_collate_fn_map

GENERATORS = (
    random.Random,
    np.random.RandomState,
    np.random.default_rng,
    lambda seed: torch.Generator().manual_seed(seed),
)


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=generator).item()
    return float(generator.random())


def global_draws():
    return [draw(generator) for generator in (random, np.random, torch.default_generator)]


def table(program, width=None):
    width = width or program.width
    return np.arange(program.size * width, dtype=np.float32).reshape(-1, width)


# The habits of a dataset. Each is a part of it, which adds fields to every sample.


class DrawsGlobally:
    def __init__(self, program):
        pass

    def __call__(self, index):
        return {"drawn_globally": global_draws()}


class OwnsAGenerator:
    def __init__(self, program):
        self.rng = program.generator(program.seed)

    def __call__(self, index):
        return {"drawn_own": draw(self.rng)}


class EqualGenerators:
    def __init__(self, program):
        self.for_image, self.for_mask = program.generator(5), program.generator(5)

    def __call__(self, index):
        image, mask = draw(self.for_image), draw(self.for_mask)
        return {"drawn_image": image, "mask_fits": image == mask}


class DifferingGenerators:
    def __init__(self, program):
        self.pair = [program.generator(6), program.generator(7)]

    def __call__(self, index):
        angle, shift = map(draw, self.pair)
        return {"drawn_angle": angle, "drawn_shift": shift, "independent": angle != shift}


class EditsInPlace:
    def __init__(self, program):
        self.rows = table(program)
        # In a worker that stays, the edits of earlier epochs add up.
        self.field = "worker_edited" if program.persistent else "edited"

    def __call__(self, index):
        row = self.rows[index]
        row /= 2
        return {self.field: row}


class AliasesItsFields:
    def __init__(self, program):
        self.width = program.width

    def __call__(self, index):
        raw, target = np.full(self.width, index, np.float32), torch.full((self.width,), index)
        return {"raw": raw, "image": torch.from_numpy(raw), "target": target, "again": target}


class AliasesTheDataset:
    def __init__(self, program):
        self.rows, self.boxes = table(program), [*map(torch.tensor, table(program, 4))]

    def __call__(self, index):
        return {"row": self.rows[index], "box": self.boxes[index]}


class AsksIfInAWorker:
    def __init__(self, program):
        pass

    def __call__(self, index):
        return {"in_a_worker": get_worker_info() is not None}


class AsksWhichWorker(AsksIfInAWorker):
    def __call__(self, index):
        return {"worker_id": info.id if (info := get_worker_info()) else -1}


class OpensLazily:
    def __init__(self, program):
        self.file = None

    def __call__(self, index):
        if self.file is None:
            self.file = open(__file__, "rb", buffering=0)  # noqa: SIM115
        self.file.seek(index)
        return {"byte": self.file.read(1)[0]}


class PassesStateOn:
    """As in multi-scale training, where a batch's first sample picks the size for the rest."""

    def __init__(self, program):
        self.batch_size, self.side = program.batch_size, -1

    def __call__(self, index):
        if index % self.batch_size == 0:
            self.side = index
        sum(range(20_000))  # enough work for the loop to wait, and for idle workers to help
        return {"side": self.side}


PARTS = {
    "draws globally": DrawsGlobally,
    "owns a generator": OwnsAGenerator,
    "equal generators": EqualGenerators,
    "differing generators": DifferingGenerators,
    "edits in place": EditsInPlace,
    "aliases its fields": AliasesItsFields,
    "aliases the dataset": AliasesTheDataset,
    "asks if in a worker": AsksIfInAWorker,
    "asks which worker": AsksWhichWorker,
    "opens lazily": OpensLazily,
    "passes state on": PassesStateOn,
}


class Composed(Dataset):
    def __init__(self, program):
        self.parts = [part(program) for name, part in PARTS.items() if name in program.habits]
        self.labels, self.scale = np.arange(program.size), 1

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        sample = {"index": index, "label": int(self.labels[index]) * self.scale}
        for part in self.parts:
            sample |= part(index)
        return sample


STOCK = {
    "TensorDataset": lambda x: TensorDataset(torch.tensor(table(x)), torch.arange(x.size)),
    "list of tensors": lambda x: [*map(torch.tensor, table(x))],
    "list of pairs": lambda x: [(torch.tensor(row), i) for i, row in enumerate(table(x))],
    "range": lambda x: range(x.size),
}


def rebind(source):
    """Change a dataset by putting another object in the place of one."""
    if isinstance(source, Composed):
        source.scale += 1
    elif isinstance(source, TensorDataset):
        source.tensors = (source.tensors[0] + 1, *source.tensors[1:])
    elif isinstance(source, list):
        source.reverse()


def write(source):
    """Change a dataset by writing to the memory that it has."""
    if isinstance(source, Composed):
        source.labels += 1
    else:
        edit(source.tensors if isinstance(source, TensorDataset) else source)


def leaves(value, path=""):
    if isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, (list, tuple)):
        parts = enumerate(value)
    else:
        yield path, value
        return
    yield f"{path} (type)", type(value)
    for key, part in parts:
        yield from leaves(part, f"{path}/{key}")


def edit(batch):
    for _, leaf in leaves(batch):
        if isinstance(leaf, (torch.Tensor, np.ndarray)) and leaf.dtype is not torch.bool:
            leaf += 1


def collate_with_a_draw(samples):
    return {"samples": torch.utils.data.default_collate(samples), "drawn_mix": global_draws()}


def stack_plainly(batch, *, collate_fn_map=None):
    return torch.stack(batch)


class Init:
    def __init__(self, program):
        self.habits = program.habits

    def __call__(self, _worker):
        if "init registers a collate" in self.habits:
            default_collate_fn_map[torch.Tensor] = stack_plainly
        if "init sets state" in self.habits:
            pending = [get_worker_info().dataset]
            for dataset in pending:
                pending += getattr(dataset, "datasets", [])
                pending += [dataset.dataset] if isinstance(dataset, Subset) else []
                if isinstance(dataset, Composed):
                    dataset.scale *= 10


BETWEEN_EPOCHS = {"rebinds between epochs": rebind, "writes between epochs": write}
IN_MID_EPOCH = {"rebinds in mid-epoch": rebind, "writes in mid-epoch": write}
CHANGES = {*BETWEEN_EPOCHS, *IN_MID_EPOCH}
ORDERS = ("shuffles", "shuffles by its generator", "sets its sampler's epoch")
COLLATES = {"does not stack": list, "draws in collate": collate_with_a_draw}
INITS = ("init registers a collate", "init sets state")
WRAPPERS = ("Subset", "ConcatDataset")
LOOPS = ("edits its batch", "stops early", "iterates in a thread")
HABITS = (
    *(*PARTS, *STOCK, *WRAPPERS, *ORDERS, *COLLATES, *INITS, *LOOPS),
    *(*BETWEEN_EPOCHS, *IN_MID_EPOCH, "drops the last batch", "persistent"),
)


def go_together(habits):
    """Whether they make a program, and one with a single right result."""

    def has(*names):
        return not habits.isdisjoint(names)

    return not (
        any(len(habits.intersection(choice)) > 1 for choice in (STOCK, ORDERS, COLLATES))
        or (has(*STOCK) and has(*PARTS, "init sets state"))
        # It knows a batch's first sample by the index.
        or (has("passes state on") and has(*ORDERS, *WRAPPERS))
        # How far the sampler has drawn by then depends on how far the loader reads ahead.
        or (has("stops early") and has("shuffles by its generator"))
        # Only torch's fresh workers show a change, and torch shuffles otherwise for those.
        or (has("persistent") and has(*CHANGES) and has("shuffles", "shuffles by its generator"))
    )


def choose_habits(seed):
    """Successive seeds lead with each habit in turn."""
    rng, habits = random.Random(seed), {HABITS[seed % len(HABITS)]}
    stock = [rng.choice([*STOCK])] if rng.random() < 0.4 else []
    others = [x for x in HABITS if x not in STOCK and rng.random() < 0.2]
    others += [x for x in ("persistent", "edits its batch") if rng.random() < 0.3]
    for habit in stock + rng.sample(others, len(others)):
        if go_together(habits | {habit}):
            habits.add(habit)
    return habits


class Program:
    """A dataset, a loader's arguments and a loop. Equal arguments make an equal, separate one."""

    def __init__(self, seed, habits, batches):
        rng = random.Random(seed)
        self.seed, self.habits, self.persistent = seed, habits, "persistent" in habits
        self.batch_size = rng.choice((1, 2, 3) if "does not stack" in habits else (2, 5, 9))
        self.size = batches * self.batch_size + rng.randrange(self.batch_size)
        self.width = rng.choice((3, 4200))  # big arrays travel another way than small ones
        self.generator = rng.choice(GENERATORS)
        build = next((STOCK[name] for name in STOCK if name in habits), Composed)
        self.sources = [build(self) for _ in range(2 if "ConcatDataset" in habits else 1)]
        self.dataset = self.sources[0]
        if "ConcatDataset" in habits:
            self.dataset = ConcatDataset(self.sources)
        if "Subset" in habits:
            self.dataset = Subset(self.dataset, rng.sample(range(len(self.dataset)), self.size))

    def arguments(self):
        habits = self.habits
        arguments = {
            "batch_size": self.batch_size,
            "drop_last": "drops the last batch" in habits,
            "collate_fn": next((COLLATES[name] for name in COLLATES if name in habits), None),
            "worker_init_fn": None if habits.isdisjoint(INITS) else Init(self),
            "shuffle": not habits.isdisjoint(("shuffles", "shuffles by its generator")),
            "persistent_workers": self.persistent,
            "multiprocessing_context": "fork",
        }
        if "shuffles by its generator" in habits:
            arguments["generator"] = torch.Generator().manual_seed(self.seed)
        if "sets its sampler's epoch" in habits:
            arguments["sampler"] = DistributedSampler(self.dataset, 1, 0, seed=self.seed)
        return arguments

    def arguments_for_torch(self):
        """torch shares a worker's tensors with the loop, whose edits then reach later epochs."""
        if self.habits >= {"does not stack", "edits its batch", "persistent"}:
            return self.arguments() | {"collate_fn": copy.deepcopy}
        return self.arguments()

    def change(self, changes):
        for name, change in changes.items():
            for source in self.sources if name in self.habits else ():
                change(source)
