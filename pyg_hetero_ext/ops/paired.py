"""Attention whose scores come from a vector at each end of an edge: GATv2, transformers and HGT.

The stages are: project queries, keys and values to the slots; score each edge; attend; add the
slots to their nodes. Edge features give each edge a key of its own, which is made again in the
backward pass and not kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_hetero_ext.graph.norms import UNSCALED
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.graph.wiring import Wire
from pyg_hetero_ext.kernels.dense import empty, sum_dtype
from pyg_hetero_ext.kernels.jobs import DST, SRC, SRC_NODES, SRC_SLOTS, Job, Layout
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.softmax import Additive, Logits, Softmax
from pyg_hetero_ext.ops.attention import MultiHead
from pyg_hetero_ext.ops.joint import Joint
from pyg_hetero_ext.ops.linear import PerEdge
from pyg_hetero_ext.ops.operator import Call, Grads
from pyg_hetero_ext.ops.scores import additive_backward, dot_backward
from pyg_hetero_ext.ops.softmax import attend, attend_backward
from pyg_hetero_ext.ops.twin import EdgeList, times

QUERY, KEY, VALUE = range(3)
_SIDES = (DST, SRC, SRC)
_PLAIN = (UNSCALED, None)


class Projected(NamedTuple):
    """The operands of ``x @ weight + bias``, each -1 if absent, and the weight's form."""

    x: int
    weight: int
    bias: int
    shape: tuple[int, int, int]
    transposed: bool


class _Stages(NamedTuple):
    relations: tuple[int, ...]
    project: Layout  # To the queries, the keys and perhaps the values.
    of_edges: Layout  # The edge features, which follow the operands, to a row for each entry.
    finish: Layout  # From the attended slots, which follow the operands, with roots and biases.
    from_slots: Layout  # The same without those.
    from_nodes: Layout  # The projections, then the roots and biases.


class Paired(MultiHead, name="paired"):
    """Per head, ``out[i] = sum over edges j -> i of alpha * value[j]``; see ``PairTerm``.

    The scalars are the negative slope or the scale, and the dropout, whose keys are ``call.extra``.
    All relations have the same parts.

    Args:
        relations: for each, its output; the fields of its ``Projected`` query, key and perhaps
            value; those of its edge features, if it has any; and its vector, or -1.
        joint: whether the relations of one output share their softmax.
        tied: operands that get a gradient, if only of zeros, whichever output is used.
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
        relations: Sequence[tuple[int, Sequence[Any], Sequence[Any], int]],
        joint: bool,
        tied: Sequence[int],
        jobs: Sequence[tuple[Any, ...]],
    ) -> None:
        targets = [relation[0] for relation in relations]
        sizes = (num_operands, heads, channels, concat)
        super().__init__(wires, features, outputs, *sizes, targets, jobs)
        self.parts = [[Projected(*part) for part in relation[1]] for relation in relations]
        self.edge_parts = [Projected(*relation[2]) for relation in relations if relation[2]]
        self.edge_features = PerEdge("edge_attr", [part.x for part in self.edge_parts], 0)
        self.vectors = [relation[3] for relation in relations if relation[3] >= 0]
        self.joint, self.tied = joint and len(set(targets)) < len(targets), tied
        # A dot product with the keys' bias shifts all of a softmax's scores alike.
        self.idle_bias = -1 if self.vectors or joint else KEY
        self.sides = _SIDES[: len(self.parts[0])]
        for at, target in enumerate(targets):
            parts = self.parts[at] + self.edge_parts[at : at + 1]
            self.uses[target] += [place for part in parts for place in part[:3] if place >= 0]
            self.uses[target] += self.vectors[at : at + 1]
        for uses in self.uses:
            uses += tied
        self.whole = self.stages((True,) * len(outputs))

    @memoised
    def stages(self, live: tuple[bool, ...]) -> _Stages:
        relations = tuple([at for at, target in enumerate(self.targets) if live[target]])
        project, of_edges = [], []
        for rank, at in enumerate(relations):
            for table, (side, part) in enumerate(zip(self.sides, self.parts[at])):
                ends = (SRC_NODES + side, part.x, SRC_SLOTS + side, table)
                project.append(Job(*ends, (part.weight,) * (part.weight >= 0), *part[3:], rank))
            for part in self.edge_parts[at : at + 1]:
                ends = (SRC_SLOTS, self.num_operands, SRC_SLOTS, 0)
                of_edges.append(Job(*ends, (part.weight,), *part[3:], rank))
        widths = [self.heads * self.channels] * len(self.sides)
        return _Stages(
            relations,
            Layout(project, widths),
            Layout(of_edges, widths[:1]),
            *self.layouts(relations, live, project, widths),
        )

    def _project(self, call: Call, operands: list[Any]) -> list[Tensor]:
        topology, wide = call.topology, sum_dtype(call.dtype)
        slots = [topology.starts[side][-1] for side in self.sides]
        given = (self.whole.project, topology, operands, slots, call.working, *_PLAIN)
        tables = [table.to(wide) for table in call.kit.linear_forward(*given)]
        for at, side in enumerate(self.sides):
            if self.parts[0][at].bias >= 0 and at != self.idle_bias:
                biases = torch.stack([operands[parts[at].bias] for parts in self.parts]).to(wide)
                tables[at] = call.kit.add_picked(tables[at], biases, topology.slot_relations(side))
        return tables

    def _by_edge(
        self, call: Call, operands: list[Any], stages: _Stages, topology: Topology, tables: Any
    ) -> tuple[list[Tensor], Tensor]:
        """The tables with a key, and perhaps a value, for each entry; and the entries' features."""
        kit, by_dst = call.kit, topology.matrix(DST)
        features = self.edge_features.join(call, operands).index_select(
            0, topology.entry_edges(DST)
        )
        given = ([*operands, features], [topology.num_edges], features.dtype, *_PLAIN)
        keys = kit.linear_forward(stages.of_edges, topology.by_entry(), *given)[0]
        values = [
            kit.add_picked(empty(keys, *keys.shape).copy_(keys), table, by_dst.col)
            for table in tables[VALUE:]
        ]
        return [tables[QUERY], kit.add_picked(keys, tables[KEY], by_dst.col), *values], features

    def _additive(
        self, call: Call, operands: list[Any], relations: Any, topology: Any, own: Any
    ) -> Any:
        if not self.vectors:
            return None
        vectors = torch.cat([operands[self.vectors[at]] for at in relations]).flatten(1)
        pick, slope = topology.slot_relations(DST), call.scalars[0]
        return Additive(own[QUERY], own[KEY], vectors.to(own[KEY].dtype), pick, self.heads, slope)

    def _attended(
        self, call: Call, topology: Topology, tables: Any, own: Any, scores: Tensor
    ) -> tuple[Topology, Tensor, Logits]:
        """What the softmax runs on. GATv2's values are its keys without the edge features."""
        if self.edge_parts and len(tables) > VALUE:
            topology, tables = topology.by_entry(), own
        slots = [starts[-1] for starts in topology.starts]
        zeros = scores.new_zeros(max(slots), self.heads)
        options = (1.0, call.extra, call.scalars[1], scores.size(0))
        logits = Logits(zeros[: slots[SRC]], zeros[: slots[DST]], scores, *options)
        return topology, tables[-1].view(slots[SRC], self.heads, self.channels), logits

    def _joint(self, call: Call, topology: Topology, relations: Sequence[int]) -> Joint | None:
        if not self.joint:
            return None
        rows = tuple(map(call.sizes.__getitem__, self.places))
        return Joint(topology, tuple([self.targets[at] for at in relations]), rows)

    def forward(self, call: Call, operands: list[Any]) -> tuple[list[Tensor], Sequence[Tensor]]:
        kit, stages, topology = call.kit, self.whole, call.topology
        own = tables = self._project(call, operands)
        by_dst = topology.matrix(DST)
        if self.edge_parts:
            own = self._by_edge(call, operands, stages, topology, tables)[0]
            by_dst = topology.by_entry().matrix(DST)
        if terms := self._additive(call, operands, stages.relations, topology, own):
            scores = kit.additive_scores(by_dst, terms)
        else:
            scores = kit.head_dots(by_dst, own[QUERY], own[KEY], self.heads).mul_(call.scalars[0])
        out, softmax = attend(kit, *self._attended(call, topology, tables, own, scores))
        del own, terms
        if joint := self._joint(call, topology, stages.relations):
            out, softmax = joint.share(out, softmax)
        return self.to_nodes(call, operands, stages.finish, out), (scores, out, *softmax, *tables)

    def backward(
        self,
        call: Call,
        operands: list[Any],
        saved: Sequence[Tensor],
        grads: Grads,
        live: tuple[bool, ...],
        needs: tuple[bool, ...],
    ) -> list[Tensor | None]:
        stages, topology, (scores, *tables) = self.stages(live), call.topology, saved
        found: list[Any] = [None] * len(needs)
        if stages.relations:
            if len(stages.relations) < len(self.targets):
                sides = zip(tables, (DST, DST, DST, *self.sides))
                tables = [topology.rows_of(table, side, stages.relations) for table, side in sides]
                topology = topology.select(stages.relations, False)
            to_tables, more = self._to_tables(
                call, operands, stages, topology, (scores, *tables), grads, needs
            )
            given = (operands, [*to_tables, *grads], needs, call.working, *_PLAIN)
            found = call.kit.linear_backward(stages.from_nodes, topology, *given)[0]
            for at, gradient in more.items():
                found[at] = gradient if needs[at] else None
        for at in self.tied:
            if needs[at] and found[at] is None:
                found[at] = torch.zeros_like(operands[at])
        return found

    def _to_tables(
        self,
        call: Call,
        operands: list[Any],
        stages: _Stages,
        topology: Topology,
        saved: Sequence[Tensor],
        grads: Grads,
        needs: tuple[bool, ...],
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        """The gradients of the tables, and those of the operands that no job of nodes reads."""
        kit, relations, (scores, out, peak, total, *tables) = call.kit, stages.relations, saved
        to_out, more = self.from_nodes(call, operands, stages, topology, out, grads, needs)
        own, paired = tables, topology
        if self.edge_parts:
            own, features = self._by_edge(call, operands, stages, topology, tables)
            paired = topology.by_entry()
        mean_dot = torch.linalg.vecdot(to_out, out)
        if joint := self._joint(call, topology, relations):
            mean_dot = joint.sums(mean_dot)
        attended = self._attended(call, topology, tables, own, scores)
        found = attend_backward(kit, *attended, Softmax(peak, total), to_out, mean_dot)
        to_values, to_scores = found.values.flatten(1), found.edge
        assert to_scores is not None
        del to_out, attended, found
        if terms := self._additive(call, operands, relations, topology, own):
            start = None if self.edge_parts else to_values
            *to_own, to_vectors = additive_backward(kit, paired, terms, to_scores, start)
            shares = to_vectors.view(-1, self.heads, self.channels).unsafe_chunk(len(relations))
            more.update(zip([self.vectors[at] for at in relations], shares))
        else:
            to_scores *= call.scalars[0]
            to_own = [*dot_backward(kit, paired, own[QUERY], own[KEY], to_scores), to_values]
        del own, terms
        to_tables = to_own
        if self.edge_parts:
            members = topology.entries_of_sources(scores.size(0))
            sums = [kit.spmm(members, rows) for rows in to_own[KEY:]]
            to_tables = [to_own[QUERY], *([sums[0].add_(to_values)] if self.vectors else sums)]
            to_rows = to_own[KEY] if self.vectors else to_own[KEY].add_(to_values)
            more.update(self._to_edges(call, operands, stages, topology, features, to_rows, needs))
        for at, (side, grad) in enumerate(zip(self.sides, to_tables)):
            biases = [self.parts[relation][at].bias for relation in relations]
            if biases[0] >= 0:
                if at == self.idle_bias:
                    totals = grad.new_zeros(len(relations), grad.size(1))
                else:
                    totals = kit.spmm(topology.by_relation(side), grad)
                more.update(zip(biases, totals.view(-1).unsafe_chunk(len(relations))))
        return to_tables, more

    def _to_edges(
        self,
        call: Call,
        operands: list[Any],
        stages: _Stages,
        topology: Topology,
        features: Tensor,
        grad: Tensor,
        needs: tuple[bool, ...],
    ) -> dict[int, Tensor]:
        """The gradients of the edge features and their weights, from that of their product."""
        wanted = (*needs, any([needs[part.x] for part in self.edge_parts]))
        given = ([*operands, features], [grad], wanted, features.dtype, *_PLAIN)
        *found, to_entries = call.kit.linear_backward(stages.of_edges, topology.by_entry(), *given)[
            0
        ]
        if to_entries is not None:
            to_edges = to_entries.new_empty(call.topology.num_edges, to_entries.size(1))
            to_edges[topology.entry_edges(DST)] = to_entries
            self.edge_features.split(call, to_edges, needs, found)
        return {at: gradient for at, gradient in enumerate(found) if gradient is not None}

    def softmax_groups(self) -> list[list[int]]:
        if not self.joint:
            return super().softmax_groups()
        reached = dict.fromkeys(self.targets)
        return [[at for at, own in enumerate(self.targets) if own == target] for target in reached]

    def scored(
        self, call: Call, at: int, edges: EdgeList, operands: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        def project(part: Projected) -> Tensor:
            weight = None if part.weight < 0 else operands[part.weight]
            rows = times(operands[part.x], weight, part.shape, part.transposed)
            rows = rows if part.bias < 0 else rows + operands[part.bias]
            return rows.unflatten(1, (self.heads, self.channels))

        nodes = (edges.dst, edges.src, edges.src)
        query, key, *value = [project(p).index_select(0, n) for p, n in zip(self.parts[at], nodes)]
        shift: Any = 0
        if self.edge_parts:
            self.edge_features.of(at, operands, edges)
            shift = project(self.edge_parts[at])
        if value:
            return (query * (key + shift)).sum(2) * call.scalars[0], value[0] + shift
        raw = F.leaky_relu(query + key + shift, call.scalars[0])
        return (raw * operands[self.vectors[at]]).sum(2), key
