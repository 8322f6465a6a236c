"""The architecture's rules that the import contract cannot state."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
from compiling import dataset_of
from tracing import SOURCE, files_of_a_batch, files_of_a_compiled_batch

TREES = {
    path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text())
    for path in Path(SOURCE).rglob("*.py")
}
SYSTEM_MODULES = {
    "faulthandler",
    "fcntl",
    "mmap",
    "psutil",
    "resource",
    "select",
    "signal",
    "socket",
}
SYSTEM_CALLS = {"fork", "kill", "waitpid", "dup", "dup2", "pipe", "pread", "pwrite", "execve"}


def files_with(is_wanted):
    return {name for name, tree in TREES.items() if any(map(is_wanted, ast.walk(tree)))}


@pytest.mark.parametrize(("workers", "most"), [(0, 6), (1, 18)])
def test_a_batch_runs_code_in_few_files(workers, most):
    files = files_of_a_batch(workers)
    assert "fetch/map_style.py" in files
    assert len(files) <= most, sorted(files)


@pytest.mark.parametrize(
    "body",
    [
        "torch.tensor(self.x[i, 1:], dtype=torch.float32), int(self.x[i, 0])",
        "row = self.t[i].float() / 255\nreturn row.flip(0) if torch.rand(1) < 0.5 else row",
        "{'window': self.x[i : i + 4].astype(np.int64), 'sorted': np.sort(self.x[i])}",
    ],
)
def test_a_compiled_batch_runs_code_in_few_files(body):
    dataset = dataset_of(body, 320, x=np.ones((330, 3)), t=torch.ones(320, 3))
    files = files_of_a_compiled_batch(dataset)
    assert "compiler/batch/kernels.py" in files
    assert len(files) <= 15, sorted(files)


def calls_the_system(node):
    match node:
        case ast.Import(names):
            return any(alias.name in SYSTEM_MODULES for alias in names)
        case ast.ImportFrom(module):
            return module in SYSTEM_MODULES
        case ast.Attribute(ast.Name("os"), name):
            return name in SYSTEM_CALLS
        case ast.Constant(str(text)):
            return text.startswith(("/proc/", "/sys/"))
    return False


def test_only_one_folder_calls_the_system():
    # The journal starts before the user's script, so it may import nothing of stoker or torch.
    files = {*files_with(calls_the_system)} - {"doctor/boot/stoker_journal.py"}
    assert {name.partition("/")[0] for name in files} == {"system"}


@pytest.mark.parametrize(
    ("part", "writers"),
    [
        ("metrics", ()),
        ("resources", ("pools/__init__.py",)),
        ("checkpoint", ("engine/iterator.py",)),
        ("profile", ("engine/executors/",)),
    ],
)
def test_each_part_of_the_context_has_one_writer(part, writers):
    def assigns_to_it(node):
        is_store = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        return is_store and ast.unparse(node.value).rpartition(".")[2].lstrip("_") == part

    found = files_with(assigns_to_it)
    assert bool(found) == bool(writers)
    assert [name for name in found if not name.startswith(writers)] == []
