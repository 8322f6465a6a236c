"""Hugging Face's tables and streams, and WebDataset's stages, with their image steps deferred."""

import contextlib
import http.server
import io
import random
import tarfile
import threading
import urllib.request

import datasets
import librosa
import numpy as np
import pytest
import soundfile
import torch
import webdataset as wds
from deferring import encoded, picture
from PIL import Image
from streaming import assert_fused, compare
from torch.utils.data import Subset
from torchvision import transforms as T

STEPS = T.Compose([T.Resize(64), T.RandomCrop(56), T.ToTensor(), T.Normalize([0.5], [0.5])])
JPEGS = [encoded(picture(at, (130, 120))) for at in range(12)]
CACHED = {"epochs": 2, "ours": {"cache_bytes": "20MB"}}


def turned(seed, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(picture(seed), exif=exif)


ODD = [
    *(turned(1, 6), turned(2, 1), encoded(picture(3).convert("L"))),
    *(encoded(picture(4).convert(mode), "PNG") for mode in ("RGB", "P", "RGBA")),
    encoded(picture(5), "PNG", exif=Image.open(io.BytesIO(turned(1, 3))).getexif()),
    *(encoded(picture(6), "WEBP"), encoded(picture(7).convert("CMYK"))),
]
DAMAGED = [*JPEGS[:5], JPEGS[5][:900], *JPEGS[6:9], b"junk", *JPEGS[10:]]


def table(files=JPEGS, **feature):
    cells = [x if x is None else {"bytes": x, "path": None} for x in files]
    rows = datasets.Dataset.from_dict({"image": cells, "label": range(len(files))})
    return rows.cast_column("image", datasets.Image(**feature))


def prepare(rows):
    return {"x": [STEPS(image.convert("RGB")) for image in rows["image"]], "y": rows["label"]}


def prepare_in_place(rows):
    images = [image.convert("RGB") for image in rows["image"]]
    rows["x"] = [STEPS(image) for image in images]
    return rows


def prepare_and_delete(rows):
    rows["x"] = []
    for image in rows.pop("image"):
        rows["x"].append(STEPS(image))
    return rows


def pick(samples):
    labels = torch.tensor([sample.get("label") for sample in samples])
    return {"x": torch.stack([sample["x"] for sample in samples]), "y": labels}


def transform_and_stack(samples):
    return torch.stack([STEPS(sample["image"]) for sample in samples])


TABLES = {
    "plain": lambda: table(),
    "selected": lambda: table().select([9, 1, 1, 4, 7]),
    "shuffled": lambda: table().shuffle(seed=1),
    "filtered": lambda: table().filter(lambda label: label % 3, input_columns="label"),
    "joined": lambda: datasets.concatenate_datasets([table(JPEGS[:5]), table().shuffle(seed=0)]),
    "grey": lambda: table(mode="L"),
}


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_a_table_is_fused_and_cached(make):
    loader, runs = compare(lambda: make().with_transform(prepare), shuffle=True, **CACHED)
    assert_fused(loader, runs)
    assert not loader.explain().cache.startswith("0 hits")


@pytest.mark.parametrize(
    ("transform", "collate_fn"),
    [(prepare_in_place, pick), (prepare_and_delete, None), (None, transform_and_stack)],
)
def test_the_usual_transforms_are_fused(transform, collate_fn):
    def make():
        rows = table()
        if transform:
            rows.set_transform(transform)
        return Subset(rows, range(1, 11))

    assert_fused(*compare(make, collate_fn=collate_fn))


def test_a_column_of_paths(tmp_path):
    for at, data in enumerate(JPEGS):
        (tmp_path / f"{at}.jpg").write_bytes(data)
    rows = datasets.Dataset.from_dict({"image": sorted(map(str, tmp_path.iterdir()))})
    rows = rows.add_column("label", list(range(12))).cast_column("image", datasets.Image())
    assert_fused(*compare(lambda: rows.with_transform(prepare), **CACHED))


@pytest.mark.parametrize("options", [{}, CACHED, CACHED | {"num_workers": 2}])
def test_odd_files_in_a_table(options):
    compare(lambda: table(ODD).with_transform(prepare), **options)
    compare(lambda: table([*ODD, None]), collate_fn=list, **options)
    compare(lambda: table([*DAMAGED, None]).with_transform(prepare), 2, fails=True, **options)


def test_other_formats_of_a_table():
    compare(lambda: table().with_format("torch"), **CACHED)
    options = {"columns": ["image"], "output_all_columns": True}
    compare(lambda: table().with_transform(prepare_and_delete, **options), **CACHED)


def test_png_files_in_a_table_are_cached():
    files = [encoded(picture(at), "PNG") for at in range(8)]
    loader, runs = compare(lambda: table(files).with_transform(prepare), **CACHED)
    assert_fused(loader, runs)
    assert "8 hits and 8 misses" in loader.explain().cache


def prepare_sounds(rows):
    waves = [soundfile.read(io.BytesIO(cell["bytes"]), dtype="float32") for cell in rows["audio"]]
    waves = [librosa.resample(wave, orig_sr=rate, target_sr=16_000) for wave, rate in waves]
    return {"x": [torch.from_numpy(wave[random.randrange(99) :][:800]) for wave in waves]}


@pytest.mark.usefixtures("keeps_all")
def test_an_audio_column_is_cached():
    cells = []
    for seed in range(8):
        wave = np.random.default_rng(seed).uniform(-0.5, 0.5, 88_200)
        soundfile.write(file := io.BytesIO(), wave, 44_100, format="FLAC")
        cells.append({"bytes": file.getvalue(), "path": None})
    sounds = datasets.Dataset.from_dict({"audio": cells})
    sounds.info.features["audio"] = datasets.Audio(decode=False)
    loader, _ = compare(lambda: sounds.with_transform(prepare_sounds), shuffle=True, **CACHED)
    assert "8 hits and 8 misses" in loader.explain().cache


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = table()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return STEPS(row["image"].convert("RGB")), row["label"]


def test_a_table_inside_a_dataset_is_cached():
    loader, _ = compare(Rows, **CACHED)
    assert "12 hits and 12 misses" in loader.explain().cache


def prepare_one(row):
    return {"x": STEPS(row["image"].convert("RGB"))}


def mapped(stream):
    return stream.map(prepare_one, remove_columns=["image"])


STREAMS = {
    "map": mapped,
    "shuffle first": lambda x: mapped(x.shuffle(seed=1, buffer_size=4)),
    "shuffle last": lambda x: (
        mapped(x).shuffle(1, buffer_size=4, max_buffer_input_shards=1).skip(1)
    ),
    "filter": lambda x: mapped(x.filter(lambda row: row["label"] % 3)),
    "batched": lambda x: x.map(prepare, batched=True, batch_size=5, remove_columns=["image"]),
    "format": lambda x: mapped(x).with_format("torch"),
}


@pytest.fixture(scope="module")
def parquet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    for at in range(2):
        table(JPEGS[at::2]).to_parquet(folder / f"{at}.parquet")
    files = sorted(map(str, folder.iterdir()))
    return lambda: datasets.IterableDataset.from_parquet(files)


@pytest.mark.parametrize("steps", STREAMS.values(), ids=STREAMS)
def test_streaming_mode_is_fused_and_cached(parquet, steps, monkeypatch):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
    loader, runs = compare(lambda: steps(parquet()), **CACHED)
    assert_fused(loader, runs)
    assert not loader.explain().cache.startswith("0 hits")


def test_streaming_mode_in_workers_and_with_bad_files(parquet):
    compare(lambda: mapped(parquet()), num_workers=2, **CACHED)
    compare(lambda: mapped(table(ODD).to_iterable_dataset()), **CACHED)
    compare(lambda: mapped(table(DAMAGED).to_iterable_dataset()), 2, fails=True, **CACHED)


def tar_of(files, suffix="jpg"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for at, image in enumerate(files):
            for name, data in (f"{at}.{suffix}", image), (f"{at}.cls", b"%d" % at):
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def shard(tmp_path, data):
    (tmp_path / "0.tar").write_bytes(data)
    return str(tmp_path / "0.tar")


def source(url, **options):
    return wds.WebDataset(url, shardshuffle=False, **options)


def as_pair(sample):
    return STEPS(sample["jpg"]), sample["cls"]


def from_bytes(sample):
    return STEPS(Image.open(io.BytesIO(sample["jpg"])).convert("RGB"))


def has_odd_label(sample):
    return sample["cls"] % 2


def own_stage(samples):
    for sample in samples:
        yield STEPS(sample["jpg"]), STEPS(sample["jpg"])


PIPELINES = {
    "tuples": lambda x: x.shuffle(5, seed=0).decode("pil").to_tuple("jpg;png cls").map_tuple(STEPS),
    "late shuffle": lambda x: x.decode("pilrgb").shuffle(5, seed=0).map(as_pair),
    "dicts": lambda x: x.decode("pil").rename(image="jpg;png").map_dict(image=STEPS),
    "select": lambda x: x.decode("pil").select(has_odd_label).map(as_pair).with_epoch(15),
    "own decoder": lambda x: x.map(from_bytes),
    "own stage": lambda x: x.decode("pil").compose(own_stage),
    "batched": lambda x: x.decode("pil").map(as_pair).batched(4, partial=False),
    "stages": lambda x: wds.DataPipeline(x, wds.decode("pil"), wds.detshuffle(4), wds.map(as_pair)),
}


@pytest.mark.parametrize("steps", PIPELINES.values(), ids=PIPELINES)
def test_webdataset_is_fused_and_cached(tmp_path, steps):
    url = shard(tmp_path, tar_of(JPEGS))
    loader, runs = compare(lambda: steps(source(url)), 3, **CACHED)
    assert_fused(loader, runs)
    assert not loader.explain().cache.startswith("0 hits")


@pytest.mark.parametrize("kind", ["pil", "pill", "pilrgba", "rgb8", "rgb", "torchrgb", "torchl8"])
def test_each_kind_of_image(tmp_path, kind):
    url = shard(tmp_path, tar_of([*JPEGS[:2], *ODD]))
    compare(lambda: source(url).decode(kind).to_tuple("jpg"), None, **CACHED)


def handled(url, answer, opener=None):
    """Return a pipeline whose handler notes each error in `seen`, and gives that answer."""
    seen = []

    def handler(error):
        seen.append((type(error), type(error.__cause__), getattr(error, "key", None)))
        return wds.reraise_exception(error) if answer is None else answer

    stream = source(url, handler=handler).decode("pil", handler=handler).map(as_pair)
    stream.seen = seen
    if opener is not None:
        stream.pipeline = [
            opener if type(x) is wds.cache.StreamingOpen else x for x in stream.pipeline
        ]
    return stream


@pytest.mark.parametrize("answer", [None, True, False])
def test_damage_reaches_the_handler_at_the_same_sample(tmp_path, answer):
    for data in tar_of(DAMAGED), tar_of(JPEGS)[:30_000]:
        url = shard(tmp_path, data)
        loader, _ = compare(lambda url=url: handled(url, answer), 2, fails=answer is None, **CACHED)
        assert loader.dataset.seen


@contextlib.contextmanager
def serving(data, sent):
    """Serve a file, and drop the connection after `sent` bytes."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[:sent])

        def log_message(self, *_arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/0.tar"
        finally:
            server.shutdown()
            thread.join()


def by_urllib(shards):
    """Open shards without curl, whose exit the library notices at no fixed sample."""
    for one in shards:
        with urllib.request.urlopen(one["url"]) as stream:
            yield one | {"stream": stream}


@pytest.mark.parametrize("sent", [None, 30_000])
def test_a_remote_shard(sent, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(tar_of(JPEGS), sent) as url:
        loader, runs = compare(lambda: handled(url, True, by_urllib), **CACHED)
    assert_fused(loader, runs)
    assert bool(loader.dataset.seen) == bool(sent)
