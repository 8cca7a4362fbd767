"""The relational graph convolution, on graphs with one set of nodes and an ``edge_type``."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.inits import zeros
from torch_geometric.typing import SparseTensor

from pyg_hetero_ext.checks import (
    check_float,
    check_index,
    check_positive,
    check_shape,
    check_tensor,
)
from pyg_hetero_ext.nn.support.base import Routing
from pyg_hetero_ext.nn.support.lazy import (
    LazyModule,
    is_lazy,
    materialise,
    new_parameter,
    reset_glorot,
)
from pyg_hetero_ext.nn.support.relational import RelationalConv, check_edge_weight
from pyg_hetero_ext.ops.project import densify, project
from pyg_hetero_ext.ops.relational import relational_lookup, relational_product
from pyg_hetero_ext.plan.adjacency import Adjacency, Plan, read_adjacency, unplanned
from pyg_hetero_ext.plan.edges import check_ranges
from pyg_hetero_ext.plan.features import Features
from pyg_hetero_ext.plan.graph import TO_EDGES, Graph, Options
from pyg_hetero_ext.tracing import is_traced


class RGCNConv(RelationalConv, LazyModule):
    """R-GCN (Schlichtkrull et al., arXiv:1703.06103); a drop-in for PyG's ``RGCNConv``.

    ``out_i = x_i W_0 + b + sum over r, over j in N_r(i), of c_rij * x_j W_r``

    Args:
        in_channels: the input width, or a pair for sources and destinations; -1 infers it. For
            input without features, the number of node ids.
        out_channels: the output width.
        num_relations: how many relations there are.
        num_bases: if set, each ``W_r`` is a learned mix of this many shared matrices.
        num_blocks: if set, each ``W_r`` is block-diagonal with this many blocks.
        aggr: how one relation's neighbours are combined. Under ``"mean"``, ``c_rij`` is one over
            the in-degree of ``i`` under ``r``; under ``"sum"`` it is one.
        root_weight: whether there is a ``W_0``.
        is_sorted: has no effect; edges may come in any order.
        bias: whether there is a ``b``.
        norm: replaces ``c_rij``. ``"sym"`` is one over the root of the in-degree of ``i`` times
            the out-degree of ``j``, both under ``r``; ``"node"`` is one over the in-degree of
            ``i`` over all relations.
        **kwargs: passed to ``MessagePassing``.
    """

    comp: Any
    root: Any
    bias: Any

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        num_relations: int,
        num_bases: int | None = None,
        num_blocks: int | None = None,
        aggr: Any = "mean",
        root_weight: bool = True,
        is_sorted: bool = False,
        bias: bool = True,
        *,
        norm: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(out_channels, num_bases, num_blocks, aggr, norm, **kwargs)
        check_positive("num_relations", num_relations)
        widths = in_channels if isinstance(in_channels, (tuple, list)) else (in_channels,) * 2
        for width in widths:
            check_positive("in_channels", width, lazy=True)
        self.in_channels, self.num_relations, self.is_sorted = in_channels, num_relations, is_sorted
        self.weight = new_parameter(num_bases or num_relations, *self.matrix_shape(widths[0]))
        self.register_parameter(
            "comp", new_parameter(num_relations, num_bases) if num_bases else None
        )
        self.register_parameter(
            "root", new_parameter(widths[1], out_channels) if root_weight else None
        )
        self.register_parameter("bias", new_parameter(out_channels) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        reset_glorot(self.weight, self.comp, self.root)
        zeros(self.bias)

    @property
    def in_channels_l(self) -> int:
        """The width of the sources; -1 while it is unknown."""
        return -1 if is_lazy(self.weight) else self.weight.size(-2) * (self.num_blocks or 1)

    def plan(self, edge_index: Any, edge_type: Tensor | None = None) -> Plan:
        """A ``Plan`` to pass in place of ``edge_index`` and ``edge_type``."""
        return Plan(edge_index, edge_type)

    def forward(
        self,
        x: Tensor | tuple[Tensor | None, Tensor | None] | None,
        edge_index: Any,
        edge_type: Tensor | None = None,
        edge_weight: Tensor | None = None,
        **message_kwargs: Any,
    ) -> Tensor:
        """Returns [destinations, out_channels].

        Args:
            x: features [nodes, in_channels], dense or sparse; node ids [nodes]; ``None`` for the
                ids 0 to ``in_channels - 1``; or a pair of these for sources and destinations.
            edge_index: [2, edges], a transposed sparse adjacency, or a ``Plan``.
            edge_type: [edges]. Not needed with one relation, or if a sparse adjacency holds it.
            edge_weight: [edges]; multiplies ``c_rij``. Under ``"sym"``, degrees sum the weights.
            **message_kwargs: handed to a subclass's ``message``.
        """
        x_src, x_dst = x if isinstance(x, (tuple, list)) else (x, x)
        device = self.weight.device
        size = self._count_nodes(x_src, x_dst)
        adjacency = read_adjacency("edge_index", edge_index, device, self.flow)
        edge_type = self._edge_type(edge_index, adjacency, edge_type)
        if edge_weight is not None:
            check_edge_weight("edge_weight", edge_weight, adjacency.num_edges(), device)
        has_ids = x_src is not None and not x_src.is_floating_point()
        typed, num_ids = int(edge_type is not None), self.in_channels_l if has_ids else 0
        graph = Graph(Options(*size, self.num_relations, typed=typed, num_ids=num_ids))
        graph.add("edge_index", adjacency, size)
        graph.tensors += [t for t in (edge_type, x_src if has_ids else None) if t is not None]

        norm, features = self.fused_norm(RGCNConv), None
        if norm is None:
            out = self._propagate(graph, x_src, x_dst, edge_weight, message_kwargs)
        elif message_kwargs:
            raise TypeError(f"RGCNConv.forward got the unknown arguments {list(message_kwargs)}")
        elif x_src is None or has_ids:
            out = relational_lookup(graph, self.weight, self.comp, norm, edge_weight)
        else:
            features = Features.of(x_src)
            weight = self.relation_weights(x_src)
            out = relational_product(graph, x_src, weight, norm, edge_weight, features)
        if self.root is not None:
            self._add_root(out, x_dst, x_dst is x_src, features)
        return out if self.bias is None else out.add_(self.bias)

    def relation_weights(self, x: Tensor) -> Tensor:
        """The ``W_r``, sized for ``x`` if they were lazy; blocks stay blocks."""
        if is_lazy(self.weight):
            count = self.num_bases or self.num_relations
            materialise(self.weight, count, *self.matrix_shape(x.size(1)))
        check_shape("x (or the aggregated messages)", x, "nodes", self.in_channels_l)
        if self.comp is None:
            return self.weight
        return (self.comp @ self.weight.flatten(1)).view(-1, *self.weight.shape[1:])

    def root_weight_for(self, x: Tensor) -> Tensor:
        materialise(self.root, x.size(1), self.out_channels)
        check_shape("x", x, "nodes", self.root.size(0))
        return self.root

    def _count_nodes(self, x_src: Tensor | None, x_dst: Tensor | None) -> tuple[int, int]:
        for x in (x_src,) if x_dst is x_src else (x_src, x_dst):
            if x is None:
                continue
            check_tensor("x", x)
            if x.is_floating_point():
                check_float("x", x, self.weight)
                check_shape("x", x, "nodes", "features")
            else:
                check_index("x", x, self.weight.device)
                check_shape("x, if it holds node ids,", x, "nodes")
        if x_src is None or not x_src.is_floating_point():
            if self.num_blocks is not None:
                raise ValueError(f"num_blocks={self.num_blocks} needs features, not node ids, in x")
            if is_lazy(self.weight):
                raise ValueError("in_channels=-1 needs features in x; for ids, give their number")
        if x_src is not None and x_dst is None:
            raise ValueError("x is (features, None): the destinations need features or node ids")
        num_src = self.in_channels_l if x_src is None else x_src.size(0)
        if x_dst is not None:
            return num_src, x_dst.size(0)
        return num_src, self.in_channels[1] if isinstance(
            self.in_channels, tuple | list
        ) else num_src

    def _edge_type(
        self, edge_index: Any, adjacency: Adjacency, given: Tensor | None
    ) -> Tensor | None:
        if isinstance(edge_index, Plan) and edge_index.edge_type is not None:
            given = edge_index.edge_type
        stored = adjacency.values if self.num_relations > 1 else None
        if stored is not None and (
            given is None or isinstance(unplanned(edge_index), SparseTensor)
        ):
            given = stored
        elif given is not None:
            check_index("edge_type", given, adjacency.ids.device)
        elif self.num_relations > 1:
            raise ValueError(f"edge_type is None, but num_relations is {self.num_relations}")
        if given is not None:
            check_shape("edge_type", given, adjacency.num_edges())
        return given

    def _add_root(
        self, out: Tensor, x: Tensor | None, is_source: bool, features: Features | None
    ) -> None:
        if x is not None and x.is_floating_point():
            features = features if is_source and features is not None else Features.of(x)
            project(x, features, self.root_weight_for(x), out)
        elif is_lazy(self.root):
            raise ValueError("in_channels=-1 needs features in x; for ids, give their number")
        elif x is None:
            out += self.root
        else:
            # The plan has checked the sources' ids, but against the relations' weights.
            if not (is_source and self.root.size(0) >= self.in_channels_l) and not is_traced():
                check_ranges([("x", "node id", x, self.root.size(0))])
            out += F.embedding(x.long(), self.root)

    def _propagate(
        self,
        graph: Graph,
        x_src: Tensor | None,
        x_dst: Tensor | None,
        edge_weight: Tensor | None,
        kwargs: dict[str, Any],
    ) -> Tensor:
        if x_src is not None and x_src.is_floating_point():
            sources = densify(x_src)
            x = (sources, sources if x_dst is x_src or x_dst is None else densify(x_dst))
            return self.propagate_slots(
                graph, x, self.relation_weights, self.norm, edge_weight, Routing(), **kwargs
            )
        # Without features, a message starts as its row of W_r, and nothing is left to multiply.
        rows = relational_lookup(graph.with_options(view=TO_EDGES), self.weight, self.comp)
        identity = rows.new_ones(self.num_relations, self.out_channels, 1, 1)
        routing = Routing(None, {"x_j": rows})
        return self.propagate_slots(
            graph, (None, x_dst), lambda _: identity, self.norm, edge_weight, routing, **kwargs
        )

    def __repr__(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, num_relations={self.num_relations}"
        return f"{type(self).__name__}({sizes})"


FastRGCNConv = RGCNConv
