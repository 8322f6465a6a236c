"""Which datasets are proved to carry nothing from one sample to the next."""

import collections
import functools
import itertools
import linecache
import textwrap

import numpy as np
import pytest
import torch
from support import Calls
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

import stoker
from stoker.compiler.analysis import analyse, is_stateless

MODULE = """
import collections, contextlib, copy, functools, io, itertools, mmap, os, queue, random, time, zlib
import numpy as np, torch
from PIL import Image, ImageDraw

SIDE, SEEN, HANDLE, NOISE = 4, [], None, np.random.default_rng(0)

def remember(x, into): into.append(x)
def double(x): return 2 * x
def count(x, seen=[]): seen.append(x)
def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options): return function(*arguments, **options)
    return wrapper

class Resize:
    def __call__(self, x):
        self.side = x
        return x

class Scale(torch.nn.Module):
    def forward(self, x): return 2 * x

class Average(torch.nn.Module):
    def forward(self, x):
        self.mean = x

class Box:
    def __init__(self, items): self.items = items
    def push(self, x): self.items.append(x)
    def size(self): return len(self.items)

class Counter:
    def __add__(self, other): self.n = other
    def __int__(self): self.n = 1

class Base:
    def step(self, i): self.last = i
    def plain(self, i): return i

class Data(Base):
    side = 4

    def __init__(self):
        self.x, self.t = np.zeros((100, 4)), torch.zeros(100, 4)
        self.recent, self.table, self.n = collections.deque(), dict(a=[]), 0
        self.rows = [dict(path=str(i), label=i) for i in range(100)]
        self.file = self.transform = self.pid = None
        self.rng, self.ticks, self.handles = np.random.default_rng(0), itertools.count(), dict()
        self.resize, self.steps, self.worse = Resize(), [double, Scale()], [double, Resize()]
        self.net = torch.nn.Sequential(Scale())
        self.bad_net = torch.nn.Sequential(Scale(), Average())
        self.partial = functools.partial(remember, into=[])
        self.pick = lambda i: setattr(self, "side", i)
        self.text, self.inflate, self.queue = io.StringIO(), zlib.decompressobj(), queue.Queue()
        self.vocabulary = collections.defaultdict(itertools.count().__next__)
        self.memo, self.norm = functools.cache(lambda _: random.random()), torch.nn.BatchNorm1d(4)
        self.image, self.counter = Image.new("L", (4, 4)), Counter()
        self.many, self.system = [random.Random()] * 2000, random.SystemRandom()
        self.meta = np.array([dict(n=0)])
        self.capture = mmap.mmap(-1, 8)
        self.captures = [self.capture] * 2000

    def set_epoch(self, epoch): self.epoch = epoch
    def note(self, i): self.n = i
    def __hide(self, i): self.n = i
    def load(self, i): return self.x[i] * 2
    def connect(self): self.file, self.pid = open("a"), os.getpid()

    @logged
    def decorated(self, i): self.n = i

    @logged
    def harmless(self, i): return i

    @property
    def next_side(self):
        self.n += 1

    @property
    def handle(self):
        if self.file is not None:
            return self.file
        self.file = open("a")
        return self.file

    @functools.cached_property
    def opened(self): return open("a")

    @functools.cached_property
    def order(self): return np.random.permutation(16)

    def __getitem__(self, i):
{}
"""

STATELESS = [
    "time.sleep(0.1); return torch.full((8,), float(i)), i",
    "x = self.x[i].copy(); x /= 255; return x",
    "x = self.x[i] / 255; x[0] += 1; return x",
    "x = torch.tensor(self.x[i]); return x.div_(255)",
    "n = self.n; n += 1; return n",
    "out = [self.x[i]]; out.append(i); return out",
    "row = dict(self.rows[i]); row['x'] = Image.open(row['path']).convert('RGB'); return row",
    "row = copy.deepcopy(self.rows[i]); row.pop('path'); return row",
    "return self.transform(i) if self.transform else self.load(i)",
    "return self.rng.random(), random.random(), np.random.rand(), torch.rand(1)",
    "for step in self.steps: i = step(i)",
    "return self.net(self.t[i]), super().plain(i), self.harmless(i)",
    "return list(map(self.load, [i])), [self.load(k) for k in range(i)]",
    "box = Box([]); box.push(i); return box.size()",
    "order = list(range(9)); random.shuffle(order); return order",
    "with open(self.rows[i]['path']) as file: return file.read()",
    "return np.clip(self.x[i] + NOISE.normal(), 0, 1).astype(np.float32), np.add(self.x[i], 1)",
    "x = self.x[i].copy(); np.add(x, self.x[0], x); return x",
    "return np.random.default_rng(i).gamma(1), self.table.get('a'), len(self.rows)",
    "if i < 0: raise IndexError(f'{i} of {self.rows}')",
    "x, y = self.x[i].copy(), self.x[i]; x += y; return x",
    "x = self.x[i].copy(); x[0] += 1; return x",
    "def twice(x): return 2 * x\nreturn twice(i), sorted(self.rows, key=lambda x: x['path'])",
    "if i: return self[i - 1]",
]

STATEFUL = [
    "_, edges = np.histogramdd(self.x[i, :1], [self.x[0]]); edges[0][0] = i",
    "np.around(self.x[i], 1, self.x[0])",
    "torch.tensordot(self.t[i], self.t[:4], 1, self.t[0])",
    "if not hasattr(self, 'db'): self.db = np.memmap('a')\nreturn np.array(self.db[i])",
    "if self.file is None or self.pid != os.getpid(): self.connect()",
    "self.file = self.file or open('a')",
    "global HANDLE\nif HANDLE is None: HANDLE = open('a')",
    "if i not in self.handles: self.handles[i] = open(str(i))",
    "return self.handle[i], self.opened[i]",
    "if self.file is None: self.file = np.memmap('a')\nreturn self.file[i], self.handle[i]",
    "def wrap(f): return lambda: f()\na, b = wrap(lambda: self.note(i)), wrap(lambda: 0)\na()",
    "x, g = [], []\nwhile i:\n  list(g); x = []; g = (x.append(k) for k in [1]); x = self.recent",
    "x = []\ndef swap():\n  nonlocal x; x = self.recent\nswap(); x.append(i)",
    "[SEEN for SEEN in [[]]]; SEEN.append(i)",
    "x = self.recent\nfor _ in range(i): x = []\nx.append(i)",
    "x = self.recent; i and (x := []); x.append(i)",
    "x = self.recent\nwith contextlib.suppress(Exception): 1 / i; x = []\nx.append(i)",
    "try: return 1 / i\nfinally: self.n = i",
    "if i % 16 == 0: self.side = i",
    "self.n += 1",
    "Data.side = i",
    "type(self).side = i",
    "self.__class__.side = i",
    "global SIDE; SIDE = i",
    "SEEN.append(i)",
    "self.recent.append(i)",
    "self.table['a'].append(i)",
    "self.table['b'] = i",
    "del self.table['a']",
    "self.x[0] = i",
    "x = self.x[i]; x /= 255",
    "torch.from_numpy(self.x[i]).div_(255)",
    "x = self.x[i] if i else np.zeros(4); x += 1",
    "np.add(self.x[i], 1, out=self.x[0])",
    "self.rows[i]['label'] = 0",
    "self.rows[i].pop('label')",
    "return next(self.ticks)",
    "return list(itertools.islice(self.ticks, 2))",
    "for tick in self.ticks: return tick",
    "random.shuffle(self.rows)",
    "self.rng.shuffle(self.rows)",
    "setattr(self, 'side', i)",
    "vars(self)['side'] = i",
    "self.__dict__.update(side=i)",
    "globals()['SIDE'] = i",
    "os.environ['SIDE'] = str(i)",
    "me = self; me.side = i",
    "push = self.recent.append; push(i)",
    "both = [self.recent, []]; both[0].append(i)",
    "out = []; out.append(self.recent); out[0].append(i)",
    "self.note(i)",
    "self.__hide(i)",
    "self.decorated(i)",
    "getattr(self, 'note')(i)",
    "getattr(self, 'no' + 'te')(i)",
    "super().step(i)",
    "return self.next_side",
    "remember(i, self.recent)",
    "remember(i, into=self.recent)",
    "remember(*(i, self.recent))",
    "count(i)",
    "self.partial(i)",
    "self.pick(i)",
    "self.resize(i)",
    "for _, step in enumerate(self.worse): step(i)",
    "random.choice(self.worse)(i)",
    "self.bad_net(i)",
    "list(map(self.note, [i]))",
    "functools.partial(self.note, i)()",
    "Box(self.recent).push(i)",
    "def later(): self.n = i\nlater()",
    "try: 1 / i\nexcept ZeroDivisionError: self.n = 0",
    "if self.file is None: self.file = self.x[i]",
    "if self.file is None: self.n += 1",
    "if self.file is None: self.file = []\nself.file.append(i)",
    "if self.file is None: self.file = Resize()\nself.file(i)",
    "if self.file is None: self.file = open('a')\nif i == 15: self.file = None",
    "if i not in self.handles: self.handles[i] = random.random()",
    "return self.text.readline()",
    "return self.text.read(1)",
    "for line in self.text: return line",
    "return np.load(self.text)",
    "return self.opened.read(1)",
    "return np.load(self.handle)",
    "for line in self.handle: return line",
    "if self.file is None: self.file = open('a')\nreturn self.file.readline()",
    "if i not in self.handles: self.handles[i] = open(str(i))\nreturn self.handles[i].read(1)",
    "if self.file is None: self.file = np.random.default_rng(0)\nreturn self.file.random()",
    "return os.read(self.n, 1)",
    "return self.inflate.decompress(b'')",
    "return self.queue.get()",
    "return self.vocabulary[i]",
    "return self.memo(1)",
    "return self.norm(self.t[:2])",
    "ImageDraw.Draw(self.image).point((i, i))",
    "self.image.putpixel((i, i), 1)",
    "np.fill_diagonal(self.x, i)",
    "np.add(self.x[i], 1, self.x[0])",
    "self.x[i].clip(0, 1, self.x[0])",
    "x = self.x[i].astype(float, copy=False); x += 1",
    "torch.nn.functional.relu(self.t[i], True)",
    "torch.set_default_dtype(torch.float64)",
    "return self.counter + 1",
    "return int(self.counter)",
    "return self.many[i].random()",
    "return self.capture.read()",
    "return self.captures[i].read()",
    "a = []; b = a; b.append(self.recent); a[0].append(i)",
    "out = []; remember(self.recent, out); out[0].append(i)",
    "x = []\nfor _ in range(2):\n  x = self.recent\n  if i: break\n  x = []\nx.append(i)",
    "try:\n  x = self.recent; 1 / i; x = []\nexcept ZeroDivisionError: x.append(i)",
    "a = b = c = d = e = []\nwhile i: a.append(i); a = b; b = c; c = d; d = e; e = self.recent",
    "x = []\ndef push(): x.append(i)\npush(); x = self.recent; push()",
    "functools.partial(remember, i)(self.recent)",
    "save = Image.open('a').save; save('b')",
    "for band in Image.open('a').split(): band.save('b')",
    "np.load('a', mmap_mode='r+')[0] = i",
    "np.median(self.x, overwrite_input=True)",
    "self.x[i].sort()",
    "x = 0\nif self.n: x = 1\nif not self.n: self.n = 1\nreturn x",
    "x = [0]; x[:] = [self.recent]; x[0].append(i)",
    "dict([('a', self.recent)])['a'].append(i)",
    "return {self.counter: i}",
    "self.rng.random(4, float, self.x[0])",
    "x = self.x[i].astype(float, 'K', 'unsafe', True, False); x += 1",
    "if self.n: return 1\nself.n = 1\nreturn 0",
    "if not self.n:\n  self.n = 1\n  return 0",
    "first = self.n\nif not self.n: self.n = 1\nreturn first",
    "if i % 2:\n  if not self.n: self.n = 1\nreturn self.n",
    "x = 0\nif not self.n: self.n = 1\nelse: x = 1\nreturn x",
    "x = self.x[i].T; x += 1",
    "if i not in self.handles: self.handles[i] = len(self.handles)",
    "if i % 2 not in self.handles: self.handles[i % 2] = self.x[i]",
    "if not self.pid:\n  self.n = self.n + 1\n  self.pid = self.n >= 10",
    "if self.pid is None and i == 2: self.pid = 2\nreturn self.pid",
    "return self.order[i]",
    "x = +self.t; x += 1",
    "self.meta.item()['n'] = i",
    "self.meta.tolist()[0]['n'] = i",
    "x = []\ng = (x.append(k) for k in range(2))\nx = self.recent\nlist(g)",
    "(self.table['a'], [])[0].append(i)",
    "x = [self.recent] + []; x[0].append(i)",
    "return [self.counter + k for k in range(i)], sorted([self.counter])",
    "return random.SystemRandom().random(), self.system.random()",
]


def dataset_with(body, monkeypatch, source=None):
    text = MODULE.format(textwrap.indent(body, " " * 8))
    name, space = f"<{body} {source}>", {"__name__": "users_module"}
    lines = (text if source is None else source).splitlines(True)
    monkeypatch.setitem(linecache.cache, name, (0, None, lines, name))
    exec(compile(text, name, "exec"), space)
    return space["Data"]()


def wrappers(dataset):
    many = ConcatDataset([Calls(int)] * 70 + [Subset(dataset, [0])])
    return dataset, many, StackDataset(Subset(dataset, [0])), Calls(lambda i: dataset[i])


@pytest.mark.parametrize("body", STATELESS)
def test_code_that_keeps_nothing(body, monkeypatch):
    for summary in map(analyse, wrappers(dataset_with(body, monkeypatch))):
        assert summary.is_stateless, summary.unknown


@pytest.mark.parametrize("body", STATEFUL)
def test_code_that_may_keep_something(body, monkeypatch):
    for summary in map(analyse, wrappers(dataset_with(body, monkeypatch))):
        assert not summary.is_stateless
        assert not any(x.startswith("the rest") for x in summary.unknown), summary.unknown


def test_source_that_is_missing_or_was_edited_proves_nothing(monkeypatch):
    edited = MODULE.format("        return i")
    assert not is_stateless(dataset_with("return i", monkeypatch, source=""))
    assert not is_stateless(dataset_with("self.side = i", monkeypatch, source=edited))


def test_stock_datasets_and_stokers_wrappers():
    table, log = TensorDataset(torch.zeros(3)), collections.deque()
    stock = table, range(3), [1], np.zeros(3), stoker.share([1]), stoker.cache(table, "1MB")
    assert all(map(is_stateless, stock))
    assert not is_stateless(stoker.cache(table, "1MB", transform=log.append))
    assert not is_stateless(Calls(functools.partial(next, itertools.count())))
