"""The relational graph convolution, on dicts of node and edge types."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.inits import zeros
from torch_geometric.typing import EdgeType, Metadata, NodeType

from pyg_hetero_ext.checks import check_edge_weight, check_float, check_shape
from pyg_hetero_ext.engine.batches import Batches, Relation, SelfTerm
from pyg_hetero_ext.engine.edges import Edges, edge_argument
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.engine.terms import LinearTerm
from pyg_hetero_ext.graph.features import densify
from pyg_hetero_ext.graph.formats import read_adjacency
from pyg_hetero_ext.graph.plan import plan_each
from pyg_hetero_ext.nn import schema
from pyg_hetero_ext.nn.base import Routing
from pyg_hetero_ext.nn.blocks import destinations, hop_of, kept_rows, whole_symmetric
from pyg_hetero_ext.nn.keys import type_keys
from pyg_hetero_ext.nn.lazy import (
    LazyModule,
    LazyParameterDict,
    is_lazy,
    materialise,
    new_parameter,
    reset_glorot,
)
from pyg_hetero_ext.nn.masks import EdgeMasks
from pyg_hetero_ext.nn.relational import RelationalConv


class HeteroRGCNConv(RelationalConv, LazyModule):
    """``RGCNConv`` with a relation per edge type, and a root weight and bias per node type.

    Args:
        in_channels: the input width, or a dict of widths by node type; -1 infers it.
        out_channels: the output width of every node type.
        metadata: the node types and the edge types.
        num_bases, num_blocks, aggr, root_weight, bias, norm: as for ``RGCNConv``. Bases and blocks
            need all source types to have one width.
        targets: the node types wanted. Work and parameters that only serve others are left out.
    """

    basis: Any

    def __init__(
        self,
        in_channels: int | Mapping[NodeType, int],
        out_channels: int,
        metadata: Metadata,
        num_bases: int | None = None,
        num_blocks: int | None = None,
        aggr: Any = "mean",
        root_weight: bool = True,
        bias: bool = True,
        *,
        norm: str | None = None,
        targets: schema.Targets = None,
    ) -> None:
        super().__init__(out_channels, num_bases, num_blocks, aggr, norm)
        node_types, edge_types = schema.read_metadata(metadata)
        self.in_channels, self.metadata = in_channels, (node_types, edge_types)
        self.targets = schema.read_targets(targets, node_types)
        self.edge_types = [kind for kind in edge_types if kind[2] in self.targets]
        self._node_keys, self._edge_keys = type_keys(node_types), type_keys(edge_types)
        widths = schema.read_channels(in_channels, node_types)
        sources = [kind[0] for kind in self.edge_types]
        schema.require_channels(widths, [*sources, *self.targets])
        known = self._common_width({kind: widths[kind] for kind in sources if widths[kind] > 0})

        self.weight, self.comp = LazyParameterDict(), LazyParameterDict()
        self.root, self.bias = LazyParameterDict(), LazyParameterDict()
        has_bases = num_bases is not None and len(sources) > 0
        self.register_parameter(
            "basis", new_parameter(num_bases or 0, known, out_channels) if has_bases else None
        )
        for kind in self.edge_types:
            if num_bases is None:
                self.weight[self._edge_keys[kind]] = new_parameter(
                    *self.matrix_shape(widths[kind[0]])
                )
            else:
                self.comp[self._edge_keys[kind]] = new_parameter(num_bases)
        for kind in self.targets:
            if root_weight:
                self.root[self._node_keys[kind]] = new_parameter(widths[kind], out_channels)
            if bias:
                self.bias[self._node_keys[kind]] = new_parameter(out_channels)
        self.masks = EdgeMasks(edge_types)
        pruned = [
            f"{name}.{key}"
            for name in ("weight", "comp")
            for kind, key in self._edge_keys.items()
            if kind[2] not in self.targets
        ]
        pruned += [
            f"{name}.{key}"
            for name in ("root", "bias")
            for kind, key in self._node_keys.items()
            if kind not in self.targets
        ]
        schema.ignore_on_load(self, pruned + ["basis"] * (num_bases is not None and not has_bases))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        reset_glorot(self.basis, *self.weight.values(), *self.root.values())
        for row in self.comp.values():  # Glorot's bound for the whole [relations, bases] matrix.
            bound = (6 / (len(self.metadata[1]) + row.numel())) ** 0.5
            torch.nn.init.uniform_(row, -bound, bound)
        zeros(self.bias)

    plan = staticmethod(plan_each)

    def forward(
        self,
        x_dict: Mapping[NodeType, Tensor],
        edge_index_dict: Mapping[EdgeType, Any],
        edge_weight_dict: Mapping[EdgeType, Tensor] | None = None,
    ) -> dict[NodeType, Tensor]:
        """The new features of the targets in ``x_dict``. An absent edge type counts as empty.

        The values of a sparse adjacency are its edge weights, unless those are given.
        """
        hop = hop_of(edge_index_dict)
        own = None if hop is None else destinations("x_dict", x_dict, hop.rows)
        given = (x_dict, own, edge_index_dict, edge_weight_dict or {})
        return self.masks.tie(self._schedule.run(self, self._convolve, given), x_dict)

    def _convolve(
        self,
        tape: Tape,
        x_dict: Mapping[NodeType, Tensor],
        own: Mapping[NodeType, Tensor] | None,
        edge_index_dict: Mapping[EdgeType, Any],
        edge_weight_dict: Mapping[EdgeType, Tensor],
    ) -> dict[NodeType, Tensor]:
        """``own`` has the destinations' features, if those are only some of the rows."""
        own = x_dict if own is None else own
        schema.check_edge_types(
            "edge_index_dict", edge_index_dict, self._edge_keys, self.edge_types
        )
        edge_types = [
            kind
            for kind in self.edge_types
            if kind in edge_index_dict or (kind[0] in x_dict and kind[2] in own)
        ]
        outputs = [kind for kind in self.targets if kind in own]
        like = [self.basis, *self.weight.values(), *self.root.values(), *self.bias.values()]
        like = [parameter for parameter in like if parameter is not None]
        for kind in dict.fromkeys([*outputs, *[end for k in edge_types for end in (k[0], k[2])]]):
            x = schema.features_of(x_dict, kind)
            check_float(("x_dict", kind), x, like[0] if like else x)
            check_shape(("x_dict", kind), x, "nodes", "features")

        norm = None if self.masks.is_active() else self.fused_norm(HeteroRGCNConv)
        edge_weight_dict, whole = self._edge_weights(edge_index_dict, edge_weight_dict, x_dict)
        scaling = "sum" if whole or norm is None else norm
        if whole and norm is not None:
            edge_weight_dict = {k: c * edge_weight_dict.get(k, 1) for k, c in whole.items()}
        given = (edge_types, x_dict, own, edge_index_dict, edge_weight_dict, scaling)
        relations = self._relations(*given)
        selves = []
        for kind in outputs:
            x, key = own[kind], self._node_keys[kind]
            root, bias = self.root.get(key), self.bias.get(key)
            if root is not None:
                materialise(root, x.size(1), self.out_channels)
            selves.append(SelfTerm(kind, ("x_dict", kind), x, self.out_channels, root, bias))
        parts = list(Batches(tape, [] if norm is None else relations, selves).run().items())
        if norm is None:
            parts += self._propagate(relations, bool(edge_weight_dict), whole)
        sums: dict[Any, Tensor] = {}
        for (kind, _), part in parts:
            sums[kind] = sums[kind] + part if kind in sums else part
        return {kind: sums[kind] for kind in outputs}

    def _common_width(self, widths: dict[NodeType, int]) -> int:
        if (self.num_bases or self.num_blocks) and len(set(widths.values())) > 1:
            option = "num_bases" if self.num_bases else "num_blocks"
            raise ValueError(
                f"{option} needs source types of one width, got {widths}; "
                "a NodeEncoder in front gives them one"
            )
        return max([-1, *widths.values()])

    def _weights(
        self, edge_types: list[EdgeType], x_dict: Mapping[NodeType, Tensor]
    ) -> list[Tensor]:
        width = self._common_width({kind[0]: x_dict[kind[0]].size(1) for kind in edge_types})
        if self.num_bases is not None and edge_types:
            materialise(self.basis, self.num_bases, width, self.out_channels)
            mixed: dict[EdgeType, Tensor] = {}
            # Each destination type apart, so that one that the loss ignores gets no gradients.
            for target in dict.fromkeys([kind[2] for kind in edge_types]):
                kinds = [kind for kind in edge_types if kind[2] == target]
                comp = torch.stack([self.comp[self._edge_keys[kind]] for kind in kinds])
                matrices = (comp @ self.basis.flatten(1)).view(-1, *self.basis.shape[1:])
                mixed.update(dict(zip(kinds, matrices.unbind())))
            return [mixed[kind] for kind in edge_types]
        weights = [self.weight[self._edge_keys[kind]] for kind in edge_types]
        for kind, weight in zip(edge_types, weights, strict=True):
            if is_lazy(weight):
                materialise(weight, *self.matrix_shape(x_dict[kind[0]].size(1)))
        return weights

    def _edge_weights(
        self, edges: Mapping[EdgeType, Any], weights: Mapping[EdgeType, Tensor], x_dict: Any
    ) -> tuple[Mapping[EdgeType, Tensor], dict[EdgeType, Tensor]]:
        """The weights of these edges; and under a layer plan, the coefficients of ``"sym"``."""
        is_block = hop_of(edges) is not None
        for kind in weights:
            if kind not in (self._edge_keys if is_block else edges):
                raise ValueError(f"edge_weight_dict has {kind!r}, which edge_index_dict lacks")
        if not is_block:
            return weights, {}
        kinds = [kind for kind in self.edge_types if kind in edges]
        kept = {
            k: kept_rows(("edge_weight_dict", k), weights[k], edges[k])
            for k in kinds
            if k in weights
        }
        if self.norm != "sym":
            return kept, {}
        return kept, {
            k: whole_symmetric(edges[k], weights.get(k), x_dict[k[0]].dtype) for k in kinds
        }

    def _relations(
        self,
        edge_types: list[EdgeType],
        x_dict: Mapping[NodeType, Tensor],
        own: Mapping[NodeType, Tensor],
        edge_index_dict: Mapping[EdgeType, Any],
        edge_weight_dict: Mapping[EdgeType, Tensor],
        norm: str,
    ) -> list[Relation]:
        relations = []
        for kind, weight in zip(edge_types, self._weights(edge_types, x_dict), strict=True):
            x_src, x_dst = x_dict[kind[0]], own[kind[2]]
            check_shape(
                ("x_dict", kind[0]), x_src, "nodes", weight.size(-2) * (self.num_blocks or 1)
            )
            edges = (
                edge_index_dict[kind] if kind in edge_index_dict else schema.no_edges(x_src.device)
            )
            adjacency = read_adjacency(edge_argument(kind), edges, x_src.device)
            edge_weight = edge_weight_dict.get(kind, adjacency.values)
            if edge_weight is not None:
                check_edge_weight(
                    ("edge_weight_dict", kind), edge_weight, adjacency.num_edges(), x_src.device
                )
            term = LinearTerm(x_src, x_dst, adjacency, weight, norm, edge_weight)
            relations.append(Relation(kind, kind[2], term))
        return relations

    def _propagate(
        self, relations: list[Relation], weighted: bool, whole: dict[EdgeType, Tensor]
    ) -> list[tuple[Any, Tensor]]:
        """One ``propagate`` for each edge type. If any has edge weights, all get some."""
        shares = self._node_shares(relations) if self.norm == "node" and relations else {}
        norm, parts = "sym" if self.norm == "sym" else None, []
        for kind, group, term in relations:
            edges = Edges(symmetric=whole.get(kind))
            count, edge_weight = term.edge_index.num_edges(), term.edge_weight
            edges.add(edge_argument(kind), term.edge_index, term.x_src, term.x_dst)
            if weighted and edge_weight is None:
                edge_weight = term.weight.new_ones(count)
            mask = self.masks.scale(kind, count, term.weight)
            scale = self.message_scale(
                edges, term.weight, norm, edge_weight, mask, shares.get(kind)
            )
            number = torch.full((count,), self.metadata[1].index(kind), device=term.x_src.device)
            out = self.propagate_slots(
                edges,
                (densify(term.x_src), densify(term.x_dst) if "x_i" in self._user_args else None),
                lambda _, weight=term.weight: weight.unsqueeze(0),  # type: ignore[misc]
                Routing(scale, {"edge_type": number}),
                edge_weight=edge_weight,
            )
            parts.append(((group, kind), out))
        return parts

    def _node_shares(self, relations: list[Relation]) -> dict[EdgeType, Tensor]:
        """For each edge, one over its destination's in-degree over all edge types."""
        edges = Edges()
        for kind, _, term in relations:
            edges.add(edge_argument(kind), term.edge_index, term.x_src, term.x_dst)
        groups = tuple([self.targets.index(kind[2]) for kind, _, _ in relations])
        shares = edges.coefficients("node", relations[0].term.weight.dtype, groups=groups)
        parts = shares.split([term.edge_index.num_edges() for _, _, term in relations])
        return {relation.edge_type: part for relation, part in zip(relations, parts)}

    def __repr__(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, num_relations={len(self.edge_types)}"
        return f"{type(self).__name__}({sizes})"
