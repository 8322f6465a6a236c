"""The generated files that the recipes read. Each kind is written once into a given folder."""

import functools
import io
import json
import tarfile
import time

import numpy as np
from PIL import Image, ImageDraw

from stoker.compiler.graph.sources import SETTLED_NS

WORDS = "the a of in near under old red quiet small river garden temple roof morning people light"


def written_once(write):
    """Turn a writer into a function from the parent folder to a full folder of its own."""

    @functools.wraps(write)
    def folder_in(parent):
        if not (folder := parent / write.__name__).exists():
            (draft := parent / f"{write.__name__}.draft").mkdir(parents=True)
            write(draft, np.random.default_rng(0))
            draft.rename(folder)
            time.sleep(SETTLED_NS / 1e9)  # real data is older than its run
        return folder

    return folder_in


@functools.cache
def _samples():
    from sklearn.datasets import load_sample_images

    return load_sample_images().images


def photo(rng, size=(500, 375)):
    """Return a grainy crop of scikit-learn's two photos (CC BY 2.0, danielbuechele, vultilion)."""
    left, top = rng.integers(140), rng.integers(52)
    crop = _samples()[rng.integers(2)][top : top + 375, left : left + 500]
    grainy = (crop + rng.integers(-6, 7, (375, 500, 1))).clip(0, 255)
    return Image.fromarray(grainy.astype(np.uint8)).resize(size)


def jpeg(rng):
    photo(rng).save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def texts(count, longest):
    rng = np.random.default_rng(1)
    return [" ".join(rng.choice(WORDS.split(), rng.integers(6, longest))) for _ in range(count)]


@written_once
def classes(folder, rng):
    for at in range(192):
        (folder / str(at % 16)).mkdir(exist_ok=True)
        (folder / str(at % 16) / f"{at}.jpg").write_bytes(jpeg(rng))


@written_once
def scenes(folder, rng):
    """Write 640 x 480 images, each with a mask of five classes and with boxes in YOLO's format."""
    for name in "images", "masks", "labels":
        (folder / name).mkdir()
    for at in range(128):
        photo(rng, (640, 480)).save(folder / "images" / f"{at}.jpg", quality=94)
        centres, sizes = rng.uniform(0.25, 0.75, (7, 2)), rng.uniform(0.1, 0.4, (7, 2))
        kinds, mask = rng.integers(1, 5, 7), Image.new("L", (640, 480))
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2]) * (mask.size * 2)
        for box, kind in zip(corners.tolist(), kinds.tolist(), strict=True):
            ImageDraw.Draw(mask).ellipse(box, kind)
        mask.save(folder / "masks" / f"{at}.png")
        np.savetxt(folder / "labels" / f"{at}.txt", np.c_[kinds, centres, sizes], "%g")


@written_once
def shards(folder, rng):
    captions = texts(256, 20)
    for shard in range(2):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for at in range(shard, 256, 2):
                for name, data in (f"{at}.jpg", jpeg(rng)), (f"{at}.txt", captions[at].encode()):
                    (member := tarfile.TarInfo(name)).size = len(data)
                    archive.addfile(member, io.BytesIO(data))


@written_once
def recordings(folder, rng):
    """Write FLAC files of 4 to 8 seconds at 44.1 kHz."""
    import soundfile

    for at in range(96):
        seconds = np.arange(int(44_100 * rng.uniform(4, 8))) / 44_100
        tone = np.sin(2 * np.pi * rng.uniform(90, 250) * seconds) * np.sin(7 * seconds) ** 2
        soundfile.write(folder / f"{at}.flac", tone / 4 + rng.normal(0, 0.01, len(tone)), 44_100)


@written_once
def videos(folder, rng):
    """Write H.264 pans of 150 frames, 320 x 240, with a key frame each second."""
    import av

    for at in range(16):
        scene = np.asarray(photo(rng, (640, 480)))
        with av.open(str(folder / f"{at}.mp4"), "w") as video:
            stream = video.add_stream("libx264", rate=30, options={"g": "30"})
            stream.width, stream.height = 320, 240
            for step in range(150):
                view = scene[step : step + 240, 2 * step : 2 * step + 320].copy()
                video.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
            video.mux(stream.encode())


@written_once
def scans(folder, rng):
    """Write compressed NIfTI volumes of 224 x 224 x 48, each with its labels."""
    import nibabel

    radius = np.linalg.norm(np.mgrid[-1:1:224j, -1:1:224j, -1:1:48j], axis=0)
    for at in range(6):
        organ = radius < 0.3 + at / 50
        scan = np.where(radius < 0.9, 40, -1000) + 60 * organ + rng.normal(0, 15, organ.shape)
        for name, data in ("image", scan.astype(np.int16)), ("label", organ.astype(np.uint8)):
            volume = nibabel.Nifti1Image(data, np.diag([-0.9, -0.9, 4.0, 1]))
            nibabel.save(volume, folder / f"{name}{at}.nii.gz")


@written_once
def clouds(folder, rng):
    for at in range(64):
        np.savetxt(folder / f"{at}.txt", rng.normal(size=(4000, 6)), "%.6f", ",")
        (folder / f"{at}.json").write_text(json.dumps({"class": at % 40}))
