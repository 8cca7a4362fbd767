"""From the jobs of a linear call to its program.

Jobs with weights of one shape form a *group*, which takes one matmul. Either pass has three
stages. *Collect* sums the slots that are sums. The matmuls read those, or copy their slots from the
inputs. *Spread* adds the products, and the rows of jobs without weights, to the results.
"""

import math
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from pyg_hetero_ext.kernels import streams
from pyg_hetero_ext.kernels.jobs import ONES, ROWS, Job, Layout
from pyg_hetero_ext.kernels.triton_kernels import matmul
from pyg_hetero_ext.kernels.triton_kernels.entries import FAR_NODE, FIXED, NODE, SLOT
from pyg_hetero_ext.kernels.triton_kernels.launch import Config, ceil_div, power_of_two
from pyg_hetero_ext.kernels.triton_kernels.matmul import IN_SUMMED, IN_TABLE, matmul_config
from pyg_hetero_ext.kernels.triton_kernels.program import Joined, Program, Sums
from pyg_hetero_ext.kernels.triton_kernels.spans import (
    Spans,
    find_spans,
    outer_tiles,
    row_tiles,
    table,
)
from pyg_hetero_ext.policy import TRITON as POLICY

if TYPE_CHECKING:
    from pyg_hetero_ext.graph.topology import Topology


class Call(NamedTuple):
    """All that a program depends on, besides layout and topology. Forward, ``needs`` is None."""

    shapes: tuple[torch.Size, ...]
    dtypes: tuple[torch.dtype, ...]
    rows: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype
    tf32: bool
    has_scale: tuple[bool, bool]
    has_edge_weight: bool
    needs: tuple[bool, ...] | None
    wants_edges: bool


class _Reading(NamedTuple):
    """Where a matmul finds each span's slots."""

    table: str
    summed: str
    lies: np.ndarray
    shift: np.ndarray
    gathers: bool


class _Product(NamedTuple):
    """A group's matmul, and each span's way, table and first row in the result."""

    jobs: list[Job]
    spans: Spans
    kept: np.ndarray
    reading: _Reading
    way: np.ndarray
    tables: np.ndarray
    firsts: np.ndarray
    scaled: np.ndarray


def plan(layout: Layout, topology: "Topology | None", fields: tuple[Any, ...]) -> Program | None:
    """The program for the ``Call`` of these fields; ``None`` if a matrix has no columns."""
    call = Call(*fields)
    if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("A CUDA graph cannot capture a first step: run one before capturing")
    if 0 in layout.widths or any([0 in job.shape for job in layout.jobs]):
        return None
    program = _Planner(layout, topology, call).program
    if streams.several:
        streams.built(program, None, program.tables)
    return program


def _group(layout: Layout, call: Call) -> tuple[list[list[Job]], list[Job]]:
    """The groups, and the roots and biases that are large or would have a launch to themselves."""
    by_shape: dict[tuple, list[Job]] = {}
    alone = []
    for job in layout.jobs:
        weight = (call.shapes[job.weights[0]], call.dtypes[job.weights[0]]) if job.weights else ()
        dense = job.writes == ROWS and job.weights and job.shape[0] == 1
        if dense and call.rows[job.target] * max(job.shape) >= POLICY.alone_from:
            alone.append(job)
        else:
            key = (job.reads == ONES, job.shape, job.transposed, job.count, weight)
            by_shape.setdefault(key, []).append(job)
    groups: list[list[Job]] = []
    shared: set[int] = set()
    for is_bias in (False, True):
        for key, jobs in by_shape.items():
            if key[0] != is_bias:
                continue
            if is_bias:
                alone += [job for job in jobs if job.target not in shared]
                jobs = [job for job in jobs if job.target in shared]
            if len(jobs) == 1 and jobs[0].writes == ROWS and key[-1] and key[1][0] == 1:
                alone += jobs
            elif jobs:
                groups.append(jobs)
                shared.update([job.target for job in jobs])
    return groups, alone


class _Planner:
    def __init__(self, layout: Layout, topology: "Topology | None", call: Call) -> None:
        self.call, self.topology, self.backward = call, topology, call.needs is not None
        self.program = program = Program(call.dtype)
        self.index = None if topology is None else topology.index
        self.stride = 0 if self.index is None else self.index.size(-1)
        # The rows of every input: of the operands, and then of the outputs' gradients.
        self.rows = [*[shape[0] if shape else 0 for shape in call.shapes], *call.rows]
        self.collects: dict[int, Sums] = {}
        self.products: dict[str, list[_Product]] = {}
        program.has_values = any(call.has_scale) or call.has_edge_weight
        groups, program.alone = _group(layout, call)
        for job in program.alone:
            self._fit_to_blas(job)
        for jobs in groups:
            (self._add_backward if self.backward else self._add_forward)(jobs)
        if not self.backward:
            written = {job.target for job in layout.jobs}
            for target, width in enumerate(layout.widths):
                if target not in written:
                    self._place_results([target], (width,), call.dtype)
        for name in list(program.spreads):
            self._add_matmuls(name)
        for sums in self.collects.values():
            program.scratch[sums.out] = sums.num_rows * sums.width
        row_shapes = [*[shape[1:] for shape in call.shapes], *[None] * len(call.rows)]
        for joined in program.inputs.values():
            joined.flattened = len({*map(row_shapes.__getitem__, joined.firsts)}) > 1
        program.finish(list(self.collects.values()), self.index, call.device)

    def _fit_to_blas(self, job: Job) -> None:
        call, program, (_, inputs, outputs) = self.call, self.program, job.shape
        matrix = (outputs, inputs) if job.transposed else (inputs, outputs)
        shapes = dict.fromkeys(job.weights, (outputs,) if job.reads == ONES else matrix)
        if job.reads != ONES:
            shapes[job.source] = (self.rows[job.source], inputs)
        dtypes = {*map(call.dtypes.__getitem__, shapes)}
        for at, shape in shapes.items():
            if call.shapes[at] != shape:
                program.reshaped[at] = shape
            # Copies of a gradient take the first weight's dtype if that is wider.
            differs = call.shapes[at] != shape or dtypes != {call.dtype}
            if differs and call.needs and call.needs[at]:
                program.irregular.append(at)

    def _add_forward(self, jobs: list[Job]) -> None:
        call, (blocks, inputs, outputs) = self.call, jobs[0].shape
        spans = find_spans(jobs, self.topology, call.rows, call.has_scale, False)
        targets, kept = [job.target for job in jobs], spans.size > 0
        name, firsts = self._place_results(targets, (blocks * outputs,), call.dtype)
        result = (spans.writes, np.array(targets)[spans.job], firsts[spans.job])
        if jobs[0].reads == ONES:
            spread = self.program.spreads[name]
            first = self._reserve(spread, len(jobs))
            self._sum_weights(jobs, spread.x, first)
            row, col = (SLOT, result[2]), (FIXED, first + spans.job)
            spread.add(spans, kept, row, col, spans.scaled, tables=result[1])
            return
        source = self._place_inputs("source", [job.source for job in jobs], blocks * inputs, spans)
        if jobs[0].weights:
            reading = self._read(spans, kept, *source, spans.reads, spans.scaled & False)
            self.products[name].append(_Product(jobs, spans, kept, reading, *result, spans.scaled))
        else:
            self._pass_on(name, spans, kept, *source, spans.reads, *result)

    def _add_backward(self, jobs: list[Job]) -> None:
        call, needs, (blocks, inputs, outputs) = self.call, self.call.needs, jobs[0].shape
        assert needs is not None
        spans = find_spans(jobs, self.topology, call.rows, call.has_scale, call.wants_edges)
        wanted = [[at for at in job.weights if needs[at]] for job in jobs]
        sources = [
            job.source if job.reads != ONES and (needs[job.source] or call.wants_edges) else -1
            for job in jobs
        ]
        grads = [
            len(call.shapes) + job.target if weights or source >= 0 else -1
            for job, weights, source in zip(jobs, wanted, sources)
        ]
        if max(grads) < 0:
            return
        grad = self._place_inputs("grad", grads, blocks * outputs, spans)
        used, copies = np.array(grads)[spans.job] >= 0, np.array([*map(len, wanted)])[spans.job]
        if jobs[0].reads == ONES:
            self._add_bias_grads(spans, copies, *grad, self._stack_results(wanted, outputs))
            return
        if jobs[0].weights:
            reading = self._read(spans, used, *grad, spans.writes, spans.scaled)
        if any(wanted):
            lefts = [job.source if weights else -1 for job, weights in zip(jobs, wanted)]
            source = self._place_inputs("source", lefts, blocks * inputs, spans)
            left = self._read(spans, copies > 0, *source, spans.reads, spans.scaled & False)
            out = self._stack_results(wanted, math.prod(jobs[0].shape))
            self._add_outer(jobs[0], spans, copies, left, reading, out)
        # A result has one dtype and one shape of rows, which are those of its operands.
        forms = [(call.shapes[at][1:], call.dtypes[at]) if at >= 0 else None for at in sources]
        for form in filter(None, dict.fromkeys(forms)):
            some = [at if own == form else -1 for at, own in zip(sources, forms)]
            name, firsts = self._place_results(some, *form)
            tables = np.array(some)[spans.job]
            kept, result = (
                (tables >= 0) & (spans.size > 0),
                (spans.reads, tables, firsts[spans.job]),
            )
            if jobs[0].weights:
                product = _Product(jobs, spans, kept, reading, *result, spans.scaled & False)
                self.products[name].append(product)
            else:
                self._pass_on(name, spans, kept, *grad, spans.writes, *result)

    def _place_inputs(
        self, kind: str, positions: list[int], width: int, spans: Spans
    ) -> tuple[str, np.ndarray]:
        """The buffer that joins these inputs, and each span's first row in it."""
        name, inputs = f"{kind} {width}", self.program.inputs
        if name not in inputs:
            inputs[name] = Joined(width, self.call.dtype)
        return name, inputs[name].place(positions, self.rows)[spans.job]

    def _place_results(
        self, positions: list[int], row_shape: tuple[int, ...], dtype: torch.dtype
    ) -> tuple[str, np.ndarray]:
        name, width = f"result {tuple(row_shape)} {dtype}", math.prod(row_shape)
        program = self.program
        if name not in program.results:
            program.results[name], self.products[name] = Joined(width, dtype, row_shape), []
            program.spreads[name] = Sums("", name, width)
        firsts = program.results[name].place(
            positions, self.rows if self.backward else self.call.rows
        )
        program.spreads[name].num_rows = program.results[name].num_rows
        return name, firsts

    def _stack_results(self, wanted: list[list[int]], size: int) -> str:
        """The buffer for these weights' gradients."""
        call, program = self.call, self.program
        positions = [at for weights in wanted for at in weights]
        shape, name = call.shapes[positions[0]], f"weight grads {positions[0]}"
        dtype = reduce(torch.promote_types, {call.dtypes[at] for at in positions})
        program.results[name] = Joined(size, dtype, shape, True, firsts=dict.fromkeys(positions, 0))
        program.irregular += [
            at for at in positions if call.shapes[at] != shape or call.dtypes[at] is not dtype
        ]
        return name

    def _reserve(self, spread: Sums, rows: int) -> int:
        """The first of this many new rows in the buffer that ``spread`` reads."""
        spread.x = f"products for {spread.out}"
        size = self.program.scratch.get(spread.x, 0)
        self.program.scratch[spread.x] = size + rows * spread.width
        return size // spread.width

    def _collect(self, name: str) -> tuple[Sums, int]:
        """The sums of this input's width, and the flip that makes a column point to it."""
        width = self.program.inputs[name].width
        if width not in self.collects:
            self.collects[width] = Sums(name, f"summed {width}", width)
        sums = self.collects[width]
        if name != sums.x:
            sums.more = name
        return sums, -(name != sums.x)

    def _read(
        self,
        spans: Spans,
        kept: np.ndarray,
        name: str,
        firsts: np.ndarray,
        way: np.ndarray,
        scaled: np.ndarray,
    ) -> _Reading:
        summed, at_nodes = ((way == FAR_NODE) | scaled) & kept, way == NODE
        lies, sizes = IN_TABLE + at_nodes * (spans.side - IN_TABLE), spans.size * summed
        if not sizes.nonzero()[0].size:
            return _Reading(name, name, lies, firsts, bool(at_nodes.nonzero()[0].size))
        (sums, flip), stops = self._collect(name), sizes.cumsum()
        shift = sums.num_rows + stops - sizes - spans.first
        sums.add(spans, summed, (SLOT, shift), (way, firsts), scaled, flip)
        sums.num_rows += int(stops[-1])
        lies[summed] = IN_SUMMED
        return _Reading(name, sums.out, lies, firsts + summed * (shift - firsts), True)

    def _pass_on(
        self,
        result: str,
        spans: Spans,
        kept: np.ndarray,
        name: str,
        input_firsts: np.ndarray,
        input_way: np.ndarray,
        way: np.ndarray,
        tables: np.ndarray,
        firsts: np.ndarray,
    ) -> None:
        """Jobs without weights go from their input straight to the result."""
        spread = self.program.spreads[result]
        spread.more = name
        spread.add(spans, kept, (way, firsts), (input_way, input_firsts), spans.scaled, -1, tables)

    def _add_matmuls(self, name: str) -> None:
        program, products = self.program, self.products[name]
        spread = program.spreads[name]
        direct = not spread.runs and self._fill_exactly(products, spread.num_rows)
        if direct:
            del program.spreads[name]
        for jobs, spans, kept, reading, way, tables, firsts, scaled in products:
            sizes, shift = spans.size * kept, firsts
            if not direct:
                stops = sizes.cumsum()
                shift = self._reserve(spread, int(stops[-1])) + stops - sizes - spans.first
                spread.add(spans, kept, (way, firsts), (SLOT, shift), scaled, tables=tables)
            blocks, inputs, outputs = jobs[0].shape
            shape = (blocks, outputs, inputs) if self.backward else jobs[0].shape
            order = "plain" if jobs[0].transposed == self.backward else "transposed"
            config = matmul_config(shape, self.call.dtype, reading.gathers, self.call.tf32, order)
            _, width, _, _, rows, _, strip, *_ = config.constants
            columns = (spans.weight, reading.lies, reading.shift, shift)
            tiles = row_tiles(spans, rows, -(-sizes // rows), *columns)
            buffers = (*reading[:2], "index", self._weights(jobs), name if direct else spread.x)
            strips = ceil_div(width, strip)
            program.launch(matmul.multiply, strips, buffers, tiles, (self.stride,), config)

    @staticmethod
    def _fill_exactly(products: list[_Product], num_rows: int) -> bool:
        """Whether each row of the result is one product, which a matmul can write in place."""
        starts, total = [], 0
        for _, spans, kept, _, way, _, firsts, scaled in products:
            if (kept & ((way != SLOT) | scaled)).nonzero()[0].size:
                return False
            starts += (firsts + spans.first)[kept].tolist()
            total += sum(spans.size[kept].tolist())
        return total == num_rows and len(set(starts)) == len(starts)

    def _join_weights(self, jobs: list[Job], dtype: torch.dtype | None) -> str:
        positions = [at for job in jobs for at in job.weights]
        name = f"weights {positions[0]}"
        self.program.inputs[name] = Joined(0, dtype, firsts=dict.fromkeys(positions, 0))
        return name

    def _weights(self, jobs: list[Job]) -> str:
        """The buffer with one weight for each relation of these jobs."""
        if max([len(job.weights) for job in jobs]) == 1:
            return self._join_weights(jobs, self.call.dtype)
        name = f"summed weights {jobs[0].weights[0]}"
        if name not in self.program.scratch:
            self.program.scratch[name] = len(jobs) * math.prod(jobs[0].shape)
            self._sum_weights(jobs, name, 0)
        return name

    def _sum_weights(self, jobs: list[Job], out: str, first: int) -> None:
        counts = np.array([len(job.weights) for job in jobs])
        sums = table(counts.cumsum() - counts, counts.cumsum(), first + np.arange(len(jobs)))
        self._sum_ranges(self._join_weights(jobs, None), out, sums, math.prod(jobs[0].shape))

    def _sum_ranges(self, rows: str, out: str, sums: np.ndarray, size: int) -> None:
        strips, config = ceil_div(size, matmul.SUM_CELLS), Config((size, matmul.SUM_CELLS))
        self.program.launch(matmul.sum_partials, strips, (rows, out), sums, (), config)

    def _add_bias_grads(
        self, spans: Spans, copies: np.ndarray, name: str, firsts: np.ndarray, out: str
    ) -> None:
        (sums, flip), kept = self._collect(name), copies > 0
        rows = sums.num_rows + kept.cumsum() - 1
        sums.add(spans, kept, (FIXED, rows), (SLOT, firsts), spans.scaled, flip)
        sums.num_rows = int(rows[-1]) + 1
        rows = rows.repeat(copies)
        self._sum_ranges(sums.out, out, table(rows, rows + 1, np.arange(len(rows))), sums.width)

    def _add_outer(
        self, job: Job, spans: Spans, copies: np.ndarray, left: _Reading, right: _Reading, out: str
    ) -> None:
        program, shape = self.program, job.shape
        if job.transposed:
            left, right, shape = right, left, (shape[0], shape[2], shape[1])
        gathers = left.gathers or right.gathers
        config = matmul_config(shape, self.call.dtype, gathers, self.call.tf32, "outer")
        _, width, _, _, _, _, strip, steps, *_ = config.constants
        per_tile, size = ceil_div(width, strip) * steps, math.prod(shape)
        work = sum(spans.size.tolist()) * per_tile
        rows = power_of_two(work // POLICY.outer_programs, *POLICY.outer_rows)
        tiles, sums, partials = outer_tiles(spans, rows, copies, *left[2:4], *right[2:4])
        program.partials = max(program.partials, partials * size)
        buffers = (*left[:2], *right[:2], "index", out, "partials")
        scalars = (self.stride, sum(copies.tolist()))
        program.launch(matmul.outer, per_tile, buffers, tiles, scalars, config)
        self._sum_ranges("partials", out, sums, size)
