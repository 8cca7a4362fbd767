"""The graph attention layer."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.nn import Linear
from torch_geometric.nn.inits import glorot, zeros
from torch_geometric.typing import OptTensor, SparseTensor
from torch_geometric.utils import is_torch_sparse_tensor, softmax
from torch_geometric.utils.sparse import set_sparse_value

from pyg_hetero_ext.checks import check_positive, check_probability, check_shape, check_tensor
from pyg_hetero_ext.engine.batches import Batches, Relation, attention_weights, head_logits
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.engine.terms import AttentionTerm
from pyg_hetero_ext.graph.formats import read_adjacency
from pyg_hetero_ext.graph.plan import Plan
from pyg_hetero_ext.nn.base import FusedConv
from pyg_hetero_ext.nn.blocks import bipartite, hop_of, kept_rows
from pyg_hetero_ext.nn.gat_term import count_nodes, explicit_edges, gat_term, why_not_fused
from pyg_hetero_ext.nn.lazy import new_parameter
from pyg_hetero_ext.nn.linear import apply_linear
from pyg_hetero_ext.nn.rules import built_in_rule, not_matrices, pair


class GATConv(FusedConv):
    """GAT (Velickovic et al., arXiv:1710.10903); a drop-in for PyG's ``GATConv``.

    Per head, ``out_i = sum over j of alpha_ij W x_j``, where ``alpha`` is the softmax over ``j``
    of ``LeakyReLU(a_src . W x_j + a_dst . W x_i + a_edge . W_e e_ij)``.

    Args:
        in_channels: the input width, or a pair for sources and destinations; -1 infers it.
        out_channels: the output width of one head.
        heads: the number of attention heads.
        concat: whether the heads are concatenated or averaged.
        negative_slope: of the leaky ReLU.
        dropout: the share of attention weights dropped in training.
        add_self_loops: whether every node attends to itself, exactly once.
        edge_dim: the width of ``edge_attr``, if that is to be used.
        fill_value: the attributes of the added self-loops: a value, or a reduction such as
            ``"mean"`` over the node's incoming edges.
        bias: whether a bias is added.
        residual: whether a linear map of the node's own features is added.
        **kwargs: passed to ``MessagePassing``.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        residual: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"aggr": "add", **kwargs}, node_dim=0)
        is_pair = isinstance(in_channels, (tuple, list))
        widths: Any = in_channels if is_pair else (in_channels, in_channels)
        for width in widths:
            check_positive("in_channels", width, lazy=True)
        check_positive("out_channels", out_channels)
        check_positive("heads", heads)
        check_probability("dropout", dropout)
        self.in_channels, self.out_channels, self.heads = in_channels, out_channels, heads
        self.concat, self.negative_slope, self.dropout = concat, negative_slope, dropout
        self.add_self_loops, self.edge_dim, self.fill_value = add_self_loops, edge_dim, fill_value
        self.residual = residual

        def linear(wanted: bool, width: Any, out: int = heads * out_channels) -> Any:
            return Linear(width, out, bias=False, weight_initializer="glorot") if wanted else None

        total = out_channels * heads if concat else out_channels
        self.lin = linear(not is_pair, widths[0])
        self.lin_src, self.lin_dst = linear(is_pair, widths[0]), linear(is_pair, widths[1])
        self.lin_edge = linear(edge_dim is not None, edge_dim)
        self.res = linear(residual, widths[1], total)
        for name, wanted in (
            ("att_src", True),
            ("att_dst", True),
            ("att_edge", edge_dim is not None),
        ):
            self.register_parameter(name, new_parameter(1, heads, out_channels) if wanted else None)
        self.register_parameter("bias", new_parameter(total) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for linear in (self.lin, self.lin_src, self.lin_dst, self.lin_edge, self.res):
            if linear is not None:
                linear.reset_parameters()
        for vectors in (self.att_src, self.att_dst, self.att_edge):
            glorot(vectors)
        zeros(self.bias)

    def plan(self, edge_index: Any) -> Plan:
        """A ``Plan`` to pass in place of ``edge_index``."""
        return Plan(edge_index)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """Returns [destinations, heads * out_channels], or the mean over the heads.

        Args:
            x: features [nodes, in_channels], dense or sparse, or a pair for a bipartite graph.
            edge_index: [2, edges], a transposed sparse adjacency, or a ``Plan``.
            edge_attr: [edges, edge_dim].
            size: the numbers of sources and destinations, if ``x`` does not tell.
            return_attention_weights: also return ``(edges, alpha)``, self-loops included; for a
                ``SparseTensor``, the matrix with ``alpha`` as its values.
        """
        if hop_of(edge_index) is not None:
            x, edge_attr = bipartite(x, edge_index), kept_rows("edge_attr", edge_attr, edge_index)
        given = (x, edge_index, edge_attr, size)
        if not return_attention_weights:
            return self._schedule.run(self, self._convolve, given)
        out, edges, alpha = self._convolve(Tape(), *given, explicit=True)
        if isinstance(edges, SparseTensor):
            return out, edges.set_value(alpha, layout="coo")
        return out, (
            set_sparse_value(edges, alpha) if is_torch_sparse_tensor(edges) else edges,
            alpha,
        )

    def _convolve(
        self, tape: Tape, x: Any, edge_index: Any, edge_attr: Any, size: Any, explicit: bool = False
    ) -> Any:
        """The output and, if ``explicit``, the edges and their attention weights."""
        x_src, x_dst = pair(x)
        for features in (x_src,) if x_dst is None else (x_src, x_dst):
            check_tensor("x", features)
            check_shape("x", features, "nodes", "features")
        self.refuse_fused_step(edge_index)
        if self.is_customised(GATConv) or why_not_fused(self):
            found = self._propagate(x_src, x_dst, edge_index, edge_attr, size)
            return found if explicit else found[0]
        term, edges = gat_term(self, x_src, x_dst, edge_index, edge_attr, size, explicit)
        batches = Batches(tape, [Relation(None, None, term)])
        out = batches.run()[None, ()]
        if not explicit:
            return out
        return out, edges, attention_weights(batches.step_of[0], [term], tape)[0].to(out.dtype)

    def edge_update(
        self,
        alpha_j: Tensor,
        alpha_i: OptTensor,
        edge_attr: OptTensor,
        index: Tensor,
        ptr: OptTensor,
        dim_size: int,
    ) -> Tensor:
        """The attention weights [edges, heads], from the two ends' terms of the logits."""
        logit = alpha_j if alpha_i is None else alpha_i + alpha_j
        if edge_attr is not None and self.lin_edge is not None and index.size(0) > 0:
            logit = logit + (self._by_head(self.lin_edge, edge_attr) * self.att_edge).sum(2)
        alpha = softmax(F.leaky_relu(logit, self.negative_slope), index, ptr, dim_size)
        return F.dropout(alpha, self.dropout, self.training)

    def message(self, x_j: Tensor, alpha: Tensor) -> Tensor:
        """[edges, heads, out_channels]."""
        return x_j * alpha.unsqueeze(2).to(x_j.dtype)

    def _by_head(self, linear: Any, x: Tensor) -> Tensor:
        return apply_linear(linear, "x", x).unflatten(1, (self.heads, self.out_channels))

    def _propagate(
        self,
        x_src: Tensor,
        x_dst: Tensor | None,
        edge_index: Any,
        edge_attr: Tensor | None,
        size: Any,
    ) -> tuple[Tensor, Any, Tensor]:
        adjacency = read_adjacency("edge_index", edge_index, x_src.device, self.flow)
        counts = count_nodes(self, x_src, x_dst, adjacency, size)
        edges, edge_attr = explicit_edges(self, edge_index, edge_attr, counts)
        pairs = read_adjacency("edge_index", edges).pairs()
        h_src = self._by_head(self.lin_src if self.lin is None else self.lin, x_src)
        h_dst = h_src if x_dst is x_src and self.lin is not None else None
        if h_dst is None and x_dst is not None:
            h_dst = self._by_head(self.lin_dst if self.lin is None else self.lin, x_dst)
        terms = (
            head_logits(h_src, self.att_src),
            None if h_dst is None else head_logits(h_dst, self.att_dst),
        )
        # PyG's edge_updater ignores size, so a missing end needs a term of the right length.
        if terms[1] is None:
            terms = (terms[0], terms[0].new_zeros(counts[1], self.heads))
        alpha = self.edge_updater(
            pairs, alpha=terms, edge_attr=edge_attr, size=self.oriented(counts)
        )
        out = self.propagate(pairs, x=(h_src, h_dst), alpha=alpha, size=self.oriented(counts))
        out = out.flatten(1) if self.concat else out.mean(1)
        if self.res is not None and x_dst is not None:
            out = out + apply_linear(self.res, "x", x_dst)
        return out if self.bias is None else out + self.bias.to(out.dtype), edges, alpha

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, heads={self.heads})"


@built_in_rule(pyg.GATConv)
@built_in_rule(GATConv)
def _gat(
    conv: Any,
    x: Any,
    edge_index: Any,
    edge_attr: Tensor | None = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> AttentionTerm | str:
    if return_attention_weights is not None:
        return "attention weights are returned"
    x_src, x_dst = pair(x)
    reason = not_matrices(x) or why_not_fused(conv)
    return reason or gat_term(conv, x_src, x_dst, edge_index, edge_attr, size)[0]
