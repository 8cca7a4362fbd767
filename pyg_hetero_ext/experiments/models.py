"""Reference models. Each takes a ``HeteroData`` and returns the target nodes' outputs.

Given a mini-batch with ``plans``, they compute and return only those of its seed nodes.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, ModuleList
from torch_geometric.data import HeteroData
from torch_geometric.nn import GATConv, Linear, SAGEConv

from pyg_hetero_ext.experiments.datasets import ENTITY_EDGES, is_dblp
from pyg_hetero_ext.experiments.task import Task
from pyg_hetero_ext.nn import HeteroRGCNConv, HGTConv, NodeEncoder, RGCNConv, layer_targets
from pyg_hetero_ext.nn.keys import type_keys

# Larger first values would drown what a short run learns, and let a model memorise its nodes.
_EMBEDDING_STD = 0.01


def _edges_by_layer(data: HeteroData, num_layers: int) -> list[Any]:
    plans = getattr(data, "plans", None)
    if plans is None:
        return [data.edge_index_dict] * num_layers
    if len(plans) != num_layers:
        raise ValueError(f"data.plans is for {len(plans)} layers, but the model has {num_layers}")
    return plans


def _node_ids(data: HeteroData) -> dict[str, Tensor] | None:
    return data.collect("n_id", allow_empty=True) or None


class Features(Module):
    """The graph's ``x_dict``, with learned embeddings for the node types of ``encoder``."""

    def __init__(self, encoder: NodeEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, data: HeteroData) -> dict[str, Tensor]:
        x = data.collect("x", allow_empty=True)
        for kind, learned in self.encoder({}, _node_ids(data)).items():
            x[kind] = torch.cat([x[kind], learned], 1) if kind in x else learned
        return x


def _features(task: Task, embedded: Collection[str] = (), channels: int = 64) -> Features | None:
    """Embeddings for the types without ``x`` and those in ``embedded``, if there are any."""
    bare = HeteroData()
    for kind, store in task.data.node_items():
        if "x" not in store or kind in embedded:
            bare[kind].num_nodes = store.num_nodes
    return Features(_encoder(task, bare, channels)) if bare.node_types else None


def _encoder(task: Task, data: HeteroData, channels: int) -> NodeEncoder:
    encoder = NodeEncoder(data, channels)
    if not is_dblp(task):  # Its recorded results start from torch's standard normal values.
        for table in encoder.embeddings.parameters():
            torch.nn.init.normal_(table, std=_EMBEDDING_STD)
    return encoder


class RGCN(Module):
    """A ``NodeEncoder``, then R-GCN layers with ReLU and dropout, then a linear head."""

    def __init__(
        self,
        task: Task,
        channels: int = 64,
        num_layers: int = 3,
        dropout: float = 0.5,
        **options: Any,
    ) -> None:
        super().__init__()
        metadata = task.data.metadata()
        self.target, self.dropout = task.target, dropout
        self.encoder = _encoder(task, task.data, channels)
        self.convs = ModuleList(
            HeteroRGCNConv(channels, channels, metadata, targets=targets, **options)
            for targets in layer_targets(metadata, task.target, num_layers)
        )
        self.head = Linear(channels, task.num_classes)

    def forward(self, data: HeteroData) -> Tensor:
        x = self.encoder(data.collect("x", allow_empty=True), _node_ids(data))
        weights = data.collect("edge_weight", allow_empty=True)
        for conv, edges in zip(self.convs, _edges_by_layer(data, len(self.convs))):
            x = {kind: h.relu() for kind, h in conv(x, edges, weights).items()}
        return self.head(F.dropout(x[self.target], self.dropout, self.training))


class DiagonalRGCN(Module):
    """Residual R-GCN layers with diagonal weights and no activation, then a linear head.

    ``dropout`` hides all of a node's features at once. The head reads rows of length ``radius``.
    """

    def __init__(
        self,
        task: Task,
        channels: int = 32,
        num_layers: int = 6,
        dropout: float = 0.9,
        radius: float = 6.0,
    ) -> None:
        super().__init__()
        metadata = task.data.metadata()
        self.target, self.dropout, self.radius = task.target, dropout, radius
        self.encoder = _encoder(task, task.data, channels)
        self.convs = ModuleList(
            HeteroRGCNConv(
                channels,
                channels,
                metadata,
                num_blocks=channels,
                root_weight=False,
                bias=False,
                targets=targets,
            )
            for targets in layer_targets(metadata, task.target, num_layers)
        )
        self.head = Linear(channels, task.num_classes)
        # Training starts from plain averages of the embeddings, and adds features as they help.
        for weight in self.convs.parameters():
            torch.nn.init.ones_(weight)
        for weight in self.encoder.lins.parameters():
            torch.nn.init.zeros_(weight)

    def forward(self, data: HeteroData) -> Tensor:
        features = data.collect("x", allow_empty=True)
        x = self.encoder(features, _node_ids(data))
        for kind in features:
            kept = F.dropout(x[kind].new_ones(len(x[kind]), 1), self.dropout, self.training)
            x[kind] = x[kind] * kept
        for conv, edges in zip(self.convs, _edges_by_layer(data, len(self.convs))):
            x = {kind: h + x[kind][: len(h)] for kind, h in conv(x, edges).items()}
        # With the usual eps, rows that start at zero would get a gradient that stalls Adam.
        return self.head(self.radius * F.normalize(x[self.target], eps=1.0))


class HGT(Module):
    """A ``NodeEncoder``, HGT layers and a linear head, with a layer norm and dropout between."""

    def __init__(
        self,
        task: Task,
        channels: int = 64,
        heads: int = 4,
        num_layers: int = 2,
        dropout: float = 0.7,
    ) -> None:
        super().__init__()
        metadata = task.data.metadata()
        self.target, self.dropout = task.target, dropout
        self.encoder = _encoder(task, task.data, channels)
        self.convs = ModuleList(
            HGTConv(channels, channels, metadata, heads, targets=targets)
            for targets in layer_targets(metadata, task.target, num_layers)
        )
        self.head = Linear(channels, task.num_classes)

    def forward(self, data: HeteroData) -> Tensor:
        x = self.encoder(data.collect("x", allow_empty=True), _node_ids(data))
        for conv, edges in zip(self.convs, _edges_by_layer(data, len(self.convs))):
            x = conv({kind: self._normalised(h) for kind, h in x.items()}, edges)
        return self.head(self._normalised(x[self.target]))

    def _normalised(self, h: Tensor) -> Tensor:
        return F.dropout(F.layer_norm(h, h.shape[1:]), self.dropout, self.training)


class EntityRGCN(Module):
    """The R-GCN paper's entity classifier: two layers on nodes without features."""

    def __init__(self, task: Task, channels: int = 16, **options: Any) -> None:
        super().__init__()
        relations = int(task.data[ENTITY_EDGES].edge_type.max()) + 1
        self.first = RGCNConv(task.data.num_nodes, channels, relations, **options)
        self.head = RGCNConv(channels, task.num_classes, relations, **options)

    def forward(self, data: HeteroData) -> Tensor:
        edges = (data[ENTITY_EDGES].edge_index, data[ENTITY_EDGES].edge_type)
        return self.head(self.first(None, *edges).relu(), *edges)


class HAN(Module):
    """One HAN layer and a linear head; ``dropout`` applies to the features before each."""

    def __init__(
        self, task: Task, conv: Any, dropout: float = 0.0, embedded: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.target, self.dropout = task.target, dropout
        self.conv, self.head = conv, Linear(conv.out_channels, task.num_classes)
        self.features = _features(task, embedded)

    def forward(self, data: HeteroData) -> Tensor:
        x = self.features(data) if self.features else data.x_dict
        x = {kind: F.dropout(h, self.dropout, self.training) for kind, h in x.items()}
        z = self.conv(x, _edges_by_layer(data, 1)[0])[self.target]
        return self.head(F.dropout(z, self.dropout, self.training))

    @torch.no_grad()
    def semantic_weights(self, data: HeteroData) -> dict[Any, float]:
        """Each edge type's weight, in evaluation mode."""
        self.eval()
        x, edges = self.features(data) if self.features else data.x_dict, data.edge_index_dict
        _, weights = self.conv(x, edges, return_semantic_attention_weights=True)
        return dict(zip([k for k in edges if k[2] == self.target], weights[self.target].tolist()))


class GAT(Module):
    """The homogeneous model of the usual ``to_hetero`` tutorial."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.conv = GATConv((-1, -1), 64, add_self_loops=False)
        self.head = Linear(64, num_classes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.head(self.conv(x, edge_index).relu())


class SAGE(Module):
    """A homogeneous GraphSAGE, whose layers are ``conv1``, ``conv2`` and so on."""

    def __init__(self, num_classes: int, num_layers: int = 2) -> None:
        super().__init__()
        self.layer_names = [f"conv{at + 1}" for at in range(num_layers)]
        for name in self.layer_names:
            self.add_module(name, SAGEConv((-1, -1), 64))
        self.head = Linear(64, num_classes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for name in self.layer_names:
            x = getattr(self, name)(x, edge_index).relu()
        return self.head(x)


class Converted(Module):
    """``GAT`` or ``SAGE`` after ``convert``, which is some ``to_hetero``."""

    def __init__(
        self, task: Task, model: Module, convert: Callable[..., Module], **options: Any
    ) -> None:
        super().__init__()
        self.target, self.model = task.target, convert(model, task.data.metadata(), **options)
        self.features = _features(task)
        self.head_name = f"head.{type_keys(task.data.node_types)[task.target]}"

    @property
    def head(self) -> Module:
        return self.model.get_submodule(self.head_name)

    def forward(self, data: HeteroData) -> Tensor:
        edges = getattr(data, "plans", None) or data.edge_index_dict
        x = self.features(data) if self.features else data.x_dict
        return self.model(x, edges)[self.target]


@torch.no_grad()
def embed(model: Any, data: HeteroData) -> Tensor:
    """What a reference model's head reads: the target nodes' learned representations."""
    seen: list[Tensor] = []
    with model.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model.eval()(data)
    return seen[0]
