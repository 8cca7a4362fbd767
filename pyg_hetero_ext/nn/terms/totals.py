"""The state of one call of a layer: its distinct inputs, and its outputs as they add up."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_hetero_ext.ops.precision import for_product
from pyg_hetero_ext.ops.project import densify, project
from pyg_hetero_ext.plan.adjacency import Adjacency, read_adjacency
from pyg_hetero_ext.plan.features import Features
from pyg_hetero_ext.tracing import worthwhile

# On the CPU, this much work gains nothing from sharing a call with more.
ALONE_FROM = 8192


class Job(NamedTuple):
    """A relation's term, and the output that it is added to."""

    key: Any  # the edge type, or None for a layer with a single graph
    group: Hashable
    term: Any
    adjacency: Adjacency
    size: tuple[int, int]
    num_edges: int

    @staticmethod
    def of(key: Any, group: Hashable, term: Any) -> "Job":
        adjacency, x_src, x_dst = term.edge_index, term.x_src, term.x_dst
        if not isinstance(adjacency, Adjacency):
            adjacency = read_adjacency(edge_argument(key), adjacency, x_src.device)
        size = (x_src.shape[0], term.num_dst if x_dst is None else x_dst.shape[0])
        return Job(key, group, term, adjacency, size, adjacency.num_edges())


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
        large = worthwhile(job.num_edges + job.size[0] + job.size[1] >= ALONE_FROM)
        if large and worthwhile(work([job]) >= ALONE_FROM):
            numbers[at] = at
        else:
            by_destination.setdefault(job.key[2], []).append(at)
    for members in by_destination.values():
        if worthwhile(work([jobs[at] for at in members]) >= ALONE_FROM):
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
    inputs: list[Tensor]
    _features: dict[int, Features | None]
    _sums: dict[Hashable, Tensor]
    _joined: dict[tuple[int, ...], Tensor]
    _borrowed: dict[Hashable, bool]
    _roots: dict[tuple[Hashable, int, bool], list[Tensor]]
    _biases: dict[Hashable, list[Tensor]]

    def __init__(self) -> None:
        self.inputs = []
        self._features = {}
        self._sums = {}
        self._joined = {}
        self._borrowed = {}
        self._roots = {}
        self._biases = {}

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

    def joined(self, numbers: tuple[int, ...]) -> Tensor:
        """These inputs end to end, ready for a product."""
        if numbers not in self._joined:
            parts = [for_product(densify(self.inputs[at])) for at in numbers]
            self._joined[numbers] = concatenate(parts)
        return self._joined[numbers]

    def add(self, group: Hashable, term: Tensor, borrowed: bool = False) -> None:
        """``term`` becomes this object's to edit, unless it is ``borrowed``."""
        if group not in self._sums:
            self._sums[group], self._borrowed[group] = term, borrowed
        elif self._borrowed[group]:
            total = self._sums[group]
            self._sums[group], self._borrowed[group] = total + term.to(total.dtype), False
        else:
            self._sums[group].add_(term)

    def add_self(
        self,
        group: Hashable,
        x: Tensor | None,
        root: Tensor | None,
        bias: Tensor | None,
        transposed: bool = False,
    ) -> None:
        """Adds ``x @ root + bias``. Roots that meet one ``x`` are summed and multiplied once."""
        if x is not None and root is not None:
            self._roots.setdefault((group, self.number(x), transposed), []).append(root)
        if bias is not None:
            self._biases.setdefault(group, []).append(bias)

    def take_root(self, group: Hashable, x: Tensor, term: Any) -> Tensor | None:
        """Hands over the root that meets ``x``, if it is laid out as the term's weight is."""
        key = (group, self.number(x), term.transposed)
        if key not in self._roots or self._roots[key][0].shape != term.weight.shape:
            return None
        return _sum(self._roots.pop(key))

    def finish(self) -> dict[Any, Tensor]:
        sums = self._sums
        for (group, at, transposed), roots in self._roots.items():
            base = sums[group] if group in sums and not self._borrowed[group] else None
            out = project(self.inputs[at], self.features(at), _sum(roots), base, transposed)
            if base is None:
                self.add(group, out)
        for group, biases in self._biases.items():
            self.add(group, _sum(biases))
        return {
            group: total.clone(memory_format=torch.contiguous_format)
            if self._borrowed[group]
            else total
            for group, total in sums.items()
        }
