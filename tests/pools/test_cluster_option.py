"""What `cluster=` says without Ray. The rest is in ray_cluster/, for `make test-ray`."""

import inspect
import sys

import pytest
from support import Calls, run_script

import stoker

WAYS = [lambda **options: stoker.DataLoader(Calls(int), num_workers=2, **options), stoker.patch]


@pytest.mark.parametrize("build", WAYS)
def test_without_ray_the_error_gives_the_install_command(build, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r'pip install ray.*pip install "\.\[ray\]"'):
        build(cluster="ray")


@pytest.mark.parametrize("build", WAYS)
def test_a_bad_value_lists_what_is_allowed(build):
    with pytest.raises(ValueError, match="cluster must be \"ray\" or None, not 'dask'"):
        build(cluster="dask")


def test_it_is_keyword_only():
    option = inspect.signature(stoker.DataLoader).parameters["cluster"]
    assert (option.kind, option.default) == (option.KEYWORD_ONLY, None)


def test_local_workers_import_nothing_for_it(tmp_path):
    source = """
        import sys, stoker
        list(stoker.DataLoader(range(4), num_workers=1))
        print([name for name in sys.modules if name == "ray" or "pools.remote" in name])
    """
    assert run_script(tmp_path, source) == "[]\n"
