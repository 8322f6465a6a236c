import cv2
import pytest
from compiling import dataset_of
from deferring import compare, mask_files, reading, write_photos
from support import assert_same

import stoker
from stoker.compiler.analysis import analyse


@pytest.mark.usefixtures("keeps_all")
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


@pytest.mark.parametrize(("flags", "is_proved"), [("-1", True), ("0", True), ("-2", False)])
def test_negative_flags_are_known_to_the_analysis(flags, is_proved):
    dataset = dataset_of(f"self.cv2.imread(self.paths[i], {flags})", cv2=cv2, paths=["a.png"])
    assert analyse(dataset).only_reads == is_proved


@pytest.mark.parametrize("rest", ["dst=np.zeros((190, 200), 'u1'), flags=0", "flag=0", "0, 0"])
def test_imread_with_other_arguments_is_left_to_opencv(tmp_path, rest):
    dataset = reading(mask_files(tmp_path)[:2], f"cv2.imread(path, 0), cv2.imread(path, {rest})")
    type(dataset).__getitem__.__globals__["cv2"] = cv2
    assert compare(dataset, 1, fails=None, collate_fn=list) == 2
