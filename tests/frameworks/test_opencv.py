import cv2
import numpy as np
import pytest
from deferring import compare, mask_files, reading, write_arrays, write_photos
from support import assert_same

import stoker


@pytest.mark.parametrize("flags", ["", ", self.cv2.IMREAD_UNCHANGED", ", flags=0"])
def test_imread_is_cached_and_its_result_is_the_users_own(tmp_path, flags):
    paths = write_photos(tmp_path)
    with open(paths[0], "r+b") as file:
        file.truncate(900)
    body = f"x = self.cv2.imread(path{flags})\nif x is not None: x += 1\nreturn x"
    dataset = reading([*paths, "missing.jpg"], body, cv2=cv2)
    loader = stoker.DataLoader(dataset, 9, collate_fn=list, cache_bytes="1MB")
    for _ in range(3):
        assert_same(next(iter(loader)), [dataset[i] for i in range(9)])
    assert loader.stats().cache_hits == 14


@pytest.mark.parametrize(
    ("flags", "steps"),
    [("", 4), (", cv2.IMREAD_UNCHANGED", 4), (", flags=0", 4), (", 16", 0), (", 0.5", 0)],
)
def test_a_mask_is_read_as_opencv_reads_it(tmp_path, flags, steps):
    paths = [*mask_files(tmp_path), "missing.png"]
    dataset = reading(paths, f"x = cv2.imread(path{flags})\nreturn x, x is None or x.strides")
    type(dataset).__getitem__.__globals__["cv2"] = cv2
    assert compare(dataset, 1, fails=None, collate_fn=list) == steps


@pytest.mark.usefixtures("small_arrays_count")
@pytest.mark.parametrize(
    ("arguments", "is_quick"),
    [
        ("x, table", True),
        ("x[::-1, 3:, ::-1], table.reshape(256, 1, 3)", True),
        ("x, table[..., 0]", False),
        ("x, table.astype('f4')", False),
        ("x, table, x", False),
        ("x[..., :2], table", False),
    ],
)
def test_a_table_for_each_channel_is_applied_as_by_opencv(tmp_path, arguments, is_quick):
    table = np.random.default_rng(0).integers(0, 256, (1, 256, 3), np.uint8)
    body = f"x, table = np.load(path), self.table\nreturn cv2.LUT({arguments}), x"
    dataset = reading(write_arrays(tmp_path), body, table=table)
    type(dataset).__getitem__.__globals__["cv2"] = cv2
    assert compare(dataset, fails=None, collate_fn=list) == 4 * is_quick
