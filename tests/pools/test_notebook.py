"""In a real Jupyter kernel."""

import textwrap

import pytest
from support import PATIENCE, script_environment

manager = pytest.importorskip("jupyter_client.manager")


class Notebook:
    def __init__(self, kernel, client):
        self.kernel, self.client = kernel, client

    def run(self, cell, on_output=lambda text: None):
        """What the cell printed, or the name of the error that it raised."""
        printed = []

        def collect(message):
            if message["msg_type"] == "stream":
                printed.append(message["content"]["text"])
                on_output(printed[-1])

        reply = self.client.execute_interactive(
            textwrap.dedent(cell), output_hook=collect, timeout=PATIENCE, stop_on_error=False
        )["content"]
        if reply["status"] == "ok":
            return "".join(printed).strip()
        return f"{reply['ename']}: {reply['evalue']}".strip(": ")


@pytest.fixture
def notebook(tmp_path):
    kernel, client = manager.start_new_kernel(
        cwd=str(tmp_path), env=script_environment(PYTHONDONTWRITEBYTECODE="1")
    )
    yield Notebook(kernel, client)
    client.stop_channels()
    kernel.shutdown_kernel()


def test_redefined_classes_and_reloaded_modules(notebook, tmp_path):
    define = """
        class Data:
            def __len__(self): return 2
            def __getitem__(self, i): return Row(helpers.value(i) + {})
    """
    load = """
        rows = stoker.DataLoader(Data(), None, num_workers=2, multiprocessing_context="spawn")
        print([row.x for row in rows if type(row) is Row])
    """
    (tmp_path / "helpers.py").write_text("def value(i): return i")
    notebook.run("import collections, importlib, stoker, helpers")
    notebook.run("Row = collections.namedtuple('Row', 'x')")
    notebook.run(define.format(10))
    assert notebook.run(load) == "[10, 11]"
    notebook.run(define.format(20))
    assert notebook.run(load) == "[20, 21]"
    (tmp_path / "helpers.py").write_text("def value(i): return 100 * i")
    notebook.run("importlib.reload(helpers)")
    assert notebook.run(load) == "[20, 120]"


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_the_loader_works_again_after_an_interrupt(notebook, context):
    notebook.run(f"""
        import multiprocessing, warnings, stoker
        warnings.simplefilter("ignore", DeprecationWarning)
        from support import Calls
        go = multiprocessing.get_context("spawn").Event()
        loader = stoker.DataLoader(
            Calls(lambda i: go.wait() and i, 4), None, num_workers=2, persistent_workers=True,
            multiprocessing_context="{context}",
        )
    """)
    waiting = "batches = iter(loader); print('waiting', end='', flush=True); next(batches)"
    assert (
        notebook.run(waiting, lambda _: notebook.kernel.interrupt_kernel()) == "KeyboardInterrupt"
    )
    assert notebook.run("go.set(); print(list(loader))") == "[0, 1, 2, 3]"


def test_a_class_of_the_notebook_is_compiled(notebook):
    cell = """
        import numpy as np, stoker
        class Data:
            def __len__(self): return 4
            def __getitem__(self, i): return np.float32(i) * 2
        loader = stoker.DataLoader(Data(), 2)
        print(loader.explain().compiled, [batch.tolist() for batch in loader])
    """
    assert notebook.run(cell) == "True [[0.0, 2.0], [4.0, 6.0]]"
