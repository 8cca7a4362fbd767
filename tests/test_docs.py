"""The manual's code, the notebooks and the example all run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_manual_runs(page):
    blocks, names = (
        re.findall(r"```python\n(.*?)```", page.read_text(), re.S),
        {"__name__": __name__},
    )
    for block in blocks:
        if "NeighborLoader" in block and not (WITH_PYG_LIB or WITH_TORCH_SPARSE):
            pytest.skip("needs PyG's sampler")
        exec(compile(block, page.name, "exec"), names)
    assert blocks


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run_on_the_synthetic_graph(path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYG_HETERO_QUICK", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbclient.execute(nbformat.read(path, 4), timeout=300)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")


def test_the_link_prediction_example_learns():
    command = [
        sys.executable,
        "examples/link_prediction.py",
        "--synthetic",
        "--steps",
        "60",
        "--width",
        "20",
    ]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert float(re.search(r"test MRR ([\d.]+)", output)[1]) > 0.15  # Guessing gives 0.03.
