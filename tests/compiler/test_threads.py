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
from stoker.base import context_of
from stoker.compiler.analysis import suits_threads
from stoker.fetch.overlapping import MAX_THREADS
from stoker.plan.tuner import Tuner


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512
    barrier = stalled = None
    missing = ()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        number = int(self.path[1:])
        if number == self.server.stalled:
            self.server.released.wait(PATIENCE)
        is_missing = number in self.server.missing or self.server.flaky.pop(number, False)
        if self.server.barrier is not None:
            self.server.barrier.wait(PATIENCE / 3)
        self.send_response(404 if is_missing else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"tokens": [number, number + 1]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(("127.0.0.1", 0), Handler) as server:
        server.released, server.flaky = threading.Event(), {}
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def threaded(monkeypatch):
    """Returns loaders whose two workers have all their threads from the start."""
    monkeypatch.setattr(Tuner, "observe", lambda tuner, _: tuner.count)

    def build(*arguments, **options):
        loader = stoker.DataLoader(*arguments, num_workers="auto", **options)
        profile = context_of(loader).profile
        profile.threads = min(MAX_THREADS, loader.batch_size)
        profile.tuner = Tuner(2, 2 * profile.threads)
        profile.batch_bytes, profile.probed_after = 100, 0
        return loader

    return build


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


def in_turn(*arguments, **options):
    return stoker.DataLoader(*arguments, **{"schedule": "dynamic", **options})


def epochs(build, dataset, **options):
    seed_all(0)
    with build(dataset, 12, True, **options) as loader:
        return run_epochs(loader, 2)


@pytest.mark.parametrize("kind", [Records, Retrying])
@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_one_batch_is_read_at_once(server, threaded, kind, context):
    server.barrier = threading.Barrier(MAX_THREADS)
    loader = threaded(kind(server, MAX_THREADS), MAX_THREADS, multiprocessing_context=context)
    assert [batch[:, 0].tolist() for batch in loader] == [list(range(MAX_THREADS))]
    assert "on threads" in repr(loader.explain())


class Waiting(Dataset):
    def __len__(self):
        return 1024

    def __getitem__(self, index):
        time.sleep(0.005)
        return index


def test_threads_come_only_after_workers_have_helped():
    with stoker.DataLoader(Waiting(), 16, num_workers="auto", persistent_workers=True) as loader:
        batches, profile = iter(loader), context_of(loader).profile
        assert (profile.threads, profile.tuner.count <= 4) == (1, True)
        while profile.threads == 1:
            assert torch.cat(list(batches)).tolist() == list(range(1024))
            batches = iter(loader)
        assert profile.tuner.count > loader.stats().workers > 4


def test_the_data_is_that_of_reading_in_turn(server, threaded):
    dataset = ConcatDataset([Subset(Records(server), range(5, 30)), Retrying(server, 20)])
    assert suits_threads(dataset)
    options = {"collate_fn": noisy_collate}
    assert_same(epochs(threaded, dataset, **options), epochs(in_turn, dataset, **options))


def test_only_auto_picks_threads(server):
    for options in {"num_workers": 2}, {"num_workers": "auto", "compile": False}:
        assert "on threads" not in repr(in_turn(Records(server), 4, **options).explain())


def test_the_first_error_is_raised_while_a_later_read_hangs(server, threaded):
    server.missing, server.stalled = (9, 3), 5
    with pytest.raises(Exception, match=r"(?s)404.*the sample at index 3\b"):
        list(threaded(Records(server), 12, timeout=PATIENCE / 3))


def test_a_hang_is_not_taken_for_a_lock(server, threaded):
    server.stalled = 5
    with threaded(Records(server), 12, timeout=2) as loader, pytest.raises(RuntimeError) as caught:
        list(loader)
    assert "reading threads" in str(caught.value)
    assert "wait for a lock" not in str(caught.value)


def test_a_hang_with_no_threads_names_none(server):
    server.stalled = 0
    loader = stoker.DataLoader(Records(server), 1, num_workers="auto", timeout=2)
    with loader, pytest.raises(RuntimeError, match="urlopen") as caught:
        list(loader)
    assert "reading threads" not in str(caught.value)


def test_a_read_that_fails_on_a_thread_is_tried_alone(server, threaded):
    expected = epochs(in_turn, Records(server))
    server.flaky = {3: True, 30: True}
    assert_same(epochs(threaded, Records(server)), expected)


@pytest.mark.filterwarnings("ignore:.*kipp")
@pytest.mark.parametrize("drop_last", [False, True])
def test_skipped_samples(server, threaded, drop_last):
    server.missing, dataset = (9, 3, 40), Records(server)
    options = {"on_error": "skip", "drop_last": drop_last}
    assert_same(epochs(threaded, dataset, **options), epochs(in_turn, dataset, **options))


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


def test_a_worker_looks_at_every_item(server, threaded):
    dataset = LongList(server, 100)
    dataset.scale = [{"a": 1.0}] * 70 + [DrawingRow()] * 30
    assert suits_threads(dataset, glance=True)
    assert not suits_threads(dataset)
    assert_same(epochs(threaded, dataset), epochs(in_turn, dataset))


def test_a_change_between_epochs_ends_the_threads(server, threaded):
    def run(build, **options):
        seed_all(0)
        dataset = LongList(server)
        dataset.scale = [{"a": 1.0}] * 48
        with build(dataset, 16, persistent_workers=True, **options) as loader:
            first = list(loader)
            dataset.scale = [DrawingRow()] * 48
            return first, list(loader)

    assert_same(run(threaded), run(in_turn, num_workers=2))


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
        "return urllib.request.urlopen('x', b'')",
        "return torch.ones(2, requires_grad=True) * 2",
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
