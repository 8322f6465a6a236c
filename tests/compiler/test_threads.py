"""The threads that "auto" picks by itself, against a real HTTP server on loopback."""

import collections
import http.server
import json
import random
import threading
import time
import urllib.error
import urllib.request

import numpy as np
import pytest
import requests
import torch
from support import PATIENCE, assert_same, run_epochs, seed_all
from torch.utils.data import ConcatDataset, Dataset, Subset

import stoker
from stoker.compiler.effects.threads import suits_threads
from stoker.fetch.overlapping import THREADS


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512
    barrier = None
    missing = ()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        number = int(self.path[1:])
        if self.server.barrier is not None:
            self.server.barrier.wait(PATIENCE / 3)
        self.send_response(404 if number in self.server.missing else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"tokens": [number, number + 1]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


class Records(Dataset):
    def __init__(self, server, size=48):
        self.urls = [f"http://127.0.0.1:{server.server_port}/{i}" for i in range(size)]
        self.scale = 1

    def __len__(self):
        return len(self.urls)

    def fetch(self, url):
        with urllib.request.urlopen(url, timeout=PATIENCE) as response:
            return json.load(response)

    def __getitem__(self, index):
        return torch.tensor(self.fetch(self.urls[index])["tokens"]) * self.scale


class Retrying(Records):
    def fetch(self, url):
        for attempt in range(3):
            try:
                return requests.get(url, timeout=PATIENCE).json()
            except requests.ConnectionError:
                time.sleep(2**attempt)
        raise OSError(f"{url} cannot be reached")


def noisy_collate(samples):
    return torch.stack(samples) + torch.rand(2)


def epochs(dataset, workers, **options):
    seed_all(0)
    with stoker.DataLoader(dataset, 12, True, num_workers=workers, **options) as loader:
        return run_epochs(loader, 2)


@pytest.mark.parametrize("kind", [Records, Retrying])
@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_one_batch_is_read_at_once(server, kind, context):
    server.barrier = threading.Barrier(THREADS)  # more than the pieces that workers could share
    dataset = kind(server, THREADS)
    loader = stoker.DataLoader(
        dataset, THREADS, num_workers="auto", multiprocessing_context=context
    )
    assert [batch[:, 0].tolist() for batch in loader] == [list(range(THREADS))]
    assert "on threads" in repr(loader.explain())


def test_the_data_is_that_of_reading_in_turn(server):
    dataset = ConcatDataset([Subset(Records(server), range(5, 30)), Retrying(server, 20)])
    assert suits_threads(dataset)
    options = {"collate_fn": noisy_collate, "schedule": "dynamic"}
    assert_same(epochs(dataset, "auto", **options), epochs(dataset, 0, **options))


def test_a_count_of_workers_is_not_exceeded(server):
    for options in {"num_workers": 2, "schedule": "dynamic"}, {"compile": False}:
        loader = stoker.DataLoader(Records(server), 4, **{"num_workers": "auto", **options})
        assert "on threads" not in repr(loader.explain())


def test_the_first_error_of_a_batch_is_raised(server):
    server.missing = 9, 3
    with pytest.raises(Exception, match=r"(?s)404.*the sample at index 3\b"):
        list(stoker.DataLoader(Records(server), 12, num_workers="auto"))


@pytest.mark.filterwarnings("ignore:.*kipp")
@pytest.mark.parametrize("drop_last", [False, True])
def test_skipped_samples(server, drop_last):
    server.missing = 9, 3, 40
    options = {"on_error": "skip", "schedule": "dynamic", "drop_last": drop_last}
    assert_same(epochs(Records(server), "auto", **options), epochs(Records(server), 0, **options))


class Drawing:
    def __rmul__(self, tensor):
        return tensor * random.random()


class LongList(Records):
    def __getitem__(self, index):
        time.sleep(0)
        return self.scale[index].get("a")


class DrawingRow:
    def get(self, _key):
        return random.random()


def test_a_worker_looks_at_every_item(server):
    dataset = LongList(server, 100)
    dataset.scale = [{"a": 1.0}] * 70 + [DrawingRow()] * 30
    assert suits_threads(dataset, glance=True)
    assert not suits_threads(dataset)
    assert_same(epochs(dataset, "auto"), epochs(dataset, 0, schedule="dynamic"))


def test_a_change_between_epochs_ends_the_threads(server):
    def run(workers):
        seed_all(0)
        dataset = LongList(server)
        dataset.scale = [{"a": 1.0}] * 48
        options = {"schedule": "dynamic", "persistent_workers": workers != 0}
        with stoker.DataLoader(dataset, 16, num_workers=workers, **options) as loader:
            first = list(loader)
            dataset.scale = [DrawingRow()] * 48
            return first, list(loader)

    assert_same(run("auto"), run(2))


SHARED = []
RNG = np.random.default_rng(0)


def draws():
    return random.random()


def draws_by_default(value=RNG):
    return value


def dataset_with(tmp_path, line):
    source = f"class Made(Records):\n def __getitem__(self, i):\n  time.sleep(0)\n  {line}\n"
    (path := tmp_path / "made.py").write_text(source)
    space = dict(globals())
    exec(compile(source, str(path), "exec"), space)
    dataset = space["Made"].__new__(space["Made"])
    vars(dataset).update(
        array=np.zeros(3),
        tensor=torch.zeros(3),
        rows=[("a", 1), {"b": [2.0]}],
        counts=collections.defaultdict(int),
        objects=np.array([Drawing()]),
        weight=torch.ones(1, requires_grad=True),
        transform=lambda _: random.random(),
        session=requests.Session(),
        odd=[1, {"a": Drawing()}],
    )
    return dataset


@pytest.mark.parametrize(
    "line",
    [
        "return self.array[i] * 2, self.tensor[i].float(), self.rows[i][0].split()",
        "return np.frombuffer(bytes(4), np.uint8).astype(np.float32).reshape(2, 2)",
        "return {key: torch.tensor(x, dtype=torch.long) for key, x in self.rows[1].items()}",
    ],
)
def test_proved(tmp_path, line):
    assert suits_threads(dataset_with(tmp_path, line))


@pytest.mark.parametrize(
    "line",
    [
        "return random.random()",
        "return torch.rand(1)",
        "return torch.zeros(1).normal_()",
        "return RNG.random()",
        "return draws()",
        "return draws_by_default()",
        "return sorted([1, 2], key=self.transform)",
        "return [draws() for _ in range(2)]",
        "return [draws for draws in range(2)], draws()",
        "module = random; return module.random()",
        "import random as other; return other.random()",
        "return eval('draws()')",
        "return getattr(random, 'random')()",
        "return self.objects * 2",
        "return self.odd[i]",
        "return self.counts[i]",
        "return self.weight * 2",
        "return self.session.get('x')",
        "return self.missing",
        "return f'{self}'",
        "self.last = i",
        "self.array[i] = 1",
        "row = self.array; row += 1",
        "del self.rows[i]",
        "SHARED.append(i)",
        "global LAST; LAST = i",
        "return torch.ones(3, out=self.tensor)",
        "return torch.ones(3, **{'out': self.tensor})",
        "return self.tensor @ self.tensor",
        "return urllib.request.urlopen('x', data=b'')",
        "return open('x').read()",
        "return time.time()",
    ],
)
def test_not_proved(tmp_path, line):
    assert not suits_threads(dataset_with(tmp_path, line))


def test_code_that_never_waits_gets_no_threads():
    class Plain:
        def __getitem__(self, index):
            return index

    assert not suits_threads(Plain())


def test_replaced_functions_are_read(server, monkeypatch):
    assert suits_threads(Records(server))
    monkeypatch.setattr(json, "load", lambda _: random.random())
    assert not suits_threads(Records(server))


def test_clients_that_link_requests(server, monkeypatch):
    with monkeypatch.context() as patch:
        opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
        patch.setattr(urllib.request, "_opener", opener)
        assert not suits_threads(Records(server))
    monkeypatch.setattr(requests.sessions, "Session", type("Caching", (requests.Session,), {}))
    assert not suits_threads(Retrying(server))
