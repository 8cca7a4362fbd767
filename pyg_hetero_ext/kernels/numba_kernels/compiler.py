"""Compiling a function of pointers and integers, through a cache on disk.

Numba chooses the folder and serialises the code. The files are ours, since Numba's own watch only a
function's module, have no checksum, and share an index in which processes can mix variants up.
"""

import functools
import pickle
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core import serialize, types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

from pyg_hetero_ext import policy
from pyg_hetero_ext.kernels import jobs
from pyg_hetero_ext.kernels.numba_kernels.simd import TARGET

_MODULES = sorted(Path(__file__).parent.glob("*.py"))
# Versions that share a folder must not keep removing each other's files.
_KEEP_UNUSED_SECONDS = 24 * 3600


def _fingerprint() -> str:
    """Of all that goes into the code, compiled-in constants too, except the types and processor."""
    files = [*_MODULES, Path(policy.__file__), Path(jobs.__file__)]
    tools = f"{numba.__version__} {sys.implementation.cache_tag}".encode()
    return f"{zlib.crc32(b''.join(map(Path.read_bytes, files)) + tools):08x}"


_VERSION = _fingerprint()


class _CacheFile:
    """One variant's code. The checksum in zlib's format turns any damage into a miss.

    That holds for a file that another process is writing or removing too, so nothing needs a lock.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def load(self, _: Any) -> Any:
        try:
            stored = zlib.decompress(self.path.read_bytes())
        except (OSError, zlib.error):
            return None
        with suppress(OSError):
            self.path.touch()
        return pickle.loads(stored)

    def save(self, _: Any, code: Any) -> None:
        with suppress(OSError):  # A full disk only costs the next process its time.
            self.path.write_bytes(zlib.compress(serialize.dumps(code), 1))


@functools.cache
def _remove_old_variants(folder: Path) -> None:
    modules, limit = {file.stem for file in _MODULES}, time.time() - _KEEP_UNUSED_SECONDS
    for file in folder.glob("*.nb[ciz]"):
        if file.name.partition(".")[0] in modules and _VERSION not in file.name:
            with suppress(OSError):  # Another process was first, or the file is another user's.
                if file.stat().st_mtime < limit:
                    file.unlink()


def c_function(function: Any, *arguments: Any) -> Any:
    # The name also becomes the code's symbol, which must differ between variants.
    variant = zlib.crc32(repr((arguments, TARGET)).encode())
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{_VERSION}_{variant:08x}"
    compiled = CFunc(named, (arguments, types.void), locals={}, options={"error_model": "numpy"})
    with suppress(RuntimeError, OSError):  # No folder for the cache can be written.
        cache = FunctionCache(named)
        folder, module = Path(cache.cache_path), Path(function.__code__.co_filename).stem
        _remove_old_variants(folder)
        cache._cache_file = _CacheFile(folder / f"{module}.{named.__qualname__}.nbz")
        compiled._cache = cache
    compiled.compile()
    return compiled
