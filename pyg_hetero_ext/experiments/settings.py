"""What a checkpoint records of its run, so that no other run takes it for its own."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.experiments.recipes import Recipe

# Files from before these keys come from runs with these values.
_IMPLIED = {"split": None, "label_kind": "single"}
_DIGESTS = {"graph": "other nodes, features or edges", "labels": "other labels or masks"}


def _digest(items: Iterable[tuple[Any, Any]]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(items, key=lambda item: repr(item[0])):
        if isinstance(value, Tensor):
            digest.update(repr((name, list(value.shape))).encode())
            flat = value.detach().cpu().to_dense().contiguous().view(-1)
            digest.update(flat.view(torch.uint8).numpy().data if flat.numel() else b"")
        else:
            digest.update(repr((name, value)).encode())
    return digest.hexdigest()


def model_settings(recipe: Recipe) -> dict[str, Any]:
    """What the weights belong to."""
    task = recipe.source or recipe.task
    inputs = [
        ((kind, key), store[key])
        for kind, store in (*task.data.node_items(), *task.data.edge_items())
        for key in ("x", "num_nodes", "edge_index", "edge_weight", "edge_type")
        if key in store
    ]
    return {
        "dataset": task.name,
        "model": recipe.name,
        "options": recipe.options,
        "target": task.target,
        "label_kind": task.labels().kind,
        "metapaths": [[tuple(step) for step in path] for path in task.metapaths],
        "add_reverse_edges": task.add_reverse_edges,
        "graph": _digest(inputs),
    }


def run_settings(recipe: Recipe, seed: int, sampling: Any) -> dict[str, Any]:
    """Those, and all else that decides how training goes on."""
    task, y = recipe.task, recipe.task.labels().y
    shares = task.split
    return {
        **model_settings(recipe),
        "seed": seed,
        "sampling": sampling,
        "split": None if shares is None else tuple(map(float, shares)),
        "labels": _digest([("y", y.nan_to_num(torch.inf)), *task.masks().items()]),
    }


def check_same_run(path: Path, saved: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Compares the keys that both have, as older files have fewer."""
    changed = {
        key: value
        for key, value in {**_IMPLIED, **saved}.items()
        if key in settings and settings[key] != value
    }
    if "graph" in saved and "graph" not in changed:  # Its file may have been renamed.
        changed.pop("dataset", None)
    if changed:
        found = ", ".join(_DIGESTS.get(key, f"{key}={value!r}") for key, value in changed.items())
        raise ValueError(f"{path} belongs to another run, with {found}; it was left as it is")
