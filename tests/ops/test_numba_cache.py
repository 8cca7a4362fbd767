"""Compiled kernels on disk: reused, compiled again when damaged, and removed when old."""

import ctypes
import os
import time

import numba
import pytest
from numba.core import types

from pyg_hetero_ext.kernels.numba_kernels import compiler, threads
from pyg_hetero_ext.kernels.numba_kernels.simd import Pointer


@pytest.fixture(autouse=True)
def _own_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def is_reused():
    """Runs the worker on a launch without tasks, as a new process would."""
    compiler._remove_old_variants.cache_clear()
    worker, launch = compiler.c_function(threads._work, Pointer(types.int64)), threads.Launch()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(worker.address)(launch)
    assert launch[:3] == [1, 1, 0]
    return worker.cache_hits == 1


def age(*files):
    for file in files:
        os.utime(file, (time.time() - 25 * 3600,) * 2)


DAMAGE = {
    "empty": lambda _: b"",
    "cut": lambda good: good[: len(good) // 2],
    "last byte lost": lambda good: good[:-1],
    "one bit": lambda good: good[:900] + bytes([good[900] ^ 1]) + good[901:],
    "zeros": lambda good: bytes(len(good)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_once(tmp_path, damage):
    assert not is_reused()
    (file,) = tmp_path.glob("*/*")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [is_reused(), is_reused()] == [False, True]


def test_a_file_that_cannot_be_read_or_written_does_no_harm(tmp_path):
    is_reused()
    (file,) = tmp_path.glob("*/*")
    file.unlink()
    file.mkdir()
    assert not is_reused()


def test_only_unused_files_of_other_versions_are_removed(monkeypatch, tmp_path):
    def stored_with(**settings):
        before = set(tmp_path.glob("*/*"))
        with monkeypatch.context() as patch:
            for name, value in settings.items():
                patch.setattr(compiler, name, value)
            is_reused()
        return set(tmp_path.glob("*/*")) - before

    (old,), (in_use,) = stored_with(_VERSION="0" * 8), stored_with(_VERSION="1" * 8)
    (other_processor,), (own,) = stored_with(TARGET="another"), stored_with()
    indexed, foreign = own.with_name("scan._scan_1f-9.py311.nbi"), own.with_name("a.f-9.py311.nbi")
    indexed.touch()
    foreign.touch()
    age(in_use)
    assert not stored_with(_VERSION="1" * 8)  # Loading a file marks it as used.
    age(old, indexed, foreign, other_processor, own)
    assert is_reused()
    assert set(tmp_path.glob("*/*")) == {in_use, other_processor, own, foreign}
