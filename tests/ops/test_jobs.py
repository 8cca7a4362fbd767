"""Every back end's linear jobs and edge sorting, against dense float64 formulas."""

import random
from itertools import accumulate, combinations, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyg_hetero_ext import kernels
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.kernels.jobs import (
    DST,
    DST_NODES,
    DST_SLOTS,
    ONES,
    ROWS,
    SRC,
    SRC_NODES,
    SRC_SLOTS,
    Job,
    Layout,
    Scales,
)
from tests.helpers import assert_close

seeds = st.integers(0, 2**32)


def random_pairs(rng, num_src, num_dst):
    """Few or many edges, often crowded on one or two nodes of either side."""
    count = rng.choice([0, 1, 4, 9, 30]) if num_src and num_dst else 0
    limits = [min(size, rng.choice([1, 2, 99, 99])) for size in (num_src, num_dst)]
    return [tuple(rng.randrange(limit) for limit in limits) for _ in range(count)]


def sort(backend, device, edges, num_relations, typed, sorted_side=None):
    """``edges`` are (relation, source, destination), grouped by relation unless ``typed``."""
    if not edges:
        zeros = [0] * (num_relations + 1)
        index = torch.zeros(2, 4, 1, dtype=torch.int32, device=device)
        return Topology(index, zeros, [zeros] * 2, [zeros[1:]] * 2, [0, 0])
    columns = torch.tensor(edges, device=device).t().contiguous()
    sizes = [sum(edge[0] == relation for edge in edges) for relation in range(num_relations)]
    edge_type = columns[0] if typed else None
    fields = backend.sort_edges(columns[1:], [0, *accumulate(sizes)], edge_type, sorted_side)
    return fields and Topology(*fields)


def slots_of(edges, side):
    return sorted({(edge[0], edge[1 + side]) for edge in edges})


def assert_describes(topology, edges, num_relations, numbers=None):
    relations = range(num_relations + 1)
    assert topology.edge_starts == [sum(edge[0] < r for edge in edges) for r in relations]
    for side in (SRC, DST):
        slots, twins = slots_of(edges, side), slots_of(edges, 1 - side)
        keys = [(edge[0], edge[1 + side]) for edge in edges]
        order, matrix = sorted(range(len(edges)), key=keys.__getitem__), topology.matrix(side)
        lengths = [keys.count(slot) for slot in slots]
        assert topology.starts[side] == [sum(slot[0] < r for slot in slots) for r in relations]
        assert topology.nodes(side).tolist() == [node for _, node in slots]
        assert matrix.ptr.tolist() == [0, *accumulate(lengths)]
        assert matrix.col.tolist() == [
            twins.index((edges[at][0], edges[at][2 - side])) for at in order
        ]
        assert matrix.edge.tolist() == [numbers[at] if numbers else at for at in order]
        assert topology.longest[side] >= max(lengths, default=0)
        assert topology.bounds[side] == [
            max((node + 1 for own, node in slots if own == r), default=0) for r in relations[:-1]
        ]


def random_graph(rng, num_relations):
    return [(r, *pair) for r in range(num_relations) for pair in random_pairs(rng, 7, 2**31 - 1)]


@given(seeds, st.booleans(), st.sampled_from([None, SRC, DST]), st.booleans())
def test_sort_edges(kernel_device, seed, typed, sorted_side, truthful):
    rng = random.Random(seed)
    count = rng.randint(1, 5)
    edges = random_graph(rng, count)
    if typed:
        rng.shuffle(edges)
    if truthful and sorted_side is not None:
        edges.sort(key=lambda edge: (edge[0], edge[1 + sorted_side]))
    backend = kernels.backend(kernel_device)
    assert_describes(sort(backend, kernel_device, edges, count, typed, sorted_side), edges, count)


def test_sort_edges_with_more_edges_and_relations_than_one_program_takes(kernel_device):
    rng = random.Random(0)
    edges = [(rng.randrange(530), rng.randrange(3), rng.randrange(2**31 - 1)) for _ in range(700)]
    edges += [(529, 2, 2**31 - 2)] * 5
    topology = sort(kernels.backend(kernel_device), kernel_device, edges, 530, True)
    assert_describes(topology, edges, 530)


@pytest.mark.parametrize("sorted_side", [None, SRC, DST])
@pytest.mark.parametrize(
    "bad", [(1, -1, 0), (1, 0, -1), (1, 2**31 - 1, 0), (1, 0, 2**32), (2, 0, 0), (-1, 0, 0)]
)
def test_sort_edges_refuses_bad_ids(kernel_device, bad, sorted_side):
    edges = [(0, 0, 1), (0, 1, 1), bad]
    assert sort(kernels.backend(kernel_device), kernel_device, edges, 2, True, sorted_side) is None


@settings(max_examples=20)
@given(seeds, st.booleans())
def test_select(kernel_device, seed, renumber):
    rng = random.Random(seed)
    edges, chosen = random_graph(rng, 4), rng.sample(range(4), rng.randint(1, 4))
    topology = sort(kernels.backend(kernel_device), kernel_device, edges, 4, False)
    numbers = [at for r in chosen for at, edge in enumerate(edges) if edge[0] == r]
    kept = [(chosen.index(edges[at][0]), *edges[at][1:]) for at in numbers]
    selected = topology.select(tuple(chosen), renumber)
    assert_describes(selected, kept, len(chosen), None if renumber else numbers)


class Case:
    """A random graph, and the jobs and float64 operands that the methods below add to it."""

    def __init__(self, seed, typed):
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.typed, types = typed, 1 if typed else rng.randint(1, 3)
        self.sizes = [rng.choice([0, 1, 5, 8, 8, 20]) for _ in range(types)]
        self.ends = [(rng.randrange(types), rng.randrange(types)) for _ in range(rng.randint(1, 4))]
        self.edges = [
            (relation, *pair)
            for relation, ends in enumerate(self.ends)
            for pair in random_pairs(rng, *[self.sizes[end] for end in ends])
        ]
        if typed:
            rng.shuffle(self.edges)
        self.slots = [slots_of(self.edges, side) for side in (SRC, DST)]
        self.jobs, self.operands, self.outputs = [], [], []
        self.widths = [rng.choice([2, 4]) for _ in self.sizes]
        # A source's rows may have several axes.
        self.x = [
            self.operand(size, *rng.choice([[width], [width], [2, width // 2]]))
            for size, width in zip(self.sizes, self.widths)
        ]

    def operand(self, *shape):
        self.operands.append(torch.randn(shape, dtype=torch.float64))
        return len(self.operands) - 1

    def slot_table(self, side, width, spare=0):
        return self.operand(len(self.slots[side]) + spare, width)

    def output(self, rows, width):
        self.outputs.append((rows, width))
        return len(self.outputs) - 1

    def job(self, reads, source, writes, target, weights=1, blocks=1, relation=-1, count=1):
        inputs = 1 if reads == ONES else self.operands[source].flatten(1).size(1) // blocks
        outputs = self.outputs[target][1] // blocks
        transposed = reads != ONES and weights > 0 and self.rng.random() < 0.3
        stored = (outputs, inputs) if transposed else (inputs, outputs)
        stored = (outputs,) if reads == ONES else stored
        stored = (*[size for size in (count, blocks) if size > 1], *stored)
        # Now and then a weight has a leading axis of one, as attention vectors do.
        made = [self.operand(*[1] * (self.rng.random() < 0.1), *stored) for _ in range(weights)]
        shape = (blocks, inputs, outputs)
        self.jobs.append(
            Job(reads, source, writes, target, (*made,), shape, transposed, relation, count)
        )

    def node_outputs(self, width=None, share=0.7):
        """An output for each type, most with a root and a bias."""
        rng = self.rng
        targets = [self.output(size, width or rng.choice([2, 4, 4])) for size in self.sizes]
        for x, target in zip(self.x, targets):
            if rng.random() < share:
                self.job(ROWS, x, ROWS, target, rng.randint(1, 3))
            if rng.random() < share:
                self.job(ONES, -1, ROWS, target, rng.randint(1, 3))
        return targets

    def hetero_layer(self):
        targets = self.node_outputs()
        for relation, (src, dst) in enumerate(self.ends):
            self.job(SRC_NODES, self.x[src], DST_NODES, targets[dst], relation=relation)

    def typed_layer(self):
        (target,), blocks = self.node_outputs(), self.rng.randint(1, 2)
        self.job(SRC_NODES, self.x[0], DST_NODES, target, 1, blocks, 0, len(self.ends))

    def typed_lookup(self):
        (target,), table = self.node_outputs(4), self.slot_table(SRC, 4)
        self.job(SRC_SLOTS, table, DST_NODES, target, 0, 1, 0, len(self.ends))

    def typed_segments(self):
        table, target = self.slot_table(SRC, 3), self.output(len(self.slots[SRC]), 5)
        self.job(SRC_SLOTS, table, SRC_SLOTS, target, 1, 1, 0, len(self.ends))

    def projections(self):
        values, logits = self.output(len(self.slots[SRC]), 4), self.output(len(self.slots[DST]), 2)
        blocks = self.rng.randint(1, 2)
        for relation, (src, dst) in enumerate(self.ends):
            weights = int(self.widths[src] != 4 or blocks == 1)
            self.job(SRC_NODES, self.x[src], SRC_SLOTS, values, weights, 1, relation)
            self.job(DST_NODES, self.x[dst], DST_SLOTS, logits, 1, blocks, relation)

    def source_logits(self):
        table, target = self.slot_table(SRC, 6), self.output(len(self.slots[SRC]), 2)
        for relation in range(len(self.ends)):
            self.job(SRC_SLOTS, table, SRC_SLOTS, target, 1, 2, relation)

    def slot_sums(self):
        weights = self.rng.randint(0, 1)
        targets, table = self.node_outputs(4), self.slot_table(DST, 4, weights * 3)
        for relation, (_, dst) in enumerate(self.ends):
            self.job(DST_SLOTS, table, DST_NODES, targets[dst], weights, 1, relation)

    def plain_sums(self):
        for relation, (src, dst) in enumerate(self.ends):
            target = self.output(self.sizes[dst], self.widths[src])
            self.job(SRC_NODES, self.x[src], DST_NODES, target, 0, 1, relation)

    def rows_only(self):
        self.node_outputs(share=1)

    def row_blocks(self):
        for x, size in zip(self.x, self.sizes):
            self.job(ROWS, x, ROWS, self.output(size, 6), 1, 2)

    def incidence(self, job, relation, shape, factors):
        """[target rows, source rows] for one relation."""
        matrix, sides = torch.zeros(shape, dtype=torch.float64), {job.reads & 1, job.writes & 1}
        links = [(at, edge) for at, edge in enumerate(self.edges) if edge[0] == relation]
        if len(sides) == 1:
            links = {edge[1 + job.reads % 2]: (at, edge) for at, edge in links}.values()
        for at, edge in links:
            slots = [self.slots[side].index((relation, edge[1 + side])) for side in (SRC, DST)]
            value = factors[2][at] if len(sides) == 2 and factors[2] is not None else 1
            for side in sides:
                value = value * (1 if factors[side] is None else factors[side][slots[side]])
            places = (*edge[1:], *slots)
            matrix[places[job.writes], places[job.reads]] += value
        return matrix

    def dense(self, operands, factors):
        outputs = [torch.zeros(shape, dtype=torch.float64) for shape in self.outputs]
        for job in self.jobs:
            blocks, inputs, width = job.shape
            weights = torch.eye(width, dtype=torch.float64).expand(job.count, 1, -1, -1)
            if job.weights:
                stored = (width, inputs) if job.transposed else (inputs, width)
                weights = sum(operands[at].view(job.count, blocks, *stored) for at in job.weights)
            rows = self.outputs[job.target][0]
            x = weights.new_ones(rows, 1) if job.reads == ONES else operands[job.source].flatten(1)
            for offset, weight in enumerate(weights.mT if job.transposed else weights):
                term = x @ torch.block_diag(*weight)
                if job.writes != ROWS:
                    shape = (rows, x.size(0))
                    term = self.incidence(job, job.relation + offset, shape, factors) @ term
                outputs[job.target] = outputs[job.target] + term
        return outputs


KINDS = [
    Case.hetero_layer,
    Case.typed_layer,
    Case.typed_lookup,
    Case.typed_segments,
    Case.projections,
    Case.source_logits,
    Case.slot_sums,
    Case.plain_sums,
    Case.rows_only,
    Case.row_blocks,
]


def assert_disjoint(tensors):
    ranges = [
        (t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors if t is not None and t.numel()
    ]
    assert all(stop <= start for (_, stop), (start, _) in pairwise(sorted(ranges)))


def check_case(backend, device, kind, seed, dtype, stored_dtypes):
    case = Case(seed, kind.__name__.startswith("typed"))
    kind(case)
    rng, relations = case.rng, len(case.ends)
    topology = None
    if kind not in (Case.rows_only, Case.row_blocks):
        topology = sort(backend, device, case.edges, relations, case.typed)
    layout = Layout(case.jobs, [width for _, width in case.outputs])
    factors = [
        torch.rand(size).double() + 0.5 if topology and rng.random() < 0.4 else None
        for size in (*map(len, case.slots), len(case.edges))
    ]
    factor_dtype = torch.promote_types(dtype, torch.float32)
    *scales, edge_weight = (
        None if f is None else f.to(device, factor_dtype, copy=True) for f in factors
    )
    operands = [operand.to(device, rng.choice(stored_dtypes)) for operand in case.operands]
    least = max([dtype, *stored_dtypes], key=lambda own: torch.finfo(own).eps)

    leaves = [operand.double().cpu().clone().requires_grad_() for operand in operands]
    wants_edges = edge_weight is not None and rng.random() < 0.6
    expected = case.dense(
        leaves, [*factors[:2], factors[2].requires_grad_() if wants_edges else factors[2]]
    )
    rows, options = [size for size, _ in case.outputs], (dtype, Scales(*scales), edge_weight)
    outputs = backend.linear_forward(layout, topology, operands, rows, *options)
    assert_close(outputs, expected, least)
    assert {out.dtype for out in outputs} == {dtype}
    assert_disjoint([*outputs, *operands])

    live = tuple(rng.random() < 0.8 for _ in outputs)
    reached = layout.reaching(live)
    if not reached.jobs:
        return
    grads = [torch.randn_like(out) if alive else None for out, alive in zip(outputs, live)]
    needs = tuple(rng.random() < 0.8 for _ in operands)
    loss = sum((out * g.double().cpu()).sum() for out, g in zip(expected, grads) if g is not None)
    loss.backward()
    found, to_edges = backend.linear_backward(
        reached, topology, operands, grads, needs, *options, wants_edges
    )
    for at in {job.source for job in reached.jobs if job.reads == DST_SLOTS and needs[job.source]}:
        if backend.NAME == "numba":  # It leaves the rows that no job reads to the operator.
            used = {job.relation for job in reached.jobs}
            kept = [row for row, slot in enumerate(case.slots[DST]) if slot[0] in used]
            found[at][[row for row in range(len(found[at])) if row not in kept]] = 0
    read = {at for job in reached.jobs for at in (job.source, *job.weights)}
    for at, leaf in enumerate(leaves):
        assert_close(found[at], leaf.grad if needs[at] and at in read else None, least)
        if found[at] is not None and backend.SUPPORTS_HALF:
            assert found[at].dtype == operands[at].dtype
    assert_disjoint([*found, *grads, *operands])
    crossing = [job for job in reached.jobs if job.writes != ROWS and (job.reads ^ job.writes) & 1]
    crossed = {job.relation + offset for job in crossing for offset in range(job.count)}
    edges = [at for at, edge in enumerate(case.edges) if edge[0] in crossed]
    if wants_edges and edges:
        assert_close(to_edges[edges], factors[2].grad[edges], least)


@pytest.fixture(params=["usual", "low"])
def backend(request, kernel_device, monkeypatch):
    """With low limits, these small graphs have hubs, large roots and long weight gradients."""
    found = kernels.backend(kernel_device)
    if request.param == "low":
        for name, value in {"longest_sum": 3, "alone_from": 40, "outer_rows": (4, 4)}.items():
            monkeypatch.setattr(found.POLICY, name, value)
    return found


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@settings(max_examples=10)
@given(seed=seeds)
def test_jobs_match_the_dense_formula(backend, kernel_device, kind, seed):
    check_case(backend, kernel_device, kind, seed, torch.float64, [torch.float64])


@pytest.mark.parametrize("computed", [torch.float16, torch.float32], ids=str)
@settings(max_examples=12)
@given(kind=st.sampled_from(KINDS), seed=seeds)
def test_operands_may_have_other_dtypes(backend, kernel_device, computed, kind, seed):
    stored = [torch.float16, torch.float32]
    if not backend.SUPPORTS_HALF:  # The operators convert everything for such a back end.
        computed, stored = torch.float32, [torch.float32]
    check_case(backend, kernel_device, kind, seed, computed, stored)


def test_a_hub_with_more_pieces_and_columns_than_one_program_takes(kernel_device):
    backend, rng = kernels.backend(kernel_device), random.Random(0)
    edges = [(0, rng.randrange(3), dst) for dst in [0] * 70 + [1] * 2300 + [3] * 64]
    topology = sort(backend, kernel_device, edges, 1, False)
    layout = Layout([Job(SRC_NODES, 0, DST_NODES, 0, (), (1, 130, 130), relation=0)], [130])
    x = torch.randn(3, 130, device=kernel_device)
    counts = [[edges.count((0, src, dst)) for src in range(3)] for dst in range(4)]
    (out,) = backend.linear_forward(layout, topology, [x], [4], x.dtype, Scales(), None)
    assert_close(out, torch.tensor(counts).double() @ x.double().cpu(), x.dtype)


def test_each_call_takes_its_own_scales(backend, kernel_device):
    topology = sort(backend, kernel_device, [(0, 0, 1), (0, 1, 1), (0, 1, 0)], 1, False)
    layout = Layout([Job(SRC_NODES, 0, DST_NODES, 0, (), (1, 1, 1), relation=0)], [1])
    x = torch.tensor([[1.0], [10.0]], device=kernel_device)
    for factor in (2.0, 3.0, 5.0):
        scales = Scales(None, torch.tensor([1.0, factor], device=kernel_device))
        (out,) = backend.linear_forward(layout, topology, [x], [2], x.dtype, scales, None)
        assert out.view(-1).tolist() == [10, 11 * factor]
        del scales


def test_a_nan_stays_within_its_job(backend, kernel_device):
    edges = [(relation, src, dst) for relation in (0, 1) for src, dst in combinations(range(5), 2)]
    topology = sort(backend, kernel_device, edges, 2, False)
    jobs = []
    for at in (0, 1):
        jobs.append(Job(SRC_NODES, at, DST_NODES, at, (2 + at,), (1, 3, 3), relation=at))
        jobs.append(Job(ROWS, at, ROWS, at, (4 + at,), (1, 3, 3)))
        jobs.append(Job(ONES, -1, ROWS, at, (6 + at,), (1, 1, 3)))
    shapes = [(5, 3)] * 2 + [(3, 3)] * 4 + [(3,)] * 2
    operands = [torch.randn(shape, device=kernel_device) for shape in shapes]
    operands[0].fill_(torch.nan)
    layout, options = Layout(jobs, [3, 3]), (torch.float32, Scales(), None)
    outputs = backend.linear_forward(layout, topology, operands, [5, 5], *options)
    found, _ = backend.linear_backward(layout, topology, operands, outputs, (True,) * 8, *options)
    assert [bool(t.isnan().any()) for t in (*outputs, *found)] == [True, False] * 5
