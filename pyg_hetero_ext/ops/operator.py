"""What an operator is, and one call of it."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import compress, count, pairwise
from operator import attrgetter, is_not
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyg_hetero_ext import kernels
from pyg_hetero_ext.graph import cache
from pyg_hetero_ext.graph.features import densify, non_zeros
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.graph.wiring import Wire, Wiring
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.kernels.jobs import DST
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.ops.twin import EdgeList, read_edges

# An operator's name and the arguments of its class, in tuples of strings and integers.
Spec = tuple[Any, ...]
Grads = Sequence[Tensor | None]

_dtype_of = attrgetter("dtype")
is_given: Any = functools.partial(is_not, None)


class Operator:
    """Everything about a layer's work that is fixed when the model is built.

    A subclass's ``forward`` and ``backward`` are written on a kit of kernels, and its ``twin`` in
    plain torch.

    Attributes:
        outputs: each output's place among the sizes, which gives its rows, and its width.
        uses: for each output, the operands that it depends on.
        features: the name of each operand whose zeros may be skipped.
    """

    by_name: ClassVar[dict[str, type["Operator"]]] = {}
    outputs: Sequence[tuple[int, int]]
    uses: Sequence[Sequence[int]]

    def __init_subclass__(cls, name: str | None) -> None:
        if name is not None:
            Operator.by_name[name] = cls

    def __init__(
        self, wires: Sequence[Wire], num_types: int = 0, features: Sequence[tuple[int, str]] = ()
    ) -> None:
        self.wiring = Wiring(wires, num_types) if wires else None
        self.features = dict(features)

    def topology(self, call: "Call") -> Topology | None:
        if self.wiring is None:
            return None
        return cache.find(self.wiring, call.edges, call.sizes, call.scope, call.sorted_side)

    def forward(self, call: "Call", operands: list[Any]) -> tuple[list[Tensor], Sequence[Tensor]]:
        """The outputs, which the caller may edit, and what ``backward`` needs besides operands."""
        raise NotImplementedError

    def backward(
        self,
        call: "Call",
        operands: list[Any],
        saved: Sequence[Tensor],
        grads: Grads,
        live: tuple[bool, ...],
        needs: tuple[bool, ...],
    ) -> list[Tensor | None]:
        """A gradient for exactly the operands in ``needs``, from those of the ``live`` outputs."""
        raise NotImplementedError

    def twin(self, call: "Call", graph: list[EdgeList], operands: list[Tensor]) -> list[Tensor]:
        """The outputs again; see ``twin.py``. The operands are dense, in float32 or float64."""
        raise NotImplementedError

    def edge_lists(self, call: "Call") -> list[EdgeList]:
        """From the call's topology if it has one, since the caller may have edited the tensors."""
        wiring, topology = self.wiring, call.topology
        if wiring is None:
            return []
        if topology is None:
            parts = read_edges(wiring, call.edges, call.sizes)
        elif wiring.num_types:
            parts = [topology.pairs(), edge_relations(topology)]
        else:
            parts = list(
                topology.pairs().split([b - a for a, b in pairwise(topology.edge_starts)], 1)
            )
        types = (parts.pop(), wiring.num_types) if wiring.num_types else ()
        ends = zip(parts, wiring.src, wiring.dst)
        return [
            EdgeList(e[0], e[1], call.sizes[src], call.sizes[dst], *types) for e, src, dst in ends
        ]

    def shapes(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        return [(sizes[at], width) for at, width in self.outputs]

    def allocate(self, sizes: Sequence[int], like: Tensor, dtype: torch.dtype) -> list[Tensor]:
        return [like.new_empty(shape, dtype=dtype) for shape in self.shapes(sizes)]

    @memoised
    def reached(self, live: tuple[bool, ...], needs: tuple[bool, ...]) -> tuple[bool, ...]:
        """The operands that get a gradient: as in PyG, the others get ``None`` and not zeros."""
        used = {at for alive, uses in zip(live, self.uses) if alive for at in uses}
        return tuple([need and at in used for at, need in enumerate(needs)])

    @memoised
    def constant_outputs(self, needs: tuple[bool, ...]) -> list[int]:
        return [at for at, uses in enumerate(self.uses) if not any(needs[use] for use in uses)]


@functools.lru_cache(1024)
def operator_for(spec: Spec) -> Operator:
    return Operator.by_name[spec[0]](*spec[1:])


class Call:
    """One call of an operator. It lives until its backward pass, which so has the same graph.

    Args:
        edges: the tensors of the operator's wiring.
        sizes: numbers of nodes, which the operator names by their places.
        dtype: that of the outputs.
        scalars: the operator's floats.
        extra: integers that are no part of the graph, such as random keys.
        scope: see ``cache.find``.
        sorted_side: a side by whose nodes the edges claim to be sorted.
    """

    kit: ModuleType
    topology: Any = None
    working: torch.dtype  # The dtype that the kit computes in.

    def __init__(
        self,
        operator: Operator,
        edges: Sequence[Tensor],
        sizes: Sequence[int],
        dtype: torch.dtype,
        scalars: Sequence[float] = (),
        extra: Tensor | None = None,
        scope: object = None,
        sorted_side: int | None = None,
    ) -> None:
        self.operator, self.edges, self.sizes, self.dtype = operator, edges, sizes, dtype
        self.scalars, self.extra, self.scope, self.sorted_side = scalars, extra, scope, sorted_side
        self.sparse: dict[int, Csr] = {}

    def forward(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        device, operator, dtype = (operands or self.edges)[0].device, self.operator, self.dtype
        if (context := _context(device)) is not None:
            with context:
                return self.forward(operands)
        self.device = device
        self.kit = kit = kernels.backend(device)
        self.working = dtype if kit.SUPPORTS_HALF else sum_dtype(dtype)
        self.topology = operator.topology(self)
        for at, name in operator.features.items():
            x = operands[at]
            if x.layout is not torch.strided or x.shape[1] >= kit.POLICY.scan_width:
                found = non_zeros(kit, name, x, sum_dtype(dtype))
                if found is not None:
                    self.sparse[at] = found
        outputs, saved = operator.forward(self, self._prepared(operands, self.sparse))
        if outputs[0].dtype is not dtype and outputs[0].is_floating_point():
            outputs = [out.to(dtype) for out in outputs]
        return outputs, saved

    def backward(
        self, operands: Sequence[Tensor], saved: Sequence[Tensor], grads: Grads, needs: Any
    ) -> list[Tensor | None]:
        if (context := _context(self.device)) is not None:
            with context:
                return self.backward(operands, saved, grads, needs)
        live = tuple(map(is_given, grads))
        needs = self.operator.reached(live, needs)
        if True not in needs:
            return [None] * len(needs)
        sparse = self.sparse and {at: x for at, x in self.sparse.items() if not needs[at]}
        given = self._prepared(list(filter(is_given, grads)), {})
        grads = list(map(dict(zip(compress(count(), live), given)).get, range(len(live))))
        operands = self._prepared(operands, sparse)
        return self.operator.backward(self, operands, saved, grads, live, needs)

    def _prepared(self, tensors: Sequence[Tensor], sparse: dict[int, Csr]) -> list[Any]:
        """Kernels read raw memory. A gradient may be sparse, own no memory, or negate its own."""
        any_dtype = self.kit.SUPPORTS_HALF
        try:
            if (
                not sparse
                and all(map(Tensor.data_ptr, filter(Tensor.numel, tensors)))
                and all(map(Tensor.is_contiguous, tensors))
                and not any(map(Tensor.is_neg, tensors))
                and (any_dtype or set(map(_dtype_of, tensors)) <= {self.working})
            ):
                return list(tensors)
        except RuntimeError:  # A sparse tensor has no address.
            pass
        return [
            sparse.get(at) or _in_memory(tensor, tensor.dtype if any_dtype else self.working)
            for at, tensor in enumerate(tensors)
        ]

    def twin(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, in operations that every transform and exporter can follow."""
        self.device, dtype = (operands or self.edges)[0].device, self.dtype
        # Tables that a topology derives under a torch.func transform must not be cached.
        with nullcontext() if self.topology is None else torch._C._DisableFuncTorch():
            graph = self.operator.edge_lists(self)
        with _context(self.device) or nullcontext():
            given = [densify(operand).to(sum_dtype(dtype)) for operand in operands]
            return [out.to(dtype) for out in self.operator.twin(self, graph, given)]


def edge_relations(topology: Topology) -> Tensor:
    """Each edge's relation, in the caller's order."""
    return topology.slot_relations(DST).index_select(0, topology.edge_slots()[DST]).long()


def _in_memory(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    if tensor.numel() and (tensor.is_neg() or not tensor.data_ptr()):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor.to(dtype).contiguous()


def _context(device: torch.device) -> Any:
    """What kernels must run within, if anything: no autocast, and their own GPU."""
    kind = device.type
    if torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    if kind == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return None
