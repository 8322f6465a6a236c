import re

import pytest
from test_examples import run_example


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("share_list.py", r"list: the worker grew by \d\d+ MB.*share: the worker grew by -?\d MB"),
        ("cache_slow_storage.py", "0 hits, 128 misses.*128 hits, 128 misses.*256 hits, 128 misses"),
        ("per_worker_database.py", r"^(Process \d+ connects\n){3}The readings add up to 499500"),
        ("chunked_hdf5.py", r"RandomSampler.*ChunkSampler.* 4\.0 chunks in a batch"),
    ],
)
def test_the_example_shows_what_it_says(name, expected):
    done = run_example(name)
    assert done.returncode == 0, done.stderr
    assert re.search(expected, done.stdout, re.DOTALL), done.stdout
