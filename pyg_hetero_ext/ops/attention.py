"""Edge softmax, attention dropout and weighted sum as one operator."""

from collections.abc import Sequence
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import softmax

from pyg_hetero_ext.kernels.csr import Csr, Pieces
from pyg_hetero_ext.kernels.softmax import Logits, Softmax
from pyg_hetero_ext.ops.degree import slot_edges
from pyg_hetero_ext.ops.operator import Call, Operands, Operator
from pyg_hetero_ext.ops.precision import sum_dtype
from pyg_hetero_ext.plan.edges import build_by_destination
from pyg_hetero_ext.plan.graph import Graph


def make_logits(
    values: Tensor, src: Tensor, dst: Tensor, edge: Tensor | None, slope: float, dropout: float
) -> Logits:
    """Casts the terms of the logits, each [nodes or edges, heads], and draws the dropout mask."""
    dtype, keys = sum_dtype(values.dtype), None
    if dropout > 0:
        shape = (values.size(1) + 1,)
        keys = torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=values.device)
    edge = None if edge is None else edge.to(dtype)
    return Logits(src.to(dtype), dst.to(dtype), edge, slope, keys, dropout)


def attend(graph: Graph, values: Tensor, logits: Logits) -> Tensor:
    """``out[i] = sum over edges j -> i of alpha * values[j]``, shaped [nodes, heads, channels].

    The backward pass reads the result, so it must not be edited in place.
    """
    call = Call(graph, (), (logits.slope, logits.dropout))
    return _attend(call, values, logits.src, logits.dst, logits.edge, logits.keys)[0]


def attention_weights(graph: Graph, logits: Logits) -> Tensor:
    """The ``alpha`` [edges, heads] of ``attend``, after dropout and in the caller's order."""
    src, dst = slot_edges(graph)[0][:2]
    logit = logits.src.index_select(0, src) + logits.dst.index_select(0, dst)
    if logits.edge is not None:
        logit = logit + logits.edge
    alpha = softmax(F.leaky_relu(logit, logits.slope), dst, num_nodes=logits.dst.size(0))
    if logits.keys is None:
        return alpha
    number = torch.arange(src.size(0), dtype=torch.int32, device=src.device)
    return alpha * logits.kept(number).t() * logits.rescale()


def _logits(call: Call, operands: Sequence[Tensor]) -> Logits:
    _, src, dst, edge, keys = operands[:5]
    return Logits(src, dst, edge, call.scalars[0], keys, call.scalars[1])


def _hub_pieces(backend: ModuleType, matrix: Csr) -> Pieces | None:
    limit = backend.LONGEST_SOFTMAX
    return matrix.pieces(limit) if matrix.num_entries > limit and matrix.longest > limit else None


def _merge(backend: ModuleType, pieces: Pieces, per_piece: Tensor) -> Tensor:
    total = backend.spmm(pieces.merge, per_piece.flatten(1))
    return total.resize_(total.size(0), *per_piece.shape[1:])


def _forward(backend: ModuleType, call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
    by_dst, values, logits = (
        call.graph.plan(build_by_destination),
        operands[0],
        _logits(call, operands),
    )
    pieces = _hub_pieces(backend, by_dst)
    if pieces is None:
        out, stats = backend.attention_forward(by_dst, values, logits)
        return [out, *stats]
    owner = pieces.owner
    logits = logits._replace(dst=logits.dst.index_select(0, owner))
    out, stats = backend.attention_forward(pieces.matrix, values, logits)
    peak = torch.segment_reduce(stats.peak, "max", offsets=pieces.merge.ptr, unsafe=True)
    # A node without edges has the peak -inf.
    share = (stats.peak - peak.index_select(0, owner)).nan_to_num_(0).exp_().mul_(stats.total)
    total = _merge(backend, pieces, share)
    out *= share.div_(total.index_select(0, owner)).unsqueeze(2)
    return [_merge(backend, pieces, out), peak, total]


def _backward(backend: ModuleType, call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
    values, logits = operands[0], _logits(call, operands)
    out, peak, total, grad = operands[5:]
    by_dst = call.graph.plan(build_by_destination)
    by_src = by_dst.transposed
    pieces = _hub_pieces(backend, by_src)
    if pieces is not None:
        by_src, values = pieces.matrix, values.index_select(0, pieces.owner)
        logits = logits._replace(src=logits.src.index_select(0, pieces.owner))
    mean_dot = (grad.to(peak.dtype) * out).sum(2)
    found = backend.attention_backward(
        by_src, by_dst, values, logits, Softmax(peak, total), grad, mean_dot
    )
    if pieces is not None:
        found = [_merge(backend, pieces, t) for t in found[:2]] + list(found[2:])
    return [t for t in found if t is not None]


def _allocate_forward(call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
    values, _, dst = operands[:3]
    out = values.new_empty(dst.size(0), *values.shape[1:])
    return [out, dst.new_empty(dst.shape), dst.new_empty(dst.shape)]


def _allocate_backward(_: Call, operands: Operands) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in operands[:4] if t is not None]


def _gradient(
    call: Call, operands: Operands, outputs: Operands, grads: Operands, _: Sequence[bool]
) -> Operands:
    if grads[0] is None:
        return [None] * 5
    saved = [t.detach() for t in outputs if t is not None]
    found = _attend_backward(call, *operands, *saved, grads[0])
    return [*found, None, None][:5]


def _second_gradient(
    call: Call, operands: Sequence[Tensor], _: Operands, grads: Operands, __: Sequence[bool]
) -> Operands:
    """Differentiates the plain formula twice; this alone stores [edges, heads, channels]."""
    logits = _logits(call, operands)
    inputs = [t for t in operands[:4] if t is not None]
    src, dst = slot_edges(call.graph)[0][:2]

    def plain(
        values: Tensor, src_term: Tensor, dst_term: Tensor, edge: Tensor | None = None
    ) -> Tensor:
        alpha = attention_weights(
            call.graph, logits._replace(src=src_term, dst=dst_term, edge=edge)
        )
        messages = alpha.unsqueeze(2).to(values.dtype) * values.index_select(0, src)
        return torch.zeros_like(operands[5]).index_add(0, dst, messages)

    def first_gradient(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return torch.func.vjp(plain, *inputs)[1](grad)

    filled = [torch.zeros_like(t) if g is None else g for t, g in zip(inputs, grads, strict=True)]
    to_grad, *found = torch.func.vjp(first_gradient, operands[8], *inputs)[1](tuple(filled))
    return [*found, *[None] * (8 - len(found)), to_grad]


_attend = Operator("attention", _forward, _allocate_forward, _gradient, keeps_outputs=True)
_attend_backward = Operator("attention_backward", _backward, _allocate_backward, _second_gradient)
