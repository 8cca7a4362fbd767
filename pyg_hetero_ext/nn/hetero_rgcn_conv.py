"""The relational graph convolution, on dicts of node and edge types."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.inits import zeros
from torch_geometric.typing import EdgeType, Metadata, NodeType

from pyg_hetero_ext.checks import check_float, check_shape, product_dtype
from pyg_hetero_ext.nn.support import schema
from pyg_hetero_ext.nn.support.base import Routing
from pyg_hetero_ext.nn.support.keys import type_keys
from pyg_hetero_ext.nn.support.lazy import (
    LazyModule,
    LazyParameterDict,
    is_lazy,
    materialise,
    new_parameter,
    reset_glorot,
)
from pyg_hetero_ext.nn.support.masks import EdgeMasks
from pyg_hetero_ext.nn.support.relational import RelationalConv, check_edge_weight
from pyg_hetero_ext.nn.terms.linear import LinearBatch, LinearTerm, add_linear
from pyg_hetero_ext.nn.terms.totals import Job, Totals, edge_argument
from pyg_hetero_ext.ops.degree import edge_coefficients
from pyg_hetero_ext.ops.precision import sum_dtype
from pyg_hetero_ext.ops.project import densify
from pyg_hetero_ext.plan.adjacency import plan_each, read_adjacency
from pyg_hetero_ext.plan.graph import Graph, Options, replaced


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
        schema.check_edge_types(
            "edge_index_dict", edge_index_dict, self._edge_keys, self.edge_types
        )
        edge_types = [
            kind
            for kind in self.edge_types
            if kind in edge_index_dict or (kind[0] in x_dict and kind[2] in x_dict)
        ]
        outputs = [kind for kind in self.targets if kind in x_dict]
        like = [self.basis, *self.weight.values(), *self.root.values(), *self.bias.values()]
        like = [parameter for parameter in like if parameter is not None]
        for kind in dict.fromkeys([*outputs, *[end for k in edge_types for end in (k[0], k[2])]]):
            x = schema.features_of(x_dict, kind)
            check_float(("x_dict", kind), x, like[0] if like else x)
            check_shape(("x_dict", kind), x, "nodes", "features")

        norm = None if self.masks.is_active() else self.fused_norm(HeteroRGCNConv)
        jobs = self._jobs(edge_types, x_dict, edge_index_dict, edge_weight_dict or {}, norm)
        totals = Totals()
        reached = {job.group for job in jobs}
        for kind in outputs:
            x, key = x_dict[kind], self._node_keys[kind]
            root = self.root.get(key)
            if root is not None:
                materialise(root, x.size(1), self.out_channels)
                check_shape(("x_dict", kind), x, "nodes", root.size(0))
            elif kind not in reached:
                totals.add(
                    kind,
                    torch.zeros(
                        x.size(0), self.out_channels, dtype=product_dtype(x), device=x.device
                    ),
                )
            totals.add_self(kind, x, root, self.bias.get(key))
        shares = self._node_shares(jobs) if self.norm == "node" and jobs else None
        if norm is None:
            add_linear(totals, jobs, lambda batch: self._propagate(batch, shares))
        else:
            add_linear(
                totals, jobs if shares is None else [_scaled(job, shares[job.key]) for job in jobs]
            )
        sums = totals.finish()
        return self.masks.tie({kind: sums[kind] for kind in outputs}, x_dict)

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
            comp = torch.stack([self.comp[self._edge_keys[kind]] for kind in edge_types])
            return list((comp @ self.basis.flatten(1)).view(-1, *self.basis.shape[1:]).unbind())
        weights = [self.weight[self._edge_keys[kind]] for kind in edge_types]
        for kind, weight in zip(edge_types, weights, strict=True):
            if is_lazy(weight):
                materialise(weight, *self.matrix_shape(x_dict[kind[0]].size(1)))
        return weights

    def _jobs(
        self,
        edge_types: list[EdgeType],
        x_dict: Mapping[NodeType, Tensor],
        edge_index_dict: Mapping[EdgeType, Any],
        edge_weight_dict: Mapping[EdgeType, Tensor],
        norm: str | None,
    ) -> list[Job]:
        for kind in edge_weight_dict:
            if kind not in edge_index_dict:
                raise ValueError(f"edge_weight_dict has {kind!r}, which edge_index_dict lacks")
        jobs = []
        for kind, weight in zip(edge_types, self._weights(edge_types, x_dict), strict=True):
            x_src, x_dst = x_dict[kind[0]], x_dict[kind[2]]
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
            elif edge_weight_dict and norm is None:
                edge_weight = weight.new_ones(adjacency.num_edges())
            scaling = "sum" if norm in (None, "node") else norm
            term = LinearTerm(x_src, x_dst, adjacency, weight, scaling, edge_weight)
            jobs.append(Job.of(kind, kind[2], term))
        return jobs

    def _node_shares(self, jobs: list[Job]) -> dict[EdgeType, Tensor]:
        """One over the in-degree, per edge. It counts relations that run in other batches too."""
        shares = {}
        for group in dict.fromkeys([job.group for job in jobs]):
            incoming = [job for job in jobs if job.group == group]
            graph = Graph(Options(0, incoming[0].size[1], len(incoming)))
            for job in incoming:
                graph.add(edge_argument(job.key), job.adjacency, job.size)
            weight = incoming[0].term.weight
            ones = weight.new_ones(graph.num_edges(), dtype=sum_dtype(weight.dtype))
            parts = edge_coefficients(graph, "node", ones).split(
                [job.num_edges for job in incoming]
            )
            shares.update({job.key: part for job, part in zip(incoming, parts, strict=True)})
        return shares

    def _propagate(self, batch: LinearBatch, shares: dict[EdgeType, Tensor] | None) -> Tensor:
        scale = self.masks.scale({job.key: job.num_edges for job in batch.jobs}, batch.x)
        if shares is not None:
            share = torch.cat([shares[job.key] for job in batch.jobs])
            scale = share if scale is None else scale * share
        x_dst, ends = None, {job.group: job.term.x_dst for job in batch.jobs}
        if "x_i" in self._user_args:
            widths = {kind: x.size(1) for kind, x in ends.items()}
            if len(set(widths.values())) > 1:
                raise ValueError(
                    f"x_i needs destination types of one width, got {widths}; "
                    "a NodeEncoder in front gives them one"
                )
            x_dst = torch.cat([densify(x) for x in ends.values()])
        # Relations are numbered as in the metadata, whichever of them share this call.
        numbers = [self.metadata[1].index(job.key) for job in batch.jobs]
        edge_type = torch.cat(
            [
                torch.full((job.num_edges,), number, device=batch.x.device)
                for number, job in zip(numbers, batch.jobs, strict=True)
            ]
        )
        norm = "sym" if self.norm == "sym" else None
        routing = Routing(scale, {"edge_type": edge_type})
        return self.propagate_slots(
            batch.graph, (batch.x, x_dst), lambda _: batch.weight, norm, batch.edge_weight, routing
        )

    def __repr__(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, num_relations={len(self.edge_types)}"
        return f"{type(self).__name__}({sizes})"


def _scaled(job: Job, scale: Tensor) -> Job:
    weight = job.term.edge_weight
    term = replaced(job.term, edge_weight=scale if weight is None else weight * scale)
    return replaced(job, term=term)
