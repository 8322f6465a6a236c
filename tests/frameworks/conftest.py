import warnings

import pytest


def pytest_collection_modifyitems(items):
    """The frameworks' own warnings are theirs to mend. stoker's still fail a test."""
    for item in items:
        if "frameworks" in item.path.parts[-2:]:
            for action in ("error::stoker.StokerWarning", "ignore"):
                item.add_marker(pytest.mark.filterwarnings(action), append=False)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return (yield)
