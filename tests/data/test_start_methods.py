"""All the helpers in one program, under each loader and each way to start workers."""

import pytest
from support import run_script

PROGRAM = """
    import collections, multiprocessing, os, sqlite3, sys
    import torch, stoker

    Row = collections.namedtuple("Row", "key padding")

    @stoker.per_worker
    def database():
        return os.getpid(), sqlite3.connect("rows.db")

    @stoker.cache
    def double(value):
        return Row(2 * value, "")

    doubled_by_name = stoker.cache(double, name="made in every process that imports this")

    class Rows(torch.utils.data.Dataset):
        def __init__(self):
            self.rows = stoker.share(Row(key, "x" * 100_000) for key in range(16))
            self.small = stoker.share(range(16))
            self.database, self.double, self.named = database, double, doubled_by_name

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            pid, connection = self.database()
            assert pid == os.getpid()
            assert os.fstat(self.rows._memory.descriptor).st_ino == self.inode
            assert self.rows[index].key == self.small[index]
            value, = connection.execute("select ? + 1", (index,)).fetchone()
            return self.double(value).key + self.named(value).key

    def main(library, method):
        multiprocessing.set_forkserver_preload(["stoker"])
        source = Rows()
        source.inode = os.fstat(source.rows._memory.descriptor).st_ino
        source.database()
        cached = stoker.cache(source, compress="lz4")
        sampler = stoker.ChunkSampler(cached, 4)
        options = {"num_workers": 1 if method == "spawn" else 2, "multiprocessing_context": method}
        loader_class = {"torch": torch.utils.data, "stoker": stoker}[library].DataLoader
        loader = loader_class(cached, 4, sampler=sampler, persistent_workers=True, **options)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            assert sorted(torch.cat(list(loader)).tolist()) == list(range(4, 68, 4))
        assert cached.info()[:3] == (16, 16, 16), cached.info()
        assert double.info()[:3] == (16, 16, 16), double.info()
        assert doubled_by_name.info()[:3] == (0, 16, 16), doubled_by_name.info()
        if (library, method) == ("stoker", "forkserver"):
            cached.clear()
            assert cached.preload(progress=False, **options).info().samples == 16
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("library", ["torch", "stoker"])
def test_workers_use_the_trainers_memory_and_their_own_handles(library, method, tmp_path):
    guarded = PROGRAM + "\n    if __name__ == '__main__':\n        main(*sys.argv[1:])\n"
    run_script(tmp_path, guarded, library, method, TMPDIR=str(tmp_path))
