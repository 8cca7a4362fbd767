"""A task's meta-paths: spelling them, checking them, and building their edges."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch_geometric.typing import EdgeType

from pyg_hetero_ext.experiments.task import Task
from pyg_hetero_ext.transforms import AddNamedMetaPaths


def parse_metapath(words: Sequence[str], node_types: Sequence[str]) -> list[tuple[str, ...]]:
    """Node types in order, with a relation's name between any two, as a chain of edge types."""
    stops = [at for at, word in enumerate(words) if word in node_types]
    steps = [tuple(words[start : end + 1]) for start, end in pairwise(stops)]
    if len(steps) < 2 or stops[-1] - stops[0] != len(words) - 1 or max(map(len, steps)) > 3:
        raise ValueError(
            f"The meta-path {list(words)} must list three or more of the node types "
            f"{list(node_types)}, with at most a relation's name between two"
        )
    return steps


def _edge_type(step: Sequence[str], edge_types: list[EdgeType]) -> EdgeType:
    found = [kind for kind in edge_types if tuple(step) in (kind, kind[::2])]
    if not found:
        raise ValueError(f"A meta-path needs {step!r}, which is not one of {edge_types}")
    if len(found) > 1:
        raise ValueError(f"A meta-path's step {step!r} may be any of {found}: name the relation")
    return found[0]


def with_metapaths(task: Task) -> Task:
    """Only the target nodes, joined by the task's meta-paths."""
    target, edge_types = task.target, task.data.edge_types
    if not task.metapaths:
        raise ValueError(
            f"This model needs meta-paths from {target!r} back to it, along {edge_types}. Give "
            f"--metapath {target} OTHER_TYPE {target}, or set the task's metapaths"
        )
    paths = [[_edge_type(step, edge_types) for step in path] for path in task.metapaths]
    for path in paths:
        if not path or path[0][0] != target or path[-1][2] != target:
            raise ValueError(f"The meta-path {path} must start and end at the target {target!r}")
    named: Any = paths
    if len({tuple(step[2][:1].upper() for step in path) for path in paths}) < len(paths):
        # Their initials, the usual names, would not tell them apart.
        named = {"-".join([target, *(w for step in p for w in step[1:])]): p for p in paths}
    add = AddNamedMetaPaths(named, drop_orig_edge_types=True, drop_unconnected_node_types=True)
    return replace(task, data=add(task.data))
