"""Merging the outputs of the edge types that reach one node type."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# Each part is an output, and the edge types (or node types) whose sum it is.
Part = tuple[Sequence[Any], Any]

PAIRWISE = {
    "sum": torch.add,
    "mean": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "mul": torch.mul,
}


def by_type(outputs: Mapping[Any, Any]) -> dict[Any, list[Part]]:
    """The parts of each node type, from outputs keyed by (node type, edge types)."""
    parts: dict[Any, list[Part]] = {}
    for (kind, edge_types), out in outputs.items():
        parts.setdefault(kind, []).append((edge_types, out))
    return parts


def merge_by_type(outputs: Mapping[Any, Any], aggr: str | None, pairwise: bool = False) -> dict:
    if aggr == "sum":
        sums = {kind: out for (kind, _), out in outputs.items()}
        if len(sums) == len(outputs):
            return sums
    return {kind: merge(parts, aggr, pairwise) for kind, parts in by_type(outputs).items()}


def merge(parts: list[Part], aggr: str | None, pairwise: bool = False) -> Any:
    """PyG's ``to_hetero`` merges ``pairwise`` and its ``HeteroConv`` a stack, which decides how
    the gradient of a tie is shared."""
    count, outputs = sum([len(kinds) for kinds, _ in parts]), [out for _, out in parts]
    if count == 1 and aggr is not None:
        return outputs[0]
    _check(parts, aggr)
    if aggr is None:
        return torch.stack(outputs, 1)
    if aggr == "cat":
        return torch.cat(outputs, -1)
    if not pairwise and aggr not in ("sum", "mean"):
        merged = getattr(torch, aggr)(torch.stack(outputs), dim=0)
        return merged if isinstance(merged, Tensor) else merged[0]
    queue = deque(outputs)
    while len(queue) > 1:
        queue.append(PAIRWISE[aggr](queue.popleft(), queue.popleft()))
    return queue[0] / count if aggr == "mean" else queue[0]


def _check(parts: list[Part], aggr: str | None) -> None:
    (first, known), compared = parts[0], slice(-1 if aggr == "cat" else None)
    for kinds, out in parts:
        if not isinstance(out, Tensor):
            raise TypeError(
                f"The layer of {kinds[0]!r} returned a {type(out).__name__}, which cannot be "
                "merged across types; it must return a tensor"
            )
        if out.shape[compared] != known.shape[compared]:
            raise ValueError(
                f"The outputs of {first[0]!r} and {kinds[0]!r} cannot be merged by aggr={aggr!r}: "
                f"their shapes are {list(known.shape)} and {list(out.shape)}"
            )
