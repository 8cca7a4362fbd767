"""The adjacencies of one operator call, and what layers may ask about their edges."""

from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.checks import label
from pyg_hetero_ext.engine.tape import count_rows
from pyg_hetero_ext.graph import cache
from pyg_hetero_ext.graph.formats import Adjacency
from pyg_hetero_ext.graph.wiring import Wire, Wiring
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.kernels.jobs import DST, SRC
from pyg_hetero_ext.ops.library import apply
from pyg_hetero_ext.tracing import constant, is_traced


def edge_argument(edge_type: Any) -> Any:
    """The name of the argument that holds these edges; ``None`` stands for a layer's only graph."""
    return "edge_index" if edge_type is None else ("edge_index_dict", edge_type)


class Edges:
    """Collects the arguments of a ``Wiring``, its tensors, and the sizes that it refers to."""

    wires: list[Wire]
    tensors: list[Tensor]
    sized: list[Any]

    def __init__(self, scope: object = None, symmetric: Tensor | None = None) -> None:
        """``symmetric`` has the coefficients of ``"sym"``, if more edges count than these."""
        self.symmetric = symmetric
        self.wires, self.tensors, self.sized = [], [], []
        self.scope, self.num_types, self.num_edges = scope, 0, 0
        self.sorted_side: int | None = None

    def size(self, nodes: Tensor | int) -> int:
        """The place among the sizes of a number of nodes, or of the rows of their features."""
        if isinstance(nodes, Tensor):
            for at, known in enumerate(self.sized):
                if known is nodes:
                    return at
        self.sized.append(nodes)
        return len(self.sized) - 1

    def add(
        self,
        name: Any,
        adjacency: Adjacency,
        src: Tensor | int,
        dst: Tensor | int,
        self_loops: bool = False,
    ) -> int:
        """Adds a relation between these nodes, and returns its number."""
        for end, recorded, given in zip(("source", "destination"), adjacency.size, (src, dst)):
            if recorded is not None and recorded != count_rows([given])[0]:
                raise ValueError(
                    f"{label(name)} has {recorded} {end} nodes, "
                    f"but the features have {count_rows([given])[0]}"
                )
        compressed, row = adjacency.ptr is not None, adjacency.sorted_row
        side = None if row is None else row ^ adjacency.flip
        self.sorted_side = side if not self.wires or side == self.sorted_side else None
        ends = (self.size(src), self.size(dst))
        self.wires.append((label(name), *ends, adjacency.flip, compressed, bool(self_loops)))
        self.tensors += [t for t in (adjacency.ids, adjacency.ptr) if t is not None]
        self.num_edges = self.num_edges + adjacency.num_edges()
        return len(self.wires) - 1

    def add_types(self, edge_type: Tensor, num_types: int) -> None:
        """Splits the only adjacency into relations."""
        self.tensors.append(edge_type)
        self.num_types, self.sorted_side = constant(num_types), None

    def nodes(self, side: int) -> Tensor | int:
        """What ``add`` was given for that end of the first adjacency."""
        return self.sized[self.wires[0][1 + side]]  # type: ignore[index]

    def num_nodes(self) -> tuple[int, ...]:
        """The first adjacency's numbers of sources and destinations."""
        return tuple(count_rows([self.nodes(SRC), self.nodes(DST)]))

    def _ask(self, name: str, options: Any, operands: list[Tensor], dtype: torch.dtype) -> Tensor:
        count = operands[0].size(0) if operands else self.num_edges
        spec, sizes = (name, tuple(self.wires), self.num_types, *options), count_rows(self.sized)
        return apply(spec, operands, self.tensors, [*sizes, count], dtype, scope=self.scope)[0]

    def table(self) -> tuple[Tensor, int]:
        """[4, edges]: source, destination, relation and destination slot; and a number of slots.

        Traced shapes may not depend on data, so there the slots are padded to one per edge.
        """
        table = self._ask("edge_table", (), [], torch.long)
        if is_traced():
            return table, table.size(1)
        wiring, sizes = Wiring(self.wires, self.num_types), count_rows(self.sized)
        return table, cache.find(wiring, self.tensors, sizes, self.scope).starts[DST][-1]

    def coefficients(
        self, norm: str, dtype: torch.dtype, weight: Tensor | None = None, groups: Any = ()
    ) -> Tensor:
        """Each edge's normalisation, which is yet to meet its ``weight``; see ``norms.scales``."""
        if norm == "sym" and self.symmetric is not None:
            return self.symmetric
        operands = [weight] if weight is not None and norm == "sym" else []
        return self._ask(
            "coefficients", (norm, groups, len(operands) > 0), operands, sum_dtype(dtype)
        )
