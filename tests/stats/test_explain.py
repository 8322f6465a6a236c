"""`explain()` line by line."""

import http
import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image

import stoker
from stoker.kernels import pixels

pytestmark = pytest.mark.skipif(not pixels.VERSION, reason="needs the C extension")


class Clouds:
    def __init__(self, path):
        self.path, self.rng = path, np.random.default_rng(0)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        points = np.loadtxt(self.path)  # <b>$1
        return np.sort(points * random.random())


class Rows:
    rows = np.arange(64.0).reshape(16, 4)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.rows[index] * 2


class Pictures(Clouds):
    def __getitem__(self, index):
        image = Image.open(self.path).convert("RGB").resize((8, 8))
        return image.getcolors(64)[0][0]


class Logged(Clouds):
    def __getitem__(self, index):
        with open(self.path, "a") as log:
            log.write("x")
        self.last = self.rng.random()
        return self.last


@pytest.fixture
def clouds(tmp_path):
    np.savetxt(tmp_path / "points.txt", np.ones((10_000, 3)))
    return Clouds(str(tmp_path / "points.txt"))


def line_with(text, explanation):
    (line,) = (line for line in explanation.lines if text in line.code)
    return line


def test_a_cached_dataset_says_so_before_and_after_an_epoch(clouds):
    loader = stoker.DataLoader(clouds, 4, cache_bytes="auto")
    for _ in range(2):
        explanation = loader.explain()
        assert "the cache keeps its fixed steps" in explanation.headline
        assert not explanation.obstacles
        assert [line_with(x, explanation).mode for x in ("loadtxt", "sort")] == ["cached", "eager"]
        assert sum(line.share for line in explanation.lines) == pytest.approx(1, abs=0.05)
        list(loader)
    assert loader.stats().compiled == explanation.summary


def test_a_line_that_the_cache_would_keep_names_the_option(clouds):
    line = line_with("loadtxt", stoker.DataLoader(clouds, 4).explain())
    assert (line.mode, line.cure) == ("eager", 'pass cache_bytes="auto"')


class Chosen(Clouds):
    def __getitem__(self, index):
        self.latest = index
        return np.loadtxt(self.path)


def test_a_dataset_that_reads_files_is_not_told_to_remove_another_obstacle(clouds):
    (obstacle,) = stoker.DataLoader(Chosen(clouds.path), 4).explain().obstacles
    assert obstacle.reason and not obstacle.cure


def test_vectorised_and_fused_lines(tmp_path):
    assert line_with("* 2", stoker.DataLoader(Rows(), 4).explain()).mode == "vectorised"
    Image.effect_noise((320, 240), 30).convert("RGB").save(path := str(tmp_path / "a.jpg"))
    explanation = stoker.DataLoader(Pictures(path), 4).explain(profile=True)
    assert line_with("resize", explanation).mode == "fused"


def test_explaining_changes_no_generator_and_fills_no_cache(clouds):
    loader = stoker.DataLoader(clouds, 4, shuffle=True, cache_bytes="auto")
    list(loader)
    before = random.getstate(), torch.get_rng_state().tolist(), loader.stats().cache_hits
    assert loader.explain().lines
    assert before == (random.getstate(), torch.get_rng_state().tolist(), loader.stats().cache_hits)


def test_a_dataset_with_side_effects_is_read_only_when_asked(tmp_path):
    dataset = Logged(log := tmp_path / "log")
    loader, before = stoker.DataLoader(dataset, 4), pickle.dumps(dataset)
    assert "profile=True" in str(loader.explain())
    assert not log.exists()
    assert line_with("log.write", loader.explain(profile=True)).mode == "eager"
    assert log.exists()
    assert pickle.dumps(dataset) == before


def test_a_sample_that_fails_is_reported(tmp_path):
    explanation = stoker.DataLoader(Clouds(str(tmp_path / "none")), 4).explain()
    assert "FileNotFoundError" in explanation.note


def test_the_source_stays_text_in_a_notebook(clouds):
    page = stoker.DataLoader(clouds, 4).explain()._repr_html_()
    assert "# &lt;b&gt;$1" in page and "tex2jax_ignore" in page


class Scaled(Clouds):
    def __getitem__(self, index):
        return self.prepare(Image.open(self.path))

    @staticmethod
    def prepare(image):
        image = image.resize((8, 8), resample=Image.BICUBIC)
        return torch.as_tensor(np.asarray(image) / 255.0)


class Cropped(Clouds):
    def __getitem__(self, index):
        image = Image.open(self.path).convert("RGB")
        left = random.randrange(500)
        return np.array(image.crop((left, 0, left + 8, 8)))


def test_a_line_that_a_cache_would_keep_is_fused_without_one(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (600, 600, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "a.jpg")
    explanation = stoker.DataLoader(Scaled(str(path)), 4).explain(profile=True)
    assert line_with("resize", explanation).mode == "fused"


def test_the_line_that_decodes_is_the_cached_one(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (600, 600, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "a.jpg")
    loader = stoker.DataLoader(Cropped(str(path)), 4, cache_bytes="auto")
    explanation = loader.explain(profile=True)
    assert [line_with(x, explanation).mode for x in ("open", "crop")] == ["cached", "fused"]


class Enumerated(Clouds):
    def __getitem__(self, index):
        return [http.HTTPStatus(200).value for _ in range(100)]


def test_a_call_of_a_class_is_no_transform():
    lines = stoker.DataLoader(Enumerated(""), 4).explain(profile=True).lines
    assert {line.step for line in lines} == {""}
