"""What a converted model's emitted code calls."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.nn.base import variant
from pyg_hetero_ext.nn.blocks import destinations, first_rows, hop_of
from pyg_hetero_ext.nn.convert.absent import without_edges
from pyg_hetero_ext.nn.convert.program import EDGE, GRAPH, NO_RELATION, NODE, Step, map_steps
from pyg_hetero_ext.nn.keys import TypeDict
from pyg_hetero_ext.nn.linear import apply_each
from pyg_hetero_ext.nn.merging import by_type, merge, merge_by_type
from pyg_hetero_ext.nn.relations import RelationCall, convolve
from pyg_hetero_ext.nn.schema import features_of


def at(holder: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        holder = holder._modules[name] if name in holder._modules else getattr(holder, name)
    return holder


def copy_for(module: Module, kind: Any) -> Any:
    return module[kind] if isinstance(module, TypeDict) else module


def ends(value: dict[Any, Any], edge_type: Any) -> Any:
    """A node-level value as an edge type's layer gets it."""
    src, _, dst = edge_type
    return value.get(src) if src == dst else (value.get(src), value.get(dst))


def with_attention(step: Step, out: Any) -> tuple[Any, Any]:
    if not isinstance(out, tuple) or len(out) != 2:
        raise TypeError(
            f"{step.target} gets return_attention_weights=True, so it must return "
            f"(features, weights); got a {type(out).__name__}"
        )
    return out


class Run:
    """One call of a converted model."""

    batching: dict[str, dict[Any, str]]
    semantic_weights: dict[str, dict[Any, Tensor]]
    attention: dict[int, Any]  # by the number of the convolution's step

    def __init__(self, model: Any, aggr: str, inputs: dict[str, Any]) -> None:
        self.model, self.aggr, self.inputs = model, aggr, inputs
        self.scope: object = None
        self.batching, self.semantic_weights, self.attention = {}, {}, {}

    def open_scope(self) -> None:
        """Lets this call's layers share one check of the edges."""
        if not torch.compiler.is_compiling():
            self.scope = object()

    def take_plans(self, name: str, depth: int) -> None:
        self.plans = self.inputs[name]
        if len(self.plans) != depth:
            raise ValueError(
                f"{name} has plans for {len(self.plans)} layers, but the model has {depth} "
                f"convolutions in a row: pass num_layers={depth} to layer_plans"
            )
        hops: list[Any] = [hop_of(plan) for plan in reversed(self.plans)]
        self.rows = [hop.rows for hop in hops] + [hops[-1].source_rows]  # by height

    def read(self, step: Step, height: int | None) -> Any:
        value = self.inputs[step.target]
        if step.level == GRAPH:
            return value
        value = {kind: value[kind] for kind in step.types if value.get(kind) is not None}
        return value if height is None else destinations(step.target, value, self.rows[height])

    def shrink(self, value: dict[str, Any], height: int, lower: int) -> dict[str, Any]:
        """What has a row for each node that is needed at ``height`` keeps those of ``lower``."""
        had, kept = self.rows[height], self.rows[lower]

        def cut(kind: str, x: Any) -> Any:
            has_rows = isinstance(x, Tensor) and x.dim() > 0 and x.size(0) == had[kind]
            return first_rows(kind, x, kept[kind]) if has_rows else x

        return {k: map_steps(x, partial(cut, k), Tensor) for k, x in value.items() if k in kept}

    def result(self, step: Step, value: Any, node_types: list[str]) -> Any:
        """A value as the model returns it."""
        if step.level == GRAPH:
            return value
        if step.level == EDGE:
            return {kind: item for kind, item in value.items() if kind[2] in node_types}
        if step.op == "conv":  # As in PyG, a type that no relation reaches is there, as None.
            reached = [kind[2] for kind in step.types]
            return {k: value.get(k) for k in node_types if k in value or k not in reached}
        return {kind: value[kind] for kind in node_types if kind in value}

    def linear(self, step: Step, values: tuple[Any, ...]) -> dict[str, Any]:
        copies = at(self.model, step.target)
        return self.model._schedule.run(copies, partial(_linear, step, copies), values, step)

    def attention_weights(self, step: Step) -> Any:
        found = self.attention.pop(step.inputs[0].number)
        return {kind: found[kind] for kind in step.types if kind in found}

    def pool(self, pooled: dict[str, Tensor]) -> Tensor:
        # A type that the last graphs lack pools to fewer rows.
        graphs = max([x.size(-2) for x in pooled.values()])
        parts: Any = [
            ((kind,), x if x.size(-2) == graphs else F.pad(x, (0, 0, 0, graphs - x.size(-2))))
            for kind, x in pooled.items()
        ]
        return merge(parts, "sum" if self.aggr == "semantic" else self.aggr, pairwise=True)

    def convolve(self, step: Step, values: tuple[Any, ...], height: int | None) -> dict[str, Any]:
        convs, schedule = at(self.model, step.target), self.model._schedule
        if height is not None:
            nodes = [value for source, value in zip(step.inputs, values) if source.level == NODE]
            values = (*values, *[self.shrink(value, height + 1, height) for value in nodes])
        compute = partial(_convolve, step, convs, self.aggr in ("sum", "mean"))
        outputs = schedule.run(convs, compute, values, step, self.scope)
        if not torch.compiler.is_compiling():
            self.batching[step.target] = schedule.report
        if step.has_attention:
            pairs = {key: with_attention(step, out) for key, out in outputs.items()}
            self.attention[step.number] = {key[1][0]: out[1] for key, out in pairs.items()}
            outputs = {key: out[0] for key, out in pairs.items()}
        if self.aggr != "semantic":
            return merge_by_type(outputs, self.aggr, pairwise=True)
        merged, weights = {}, self.semantic_weights.setdefault(step.target, {})
        attention, batch = (
            at(self.model, "semantic_attention")[step.target],
            self.inputs.get("batch"),
        )
        for kind, parts in by_type(outputs).items():
            graphs = batch.get(kind) if isinstance(batch, dict) else None
            graphs = first_rows(("batch", kind), graphs, parts[0][1].size(0))
            merged[kind], beta = attention([out for _, out in parts], graphs)
            shares = zip([kinds[0] for kinds, _ in parts], beta.detach().unbind(-1), strict=True)
            weights.update({key: share for key, share in shares if key[1] != NO_RELATION})
        return merged


def _linear(step: Step, copies: Module, tape: Tape, x_dict: dict[str, Any]) -> dict[str, Tensor]:
    linears = {kind: copy_for(copies, kind) for kind in step.types if kind in x_dict}
    return apply_each(tape, linears, f"the input of {step.target}", x_dict)


def _convolve(step: Step, convs: Module, summed: bool, tape: Tape, *given: Any) -> dict[Any, Any]:
    """``given`` has the values of the step's inputs.

    Under a layer plan, the destinations' rows of each node-level one follow.
    """
    all_values = {source.number: value for source, value in zip(step.inputs, given)}
    nodes = [source.number for source in step.inputs if source.level == NODE]
    own, calls = dict(zip(nodes, given[len(step.inputs) :])), []
    only_own = {**all_values, **own}
    for kind in step.types:
        has_edges = step.adjacency is not None and kind in all_values[step.adjacency.number]
        if nodes and not has_edges and kind[2] not in only_own[nodes[0]]:
            continue
        conv = copy_for(convs, kind)
        values = all_values if has_edges else without_edges(step, kind, conv, only_own)
        for end in kind[::2] if nodes and has_edges else ():
            features_of(all_values[nodes[0]], end)
        if conv is convs:
            conv = _shared_for(conv, kind)
        read = partial(_operand, values, own if has_edges else {}, kind)
        args, kwargs = map_steps((step.args, step.kwargs), read)
        of_edges = [read(source) for source in step.inputs if source.level == EDGE]
        calls.append(RelationCall(kind, conv, args, kwargs, of_edges))
    return convolve(tape, calls, summed)


def _operand(values: dict[int, Any], own: dict[int, Any], edge_type: Any, source: Step) -> Any:
    value = values[source.number]
    if source.level == GRAPH:
        return value
    if source.number in own:
        return value.get(edge_type[0]), own[source.number].get(edge_type[2])
    return value.get(edge_type) if source.level == EDGE else ends(value, edge_type)


def _shared_for(conv: Module, kind: Any) -> Module:
    """A layer that serves all edge types adds no loops between types and caches no graph."""
    if kind[0] != kind[2] and getattr(conv, "add_self_loops", False):
        conv = variant(conv, add_self_loops=False)
    return variant(conv, cached=False) if getattr(conv, "cached", False) else conv
