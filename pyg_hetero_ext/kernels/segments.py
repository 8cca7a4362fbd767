"""The operands of a segment matmul: runs of rows that share a weight matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr, count_up


@dataclass(eq=False)
class Segments:
    """Consecutive non-empty runs of rows, described on the host.

    ``boundary`` is a row at which a run starts and which no tile of work may straddle.
    """

    sizes: list[int]
    relations: list[int]
    num_relations: int
    boundary: int = 0

    def __post_init__(self) -> None:
        self.num_rows = sum(self.sizes)


@dataclass(eq=False)
class Side:
    """How the slots relate to the nodes at one end of the edges.

    The slots from ``first_copied`` on each copy one ``node``. Those from ``first_summed`` on
    each sum over their edges, through a row of ``collect``.
    """

    node: Tensor
    first_copied: int
    collect: Csr
    first_summed: int
    num_edges: int

    @cached_property
    def spread(self) -> Csr:
        """The transpose of both maps: [nodes, slots]. Copies get edge number ``num_edges``."""
        node, collect, copies = self.node, self.collect, self.node.numel()
        assert collect.edge is not None
        copied = count_up(self.first_copied, self.first_copied + copies, node)
        value = collect.value
        return Csr.from_entries(
            torch.cat([collect.col, node]),
            torch.cat([collect.rows() + self.first_summed, copied]),
            (collect.num_cols, collect.num_rows + copies),
            None if value is None else torch.cat([value, value.new_ones(copies)]),
            torch.cat([collect.edge, torch.full_like(node, self.num_edges)]),
        )


class Rows(NamedTuple):
    """The rows of ``table`` itself or, with a ``side``, its slots, which kernels form on demand.

    The table is ``None`` if no wanted product reads it.
    """

    table: Any
    side: Side | None = None
    edge_weight: Tensor | None = None


def products(
    backend: ModuleType,
    segments: Segments,
    left: Rows,
    weight: Tensor,
    right: Rows,
    wanted: Sequence[int],
    transposed: bool,
) -> tuple[Any, Any, Any]:
    """``segment_products`` for a weight with or without blocks and relations, in either layout."""
    shape = weight.shape
    if len(shape) < 4:
        weight = weight.unsqueeze(1) if len(shape) == 3 else weight.view(1, 1, *shape)
    if transposed:
        to_right, outer, to_left = backend.segment_products(
            segments, right, weight, left, wanted[::-1]
        )
    else:
        to_left, outer, to_right = backend.segment_products(segments, left, weight, right, wanted)
    return to_left, None if outer is None else outer.resize_(shape), to_right
