"""Reading a saved ``HeteroData`` without running any code from the file."""

from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals
from torch_geometric.data import HeteroData
from torch_geometric.data.storage import BaseStorage, EdgeStorage, NodeStorage

_STORES = {f"{c.__module__}.{c.__name__}": c for c in (BaseStorage, NodeStorage, EdgeStorage)}


class Unread:
    """Takes the place of an object that cannot be built safely, such as a NumPy array."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def load_graph(path: str | Path) -> HeteroData:
    """What ``torch.save(data, path)`` or ``torch.save(data.to_dict(), path)`` wrote, on the CPU."""
    foreign: list[str] = []
    with open(path, "rb") as file:
        try:
            foreign = get_unsafe_globals_in_checkpoint(file)
            file.seek(0)
            with safe_globals([(_STORES.get(name, Unread), name) for name in foreign]):
                saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            found = ", ".join(sorted(set(foreign) - set(_STORES)))
            cause = f"holds {found}" if found else "is damaged, or is not from a plain torch.save"
            raise ValueError(
                f"{path} cannot be read with weights_only=True: it {cause}. Keep only tensors, "
                "numbers, strings and lists in the graph, and write it with torch.save(data, path)"
            ) from error
    if isinstance(saved, dict) and saved and all(map(_is_store, saved.items())):
        saved = HeteroData.from_dict(saved)
    if not isinstance(saved, HeteroData):
        raise ValueError(
            f"{path} holds neither a HeteroData nor its to_dict(), but an object of the type "
            f"{type(saved).__name__}. Save one graph; to_heterogeneous() converts a Data"
        )
    return saved


def _is_store(item: tuple[Any, Any]) -> bool:
    kind, store = item
    is_type = isinstance(kind, str) or (isinstance(kind, tuple) and len(kind) == 3)
    return is_type and isinstance(store, dict) and all(isinstance(key, str) for key in store)
