"""Each library's calls under the cache, against a loader that compiles nothing."""

import copy
import importlib
import json

import cv2
import imageio
import librosa
import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy
import skimage
import soundfile
import torch
import torchaudio
import torchvision
from deferring import Pair, picture, reading
from PIL import ImageFile

from stoker.compiler import examples, registry
from stoker.compiler.graph import sources
from stoker.compiler.memo import records

pytestmark = pytest.mark.usefixtures("keeps_all")
COUNT = 3
MODULES = cv2, imageio, json, librosa, nibabel, scipy, skimage, soundfile, torchaudio, torchvision
MEL = torch.nn.Sequential(
    torchaudio.transforms.Resample(8000, 4000),
    torchaudio.transforms.MFCC(4000, 4, melkwargs={"n_fft": 64, "n_mels": 8}),
)


def noise(seed, *shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def table(seed):
    return pd.DataFrame(noise(seed, 20, 3), columns=[*"abc"])


def scan(seed):
    image = nibabel.Nifti1Image(noise(seed, 6, 7, 8), np.eye(4))
    image.set_data_dtype(np.int16)  # so that it is scaled
    return image


WRITERS = {
    "wav": lambda path, seed: soundfile.write(path, noise(seed, 4000), 8000),
    "flac": lambda path, seed: soundfile.write(path, noise(seed, 4000, 2), 8000),
    "txt": lambda path, seed: np.savetxt(path, noise(seed, 20, 4)),
    "bin": lambda path, seed: noise(seed, 40, 4).astype("f4").tofile(path),
    "npz": lambda path, seed: np.savez_compressed(path, a=noise(seed, 9, 9), b=noise(seed, 40)),
    "mat": lambda path, seed: scipy.io.savemat(path, {"a": noise(seed, 9, 9)}),
    "csv": lambda path, seed: table(seed).to_csv(path),
    "parquet": lambda path, seed: table(seed).to_parquet(path),
    "feather": lambda path, seed: table(seed).to_feather(path),
    "json": lambda path, seed: path.write_text(
        json.dumps({"points": noise(seed, 200, 3).tolist(), "class": seed})
    ),
    **dict.fromkeys(["nii", "nii.gz"], lambda path, seed: scan(seed).to_filename(path)),
    **dict.fromkeys(["png", "bmp", "tif"], lambda path, seed: picture(seed, (24, 20)).save(path)),
}

# Each row has the files' ending, and the steps that lead to `x`.
RECIPES = {
    "soundfile": ("flac", "x, rate = soundfile.read(path, dtype='float32')\nx = x.mean(1) / rate"),
    "SoundFile": (
        "wav",
        "with soundfile.SoundFile(path) as f:\n f.seek(f.frames // 2)\n"
        " x = f.read(100) - f.read(100) * f.samplerate",
    ),
    "librosa": (
        "wav",
        "y, rate = librosa.load(path, sr=4000)\ny, _ = librosa.effects.trim(y)\n"
        "x = librosa.feature.melspectrogram(y=y, sr=rate, n_fft=64, hop_length=32, n_mels=8)\n"
        "x = librosa.power_to_db(x, ref=np.max)",
    ),
    "wavfile": (
        "wav",
        "rate, y = scipy.io.wavfile.read(path)\ny = scipy.signal.lfilter([1, -0.97], [1], y)\n"
        "x = np.log(scipy.signal.spectrogram(y, rate)[2] + 1)",
    ),
    "loadmat": ("mat", "x = scipy.ndimage.zoom(scipy.io.loadmat(path)['a'], 2)"),
    "torchaudio": (
        "wav",
        "y = torch.from_numpy(soundfile.read(path, dtype='float32')[0])\nx = self.mel(y)",
    ),
    "kaldi": (
        "wav",
        "y = torch.from_numpy(soundfile.read(path)[0])[None]\n"
        "x = torchaudio.compliance.kaldi.fbank(y - y.mean(), dither=0.0)",
    ),
    "torch": (
        "wav",
        "y = torch.autograd.Variable(torch.FloatTensor(soundfile.read(path)[0]))\n"
        "x = torch.stft(y.data, 64, window=torch.hann_window(64), return_complex=True).abs()\n"
        "x = torch.nn.functional.conv1d(torch.matmul(x, x.T), torch.ones(2, 33, 3)).clamp_min_(1)",
    ),
    "genfromtxt": (
        "txt",
        "x = np.nan_to_num(np.genfromtxt(path))\nx = x / np.percentile(x, 90)\n"
        "x = np.einsum('ij,jk', x, np.linalg.eigh(np.cov(x.T))[1])",
    ),
    "fromfile": ("bin", "x = np.abs(np.fft.rfft(np.fromfile(path, 'f4').reshape(-1, 4).T))"),
    "npz": ("npz", "data = np.load(path)\ndata['a'].fill(0)\nx = data['a']"),
    "npz in with": ("npz", "with np.load(path) as data:\n x = np.outer(data['b'], data['a'])"),
    "csv": ("csv", "table = pd.read_csv(path).fillna(0)\nx = table[['a', 'c']].to_numpy('f4')"),
    "parquet": ("parquet", "x = pd.read_parquet(path, columns=['a', 'b']).values.astype('f4')"),
    "feather": ("feather", "x = np.array(pd.read_feather(path)['b'])"),
    "iloc": ("csv", "x = torch.tensor(pd.read_csv(path, index_col=0).iloc[:, 1:].values)"),
    "json": (
        "json",
        "with open(path) as f:\n d = json.load(f)\nx = np.array(d['points']) + d['class']",
    ),
    "nibabel": ("nii.gz", "scan = nibabel.load(path)\nx = scan.get_fdata() * scan.affine[0, 0]"),
    "fdata": ("nii.gz", "x = nibabel.load(path).get_fdata(dtype=np.float32)"),
    "dataobj": (
        "nii",
        "scan = nibabel.load(path)\nx = np.asanyarray(scan.dataobj) + scan.dataobj[..., :1]",
    ),
    "imdecode": (
        "png",
        "with open(path, 'rb') as f:\n x = cv2.imdecode(np.frombuffer(f.read(), np.uint8), 1)\n"
        "x = cv2.resize(cv2.cvtColor(x, cv2.COLOR_BGR2LAB), (16, 16), cv2.INTER_AREA)",
    ),
    "fillPoly": (
        "tif",
        "x = cv2.threshold(cv2.imread(path, 0), 99, 1, cv2.THRESH_BINARY)[1]\n"
        "cv2.fillPoly(x, [np.array([[0, 0], [9, i], [3, 9]], 'i4')], 2)",
    ),
    "skimage": (
        "png",
        "x = skimage.color.rgb2gray(skimage.io.imread(path))\n"
        "x = skimage.filters.gaussian(skimage.transform.resize(x, (16, 16)))",
    ),
    "imageio": ("bmp", "x = imageio.v3.imread(path) / 255"),
    "torchvision": (
        "png",
        "x = torchvision.io.decode_image(torchvision.io.read_file(path))\n"
        "x = torchvision.transforms.functional.resize(x, [12, 12])",
    ),
    "Pillow": ("bmp", "x = np.array(Image.open(path).convert('L').resize((16, 16)))"),
}


@pytest.fixture(autouse=True)
def _settled_and_quiet(monkeypatch):
    monkeypatch.setattr(sources, "SETTLED_NS", 1)
    monkeypatch.setattr(torchvision.io.image, "_warn_deprecated", lambda: None, raising=False)


def dataset_for(folder, ending, body):
    paths = [folder / f"{at}.{ending}" for at in range(COUNT)]
    for at, path in enumerate(paths):
        WRITERS[ending](path, at)
    dataset = reading([*map(str, paths)], body, mel=MEL)
    type(dataset).__getitem__.__globals__.update({x.__name__: x for x in MODULES}, pd=pd)
    return dataset


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_kept_whole_and_never_stale(tmp_path, monkeypatch, name):
    ending, steps = RECIPES[name]
    body = f"{steps}\nx[random.randrange(len(x))] = 1\nreturn x"
    pair = Pair(dataset_for(tmp_path, ending, body))
    list(pair.eager)  # which imports the modules that a library loads at first use
    assert [pair.misses(), pair.misses(), pair.misses(), pair.errors] == [COUNT, 0, 0, []]
    stops = [x for x in str(pair.cached.explain()).splitlines() if "The next step" in x]
    assert ["random.randrange" in x for x in stops] == [True], stops
    WRITERS[ending](tmp_path / f"1.{ending}", 9)
    assert 0 < pair.misses() < COUNT
    monkeypatch.setattr(records, "load", lambda *_: records.MISSING)
    pair.misses()


class Doubling:
    """A backend for `scipy.fft` that gives other numbers."""

    __ua_domain__ = "numpy.scipy.fft"

    @staticmethod
    def __ua_function__(method, arguments, keywords):
        return 2 * getattr(np.fft, method.__name__)(*arguments, **keywords)


@pytest.mark.parametrize(
    ("name", "change", "unusual", "usual"),
    [
        ("imdecode", cv2.setUseOptimized, False, True),
        ("librosa", lambda x: librosa.set_fftlib(x), np.fft, None),
        ("librosa", scipy.fft.set_global_backend, Doubling, "scipy"),
        ("wavfile", scipy.fft.set_global_backend, Doubling, "scipy"),
        ("csv", lambda x: pd.set_option("compute.use_numexpr", x), False, True),
        ("kaldi", torch.set_default_dtype, torch.float64, torch.float32),
        ("Pillow", lambda x: setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", x), True, False),
        ("soundfile", lambda x: setattr(soundfile, "__libsndfile_version__", x), "0", None),
    ],
)
def test_a_changed_setting_is_seen(tmp_path, monkeypatch, name, change, unusual, usual):
    monkeypatch.setattr(soundfile, "__libsndfile_version__", "1")
    ending, steps = RECIPES[name]
    pair = Pair(dataset_for(tmp_path, ending, f"{steps}\nreturn x"))
    list(pair.eager)
    assert [pair.misses(), pair.misses()] == [COUNT, 0]
    change(unusual)
    try:
        assert pair.misses() or name == "csv"
    finally:
        change(usual)
    assert pair.errors == []


@pytest.mark.parametrize(
    ("ending", "body"),
    [
        ("nii.gz", "s = nibabel.load(path)\ns.get_fdata()[0] = random.random()\nx = s.get_fdata()"),
        ("nii.gz", "s = nibabel.load(path)\ny = s.get_fdata()\ny += 1\nx = s.in_memory, y"),
        ("nii.gz", "s = nibabel.load(path)\ny = s.get_fdata(caching='unchanged')\nx = s.in_memory"),
        (
            "nii",
            "s = nibabel.load(path)\ns.affine[0] = 3\nx = s.get_fdata(), s.get_sform(), s.affine",
        ),
        ("nii", "x = np.asanyarray(nibabel.as_closest_canonical(nibabel.load(path)).dataobj)"),
        ("npz", "with np.load(path) as d:\n y = d['a']\nx = d['b'] if i else y"),
        ("npz", "d = np.load(path)\nx = d['a'], d.files, 'c' in d, d['c' if i else 'b']"),
        ("csv", "t = pd.read_csv(path)\nt['a'] *= 2\nt.dropna(inplace=True)\nx = t.values"),
        ("csv", "t = pd.read_csv(path)\ny = t['a'].values\nt.iloc[0, 1] = random.random()\nx = y"),
        ("csv", "t = pd.read_csv(path)\nx = t['a'].values\nt.loc[0, 'a'] = 5"),
        ("csv", "x = next(pd.read_csv(path, chunksize=2)).values"),
        ("json", "d = json.load(open(path))\nd['points'][0][0] = random.random()\nx = d['points']"),
        ("json", "d = json.load(open(path))\nd['points'].pop()\nx = np.array(d['points'])"),
        ("json", "x = json.loads(open(path).read()[:-i or None])"),
        ("wav", "soundfile.read(path, out=(x := np.zeros(99)))"),
        ("wav", "x = soundfile.read(path, 99, random.randrange(99))"),
        ("wav", "f = soundfile.SoundFile(path)\nf.read(99)\nx = f.read(random.randrange(99))"),
        ("wav", "y = soundfile.read(path)[0]\nlibrosa.to_mono(y)[0] = random.random()\nx = y"),
        ("wav", "x = scipy.io.wavfile.read(path)[1] / 2\nscipy.ndimage.laplace(x * 3, x)"),
        ("wav", "x = soundfile.read(path)[0] + 0j\nscipy.fft.fft(x, overwrite_x=True)"),
        ("wav", "y = torch.tensor(soundfile.read(path)[0])\nx = kaldi.fbank(y[None], dither=1.0)"),
        ("png", "x = cv2.imread(path)\ncv2.flip(x + 1, 0, x)"),
        ("png", "x = cv2.imread(path, 0)\ncv2.normalize(x, x, 0, 9, cv2.NORM_MINMAX)"),
        ("png", "x = cv2.imread(path, 0)\ncv2.Canny(x // 2, 1, 9, edges=x)"),
        ("txt", "x = np.loadtxt(path)\nnp.percentile(x, 9, overwrite_input=True)"),
        ("txt", "x = np.loadtxt(path)\nx[0] = np.nan\nnp.nan_to_num(x, False)"),
    ],
)
def test_code_cannot_tell_a_hit(tmp_path, ending, body):
    body = body.replace("kaldi", "torchaudio.compliance.kaldi")
    pair = Pair(dataset_for(tmp_path, ending, f"{body}\nreturn x"))
    for _ in range(3):
        pair.misses()
    assert not {NameError, TypeError} & {error for error, _ in pair.errors}


def test_each_entry_holds_on_its_examples_without_a_warning(recwarn):
    registry.load()
    for module in [*registry._awaited]:
        importlib.import_module(module)
    registry.load()
    recwarn.clear()
    for op in registry.OPS.values():
        if op.examples and not op.reads_file:
            examples.check(copy.copy(op))
    assert (registry.FAILED_LIBRARIES, [str(x.message) for x in recwarn]) == ({}, [])
