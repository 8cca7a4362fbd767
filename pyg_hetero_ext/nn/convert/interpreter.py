"""Runs a program: a typed value is a dict, and each step loops over its types."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import Linear

from pyg_hetero_ext.nn.convert.absent import without_edges
from pyg_hetero_ext.nn.convert.program import (
    EDGE,
    GRAPH,
    NO_RELATION,
    NODE,
    WHOLE_GRAPH,
    Step,
    map_steps,
)
from pyg_hetero_ext.nn.convert.relations import RelationCall, convolve, variant
from pyg_hetero_ext.nn.support.keys import TypeDict
from pyg_hetero_ext.nn.support.lazy import apply_linear
from pyg_hetero_ext.nn.support.schema import features_of

MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "mul": torch.mul,
    "semantic": torch.add,  # for pooling; relations are merged by attention
}


def _at(holder: Any, path: str) -> Any:
    for name in path.split("."):
        holder = holder._modules[name] if name in holder._modules else getattr(holder, name)
    return holder


def _copy_for(module: Module, kind: Any) -> Any:
    return module[kind] if isinstance(module, TypeDict) else module


def _shared_for(conv: Module, kind: Any) -> Module:
    """A layer that serves all edge types adds no loops between types and caches no graph."""
    if kind[0] != kind[2] and getattr(conv, "add_self_loops", False):
        conv = variant(conv, add_self_loops=False)
    return variant(conv, cached=False) if getattr(conv, "cached", False) else conv


class Interpreter:
    """One call of a converted model."""

    def __init__(self, model: Module, aggr: str, inputs: dict[str, Any]) -> None:
        self.model, self.aggr, self.inputs = model, aggr, inputs
        self.values: dict[int, Any] = {}
        self.batching: dict[str, dict[Any, str]] = {}
        self.semantic_weights: dict[str, dict[Any, Tensor]] = {}

    def run(self, program: list[Step]) -> Any:
        for step in program[:-1]:
            if step.types:
                self.values[step.number] = self._evaluate(step)
            else:
                self.values[step.number] = {}
            for number in step.frees:
                del self.values[number]
        return map_steps(program[-1].args[0], lambda step: self._result(step, program[-1].types))

    def _result(self, step: Step, node_types: list[str]) -> Any:
        value = self.values[step.number]
        if step.level == GRAPH:
            return value
        if step.level == EDGE:
            return {kind: item for kind, item in value.items() if kind[2] in node_types}
        if step.op == "conv":  # As in PyG, a type that no relation reaches is there, as None.
            reached = [kind[2] for kind in step.types]
            return {
                kind: value.get(kind) for kind in node_types if kind in value or kind not in reached
            }
        return {kind: value[kind] for kind in node_types if kind in value}

    def _evaluate(self, step: Step) -> Any:
        if step.op == "input":
            value = self.inputs[step.target]
            if step.level == GRAPH:
                return value
            return {kind: value[kind] for kind in step.types if value.get(kind) is not None}
        if step.op == "constant":
            return step.target
        if step.op == "conv":
            return self._convolve(step)
        if step.level == GRAPH and step.op != "pool":
            return self._call(step, WHOLE_GRAPH)
        level = NODE if step.op == "pool" else step.level
        # A type that the first operand lacks is absent from this batch.
        leading = [self.values[source.number] for source in step.inputs if source.level == level]
        results = {
            kind: self._call(step, kind) for kind in step.types if not leading or kind in leading[0]
        }
        return self._pool(list(results.values())) if step.op == "pool" else results

    def _operands(self, step: Step, kind: Any, values: dict[int, Any]) -> Any:
        def operand(source: Step) -> Any:
            value = values[source.number]
            if source.level == GRAPH:
                return value
            if source.level == EDGE or isinstance(kind, str):
                return value.get(kind)
            if kind[0] == kind[2]:
                return value.get(kind[0])
            return value.get(kind[0]), value.get(kind[2])

        return map_steps((step.args, step.kwargs), operand)

    def _call(self, step: Step, kind: Any) -> Any:
        if step.op == "attribute":
            if not step.args:
                return _at(self.model, step.target)
            return _at(_copy_for(_at(self.model, step.args[0]), kind), step.args[1])
        args, kwargs = self._operands(step, kind, self.values)
        if step.op == "method":
            return getattr(args[0], step.target)(*args[1:], **kwargs)
        if not step.calls_module:
            return step.target(*args, **kwargs)
        module = _copy_for(_at(self.model, step.target), kind)
        is_matrix = len(args) == 1 and isinstance(args[0], Tensor) and args[0].dim() == 2
        if is_matrix and type(module) in (Linear, torch.nn.Linear):
            return apply_linear(module, (f"the input of {step.target}", kind), args[0])
        return module(*args, **kwargs)

    def _merge(self, outputs: list[Any], count: int) -> Any:
        """In PyG's order, which decides how a tie's gradient is shared."""
        if len(outputs) > 1 and not isinstance(outputs[0], Tensor):
            raise TypeError(
                f"Outputs of type {type(outputs[0]).__name__} cannot be merged across types; "
                "the layer must return a tensor"
            )
        queue = deque(outputs)
        while len(queue) > 1:
            queue.append(MERGES[self.aggr](queue.popleft(), queue.popleft()))
        return queue[0] / count if self.aggr == "mean" and count > 1 else queue[0]

    def _pool(self, pooled: list[Tensor]) -> Tensor:
        # A type that the last graphs lack pools to fewer rows.
        graphs = max([x.size(-2) for x in pooled])
        padded = [
            x if x.size(-2) == graphs else F.pad(x, (0, 0, 0, graphs - x.size(-2))) for x in pooled
        ]
        return self._merge(padded, len(pooled))

    def _convolve(self, step: Step) -> dict[str, Any]:
        convs, calls = _at(self.model, step.target), []
        features = [self.values[source.number] for source in step.inputs if source.level == NODE]
        incoming: dict[str, list[Any]] = {}
        for kind in step.types:
            values, has_edges = (
                self.values,
                step.adjacency is not None and kind in self.values[step.adjacency.number],
            )
            if features and not has_edges and kind[2] not in features[0]:
                continue
            conv = _copy_for(convs, kind)
            if not has_edges:
                values = without_edges(step, kind, conv, values)
            for end in kind[::2] if features and has_edges else ():
                features_of(features[0], end)
            if conv is convs:
                conv = _shared_for(conv, kind)
            calls.append(RelationCall(kind, conv, *self._operands(step, kind, values)))
            incoming.setdefault(kind[2], []).append(kind)
        outputs, self.batching[step.target] = convolve(calls, self.aggr in ("sum", "mean"))
        if self.aggr != "semantic":
            return {
                kind: self._merge(found, len(incoming[kind])) for kind, found in outputs.items()
            }
        merged, weights = {}, self.semantic_weights.setdefault(step.target, {})
        attention, batch = (
            _at(self.model, "semantic_attention")[step.target],
            self.inputs.get("batch"),
        )
        for kind, found in outputs.items():
            merged[kind], beta = attention(
                found, batch.get(kind) if isinstance(batch, dict) else None
            )
            shares = zip(incoming[kind], beta.detach().unbind(-1), strict=True)
            weights.update({key: share for key, share in shares if key[1] != NO_RELATION})
        return merged
