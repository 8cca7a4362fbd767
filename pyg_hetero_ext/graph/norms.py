"""Normalisations. Each is a factor for an edge's source slot times one for its destination slot."""

from itertools import accumulate
from types import ModuleType

import torch
from torch import Tensor

from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.dense import upload
from pyg_hetero_ext.kernels.jobs import DST, SRC, Scales
from pyg_hetero_ext.kernels.memo import memoised

NORMS = ("sum", "mean", "sym", "node", "gcn")
UNSCALED = Scales()


@memoised
def scales(topology: Topology, norm: str, dtype: torch.dtype, groups: tuple[int, ...]) -> Scales:
    """Under ``"node"``, relations of one of the ``groups`` share their destinations.

    Without groups, all do.
    """
    in_degree = topology.degrees(DST)
    if norm == "node":
        in_degree = _over_relations(topology, in_degree, groups)
    if norm in ("mean", "node"):
        return Scales(None, in_degree.to(dtype).reciprocal_())
    far_degree = topology.degrees(SRC) if norm == "sym" else _of_sources(topology, in_degree)
    return symmetric(far_degree.to(dtype), in_degree.to(dtype))


def symmetric(src_degree: Tensor, dst_degree: Tensor) -> Scales:
    """A degree of zero gives zero. It is filled before the root too, or gradients would be NaN."""
    degrees = [(degree, degree == 0) for degree in (src_degree, dst_degree)]
    return Scales(*[d.masked_fill(zero, 1).rsqrt().masked_fill(zero, 0) for d, zero in degrees])


def slot_sums(kit: ModuleType, topology: Topology, side: int, per_edge: Tensor) -> Tensor:
    """For each slot, the sum over its edges."""
    return kit.spmm(_members(topology, side), per_edge.unsqueeze(1)).view(-1)


@memoised
def _members(topology: Topology, side: int) -> Csr:
    matrix = topology.matrix(side)
    assert matrix.edge is not None
    members = Csr(matrix.ptr, matrix.edge, topology.num_edges)
    members.longest = matrix.longest
    return members


def _over_relations(topology: Topology, degree: Tensor, groups: tuple[int, ...]) -> Tensor:
    node, size = topology.nodes(DST), max(topology.bounds[DST])
    if len(set(groups)) > 1:
        sizes = dict.fromkeys(groups, 0)
        for group, bound in zip(groups, topology.bounds[DST]):
            sizes[group] = max(sizes[group], bound)
        first, size = dict(zip(sizes, [0, *accumulate(sizes.values())])), sum(sizes.values())
        offsets = upload([first[group] for group in groups], node.device)
        node = node + offsets.index_select(0, topology.slot_relations(DST))
    return degree.new_zeros(size).index_add_(0, node, degree).index_select(0, node)


def _of_sources(topology: Topology, in_degree: Tensor) -> Tensor:
    """For GCN, whose relations join the nodes of one type: each source's in-degree."""
    wanted, keys = (
        topology.nodes(side).add(topology.slot_relations(side).long(), alpha=2**32)
        for side in (SRC, DST)
    )
    found = torch.searchsorted(keys, wanted).clamp_(max=keys.numel() - 1)
    return in_degree[found] * (keys[found] == wanted)
