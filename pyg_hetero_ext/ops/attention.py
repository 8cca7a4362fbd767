"""Attention over the neighbours under each relation, as one operator for all relations.

Only slots are projected, so nodes without edges cost nothing. The stages are: fold each attention
vector into its weight; project to the slots; attend; add the slots to their nodes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_hetero_ext.graph.norms import UNSCALED
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.graph.wiring import Wire
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.kernels.jobs import (
    DST,
    DST_NODES,
    DST_SLOTS,
    ROWS,
    SRC,
    SRC_NODES,
    SRC_SLOTS,
    Job,
    Layout,
    Scales,
)
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.softmax import Logits, Softmax
from pyg_hetero_ext.ops import twin
from pyg_hetero_ext.ops.linear import PerEdge, uses_of
from pyg_hetero_ext.ops.operator import Call, Grads, Operator
from pyg_hetero_ext.ops.softmax import attend, attend_backward
from pyg_hetero_ext.ops.twin import EdgeList


class End(NamedTuple):
    """The operands at one end of a relation; ``weight`` is [out, ``width``], or -1 for none."""

    x: int
    width: int
    weight: int
    vector: int


class Stages(NamedTuple):
    """The layouts for some relations. What an earlier stage made follows the operands."""

    relations: tuple[int, ...]
    fold: Layout
    project: Layout  # To the values and both ends' logits.
    finish: Layout  # From the attended slots, with the roots and biases.
    from_slots: Layout  # The same without those.
    from_nodes: Layout  # The projections, then the roots and biases.


class MultiHead(Operator, name=None):
    """The end of every attention operator: from the heads of each slot to the outputs.

    Args:
        targets: each relation's output.
        jobs: the fields of the jobs for roots and biases.
    """

    def __init__(
        self,
        wires: Sequence[Wire],
        features: Sequence[tuple[int, str]],
        outputs: Sequence[tuple[int, int]],
        num_operands: int,
        heads: int,
        channels: int,
        concat: bool,
        targets: list[int],
        jobs: Sequence[tuple[Any, ...]],
    ) -> None:
        super().__init__(wires, 0, features)
        self.outputs, self.places = outputs, [place for place, _ in outputs]
        self.num_operands, self.targets = num_operands, targets
        self.heads, self.channels, self.concat = heads, channels, concat
        self.jobs = [Job(*job) for job in jobs]
        self.uses: list[list[int]] = uses_of(self.jobs, len(outputs))

    def layouts(
        self, relations: Sequence[int], live: Sequence[bool], project: list[Job], tables: list[int]
    ) -> tuple[Layout, Layout, Layout]:
        """``finish``, ``from_slots`` and ``from_nodes``, given the widths of the ``tables``."""
        merged = self.channels * (self.heads if self.concat else 1)
        slots, size = (DST_SLOTS, self.num_operands), (1, merged, merged)
        from_slots = [
            Job(*slots, DST_NODES, self.targets[at], (), size, False, rank)
            for rank, at in enumerate(relations)
        ]
        own, widths = [job for job in self.jobs if live[job.target]], [w for _, w in self.outputs]
        after = [job._replace(target=len(tables) + job.target) for job in own]
        return (
            Layout(from_slots + own, widths),
            Layout(from_slots, widths),
            Layout(project + after, tables + widths),
        )

    def merge(self, call: Call, operands: list[Any], out: Tensor) -> tuple[Tensor, Scales]:
        """The rows that go to the nodes, and their factors, from [slots, heads, channels]."""
        return out.flatten(1) if self.concat else out.mean(1), UNSCALED

    def merge_backward(
        self,
        call: Call,
        operands: list[Any],
        topology: Topology,
        relations: tuple[int, ...],
        out: Tensor,
        grad: Tensor,
        needs: tuple[bool, ...],
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The gradient of ``out``, and those of operands, from the ``grad`` of each slot's node."""
        if self.concat:
            return grad.view(out.shape), {}
        return (grad / self.heads).unsqueeze(1).expand(out.shape).contiguous(), {}

    def to_nodes(
        self, call: Call, operands: list[Any], finish: Layout, out: Tensor
    ) -> list[Tensor]:
        merged, scales = self.merge(call, operands, out)
        rows = list(map(call.sizes.__getitem__, self.places))
        given = ([*operands, merged], rows, call.working, scales, None)
        return call.kit.linear_forward(finish, call.topology, *given)

    def from_nodes(
        self,
        call: Call,
        operands: list[Any],
        stages: Any,
        topology: Topology,
        out: Tensor,
        grads: Grads,
        needs: tuple[bool, ...],
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The gradient of ``out``, and those that ``merge`` gives to operands."""
        # Nothing reads these rows, but they give their gradient its shape.
        rows = out.flatten(1) if self.concat else out.new_empty(out.size(0), self.channels)
        only_rows = (False,) * self.num_operands + (True,)
        given = ([*operands, rows], grads, only_rows, out.dtype, UNSCALED, None)
        grad = call.kit.linear_backward(stages.from_slots, topology, *given)[0][-1]
        return self.merge_backward(call, operands, topology, stages.relations, out, grad, needs)

    def scored(
        self, call: Call, at: int, edges: EdgeList, operands: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """For the twin: a relation's logits [edges, heads] and values [edges, heads, channels]."""
        raise NotImplementedError

    def softmax_groups(self) -> list[list[int]]:
        """The relations of each softmax."""
        return [[at] for at in range(len(self.targets))]

    def weighed(self, sums: list[Tensor], operands: list[Tensor]) -> list[Tensor]:
        """For the twin: what each softmax's sums add to their output."""
        return sums

    def twin(self, call: Call, graph: list[EdgeList], operands: list[Tensor]) -> list[Tensor]:
        outputs = twin.without_edges(self.jobs, operands, self.shapes(call.sizes))
        groups, sums, first = self.softmax_groups(), [], 0
        numbers = []
        for edges in graph:
            numbers.append(torch.arange(edges.src.size(0), device=call.device) + first)
            first = first + edges.src.size(0)
        for group in groups:
            parts = [
                (*self.scored(call, at, graph[at], operands), graph[at].dst, numbers[at])
                for at in group
            ]
            logit, values, dst, number = (torch.cat(part) for part in zip(*parts))
            count = graph[group[0]].num_dst
            alpha = twin.attention_weights(logit, dst, count, call.extra, call.scalars[1], number)
            total = twin.sum_into(alpha.unsqueeze(2) * values, dst, count)
            sums.append(total.flatten(1) if self.concat else total.mean(1))
        for group, total in zip(groups, self.weighed(sums, operands)):
            outputs[self.targets[group[0]]] = outputs[self.targets[group[0]]] + total
        return outputs


class Attention(MultiHead, name="attention"):
    """Per head, ``out[i] = sum over edges j -> i of alpha * h[j]``; see ``AttentionTerm``.

    The scalars are the negative slope and the dropout, whose keys are ``call.extra``.

    Args:
        relations: for each, its output and the fields of its two ``End`` records.
        edge_logits: each relation's operand [edges, heads], or -1; or empty.
    """

    def __init__(
        self,
        wires: Sequence[Wire],
        features: Sequence[tuple[int, str]],
        outputs: Sequence[tuple[int, int]],
        num_operands: int,
        heads: int,
        channels: int,
        concat: bool,
        relations: Sequence[tuple[int, tuple[int, ...], tuple[int, ...]]],
        edge_logits: Sequence[int],
        jobs: Sequence[tuple[Any, ...]],
    ) -> None:
        targets = [relation[0] for relation in relations]
        sizes = (num_operands, heads, channels, concat)
        super().__init__(wires, features, outputs, *sizes, targets, jobs)
        self.ends = [(End(*src), End(*dst)) for _, src, dst in relations]
        self.edge_logits = PerEdge("edge_logit", edge_logits, 0) if edge_logits else None
        for at, (target, ends) in enumerate(zip(self.targets, self.ends)):
            places = [place for end in ends for place in (end.x, end.weight, end.vector)]
            self.uses[target] += [p for p in (*places, *edge_logits[at : at + 1]) if p >= 0]
        self.whole = self.stages((True,) * len(outputs))

    @memoised
    def stages(self, live: tuple[bool, ...]) -> Stages:
        heads, channels, made = self.heads, self.channels, self.num_operands
        width = heads * channels
        relations = tuple([at for at, target in enumerate(self.targets) if live[target]])
        fold: list[Job] = []
        project = []
        for rank, at in enumerate(relations):
            src = self.ends[at][SRC]
            weights, shape = (src.weight,) * (src.weight >= 0), (1, src.width, width)
            project.append(Job(SRC_NODES, src.x, SRC_SLOTS, 0, weights, shape, True, rank))
            for side, end in enumerate(self.ends[at]):
                vector, shape = end.vector, (heads, channels, 1)
                if end.weight >= 0:  # As a row, the vector meets one block of the weight a head.
                    blocks = (heads, channels, end.width)
                    fold.append(Job(ROWS, vector, ROWS, len(fold), (end.weight,), blocks))
                    vector, shape = made + len(fold) - 1, (1, end.width, heads)
                ends = (SRC_NODES + side, end.x, SRC_SLOTS + side, 1 + side)
                project.append(Job(*ends, (vector,), shape, True, rank))
        projected = [width, heads, heads]
        return Stages(
            relations,
            Layout(fold, [heads * job.shape[2] for job in fold]),
            Layout(project, projected),
            *self.layouts(relations, live, project, projected),
        )

    def _logits(self, call: Call, operands: list[Any], src: Tensor, dst: Tensor) -> Logits:
        edge = None if self.edge_logits is None else self.edge_logits.join(call, operands)
        slope, dropout = call.scalars
        return Logits(src, dst, edge, slope, call.extra, dropout, call.topology.num_edges)

    def forward(self, call: Call, operands: list[Any]) -> tuple[list[Tensor], Sequence[Tensor]]:
        stages, topology, run = self.whole, call.topology, call.kit.linear_forward
        wide, plain = sum_dtype(call.dtype), (UNSCALED, None)
        folds = len(stages.fold.jobs)
        folded = run(stages.fold, None, operands, [1] * folds, wide, *plain) if folds else []
        src_slots, dst_slots = topology.starts[SRC][-1], topology.starts[DST][-1]
        slots = (src_slots, src_slots, dst_slots)
        tables = run(stages.project, topology, operands + folded, slots, call.working, *plain)
        values, src, dst = tables if call.working is wide else [t.to(wide) for t in tables]
        values = values.view(src_slots, self.heads, self.channels)
        out, softmax = attend(call.kit, topology, values, self._logits(call, operands, src, dst))
        outputs = self.to_nodes(call, operands, stages.finish, out)
        return outputs, (values, src, dst, out, *softmax, *folded)

    def backward(
        self,
        call: Call,
        operands: list[Any],
        saved: Sequence[Tensor],
        grads: Grads,
        live: tuple[bool, ...],
        needs: tuple[bool, ...],
    ) -> list[Tensor | None]:
        stages, topology, run = self.whole, call.topology, call.kit.linear_backward
        wide, plain, count = sum_dtype(call.dtype), (UNSCALED, None), self.num_operands
        tables, folded = saved[:6], list(saved[6:])
        if False in live:
            stages = self.stages(live)
            sides = zip(tables, (SRC, SRC, DST, DST, DST, DST))
            tables = [topology.rows_of(table, side, stages.relations) for table, side in sides]
            vectors = {job.source for job in stages.fold.jobs}
            folded = [f for f, job in zip(folded, self.whole.fold.jobs) if job.source in vectors]
            topology = topology.select(stages.relations, False)
        values, src, dst, out, *softmax = tables

        to_out, merged = self.from_nodes(call, operands, stages, topology, out, grads, needs)
        logits = self._logits(call, operands, src, dst)
        to_values, to_src, to_dst, to_edge = attend_backward(
            call.kit,
            topology,
            values,
            logits,
            Softmax(*softmax),
            to_out,
            torch.linalg.vecdot(to_out, out),
        )
        del to_out

        to_tables = [to_values.flatten(1), to_src, to_dst, *grads]
        wanted = needs + (True,) * len(folded)
        tensors = (operands + folded, to_tables, wanted)
        found = run(stages.from_nodes, topology, *tensors, call.working, *plain)[0]
        found, to_folded = found[:count], found[count:]
        if folded:
            _accumulate(found, run(stages.fold, None, operands, to_folded, needs, wide, *plain)[0])
        if self.edge_logits is not None and to_edge is not None:
            self.edge_logits.split(call, to_edge, needs, found)
        for at, gradient in merged.items():
            found[at] = gradient if needs[at] else None
        return found

    def scored(
        self, call: Call, at: int, edges: EdgeList, operands: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        tables, terms = [], []
        for end in self.ends[at]:
            h = operands[end.x] if end.weight < 0 else operands[end.x] @ operands[end.weight].t()
            tables.append(h.unflatten(1, (self.heads, self.channels)))
            terms.append((tables[-1] * operands[end.vector]).sum(2))
        of_edges = None if self.edge_logits is None else self.edge_logits.of(at, operands, edges)
        logit = twin.gat_logits(edges[:2], terms[SRC], terms[DST], of_edges, call.scalars[0])
        return logit, tables[SRC].index_select(0, edges.src)


def _accumulate(found: list[Any], more: Sequence[Tensor | None]) -> None:
    totals, terms = [], []
    for at, term in enumerate(more):
        if term is not None and found[at] is not None:
            totals.append(found[at])
            terms.append(term)
        elif term is not None:
            found[at] = term
    if totals:
        torch._foreach_add_(totals, terms)
