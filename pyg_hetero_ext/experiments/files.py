"""Writing files so that a failure loses nothing."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path


def replace_file(path: Path, pieces: Iterable[bytes | memoryview], what: str) -> None:
    """Replaces ``path``, or leaves it as it was and nothing beside it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        kept = "; the previous one is intact" if os.path.isfile(path) else ""
        raise OSError(
            error.errno, f"Could not write the {what} {path} ({error.strerror or error}){kept}"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def check_output(option: str, path: Path, others: Mapping[str, Path | None]) -> None:
    """``path`` can be written, and is none of the files that ``others`` has by option."""
    for name, other in others.items():
        if other is not None and _is_same_file(path, other):
            raise ValueError(f"{option} {path} would overwrite the file of {name}")
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise ValueError(f"{option} {path} exists, and is not a plain file that can be written")
    folder = path.resolve().parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"{option} {path} cannot be written: {error}") from error


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()
