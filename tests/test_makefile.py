"""What ``make`` says and leaves behind with each version of Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform == "win32" or not shutil.which("make"), reason="needs make and a POSIX shell"
)


def make_test(folder, version):
    """Python reports ``version``, and its ``venv`` only makes the folder."""
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(Path(__file__).parents[1] / name, folder)
    (folder / "sitecustomize.py").write_text(f"import sys; sys.version_info = {version}")
    (folder / "venv.py").write_text("import os, sys; os.mkdir(sys.argv[1])")
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(folder)}
    command = ["make", "test", f"PYTHON={sys.executable}"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_an_old_python_is_named_with_the_cure(tmp_path):
    result = make_test(tmp_path, (3, 9, 6))
    assert result.returncode
    assert f"needs Python 3.10 or later, but {sys.executable} is Python 3.9." in result.stderr
    assert "make test PYTHON=python3.12" in result.stderr
    assert not (tmp_path / ".venv").exists()


def test_the_oldest_supported_python_is_accepted(tmp_path):
    assert "needs Python" not in make_test(tmp_path, (3, 10, 0)).stderr
    assert (tmp_path / ".venv").exists()
