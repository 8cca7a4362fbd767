"""A convolution as a sum of bases: copies that each weigh their messages by edge type."""

import contextlib
import copy
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from pyg_hetero_ext.engine.edges import Edges
from pyg_hetero_ext.engine.steps import LinearStep, block_shape
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.engine.terms import LinearTerm
from pyg_hetero_ext.graph.formats import Adjacency, read_adjacency
from pyg_hetero_ext.kernels.jobs import DST_NODES, SRC_NODES
from pyg_hetero_ext.nn.convert.copies import make_different, reset_trainable
from pyg_hetero_ext.nn.convert.gine_bases import gine_outputs, is_stock_gine
from pyg_hetero_ext.nn.convert.joined_graph import JoinedGraph
from pyg_hetero_ext.nn.message_passing import fusing
from pyg_hetero_ext.nn.messages.propagate import last_report
from pyg_hetero_ext.nn.relations import BATCHED, RelationCall, _needs_degrees, _term


class HeteroBasisConv(Module):
    """``convs[b].edge_type_weight[0, r]`` multiplies basis ``b``'s messages along type ``r``.

    Attributes:
        report: how the last call ran.
    """

    convs: Any

    def __init__(self, conv: Module, num_relations: int, num_bases: int, path: str) -> None:
        super().__init__()
        self.num_relations, self.num_bases, self.report = num_relations, num_bases, ""
        self.convs = ModuleList([copy.deepcopy(conv) for _ in range(num_bases)])
        if num_bases > 1:
            make_different(path, conv, self.convs)
        like = next(conv.parameters(), torch.empty(0))
        for basis in self.convs:
            basis.fuse = False  # message_and_aggregate makes no messages to weigh.
            weight = torch.empty(1, num_relations, dtype=like.dtype, device=like.device)
            basis.edge_type_weight = Parameter(torch.nn.init.xavier_uniform_(weight))
        self.train(conv.training)

    def reset_parameters(self) -> None:
        for basis in self.convs:
            reset_trainable(basis)
            torch.nn.init.xavier_uniform_(basis.edge_type_weight)

    def forward(
        self, graph: JoinedGraph, mask: Tensor | None, is_block: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The layer's own arguments follow an explainer's mask, and whether ``graph`` is only a
        layer plan's part of a batch. Attention weights have the heads of all bases side by side."""
        coefficients = torch.cat([basis.edge_type_weight for basis in self.convs])
        terms = self._terms(graph, is_block, args, kwargs)
        if not isinstance(terms, str) and not (mask is not None and terms[0].self_loops):
            self._note(BATCHED)
            return _as_rgcn(terms, coefficients, graph, mask)
        scales, convs = coefficients.index_select(1, graph.edge_type), list(self.convs)
        scales, outputs = scales if mask is None else scales * mask, []
        if all([is_stock_gine(basis) for basis in convs]) and (
            shared := gine_outputs(convs, graph, scales, *args, **kwargs)
        ):
            self._note(BATCHED)
            return sum(shared[1:], shared[0])
        for basis, scale in zip(convs, scales.unbind()):
            with _weighing(basis, graph, scale):
                outputs.append(basis(*args, **kwargs))
        if not torch.compiler.is_compiling():
            reason = terms if isinstance(terms, str) else "it has an explainer's mask"
            self._note(f"run one by one: {reason} (messages {last_report(self.convs[0])})")
        if isinstance(outputs[0], Tensor):
            return sum(outputs[1:], outputs[0])
        features, attention = zip(*outputs)
        alpha = torch.cat([alpha for _, alpha in attention], -1)
        return sum(features[1:], features[0]), (attention[0][0], alpha)

    def _note(self, report: str) -> None:
        if not torch.compiler.is_compiling():
            self.__dict__["report"] = report

    def _terms(
        self, graph: JoinedGraph, is_block: bool, args: Any, kwargs: Any
    ) -> list[LinearTerm] | str:
        """The bases' terms if they differ in nothing but their weights, or why they are not so."""
        tape, terms = Tape(), []
        for basis in self.convs:
            term = _term(tape, RelationCall(None, basis, args, kwargs, []))
            if not isinstance(term, LinearTerm):
                return term if isinstance(term, str) else "it has attention"
            if is_block and term.norm in ("sym", "gcn"):
                raise _needs_degrees(basis)
            if term.weight is None or term.weight.dim() != 2 or getattr(term, "finish", None):
                return "it does more than multiply by a matrix"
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

    def __repr__(self) -> str:
        return f"HeteroBasisConv(num_relations={self.num_relations}, num_bases={self.num_bases})"


def _as_rgcn(
    terms: list[Any], coefficients: Tensor, graph: JoinedGraph, mask: Tensor | None
) -> Tensor:
    """Each edge type's weight is a mixture of the bases', so one pass over the edges serves all."""
    x_src, x_dst, _, like, norm, edge_weight = terms[0][:6]
    if terms[0].self_loops:
        graph = graph.with_loops(min(x_src.size(0), x_dst.size(0)))
        coefficients = F.pad(coefficients, (0, 1), value=1.0)
    if norm in ("sym", "gcn"):  # These count the edges of all types.
        untyped = Edges()
        untyped.add("edge_index", Adjacency(graph.pairs), x_src, x_dst)
        shares = untyped.coefficients(norm, like.dtype, edge_weight)
        norm, edge_weight = "sum", shares if edge_weight is None else shares * edge_weight
    if mask is not None:
        edge_weight = mask if edge_weight is None else mask * edge_weight
    bases = torch.stack([term.weight for term in terms])
    bases = bases.transpose(1, 2) if terms[0].transposed else bases
    weight = torch.mm(coefficients.t(), bases.flatten(1)).view(-1, *bases.shape[1:])

    edges, shape = Edges(), block_shape(bases.shape[1:])
    edges.add("edge_index", Adjacency(graph.pairs), x_src, x_dst)
    edges.add_types(graph.edge_type, graph.num_types)
    step = LinearStep(edges, like, "node" if norm == "mean" else norm)
    source, target = step.input("x", x_src, shape, like), step.target(None, None, x_dst, shape[2])
    job = (SRC_NODES, source, DST_NODES, target, (step.operand(weight),), shape, False)
    step.jobs.append((*job, 0, graph.num_types))
    step.add_edge_weight(edge_weight)
    for term in terms:
        step.add_self(target, "x", x_dst, term.root, term.bias, term.transposed)
    return step.run(Tape())[None, ()]


@contextlib.contextmanager
def _weighing(conv: Any, graph: JoinedGraph, scale: Tensor) -> Iterator[None]:
    """Multiplies the layer's messages by ``scale``, in a way that ``propagate`` can still fuse."""
    factors = [scale]

    def propagate(_: Any, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        factors[0] = scale
        if edge_index is not graph.pairs:  # The layer's own self-loops count once.
            own = scale[graph.origin(edge_index, type(conv).__name__)]
            factors[0] = F.pad(own, (0, edge_index.size(1) - own.size(0)), value=1.0)
        return plain_propagate(edge_index, *args, **kwargs)

    def weighed(out: Tensor) -> Tensor:
        later_axes = out.dim() - 1 - conv.node_dim % out.dim()
        return out * factors[0].to(out.dtype).view(-1, *[1] * later_axes)

    def message(*args: Any, **kwargs: Any) -> Tensor:
        return weighed(plain_message(*args, **kwargs))

    with fusing(conv):
        plain_propagate, plain_message, state = conv.propagate, conv.message, conv.__dict__
        # Pieces of the edges would each need their piece of the scale.
        changes: dict[str, Any] = {"propagate": MethodType(propagate, conv), "edgewise": None}
        if hooks := conv._message_forward_hooks:  # As in PyG, these see the messages first.
            changes["_message_forward_hooks"] = {**hooks, None: lambda *given: weighed(given[2])}
        else:
            changes["message"] = message
        before = {name: state[name] for name in changes if name in state}
        state.update(changes)
        try:
            yield
        finally:
            for name in changes:
                state.pop(name, None)
            state.update(before)
