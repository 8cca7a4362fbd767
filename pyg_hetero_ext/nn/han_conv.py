"""The heterogeneous graph attention network."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.nn.inits import glorot, reset
from torch_geometric.nn.resolver import activation_resolver
from torch_geometric.typing import EdgeType, Metadata, NodeType, OptTensor
from torch_geometric.utils import softmax

from pyg_hetero_ext.checks import check_positive, check_probability
from pyg_hetero_ext.nn.semantic_attention import check_batch, check_beta, mix, semantic_weights
from pyg_hetero_ext.nn.support import schema
from pyg_hetero_ext.nn.support.base import FusedConv, Routing
from pyg_hetero_ext.nn.support.keys import TypeDict, type_keys
from pyg_hetero_ext.nn.support.lazy import apply_linear, new_parameter
from pyg_hetero_ext.nn.support.masks import EdgeMasks
from pyg_hetero_ext.nn.terms.attention import (
    AttentionBatch,
    AttentionTerm,
    attention_batches,
    repeat_rows,
)
from pyg_hetero_ext.nn.terms.totals import Job, Totals, edge_argument
from pyg_hetero_ext.ops.attention import attend, attention_weights
from pyg_hetero_ext.ops.degree import slot_edges
from pyg_hetero_ext.plan.adjacency import plan_each, read_adjacency


class AttentionWeights(NamedTuple):
    """By edge type: ``node`` is [edges, heads], in the caller's edge order and after dropout;
    ``semantic`` is a number, or [graphs] with ``batch_dict``.
    """

    node: dict[EdgeType, Tensor]
    semantic: dict[EdgeType, Tensor]


class HANConv(FusedConv):
    """HAN (Wang et al., arXiv:1903.07293); a drop-in for PyG's ``HANConv``.

    Per edge type ``p`` and head, ``alpha = softmax over j of LeakyReLU(a_dst . h_i + a_src . h_j)``
    and ``z_i^p = act(sum over j of alpha h_j)``. Semantic attention then merges the ``z^p``.

    Args:
        in_channels: the input width, or a dict of widths by node type; -1 infers it.
        out_channels: the output width, over all heads.
        metadata: the node types and the edge types.
        heads: the number of attention heads.
        negative_slope: of the leaky ReLU.
        dropout: the share of node-level attention weights dropped in training.
        act: the activation: a name, a callable or ``None``. The paper uses ``"elu"``.
        semantic_channels: the width of the semantic attention; ``out_channels`` by default.
        targets: the node types wanted. Work and parameters that only serve others are left out.
        **kwargs: passed to ``MessagePassing``.
    """

    def __init__(
        self,
        in_channels: int | Mapping[NodeType, int],
        out_channels: int,
        metadata: Metadata,
        heads: int = 1,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        *,
        act: str | Callable[[Tensor], Tensor] | None = "relu",
        semantic_channels: int | None = None,
        targets: schema.Targets = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(aggr="add", node_dim=0, **kwargs)
        hidden = out_channels if semantic_channels is None else semantic_channels
        for name, size in (
            ("out_channels", out_channels),
            ("heads", heads),
            ("semantic_channels", hidden),
        ):
            check_positive(name, size)
        check_probability("dropout", dropout)
        if out_channels % heads:
            raise ValueError(
                f"heads={heads} does not divide out_channels={out_channels}, the width of all "
                f"heads together; {out_channels // heads * heads + heads} would do"
            )
        node_types, edge_types = schema.read_metadata(metadata)
        self.in_channels = schema.read_channels(in_channels, node_types)
        self.out_channels, self.metadata, self.heads = out_channels, metadata, heads
        self.negative_slope, self.dropout = negative_slope, dropout
        self.act = torch.nn.Identity() if act is None else activation_resolver(act)
        self.targets = schema.read_targets(targets, node_types)
        self.edge_types = [kind for kind in edge_types if kind[2] in self.targets]
        self._edge_keys, node_keys = (
            type_keys(edge_types),
            type_keys([*node_types, *self.in_channels]),
        )
        needed = {*self.targets, *(kind[0] for kind in self.edge_types)}

        self.k_lin = torch.nn.Linear(out_channels, hidden)
        self.q = new_parameter(1, hidden)
        widths = self.in_channels.items()
        kept = {kind: width for kind, width in widths if targets is None or kind in needed}
        self.proj = TypeDict(
            node_keys, {kind: Linear(width, out_channels) for kind, width in kept.items()}
        )
        self.lin_src, self.lin_dst = torch.nn.ParameterDict(), torch.nn.ParameterDict()
        for kind in self.edge_types:
            for vectors in (self.lin_src, self.lin_dst):
                vectors[self._edge_keys[kind]] = new_parameter(1, heads, out_channels // heads)
        self.masks = EdgeMasks(edge_types)
        pruned = [f"proj.{node_keys[kind]}" for kind in node_types if kind not in needed]
        pruned += [
            f"{name}.{key}"
            for name in ("lin_src", "lin_dst")
            for kind, key in self._edge_keys.items()
            if kind[2] not in self.targets
        ]
        schema.ignore_on_load(self, pruned)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for module in (self.proj, self.k_lin):
            reset(module)
        for vectors in (self.lin_src, self.lin_dst, self.q):
            glorot(vectors)

    plan = staticmethod(plan_each)

    def forward(
        self,
        x_dict: Mapping[NodeType, Tensor],
        edge_index_dict: Mapping[EdgeType, Any],
        return_semantic_attention_weights: bool = False,
        *,
        batch_dict: Mapping[NodeType, Tensor] | None = None,
        semantic_weights_dict: Mapping[Any, Tensor | None] | None = None,
        return_attention_weights: bool = False,
    ) -> Any:
        """The new features by node type; a type without incoming edge types keeps its projection.

        Args:
            x_dict: features by node type, dense or sparse.
            edge_index_dict: adjacencies by edge type. An absent one stays out of the softmax.
            return_semantic_attention_weights: also return, by node type, the weights of its
                incoming edge types in the order of ``edge_index_dict``.
            batch_dict: each node's graph; every graph then gets semantic weights of its own.
            semantic_weights_dict: weights to use in place of computed ones, in either of the
                forms in which they are returned.
            return_attention_weights: also return, last, the ``AttentionWeights``.
        """
        edge_types = self._edge_types_in(edge_index_dict)
        outputs = [kind for kind in x_dict if kind in self.targets]
        hidden = {
            kind: self._project(x_dict, kind)
            for kind in dict.fromkeys(
                [*outputs, *[end for k in edge_types for end in (k[0], k[2])]]
            )
        }
        jobs = [self._job(kind, hidden, edge_index_dict[kind]) for kind in edge_types]
        fused = not (self.masks.is_active() or self.is_customised(HANConv))
        blocks: dict[NodeType, list[Tensor]] = {kind: [] for kind in outputs}
        order: dict[NodeType, list[EdgeType]] = {kind: [] for kind in outputs}
        weights = AttentionWeights({}, {})
        for batch in attention_batches(Totals(), jobs, together=not fused):
            out = (
                attend(batch.graph, batch.values, batch.logits) if fused else self._propagate(batch)
            )
            if getattr(self.act, "inplace", False):
                out = out.clone()
            for block, part in zip(
                batch.destinations, batch.split(self.act(out.flatten(1))), strict=True
            ):
                blocks[block.jobs[0].group].append(
                    part.unflatten(0, (block.num_nodes, len(block.jobs)))
                )
                order[block.jobs[0].group] += [job.key for job in block.jobs]
            if return_attention_weights:
                alpha = attention_weights(batch.graph, batch.logits).to(out.dtype)
                parts = alpha.split([job.num_edges for job in batch.jobs])
                weights.node.update(
                    {job.key: part for job, part in zip(batch.jobs, parts, strict=True)}
                )

        out_dict, by_node_type = {kind: hidden[kind] for kind in outputs}, dict.fromkeys(outputs)
        for kind in [kind for kind in outputs if blocks[kind]]:
            incoming = [edge_type for edge_type in edge_types if edge_type[2] == kind]
            graphs = self._graphs_of(batch_dict, kind, hidden[kind])
            if semantic_weights_dict is None:
                beta = semantic_weights(blocks[kind], self._key, self.q, graphs)
            else:
                beta = _given_weights(
                    semantic_weights_dict, incoming, order[kind], graphs, hidden[kind]
                )
            out_dict[kind] = mix(blocks[kind], beta, graphs)
            if return_semantic_attention_weights or return_attention_weights:
                weights.semantic.update(dict(zip(order[kind], beta.unbind(-1), strict=True)))
                by_node_type[kind] = torch.stack([weights.semantic[k] for k in incoming], -1)
        extras = [by_node_type] * return_semantic_attention_weights + [
            weights
        ] * return_attention_weights
        out_dict = self.masks.tie(out_dict, x_dict)
        return (out_dict, *extras) if extras else out_dict

    def message(
        self,
        x_j: Tensor,
        alpha_i: Tensor,
        alpha_j: Tensor,
        index: Tensor,
        ptr: OptTensor,
        size_i: int,
    ) -> Tensor:
        """[edges, out_channels], from ``x_j`` [edges, heads, channels] and the logits' terms."""
        logit = F.leaky_relu(alpha_i + alpha_j, self.negative_slope)
        alpha = F.dropout(softmax(logit, index, ptr, size_i), self.dropout, self.training)
        return (alpha.unsqueeze(2).to(x_j.dtype) * x_j).flatten(1)

    def _edge_types_in(self, edge_index_dict: Mapping[EdgeType, Any]) -> list[EdgeType]:
        schema.check_edge_types(
            "edge_index_dict", edge_index_dict, self._edge_keys, self.edge_types
        )
        return [
            kind for kind in edge_index_dict if kind in self._edge_keys and kind[2] in self.targets
        ]

    def _project(self, x_dict: Mapping[NodeType, Tensor], kind: NodeType) -> Tensor:
        x = schema.features_of(x_dict, kind)
        schema.require_channels(self.in_channels, [kind])
        return apply_linear(self.proj[kind], ("x_dict", kind), x)

    def _key(self, z: Tensor) -> Tensor:
        return apply_linear(self.k_lin, "the output of act", z)

    def _job(self, kind: EdgeType, hidden: dict[NodeType, Tensor], edges: Any) -> Job:
        src, dst, key = hidden[kind[0]], hidden[kind[2]], self._edge_keys[kind]
        vectors = (self.lin_src[key], self.lin_dst[key])
        adjacency = read_adjacency(edge_argument(kind), edges, src.device, self.flow)
        dropout = self.dropout if self.training else 0.0
        term = AttentionTerm(
            src, dst, adjacency, None, None, *vectors, self.negative_slope, dropout
        )
        return Job.of(kind, kind[2], term)

    def _propagate(self, batch: AttentionBatch) -> Tensor:
        """All edge types in one call, each with its own copy of its nodes."""
        copies = [
            repeat_rows(block.jobs[0].term.x_dst, len(block.jobs)) for block in batch.destinations
        ]
        x_dst = torch.cat([x.view(-1, *batch.values.shape[1:]) for x in copies])
        edge_index = self.oriented(slot_edges(batch.graph)[0][:2])
        x, alpha = (batch.values, x_dst), (batch.logits.src, batch.logits.dst)
        mask = self.masks.scale({job.key: job.num_edges for job in batch.jobs}, x_dst)
        return self.propagate(edge_index, routing=Routing(mask), x=x, alpha=alpha)

    @staticmethod
    def _graphs_of(
        batch_dict: Mapping[NodeType, Tensor] | None, kind: NodeType, x: Tensor
    ) -> Tensor | None:
        if batch_dict is None:
            return None
        if kind not in batch_dict:
            raise ValueError(f"batch_dict lacks the node type {kind!r}")
        check_batch(("batch_dict", kind), batch_dict[kind], x)
        return batch_dict[kind]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.out_channels}, heads={self.heads})"


def _given_weights(
    given: Mapping[Any, Any],
    incoming: list[EdgeType],
    order: list[EdgeType],
    graphs: Tensor | None,
    x: Tensor,
) -> Tensor:
    """The caller's semantic weights for one node type, in the ``order`` of its blocks."""
    kind = incoming[0][2]
    if given.get(kind) is not None:
        check_beta(("semantic_weights_dict", kind), given[kind], len(incoming), graphs, x)
        given = dict(zip(incoming, given[kind].unbind(-1), strict=True))
    missing = [edge_type for edge_type in order if edge_type not in given]
    if missing:
        raise ValueError(f"semantic_weights_dict has neither {kind!r} nor {missing}")
    beta = torch.stack(
        [torch.as_tensor(given[edge_type], device=x.device) for edge_type in order], -1
    )
    check_beta("semantic_weights_dict", beta, len(order), graphs, x)
    return beta
