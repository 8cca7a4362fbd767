"""The state of one call of a layer: its distinct inputs, and its outputs as they add up."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_hetero_ext.ops.project import project
from pyg_hetero_ext.plan.adjacency import Adjacency, read_adjacency
from pyg_hetero_ext.plan.features import Features

# On the CPU, this much work gains nothing from sharing a call with more.
ALONE_FROM = 8192


class Job(NamedTuple):
    """A relation's term, and the output that it is added to."""

    key: Any  # the edge type, or None for a layer with a single graph
    group: Hashable
    term: Any
    adjacency: Adjacency

    @staticmethod
    def of(key: Any, group: Hashable, term: Any) -> "Job":
        adjacency = read_adjacency(edge_argument(key), term.edge_index, term.x_src.device)
        return Job(key, group, term, adjacency)

    def size(self) -> tuple[int, int]:
        term = self.term
        return term.x_src.size(0), term.num_dst if term.x_dst is None else term.x_dst.size(0)


def separate(jobs: list[Job], work: Callable[[list[Job]], int]) -> list[int]:
    """A number for each job; only jobs with the same number share a call.

    On the CPU, a large relation runs alone, which needs no concatenation; then so does a node
    type with much incoming work. Autograd skips whichever of them the loss does not depend on.
    """
    numbers = [-1] * len(jobs)
    if len(jobs) < 2 or not jobs[0].term.x_src.is_cpu:
        return numbers
    by_destination: dict[Any, list[int]] = {}
    for at, job in enumerate(jobs):
        if work([job]) >= ALONE_FROM:
            numbers[at] = at
        else:
            by_destination.setdefault(job.key[2], []).append(at)
    for members in by_destination.values():
        if work([jobs[at] for at in members]) >= ALONE_FROM:
            for at in members:
                numbers[at] = members[0]
    return numbers


def edge_argument(key: Any) -> Any:
    return "edge_index" if key is None else ("edge_index_dict", key)


def concatenate(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def stack(tensors: list[Tensor]) -> Tensor:
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)


def _sum(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors).sum(0)


class Totals:
    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self._features: dict[int, Features | None] = {}
        self._sums: dict[Hashable, Tensor] = {}
        self._roots: dict[tuple[Hashable, int], list[Tensor]] = {}
        self._biases: dict[Hashable, list[Tensor]] = {}

    def number(self, x: Tensor) -> int:
        """The position of ``x`` among the distinct inputs."""
        for at, known in enumerate(self.inputs):
            if known is x:
                return at
        self.inputs.append(x)
        return len(self.inputs) - 1

    def features(self, number: int) -> Features | None:
        if number not in self._features:
            self._features[number] = Features.of(self.inputs[number])
        return self._features[number]

    def add(self, group: Hashable, fresh: Tensor) -> None:
        """``fresh`` becomes this object's to edit."""
        self._sums[group] = self._sums[group].add_(fresh) if group in self._sums else fresh

    def add_self(
        self, group: Hashable, x: Tensor | None, root: Tensor | None, bias: Tensor | None
    ) -> None:
        """Adds ``x @ root + bias``. Roots that meet one ``x`` are summed and multiplied once."""
        if x is not None and root is not None:
            self._roots.setdefault((group, self.number(x)), []).append(root)
        if bias is not None:
            self._biases.setdefault(group, []).append(bias)

    def finish(self) -> dict[Any, Tensor]:
        sums = self._sums
        for (group, at), roots in self._roots.items():
            sums[group] = project(self.inputs[at], self.features(at), _sum(roots), sums.get(group))
        for group, biases in self._biases.items():
            sums[group].add_(_sum(biases))
        return sums
