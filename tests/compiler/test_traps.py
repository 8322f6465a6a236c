"""Code whose meaning is easy to lose on a whole batch."""

import collections
import copy
import textwrap
import threading
import weakref

import numpy as np
import pytest
import torch
from compiling import compare, dataset_of, defined, described
from support import seed_all

import stoker

pd = pytest.importorskip("pandas")


def rows():
    return np.arange(24 * 6, dtype=np.float32).reshape(24, 6)


def data(body, **attributes):
    return lambda: dataset_of(
        body, x=rows(), t=torch.from_numpy(rows()), **copy.deepcopy(attributes)
    )


def methods(source, **names):
    head = "class Data:\n    def __len__(self): return 24\n"
    body = textwrap.indent(textwrap.dedent(source), "    ")
    return lambda: defined(head + body, t=torch.from_numpy(rows()), **names)["Data"]()


def cases(table):
    return pytest.mark.parametrize("make", table.values(), ids=table)


class Shifted(dict):
    def get(self, key, default=None):
        return super().get(key, default) + 1


class Settings:
    scale = 3


LOCAL, SETTINGS = threading.local(), Settings()
LOCAL.scale = 3
FRAME = pd.DataFrame({"a": np.arange(24.0), "y": np.arange(24)})

SUBTLE = {
    "second_split_after_a_write": data(
        "x = self.x[i] if i % 2 else self.x[i] + 1\ny = x * 2\ny[0] = 1\n"
        "return y, 1 if i % 8 > 3 else i"
    ),
    "nested_split_keeps_outer_columns": methods("""
        def pick(self, views, i):
            if i % 8 < 4: return 0
            if i % 8 < 6: return 0.5
            return views[0]
        def __getitem__(self, i): return float(self.pick([i * 10], i))
    """),
    "split_keeps_columns_in_dict_view": methods("""
        def pick(self, values, i):
            if i % 8 < 4: return 0.5
            return list(values)[0]
        def __getitem__(self, i): return float(self.pick({'a': i * 10}.values(), i))
    """),
    "split_returns_its_tuple": methods("""
        def check(self, pair, i):
            if i % 8 < 4: return pair
            return pair
        def __getitem__(self, i):
            x, y = self.check((t[i], i), i)
            return isinstance(x, torch.Tensor)
    """),
    "join_forgets_that_a_dict_is_the_argument": methods("""
        def fix(self, d):
            if d['i'] % 8 < 4: return dict(d)
            return d
        def __getitem__(self, i):
            d = {'i': i, 'w': 1}
            self.fix(d)['w'] = 2
            return d
    """),
    "join_copies_the_datasets_list": methods("""
        def __init__(self): self.base = [1, 2]
        def pick(self, i):
            if i % 8 < 4: return [0, 0]
            return self.base
        def __getitem__(self, i):
            v = self.pick(i)
            v[0] += 1
            return v[0]
    """),
    "np_choice_of_list": data(
        "s = np.random.choice([0.9, 1.1])\n"
        "return (self.x[i] * s).astype(np.float32) if i % 8 > 3 else self.x[i]"
    ),
    "np_choice_of_bools": data(
        "f = np.random.choice([True, False])\nreturn self.x[i] * (~f if i % 8 > 3 else 1)"
    ),
    "hasattr_sees_column": data("return -1 if i % 8 > 3 and hasattr(i, '__iter__') else i"),
    "inf_by_zero": data("self.a[i] / (13 - i)", a=[1.0] * 13 + [np.inf] * 11),
    "nan_by_zero": data("self.a[i] / (13 - i)", a=[1.0] * 13 + [np.nan] * 11),
    "reshape_by_array": data(
        "x = self.x[i]\na = x.reshape(self.p)\n"
        "return a[0, 1] if i % 8 < 4 else x.reshape(self.q)[1, 0]",
        p=np.array([2, 3]),
        q=np.array([3, 2]),
    ),
    "thread_local": methods(
        "def __getitem__(self, i): return i * getattr(L, 'scale', 1) if i % 8 > 3 else i", L=LOCAL
    ),
    "super_get": methods(
        "def __getitem__(self, i): return v.get(i, 0) if i % 8 > 3 else 0",
        v=Shifted({k: k for k in range(24)}),
    ),
    "tuple_sum_drops_aliases": data(
        "x = self.t[i].clone()\np = x.split(3) + (x,)\nif i % 8 > 3: x += 1\nreturn p[0]"
    ),
    "overlap_iadd": data("x = self.t[i].clone()\nif i % 8 > 3: x[1:] += x[:-1]\nreturn x"),
    "overlap_assign": data("x = self.t[i].clone()\nif i % 8 > 3: x[1:] = x[:-1]\nreturn x"),
    "iadd_broadcast": data(
        "x = self.x[i].copy()\nif i % 8 > 3: x[:2] += np.ones((1, 2), 'f4')\nreturn x"
    ),
    "nullable_window": data(
        "str(self.s.iloc[i:i + 1].to_numpy().dtype)",
        s=pd.Series([3] * 8 + [None] + [3] * 17, dtype="Int64"),
    ),
}

UNUSUAL = {
    "two_random_flips_of_a_list": methods("""
        def aug(self, ims):
            if random.random() < .5: ims = [x.flip(0) for x in ims]
            if random.random() < .5: ims = [-x for x in ims]
            return ims
        def __getitem__(self, i): return self.aug([t[i], t[i] + 1])
    """),
    "np_choice_of_list": data("self.x[i] * np.random.choice([0.9, 1.1])"),
    "np_choice_of_numpy_int": data("np.random.choice(self.n)", n=np.int64(5)),
    "hasattr_iter": data(
        "if hasattr(i, '__iter__'): return [self.x[j] for j in i]\nreturn self.x[i]"
    ),
    "getattr_values": data("getattr(i, 'values', 3)"),
    "randn_like_dtype": data("torch.randn_like(self.t[i], dtype=torch.float32)"),
    "drop_errors": data("self.df.iloc[i].drop('y', errors='ignore').to_numpy()", df=FRAME),
    "drop_index": data("self.df.iloc[i].drop(index=['y']).to_numpy()", df=FRAME),
    "update_run": data("d = {'x': i}\nd.update(run=3)\nreturn d"),
    "format_run": data("'{run}/{i}'.format(run='a', i=i)"),
    "enumerate_keyword": data("[a for a, b in enumerate(iterable=[1, 2])]"),
    "choice_keyword": data("random.choice(seq=[1, 2])"),
    "add_keyword": data("self.t[i].add(other=1)"),
    "only_keywords": data("np.asarray(a=self.x[i]), torch.tensor(data=self.x[i])"),
    "deepcopy_memo": methods("def __getitem__(self, i): return c.deepcopy(t[i], {})", c=copy),
    "reversed_tensor": data("torch.stack(list(reversed(self.t[i])))"),
    "reversed_dict": data("[k for k in reversed({'a': 1, 'b': 2})]"),
    "weak_proxy": methods(
        "def __getitem__(self, i): return i * W.scale", W=weakref.proxy(SETTINGS)
    ),
    "method_attribute": methods("""
        def f(self): pass
        f.k = 3
        def __getitem__(self, i): return i * self.f.k
    """),
    "property_then_getattr": methods("""
        @property
        def s(self): return self._s
        def __getattr__(self, name):
            if name == 's': return 2
            raise AttributeError(name)
        def __getitem__(self, i): return i * self.s
    """),
}


@cases(SUBTLE)
def test_an_oddity_of_later_samples_is_kept(make):
    compare(make)


@cases(UNUSUAL)
def test_unusual_code_gives_no_fault(make):
    compare(make)


def test_collate_sees_a_view():
    def collate(samples):
        for whole, _ in samples:
            whole.mul_(2)
        return [view for _, view in samples]

    compare(data("a = self.t[i].clamp(0, 500)\nreturn a, a.view(2, 3)"), collate_fn=collate)


def test_getitem_of_the_instance_is_ignored():
    def make():
        dataset = dataset_of("print(end='') or i")
        dataset.__getitem__ = lambda i: -i
        return dataset

    compare(make)


class Config(dict):
    pass


Pair = collections.namedtuple("Pair", "x y")
TUPLES = """
if isinstance(i, tuple):
 i, s = i
 with torch.no_grad(): return self.x[i] * s
return self.x[i]
"""
AUTO = {
    "tuple_indices": (data(TUPLES), None, {"sampler": [(j, 2) for j in range(24)]}),
    "tensor_indices": (
        data("if torch.is_tensor(i): return self.x[i.item()] * self.k\nreturn self.x[i]", k=2),
        lambda d: setattr(d, "k", 9),
        {"batch_size": 1, "batch_sampler": list(torch.arange(24).view(3, 8))},
    ),
    "np_choice": (
        data(
            "s = np.random.choice([0.9, 1.1])\n"
            "return (self.x[i] * s).astype(np.float32) if i > 3 else self.x[i]"
        ),
        None,
        {},
    ),
    "named_tuple": (
        data("x, y = self.d\nreturn x[i], y[i]", d=Pair(rows(), rows())),
        lambda d: d.d.x.fill(0),
        {},
    ),
    "defaultdict_get": (
        data("self.m.get(i, 0)", m=collections.defaultdict(int, {k: k for k in range(24)})),
        lambda d: d.m.clear(),
        {},
    ),
    "dict_subclass_get": (
        data("self.x[i] * self.c.get('s')", c=Config(s=2)),
        lambda d: d.c.update(s=5),
        {},
    ),
    "later_item_is_an_object": (
        data("self.n[i]", n=[{"a": 1}] * 8 + [collections.UserDict(a=1) for _ in range(16)]),
        lambda d: d.n[9].update(a=4),
        {},
    ),
    "default_dtype": (
        data("torch.tensor(i * 0.1)"),
        lambda _: torch.set_default_dtype(torch.float64),
        {},
    ),
    "copy_closes_gaps": (
        lambda: dataset_of(
            "self.g[i].view(-1) if i > 3 else self.g[i].reshape(-1)",
            g=torch.ones(24, 2, 4)[..., :2],
        ),
        None,
        {},
    ),
}


def epoch(dataset, change, **options):
    seed_all(7)
    batches, seen = iter(stoker.DataLoader(dataset, **{"batch_size": 8} | options)), []
    try:
        if change:
            change(dataset)
        for _ in range(3):
            try:
                seen.append(described(next(batches)))
            except Exception as error:
                seen.append(type(error))
    finally:
        torch.set_default_dtype(torch.float32)
    return seen


@pytest.mark.parametrize(("make", "change", "options"), AUTO.values(), ids=AUTO)
def test_auto_gives_what_workers_would(make, change, options):
    expected = epoch(make(), None, schedule="dynamic", compile=False, **options)
    assert (
        epoch(make(), change, num_workers="auto", multiprocessing_context="fork", **options)
        == expected
    )
