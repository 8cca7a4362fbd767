"""Bases that are linear layers, as one R-GCN: each edge type's weight is a mixture of theirs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, ModuleList

from pyg_hetero_ext.engine.edges import Edges
from pyg_hetero_ext.engine.guard import Guard
from pyg_hetero_ext.engine.schedule import Schedule
from pyg_hetero_ext.engine.steps import LinearStep, block_shape
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.engine.terms import LinearTerm
from pyg_hetero_ext.graph.formats import Adjacency, read_adjacency
from pyg_hetero_ext.kernels.jobs import DST_NODES, SRC_NODES
from pyg_hetero_ext.nn.convert.joined_graph import JoinedGraph
from pyg_hetero_ext.nn.relations import RelationCall, needs_degrees, term_of
from pyg_hetero_ext.nn.rules import RULES, not_matrices, pair
from pyg_hetero_ext.tracing import is_traced


class Bases(NamedTuple):
    """What the bases' terms have besides their inputs, which they share."""

    weights: list[Any]
    roots: tuple[Any, ...]
    biases: tuple[Any, ...]
    norm: str
    self_loops: bool
    transposed: bool


class LinearBases:
    """Runs one layer's bases. Copies and pickles start out empty, as those of a schedule do."""

    def __init__(self) -> None:
        # The operator gets every tensor as an argument, so its schedule has no layer to watch.
        self.schedule, self.owner = Schedule(), Module()
        self.known: tuple[Any, Guard, Bases] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LinearBases, ()

    def read(
        self, convs: ModuleList, graph: JoinedGraph, is_block: bool, args: Any, kwargs: Any
    ) -> tuple[Bases, tuple[Any, ...]] | str:
        """The bases with their sources, destinations and edge weights; or why there are none."""
        form = None
        is_plain = len(args) == 2 and args[1] is graph.pairs and not is_traced()
        if is_plain and all([v is None for v in kwargs.values()]) and not not_matrices(args[0]):
            form = (type(args[0]), is_block, RULES.get(type(convs[0])))
            if self.known is not None and self.known[0] == form and self.known[1].holds(convs):
                return self.known[2], (*pair(args[0]), None)
        tape = Tape()
        terms = _terms(tape, convs, graph, is_block, args, kwargs)
        if isinstance(terms, str):
            return terms
        first, weights = terms[0], [term.weight for term in terms]
        roots, biases = tuple([t.root for t in terms]), tuple([t.bias for t in terms])
        bases = Bases(weights, roots, biases, first.norm, first.self_loops, first.transposed)
        inputs = (first.x_src, first.x_dst, first.edge_weight)
        if form is not None and not tape.is_void:
            tensors = [t for t in (*weights, *roots, *biases) if t is not None]
            is_given = all([a is b for a, b in zip(inputs, (*pair(args[0]), None))])
            if is_given and all([type(tensor) is torch.nn.Parameter for tensor in tensors]):
                self.known = form, Guard(convs), bases
        return bases, inputs

    def run(
        self, bases: Bases, inputs: Any, graph: JoinedGraph, coefficients: Tensor, mask: Any
    ) -> Tensor:
        """``coefficients`` are [bases, edge types], and ``mask`` multiplies each edge's message."""
        (x_src, x_dst, edge_weight), norm, stacked = inputs, bases.norm, torch.stack(bases.weights)
        if bases.self_loops:
            if mask is not None:
                mask = F.pad(mask[graph.not_loops()], (0, x_dst.size(0)), value=1.0)
            graph = graph.with_loops(x_dst.size(0))
            coefficients = F.pad(coefficients, (0, 1), value=1.0)
        if norm == "gcn":
            norm, edge_weight = "sum", graph.gcn_shares(x_dst.size(0), stacked.dtype)
        if mask is not None:
            edge_weight = mask if edge_weight is None else mask * edge_weight
        weight = torch.mm(coefficients.t(), stacked.flatten(1)).view(-1, *stacked.shape[1:])
        options = ("node" if norm == "mean" else norm, bases.transposed, tuple(weight.shape))
        given = (x_src, x_dst, graph.pairs, graph.edge_type, weight, edge_weight)
        arguments = (*given, bases.roots, bases.biases)
        return self.schedule.run(self.owner, partial(_rgcn, *options[:2]), arguments, options)


def _terms(
    tape: Tape, convs: ModuleList, graph: JoinedGraph, is_block: bool, args: Any, kwargs: Any
) -> list[LinearTerm] | str:
    """The bases' terms if they differ in nothing but their parameters, or why they are not so."""
    terms = []
    for conv in convs:
        term = term_of(tape, RelationCall(None, conv, args, kwargs, []))
        if not isinstance(term, LinearTerm):
            return term if isinstance(term, str) else "it has attention"
        if is_block and term.norm in ("sym", "gcn"):
            raise needs_degrees(conv)
        if term.weight is None or term.weight.dim() != 2 or term.finish is not None:
            return "it does more than multiply by a matrix"
        if term.norm == "sym" or (term.self_loops and term.x_src is not term.x_dst):
            return "it gets a pair of features"
        terms.append(term)
        first = terms[0]
        # Our own rules make the edge weights from the arguments alone.
        is_known = not (tape.is_void or torch.compiler.is_compiling())
        if not (
            term.x_src is first.x_src
            and term.x_dst is first.x_dst
            and read_adjacency("edge_index", term.edge_index).ids is graph.pairs
            and (is_known or term.edge_weight is first.edge_weight)
            and (term.norm, term.self_loops) == (first.norm, first.self_loops)
            and term.transposed == first.transposed
        ):
            return "each has inputs of its own"
    return terms


def _rgcn(
    norm: str,
    transposed: bool,
    tape: Tape,
    x_src: Tensor,
    x_dst: Tensor,
    pairs: Tensor,
    edge_type: Tensor,
    weight: Tensor,
    edge_weight: Tensor | None,
    roots: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
) -> Tensor:
    edges, shape = Edges(), block_shape(weight.shape[1:], transposed)
    edges.add("edge_index", Adjacency(pairs), x_src, x_dst)
    edges.add_types(edge_type, weight.size(0))
    step = LinearStep(edges, weight, norm)
    source, target = step.input("x", x_src, shape, weight), step.target(None, None, x_dst, shape[2])
    job = (SRC_NODES, source, DST_NODES, target, (step.operand(weight),), shape, transposed)
    step.jobs.append((*job, 0, edges.num_types))
    step.add_edge_weight(edge_weight)
    for root, bias in zip(roots, biases):
        step.add_self(target, "x", x_dst, root, bias, transposed)
    return step.run(tape)[None, ()]
