"""mypy, in strict mode, on code as users write it."""

import subprocess
import sys
import textwrap
from pathlib import Path

import stoker

PROGRAM = """
    import sqlite3
    from typing import Any

    import torch
    from torch.utils.data import Dataset, DistributedSampler
    from typing_extensions import assert_type

    import stoker
    from stoker import DataLoader

    Sample = tuple[torch.Tensor, int]

    class Files(Dataset[Sample]):
        def __init__(self) -> None:
            self.paths = stoker.share(["a.png", "b.png"])
            self.database = stoker.per_worker(lambda: sqlite3.connect("labels.db"))

        def __len__(self) -> int:
            return len(self.paths)

        def __getitem__(self, index: int) -> Sample:
            assert_type(self.database(), sqlite3.Connection)
            return torch.zeros(3), len(self.paths[index].upper())

    def stack(samples: list[Sample]) -> torch.Tensor:
        return torch.stack([image for image, _ in samples])

    def train(loader: torch.utils.data.DataLoader[Sample]) -> None:
        for images, labels in loader:
            print(images, labels, len(loader))

    files = Files()
    loader = DataLoader(files, batch_size=32, shuffle=True, num_workers="auto", device="cuda")
    assert_type(loader, DataLoader[Sample])
    assert_type(loader.num_workers, int)
    train(loader)
    train(DataLoader(files, sampler=DistributedSampler(files), num_workers=4, collate_fn=stack))
    train(DataLoader(files, sampler=stoker.ChunkSampler(files, 64), prefetch_bytes="2GB"))
    train(torch.utils.data.DataLoader(files, num_workers=stoker.AUTO))
    DataLoader(stoker.cache(files), num_workers="auto")
    loader.num_workers = 2

    with DataLoader(files, schedule="dynamic", on_error="skip", exclude=["database"]) as other:
        state: dict[str, Any] = other.state_dict()
        other.load_state_dict(state)
        print(other.stats().waiting_share + 1.0)
    with stoker.patch(num_workers="auto"):
        stoker.warm()

    # Strict mode reports an ignore that is not needed, so these must be errors.
    DataLoader(files, num_workers="many")  # type: ignore[arg-type]
    DataLoader(files, schedule="fast")  # type: ignore[arg-type]
    DataLoader(files, thread=2)  # type: ignore[call-arg]
"""


def test_typical_code_passes_and_mistakes_do_not(tmp_path):
    program = tmp_path / "train.py"
    program.write_text(textwrap.dedent(PROGRAM))
    # From the project's root, where the cache of `make lint` spares it reading torch again.
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", str(program)],
        cwd=Path(stoker.__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
