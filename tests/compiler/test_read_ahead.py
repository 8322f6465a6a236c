"""Reading ahead: which files are predicted, and that fetching them early changes nothing."""

import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from compiling import defined
from deferring import compare, encoded, picture, reading, write_photos
from support import FORK, assert_parity
from torch.utils.data import ConcatDataset, Subset

import stoker
from stoker.compiler.analysis import analyse, hints_of, predict_paths
from stoker.compiler.lazy import files
from stoker.storage.read_ahead import ReadAhead

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
NAMES = ["a.jpg", "b.jpg", "c.jpg"]
BY_NAME = "return np.array(Image.open(path).convert('RGB').resize((9, 9)))"
BY_FILE = f"with open(path, 'rb') as f:\n  {BY_NAME.replace('path', 'f')}, f.name"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("Image.open(path)", ["b.jpg"]),
        ("np.load(os.path.join(self.root, 'x', path[:-4] + '.npy'))", ["/data/x/b.npy"]),
        ("torch.load((Path(self.root) / path).with_suffix('.pt'))", ["/data/b.pt"]),
        ("open(f'{self.root}/{i + 1:03d}.txt'), open('%d.bin' % i)", ["/data/002.txt", "1.bin"]),
        (
            "x = Image.open(path).convert('L')\nreturn x, np.load(path.replace('jpg', 'npy'))",
            ["b.jpg", "b.npy"],
        ),
        ("name, label = self.pairs[i]\nwith open(name) as f:\n  return f", ["b.jpg"]),
        (
            "Image.open(self.frame.iloc[i]['name']), Image.open(self.frame.name[2])",
            ["b.jpg", "c.jpg"],
        ),
        ("Image.open(self.array[i]), Image.open(self.shared[2])", ["b.jpg", "c.jpg"]),
        ("if self.root:\n  return open('yes')\nreturn open('no')", ["yes"]),
        ("[np.load(x + '.npy') for x in self.paths[i:]]", ["b.jpg.npy", "c.jpg.npy"]),
        ("for k in range(2):\n  open(f'{i}-{k}')\nreturn i", ["1-0", "1-1"]),
        ("{x: open(path + x) for x in ('.a', '.b')}", ["b.jpg.a", "b.jpg.b"]),
        ("Image.open(self.paths[random.randrange(3)])", []),
        ("self.seen.append(i)\nself.paths.pop()\nreturn open(self.seen.pop())", []),
    ],
)
def test_paths_are_predicted_without_running_anything(body, expected):
    frame = pytest.importorskip("pandas").DataFrame({"name": NAMES})
    tables = {"pairs": [(x, 0) for x in NAMES], "array": np.array(NAMES), "frame": frame}
    dataset = reading([*NAMES], body, root="/data", seen=[], shared=stoker.share(NAMES), **tables)
    type(dataset).__getitem__.__globals__.update(os=os, Path=Path)
    assert predict_paths(dataset, 1) == expected
    assert (dataset.paths, dataset.seen) == (NAMES, [])


def test_wrappers_helpers_and_base_classes_are_followed():
    source = """
class Base:
    def __len__(self): return 3
    def __getitem__(self, i): return self.load(self.names[i])
    def load(self, name): return open(self.folder + name)
class Child(Base):
    names = ["a", "b", "c"]
    @property
    def folder(self): return "in/"
    def __getitem__(self, i): return super().__getitem__(2 - i)
"""
    dataset = Subset(ConcatDataset([defined(source)["Child"]()] * 2), [5, 0])
    assert [predict_paths(dataset, i) for i in range(3)] == [["in/a"], ["in/c"], []]


HELPERS = """
class Disk:
    def get(self, path):
        with open(path, "rb") as file: return file.read()
class Client:
    backends = dict(disk=Disk)
    def __init__(self, name): self.backend = self.backends[name]()
    def get(self, path): return self.backend.get(path)
class Data:
    paths, late, client = ["a", "b"], None, Client("disk")
    def __getitem__(self, i):
        if self.late is None: self.late = Client("disk")
        return {}
"""


@pytest.mark.parametrize(
    "expression",
    [
        "self.late.get(self.paths[i])",
        "self.client.get(self.paths[i])",
        "Disk().get(self.paths[i])",
        "[self.late.get(x) for x in self.paths[i:]]",
        "tuple(open(x) for x in self.paths[i:])",
        "(lambda x: open(x))(self.paths[i])",
    ],
)
def test_readers_are_found_in_helper_objects_and_comprehensions(expression):
    dataset = defined(HELPERS.format(expression))["Data"]()
    assert hints_of(dataset).reads_files
    assert predict_paths(dataset, 1) == ["b"]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SLOW_SECONDS", -1)
    return write_photos(tmp_path, 24)


@pytest.mark.parametrize("body", [BY_NAME, BY_FILE])
def test_many_files_are_in_flight_at_no_workers(photos, body, monkeypatch):
    together, fetch = threading.Barrier(4, timeout=60), ReadAhead._fetch
    monkeypatch.setattr(ReadAhead, "_fetch", lambda *x: (together.wait(), fetch(*x))[1])
    monkeypatch.setattr(files, "_READS_AHEAD", 16)
    before = len(os.listdir("/dev/fd"))
    assert compare(reading(photos[:19], body), 19)
    assert len(os.listdir("/dev/fd")) == before
    assert not [x for x in threading.enumerate() if x.name.startswith("stoker-read-ahead")]


@pytest.mark.parametrize("options", [{}, {"schedule": "dynamic"}, {"cache_bytes": "1MB"}])
def test_workers_give_the_same(photos, options):
    def build(kind):
        own = options if kind is stoker.DataLoader else {}
        return kind(
            reading(photos * 3, BY_FILE), 8, num_workers=2, multiprocessing_context=FORK, **own
        )

    assert_parity(build)


@pytest.mark.parametrize(
    "change", ["os.remove({})", "os.replace(self.make(), {})", "os.truncate({}, 99)"]
)
def test_a_file_that_changes_after_it_was_fetched_is_seen(photos, tmp_path, change):
    def make():
        (tmp_path / "new").write_bytes(encoded(picture(99)))
        return tmp_path / "new"

    body = f"if i == 9: {change.format('self.paths[10]')}\n"
    body += f"try:\n  {BY_NAME}\nexcept OSError as e:\n  return type(e).__name__"
    results = []
    for compiles in True, False:
        dataset = reading(write_photos(tmp_path, 24), body, make=make)
        type(dataset).__getitem__.__globals__["os"] = os
        (batch,) = stoker.DataLoader(dataset, 24, collate_fn=list, compile=compiles)
        results.append([np.asarray(x).tolist() for x in batch])
    assert results[0] == results[1]


def test_quick_files_start_no_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SLOW_SECONDS", 1e9)
    monkeypatch.setattr(ReadAhead, "__init__", None)
    assert compare(reading(write_photos(tmp_path), BY_NAME))


def test_it_holds_a_bounded_number_of_files(photos, monkeypatch):
    monkeypatch.setattr("stoker.system.limits.max_descriptors", lambda: 40)
    body = "return Image.open(path).resize((5, 5)).size, len(os.listdir('/dev/fd'))"
    dataset, before = reading(photos, body), len(os.listdir("/dev/fd"))
    type(dataset).__getitem__.__globals__["os"] = os
    ((_, counts),) = stoker.DataLoader(dataset, 24)
    assert max(counts) <= before + 5 + 1


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (BY_NAME, True),
        (BY_FILE, True),
        (
            "torch.load(os.path.join('a', path.replace('jpg', 'pt'))).float() * random.random()",
            True,
        ),
        ("json.loads(Path(path).with_suffix('.json').read_text()), np.load(path).mean()", True),
        ("open(path, 'w').close()", False),
        ("Path(path).open(mode='a').close()", False),
        ("Path(path).replace('b')", False),
        ("Path(path).write_text('a')", False),
        ("os.replace(path, 'b')", False),
        ("shutil.copy(path, 'b')", False),
        ("np.save(path, 1)", False),
        ("np.zeros(1).tofile(path)", False),
        ("Image.open(path).save(path)", False),
        ("list(map(os.remove, self.paths))", False),
        ("self.hook(path)", False),
        ("self.event.wait()", False),
    ],
)
def test_code_that_could_change_a_file_is_not_proved_to_only_read(body, expected):
    dataset = reading([*NAMES], body, hook=os.system, event=threading.Event())
    type(dataset).__getitem__.__globals__.update(os=os, Path=Path, shutil=shutil, json=json)
    assert analyse(dataset).only_reads == expected
