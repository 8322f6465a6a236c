"""Each entry's declared effect, against the installed library on the entry's own examples."""

import contextlib
import copy
import importlib
import inspect

import numpy as np
import pytest
import torch
from compiling import dataset_of
from PIL import Image

from stoker.compiler import analysis, examples, registry
from stoker.compiler.batch.columns import same
from stoker.compiler.errors import Mismatch
from stoker.introspect import generators

LIBRARIES = "pandas h5py cv2 requests torchvision.transforms.v2 timm.data"
for library in LIBRARIES.split():
    with contextlib.suppress(ImportError):
        importlib.import_module(library)
registry.load()
OPS = [op for op in registry.OPS.values() if op.examples]


@pytest.fixture
def files(tmp_path):
    names = {"text": "a.txt", "array": "a.npy", "tensor": "a.pt", "image": "a.png"}
    paths = {f"{kind}_file": str(tmp_path / name) for kind, name in names.items()}
    np.savetxt(paths["text_file"], np.eye(3))
    np.save(paths["array_file"], np.eye(3))
    torch.save(torch.eye(3), paths["tensor_file"])
    Image.new("RGB", (4, 4)).save(paths["image_file"])
    return paths


def test_every_installed_librarys_entries_load():
    assert registry.FAILED_LIBRARIES == {}


def test_each_entry_that_runs_the_librarys_function_has_examples():
    """An entry with a `batched` of its own, and an operator, has its tests in `test_rules.py`."""

    def needs_them(op):
        is_looped = op.effect in (registry.PURE, registry.writes_to(0)) and op.batched is None
        is_reader = op.effect and op.effect.reads_file is not None and op.effect.writes_to is None
        return (is_looped or is_reader) and not op.name.startswith("operator ")

    assert [op.name for op in registry.OPS.values() if needs_them(op) and not op.examples] == []


def test_each_effect_holds_on_the_entrys_examples():
    before, faults = generators.states_of(generators.GLOBALS), []
    for op in [copy.copy(op) for op in OPS if op.effect.reads_file is None]:
        try:
            examples.check(op)
        except Mismatch as fault:
            faults.append(str(fault))
    assert faults == []
    assert same(generators.states_of(generators.GLOBALS), before)


def test_no_pure_entry_takes_an_output_by_position():
    def takes_output(op):
        try:
            parameters = [*inspect.signature(op.function).parameters.values()]
        except (TypeError, ValueError):
            return False
        allowed = parameters[: op.max_arguments]
        return any(x.name == "out" and x.kind is not x.KEYWORD_ONLY for x in allowed)

    pure = [op for op in OPS if op.effect in (registry.PURE, registry.UNLOOPED)]
    assert [op.name for op in pure if takes_output(op)] == []


@pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")
def test_each_reader_reads_its_example(files):
    # The frameworks' tests have the files for the other readers.
    for op in (op for op in OPS if op.effect.reads_file is not None and op.examples in files):
        for given, named in examples.calls(op, **files):
            assert given[op.effect.reads_file] in files.values()
            result = op.function(*given, **named)
            assert result is not None
            getattr(result, "close", int)()


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (np.ndarray.sort, "changes an argument"),
        (lambda x: np.random.default_rng().random(), "varying"),
        (np.ravel, "a view"),
        (lambda: None, "none of its examples"),
    ],
)
def test_a_false_entry_is_turned_off(function, fault):
    op = registry.Op("false", function, examples="-x", returns=registry.Returns.NEW)
    with pytest.raises(Mismatch, match=fault):
        examples.check(op)
    assert op.effect is None


@pytest.fixture
def _forgets_new_entries():
    """Remove just the test's own entries, since a library's may be loaded while it runs."""
    yield
    for function in np.fromregex, np.sinc:
        registry.OPS.pop(id(function), None)


@pytest.mark.usefixtures("_forgets_new_entries")
def test_one_entry_teaches_every_question_a_function():
    dataset = dataset_of("np.sinc(np.fromregex(self.names[i]))", names=["a.txt", "b.txt"])
    assert not analysis.hints_of(dataset).reads_files
    registry.define(np, "fromregex", registry.reads_file(0), examples="text_file")
    assert analysis.hints_of(dataset).reads_files
    assert analysis.predict_paths(dataset, 1) == ["b.txt"]
    assert analysis.analyse(dataset).unknown == ["sinc"]
    registry.define(np, "sinc", examples="x")
    summary = analysis.analyse(dataset)
    assert (summary.is_stateless, summary.only_reads) == (True, True)
