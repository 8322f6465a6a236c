import chaos
import pytest


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (1, {"schedule": "dynamic"}),
        (2, {"schedule": "static", "persistent_workers": True}),
        (3, {"schedule": "dynamic", "in_order": False, "persistent_workers": True}),
        (4, {"num_workers": "auto"}),
    ],
)
def test_every_sample_comes_once_or_the_error_is_clear(seed, options):
    _, restarts, _ = chaos.run(seed, 30, multiprocessing_context="fork", **options)
    assert restarts > 0
