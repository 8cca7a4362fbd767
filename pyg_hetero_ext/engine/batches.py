"""Grouping a layer's terms into as few operator calls as their options allow."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_hetero_ext.checks import check_shape, product_dtype
from pyg_hetero_ext.engine.edges import Edges, edge_argument
from pyg_hetero_ext.engine.steps import (
    AttentionStep,
    LinearStep,
    PairStep,
    block_shape,
    has_gradient_hooks,
)
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.engine.terms import AttentionTerm, Finish, LinearTerm, PairTerm, Projection
from pyg_hetero_ext.graph.formats import read_adjacency
from pyg_hetero_ext.graph.norms import NORMS
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.ops import twin
from pyg_hetero_ext.tracing import constant


class Relation(NamedTuple):
    """A term, and the group of terms that it is summed with."""

    edge_type: Any
    group: Hashable
    term: Any


class SelfTerm(NamedTuple):
    """``x @ weight + bias`` for a group, with ``name`` as the argument that ``x`` came from."""

    group: Hashable
    name: Any
    x: Tensor
    width: int
    weight: Tensor | None
    bias: Tensor | None
    transposed: bool = False


class Batches:
    """Each call of ``add`` or ``add_self`` joins one of a few steps, which ``run`` then runs."""

    steps: dict[Hashable, Any]
    finishes: dict[Hashable, tuple[Finish, Tensor]]

    def __init__(
        self,
        tape: Tape,
        relations: Sequence[Relation],
        selves: Sequence[SelfTerm] = (),
        others: Sequence[Tensor] = (),
    ) -> None:
        """``others`` are the parameters that the terms' ``finish`` functions read."""
        tensors = [*others, *[field for relation in relations for field in relation.term]]
        tensors += [field for part in tensors if isinstance(part, Projection) for field in part]
        self.apart = has_gradient_hooks(tensors + [field for own in selves for field in own])
        self.tape, self.steps, self.finishes, self._norm = tape, {}, {}, "sum"
        tape.is_void = tape.is_void or self.apart
        self.step_of = [self._add(*relation) for relation in relations]
        for group, name, x, width, weight, bias, transposed in selves:
            step = self._linear(group, self._norm, x if weight is None else weight)
            step.add_self(step.target(group, None, x, width), name, x, weight, bias, transposed)

    def _key(self, group: Hashable, like: Tensor) -> tuple[Any, ...]:
        return group if self.apart else None, product_dtype(like), like.device

    def _linear(self, group: Hashable, norm: str, like: Tensor, is_sum: bool = False) -> LinearStep:
        """Autocast leaves a plain sum in the dtype of ``like``."""
        key = (*self._key(group, like), norm, is_sum)
        if key not in self.steps:
            step = self.steps[key] = LinearStep(Edges(self.tape.scope), like, norm)
            step.dtype = like.dtype if is_sum else step.dtype
        return self.steps[key]

    def _add(self, edge_type: Any, group: Hashable, term: Any) -> Any:
        if isinstance(term, AttentionTerm):
            options = (term.negative_slope, term.dropout, term.concat, *term.att_src.shape)
            key = (*self._key(group, term.att_src), *options)
            if key not in self.steps:
                self.steps[key] = AttentionStep(Edges(self.tape.scope), term)
            step = self.steps[key]
        elif isinstance(term, PairTerm):
            like = term.key.x if term.key.weight is None else term.key.weight
            key = (*self._key(group, like), *_form(term))
            if key not in self.steps:
                self.steps[key] = PairStep(Edges(self.tape.scope), term, like)
            step = self.steps[key]
        else:
            like = term.x_src if term.weight is None else term.weight
            term = _normalised(edge_type, term, like.dtype, self.tape)
            step, self._norm = self._linear(group, term.norm, like, term.weight is None), term.norm
        step.add(edge_type, group, term)
        if has_finish(term):
            x_dst = term.query.x if isinstance(term, PairTerm) else term.x_dst
            self.finishes[group] = term.finish, x_dst
        return step

    def run(self) -> dict[Any, Tensor]:
        """Partial sums, by (group, the edge types in the sum)."""
        found = {k: out for step in self.steps.values() for k, out in step.run(self.tape).items()}
        for key in [key for key in found if key[0] in self.finishes]:
            finish, x_dst = self.finishes[key[0]]
            found[key] = self.tape.call(partial(_finished, finish), [found[key], x_dst])[0]
        return found


def has_finish(term: Any) -> bool:
    """Such a term needs a group of its own."""
    return not isinstance(term, AttentionTerm) and term.finish is not None


def _finished(finish: Finish, out: Tensor, x_dst: Tensor) -> list[Tensor]:
    return [finish(out, x_dst)]


def _form(term: PairTerm) -> tuple[Any, ...]:
    """What the terms of one call must have in common."""
    parts = [None if p is None else p.bias is None for p in (term.query, term.key, term.value)]
    edge_dim = None if term.edge is None else constant(term.edge.x.size(-1))
    options = (term.heads, term.channels, term.factor, term.dropout, term.concat, term.joint)
    return *parts, edge_dim, term.vector is None, *options


def _normalised(edge_type: Any, term: LinearTerm, dtype: torch.dtype, tape: Tape) -> LinearTerm:
    """The topology has the coefficients, unless they depend on the edge weights."""
    if term.norm not in NORMS:
        raise ValueError(f"norm must be one of {NORMS}, got {term.norm!r}")
    weight = term.edge_weight
    if weight is not None:
        check_shape(("edge_weight", edge_type), weight, "edges")
    if weight is None or term.norm != "sym":
        return term
    name, edges = edge_argument(edge_type), Edges(tape.scope)
    adjacency = read_adjacency(name, term.edge_index, term.x_src.device)
    edges.add(name, adjacency, term.x_src, term.x_dst, term.self_loops)
    weight = weight * edges.coefficients("sym", dtype, weight)
    fields: Any = [*term]
    fields[4], fields[5] = "sum", weight
    return LinearTerm(*fields)


def attention_weights(
    step: AttentionStep, terms: Sequence[AttentionTerm], tape: Tape
) -> list[Tensor]:
    """Each term's ``alpha`` [edges, heads] after dropout, for the terms of a step without loops."""
    tape.is_void, found, first = True, [], 0
    for term in terms:
        src, dst = read_adjacency("edge_index", term.edge_index).pairs()
        of_src = _node_logits(term.x_src, term.weight_src, term.att_src, term.transposed)
        of_dst = (
            of_src.new_zeros(term.num_dst, step.heads)
            if term.x_dst is None
            else _node_logits(term.x_dst, term.weight_dst, term.att_dst, term.transposed)
        )
        logit = twin.gat_logits((src, dst), of_src, of_dst, term.edge_logit, term.negative_slope)
        mask = (step.keys, term.dropout, torch.arange(src.size(0), device=src.device) + first)
        found.append(twin.attention_weights(logit, dst, of_dst.size(0), *mask))
        first = first + src.size(0)
    return found


def head_logits(h: Tensor, vector: Tensor) -> Tensor:
    """``(h * vector).sum(2)`` for [nodes, heads, channels], with no temporary of that size."""
    own_head = torch.eye(vector.size(1), dtype=vector.dtype, device=vector.device).unsqueeze(2)
    with torch.autocast(h.device.type, enabled=False):
        return h.flatten(1).to(vector.dtype) @ (vector * own_head).flatten(1).t()


def _node_logits(x: Tensor, weight: Tensor | None, vector: Tensor, transposed: bool) -> Tensor:
    _, heads, channels = vector.shape
    if weight is None:
        logits = head_logits(x, vector)
    else:
        by_head = (weight.t() if transposed else weight).unflatten(1, (heads, channels))
        logits = project("x", x, (by_head * vector).sum(2))
    return logits.to(sum_dtype(logits.dtype))


def project(
    name: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False
) -> Tensor:
    """``x @ weight + bias``, skipping the zeros of ``x`` where that pays."""
    own = SelfTerm(
        None, name, x, block_shape(weight.shape, transposed)[2], weight, bias, transposed
    )
    return Batches(Tape(), [], [own]).run()[None, ()]
