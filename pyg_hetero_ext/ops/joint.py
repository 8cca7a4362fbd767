"""One softmax over all relations that reach a node, from the softmaxes of its slots."""

from itertools import accumulate

import torch
from torch import Tensor

from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.kernels.dense import order_free_dtype, upload
from pyg_hetero_ext.kernels.jobs import DST
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.softmax import Softmax


@memoised
def _nodes(topology: Topology, firsts: tuple[int, ...]) -> Tensor:
    """Each destination slot's node, where a relation's nodes count from its place in ``firsts``."""
    node = topology.nodes(DST).long()
    return node + upload(firsts, node.device).index_select(0, topology.slot_relations(DST))


class Joint:
    """The destination slots that belong to one node.

    Args:
        targets: each relation's output.
        rows: each output's number of nodes.
    """

    def __init__(self, topology: Topology, targets: tuple[int, ...], rows: tuple[int, ...]) -> None:
        firsts = [0, *accumulate(rows)]
        self.node = _nodes(topology, tuple([firsts[target] for target in targets]))
        self.num_nodes = firsts[-1]

    def sums(self, table: Tensor) -> Tensor:
        """For each slot, the sum of ``table`` [slots, heads] over its node's slots."""
        wide = table.to(order_free_dtype(table.device))
        totals = wide.new_zeros(self.num_nodes, table.size(1))
        totals = totals.scatter_add_(0, self.node.unsqueeze(1).expand_as(table), wide)
        return totals.to(table.dtype).index_select(0, self.node)

    def share(self, out: Tensor, softmax: Softmax) -> tuple[Tensor, Softmax]:
        """Scales each slot's ``out`` by its share of its node's weights, which it returns."""
        peak = softmax.peak.new_full((self.num_nodes, out.size(1)), -torch.inf)
        peak.scatter_reduce_(
            0, self.node.unsqueeze(1).expand_as(softmax.peak), softmax.peak, "amax"
        )
        peak = peak.index_select(0, self.node)
        mass = (softmax.peak - peak).exp_() * softmax.total
        total = self.sums(mass)
        return out.mul_((mass / total).unsqueeze(2)), Softmax(peak, total)
