"""Edge softmax, dropout and weighted sum between the slots of the two sides.

A slot with too many edges for the kernels is cut into pieces, whose results are merged here.
"""

from types import ModuleType

import torch
from torch import Tensor

from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.kernels.csr import Pieces
from pyg_hetero_ext.kernels.jobs import DST, SRC
from pyg_hetero_ext.kernels.softmax import AttentionGrads, Logits, Softmax


def _merge(kit: ModuleType, pieces: Pieces, per_piece: Tensor) -> Tensor:
    total = kit.spmm(pieces.merge, per_piece.flatten(1))
    return total.view(total.size(0), *per_piece.shape[1:])


def attend(
    kit: ModuleType, topology: Topology, values: Tensor, logits: Logits
) -> tuple[Tensor, Softmax]:
    """[destination slots, heads, channels], from such ``values`` of the source slots."""
    by_dst = topology.matrix(DST)
    pieces = by_dst.cut(kit.POLICY.longest_softmax)
    if pieces is None:
        return kit.attention_forward(by_dst, values, logits)
    owner = pieces.owner
    logits = logits._replace(dst=logits.dst.index_select(0, owner))
    out, stats = kit.attention_forward(pieces.matrix, values, logits)
    peak = stats.peak.new_full((by_dst.num_rows, stats.peak.size(1)), -torch.inf)
    peak.scatter_reduce_(0, owner.long().unsqueeze(1).expand_as(stats.peak), stats.peak, "amax")
    # A piece without edges has the peak -inf, and so no share.
    share = (stats.peak - peak.index_select(0, owner)).exp_().mul_(stats.total)
    total = _merge(kit, pieces, share)
    out *= share.div_(total.index_select(0, owner)).unsqueeze(2)
    return _merge(kit, pieces, out), Softmax(peak, total)


def attend_backward(
    kit: ModuleType,
    topology: Topology,
    values: Tensor,
    logits: Logits,
    softmax: Softmax,
    grad: Tensor,
    mean_dot: Tensor,
) -> AttentionGrads:
    """``mean_dot`` is ``grad . out``, summed over the slots that share a softmax."""
    by_src = topology.matrix(SRC)
    pieces = by_src.cut(kit.POLICY.longest_softmax)
    if pieces is not None:
        by_src, values = pieces.matrix, values.index_select(0, pieces.owner)
        logits = logits._replace(src=logits.src.index_select(0, pieces.owner))
    given = (by_src, topology.matrix(DST), values, logits, softmax, grad, mean_dot)
    found = kit.attention_backward(*given)
    if pieces is None:
        return found
    return found._replace(
        values=_merge(kit, pieces, found.values), src=_merge(kit, pieces, found.src)
    )
