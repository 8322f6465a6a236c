"""A user's generators and `__getitems__`, with their image steps deferred."""

import io
import itertools
import queue
import random
import re
import tarfile
import textwrap
import threading
import warnings
from unittest import mock

import pytest
import torch
from compiling import defined
from deferring import encoded, picture
from PIL import Image
from streaming import assert_fused, compare

import stoker
from stoker.compiler.graph import rendering
from stoker.compiler.lazy import batches, containers

FILES = [encoded(picture(at, (130, 120))) for at in range(10)]
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
SOURCE = """
def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")

def tensor(image, side=24):
    left = random.randrange(8)
    image = image.resize((side + 8, side + 8)).crop((left, 0, left + side, side))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float()

def images(files):
    for data in files:
        yield opened(data)

class Cursor:
    def __init__(self, files): self.files, self.at, self.starts = files, 0, 0
    def __iter__(self):
        self.starts += 1
        return self
    def __next__(self):
        if self.at == len(self.files): raise StopIteration(7)
        self.at += 1
        return opened(self.files[self.at - 1]), self.starts

class Data(Base):
    def __init__(self, files): self.files, self.seen = files, []
"""


def maker(signature, body, base, files):
    method = f"def {signature}:\n" + textwrap.indent(textwrap.dedent(body), "    ")
    modules = {x.__name__: x for x in (io, itertools, queue, tarfile, threading)}
    space = defined(SOURCE + textwrap.indent(method, "    "), Base=base, Image=Image, **modules)
    return lambda: space["Data"](list(files))


def stream(body, files=FILES):
    return maker("__iter__(self)", body, torch.utils.data.IterableDataset, files)


def table(body, files=FILES):
    sized = type("Sized", (), {"__len__": lambda self: len(self.files)})
    return maker("__getitems__(self, indices)", body, sized, files)


FUSED = {
    "loop": "for data in self.files: yield tensor(opened(data)), len(data)",
    "expression": "return (tensor(x) for x in images(self.files))",
    "map": "return map(tensor, map(opened, self.files))",
    "delegation": "yield from ({'x': tensor(x)} for x in images(self.files))",
    "nested generators": """
        def inner():
            for image in images(self.files):
                yield tensor(image)
            return 5
        self.seen.append((yield from inner()))
    """,
    "iterator functions": """
        both = itertools.chain(images(self.files[:3]), images(self.files))
        for at, (image, name) in enumerate(zip(itertools.islice(both, 1, 12), "abcdefghijk"), 1):
            yield tensor(image), at, name
    """,
    "iterator class": "for image, starts in Cursor(self.files): yield tensor(image), starts",
    "stored generator": """
        self.source = images(self.files)
        while (at := len(self.seen)) < 9:
            self.seen.append(at)
            yield tensor(next(self.source))
    """,
    "swapping buffer": """
        buffer = []
        for image in images(self.files):
            if len(buffer) < 4:
                buffer.append(image)
                continue
            at = np.random.permutation(4)[0]
            buffer[at], image = image, buffer[at]
            yield tensor(image)
        while buffer:
            yield tensor(buffer.pop(random.randrange(len(buffer))))
    """,
    "shuffled chunks": """
        chunk = []
        for image in images(self.files):
            chunk.extend([(tensor(image), 0), (tensor(image), 1)])
            if len(chunk) == 6:
                random.shuffle(chunk)
                yield from chunk
                chunk.clear()
    """,
    "dicts": """
        for image in images(self.files):
            row = {}
            row.update(raw=image, spare=image, label=1)
            other = dict(row.copy(), extra=2)
            if "raw" in other and other is not row and other.get("label"):
                other["x"] = tensor(other.pop("raw"))
            if len(other.keys()) == 4 and "spare" in other.keys():
                del other[[key for key in other.keys()][0]]
            yield dict(zip(list(other), tuple(other.values())))
            yield {key: value for key, value in other.items()}
    """,
}


@pytest.mark.parametrize("body", FUSED.values(), ids=FUSED)
def test_a_stream_is_fused(body):
    assert_fused(*compare(stream(body)))


TRAPS = {
    "a dict that is reused": """
        row = {}
        for image in images(self.files):
            row["x"] = tensor(image)
            yield row
    """,
    "a tensor that is changed later": """
        for at, image in enumerate(images(self.files)):
            x = tensor(image)
            yield x, at
            x.mul_(2) if at % 3 else x.numpy().fill(at)
    """,
    "a tensor that is changed later through a view": """
        for image in images(self.files[:3]):
            pixels = np.full((200, 200, 3), image.width, np.uint8)
            x = torch.from_numpy(pixels).float().div_(255)
            yield x.permute(2, 0, 1)
            x.sub_(1)
    """,
    "a tensor that gets a row in only one of its fields": """
        for at, image in enumerate(images(self.files)):
            x = tensor(image)
            yield x, (x if at else x.double())
            x.numpy().fill(at)
    """,
    "an iterator that is copied": """
        import copy
        for source in [[*images(self.files[:2])], (opened(self.files[2]), opened(self.files[3]))]:
            yield tensor(next(first := iter(source)))
            second = copy.copy(first)
            yield from map(tensor, itertools.chain(first, second))
        source = iter([opened(data) for data in self.files[:2]])
        yield from map(tensor, itertools.chain(copy.copy(source), source))
    """,
    "a list that is changed later": """
        for image in images(self.files):
            views = [tensor(image)]
            yield views
            views.insert(0, views.pop().mul(2))
    """,
    "a generator that unknown code advances": """
        source = images(self.files)
        for image in source:
            self.seen.append(sorted(source.__next__() for _ in "a") + [type(source)])
            yield tensor(image)
    """,
    "iterators that unknown code advances": """
        pairs = enumerate(images(self.files))
        self.seen.append(sorted(itertools.islice(pairs, 2)))
        self.seen.append(max(x.size for x in images(self.files)))
        for _, image in pairs:
            yield tensor(image)
    """,
    "iterators that keep their class and their place": """
        for make in enumerate, itertools.chain, lambda x: itertools.islice(x, 1, 6):
            for taken in 0, 1:
                source = make(images(self.files))
                for _ in range(taken):
                    next(source)
                self.source = source
                self.seen += [type(self.source).__name__, self.source.__next__(), next(source)]
        for at, image in (pairs := enumerate(images(self.files), 5)):
            self.seen.append(pairs.__next__())
            yield tensor(image), at
    """,
    "slices that are taken over or copied": """
        import copy, sys
        for bounds in (5,), (2, None), (1, 8, 3), (0, 6, 4), (4, 2):
            for taken in range(4):
                source = images(self.files)
                part = itertools.islice(source, *bounds)
                for _ in range(taken):
                    next(part, None)
                self.source = part
                parts = [part, copy.copy(part)] if sys.version_info < (3, 12) else [part]
                self.seen += [[next(x, None) for x in parts * 3], len([*source])]
        yield from map(tensor, images(self.files))
    """,
    "a long chain": """
        source = images(self.files[:2])
        for at in range(600):
            self.source = source = itertools.chain(source, images(self.files[:at == 599]))
        yield from map(tensor, source)
    """,
    "containers that are nested deeply": """
        image = opened(self.files[0])
        nest = image
        for at in range(2000):
            nest = [nest] if at % 3 else ({"next": nest},)
        self.nest = nest
        nest = self.nest
        while type(nest) in (list, tuple, dict):
            nest = nest["next" if type(nest) is dict else 0]
        self.seen.append(nest is image)
        yield tensor(image)
    """,
    "the dict behind a view": """
        for image in images(self.files):
            row = {"x": tensor(image), "image": image}
            self.keys = row.keys()
            self.seen.append(repr([*map(type, self.keys.mapping.values())]))
            yield row["x"]
    """,
    "sending, throwing and closing": """
        def inner():
            try:
                self.seen.append((yield opened(self.files[0])))
                yield opened(self.files[1])
            except KeyError:
                yield opened(self.files[2])
            finally:
                self.seen.append("closed")
        def outer():
            yield from inner()
        source = outer()
        yield tensor(next(source))
        self.seen += [source.send(3), source.throw(KeyError()), source.close(), "after"]
    """,
    "an expression that is closed": """
        source = (opened(data) for data in self.files)
        for image in source:
            yield tensor(image)
            source.close()
    """,
    "a loop that is left": """
        def inner():
            try:
                yield from images(self.files)
            finally:
                self.seen.append("closed")
        for image in inner():
            yield tensor(image)
            break
        self.seen.append("after")
    """,
    "a returned image": """
        def inner():
            yield tensor(opened(self.files[0]))
            return opened(self.files[1])
        self.seen.append((yield from inner()))
    """,
    "an iterator's result": """
        def inner():
            self.seen.append((yield from Cursor(self.files)))
        for image, starts in inner():
            yield tensor(image), starts
    """,
    "a thread of its own": """
        box, source = queue.Queue(), images(self.files)
        first = next(source)
        thread = threading.Thread(target=lambda: [*map(box.put, source)])
        thread.start(), thread.join()
        self.seen.append(box.get())
        yield tensor(first)
    """,
    "a buffer that escapes": """
        buffer = []
        for image in images(self.files):
            buffer.append(image)
            if len(buffer) == 3:
                self.seen = buffer
            yield tensor(buffer[-1]), self.seen is buffer, image in buffer
    """,
    "targets that are shared": """
        for self.last, (image, *rest) in enumerate(zip(images(self.files), images(self.files))):
            self.seen.append(rest)
            self.image, other = image, image
            yield tensor(other), self.image is other
    """,
    "one buffer for all files": """
        file, buffer = io.BytesIO(), []
        for data in self.files:
            file.seek(0), file.truncate(), file.write(data)
            buffer.append(Image.open(file).convert("RGB"))
        yield from map(tensor, buffer)
    """,
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("body", TRAPS.values(), ids=TRAPS)
def test_a_stream_gives_torchs_batches(body, threads, monkeypatch):
    monkeypatch.setattr("stoker.compiler.lazy.rows.THREADED_ITEMS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    _, runs = compare(stream(body), 3)
    assert runs[0].deferred_steps


@pytest.mark.parametrize(
    "body",
    [
        FUSED["loop"],
        FUSED["map"],  # which goes on after the error
        "for a, b, c in zip(images(self.files), self.files): yield a",
        "for a, b in zip(images(self.files[:3]), self.files, strict=True): yield tensor(a)",
        "return [tensor(opened(self.files[0]))][1]",
        "row = {'x': opened(self.files[0])}\nyield row.pop('y')",
        "row = {'x': opened(self.files[0])}\nfor key in row: del row[key]\nyield 1",
    ],
)
def test_errors_come_at_the_same_batch(body):
    files = [*FILES[:5], FILES[5][:900], b"junk", *FILES[7:]]
    if "yield" in body or "map" in body:
        compare(stream(body, files), 2, fails=True)
        return
    with pytest.raises(IndexError):
        iter(stoker.DataLoader(stream(body, files)()))


STATEMENTS = """
buffer.append(image)
buffer.append((image, len(buffer)))
buffer.insert(0, row)
buffer.extend(x for x in (image, 1))
buffer = buffer + [image]
buffer = [x for x in buffer if x is not row]
buffer = list(map(lambda x: x, buffer))
buffer, other = other, buffer
buffer[0], image = image, buffer[0]
other = buffer
other = buffer.copy()
other = tuple(itertools.chain(buffer, row.values()))
other = list(row.items())
other.clear()
del buffer[:1]
del row["a"]
random.shuffle(buffer)
image = buffer.pop()
image = image.resize((9, 9))
image.putpixel((0, 0), (1, 2, 3))
image = row.get("a", image)
image, (_, row["b"]) = image, (1, image)
first, *other = buffer
row["a"] = image
row["c"] = tensor(image)
row["c"].mul_(2)
row.setdefault("b", image)
row.update(a=image.copy())
row = dict(row, d=len(other))
row = {key: x for key, x in zip("abc", buffer)}
self.seen.append((bool(buffer), "a" in row, other is buffer, image is row.get("a")))
self.kept = other
yield image
yield row
yield from buffer[:2]
""".strip().splitlines()


def described_sample(value, depth=0):
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, tuple):
        return [described_sample(x, depth + 1) for x in value if depth < 4]
    return value


@pytest.mark.parametrize("seed", range(12))
def test_any_program_on_containers_gives_torchs_batches(seed):
    lines = ["buffer = []", "other = []", "row = {}", "for image in images(self.files[:4]):"]
    for statement in random.Random(seed).choices(STATEMENTS, k=14):
        lines += [
            f"  try: {statement}",
            "  except Exception as error: self.seen.append(repr(error))",
        ]
    lines += ["yield buffer, other, row"]
    compare(stream("\n".join(lines)), 3, collate_fn=described_sample)


def test_a_fused_stream_resumes_at_its_next_batch():
    make = stream("for image in images(self.files): yield np.array(image.resize((9, 9)))")
    saver, resumed = stoker.DataLoader(make(), 2), stoker.DataLoader(make(), 2)
    batches = iter(saver)
    next(batches), next(batches)
    resumed.load_state_dict(saver.state_dict())
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        assert torch.equal(torch.cat(list(resumed)), torch.cat(list(batches)))


def test_iter_must_return_an_iterator():
    dataset = stream("return [opened(self.files[0])]")()
    with pytest.raises(TypeError, match=r"iter\(\) returned non-iterator of type 'list'"):
        iter(stoker.DataLoader(dataset))


def test_a_function_that_is_replaced_in_mid_epoch_is_used():
    def epoch(kind):
        random.seed(0)
        batches = iter(kind(stream(FUSED["loop"])(), 4))
        first = next(batches)
        with mock.patch.object(Image.Image, "resize", lambda _, size: Image.new("RGB", size, 9)):
            return torch.cat([first[0], *(x for x, _ in batches)])

    assert torch.equal(epoch(stoker.DataLoader), epoch(torch.utils.data.DataLoader))


def test_a_buffered_file_may_be_overwritten(tmp_path):
    body = f"""
        buffer = []
        for data in self.files:
            with open({str(tmp_path / "a.jpg")!r}, "wb") as file:
                file.write(data)
            buffer.append(Image.open(file.name).convert("RGB"))
        yield from map(tensor, buffer)
    """
    assert_fused(*compare(stream(body), epochs=2, ours={"cache_bytes": "20MB"}))


def test_a_buffer_keeps_no_image_that_is_much_bigger_than_its_sample():
    make = stream("yield from [tensor(opened(data)) for data in self.files]")
    with mock.patch.object(rendering, "write", wraps=rendering.write) as write:
        next(iter(stoker.DataLoader(make(), 2)))
        assert write.call_count == 2
        big = stream("yield from [tensor(opened(x), 4) for x in self.files]")
        with mock.patch.object(containers, "_MIN_HEAVY_BYTES", 1000):
            next(iter(stoker.DataLoader(big(), 2)))
        assert write.call_count == 2 + len(FILES)


def test_a_batch_of_big_files_is_right(monkeypatch):
    monkeypatch.setattr(batches, "_MAX_HELD", 1)
    monkeypatch.setattr(containers, "_MIN_HEAVY_BYTES", 1)
    compare(stream("for x in images(self.files): yield tensor(x, 4), 1"))


def test_records_hit_the_cache_in_any_order():
    make = stream("for x in images(random.sample(self.files, 10)): yield tensor(x)")
    loader, runs = compare(make, epochs=3, ours={"cache_bytes": "20MB"})
    assert_fused(loader, runs)
    assert "20 hits and 10 misses" in loader.explain().cache


@pytest.mark.parametrize("batch_size", [None, 4])
def test_auto_renders_one_stream_on_threads(batch_size, monkeypatch):
    body = """
        def sample(x):
            return tensor(x, 128)
        yield torch.stack([sample(x) for x in images(self.files)])
    """
    body = "for x in images(self.files): yield tensor(x, 128)" if batch_size else body
    names, write = torch.multiprocessing.SimpleQueue(), rendering.write

    def noting(*arguments):
        names.put(threading.current_thread().name)
        write(*arguments)

    monkeypatch.setattr(rendering, "write", noting)
    monkeypatch.setattr("stoker.ranks.cores_for_rank", lambda: 3)
    compare(stream(body), batch_size, ours={"num_workers": "auto"}, **FORKED | {"num_workers": 1})
    seen = []
    while not names.empty():
        seen.append(names.get())
    names.close()
    assert len(seen) == len(FILES) and seen[-1].startswith("stoker-render")


def test_workers_divide_a_stream_as_under_torch():
    body = """
        info = torch.utils.data.get_worker_info()
        for image in images(self.files[info.id :: info.num_workers]):
            yield {"x": tensor(image), "worker": info.id}
    """
    compare(stream(body), 2, epochs=2, ours={"cache_bytes": "20MB"}, **FORKED)


def test_a_stream_without_images_is_not_rewritten():
    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(9))

    assert not compare(Numbers)[1]


def test_a_stream_that_gains_nothing_is_left_alone_in_later_epochs():
    loader, runs = compare(stream("yield from range(40)\nopened"), epochs=2)
    assert len(runs) == 1 and "turned off" in str(loader.explain())


def test_small_images_are_left_alone():
    small = [encoded(picture(at, (32, 32))) for at in range(20)]
    for files, is_fused in (small, False), ([encoded(picture(0, (400, 400)))] * 20, True):
        loader = stoker.DataLoader(stream(FUSED["loop"], files)(), 4)
        assert sum(len(x) for x, _ in loader) == 20
        assert loader.explain().deferred == is_fused


def test_files_that_a_stream_makes_are_kept_only_if_they_recur():
    body = """
        for data in self.files:
            image = opened(data).rotate(random.random() * 360)
            image.save(file := io.BytesIO(), "JPEG")
            yield tensor(Image.open(file))
    """
    loader, _ = compare(stream(body), epochs=4, ours={"cache_bytes": "20MB"})
    held = re.search(r"([\d.]+) kB of", loader.explain().cache)
    assert 1 <= 1000 * float(held[1]) / (len(FILES) * 130 * 120 * 3) < 1.2


@pytest.mark.parametrize("mode", ["r", "r|"])
@pytest.mark.parametrize("cut", [None, 13_000])
def test_members_of_a_tar_file(tmp_path, mode, cut):
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        for data in *FILES, encoded(picture(0), progressive=True), encoded(picture(1), "PNG"):
            member = tarfile.TarInfo("image")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    path.write_bytes(path.read_bytes()[:cut])
    body = f"""
        with tarfile.open({str(path)!r}, {mode!r}) as archive:
            for member in archive:
                yield tensor(Image.open(archive.extractfile(member)).convert("RGB"))
    """
    options = {"epochs": 2, "ours": {"cache_bytes": "20MB"}}
    loader, _ = compare(stream(body), 1, fails=bool(cut), **options)
    assert cut or mode == "r|" or "12 hits" in loader.explain().cache


def test_a_buffer_that_changes_after_it_is_opened():
    body = """
        for old, new in zip(self.files, self.files[::-1]):
            image = Image.open(file := io.BytesIO(old))
            self.seen.append((file.tell(), image.size, dict(image.info)))
            if random.random() < 0.5:
                file.seek(0), file.truncate(), file.write(new)
            yield tensor(image.convert("RGB"))
    """
    compare(stream(body), epochs=4, ours={"cache_bytes": "20MB"})


def test_exif_that_is_edited_stays_with_its_image():
    body = """
        for data in self.files:
            image = Image.open(io.BytesIO(data))
            image.getexif()[274] = len(image.getexif()) + 3
            self.kept = image
            yield tensor(image), self.kept.getexif()[274]
    """
    compare(stream(body), epochs=2, ours={"cache_bytes": "20MB"})


PURE_CALLS = """
Image.open  # so that it seems to handle images
buffer = []
for data in files:
    row = np.frombuffer(data, np.uint8)
    buffer.append(np.sort(np.sin(np.tile(row[:2000], 50)))[:2000].copy())
random.shuffle(buffer)
"""


@pytest.mark.parametrize(
    "make",
    [
        stream("files = self.files" + PURE_CALLS + "for x in buffer: yield x * random.random()"),
        table(f"files = [self.files[i] for i in indices]{PURE_CALLS}return buffer"),
    ],
)
def test_pure_calls_are_cached_by_contents(make, keeps_all):
    order = {"shuffle": True} if hasattr(make(), "__len__") else {}
    loader, _ = compare(make, 2, epochs=3, ours={"cache_bytes": "20MB"}, **order)
    assert not loader.explain().cache.startswith("0 hits"), loader.explain()


def test_a_workers_first_pieces_do_not_stop_the_caching_of_calls(keeps_all):
    body = """
        Image.open
        for data in self.files:
            yield np.sort(np.frombuffer(data, np.uint8))[:2000].copy()
    """
    options = FORKED | {"num_workers": 1}
    loader, _ = compare(stream(body), 2, epochs=2, ours={"cache_bytes": "20MB"}, **options)
    assert loader.explain().cache.startswith("10 hits")


def test_a_call_on_a_whole_batch_is_cached_only_once(keeps_all):
    body = "Image.open\nreturn np.sort(np.tile([len(self.files[i]) for i in indices], 500))[:2]"
    loader, _ = compare(table(body), 5, epochs=3, shuffle=True, ours={"cache_bytes": "20MB"})
    assert loader.explain().cache.startswith("0 hits and 1 miss")


@pytest.mark.parametrize("schedule", [{}, FORKED])
def test_getitems_is_fused(schedule):
    make = table("return [(tensor(opened(self.files[i])), i) for i in indices]")
    loader, runs = compare(make, shuffle=True, epochs=3, ours={"cache_bytes": "20MB"}, **schedule)
    assert "20 hits and 10 misses" in loader.explain().cache
    if not schedule:
        assert_fused(loader, runs)


def pick(samples):
    return torch.stack([sample["x"] for sample in samples])


def test_what_the_collate_function_ignores_is_not_decoded():
    make = table(
        "return [{'raw': x, 'x': tensor(x)} for x in [opened(self.files[i]) for i in indices]]"
    )
    assert_fused(*compare(make, collate_fn=pick))
    compare(make, collate_fn=list)


def test_getitems_skips_a_bad_file():
    make = table("return [tensor(opened(self.files[i])) for i in indices]", [b"", *FILES])
    compare(make, fails=True)
    with pytest.warns(stoker.StokerWarning):
        loaded = list(stoker.DataLoader(make(), 4, on_error="skip"))
    assert list(map(len, loaded)) == [3, 4, 3]
