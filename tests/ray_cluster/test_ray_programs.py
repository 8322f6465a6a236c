"""Whole programs: one that starts Ray by itself, and those in the manual."""

import re
from pathlib import Path

import pytest
import ray_loopback
from support import run_script

SNIPPETS = re.findall(
    r"(?ms)^```py\n(.*?)^```", (Path(__file__).parents[2] / "docs/ray.md").read_text()
)


def test_a_script_without_a_guard_starts_a_local_cluster(tmp_path):
    source = f"""
        import random, sys
        sys.path.append({str(Path(ray_loopback.__file__).parent)!r})
        import psutil, ray_loopback, stoker, torch
        from support import assert_gone

        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                return Sample(random.random())

        class Sample(float):
            pass

        def build(**options):
            random.seed(1), torch.manual_seed(1)
            return stoker.DataLoader(Noise(), 2, num_workers=1, collate_fn=lambda x: x, **options)

        expected = list(build()), random.random()
        with ray_loopback.confinement():
            import ray
            loader = build(cluster="ray")
            got = list(loader), random.random()
            assert got == expected and type(got[0][0][0]) is Sample and ray.is_initialized()
            batches = iter(loader)
            ray.shutdown()
            try:
                list(batches)
            except RuntimeError as error:
                print(error)
            loader.close()
            assert not ray.is_initialized()
            assert_gone(psutil.Process().children(recursive=True))
    """
    assert "went with its connection to Ray" in run_script(tmp_path, source)


@pytest.mark.parametrize("number", range(len(SNIPPETS)))
def test_the_manuals_snippets_run(tmp_path, nodes, number):
    run_script(tmp_path, SNIPPETS[number], RAY_ADDRESS=nodes.address)
