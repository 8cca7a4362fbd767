"""A user's graph, checked and brought into the one form that the models and the sampler read."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.typing import EdgeType, NodeType

from pyg_hetero_ext.checks import INDEX_DTYPES
from pyg_hetero_ext.experiments.datasets import is_entity_graph
from pyg_hetero_ext.experiments.task import Task, read_tensor

log = logging.getLogger(__name__)


def prepared(task: Task) -> Task:
    """The task on a new graph, with only what training reads. It shares unchanged tensors."""
    given, data = task.data, HeteroData()
    labels, masks = task.labels(), task.masks()
    edges = {kind: _edge_index(kind, store) for kind, store in given.edge_items() if len(store)}
    stores = dict(given.node_items())
    ends = [end for src, _, dst in edges for end in (src, dst)]
    if task.target not in ends:
        raise ValueError(
            f"No edge type touches the target {task.target!r}; the graph has {list(edges)}"
        )
    for kind in dict.fromkeys([*stores, *ends]):
        store = stores.get(kind, {})
        if kind in ends or "x" in store or "num_nodes" in store:  # Not one left by a misspelling.
            rows = len(labels.y) if kind == task.target else None
            data[kind].update(_nodes(kind, store, rows, edges))
    target = data[task.target]
    target.y = read_tensor("y", given[task.target].y)
    target.update({f"{part}_mask": mask for part, mask in masks.items()})
    for kind, index in edges.items():
        _check_ends(kind, index, data)
        data[kind].edge_index = index
        if "edge_weight" in given[kind]:
            data[kind].edge_weight = _edge_weight(kind, given[kind].edge_weight, index.size(1))
        if is_entity_graph(task):
            data[kind].edge_type = given[kind].edge_type
        elif unread := [key for key in ("edge_attr", "edge_type") if key in given[kind]]:
            log.warning("The models do not read the %s of %s.", " or ".join(unread), kind)
    if task.add_reverse_edges:
        _add_reverse_edges(data)
    if all(dst != task.target for _, _, dst in data.edge_types):
        raise ValueError(f"No edge type leads to the target {task.target!r}: allow reverse edges")
    return replace(task, data=data)


def _finite(name: str, values: Tensor) -> Tensor:
    values = values.to(torch.get_default_dtype()).contiguous()
    # The extremes show any NaN or infinity, without a mask as large as the features.
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        rows = (~values.isfinite()).reshape(len(values), -1).any(1).nonzero().view(-1)
        raise ValueError(
            f"{name} is NaN or infinite as {values.dtype} in {len(rows)} rows, first in row "
            f"{int(rows[0])}. Fill those values in, for example with torch.nan_to_num(x, 0, 0, 0)"
        )
    return values


def _nodes(
    kind: NodeType, store: Any, labelled: int | None, edges: dict[EdgeType, Tensor]
) -> dict[str, Any]:
    """Either ``x`` or ``num_nodes``, which the edges show if nothing else does."""
    name, x = f"data[{kind!r}]", None
    counts = {"num_nodes": store.get("num_nodes"), "y": labelled}
    if "x" in store:
        x = read_tensor(f"{name}.x", store["x"])
        if x.dim() not in (1, 2):
            raise ValueError(f"{name}.x must have shape [nodes, features], got {list(x.shape)}")
        x, counts["x"] = x[:, None] if x.dim() == 1 else x, len(x)
    try:
        sizes = {key: int(count) for key, count in counts.items() if count is not None}
    except TypeError as error:
        raise ValueError(f"{name}.num_nodes must be a Python int; convert it with int") from error
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"{name} has different numbers of nodes: {sizes}. Give every node a row, with -1 or "
            "NaN for an unknown label"
        )
    if x is not None and x.size(1):
        return {"x": _finite(f"{name}.x", x)}
    rows = [row for key, index in edges.items() for end, row in zip(key[::2], index) if end == kind]
    seen = (int(row.max()) + 1 for row in rows if row.numel())
    return {"num_nodes": max(sizes.values() or seen, default=0)}


def _edge_index(kind: EdgeType, store: Any) -> Tensor:
    name = f"data[{kind!r}].edge_index"
    if "edge_index" not in store:
        raise ValueError(f"{name} is missing; that edge type has only {list(store)}")
    index = read_tensor(name, store.edge_index)
    if index.dim() != 2 or len(index) != 2:
        raise ValueError(f"{name} must have shape [2, edges], got {list(index.shape)}")
    if index.dtype not in INDEX_DTYPES:
        raise ValueError(f"{name} must hold integers, got {index.dtype}; convert it with .long()")
    return index.long().contiguous()


def _check_ends(kind: EdgeType, index: Tensor, data: HeteroData) -> None:
    for end, ids in zip(kind[::2], index) if index.numel() else ():
        low, high, count = int(ids.min()), int(ids.max()), data[end].num_nodes
        if low < 0 or high >= count:
            raise ValueError(
                f"data[{kind!r}].edge_index names the {end!r} node {low if low < 0 else high}, "
                f"but that type has {count} nodes. Number each type's nodes from 0"
            )


def _edge_weight(kind: EdgeType, value: Any, count: int) -> Tensor:
    name = f"data[{kind!r}].edge_weight"
    weight = read_tensor(name, value)
    if weight.shape not in ((count,), (count, 1)):
        raise ValueError(f"{name} must have shape [{count}], got {list(weight.shape)}")
    return _finite(name, weight.reshape(count))


def _add_reverse_edges(data: HeteroData) -> None:
    """Messages follow the edges, so without these a source would learn nothing from them."""
    joined = {(src, dst) for src, _, dst in data.edge_types}
    for (src, relation, dst), store in data.edge_items():
        if (dst, src) not in joined:
            reverse = (dst, f"rev_{relation}", src)
            data[reverse].update({**store, "edge_index": store.edge_index.flip(0)})
            log.warning("No edges led from %r to %r, so %s was added.", dst, src, reverse)
