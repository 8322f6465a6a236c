"""The cache of files stops making records that are never hit, and drops those that it has."""

import tempfile

import pytest
from compiling import described
from deferring import encoded, picture, reading
from support import FORK, seed_all

import stoker
from stoker.system import limits

COUNT, SIDE = 16, 64
DECODED = COUNT * SIDE * SIDE * 3
OPEN = "rng = np.random.default_rng([self.epoch, i])\nimage = Image.open(path).convert('RGB')\n"
CROP = "x, y = rng.integers(16, size=2).tolist()\nimage = image.crop((x, y, x + 48, y + 48))\n"
SAVE = "image.save(file := io.BytesIO(), {})\nimage = Image.open(file).convert('RGB')\n"
END = "return np.array(image)"
BODIES = {
    "crop": CROP + END,
    "crop of a fixed resize": "image = image.resize((63, 63))\n" + CROP + END,
    "size by epoch": "return np.array(image.resize((40 + self.epoch, 40)))",
    "JPEG in memory": CROP + SAVE.format("'JPEG', quality=int(rng.integers(30, 90))") + END,
    "PNG in memory": CROP + SAVE.format("'PNG'") + END,
    "temporary file": CROP
    + "with tempfile.NamedTemporaryFile(suffix='.npy') as file:\n"
    + "  np.save(file.name, np.array(image))\n  return np.load(file.name)",
}


@pytest.fixture
def paths(tmp_path, monkeypatch):
    # Files that settled during a test would gain links, and so change the cache's size.
    monkeypatch.setattr("stoker.compiler.graph.sources.SETTLED_NS", 10**12)
    for at in range(COUNT):
        (tmp_path / f"{at}.jpg").write_bytes(encoded(picture(at, (SIDE, SIDE))))
    return sorted(tmp_path.glob("*.jpg"))


@pytest.fixture(autouse=True)
def _only_files_are_worth_keeping(monkeypatch):
    """A busy machine would make a few conversions of real images look slow enough to store."""
    monkeypatch.setattr("stoker.compiler.memo.keeping._COPY_SECONDS", 1000)


def run(dataset, epochs=5, **options):
    """Return each epoch's batches, and the statistics after it."""
    type(dataset).__getitem__.__globals__["tempfile"] = tempfile
    seed_all(0)
    with stoker.DataLoader(dataset, 4, shuffle=True, **options) as loader:
        pairs = [(described(list(loader)), loader.stats()) for dataset.epoch in range(epochs)]
    return zip(*pairs, strict=True)


@pytest.mark.parametrize(
    ("name", "workers"), [*((name, 0) for name in BODIES), ("crop", 2), ("JPEG in memory", 2)]
)
def test_memory_is_flat_and_holds_only_what_is_hit(paths, name, workers):
    dataset = reading(paths, OPEN + BODIES[name])
    options = {"num_workers": workers, "multiprocessing_context": FORK if workers else None}
    batches, stats = run(dataset, cache_bytes="10MB", **options)
    assert batches == next(run(dataset, compile=False, **options))
    sizes = [x.cache_bytes for x in stats]
    assert sizes[1] == sizes[-1] < 1.5 * DECODED
    assert stats[-1].cache_hits - stats[-2].cache_hits == COUNT


def test_the_folder_loses_them_too(paths, tmp_path):
    _, stats = run(reading(paths, OPEN + BODIES["PNG in memory"]), cache_dir=tmp_path / "cache")
    sizes = [x.cache_dir_bytes for x in stats]
    assert sizes[0] > sizes[1] == sizes[-1]
    records = [x for x in (tmp_path / "cache").glob("*/??/*") if x.stat().st_size > 1000]
    assert len(records) == COUNT


def test_buffers_that_recur_are_kept_beside_those_that_do_not(paths):
    body = OPEN.replace("(path)", "(io.BytesIO(path))") + BODIES["JPEG in memory"]
    _, stats = run(reading([x.read_bytes() for x in paths], body), cache_bytes="10MB")
    assert stats[1].cache_bytes == stats[-1].cache_bytes < 1.5 * DECODED
    assert stats[-1].cache_hits - stats[-2].cache_hits == COUNT


def test_files_that_are_chosen_by_epoch_are_all_kept(paths):
    dataset = reading(paths, "np.array(Image.open(self.paths[i % 2 + self.epoch % 4 * 2]).copy())")
    _, stats = run(dataset, cache_bytes="10MB")
    assert stats[-1].cache_misses == 8


def test_loaders_share_the_default_budget_and_give_memory_back(paths, monkeypatch):
    free = 5 * DECODED // 2
    monkeypatch.setattr(limits, "memory", lambda: (4 * DECODED, free))
    datasets = [reading(paths, OPEN + END, epoch=0) for _ in range(2)]
    first, second = (
        stoker.DataLoader(x, 4, num_workers="auto", prefetch_bytes="1MB") for x in datasets
    )
    with first, second:
        expected = described(list(first))
        assert described(list(second)) == expected
        assert first.stats().cache_bytes > DECODED > 2 * second.stats().cache_bytes > 0
        free = 0
        # Each epoch measures at least once, and the first store holds two measures' worth.
        assert described(list(second)) == described(list(second)) == expected
        assert first.stats().cache_bytes == second.stats().cache_bytes == 0
