"""R-GCN's product for nodes without features, whose messages are rows of the weights."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyg_hetero_ext.checks import check_ranges
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.kernels.jobs import SRC, Job
from pyg_hetero_ext.kernels.lookup import Lookup, sparse_basis_products
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.ops.linear import Linear
from pyg_hetero_ext.ops.operator import Call, Grads
from pyg_hetero_ext.ops.twin import EdgeList, checked


@memoised
def _of_nodes(topology: Topology, num_ids: int) -> Lookup:
    return Lookup(topology.nodes(SRC), topology.by_relation(SRC), num_ids)


def _basis_products(call: Call, lookup: Lookup, *arguments: Any) -> tuple[Tensor | None, ...]:
    """The fused kernels add an id's slots in one run, which is too long if many nodes share it."""
    kit, longest = call.kit, max(call.kit.POLICY.longest_sum, lookup.by_relation.num_rows)
    if call.extra is not None and lookup.by_node.longest > longest:
        return sparse_basis_products(kit.spmm, kit.sddmm, lookup, *arguments)
    return kit.basis_products(lookup, *arguments)


class Featureless(Linear, name="featureless"):
    """``Linear``, whose first job reads source slots that are looked up in its source, the table.

    The table is [relations, ids, out], or [bases, ids, out] with the operand ``comp``, which is
    [relations, bases] or else -1. ``call.extra`` has each source's id, or is ``None``.
    """

    def __init__(self, comp: int, *linear: Any) -> None:
        super().__init__(*linear)
        self.table, self.comp = self.layout.jobs[0].source, comp
        self.uses = [[*self.uses[0], *[comp] * (comp >= 0)]]

    def _lookup(self, call: Call, table: Tensor) -> Lookup:
        lookup = _of_nodes(call.topology, table.size(1))
        if call.extra is None:
            return lookup
        check_ranges([("x", "node id", call.extra, lookup.num_ids)])
        ids = call.extra.int().index_select(0, lookup.node)
        return Lookup(ids, lookup.by_relation, lookup.num_ids)

    def _with_slots(self, call: Call, operands: list[Any], lookup: Lookup) -> list[Any]:
        table, given = operands[self.table].to(call.working), operands.copy()
        if self.comp < 0:
            given[self.table] = call.kit.spmm(lookup.table_rows(0), table.flatten(0, 1))
        else:
            comp, wanted = operands[self.comp].to(sum_dtype(call.dtype)), (False, False, True)
            given[self.table] = _basis_products(call, lookup, table, comp, None, wanted)[2]
        return given

    def forward(self, call: Call, operands: list[Any]) -> tuple[list[Tensor], Sequence[Tensor]]:
        if call.extra is not None:  # The backward pass reads the ids, which the caller may edit.
            call.extra = call.extra.clone()
        lookup = self._lookup(call, operands[self.table])
        return super().forward(call, self._with_slots(call, operands, lookup))

    def backward(
        self,
        call: Call,
        operands: list[Any],
        saved: Sequence[Tensor],
        grads: Grads,
        live: tuple[bool, ...],
        needs: tuple[bool, ...],
    ) -> list[Tensor | None]:
        table = operands[self.table].to(call.working)
        lookup, wanted = (
            self._lookup(call, table),
            (needs[self.table], self.comp >= 0 and needs[self.comp], False),
        )
        if self.edge_weights is not None and needs[self.edge_weights.places[0]]:
            given = self._with_slots(call, operands, lookup)
        else:  # Nothing reads the slots, but they give their gradient its shape.
            given = operands.copy()
            given[self.table] = table.new_empty(lookup.node.numel(), table.size(2))
        with_slots = tuple([any(wanted) if at == self.table else n for at, n in enumerate(needs)])
        found: list[Any] = super().backward(call, given, saved, grads, live, with_slots)
        to_slots = found[self.table]
        if self.comp >= 0 and any(wanted):
            comp = operands[self.comp].to(sum_dtype(call.dtype))
            products = _basis_products(call, lookup, table, comp, to_slots, wanted)
            found[self.table], found[self.comp] = products[:2]
        elif wanted[0]:
            matrix = lookup.table_rows(0).transposed
            found[self.table] = call.kit.spmm(matrix, to_slots).resize_(table.shape)
        return found

    def messages(
        self, call: Call, job: Job, edges: EdgeList, operands: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        table, ids = operands[self.table], edges.src
        if call.extra is not None:
            ids = checked(call.extra, table.size(1)).index_select(0, ids)
        relation = ids * 0 if edges.relation is None else edges.relation
        if self.comp < 0:
            return table.flatten(0, 1).index_select(0, relation * table.size(1) + ids), edges.dst
        mix = operands[self.comp].index_select(0, relation).t().unsqueeze(2)
        return (mix * table.index_select(1, ids)).sum(0), edges.dst
