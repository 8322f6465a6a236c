"""The deferred mode's invariants: whatever Python does with an image, it cannot tell."""

import warnings

import numpy as np
import pytest
import torch
from compiling import defined
from deferring import always_deferring, compare, lazy_runs, reading, write_photos
from PIL import Image
from support import FORK, assert_parity
from torch.utils.data import ConcatDataset, Subset

import stoker
from stoker.compiler.graph import checks
from stoker.kernels import pixels

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
OPEN = "image = Image.open(path).convert('RGB')\n"
PLAIN = OPEN + "return np.array(image.crop((3, 4, 39, 38)).resize((24, 20))), i"


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


HELPERS = """
import collections, dataclasses, functools
Pair = collections.namedtuple("Pair", "a b")

def keep(*args, **kwargs):
    return args, kwargs

def closes_over(image):
    return lambda: image

def draws_on(image, default=(1, 2, 3), *, at=(0, 0)):
    image.putpixel(at, default)

def yields(image):
    yield image

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

@logged
def shrink(image, side=9):
    return image.resize((side, side))

class Base(torch.nn.Module):
    def forward(self, image):
        self.last = image
        return self.__flip(image)

    def __flip(self, __image):
        return __image.transpose(0)

class Child(Base):
    def forward(self, image):
        return super().forward(image.copy()).crop((1, 1, 9, 9))
"""

HABITS = [
    "return image, image.size, image.mode, image.width, image.format, image.info",
    "return type(image), isinstance(image, Image.Image), hasattr(image, 'size')",
    "return hasattr(image, 'x'), isinstance(image, (int, list)), isinstance([image], list)",
    "other = image\nreturn other is image, image is None, id(other) == id(image), image == other",
    "self.seen.append(image)\nreturn image.resize((5, 5))",
    "copy = image.copy()\nh.draws_on(image)\nreturn copy, image, image.crop((0, 0, 2, 2))",
    "views = [image]\nalias = views\nalias.append(image.transpose(0))\nself.seen.append(views)\n"
    "alias.append(1)\nreturn len(views), alias is views",
    "sample = {'a': image, 'b': [image, (image, 1)]}\nsample['c'] = sample['b'][1][0].copy()\n"
    "del sample['a']\nreturn {**sample, 'd': sample['b'][:1]}",
    "loop = [image]\nloop.append(loop)\nreturn loop[1][1][0], repr(loop).count('[...]')",
    "pair = [image, image.copy()]\nreturn pair[slice(1)], pair[True], pair[-1], pair + pair",
    "a, (b, c), *d = image, (image, 2), image.copy(), 4\na, b = b, a\nreturn a, b, c, d",
    "return h.keep(image, *[image, 1], x=image, **{'y': image.copy()})",
    "return h.closes_over(image)(), [*h.yields(image)], (lambda x=image: x)()",
    "return [image.resize((n, n)) for n in (3, 4)], tuple(image.copy() for _ in 'ab')",
    "return {n: image.crop((0, 0, n, n)) for n in (3, 4)}, {image.size for _ in 'a'}",
    "for view in (image, image.transpose(1)):\n  self.seen.append(view.copy())\nreturn view",
    "for at, view in enumerate([image, image]):\n  view = view.copy()\nreturn at, view",
    "return h.functools.partial(h.shrink, side=4)(image), [*map(h.shrink, [image])]",
    "child = h.Child()\nreturn child(image), child.last",
    "child = h.Child()\nchild.register_forward_hook(lambda *x: x[2].size)\nreturn child(image)",
    "return h.Pair(image, 1).a, dict(a=image)['a'], (x := image.copy()), x",
    "return image if i % 2 else None, image or 1, f'{image.size} {image}'[:30]",
    "items = (image,)\nitems += (image.copy(),)\nview: int = items[1]\nreturn items, view",
    "match [image]:\n  case [Image.Image() as found]: return found.copy()",
    "def inner():\n  nonlocal image\n  image = image.transpose(0)\ninner()\nreturn image",
    "global kept\nkept = image\nreturn globals()['kept']",
    "image.info['mine'] = i\ncopy = image.copy()\nimage.info['mine'] = -1\nreturn copy, image",
    "image.note = 1\nmethod = image.resize\nreturn method((4, 4)), image.note",
    "try:\n  image = image.resize((0, -1))\nexcept ValueError as e:\n  return str(e)\n"
    "finally:\n  self.seen.append(image)",
    "with Image.open(path) as file:\n  small = file.resize((7, 7))\nreturn small, file",
    "with Image.open(path) as file:\n  pass\nreturn file, image",
    "file = Image.open(path)\nfile.load()\ncopy = file.copy()\nfile.close()\nreturn copy, file",
    "file = Image.open(path)\nreach = file.load()\nfile.close()\nreturn reach[1, 1]",
    "with open(path, 'rb') as f:\n  file = Image.open(f)\n  file.load()\nreturn file, f.closed",
    "file = Image.open(path)\nfile.draft('RGB', (8, 8))\nreturn file.convert('RGB'), image",
    "file = Image.open(io.BytesIO(open(path, 'rb').read()))\nreturn file.copy(), file.getbands()",
    "enhancer = ImageEnhance.Contrast(image)\nimage.paste(0, (0, 0, 20, 20))\n"
    "return enhancer.enhance(0.5)",
    "enhancer = ImageEnhance.Color(image)\nreturn enhancer.enhance(0.5), enhancer.degenerate",
    "a = np.array(image)\nt = torch.from_numpy(a).permute(2, 0, 1)\na += 1\nreturn t",
    "a = np.array(image)\nt = torch.from_numpy(a)\nt.permute((2, 0, 1)).add_(1)\nreturn a, t",
    "t = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float()\n"
    "u = t.mul(2)\nreturn t.div_(255).sub_(0.45) is t, t, u",
    "a = np.array(image.transpose(0))\nreturn a.shape, a.dtype.str, a.size, a.flags.owndata, a",
    "for _ in range(1200):\n  image = image.transpose(0)\nreturn image",
]


def with_helpers(paths, body):
    dataset = reading(paths, OPEN + body, seen=[])
    helpers = type("Helpers", (), {})()
    vars(helpers).update(defined(HELPERS))
    type(dataset).__getitem__.__globals__["h"] = helpers
    return dataset


@pytest.mark.parametrize("body", HABITS)
def test_python_cannot_tell(paths, body):
    assert compare(with_helpers(paths, body), collate_fn=list)


@pytest.mark.parametrize(
    "body",
    [
        "image()",
        "image[0]",
        "a, b = image",
        "a, b = [image]",
        "image.size()",
        "h.shrink(image, 1, 2)",
        "[image][3]",
        "{'a': image}['b']",
        "pair = (image, 1)\npair[0] = image",
        "len(image)",
        "isinstance(image, 3)",
        "image.crop(1, 2, 3)",
        "image.enhance(1)",
        "torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().div_(2)",
        "with [image]: pass",
        "with open(path, 'rb') as f:\n  file = Image.open(f)\nfile.convert('RGB')",
        "with Image.open(path) as file:\n  pass\nfile.resize((3, 3))",
    ],
)
def test_an_error_is_the_codes_own(paths, body):
    assert compare(with_helpers(paths, f"{body}\nreturn 0"), 1, fails=True)


def test_code_that_looks_at_its_variables_runs_as_written(paths):
    assert not compare(reading(paths, OPEN + "return locals()['image']"), collate_fn=list)


def test_pandas_can_name_an_image_in_a_query(paths):
    frame = pytest.importorskip("pandas").DataFrame({"a": [1, 999]})
    body = OPEN + "return len(self.frame.query('a < @image.getbbox()[2]'))"
    assert not compare(reading(paths, body, frame=frame))


def test_warnings_are_neither_repeated_nor_moved(paths):
    source = "import warnings\ndef old(i):\n  warnings.warn('old', stacklevel=2)\n  return i is 1"
    with pytest.warns(SyntaxWarning):
        dataset = reading(paths, OPEN + "return self.old(i)", old=defined(source)["old"])
    with always_deferring(), pytest.warns(UserWarning, match="old") as caught:
        list(stoker.DataLoader(dataset, 4))
    own = {(x.category, x.filename) for x in caught if x.category is not ResourceWarning}
    assert own == {(UserWarning, type(dataset).__getitem__.__code__.co_filename)}


def test_passing_over_bad_files_takes_no_more_of_the_stack(paths):
    body = (
        "try:\n  return Image.open(path).convert('RGB').size\nexcept OSError:\n  return self[i + 1]"
    )
    assert compare(reading(["missing"] * 600 + paths, body), sampler=[601, 0])


def test_a_file_is_read_when_pillow_would_read_it(paths, tmp_path):
    body = """
with open(path, 'rb') as source, open(self.scratch, 'wb') as target:
  target.write(source.read())
image = Image.open(self.scratch).convert('RGB')
open(self.scratch, 'wb').close()
return image"""
    assert compare(reading(paths, body, scratch=tmp_path / "scratch.jpg"), collate_fn=list)


@pytest.mark.parametrize("name", ["resize", "load", "copy"])
def test_a_replaced_method_is_called(paths, name, monkeypatch):
    compare(reading(paths, PLAIN))
    original, calls = getattr(Image.Image, name), []
    monkeypatch.setattr(Image.Image, name, lambda *x: calls.append(1) or original(*x))
    assert not compare(reading(paths, PLAIN))
    assert calls
    assert "has been replaced" in str(stoker.DataLoader(reading(paths, PLAIN), 4).explain())


@pytest.mark.parametrize("workers", [0, 2])
def test_wrappers_are_followed_at_any_worker_count(paths, workers):
    dataset = Subset(ConcatDataset([reading(paths, PLAIN)] * 3), range(1, 24))
    options = {"num_workers": workers, "multiprocessing_context": FORK if workers else None}
    with lazy_runs() as runs:
        assert_parity(lambda kind: kind(dataset, 4, shuffle=True, **options))
    assert workers or any(run.steps for run in runs)


def test_auto_gives_the_same_with_and_without_it(paths):
    dataset = reading(paths * 4, PLAIN.replace("image.crop", "image.rotate(random.random()).crop"))
    options = {"num_workers": "auto", "multiprocessing_context": FORK}
    assert_parity(
        lambda kind: stoker.DataLoader(dataset, 8, compile=kind is stoker.DataLoader, **options)
    )


def test_it_can_be_turned_off(paths):
    with lazy_runs() as runs:
        assert len(list(stoker.DataLoader(reading(paths, PLAIN), 4, compile=False))) == 2
    assert not any(run.steps for run in runs)


@pytest.mark.parametrize("workers", [0, 1])
def test_explain_names_the_line_that_needs_a_real_image(paths, workers):
    dataset = reading(paths, OPEN + "image = image.quantize(9)\nreturn image.size[0]")
    context = FORK if workers else None
    loader = stoker.DataLoader(dataset, 4, num_workers=workers, multiprocessing_context=context)
    before = loader.explain()
    assert (before.compiled, before.deferred, before.obstacles) == (True, True, [])
    assert before.steps == ["open", "convert"]
    with always_deferring():
        list(loader)
    (obstacle,) = loader.explain().obstacles
    assert "image.quantize(9)" in str(obstacle)
    assert loader.stats().compiled == "image steps fused, except for 1 step"


def test_without_the_extension_explain_says_what_that_costs(paths, monkeypatch):
    monkeypatch.setattr(pixels, "VERSION", "")
    assert not compare(reading(paths, PLAIN))
    assert "twice as long" in str(stoker.DataLoader(reading(paths, PLAIN), 4).explain())


def test_it_gives_up_where_nothing_is_put_off(paths):
    loader = stoker.DataLoader(reading(paths * 3, "Image.open(path).size[0]"), 4)
    with always_deferring():
        list(loader)
    assert "no step that can be fused" in str(loader.explain())


@pytest.mark.parametrize("is_seen_on_noise", [True, False])
def test_a_kernel_that_differs_costs_one_warning_and_no_data(paths, monkeypatch, is_seen_on_noise):
    compare(reading(paths, PLAIN))
    on_noise = {name: None for name in checks._verdicts if "image" not in name}
    monkeypatch.setattr(checks, "_verdicts", {} if is_seen_on_noise else on_noise)
    right = pixels.resize
    monkeypatch.setattr(pixels, "resize", lambda *x: right(*x) ^ np.uint8(1))
    with warnings.catch_warnings(record=True) as caught, always_deferring():
        warnings.simplefilter("always")
        got = list(stoker.DataLoader(reading(paths, PLAIN), 4))
    expected = torch.utils.data.DataLoader(reading(paths, PLAIN), 4)
    assert all(a[0].equal(b[0]) for a, b in zip(got, expected, strict=True))
    assert sum("other values" in str(x.message) for x in caught) == 1
