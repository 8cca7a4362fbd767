"""A graph as operators see it: the caller's tensors and integers that say how to read them.

That is all a custom op can be given, so compiled and eager calls share one description and look
their plans up in the same way.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from pyg_hetero_ext.checks import label
from pyg_hetero_ext.kernels.csr import INDEX_LIMIT
from pyg_hetero_ext.plan import cache
from pyg_hetero_ext.plan.adjacency import Adjacency

Built = TypeVar("Built")

NORMS = ("sum", "mean", "sym", "node", "gcn")
# What a product reads and writes: nodes and nodes, destination slots and nodes, nodes and edges.
NODES, FROM_SLOTS, TO_EDGES = range(3)


def replaced(record: Any, **changes: Any) -> Any:
    """A named tuple's ``_replace``, which ``torch.compile`` cannot trace in torch 2.7."""
    return type(record)(
        *[changes.get(name, old) for name, old in zip(type(record)._fields, record)]
    )


class Options(NamedTuple):
    num_src: int = 0
    num_dst: int = 0
    num_relations: int = 1
    norm: int = 0  # a position in NORMS
    typed: int = 0  # whether an edge_type follows the adjacency; else each part is a relation
    num_ids: int = 0  # if positive, the last tensor holds each source's id, below this bound
    view: int = NODES
    num_slots: int = 0  # the rows of the input under FROM_SLOTS, padding included
    float64: int = 0


class Part(NamedTuple):
    """One adjacency. Its node ``i`` is node ``offset + i * stride`` of the whole graph."""

    num_src: int
    num_dst: int
    src_offset: int
    src_stride: int
    dst_offset: int
    dst_stride: int
    self_loops: int  # if set, the given loops are dropped and one per node is appended
    flip: int
    compressed: int


class Graph:
    """Lives for one call, so that its backward pass uses the plan that was checked for it."""

    _plans: dict[Callable[["Graph"], Any], Any]

    def __init__(
        self,
        options: Options,
        tensors: Sequence[Tensor] = (),
        parts: Sequence[Part] = (),
        names: Sequence[Any] = (),
    ) -> None:
        self.options = options
        self.tensors = list(tensors)
        self.parts = list(parts)
        self.names = list(names)
        self._plans = {}

    def add(
        self,
        name: Any,
        adjacency: Adjacency,
        size: tuple[int, int],
        placement: tuple[int, int, int, int] = (0, 1, 0, 1),
        self_loops: bool = False,
    ) -> None:
        for count in (self.options.num_src, self.options.num_dst, adjacency.num_edges()):
            if count >= INDEX_LIMIT:
                raise ValueError(
                    f"The graph has {count:,} nodes or edges; the limit is {INDEX_LIMIT:,}"
                )
        for end, recorded, given in zip(("source", "destination"), adjacency.size, size):
            if recorded is not None and recorded != given:
                raise ValueError(
                    f"{label(name)} has {recorded} {end} nodes, but the features have {given}"
                )
        self.tensors.append(adjacency.ids)
        if adjacency.ptr is not None:
            self.tensors.append(adjacency.ptr)
        flags = (int(self_loops), int(adjacency.flip), int(adjacency.ptr is not None))
        self.parts.append(Part(*size, *placement, *flags))
        self.names.append(name)

    def adjacencies(self) -> list[Adjacency]:
        found, at = [], 0
        for part in self.parts:
            ptr = self.tensors[at + 1] if part.compressed else None
            found.append(Adjacency(self.tensors[at], ptr, bool(part.flip)))
            at += 1 + part.compressed
        return found

    def num_edges(self) -> int:
        """Before self-loops are replaced."""
        return sum([adjacency.num_edges() for adjacency in self.adjacencies()])

    def with_options(self, **changes: int) -> "Graph":
        return Graph(replaced(self.options, **changes), self.tensors, self.parts, self.names)

    def plan(self, build: Callable[["Graph"], Built]) -> Built:
        """``build(self)``, from the cache if it is there and still right."""
        if build not in self._plans:
            key = (build, self.options, *self.parts)
            self._plans[build] = cache.lookup(self.tensors, key, lambda: build(self))
        return self._plans[build]

    def pack(self) -> tuple[list[int], str]:
        numbers = [*self.options, *[number for part in self.parts for number in part]]
        # No line breaks: Inductor copies arguments into comments. Labels escape both.
        return numbers, "\t".join([label(name) for name in self.names])

    @staticmethod
    def unpack(tensors: Sequence[Tensor], numbers: Sequence[int], names: str) -> "Graph":
        first, step = len(Options._fields), len(Part._fields)
        parts = [Part(*numbers[at : at + step]) for at in range(first, len(numbers), step)]
        return Graph(Options(*numbers[:first]), tensors, parts, names.split("\t"))
