"""Running a program once for all types together, as a model with bases does."""

import operator
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import dropout_edge
from torch_geometric.utils._trim_to_layer import trim_feat

from pyg_hetero_ext.graph.features import densify
from pyg_hetero_ext.graph.plan import Plan
from pyg_hetero_ext.nn.blocks import kept_rows
from pyg_hetero_ext.nn.convert.emitter import Emitter
from pyg_hetero_ext.nn.convert.joined_graph import JoinedGraph, join, spans_of
from pyg_hetero_ext.nn.convert.program import EDGE, GRAPH, NODE, Step, map_steps
from pyg_hetero_ext.nn.convert.runtime import Run, at, with_attention
from pyg_hetero_ext.nn.convert.tracer import trim_edges

ALIGN = "align_lin__"  # With an argument's name, the module that gives its types one width.
Counts = dict[Any, int]


class Joint:
    """A value of all node types or all edge types: ``parts`` by type, or else one ``whole``.

    Attributes:
        counts: each type's rows in the whole.
        has_own_ids: for parts that are edges, whether they number the nodes within each type.
    """

    def __init__(
        self, parts: Any = None, whole: Any = None, counts: Any = None, has_own_ids: bool = True
    ) -> None:
        self.parts, self.whole, self.counts, self.has_own_ids = parts, whole, counts, has_own_ids
        self.graph: Any = None  # What its edges were last joined for, and the result.


def _runs_by_type(step: Step) -> bool:
    """Whether the step removes nodes or edges, after which only this way knows their types."""
    if step.target is operator.getitem and isinstance(step.args[0], Step):
        return step.args[0].op == "attention" or step.args[0].target is dropout_edge
    return step.target in (trim_feat, trim_edges, dropout_edge)


class JointEmitter(Emitter):
    def each_type(self, step: Step, name: str) -> list[str]:
        typed = [f"u{source.number}" for source in step.inputs if source.level != GRAPH]
        operands = f"({''.join(f'{operand}, ' for operand in typed)})"
        if _runs_by_type(step) and step.level != GRAPH:
            split = [f"{operand} = run.parts({operand})" for operand in typed]
            lines = [f"given = {operands}", *split, *super().each_type(step, name)]
            lines += [f"{name} = run.from_parts({name}, given)", "given = None"]
            return lines + [f"run.nodes = {name}.counts"] * (step.level == NODE)

        def read(source: Step) -> str:
            return f"u{source.number}" if source.level == GRAPH else f"run.whole(u{source.number})"

        value, peers = self.call(step, read), [s for s in step.inputs if s.level == step.level]
        if step.level != GRAPH:
            value = f"run.like({value}, {f'u{peers[0].number}' if peers else None})"
        return ["kind = None", f"{name} = {value}"]


def _row_axis(x: Tensor) -> int:
    return max(x.dim() - 2, 0)


def _is_edges(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return isinstance(value, (Plan, SparseTensor))
    is_pairs = value.dim() == 2 and value.size(0) == 2
    return value.layout != torch.strided or (is_pairs and value.dtype in (torch.long, torch.int))


def _axis_with(x: Any, counts: Counts) -> int | None:
    """The axis that has the rows of all these types, if one has."""
    if not isinstance(x, Tensor) or x.dim() == 0:
        return None
    total = sum(counts.values())
    for axis in (1, 0) if _is_edges(x) and x.layout == torch.strided else (_row_axis(x), 0):
        if x.size(axis) == total:
            return axis
    return None


def _split(x: Any, counts: Counts) -> dict[Any, Tensor] | None:
    axis = _axis_with(x, counts)
    return None if axis is None else dict(zip(counts, x.split(list(counts.values()), axis)))


def _joined(parts: Mapping[Any, Any]) -> Tensor:
    values = [densify(x) if isinstance(x, Tensor) else x for x in parts.values()]
    for kind, x in zip(parts, values):
        if not isinstance(x, Tensor) or x.dim() == 0:
            raise TypeError(
                f"A model with bases joins the rows of all types, but {kind!r} has {x!r}"
            )
    widths = [x.shape[-1] if x.dim() > 1 else None for x in values]
    if any([width != widths[0] for width in widths]):
        raise ValueError(
            "A model with bases needs one width for all types, got the shapes "
            f"{ {kind: list(x.shape) for kind, x in zip(parts, values)} }: "
            "convert with in_channels={'name of the argument': width}"
        )
    return values[0] if len(values) == 1 else torch.cat(values, _row_axis(values[0]))


class JointRun(Run):
    """One call of a model with bases. Its node-level and edge-level values are ``Joint``."""

    def __init__(self, model: Any, aggr: str, inputs: dict[str, Any]) -> None:
        super().__init__(model, aggr, inputs)
        self.edge_types = model._conversion.edge_types
        self.nodes: Counts = {}  # The rows of the first node-level input, after any trimming.
        self.device: Any = None

    def read(self, step: Step, height: int | None) -> Any:
        parts = super().read(step, height)
        if step.level == GRAPH:
            return parts
        if ALIGN + step.target in self.model._modules:
            parts = at(self.model, ALIGN + step.target)(parts)
        value = self.from_parts(parts, ())
        if step.level == NODE and not self.nodes and value.counts:
            self.nodes, self.device = value.counts, next(iter(parts.values())).device
        return value

    def from_parts(self, parts: dict[Any, Any], sources: tuple[Joint, ...]) -> Joint:
        rows = {k: x for k, x in parts.items() if isinstance(x, Tensor) and x.dim() > 0}
        counts = {kind: x.size(_row_axis(x)) for kind, x in rows.items()}
        own = [s.parts is not None and s.has_own_ids for s in sources[:1]]
        return Joint(parts, None, counts, all(own))

    def like(self, whole: Any, peer: Joint | None) -> Joint:
        return Joint(None, whole, self.nodes if peer is None else peer.counts)

    def parts(self, value: Joint) -> dict[Any, Any]:
        parts = value.parts if value.parts is not None else _split(value.whole, value.counts)
        if parts is None:
            raise ValueError(
                f"A model with bases cannot tell the types in a value of shape "
                f"{list(getattr(value.whole, 'shape', ()))}, since the types have "
                f"{list(value.counts.values())} rows. Only dropout_edge and trim_to_layer may "
                "change the number of edges inside forward."
            )
        return parts

    def whole(self, value: Joint) -> Any:
        parts = value.parts
        if parts is None:
            return value.whole
        if parts and all([isinstance(k, tuple) and _is_edges(x) for k, x in parts.items()]):
            graph, value.counts = self._graph(value, self.nodes, self.nodes)
            if self.scope is not None:  # No step edits edges, so layers can use the cached graph.
                return graph.pairs.clone()
            value.whole = graph.pairs.clone()
        else:
            value.whole = _joined(parts) if parts else None
        value.parts = None  # The whole may be edited in place.
        return value.whole

    def result(self, step: Step, value: Any, node_types: list[str]) -> Any:
        if step.level == GRAPH:
            return value
        if value.parts is not None:
            return value.parts
        # What was computed from edges may still have a row for each node, as degrees do.
        return _split(value.whole, value.counts) or _split(value.whole, self.nodes) or value.whole

    def shrink(self, value: Any, height: int, lower: int) -> Any:
        whole, kept = self.whole(value), self.rows[lower]
        counts = {kind: kept[kind] for kind in value.counts if kind in kept}
        sizes = [
            n for k, had in value.counts.items() for n in (kept.get(k, 0), had - kept.get(k, 0))
        ]

        def cut(x: Tensor) -> Tensor:
            has_rows = x.dim() > 0 and x.size(0) == sum(sizes)
            return torch.cat(x.split(sizes)[::2]) if has_rows else x

        return Joint(None, map_steps(whole, cut, Tensor), counts)

    def attention_weights(self, step: Step) -> Any:
        return self.attention.pop(step.inputs[0].number)

    def _graph(self, edges: Joint, sources: Counts, targets: Counts) -> tuple[JoinedGraph, Counts]:
        if self.scope is not None and edges.graph and edges.graph[0] == (sources, targets):
            return edges.graph[1]
        ends: Any = [spans_of(counts) for counts in (sources, targets)]
        if edges.parts is None or not edges.has_own_ids:
            ends = [dict.fromkeys(c, (0, sum(c.values()))) for c in (sources, targets)]
        found = join(self.edge_types, self.parts(edges), ends, self.device, self.scope)
        edges.graph = (sources, targets), found
        return found

    def convolve(self, step: Step, values: tuple[Any, ...], height: int | None) -> Any:
        conv = at(self.model, step.target)
        given = {source.number: value for source, value in zip(step.inputs, values)}
        assert step.adjacency is not None
        plans = None if height is None else given[step.adjacency.number]
        edges = given[step.adjacency.number] if plans is None else Joint(plans)
        nodes = {s.number: given[s.number] for s in step.inputs if s.level == NODE}
        sources = next(iter(nodes.values())).counts if nodes else self.nodes
        # A layer's own self-loops need one numbering of the nodes at both ends.
        is_cut = height is not None and not getattr(conv.convs[0], "add_self_loops", False)
        own = nodes
        if height is not None and is_cut:
            own = {number: self.shrink(x, height + 1, height) for number, x in nodes.items()}
        targets = next(iter(own.values())).counts if own else sources
        graph, counts = self._graph(edges, sources, targets)

        def operand(source: Step) -> Any:
            value = given[source.number]
            if source is step.adjacency or source.level == GRAPH:
                return graph.pairs if source is step.adjacency else value
            if source.level == EDGE:
                return self._of_edges(step, value, counts, plans)
            x = self.whole(value)
            return x if plans is None else (x, own[source.number].whole)

        args, kwargs = map_steps((step.args, step.kwargs), operand)
        out = conv(graph, self._mask(graph, counts), plans is not None, *args, **kwargs)
        self.batching[step.target] = conv.report
        if step.has_attention:
            out, (pairs, alpha) = with_attention(step, out)
            self.attention[step.number] = self._by_type(step, graph, counts, sources, pairs, alpha)
        out = Joint(None, out, targets)
        return out if height is None or is_cut else self.shrink(out, height + 1, height)

    def _of_edges(self, step: Step, value: Joint, counts: Counts, plans: Any) -> Any:
        """An argument with a row for each edge, in step with the edges that the layer gets."""
        whole = self.whole(value)
        if (plans is None and value.counts == counts) or _axis_with(whole, value.counts) is None:
            return whole
        parts, found = self.parts(value), {}
        for kind, count in counts.items():
            rows = value.counts.get(kind, 0)
            if rows != count and (plans is None or kind not in parts):
                raise ValueError(
                    f"{step.target} gets {count} edges of the type {kind!r}, but an argument "
                    f"with {rows} rows for them"
                )
            if kind in parts:
                cut = partial(kept_rows, ("an argument", kind))
                found[kind] = parts[kind] if plans is None else cut(parts[kind], plans[kind])
        return _joined(found) if found else whole[:0]

    def _mask(self, graph: JoinedGraph, counts: Counts) -> Tensor | None:
        masks = self.model._masks
        if not (masks._modules and masks.is_active()):
            return None
        like = next(self.model.parameters())
        scales = [(masks.scale(kind, count, like), count) for kind, count in counts.items()]
        return torch.cat([like.new_ones(count) if s is None else s for s, count in scales])

    def _by_type(
        self,
        step: Step,
        graph: JoinedGraph,
        counts: Counts,
        nodes: Counts,
        pairs: Tensor,
        alpha: Tensor,
    ) -> Joint:
        """Attention weights by edge type. A layer's own self-loops have none, and are left out."""
        edge_type, spans, parts = (
            graph.edge_type[graph.origin(pairs, step.target)],
            spans_of(nodes),
            {},
        )
        sizes = torch.bincount(edge_type, minlength=graph.num_types).tolist()
        runs = zip(pairs[:, : sum(sizes)].split(sizes, 1), alpha[: sum(sizes)].split(sizes))
        for kind, (ids, weights) in zip(self.edge_types, runs):
            if kind in counts:
                first = ids.new_tensor([[spans[kind[0]][0]], [spans[kind[2]][0]]])
                parts[kind] = ids - first, weights
        return Joint(parts)
