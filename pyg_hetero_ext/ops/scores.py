"""The gradients of each edge's scores, at the slots of its two ends."""

from types import ModuleType

from torch import Tensor

from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.jobs import DST, SRC
from pyg_hetero_ext.kernels.softmax import Additive


def dot_backward(
    kit: ModuleType, topology: Topology, queries: Tensor, keys: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the queries and the keys, from that of their dot products."""
    by_src, by_dst = topology.matrix(SRC), topology.matrix(DST)
    return kit.head_sums(by_dst, keys, grad), kit.head_sums(by_src, queries, grad)


def additive_backward(
    kit: ModuleType, topology: Topology, terms: Additive, grad: Tensor, to_keys: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the queries, of the keys, and of each relation's vector.

    ``terms`` has the destinations as its rows. The keys' gradient is added to any ``to_keys``.
    """
    to_queries, shares = _one_side(kit, topology.matrix(DST), terms, grad, None, True)
    to_vectors = kit.spmm(topology.by_relation(DST), shares)
    del shares
    swapped = Additive(
        terms.far, terms.own, terms.vectors, topology.slot_relations(SRC), *terms[4:]
    )
    to_keys = _one_side(kit, topology.matrix(SRC), swapped, grad, to_keys, False)[0]
    return to_queries, to_keys, to_vectors


def _one_side(
    kit: ModuleType, matrix: Csr, terms: Additive, grad: Tensor, total: Tensor | None, shares: bool
) -> tuple[Tensor, Tensor | None]:
    pieces = matrix.cut(kit.POLICY.longest_softmax)
    if pieces is None:
        return kit.additive_gradients(matrix, terms, grad, total, shares)
    own, pick = (table.index_select(0, pieces.owner) for table in (terms.own, terms.pick))
    found = kit.additive_gradients(
        pieces.matrix, terms._replace(own=own, pick=pick), grad, None, shares
    )
    to_own, to_vectors = (None if t is None else kit.spmm(pieces.merge, t) for t in found)
    assert to_own is not None
    return to_own if total is None else total.add_(to_own), to_vectors
