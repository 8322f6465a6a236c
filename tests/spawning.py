"""A program that checks, against torch, that each spawned worker is a new process."""

FRESH = """
    import atexit, gzip, os, pathlib, socket, sys, tempfile
    import numpy as np, torch, stoker

    LABEL = pathlib.Path("label").read_text() if os.path.exists("label") else ""
    CONNECTION, _PEER = socket.socketpair()
    CONNECTION.send(str(os.getpid()).encode())
    SEEDED, LOOSE, DRAWN = np.random.default_rng(3), np.random.default_rng(), np.random.rand()
    FILLED = np.zeros(1)
    torch.set_num_threads(2)
    TABLE = torch.ones(2000, 2000).sin()  # starts OpenMP's threads

    class Split:
        cache = {}

        def __init__(self, name, folder):
            self.name, self.folder, self.files = name, folder, []

        def __len__(self):
            return 2

        def __getitem__(self, index):
            path = f"{self.folder}/{index}"
            self.files += [open(path + ".txt", "w"), gzip.open(path + ".gz", "wt")]
            cycle = [open(path + ".log", "w")]
            for file in (*self.files, *cycle):
                file.write(self.name)
                if self.loader is not stoker.DataLoader:
                    file.close()  # under torch, the collector's order decides what is flushed
            sys.kept = cycle, cycle.append(cycle)
            atexit.register(pathlib.Path(path + ".done").write_text, self.name)
            FILLED[0] += 1
            is_own = _PEER.recv(99) == str(os.getpid()).encode()
            same = self.cache.setdefault(0, self.name), LABEL, FILLED[0], SEEDED.random(), is_own
            return [*same, torch.get_num_threads()], [os.getpid(), LOOSE.random(), DRAWN]

    Split.loader = torch.utils.data.DataLoader if sys.argv[1:] else stoker.DataLoader

    if __name__ == "__main__":
        unique = []
        for name in "train", "val", "test":
            pathlib.Path("label").write_text(name)
            with tempfile.TemporaryDirectory() as folder:
                options = dict(num_workers=2, multiprocessing_context="spawn")
                same, own = zip(*Split.loader(Split(name, folder), None, **options))
                files = sorted(pathlib.Path(folder).iterdir())
                written = [x.read_bytes() for x in files]
            written = [gzip.decompress(x) if x[:1] == b"\\x1f" else x for x in written]
            assert written == [name.encode()] * 8, written
            assert same == ([name, name, 1, np.random.default_rng(3).random(), True, 1],) * 2, same
            unique += own
            if sys.argv[1:]:
                break
        assert all(len(set(column)) == len(unique) for column in list(zip(*unique))[1:]), unique
        print(*(pid for pid, _, _ in unique))
"""
