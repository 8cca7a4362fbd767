"""Putting one operator call together from terms."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.checks import check_float, check_shape, label, product_dtype
from pyg_hetero_ext.engine.edges import Edges, edge_argument
from pyg_hetero_ext.engine.tape import Tape, count_rows, draw_keys
from pyg_hetero_ext.engine.terms import AttentionTerm, LinearTerm, PairTerm, Projection
from pyg_hetero_ext.graph.features import densify
from pyg_hetero_ext.graph.formats import read_adjacency
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.kernels.jobs import DST_NODES, ONES, ROWS, SRC_NODES
from pyg_hetero_ext.tracing import constant

Shape = tuple[int, int, int]


def block_shape(shape: Sequence[int], transposed: bool = False) -> Shape:
    """A ``Job``'s shape, from that of one relation's weight: [in, out] or [blocks, in, out]."""
    blocks, rows, columns = (1, *shape) if len(shape) == 2 else shape
    rows, columns = constant(rows), constant(columns)
    return (constant(blocks), *((columns, rows) if transposed else (rows, columns)))


class Step:
    """The operands and outputs of one call, and the jobs that add roots and biases to those.

    Attributes:
        members: for each output's key, the edge types that add up to it.
    """

    operands: list[Tensor]
    members: dict[tuple[Hashable, int], list[Any]]
    features: list[tuple[int, str]]
    outputs: list[tuple[int, int]]
    _inputs: list[tuple[Tensor, bool, int]]
    _targets: dict[Hashable, int]
    _roots: dict[tuple[int, int, Shape, bool], list[int]]
    _biases: dict[int, list[int]]

    def __init__(self, edges: Edges, like: Tensor) -> None:
        """The outputs get the dtype that products with ``like`` have."""
        self.edges, self.dtype, self.device = edges, product_dtype(like), like.device
        self.operands, self.features, self.outputs, self._inputs = [], [], [], []
        self.members, self._targets, self._roots, self._biases = {}, {}, {}, {}
        self._compared_rows = False

    def operand(self, tensor: Tensor) -> int:
        self.operands.append(tensor)
        return len(self.operands) - 1

    def input(self, name: Any, x: Tensor, shape: Shape, weight: Tensor | None) -> int:
        """The place of features that meet ``weight``. Each tensor is passed and scanned once."""
        if weight is not None:
            check_float(name, x, weight)
        check_shape(name, x, "nodes", shape[0] * shape[1])
        skips_zeros = weight is not None and shape[0] == 1 and not x.requires_grad
        for known, skipping, at in self._inputs:
            if known is x and skipping == skips_zeros:
                return at
        at = self.operand(x if skips_zeros else densify(x, name))
        self._inputs.append((x, skips_zeros, at))
        self.features += [(at, label(name))] if skips_zeros else []
        return at

    def target(self, group: Hashable, member: Any, nodes: Tensor | int, width: int) -> int:
        """The output that ``member`` adds to. A group gets one for each width."""
        width = constant(width)
        key = (group, width)
        if key not in self._targets:
            self._targets[key], self.members[key] = len(self.outputs), []
            self.outputs.append((self.edges.size(nodes), width))
        at = self._targets[key]
        known = self.edges.sized[self.outputs[at][0]]
        self._compared_rows = self._compared_rows or known is not nodes
        if known is not nodes and (counts := count_rows([known, nodes]))[0] != counts[1]:
            raise ValueError(
                f"{self.members[key]} and {member} have {counts[0]} and {counts[1]} destinations, "
                "so their outputs cannot be merged"
            )
        self.members[key] += [] if member is None else [member]
        return at

    def add_self(
        self,
        target: int,
        name: Any,
        x: Tensor | None,
        root: Tensor | None,
        bias: Tensor | None,
        transposed: bool = False,
    ) -> None:
        """Adds ``x @ root + bias``. Roots that meet one ``x`` are summed and multiplied once."""
        width = self.outputs[target][1]
        if x is not None and root is not None:
            check_shape("root", root, *((width, "in") if transposed else ("in", width)))
            shape = block_shape(root.shape, transposed)
            key = (target, self.input(name, x, shape, root), shape, transposed)
            self._roots.setdefault(key, []).append(self.operand(root))
        if bias is not None:
            check_shape("bias", bias, width)
            self._biases.setdefault(target, []).append(self.operand(bias))

    def self_jobs(self) -> list[tuple[Any, ...]]:
        roots = [
            (ROWS, source, ROWS, target, tuple(weights), shape, transposed)
            for (target, source, shape, transposed), weights in self._roots.items()
        ]
        return roots + [
            (ONES, -1, ROWS, target, tuple(biases), (1, 1, self.outputs[target][1]))
            for target, biases in self._biases.items()
        ]

    def _run(self, tape: Tape, spec: Any, **options: Any) -> dict[Any, Tensor]:
        """The outputs, by their groups and members."""
        for operand in self.operands:
            if operand.device != self.device:
                raise ValueError(f"A term has tensors on {self.device} and on {operand.device}")
        # A replay would not compare them, and kernels would read past the shorter tensor.
        tape.is_void = tape.is_void or self._compared_rows
        edges = self.edges
        given = (spec, self.operands, edges.tensors, edges.sized, self.dtype)
        outputs = tape.run(*given, sorted_side=edges.sorted_side, **options)
        keys = [(group, tuple(members)) for (group, _), members in self.members.items()]
        return dict(zip(keys, outputs))


class LinearStep(Step):
    jobs: list[tuple[Any, ...]]
    edge_weights: list[int]

    def __init__(self, edges: Edges, like: Tensor, norm: str = "sum") -> None:
        super().__init__(edges, like)
        self.norm, self.jobs, self.edge_weights = norm, [], []

    def add(self, edge_type: Any, group: Hashable, term: LinearTerm) -> None:
        name, width = edge_argument(edge_type), term.x_src.shape[-1:]
        sizes = (*width, *width) if term.weight is None else term.weight.shape
        shape = block_shape(sizes, term.transposed)
        source = self.input("x", term.x_src, shape, term.weight)
        adjacency = read_adjacency(name, term.edge_index, term.x_src.device)
        relation = self.edges.add(name, adjacency, term.x_src, term.x_dst, term.self_loops)
        target = self.target(group, edge_type, term.x_dst, shape[0] * shape[2])
        weights = () if term.weight is None else (self.operand(term.weight),)
        self.jobs.append(
            (SRC_NODES, source, DST_NODES, target, weights, shape, term.transposed, relation)
        )
        self.add_edge_weight(term.edge_weight)
        self.add_self(target, "x", term.x_dst, term.root, term.bias, term.transposed)

    def add_edge_weight(self, edge_weight: Tensor | None) -> None:
        """That of the last adjacency."""
        self.edge_weights.append(-1 if edge_weight is None else self.operand(edge_weight))

    def spec(self) -> tuple[Any, ...]:
        edges, jobs = self.edges, (*self.jobs, *self.self_jobs())
        weights = tuple(self.edge_weights) if any([at >= 0 for at in self.edge_weights]) else ()
        graph = (tuple(edges.wires), edges.num_types, tuple(self.features))
        return *graph, tuple(self.outputs), jobs, self.norm, weights

    def run(
        self, tape: Tape, head: Any = ("linear",), ids: Tensor | None = None
    ) -> dict[Any, Tensor]:
        return self._run(tape, (*head, *self.spec()), extra=ids)


class AttentionStep(Step):
    """For terms with the same heads, slope and dropout as ``first``.

    Attributes:
        keys: the random bits of the dropout mask, or ``None``.
    """

    relations: list[tuple[Any, ...]]
    edge_logits: list[int]

    def __init__(self, edges: Edges, first: AttentionTerm) -> None:
        super().__init__(edges, first.att_src)
        check_shape("att_src", first.att_src, 1, "heads", "channels")
        self.first, self.relations, self.edge_logits = first, [], []
        self.heads, self.channels = constant(first.att_src.size(1)), constant(first.att_src.size(2))
        self.num_keys = self.heads + 1 if first.dropout > 0 else 0
        self.keys = draw_keys(self.num_keys, first.att_src.device)

    def _end(self, x: Tensor, weight: Tensor | None, vector: Tensor, transposed: bool) -> Any:
        width = self.heads * self.channels
        check_shape("an attention vector", vector, 1, self.heads, self.channels)
        if weight is None:
            check_float("x", x, x if x.dtype == sum_dtype(vector.dtype) else vector)
            return self.input("x", x, (1, width, width), None), width, -1, self.operand(vector)
        weight = weight if transposed else weight.t()
        check_shape("an attention term's weight", weight, width, "in")
        shape = block_shape(weight.shape, True)
        return (
            self.input("x", x, shape, weight),
            shape[1],
            self.operand(weight),
            self.operand(vector),
        )

    def add(self, edge_type: Any, group: Hashable, term: AttentionTerm) -> None:
        name, x_dst, weight_dst, att_dst = (
            edge_argument(edge_type),
            term.x_dst,
            term.weight_dst,
            term.att_dst,
        )
        if x_dst is None:  # The destinations add nothing to the logits.
            x_dst, att_dst = att_dst.new_zeros(term.num_dst, 1), att_dst.detach()
            weight_dst = att_dst.new_zeros((att_dst.numel(), 1)[:: 1 if term.transposed else -1])
        src = self._end(term.x_src, term.weight_src, term.att_src, term.transposed)
        dst = self._end(x_dst, weight_dst, att_dst, term.transposed)
        adjacency = read_adjacency(name, term.edge_index, term.x_src.device)
        self.edges.add(name, adjacency, term.x_src, x_dst, term.self_loops)
        width = self.channels * (self.heads if term.concat else 1)
        target = self.target(group, edge_type, x_dst, width)
        self.relations.append((target, src, dst))
        if term.edge_logit is not None:
            check_shape("edge_logit", term.edge_logit, "edges", self.heads)
        self.edge_logits.append(-1 if term.edge_logit is None else self.operand(term.edge_logit))
        self.add_self(target, "x", term.x_dst, term.root, term.bias, term.transposed)

    def run(self, tape: Tape, head: Any = ("attention",)) -> dict[Any, Tensor]:
        first, jobs = self.first, tuple(self.self_jobs())
        logits = tuple(self.edge_logits) if any([at >= 0 for at in self.edge_logits]) else ()
        graph = (tuple(self.edges.wires), tuple(self.features), tuple(self.outputs))
        heads = (len(self.operands), self.heads, self.channels, bool(first.concat))
        spec = (*head, *graph, *heads, tuple(self.relations), logits, jobs)
        scalars = (float(first.negative_slope), float(first.dropout))
        options = {"scalars": scalars, "extra": self.keys, "num_keys": self.num_keys}
        return self._run(tape, spec, **options)


class PairStep(Step):
    """For terms with the same parts and options as ``first``."""

    relations: list[tuple[Any, ...]]
    tied: list[int]

    def __init__(self, edges: Edges, first: PairTerm, like: Tensor) -> None:
        super().__init__(edges, like)
        self.first, self.relations, self.tied = first, [], []
        self.heads, self.channels = constant(first.heads), constant(first.channels)
        self.num_keys = self.heads + 1 if first.dropout > 0 else 0
        self.keys = draw_keys(self.num_keys, like.device)

    def _projected(self, part: Projection, of_edges: bool = False) -> tuple[Any, ...]:
        (x, weight, bias), width = part, self.heads * self.channels
        transposed = weight is not None and weight.dim() == 2
        shape = block_shape((width, width) if weight is None else weight.shape, transposed)
        if shape[0] * shape[2] != width:
            raise ValueError(f"A weight gives {shape[0] * shape[2]} channels for heads of {width}")
        if bias is not None:
            check_shape("bias", bias, width)
        source = self.operand(x) if of_edges else self.input("x", x, shape, weight)
        places = [-1 if t is None else self.operand(t) for t in (part.weight, part.bias)]
        return source, *places, shape, transposed

    def add(self, edge_type: Any, group: Hashable, term: PairTerm) -> None:
        name, x_src, x_dst = edge_argument(edge_type), term.key.x, term.query.x
        given = [part for part in (term.query, term.key, term.value) if part is not None]
        parts = tuple([self._projected(part) for part in given])
        adjacency = read_adjacency(name, term.edge_index, x_src.device)
        self.edges.add(name, adjacency, x_src, x_dst, term.self_loops)
        target = self.target(group, edge_type, x_dst, self.output_width())
        of_edges = () if term.edge is None else self._projected(term.edge, True)
        if term.vector is not None:
            check_shape("att", term.vector, 1, self.heads, self.channels)
        vector = -1 if term.vector is None else self.operand(term.vector)
        self.relations.append((target, parts, of_edges, vector))
        self.add_self(target, "x", x_dst, term.root, term.bias, True)

    def output_width(self) -> int:
        return self.channels * (self.heads if self.first.concat else 1)

    def tie(self, tensor: Tensor) -> None:
        """Gives ``tensor`` a gradient, if only one of zeros, whichever output is used."""
        known = [at for at, operand in enumerate(self.operands) if operand is tensor]
        self.tied.append(known[0] if known else self.operand(tensor))

    def run(self, tape: Tape) -> dict[Any, Tensor]:
        first, jobs = self.first, tuple(self.self_jobs())
        graph = (tuple(self.edges.wires), tuple(self.features), tuple(self.outputs))
        heads = (len(self.operands), self.heads, self.channels, bool(first.concat))
        rest = (tuple(self.relations), bool(first.joint), tuple(self.tied), jobs)
        scalars = (float(first.factor), float(first.dropout))
        options = {"scalars": scalars, "extra": self.keys, "num_keys": self.num_keys}
        return self._run(tape, ("paired", *graph, *heads, *rest), **options)


def has_gradient_hooks(tensors: Sequence[Tensor | None]) -> bool:
    """Whether outputs need nodes of their own.

    Autograd calls a tensor's hook with ``None`` if its node ran and found no gradient. PyG's users
    never see that, since there such a node does not run.
    """
    if torch.compiler.is_compiling():
        return False
    return any(isinstance(tensor, Tensor) and tensor._backward_hooks for tensor in tensors)
