"""Node and edge types: checking them, and leaving out what cannot reach the targets."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.typing import EdgeType, Metadata, NodeType

from pyg_hetero_ext.checks import check_positive

Targets = str | Iterable[NodeType] | None


def read_metadata(metadata: Metadata) -> tuple[list[NodeType], list[EdgeType]]:
    if not isinstance(metadata, Sequence) or len(metadata) != 2:
        raise TypeError(f"metadata must be (node types, edge types), got {metadata!r}")
    node_types = list(dict.fromkeys(metadata[0]))
    for edge_type in metadata[1]:
        if isinstance(edge_type, str) or len(edge_type) != 3:
            raise ValueError(f"metadata: {edge_type!r} is not (source, relation, destination)")
        if edge_type[0] not in node_types or edge_type[2] not in node_types:
            raise ValueError(f"metadata: {edge_type!r} joins a type that is not in {node_types}")
    return node_types, list(dict.fromkeys(tuple(edge_type) for edge_type in metadata[1]))


def read_targets(targets: Targets, node_types: list[NodeType]) -> list[NodeType]:
    if targets is None:
        return node_types
    wanted = [targets] if isinstance(targets, str) else list(targets)
    if not wanted or any(kind not in node_types for kind in wanted):
        raise ValueError(f"targets must name some of the node types {node_types}, got {wanted}")
    return [kind for kind in node_types if kind in wanted]


def read_channels(in_channels: int | Mapping[NodeType, int], node_types: list[NodeType]) -> dict:
    given = (
        in_channels if isinstance(in_channels, Mapping) else dict.fromkeys(node_types, in_channels)
    )
    for kind, width in given.items():
        check_positive(f"in_channels[{kind!r}]", width, lazy=True)
    return dict(given)


def require_channels(widths: Mapping[NodeType, int], needed: Iterable[NodeType]) -> None:
    for kind in needed:
        if kind not in widths:
            raise ValueError(f"in_channels has no width for the node type {kind!r}; -1 infers it")


def layer_targets(metadata: Metadata, targets: Targets, num_layers: int) -> list[list[NodeType]]:
    """The ``targets`` of each layer of a stack whose last layer must give ``targets``."""
    check_positive("num_layers", num_layers)
    node_types, edge_types = read_metadata(metadata)
    layers = [read_targets(targets, node_types)]
    for _ in range(num_layers - 1):
        needed = {*layers[0], *(src for src, _, dst in edge_types if dst in layers[0])}
        layers.insert(0, [kind for kind in node_types if kind in needed])
    return layers


def features_of(x_dict: Mapping[NodeType, Any], kind: NodeType) -> Tensor:
    x = x_dict.get(kind)
    if x is None:
        raise ValueError(
            f"x_dict has no features for the node type {kind!r}: give it some, such as "
            "torch.ones(num_nodes, 1), or put a NodeEncoder first, which learns embeddings"
        )
    return x


def check_edge_types(
    name: str, given: Mapping[Any, Any], known: Collection[EdgeType], needed: Iterable[EdgeType]
) -> None:
    """An unknown key is ignored, unless a needed one is missing too: that suggests a typo."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict keyed by edge type, got {type(given).__name__}")
    absent = [kind for kind in needed if kind not in given]
    unknown = [kind for kind in given if kind not in known] if absent else []
    if unknown:
        raise ValueError(f"{name} lacks {absent} but has the unknown {unknown}. Is one misspelt?")


def no_edges(device: torch.device) -> Tensor:
    return torch.empty(2, 0, dtype=torch.long, device=device)


def ignore_on_load(module: Module, paths: Iterable[str]) -> None:
    """Lets a pruned ``module`` load a full checkpoint, by skipping what lies at ``paths``."""
    if paths := tuple(f"{path}." for path in paths):
        module._register_load_state_dict_pre_hook(partial(_drop, paths))


def _drop(paths: tuple[str, ...], state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in list(state_dict):
        if key.startswith(prefix) and f"{key[len(prefix) :]}.".startswith(paths):
            del state_dict[key]
