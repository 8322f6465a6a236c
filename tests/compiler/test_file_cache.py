"""The cache of files: what it keeps, and that it never changes a batch."""

import json
import logging
import os
import random
import shutil
import tempfile
import time
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from compiling import described
from deferring import encoded, picture, plain, png_chunk, reading, write_photos
from PIL import ImageFile, PngImagePlugin
from support import FORK, run_script, seed_all

import stoker
from stoker.base import context_of
from stoker.compiler.graph import codecs, images, sources
from stoker.compiler.lazy import files
from stoker.compiler.lowerings import opened
from stoker.system import file_systems, names

pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.usefixtures("keeps_all"),
]
OPEN = "image = Image.open(path).convert('RGB')\n"
FIXED = OPEN + "return np.array(image.resize((36, 36)).crop((2, 2, 32, 32)))"
RANDOM = (
    OPEN
    + "x = random.randrange(9)\nreturn np.array(image.crop((x, x, 31 + x, 32)).resize((20, 20)))"
)
BOTH = OPEN + "image = image.resize((38, 38))\n" + RANDOM.removeprefix(OPEN)


@pytest.fixture(params=["settled", "new"])
def paths(request, tmp_path, monkeypatch):
    """The first kind is known by its identity, and the second only by its contents."""
    monkeypatch.setattr(sources, "SETTLED_NS", 1 if request.param == "settled" else 10**12)
    return write_photos(tmp_path, 16)


def epochs(dataset, count=3, batch_size=4, **options):
    seed_all(0)
    loader = stoker.DataLoader(dataset, batch_size, shuffle=True, **options)
    return loader, [[described(plain(batch)) for batch in loader] for _ in range(count)]


def counts(loader):
    stats = loader.stats()
    return stats.cache_hits, stats.cache_misses


@pytest.mark.parametrize("body", [FIXED, RANDOM, BOTH])
@pytest.mark.parametrize("workers", [0, 2])
def test_each_file_is_decoded_once_and_batches_stay_equal(paths, body, workers):
    options = {"num_workers": workers, "multiprocessing_context": FORK if workers else None}
    loader, got = epochs(reading(paths, body), cache_bytes="10MB", **options)
    assert got == epochs(reading(paths, body), compile=False, **options)[1]
    assert counts(loader) == (32, 16)


@pytest.mark.parametrize(("body", "side"), [(FIXED, 30), (BOTH, 38)])
def test_it_keeps_the_last_value_before_a_draw_in_its_smallest_form(paths, body, side):
    loader, _ = epochs(reading(paths, body), cache_bytes="10MB")
    pixels = side * side * (14 * 3 + 2)  # two are grey
    overhead = epochs(
        reading(paths, OPEN + "return image.resize((1, 1)).histogram()"), cache_bytes="10MB"
    )[0]
    assert loader.stats().cache_bytes - overhead.stats().cache_bytes == pixels - (14 * 3 + 2)


def need_links(folder):
    if not file_systems.trusted_mount(str(folder), folder.stat()):
        pytest.skip("the temporary folder is on a file system whose files are always read")


def test_a_hit_neither_reads_nor_decodes(tmp_path, monkeypatch):
    need_links(tmp_path)
    monkeypatch.setattr(sources, "SETTLED_NS", 1)
    loader, first = epochs(reading(write_photos(tmp_path), FIXED), 1, 8, cache_bytes="10MB")
    for owner, name in (
        (sources.Source, "read"),
        (images.Jpeg, "region"),
        (images.Decoded, "region"),
    ):
        monkeypatch.setattr(owner, name, None)
    seed_all(0)
    assert [described(batch) for batch in loader] == first[0]


@pytest.mark.parametrize(
    "body",
    [
        "with Image.open(path) as file:\n  small = file.resize((7, 7))\n"
        "return small, file, file.filename, file.size",
        "with open(path, 'rb') as f:\n  file = Image.open(f)\n  small = file.resize((7, 7))\n"
        "return small, file, file.getexif().get(1)",
        "file = Image.open(path)\nreturn file.resize((7, 7)) if random.random() < 0.6 else file",
        "file = Image.open(path)\nsmall = file.resize((7, 7))\nfile.close()\nreturn small, file",
        "file = Image.open(path)\nfile.info['mine'] = i\nreturn ImageOps.exif_transpose(file)",
        OPEN + "return [image.crop((x, 0, 30, 30)).transpose(x) for x in range(3)], image",
        OPEN + "return ImageOps.expand(image, 2, (1, 2, 3)), image.convert('L').transpose(5)",
        OPEN + "return ImageEnhance.Color(image.resize((20, 20))).enhance(i / 9).resize((9, 8))",
        "return Image.open(io.BytesIO(open(path, 'rb').read())).resize((9, 9))",
        "f = open(path, 'rb')\nfile = Image.open(f)\nreturn f.tell(), file.resize((7, 7))",
    ],
)
def test_code_cannot_tell_a_hit(paths, body):
    loader, got = epochs(reading(paths, body), cache_bytes="10MB", collate_fn=list)
    assert got == epochs(reading(paths, body), compile=False, collate_fn=list)[1]
    assert counts(loader)[0] >= 8


def test_auto_turns_it_on_and_says_so_once(paths, caplog):
    with caplog.at_level(logging.WARNING, "stoker"):
        loader, got = epochs(reading(paths, BOTH), num_workers="auto")
    assert got == epochs(reading(paths, BOTH), num_workers="auto", compile=False)[1]
    assert counts(loader)[0] >= 32
    assert ["of memory" in text for text in caplog.messages] == [True]
    assert "hits" in loader.explain().cache
    assert "in memory" in repr(loader.stats())


@pytest.mark.parametrize("options", [{}, {"num_workers": "auto", "cache_bytes": 0}])
def test_it_is_off_with_an_integer_or_a_zero(paths, options):
    loader, _ = epochs(reading(paths, FIXED), **options)
    assert counts(loader) == (0, 0)
    assert "cache_bytes=" in loader.explain().cache


def test_spawned_workers_share_it(tmp_path):
    write_photos(tmp_path)
    script = f"""
import glob, numpy as np, stoker
from PIL import Image

class Photos:
    paths = glob.glob({str(tmp_path)!r} + "/*/*.jpg")
    def __len__(self): return 8
    def __getitem__(self, i):
        return np.array(Image.open(self.paths[i]).convert("RGB").resize((9, 9)))

if __name__ == "__main__":
    options = dict(num_workers=2, multiprocessing_context="spawn", cache_bytes="1MB")
    loader = stoker.DataLoader(Photos(), 2, **options)
    assert all(a.equal(b) for a, b in zip(list(loader), loader))
    print(loader.stats().cache_hits)
"""
    assert run_script(tmp_path, script).split() == ["8"]


def test_ranks_share_one_store(paths, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    first, _ = epochs(reading(paths, FIXED), 1, cache_bytes="10MB")
    second, _ = epochs(reading(paths, FIXED), 1, cache_bytes="10MB")
    assert counts(second) == counts(first) == (16, 16)


def test_close_frees_it(paths):
    loader, _ = epochs(reading(paths, FIXED), 1, cache_bytes="10MB")
    descriptor = context_of(loader).checkpoint.spec.cache.home.store.block.descriptor
    loader.close()
    with pytest.raises(OSError, match="Bad file"):
        os.fstat(descriptor)
    assert len(list(loader)) == 4


def test_the_part_that_fits_gains(tmp_path):
    paths = write_photos(tmp_path, 64)
    body, room = OPEN + "return np.array(image.resize((50, 30)))", 64 * 4500 // 2
    loader, got = epochs(reading(paths, body), cache_bytes=room)
    assert got == epochs(reading(paths, body), compile=False)[1]
    assert 0.45 < counts(loader)[0] / 128 < 0.6
    assert loader.stats().cache_bytes <= room
    assert 'cache_bytes="' in loader.stats().notes[0]


def test_slow_files_whose_pixels_do_not_fit_are_kept_as_bytes(tmp_path, monkeypatch):
    need_links(tmp_path)
    monkeypatch.setattr(sources, "SETTLED_NS", 1)
    monkeypatch.setattr(files, "SLOW_SECONDS", -1)
    paths = [x for x in write_photos(tmp_path, 64) if not x.endswith("6.jpg")]
    room = 2 * sum(map(os.path.getsize, paths))
    loader, got = epochs(reading(paths, RANDOM), cache_bytes=room)
    assert got == epochs(reading(paths, RANDOM), compile=False)[1]
    assert counts(loader)[0] > 0.95 * 2 * len(paths)


def test_it_stops_filling_when_memory_runs_short(paths, monkeypatch):
    monkeypatch.setattr("stoker.system.limits.free_memory", lambda: 0)
    loader, _ = epochs(reading(paths, FIXED), cache_bytes="10MB")
    assert (counts(loader)[0], loader.stats().cache_bytes) == (0, 0)


def test_it_does_not_fill_while_the_loop_does_not_wait(paths, monkeypatch):
    loader = stoker.DataLoader(reading(paths, FIXED), 4, cache_bytes="10MB")
    batches, caching = iter(loader), context_of(loader).caching
    for _ in range(8):
        caching.record_batch(0.0, 1.0)
    next(batches)
    assert loader.stats().cache_bytes == 0
    assert "did not wait" in loader.explain().cache
    caching.record_batch(1.0, 1.0)
    next(batches)
    assert loader.stats().cache_bytes > 0


def rewrite(path, data):
    """With the same inode and time, as within one tick of the clock."""
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.write(data.ljust(before.st_size, b"\0"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path, data):
    with open(f"{path}.new", "wb") as file:
        file.write(data)
    os.replace(f"{path}.new", path)


@pytest.mark.parametrize("change", [rewrite, replace, lambda path, _: os.remove(path)])
@pytest.mark.parametrize("where", ["cache_bytes", "cache_dir"])
def test_a_changed_file_is_seen(paths, change, where, tmp_path):
    dataset = reading(
        paths, f"try:\n  {FIXED.replace(chr(10), chr(10) + '  ')}\nexcept OSError:\n  return i"
    )
    options = {where: "10MB" if where == "cache_bytes" else tmp_path / "cache"}
    loader = stoker.DataLoader(dataset, 16, collate_fn=list, **options)
    before = described(next(iter(loader)))
    for path in paths[:8]:
        change(path, encoded(picture(99, (40, 40)), quality=10))
    assert before != described(next(iter(loader))) == described([dataset[i] for i in range(16)])


def test_a_file_that_changes_within_a_tick_is_seen(tmp_path, monkeypatch):
    """Here the clock does not move at all."""
    (path := tmp_path / "0.jpg").write_bytes(encoded(picture(0)))
    status, now = os.stat(path), time.time_ns()
    monkeypatch.setattr(
        sources.os,
        "fstat",
        lambda x, real=os.fstat: status if real(x).st_ino == status.st_ino else real(x),
    )
    monkeypatch.setattr(sources.time, "time_ns", lambda: now)
    dataset = reading([path], FIXED)
    loader = stoker.DataLoader(dataset, 1, cache_bytes="1MB")
    for seed in range(3):
        assert np.array_equal(next(iter(loader))[0], dataset[0])
        rewrite(path, encoded(picture(seed + 1, (30, 30)), quality=10))


def test_a_later_run_starts_with_hits_from_the_folder(paths, tmp_path):
    expected = epochs(reading(paths, BOTH), 1, compile=False)[1]
    for hits in 0, 16:
        loader, got = epochs(reading(paths, BOTH), 1, cache_dir=tmp_path / "cache")
        assert (got, counts(loader)[0]) == (expected, hits)
    assert loader.stats().cache_dir_bytes > 0
    other = BOTH.replace("38, 38", "39, 38")
    assert (
        epochs(reading(paths, other), 2, cache_dir=tmp_path / "cache")[1]
        == epochs(reading(paths, other), 2, compile=False)[1]
    )


def test_a_damaged_folder_costs_only_misses(paths, tmp_path):
    expected, rng = epochs(reading(paths, BOTH), 1, compile=False)[1], random.Random(0)
    for _ in range(6):
        assert epochs(reading(paths, BOTH), 1, cache_dir=tmp_path / "cache")[1] == expected
        entries = [x for x in (tmp_path / "cache").rglob("*") if x.is_file()]
        for entry in rng.sample(entries, len(entries) // 2):
            entry.write_bytes(
                rng.choice([b"", entry.read_bytes()[:-1] + b"?", rng.choice(entries).read_bytes()])
            )


def write_arrays(folder):
    grid, pair = np.arange(24.0).reshape(4, 6), torch.arange(6)
    arrays = [grid, np.asfortranarray(grid), grid.astype(">i2"), np.array(3), np.empty(0)]
    for at, array in enumerate([*arrays, np.array(["text"]), np.array([{}])]):
        np.save(folder / f"{at}.npy", array)
    tensors = [
        torch.rand(3, 4).t(),
        torch.rand(9)[2:5].bfloat16(),
        torch.rand(9)[2:5],
        torch.tensor(1),
    ]
    tensors += [
        {"x": pair, "y": [1.5, (None, "a\n\ud83d\ude00é")]},
        (pair, pair[1:]),
        torch.ones(2, requires_grad=True),
    ]
    for at, value in enumerate([*tensors, np.ones(2)]):
        torch.save(value, folder / f"{at}.pt")
    for suffix in "npy", "pt":
        (folder / f"empty.{suffix}").touch()


EDITS = "try:\n  x = {}\nexcept Exception as error:\n  return repr(error)\n{}\nreturn x"


@pytest.mark.parametrize(
    ("pattern", "read", "edit", "hits"),
    [
        ("*.npy", "np.load(path)", "x += x.dtype.type(i) if x.dtype.kind in 'fi' else x", 5),
        ("*.npy", "np.load(str(path), allow_pickle=True)", "", 5),
        ("[0-3].npy", "np.load(path).flags.owndata", "", 4),
        ("[0-3].pt", "torch.load(path).untyped_storage().resizable()", "", 4),
        ("*.npy", "np.load(path, mmap_mode='r').tolist()", "", 0),
        ("*.pt", "torch.load(path)", "if type(x) is tuple: x[0].add_(1)\nif i < 4: x += 1", 5),
        ("*.pt", "torch.load(path, 'cpu', weights_only=False)", "", 5),
        ("*.pt", "open(path, 'rb')", "x = x.read(), x.tell(), x.read(1)", 9),
    ],
)
def test_other_readers_give_values_of_their_own(tmp_path, monkeypatch, pattern, read, edit, hits):
    monkeypatch.setattr(sources, "SETTLED_NS", 1)
    write_arrays(tmp_path)
    if read.startswith("open"):
        need_links(tmp_path)
        # Bytes are kept only from slow storage.
        slow = property(lambda _: True, lambda *_: None)
        monkeypatch.setattr(files.Files, "is_slow", slow, raising=False)
    dataset = reading(sorted(tmp_path.glob(pattern)), EDITS.format(read, edit))
    loader, got = epochs(dataset, cache_bytes="1MB", collate_fn=list)
    assert got == epochs(dataset, compile=False, collate_fn=list)[1]
    assert counts(loader)[0] == 2 * hits


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cache_bytes": -1}, ValueError, "cache_bytes.* must be"),
        ({"cache_bytes": True}, ValueError, "cache_bytes.* must be"),
        ({"cache_dir": ""}, ValueError, "cache_dir must be"),
        ({"cache_dir_bytes": "lots"}, ValueError, "cache_dir_bytes must be"),
        ({"cache_dir_bytes": "1GB"}, ValueError, "pass cache_dir="),
        ({"cache_bytes": 1e30}, ValueError, "cache_bytes.* must be"),
        ({"cache_dir": __file__}, OSError, "Give a local folder"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        iter(stoker.DataLoader(reading(["a"], FIXED), **options))


@pytest.mark.parametrize("parent", [None, "/dev/shm"])
def test_a_write_through_a_memory_map_is_seen(monkeypatch, parent):
    if parent and not os.path.isdir(parent):
        pytest.skip("needs tmpfs")
    later = time.time_ns() + (3600 if parent else 10) * 10**9
    monkeypatch.setattr(sources.time, "time_ns", lambda: later)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        np.save(path := f"{folder}/0.npy", np.zeros(4))
        mapped = np.load(path, mmap_mode="r+")
        loader = stoker.DataLoader(reading([path], "return np.load(path)"), 1, cache_bytes="1MB")
        for value in range(1, 4):
            mapped += 1
            assert next(iter(loader)).tolist() == [[value] * 4]


def test_a_cut_file_loads_as_the_flag_stood_when_the_dataset_loaded_it(tmp_path):
    (path := tmp_path / "0.jpg").write_bytes(encoded(picture(0, (90, 90)))[:-200])
    body = (
        "from PIL import ImageFile\nImageFile.LOAD_TRUNCATED_IMAGES = True\n"
        f"{OPEN}ImageFile.LOAD_TRUNCATED_IMAGES = False\n"
        "return np.array(image.resize((SIDE, 9)))"
    )
    for side in "89":
        dataset = reading([path], body.replace("SIDE", side))
        _, got = epochs(dataset, 2, cache_dir=tmp_path / "cache")
        assert got == epochs(dataset, 2, compile=False)[1]


@pytest.mark.parametrize("change", ["os.remove(path)", "os.replace(self.other(), path)"])
def test_a_file_may_go_between_its_line_and_its_rendering(tmp_path, monkeypatch, change):
    def other():
        (tmp_path / "other").write_bytes(encoded(picture(99)))
        return tmp_path / "other"

    monkeypatch.setattr(sources, "SETTLED_NS", 1)
    body = OPEN + f"if self.side == 9: {change}\nreturn np.array(image.resize((self.side, 9)))"
    got = []
    for options in {"cache_bytes": "1MB"}, {"compile": False}:
        dataset = reading(write_photos(tmp_path), body, other=other, side=8)
        type(dataset).__getitem__.__globals__["os"] = os
        loader = stoker.DataLoader(dataset, 4, **options)
        got.append([described(list(loader)) for dataset.side in (8, 9)])
    assert got[0] == got[1]


def files_that_need_settings():
    image, long_text = picture(0), png_chunk(b"zTXt", b"note\0\0" + zlib.compress(b"x" * (2 << 20)))
    png = encoded(image, "PNG")
    yield png[:33] + long_text + png[33:]
    yield png[:-12] + long_text + png[-12:]
    yield png[:33] + png_chunk(b"acTL", bytes(8)) + png[33:]
    yield png[:33] + png_chunk(b"tEXt", b"a\0b")[:-1] + b"?" + png[33:]
    yield png[:-200]
    short_exif = b"Exif\0\0II*\0\x08\0\0\0\x05\0\x12\x01\x03\0\x01\0\0\0\x01\0\0\0"
    yield encoded(image, exif=short_exif, progressive=True)
    yield encoded(picture(0, (90, 90)))[:-200]


RELAXED = """
try:
    image, is_strict = Image.open(path).convert("RGB"), True
except Exception:
    usual = Png.MAX_TEXT_CHUNK
    ImageFile.LOAD_TRUNCATED_IMAGES, Png.MAX_TEXT_CHUNK = True, 8 << 20
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        image, is_strict = Image.open(path).convert("RGB"), False
    ImageFile.LOAD_TRUNCATED_IMAGES, Png.MAX_TEXT_CHUNK = False, usual
image = image.resize((self.side, self.side))
return torch.from_numpy(np.array(image)).permute(2, 0, 1).float(), is_strict
"""


@pytest.mark.parametrize("age", [1, 10**12])
def test_files_load_under_the_settings_of_the_datasets_line(tmp_path, monkeypatch, age):
    monkeypatch.setattr(sources, "SETTLED_NS", age)
    for at, data in enumerate(files_that_need_settings()):
        (tmp_path / f"{at}.img").write_bytes(data)
    dataset, got = reading(sorted(tmp_path.iterdir()), RELAXED), []
    space = {"ImageFile": ImageFile, "Png": PngImagePlugin, "warnings": warnings}
    type(dataset).__getitem__.__globals__.update(space)
    for options in {"compile": False}, {"cache_bytes": "20MB"}:
        with stoker.DataLoader(dataset, 7, **options) as loader:
            got.append([described(list(loader)) for dataset.side in (130, 130, 140, 150)])
            hits = loader.stats().cache_hits
    assert got[0] == got[1]
    assert hits >= 4


@pytest.mark.parametrize("kind", ["npy", "pt"])
def test_a_readers_warning_comes_in_every_epoch(tmp_path, kind):
    path, module = tmp_path / f"old.{kind}", {"npy": "np", "pt": "torch"}[kind]
    if kind == "npy":
        np.save(path, np.arange(3))
        path.write_bytes(path.read_bytes().replace(b"(3,), } ", b"(3L,), }"))
    else:
        torch.save(torch.arange(3), path, pickle_protocol=3)
    with stoker.DataLoader(reading([path], f"{module}.load(path)"), cache_bytes="1MB") as loader:
        for _ in range(2):
            with pytest.warns(UserWarning, match="Python 2|pickle protocol"):
                assert next(iter(loader)).tolist() == [[0, 1, 2]]


def test_a_folder_of_the_first_release_still_hits(tmp_path, monkeypatch):
    """Commit e4b2cf8 wrote the records, under the versions that their keys contain.

    The images are lossless or flat, so that every version of Pillow gives the same pixels.
    """
    pinned = Path(__file__).parents[1] / "fixtures" / "cache-dir-e4b2cf8"
    written = json.loads((pinned / "written.json").read_text())
    monkeypatch.setattr(opened, "_READER", opened._READER.replace(images.VERSIONS, written["PIL"]))
    for module in images, opened:
        monkeypatch.setattr(module, "VERSIONS", written["PIL"])
    monkeypatch.setattr(np, "__version__", written["numpy"])
    folder = tmp_path / f"stoker-v1-{names.user()}"
    shutil.copytree(pinned / "records", folder).chmod(0o700)
    monkeypatch.setattr(codecs.Codec, "decode", None)
    monkeypatch.setattr("stoker.compiler.graph.rendering._SPOT_CHECKS", ())
    for name, body in written["reads"].items():
        dataset = reading([str(pinned / name)], body)
        with stoker.DataLoader(dataset, cache_dir=tmp_path) as loader:
            assert np.array_equal(next(iter(loader))[0], dataset[0])
            assert counts(loader) == (1, 0), name
