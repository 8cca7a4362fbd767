"""The relational graph convolution, on graphs with one set of nodes and an ``edge_type``."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.inits import zeros
from torch_geometric.typing import OptTensor, SparseTensor

from pyg_hetero_ext.checks import (
    check_edge_weight,
    check_float,
    check_index,
    check_positive,
    check_ranges,
    check_shape,
    check_tensor,
)
from pyg_hetero_ext.engine.batches import project
from pyg_hetero_ext.engine.edges import Edges
from pyg_hetero_ext.engine.steps import LinearStep, block_shape
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.engine.terms import LinearTerm
from pyg_hetero_ext.graph.features import densify
from pyg_hetero_ext.graph.formats import Adjacency, read_adjacency
from pyg_hetero_ext.graph.plan import Plan, unplanned
from pyg_hetero_ext.kernels.jobs import DST, DST_NODES, ROWS, SRC_NODES, SRC_SLOTS
from pyg_hetero_ext.nn.base import Routing
from pyg_hetero_ext.nn.blocks import bipartite, hop_of, kept_rows, whole_symmetric
from pyg_hetero_ext.nn.lazy import LazyModule, is_lazy, materialise, new_parameter, reset_glorot
from pyg_hetero_ext.nn.relation_loop import is_written_for_pyg, propagate_each
from pyg_hetero_ext.nn.relational import RelationalConv
from pyg_hetero_ext.nn.rules import LINEAR_AGGREGATIONS, built_in_rule, not_linear, pair
from pyg_hetero_ext.ops import segment_matmul
from pyg_hetero_ext.tracing import constant, is_traced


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
        if (hop := hop_of(edge_index)) is not None:
            ids = (
                (None, torch.arange(hop.rows[None], device=self.weight.device)) if x is None else x
            )
            x = bipartite(ids, edge_index)
        given = (x, edge_index, edge_type, edge_weight)
        if message_kwargs:
            return self._convolve(Tape(), *given, message_kwargs)
        return self._schedule.run(self, self._convolve, given)

    def message(self, x_j: Tensor, edge_type_ptr: OptTensor = None) -> Tensor:
        """The features of each edge's source, before the relation's weight is applied.

        As in PyG, a subclass's own ``forward`` may pass ``edge_type_ptr`` to have it applied.
        """
        if edge_type_ptr is None:
            return x_j
        return segment_matmul(x_j, edge_type_ptr, self.relation_weights(x_j))

    def _stock(self) -> type:
        """The class whose methods the fused operators stand for."""
        return RGCNConv

    def _convolve(
        self,
        tape: Tape,
        x: Any,
        edge_index: Any,
        edge_type: Any,
        edge_weight: Any,
        kwargs: Any = None,
    ) -> Tensor:
        x_src, x_dst = pair(x)
        device, nodes = self.weight.device, self._nodes(x_src, x_dst)
        self.refuse_fused_step(edge_index)
        adjacency = read_adjacency("edge_index", edge_index, device, self.flow)
        whole = None
        if hop_of(edge_index) is not None:
            edge_type, edge_weight, whole, kwargs = self._on_block(
                edge_index, edge_type, edge_weight, kwargs or {}
            )
        edge_type = self._edge_type(edge_index, adjacency, edge_type)
        if edge_weight is not None:
            check_edge_weight("edge_weight", edge_weight, adjacency.num_edges(), device)
        # The operators of one call share a single check of the edges.
        tape.scope = None if is_traced() else object()
        edges = Edges(tape.scope, whole)
        edges.add("edge_index", adjacency, *nodes)
        if edge_type is not None:
            edges.add_types(edge_type, self.num_relations)
        norm = self.fused_norm(self._stock())
        if norm is None:
            out = self._propagate(edges, x_src, x_dst, edge_weight, kwargs or {})
            return self._add_self(out, x_dst)
        if kwargs:
            raise TypeError(
                f"{type(self).__name__}.forward got the unknown arguments {list(kwargs)}"
            )
        if norm == "sym" and (edge_weight is not None or whole is not None):
            scale = edges.coefficients(norm, self.weight.dtype, edge_weight)
            norm, edge_weight = "sum", scale if edge_weight is None else edge_weight * scale
        return self._fuse(tape, LinearStep(edges, self.weight, norm), x_src, x_dst, edge_weight)

    def _on_block(
        self, plan: Plan, edge_type: Any, edge_weight: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        """Cuts what is passed for all edges of a batch, and adds the coefficients of ``"sym"``."""
        if edge_type is not None and plan.edge_type is None:
            raise ValueError("With layer_plans, edge_type is an argument of layer_plans")
        kept, whole = kept_rows("edge_weight", edge_weight, plan), None
        if self.norm == "sym":
            whole = whole_symmetric(plan, edge_weight, self.weight.dtype)
        for name, value in kwargs.items():  # As PyG reads the names that message asks for.
            is_lifted = f"{name}_i" in self._user_args or f"{name}_j" in self._user_args
            if is_lifted:
                kwargs[name] = bipartite(value, plan)
            elif isinstance(value, Tensor) and value.dim() > 0:
                kwargs[name] = kept_rows(name, value, plan)
        return None, kept, whole, kwargs

    def _fuse(
        self, tape: Tape, step: LinearStep, x_src: Any, x_dst: Any, edge_weight: Any
    ) -> Tensor:
        edges, width = step.edges, constant(self.out_channels)
        target = step.target(None, None, edges.nodes(DST), width)
        head: tuple[Any, ...] = ("linear",)
        job: tuple[int, int, tuple[int, ...]]
        if _has_features(x_src):
            weight = self.relation_weights(x_src)
            shape, ids = block_shape(weight.shape[1:]), None
            job = (SRC_NODES, step.input("x", x_src, shape, weight), (step.operand(weight),))
        else:
            self._check_weights()
            shape, ids, job = (1, width, width), x_src, (SRC_SLOTS, step.operand(self.weight), ())
            head = ("featureless", -1 if self.comp is None else step.operand(self.comp))
        step.jobs.append(
            (*job[:2], DST_NODES, target, job[2], shape, False, 0, max(edges.num_types, 1))
        )
        step.add_edge_weight(edge_weight)
        has_root = self.root is not None
        root = self.root_weight_for(x_dst) if has_root and _has_features(x_dst) else None
        if has_root and root is None:
            rows = step.operand(self._root_rows(x_dst, edges.nodes(DST)))
            step.jobs.append((ROWS, rows, ROWS, target, (), (1, width, width)))
        step.add_self(target, "x", x_dst, root, self.bias)
        return step.run(tape, head, ids)[None, ()]

    def _check_weights(self) -> None:
        count = self.weight.size(0) if self.comp is None else self.comp.size(0)
        if count != self.num_relations:
            raise ValueError(f"The weight has {count} relations, not {self.num_relations}")
        check_shape("weight", self.weight, "matrices", *self.matrix_shape(self.in_channels_l))
        if self.comp is not None:
            check_shape("comp", self.comp, count, self.weight.size(0))

    def relation_weights(self, x: Tensor) -> Tensor:
        """The ``W_r``, sized for ``x`` if they were lazy; blocks stay blocks."""
        if is_lazy(self.weight):
            count = self.num_bases or self.num_relations
            materialise(self.weight, count, *self.matrix_shape(x.size(1)))
        check_shape("x (or the aggregated messages)", x, "nodes", self.in_channels_l)
        self._check_weights()
        if self.comp is None:
            return self.weight
        return (self.comp @ self.weight.flatten(1)).view(-1, *self.weight.shape[1:])

    def root_weight_for(self, x: Tensor) -> Tensor:
        materialise(self.root, x.size(1), self.out_channels)
        check_shape("x", x, "nodes", self.root.size(0))
        return self.root

    def _nodes(self, x_src: Tensor | None, x_dst: Tensor | None) -> tuple[Any, Any]:
        """For each end, the tensor with a row for each node, or else the number of nodes."""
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
        sources = self.in_channels_l if x_src is None else x_src
        if x_dst is not None:
            return sources, x_dst
        is_pair = isinstance(self.in_channels, (tuple, list))
        return sources, self.in_channels[1] if is_pair else sources  # type: ignore[index]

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

    def _root_rows(self, ids: Tensor | None, count: Any) -> Tensor:
        """The root term of nodes without features."""
        if is_lazy(self.root):
            raise ValueError("in_channels=-1 needs features in x; for ids, give their number")
        check_shape("root", self.root, count if ids is None else "ids", self.out_channels)
        if ids is None:
            return self.root
        check_ranges([("x", "node id", ids, self.root.size(0))])
        return F.embedding(ids.long(), self.root)

    def _add_self(self, out: Tensor, x: Tensor | None) -> Tensor:
        if self.root is not None and _has_features(x):
            assert x is not None
            return out + project("x", x, self.root_weight_for(x), self.bias)
        if self.root is not None:
            out = out + self._root_rows(x, out.size(0)).to(out.dtype)
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def weight_rows(self, relation: Tensor, ids: Tensor) -> Tensor:
        """The rows ``W_relation[id]``, which are the messages of nodes without features."""
        if self.comp is None:
            return self.weight[relation, ids]
        return torch.einsum("eb,beo->eo", self.comp[relation], self.weight[:, ids])

    def source_ids(self, x_src: Tensor | None) -> Tensor:
        if x_src is None:
            return torch.arange(self.in_channels_l, device=self.weight.device)
        check_ranges([("x", "node id", x_src, self.in_channels_l)])
        return x_src.long()

    def _propagate(
        self, edges: Edges, x_src: Any, x_dst: Any, edge_weight: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        scale = self.message_scale(edges, self.weight, self.norm, edge_weight)
        sources = densify(x_src) if _has_features(x_src) else self.source_ids(x_src)
        targets = sources if x_dst is x_src else None if x_dst is None else densify(x_dst)
        if is_written_for_pyg(self, RGCNConv):
            return propagate_each(self, RGCNConv, edges, sources, targets, scale)
        kwargs = {**kwargs, "edge_weight": edge_weight}
        if _has_features(x_src):
            x = (sources, targets)
            return self.propagate_slots(edges, x, self.relation_weights, Routing(scale), **kwargs)
        # Without features, a message starts as its row of W_r, and nothing is left to multiply.
        src, _, relation, _ = edges.table()[0]
        routing = Routing(scale, {"x_j": self.weight_rows(relation, sources[src])})
        return self.propagate_slots(edges, (None, x_dst), None, routing, **kwargs)

    def __repr__(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, num_relations={self.num_relations}"
        return f"{type(self).__name__}({sizes})"


def _has_features(x: Tensor | None) -> bool:
    return x is not None and x.is_floating_point()


@built_in_rule(RGCNConv)
def rgcn_rule(
    conv: RGCNConv,
    x: Any,
    edge_index: Any,
    edge_type: Any = None,
    edge_weight: Tensor | None = None,
    **extra: Any,
) -> LinearTerm | str:
    if conv.num_relations > 1 or edge_type is not None or extra:
        return "it has relations or arguments of its own"
    if conv.norm == "sym" and hop_of(edge_index) is not None:
        return "norm='sym' takes its degrees from the whole batch"
    if reason := not_linear(conv, x, None):
        return reason
    x_src, x_dst = pair(x)
    for features in (x_src, x_dst):
        check_float("x", features, conv.weight)
    adjacency = read_adjacency("edge_index", edge_index, x_src.device)
    if edge_weight is not None:
        check_edge_weight("edge_weight", edge_weight, adjacency.num_edges(), x_src.device)
    # With one relation, the in-degree over all relations is the one that the mean uses.
    norm = {"sym": "sym", "node": "mean"}.get(
        conv.norm or "", LINEAR_AGGREGATIONS[type(conv.aggr_module)]
    )
    root = None if conv.root is None else conv.root_weight_for(x_dst)
    weight = torch.squeeze(conv.relation_weights(x_src), 0)
    return LinearTerm(x_src, x_dst, adjacency, weight, norm, edge_weight, root, conv.bias)
