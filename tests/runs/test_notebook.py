from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_example_notebook_runs(tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(Path(__file__).parents[2] / "examples/quickstart.ipynb", as_version=4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]
    tables = [data["text/html"] for data in shown if "text/html" in data]
    assert "180 images, 3 domains, 4 classes" in tables[0] and "<td>holdout</td>" in tables[1]
