"""A FUSE mount that behaves like one of an object store. Run as a script, it is the server.

It mirrors a folder. Inodes are numbered anew at each mount, and every file has the same time.
"""

import contextlib
import os
import subprocess
import sys

UPLOADED_NS = 1_700_000_000_123_456_789


def serve(source, mountpoint):
    import mfusepy

    class Bucket(mfusepy.Operations):
        use_ns = True

        def init(self, _path):
            print("mounted", flush=True)

        def getattr(self, path, fh=None):
            status = os.lstat(source + path)
            times = dict.fromkeys(("st_mtime", "st_ctime"), UPLOADED_NS)
            return {"st_mode": status.st_mode, "st_size": status.st_size, "st_nlink": 1, **times}

        def open(self, path, flags):
            return os.open(source + path, os.O_RDONLY)

        def read(self, path, size, offset, fh):
            return os.pread(fh, size, offset)

        def release(self, path, fh):
            os.close(fh)
            return 0

    mfusepy.FUSE(Bucket(), mountpoint, foreground=True, ro=True)


@contextlib.contextmanager
def mounted(source, mountpoint):
    """Mount a mirror of `source`, or skip the test where that is not possible."""
    import pytest

    command = [sys.executable, __file__, str(source), str(mountpoint)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            if not server.stdout.readline():
                pytest.skip("needs mfusepy, libfuse and the right to mount")
            yield
        finally:
            server.terminate()  # libfuse then unmounts


if __name__ == "__main__":
    serve(*sys.argv[1:])
