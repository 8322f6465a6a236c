import cv2
import pytest
from deferring import reading, write_photos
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
