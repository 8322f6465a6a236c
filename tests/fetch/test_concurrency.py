"""threads= and async datasets, against a real HTTP server on loopback."""

import asyncio
import http.client
import http.server
import threading

import pytest
import torch
from support import PATIENCE, Calls, Shards

import stoker

AT_ONCE = 8


class Server(http.server.ThreadingHTTPServer):
    """Answers only when `AT_ONCE` requests are waiting together."""

    request_queue_size = 128


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.barrier.wait(PATIENCE / 3)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.path[1:].encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def port():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.barrier = threading.Barrier(AT_ONCE)
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server.server_port
        server.shutdown()


class Blocking(Calls):
    def __getitem__(self, index):
        connection = http.client.HTTPConnection("127.0.0.1", self.function)
        connection.request("GET", f"/{index}")
        with connection.getresponse() as response:
            return int(response.read())


class Awaiting(Calls):
    async def __getitem__(self, index):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.function)
        writer.write(f"GET /{index} HTTP/1.0\r\n\r\n".encode())
        body = (await reader.read()).rpartition(b"\r\n")[2]
        writer.close()
        await writer.wait_closed()
        return int(body)


@pytest.mark.parametrize(("kind", "threads"), [(Blocking, AT_ONCE), (Awaiting, 1)])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 8},
        {"batch_size": 8, "schedule": "dynamic"},
        {"batch_size": 8, "num_workers": 1},
        {"batch_size": 16, "num_workers": "auto"},
        {"batch_size": 2, "num_workers": 1, "prefetch_factor": 16},
        {"batch_size": 2, "num_workers": 1, "prefetch_factor": 16, "schedule": "dynamic"},
    ],
)
def test_many_reads_are_in_flight(port, kind, threads, options):
    dataset = torch.utils.data.Subset(kind(port, 32), range(32))
    loader = stoker.DataLoader(dataset, threads=threads, **options)
    assert torch.cat(list(loader)).tolist() == list(range(32))


def test_threads_caps_the_reads_of_an_async_dataset():
    class Counting(Calls):
        now = most = 0

        async def __getitem__(self, index):
            self.now += 1
            self.most = max(self.most, self.now)
            await asyncio.sleep(0.01)
            self.now -= 1
            return index

    async def inside_a_running_loop():
        return list(stoker.DataLoader(dataset, 16, threads=3))

    dataset = Counting(None, 32)
    assert len(asyncio.run(inside_a_running_loop())) == 2
    assert dataset.most == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_a_thread_keeps_its_type_and_turn(workers):
    batches = iter(
        stoker.DataLoader(Calls(lambda i: 6 // (i - 2), 6), 2, num_workers=workers, threads=4)
    )
    assert next(batches).tolist() == [-3, -6]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert next(batches).tolist() == [3, 2]


def test_a_stream_refuses_threads():
    with pytest.raises(ValueError, match="threads must be 1"):
        stoker.DataLoader(Shards([1]), threads=2)
