"""Each worker reads a SQLite file through a connection of its own.

python examples/per_worker_database.py
"""

import contextlib
import functools
import os
import sqlite3
import tempfile
from pathlib import Path

from torch.utils.data import Dataset

import stoker


def connect(path):
    print(f"Process {os.getpid()} connects\n", end="", flush=True)
    return sqlite3.connect(path)


class Readings(Dataset):
    def __init__(self, path):
        self.database = stoker.per_worker(functools.partial(connect, path))
        (self.size,) = self.database().execute("select count(*) from readings").fetchone()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        query = "select value from readings where rowid = ?"
        return self.database().execute(query, (index + 1,)).fetchone()[0]


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "readings.db"
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("create table readings (value)")
            database.executemany("insert into readings values (?)", zip(range(1000)))
        dataset = Readings(path)
        loader = stoker.DataLoader(dataset, batch_size=50, num_workers=2)
        print(f"The readings add up to {sum(batch.sum() for batch in loader)}")
        dataset.database.close()


if __name__ == "__main__":
    main()
