"""A *program* is the launches of one linear call, over named buffers, ready to be replayed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import INDEX_LIMIT
from pyg_hetero_ext.kernels.dense import sum_dtype, upload
from pyg_hetero_ext.kernels.jobs import Job
from pyg_hetero_ext.kernels.triton_kernels import entries
from pyg_hetero_ext.kernels.triton_kernels.entries import FAR_NODE, FIXED, SLOT, Entries
from pyg_hetero_ext.kernels.triton_kernels.launch import Config, Kernel, unused
from pyg_hetero_ext.kernels.triton_kernels.spans import Spans, table
from pyg_hetero_ext.kernels.triton_kernels.sparse import merge_hubs, sum_rows, sum_shapes
from pyg_hetero_ext.policy import TRITON as POLICY


class Launch(NamedTuple):
    kernel: Kernel
    programs: int
    pick: Callable[[dict[str, Tensor]], tuple[Tensor, ...]]
    scalars: tuple[int, ...]
    config: Config


@dataclass
class Joined:
    """Tensors end to end: inputs to join, or results to split.

    ``firsts`` has each one's first row by its position. An input without a ``dtype`` keeps its own,
    and one that is ``flattened`` has parts of several shapes. A result's rows have ``row_shape``;
    if it is ``stacked``, each row is one weight's gradient.
    """

    width: int
    dtype: torch.dtype | None
    row_shape: tuple[int, ...] = ()
    stacked: bool = False
    flattened: bool = False
    firsts: dict[int, int] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)
    num_rows: int = 0

    def place(self, positions: Sequence[int], rows: Sequence[int]) -> np.ndarray:
        """The first row of each of these tensors, which are added if they are new; 0 for -1."""
        for at in positions:
            if at >= 0 and at not in self.firsts:
                self.firsts[at] = self.num_rows
                self.sizes.append(rows[at])
                self.num_rows += rows[at]
        return np.array([self.firsts.get(at, 0) for at in positions])


@dataclass
class Sums:
    """A sparse product from the buffer ``x``, and perhaps ``more``, to the buffer ``out``."""

    x: str
    out: str
    width: int
    more: str = ""
    num_rows: int = 0
    runs: list[np.ndarray] = field(default_factory=list)
    longest: int = 0
    first_row: int = 0
    entries: slice = field(default_factory=lambda: slice(0))
    # By table of the result, the most entries that its spans together put in one row.
    loads: dict[int, int] = field(default_factory=dict)

    def add(
        self,
        spans: Spans,
        kept: np.ndarray,
        row: tuple[Any, Any],
        col: tuple[Any, Any],
        scaled: np.ndarray,
        flip: int = 0,
        tables: np.ndarray | None = None,
    ) -> None:
        """Adds a run for each kept span. ``row`` and ``col`` are each a way and a shift.

        ``tables`` says which spans may share rows: those with the same number.
        """
        to_far, from_far = row[0] == FAR_NODE, col[0] == FAR_NODE
        crossing = to_far | from_far
        count = (spans.size + crossing * (spans.num_entries - spans.size)) * kept
        slots = (spans.side, spans.first, spans.size, spans.first_entry)
        self.runs.append(table(count, *slots, *row, *col, flip, scaled | crossing)[count > 0])
        load = to_far * spans.far_longest + from_far * spans.longest + (row[0] == FIXED) * count
        load = np.maximum(load, 1) * (count > 0)
        self.longest = max(self.longest, *load.tolist())
        if tables is not None:
            shared = load * ((row[0] != SLOT) | ~spans.has_relation)
            for at, added in zip(tables.tolist(), shared.tolist()):
                self.loads[at] = self.loads.get(at, 0) + added


@dataclass(eq=False)
class Program:
    """Buffers are inputs, scratch, results or constant tables.

    Inputs count the operands first and then, in a backward pass, the outputs' gradients.
    ``alone`` are the jobs left to cuBLAS. ``spreads`` are the sparse products that write results.
    """

    dtype: torch.dtype
    inputs: dict[str, Joined] = field(default_factory=dict)
    results: dict[str, Joined] = field(default_factory=dict)
    scratch: dict[str, int] = field(default_factory=dict)
    partials: int = 0
    tables: dict[str, Tensor] = field(default_factory=dict)
    launches: list[Launch] = field(default_factory=list)
    entries: Entries | None = None
    spreads: dict[str, Sums] = field(default_factory=dict)
    alone: list[Job] = field(default_factory=list)
    # The operands of those jobs that cuBLAS needs in another shape.
    reshaped: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # Operands whose gradients come out in another shape or dtype than theirs.
    irregular: list[int] = field(default_factory=list)
    has_values: bool = False
    # The entries' values under the scales that came last.
    last_values: tuple[Callable[[], object], Tensor] | None = None
    _host_tables: dict[str, np.ndarray] = field(default_factory=dict)

    def launch(
        self,
        kernel: Kernel,
        programs: int,
        buffers: Sequence[str],
        work: np.ndarray,
        scalars: tuple[int, ...],
        config: Config,
    ) -> None:
        """Adds ``programs`` programs for each row of ``work``, the kernel's last pointer."""
        if len(work):
            name = f"work {len(self._host_tables)}"
            self._host_tables[name] = work
            pick = itemgetter(*buffers, name)
            self.launches.append(Launch(kernel, programs * len(work), pick, scalars, config))

    def finish(self, collects: Sequence[Sums], index: Tensor | None, device: torch.device) -> None:
        """Puts the sparse products around the other launches, and the tables on the device."""
        products = [*collects, *self.spreads.values()]
        num_rows, count, all_runs = 0, 0, []
        for sums in products:
            sums.first_row, first = num_rows, count
            for runs in sums.runs:
                lengths = runs[:, entries.START].copy()
                runs[:, entries.START] = count + lengths.cumsum() - lengths
                runs[:, entries.ROW_SHIFT] += num_rows
                count += int(np.add.reduce(lengths))
                all_runs.append(runs)
            sums.entries, sums.runs = slice(first, count), []
            num_rows += sums.num_rows
        largest = max(num_rows, count, *[joined.num_rows for joined in self.inputs.values()])
        if largest > INDEX_LIMIT - 2**16:
            raise ValueError(f"The graph needs {largest:,} entries; the limit is {INDEX_LIMIT:,}")
        if num_rows:
            # A last run, which is empty, gives every program of the kernels one to read.
            all_runs.append(np.array([[count, *[0] * entries.SCALED]]))
            self._host_tables["runs"] = np.concatenate(all_runs)
        nothing = unused(self.dtype, device)
        self.tables = {"": nothing, "partials": unused(sum_dtype(self.dtype), device)}
        self.tables["values"] = self.tables["no values"] = self.tables["partials"]
        self.tables["index"] = unused(torch.int32, device) if index is None else index
        if self._host_tables:
            self._upload(device)
        if num_rows:
            self.entries = entries.build_entries(
                self.tables["runs"],
                self.tables["index"],
                len(self._host_tables["runs"]),
                self.tables["index"].size(-1),
                (num_rows, count),
                POLICY.longest_sum,
                self.has_values,
            )
            self.tables.update(zip(("ptr", "col", "owners"), self.entries[:3]))
        self._host_tables = {}
        self.launches = [
            *self._sparse_launches(collects),
            *self.launches,
            *self._sparse_launches(list(self.spreads.values())),
        ]
        if self.partials and sum_dtype(self.dtype) is self.dtype:
            self.scratch["partials"], self.partials = self.partials, 0
        # Multiples of 16 keep every buffer aligned.
        self.scratch = {name: -(-size // 16) * 16 for name, size in self.scratch.items()}

    def _upload(self, device: torch.device) -> None:
        sizes = [-(-rows.size // 4) * 4 for rows in self._host_tables.values()]
        packed, start = np.zeros(sum(sizes), np.int32), 0
        for rows, size in zip(self._host_tables.values(), sizes):
            packed[start : start + rows.size] = rows.ravel()
            start += size
        whole = upload(packed, device)
        parts = whole.split_with_sizes(sizes) if len(sizes) > 1 else [whole]
        self.tables.update(zip(self._host_tables, parts))

    def _sparse_launches(self, products: Sequence[Sums]) -> list[Launch]:
        launches, longest = [], POLICY.longest_sum
        for sums in products:
            if not sums.num_rows:
                continue
            first_piece = -(-sums.entries.start // longest)
            has_hubs = max(sums.longest, 0, *sums.loads.values()) > longest
            pieces = (-(-sums.entries.stop // longest) - first_piece) * has_hubs
            self.partials = max(self.partials, pieces * sums.width)
            shapes = sum_shapes(sums.width, self.dtype, longest, bool(sums.more))
            programs = -(-(pieces + sums.num_rows) // shapes.rows) * shapes.strips
            buffers = (sums.x, sums.more or sums.x, sums.out, "partials", "ptr", "col", "values")
            pick = itemgetter(*buffers, "col", "no values", "owners")
            scalars = (sums.first_row, sums.num_rows, first_piece, pieces, int(self.has_values), 0)
            launches.append(Launch(sum_rows, programs, pick, scalars, shapes.sum_config))
            if pieces:
                merged = itemgetter("partials", sums.out, "ptr", "owners")
                where, programs = (sums.first_row, first_piece), pieces * shapes.strips
                launches.append(Launch(merge_hubs, programs, merged, where, shapes.merge_config))
        return launches
