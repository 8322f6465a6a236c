import numpy as np
import pytest
from compiling import compare, dataset_of

h5py = pytest.importorskip("h5py")


@pytest.fixture
def file(tmp_path):
    rng = np.random.default_rng(0)
    with h5py.File(tmp_path / "data.h5", "w") as new:
        new.create_dataset("x", data=rng.random((30, 4, 5), "f4"), compression="gzip")
        new["group/y"], new["big"] = rng.integers(9, size=30), np.arange(30, dtype=">i2")
        new["names"] = [f"name {at}" for at in range(30)]
    with h5py.File(tmp_path / "data.h5") as opened:
        yield opened


@pytest.mark.parametrize(
    ("body", "compiles"),
    [
        ("torch.from_numpy(self.f['x'][i]).float() / 2, int(self.f['group']['y'][i])", True),
        ("self.f['x'][i : i + 3, 1], self.f['x'][i, ..., -1], len(self.f['x'])", True),
        ("x = self.f['x'][i]\nx += 1\nreturn x, self.f['x'][i], self.f['x'][0]", True),
        ("self.f['x'][i : 2 * i + 1].sum(), float(self.f['big'][i])", None),
        ("self.f['x'][i + 10]", None),
        ("self.f['names'][i]", False),
        ("self.f['missing'][i]", False),
    ],
)
def test_reads_equal_h5pys(file, body, compiles):
    share = compare(lambda: dataset_of(body, f=file))
    assert compiles in (None, share > 0)
