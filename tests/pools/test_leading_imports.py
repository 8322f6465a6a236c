"""Which libraries may be imported before a worker runs the user's code."""

import ast
import importlib
import sys

import pytest

from stoker.pools.process import leading_imports, script

INERT = [
    "SIZE = 224, [1.0] * 3",
    "log = logging.getLogger(__name__)",
    "def f(x=1):\n    random.seed(0)",
    "@dataclass(frozen=True)\nclass A(B):\n    x: int = 1\n    @property\n    def y(self): pass",
    "sys.path.insert(0, os.path.dirname(__file__))",
    "os.environ['STOKER_SET'] = 'yes'",
    "try:\n    import missing_library\nexcept ImportError:\n    missing_library = None",
    "if TYPE_CHECKING:\n    import ast",
]
ACTING = [
    "random.seed(0)",
    "json.loads = print",
    "sys.modules['re'] = None",
    "os.environ['STOKER_SET'] = 'no'",
    "TABLE = {'a': [make()]}",
    "def f(x=make()): pass",
    "@register\ndef f(): pass",
    "class A:\n    x = make()",
    "class A(metaclass=M): pass",
    "for x in y: pass",
    "if FLAG:\n    import ast",
    "try:\n    import missing_library\nexcept ImportError:\n    install()",
]


def found(source, named=()):
    return [one.module for one in leading_imports.find(ast.parse(source).body, named)]


@pytest.mark.parametrize("statement", INERT + ACTING)
def test_only_imports_before_the_first_action_are_made_ahead(statement, monkeypatch):
    monkeypatch.setenv("STOKER_SET", "yes")
    expected = ["json", "re", "torch"] if statement in INERT else ["json"]
    assert found(f"import json\n{statement}\nfrom re import match", ["torch"]) == expected


def test_the_users_modules_are_followed_and_never_imported_ahead(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("import json")
    (tmp_path / "mine/data.py").write_text("from . import tools\nimport re")
    (tmp_path / "mine/tools.py").write_text("import mine.data, numpy.random")
    (tmp_path / "mine/acts.py").write_text("import ast\nlen('')\nimport os")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "mine.data", "mine.acts":
        importlib.import_module(name)
    try:
        assert found("from mine import data\nimport os") == ["json", "numpy.random", "re", "os"]
        assert found("import mine.acts, re", ["torch"]) == ["json", "ast"]
    finally:
        for name in "mine", "mine.data", "mine.tools", "mine.acts":
            del sys.modules[name]


def test_a_worker_has_the_names_from_outside_the_guard(tmp_path):
    source = "import os\nclass A: ...\nif __name__ == '__main__':\n  class B: ...\nelse:\n  C = 1"
    (tmp_path / "train.py").write_text(source)
    assert script._read(str(tmp_path / "train.py"), "").names == {"os", "A", "C"}
