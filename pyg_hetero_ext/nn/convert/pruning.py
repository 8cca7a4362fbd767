"""Which types each step must be run for."""

from collections.abc import Collection
from typing import Any

from torch_geometric.typing import EdgeType, NodeType

from pyg_hetero_ext.nn.convert.program import EDGE, GRAPH, NO_RELATION, NODE, WHOLE_GRAPH, Step


def unreached(node_types: list[NodeType], edge_types: list[EdgeType]) -> list[NodeType]:
    reached = {dst for _, _, dst in edge_types}
    return [kind for kind in node_types if kind not in reached]


def reads_a_convolution(program: list[Step]) -> bool:
    """Whether anything but the output needs a convolution's result for every node type."""
    readers = [step for step in program[:-1] if step.op != "attention"]
    return any(source.op == "conv" for step in readers for source in step.inputs)


def assign_types(
    program: list[Step],
    node_types: list[NodeType],
    edge_types: list[EdgeType],
    stand_ins: Collection[NodeType],
    targets: list[NodeType] | None,
) -> None:
    """Sets ``types`` on every step.

    A convolution's are edge types. Each node type in ``stand_ins`` adds one without edges, so
    that the type gets the layer's output for a node without neighbours.
    """
    every = {NODE: node_types, EDGE: edge_types, GRAPH: [WHOLE_GRAPH]}
    relations = [*edge_types, *((kind, NO_RELATION, kind) for kind in stand_ins)]
    live: dict[Step, set[Any]] = {
        step: set(every[step.level] if targets is None else ()) for step in program
    }
    if targets is not None:
        wanted = {*targets, *(kind for kind in edge_types if kind[2] in targets), WHOLE_GRAPH}
        for step in program[-1].inputs:
            live[step] = wanted.intersection(every[step.level])

    size = -1
    while size != (size := sum(map(len, live.values()))):
        for step in reversed(program[:-1]):
            if step.in_place:
                live[step] |= _edited_types(step, live).intersection(every[step.level])
            if step.op == "conv":
                step.types = [kind for kind in relations if kind[2] in live[step]]
            elif step.op == "pool":
                step.types = node_types if live[step] else []
            else:
                step.types = [kind for kind in every[step.level] if kind in live[step]]
            for source in step.inputs:
                live[source] |= _needed(step, source).intersection(every[source.level])
    program[-1].types = node_types if targets is None else targets


def _needed(step: Step, source: Step) -> set[Any]:
    if source.level == GRAPH:
        return {WHOLE_GRAPH} if step.types else set()
    if step.op == "attention":
        return {dst for _, _, dst in step.types}
    if source.level == NODE and (step.op == "conv" or step.level == EDGE):
        return {end for src, _, dst in step.types for end in (src, dst)}
    return set(step.types)


def _edited_types(step: Step, live: dict[Step, set[Any]]) -> set[Any]:
    """An in-place step matters wherever its operand does, or what that may be a view of."""
    found: set[Any] = set()
    while step.inputs and (step.in_place or step.op in ("method", "function")):
        step = step.inputs[0]
        found |= live[step]
    return found
