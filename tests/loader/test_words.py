"""Checks that the source keeps to plain words: unique class names and complete docstrings."""

import ast
import collections
import pathlib

import pytest

import stoker

SOURCE = pathlib.Path(stoker.__file__).parent
PLATFORM_PAIRS = [
    ["system/pipes.py", "system/sockets.py"],
    ["system/posix_locks.py", "system/windows_locks.py"],
]
"""Modules that implement one interface for different platforms, and so share class names."""

PRONOUNS = "It Its They Their Them This That These Those One Ours Whoever Whatever Whichever"
PREPOSITIONS = (
    "About After Around As At Before Between By During For From In Inside Into Of On Over Then "
    "Through To Under Until With Within Without"
)
VAGUE_OPENINGS = {*PRONOUNS.split(), *PREPOSITIONS.split()}


@pytest.fixture(scope="module")
def modules():
    paths = sorted(SOURCE.rglob("*.py"))
    return {x.relative_to(SOURCE).as_posix(): ast.parse(x.read_bytes()) for x in paths}


def docstrings(tree):
    """Yield the line and text of each docstring, including those of constants and attributes."""
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Constant(str(text))):
                yield node.lineno, text


def opens_vaguely(text):
    return text.split()[0].rstrip(",.:").removesuffix("'s") in VAGUE_OPENINGS


def test_no_class_name_is_defined_twice(modules):
    files = collections.defaultdict(list)
    for path, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(path)
    assert files["DataLoader"] == ["loader.py"]
    repeated = {name: paths for name, paths in files.items() if len(paths) > 1}
    assert {name: paths for name, paths in repeated.items() if paths not in PLATFORM_PAIRS} == {}


def test_no_docstring_opens_with_a_pronoun_or_a_preposition(modules):
    vague = [
        f"{path}:{line}: {text.splitlines()[0]}"
        for path, tree in modules.items()
        for line, text in docstrings(tree)
        if opens_vaguely(text)
    ]
    assert vague == []


def test_the_check_finds_vague_docstrings_of_every_kind():
    tree = ast.parse(
        '"""For a worker."""\n'
        "LIMIT = 1\n"
        '"""Its size."""\n'
        "def first():\n"
        '    """One epoch\'s."""\n'
        "def second():\n"
        '    """Iterate over one epoch."""\n'
    )
    assert sorted(line for line, text in docstrings(tree) if opens_vaguely(text)) == [1, 3, 5]
