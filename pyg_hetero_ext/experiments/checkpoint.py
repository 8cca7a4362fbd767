"""Training checkpoints: written atomically, and read without running any code."""

import os
import zipfile
from pathlib import Path
from typing import Any

import torch

FORMAT = 1


def save(path: Path, settings: dict[str, Any], state: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        torch.save({"format": FORMAT, "settings": settings, "state": state}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load(path: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """The saved state, or ``None`` if there is no file yet."""
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums.
            if archive.testzip() is not None:
                raise ValueError("a checksum is wrong")
        saved = torch.load(path, map_location="cpu", weights_only=True)
        version, saved_settings, state = saved["format"], saved["settings"], saved["state"]
    except Exception as error:
        raise ValueError(
            f"{path} is damaged or is no checkpoint ({type(error).__name__}); it was left as it "
            "is. Move it away to start afresh"
        ) from error
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, but this release reads format {FORMAT}")
    changed = {key: value for key, value in saved_settings.items() if settings.get(key) != value}
    if changed:
        raise ValueError(f"{path} belongs to another run, with {changed}; it was left as it is")
    return state
