"""What `system/` promises on every platform."""

import ctypes
import faulthandler
import mmap
import os
import random
import threading
import uuid

import pytest
from support import PATIENCE, SPAWN

from stoker.system import files, host, limits, names, signals
from stoker.system.block import Block
from stoker.system.connections import MAX_FILES, Connection, Poller, Wakeup, connected_pair
from stoker.system.locks import FileLock
from stoker.system.memory import File, SharedMemory, bytes_at


@pytest.fixture(autouse=True)
def nothing_left_behind():
    yield
    assert not SharedMemory.addresses


@pytest.fixture
def ends():
    pair = [Connection(file) for file in connected_pair()]
    yield pair
    for end in pair:
        end.close()


def is_ready(source, seconds, **how):
    poller = Poller()
    poller.watch(source, **how)
    return poller.wait(seconds) == [source]


def read(end):
    while True:
        assert is_ready(end, PATIENCE)
        try:
            return end.read()
        except BlockingIOError:
            continue


def write(end, data, sent=()):
    view = memoryview(data)
    while view:
        view, sent = view[end.write(view, list(sent), True) :], ()


def filled(data):
    file = File.unnamed(4096)
    mapping = SharedMemory(file, 4096)
    mapping.view[: len(data)] = data
    return file


def start_of(file, size):
    mapping = SharedMemory(file, 4096)
    return bytes(mapping.view[:size])


@pytest.mark.parametrize("as_file", [False, True])
def test_mappings_share_their_pages_unless_private_and_outlast_the_file(as_file):
    file = File.unnamed(100_000, as_file=as_file)
    one, other = SharedMemory(file, 100_000), SharedMemory(file, 100_000, touch=True)
    own = SharedMemory(file, 100_000, private=True)
    assert bytes(one.view) == bytes(100_000)
    one.view[:3] = b"abc"
    file.write(one.address, 3, 70_000)
    file.close()
    own.view[:1] = b"x"
    assert (bytes(other.view[:3]), bytes(other.view[70_000:70_003])) == (b"abc", b"abc")
    assert bytes(bytes_at(own.address, 3)) == b"xbc"
    assert not host.is_mapped_file(one.address)


def test_a_copy_from_memory_that_is_gone_raises():
    with pytest.raises(OSError):
        File.unnamed(4096, as_file=True).write(4096, 4096, 0)


def test_a_block_grows_and_reads_as_zeros_where_it_was_not_written():
    block = Block.unnamed(0)
    block.write(b"abc", 5)
    block.resize(1 << 30)
    block.write(bytearray(b"z"), (1 << 30) - 1)
    mapping, copy = block.map(), memoryview(bytearray(b"-" * 10))
    mapping.view[0] = 1
    block.read_into(copy, 0)
    assert (bytes(copy), mapping.size, mapping.view[-1]) == (b"\1\0\0\0\0abc\0\0", 1 << 30, 122)
    block.read_into(copy, (1 << 30) - 1)
    assert bytes(copy[:2]) == b"z\0"


def test_bytes_and_files_arrive_in_order_and_the_end_comes_last(ends):
    left, right = ends
    with pytest.raises(BlockingIOError):
        right.read()
    assert not is_ready(right, 0.01)
    many = [filled(b"%03d" % at) for at in range(min(MAX_FILES, limits.max_descriptors() // 4))]
    write(left, b"hello", many)
    count = len(many)
    many.clear()
    left.stop_writing()
    data, arrived = read(right)
    assert data == b"hello"
    assert [start_of(file, 3) for file in arrived] == [b"%03d" % at for at in range(count)]
    assert read(right) == (b"", [])
    write(right, b"back")
    right.close()
    assert [read(left), read(left)] == [(b"back", []), (b"", [])]


def test_a_full_connection_never_blocks_and_loses_nothing(ends):
    left, right = ends
    rng, sent, got = random.Random(0), bytearray(), bytearray()

    def fill():
        with pytest.raises(BlockingIOError):
            for _ in range(10_000):
                part = rng.randbytes(rng.choice([1, 1000, 300_000]))
                sent.extend(part[: left.write(part, [], False)])

    thread = threading.Thread(target=fill)  # what it began must go on after its end
    thread.start()
    thread.join(PATIENCE)
    assert sent and not is_ready(left, 0, writing=True)
    while len(got) < len(sent):
        got += read(right)[0]
    assert got == sent and is_ready(left, PATIENCE, writing=True)


def test_one_wait_serves_many_sources_and_another_thread_can_end_it():
    poller, wakeups = Poller(), [Wakeup() for _ in range(70)]
    for wakeup in wakeups:
        poller.watch(wakeup)
    assert poller.wait(0) == []
    threading.Thread(target=wakeups[-1].set).start()
    assert poller.wait(None) == [wakeups[-1]]
    wakeups[-1].clear()
    wakeups[0].set()
    poller.forget(wakeups[0])
    assert poller.wait(0.01) == []


def other_process(far, ticket, name):
    end, block = Connection(far), Block(ticket.detach())
    signals.record_stacks(page := read(end)[1][0], 0)
    lock, named = FileLock(block), names.attach(name, lambda _: os._exit(3))
    named.write(b"b", 1)
    with lock.holding(0):
        write(end, bytes([lock.claim(8), lock.claim(9)]), [filled(b"left behind")])
        read(end)
        write(end, b"!", [page])
        faulthandler._sigsegv()


class Sent:
    def __init__(self, block):
        self.block = block

    def __reduce__(self):
        return next, (iter([self.block.ticket()]),)


def test_what_a_process_shares_and_what_its_crash_leaves():
    (near, far), block, name = connected_pair(), Block.unnamed(16), f"näme {uuid.uuid4()}"
    named = names.attach(name, lambda new: new.write(b"a-", 0))
    page, end, lock = File.unnamed(1 << 16, as_file=True), Connection(near), FileLock(block)
    assert lock.claim(8)
    process = SPAWN.Process(target=other_process, args=(far, Sent(block), name))
    process.start()
    far.close()
    write(end, b"?", [page])
    claims, (left,) = read(end)
    assert claims == bytes([False, True]) and not lock.claim(9)
    write(end, b"!")
    process.join(PATIENCE)
    assert process.exitcode and "exit code 0" not in signals.cause_of(process.exitcode)
    assert read(end)[0] == b"!" and read(end) == (b"", [])
    assert start_of(left, 11) == b"left behind" and b"in other_process" in page.read(4096)
    with lock.holding(0):
        assert lock.claim(9)
    named.read_into(both := memoryview(bytearray(2)), 0)
    assert bytes(both) == b"ab"
    end.close()
    del named
    fresh = names.attach(name, lambda new: new.write(b"c", 0))
    assert files.size_of(fresh.descriptor) == 1


def test_limits_are_known():
    limit, free = limits.memory()
    assert 0 < free <= limit and limits.cores() > 0 and limits.max_workers() > 8


@pytest.mark.parametrize("access", [mmap.ACCESS_COPY, mmap.ACCESS_WRITE])
@pytest.mark.parametrize(("pages", "used"), [(0, 0), (16, 3), (16, 16)])
def test_memory_is_zeroed_exactly_or_else_refused(access, pages, used):
    memory, size = mmap.mmap(-1, 20 * mmap.PAGESIZE, access=access), pages * mmap.PAGESIZE + 9
    memory.write(b"x" * (used * mmap.PAGESIZE + 99))
    memory[7 + size : 9 + size] = b"xx"
    is_done = host.zero_if_untouched(ctypes.addressof(ctypes.c_char.from_buffer(memory, 7)), size)
    is_linux = host.__name__ == "stoker.system.linux"
    is_possible = is_linux and access == mmap.ACCESS_COPY and used < pages
    assert bool(is_done) == is_possible
    assert not is_done or memory[6 : 8 + size] == b"x" + bytes(size) + b"x"
