"""The kernel that runs a ``Program``: multiply at the slots, then spread to the nodes.

Tasks of the first step get equal shares of all items' work. Those of the second each own a block of
a result's rows, which stays in cache while one relation after another is added to it.
"""

from typing import Any

from numba import boolean, int32, int64

from pyg_hetero_ext.kernels.jobs import ONES, ROWS, SRC, SRC_SLOTS
from pyg_hetero_ext.kernels.numba_kernels import program as p
from pyg_hetero_ext.kernels.numba_kernels.gemm import gemm
from pyg_hetero_ext.kernels.numba_kernels.launch import Floats, Kernel, Longs, at_address
from pyg_hetero_ext.kernels.numba_kernels.simd import (
    full,
    given,
    helper,
    lanes,
    load,
    routine,
    span,
    store,
    write,
)
from pyg_hetero_ext.kernels.numba_kernels.sparse import (
    add_slots,
    copy_rows,
    dot,
    fetch_row,
    sum_rows,
)
from pyg_hetero_ext.kernels.numba_kernels.transpose import transpose

# A call is a table of int64: these fields, then the addresses, the rows, and room for the plan.
(
    TABLE, NUM_ITEMS, NUM_TARGETS, NUM_ADDRESSES, NUM_ROWS, INDEX, NUM_EDGES, STARTS,
    NUM_RELATIONS, SRC_SCALE, DST_SCALE, EDGE_WEIGHT, TO_EDGES,
    # Planning fills these in.
    WORK, SPREAD_WORK, BUFFERED, LONGEST, NUM_BLOCKS, HEADER_SIZE,
) = range(19)  # fmt: skip
# An item's plan: its side, first slot and slots, the work before it and for each slot, and its
# place in the buffer. That of a target is its first block of rows.
_SIDE, _START, _COUNT, _BEFORE, _PER_SLOT, _PLACE, PLAN_SIZE = range(7)
MULTIPLY, SPREAD = range(2)
_BLOCK_CELLS = 2**17


@helper
def _parts(call: Longs) -> tuple[Longs, Longs, Longs, Longs]:
    """The program's table, the addresses, the rows and the plan."""
    rows = call + (HEADER_SIZE + call[NUM_ADDRESSES])
    return at_address(call[TABLE], call), call + HEADER_SIZE, rows, rows + call[NUM_ROWS]


@helper
def _side(call: Longs, side: int, like: Floats) -> tuple[Any, Floats, Any]:
    """One side's nodes, its factors, and its entries as ``sum_rows`` reads rows of far nodes."""
    stride = call[NUM_EDGES] + 1
    index = at_address(call[INDEX], int32(0))
    own, far = index + 4 * side * stride, index + 4 * (1 - side) * stride
    far_scale, weight = (
        at_address(call[DST_SCALE - side], like),
        at_address(call[EDGE_WEIGHT], like),
    )
    ptr, twin, edge = own + stride, own + 2 * stride, own + 3 * stride
    entries = (ptr, twin, far, at_address(0, like), far_scale, edge, weight, stride - 2)
    return own, at_address(call[SRC_SCALE + side], like), entries


@helper
def _sparse(address: int, like: Floats) -> Any:
    """The entries of a sparse matrix, from its three addresses and its last entry."""
    matrix, no_floats = at_address(address, int64(0)), at_address(0, like)
    ptr, col = at_address(matrix[0], int32(0)), at_address(matrix[1], int32(0))
    no_ints, value = at_address(0, ptr), at_address(matrix[2], like)
    return ptr, col, no_ints, value, no_floats, no_ints, no_floats, matrix[3]


@helper
def _choose_side(item: Longs, src_slots: int, dst_slots: int) -> int:
    reads, writes = item[p.READS], item[p.WRITES]
    if writes >= SRC_SLOTS or reads >= SRC_SLOTS:
        return max(reads, writes) & 1
    return SRC if item[p.SPARSE] or src_slots < dst_slots else 1 - SRC


@Kernel
def plan(_: int, __: int, call_at: int) -> None:
    call = at_address(call_at, int64(0))
    table, addresses, rows, plans = _parts(call)
    starts, step = at_address(call[STARTS], call), call[NUM_RELATIONS] + 1
    for at in range(call[NUM_ITEMS]):
        item, own = table + at * p.ITEM_SIZE, plans + at * PLAN_SIZE
        relation, goes, side, start, edges = item[p.RELATION], item[p.GOES], 0, 0, 0
        if relation < 0:
            count = rows[item[p.ROWS_AT]]
        else:
            cut = starts + relation
            side = _choose_side(item, cut[1] - cut[0], cut[step + 1] - cut[step])
            start, count = cut[side * step], cut[side * step + 1] - cut[side * step]
            if item[p.READS] & 1 != item[p.WRITES] & 1:
                edges = cut[2 * step + 1] - cut[2 * step]
        width_in, width_out = item[p.BLOCKS] * item[p.BLOCK_IN], item[p.BLOCKS] * item[p.BLOCK_OUT]
        size = width_in * item[p.BLOCK_OUT] * (item[p.NUM_WEIGHTS] > 0)
        per_slot = item[p.BLOCKS] * item[p.BLOCK_IN] * ((item[p.BLOCK_OUT] + 15) // 16)
        if item[p.SPARSE]:
            dense = width_out if item[p.SPARSE] == p.SPARSE_INPUT else width_in
            matrix = at_address(addresses[item[p.INPUT if item[p.SPARSE] == 1 else p.OTHER]], call)
            per_slot = (matrix[3] + 1) // max(matrix[4], 1) * (4 + dense // 4)
        elif not size:
            per_slot = width_in // 8
        per_slot *= (goes != p.NOWHERE) + (item[p.NUM_GRADS] > 0)
        per_slot += 16 + edges * (8 + min(width_in, width_out) // 8) // max(count, 1)
        if goes == p.BUFFER or goes == p.UNWEIGHTED:
            call[SPREAD_WORK] += (count + edges) * (4 + width_out // 16)
        if goes == p.UNWEIGHTED or (goes == p.DOTS and side != item[p.READS] & 1):
            count = size = 0
        own[_SIDE], own[_START], own[_COUNT] = side, start, count
        own[_BEFORE], own[_PER_SLOT], own[_PLACE] = call[WORK], per_slot, call[BUFFERED]
        call[WORK] += 1 + size // 4 + count * per_slot
        call[BUFFERED] += (count * width_out + 15) // 16 * 16 * (goes == p.BUFFER)
        call[LONGEST] = max(call[LONGEST], count * (item[p.NUM_GRADS] > 0))
    blocks = plans + (call[NUM_ITEMS] + 1) * PLAN_SIZE
    blocks[_BEFORE - PLAN_SIZE] = call[WORK]
    for at in range(call[NUM_TARGETS]):
        target = table + (call[NUM_ITEMS] * p.ITEM_SIZE + at * p.TARGET_SIZE)
        count, blocks[at] = rows[target[p.TARGET_ROWS]], call[NUM_BLOCKS]
        call[SPREAD_WORK] += count * target[p.WIDTH] // 16
        # A few blocks, so that threads can share a small result with many edges; but each block
        # searches every relation, so fewer if those are small.
        few = min(count // 128, 8, 2 + call[NUM_EDGES] // (64 * call[NUM_RELATIONS] + 1))
        call[NUM_BLOCKS] += max(count * target[p.WIDTH] // _BLOCK_CELLS + 1, few)
    blocks[call[NUM_TARGETS]] = call[NUM_BLOCKS]


@routine
def _combine(out: Floats, terms: Floats, size: int, add: bool) -> None:
    for first in range(0, size, lanes(out)):
        strip = span(out, size - first)
        write(out + first, load(terms + first, strip), strip, add)


@routine
def _clear(out: Floats, size: int) -> None:
    for first in range(0, size, lanes(out)):
        strip = span(out, size - first)
        store(out + first, full(0, strip), strip)


@routine
def _weight(call: Longs, item: Longs, room: Floats, size: int) -> Floats:
    """The sum of the item's weights as [blocks, in, out]; made in ``room`` if need be."""
    table, addresses, _, _ = _parts(call)
    listed = table + item[p.WEIGHTS]
    matrix = at_address(addresses[listed[0]], room) + item[p.OFFSET]
    if item[p.NUM_WEIGHTS] > 1:
        for at in range(item[p.NUM_WEIGHTS]):
            _combine(room, at_address(addresses[listed[at]], room), size, at > 0)
        matrix = room
    block_in, block_out = item[p.BLOCK_IN], item[p.BLOCK_OUT]
    if not item[p.FLIP] or min(block_in, block_out) == 1:
        return matrix
    for at in range(0, size, max(block_in * block_out, 1)):
        transpose(room + (size + at), matrix + at, block_out, block_in)
    return room + size


@routine
def _form(
    call: Longs, room: Floats, kind: int, side: int, x: Floats, width: int, scaled: bool,
    start: int, stop: int,
) -> Floats:  # fmt: skip
    """Where these slots' rows lie: in the table ``x`` itself, or in ``room`` once formed."""
    if kind == ROWS:
        return x + start * width
    node, scale, entries = _side(call, side, x)
    no_ints, assign = at_address(0, node), boolean(False)
    if kind < SRC_SLOTS and kind != side:
        sum_rows((room, no_ints, scale, assign), x, width, entries, start, stop)
        return room
    scale = scale if scaled else at_address(0, x)
    if kind >= SRC_SLOTS and not given(scale):
        return x + start * width
    pick = node if kind < SRC_SLOTS else no_ints
    copy_rows((room, no_ints, scale, assign), x, width, pick, start, stop)
    return room


@routine
def _edge_dots(
    call: Longs, side: int, rows: Floats, x: Floats, width: int, start: int, stop: int
) -> None:
    """The gradient of the edges' weights, from these slots' products and the far nodes' rows."""
    _, scale, (ptr, twin, far, _, far_scale, edge, _, last) = _side(call, side, x)
    to_edges = at_address(call[TO_EDGES], x)
    for slot in range(start, stop):
        for entry in range(ptr[slot], ptr[slot + 1]):
            fetch_row(x + far[twin[min(entry + 8, last)]] * width, width)
            found = dot(rows + (slot - start) * width, x + far[twin[entry]] * width, width)
            if given(scale):
                found *= scale[slot]
            to_edges[edge[entry]] = found * far_scale[twin[entry]] if given(far_scale) else found


@routine
def _sparse_outer(
    total: Floats, rows: Floats, width: int, entries: Any, node: Any, start: int, stop: int
) -> None:
    ptr, col, _, value = entries[:4]
    for slot in range(start, stop):
        row, own = node[slot] if given(node) else slot, rows + (slot - start) * width
        for entry in range(ptr[row], ptr[row + 1]):
            target = total + col[entry] * width
            for first in range(0, width, lanes(own)):
                strip = span(own, width - first)
                write(target + first, load(own + first, strip) * value[entry], strip, True)


@helper
def _multiply(
    call: Longs, item: Longs, own: Longs, work: Floats, scratch: Any, total: Floats,
    start: int, stop: int,
) -> None:  # fmt: skip
    """The item's products for some of its slots, and their part of the weight's gradient."""
    addresses, (left, right, spare, room) = call + HEADER_SIZE, scratch
    reads, writes, goes, sparse = item[p.READS], item[p.WRITES], item[p.GOES], item[p.SPARSE]
    blocks, block_in, block_out = item[p.BLOCKS], item[p.BLOCK_IN], item[p.BLOCK_OUT]
    width_in, width_out, cells = blocks * block_in, blocks * block_out, block_in * block_out
    side, size, flip, weighted = own[_SIDE], blocks * cells, item[p.FLIP], item[p.NUM_WEIGHTS] > 0
    x, other = (
        at_address(addresses[item[p.INPUT]], work),
        at_address(addresses[item[p.OTHER]], work),
    )
    result = work + (own[_PLACE] - own[_START] * width_out)
    if goes == p.WRITE:
        result = at_address(addresses[item[p.RESULT]], work)
    matrix = (
        _weight(call, item, room, size) if weighted and goes != p.NOWHERE and stop > start else room
    )
    node = _side(call, side, work)[0] if reads != ROWS else at_address(0, int32(0))
    sums = room if sparse == p.SPARSE_OTHER and not flip else total
    if given(total) and (sparse or stop == start):
        _clear(sums, size)
    # Numba would compile a routine again for each literal.
    one, no = int64(1), boolean(False)
    for first in range(start, stop, p.BATCH):
        rows, last = min(p.BATCH, stop - first), min(first + p.BATCH, stop)
        out, a = spare if goes == p.DOTS else result + first * width_out, x
        if sparse == p.SPARSE_INPUT:
            entries = _sparse(addresses[item[p.INPUT]], work)
            for slot in range(first, last):
                row, target = (
                    int64(node[slot] if given(node) else slot),
                    out + (slot - first) * width_out,
                )
                sum_rows(
                    (target, entries[2], entries[4], no), matrix, width_out, entries, row, row + 1
                )
        else:
            a = _form(call, left, reads, side, x, width_in, reads & 1 == writes & 1, first, last)
            if not weighted:
                _combine(out, a, rows * width_in, no)
            for block in range(blocks if weighted and goes != p.NOWHERE else 0):
                into, by = (out + block * block_out, width_out), (matrix + block * cells, block_out)
                gemm(into, (a + block * block_in, width_in, one), by, rows, block_in, block_out, no)
        if goes == p.DOTS:
            _edge_dots(call, side, out, other, width_out, first, last)
        if not given(total):
            continue
        if sparse:
            _sparse_outer(
                sums, a, width_in, _sparse(addresses[item[p.OTHER]], work), node, first, last
            )
        elif writes == ONES:
            for column in range(0, width_in, lanes(a)):
                strip = span(a, width_in - column)
                part = full(0, strip)
                for row in range(rows):
                    part = part + load(a + (row * width_in + column), strip)
                write(total + column, part, strip, first > start)
        else:
            b = _form(call, right, writes, side, other, width_out, no, first, last)
            ends = ((a, width_in, block_in), (b, width_out, block_out))
            (u, u_row, u_size), (v, v_row, v_size) = ends[flip], ends[1 - flip]
            for block in range(blocks):
                into, by = (total + block * cells, v_size), (v + block * v_size, v_row)
                gemm(
                    into, (u + block * u_size, one, u_row), by, u_size, rows, v_size, first > start
                )
    if given(total) and sparse == p.SPARSE_OTHER and not flip:
        transpose(total, sums, block_out, block_in)


@helper
def _gradient(call: Longs, item: Longs, rank: int, like: Floats) -> Floats:
    table, addresses, _, _ = _parts(call)
    place = table[item[p.WEIGHTS] + item[p.NUM_WEIGHTS] + rank]
    return at_address(addresses[place], like) + item[p.OFFSET]


@helper
def _multiply_share(
    call: Longs, task: int, share: int, work: Floats, scratch: Any, partial: Floats
) -> None:
    """Only a task's first item can have begun in another task, and then uses ``partial``."""
    table, _, _, plans = _parts(call)
    low, high = task * share, task * share + share
    for at in range(call[NUM_ITEMS]):
        item, own = table + at * p.ITEM_SIZE, plans + at * PLAN_SIZE
        end, count, cost = own[PLAN_SIZE + _BEFORE], own[_COUNT], own[_PER_SLOT]
        if own[_BEFORE] >= high:
            return
        if end > low:
            start = count - min((end - low) // cost, count)
            stop = count - min(max(end - high, 0) // cost, count)
            total = at_address(0, work)
            if item[p.NUM_GRADS]:
                total = partial if own[_BEFORE] < low else _gradient(call, item, 0, work)
            _multiply(
                call, item, own, work, scratch, total, own[_START] + start, own[_START] + stop
            )


@helper
def _finish_gradient(call: Longs, at: int, share: int, partials: Floats, largest: int) -> None:
    table, _, _, plans = _parts(call)
    item, own = table + at * p.ITEM_SIZE, plans + at * PLAN_SIZE
    if item[p.NUM_GRADS]:
        size, total = (
            item[p.BLOCKS] * item[p.BLOCK_IN] * item[p.BLOCK_OUT],
            _gradient(call, item, 0, partials),
        )
        for task in range(own[_BEFORE] // share + 1, (own[PLAN_SIZE + _BEFORE] - 1) // share + 1):
            _combine(total, partials + task * largest, size, boolean(True))
        for rank in range(1, item[p.NUM_GRADS]):
            _combine(_gradient(call, item, rank, partials), total, size, boolean(False))


@helper
def _first_slot(node: Any, low: int, high: int, wanted: int) -> int:
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if node[middle] < wanted else (low, middle)
    return low


@helper
def _spread_item(
    call: Longs, item: Longs, own: Longs, work: Floats, room: Floats, out: Floats, width: int,
    start: int, stop: int,
) -> None:  # fmt: skip
    """Adds the item's part to the rows ``start`` to ``stop`` of ``out``."""
    reads, side, add = item[p.READS], item[p.WRITES], boolean(True)
    if reads == ONES:
        bias = _weight(call, item, room, width)
        for first in range(0, width, lanes(out)):
            strip = span(out, width - first)
            term = load(bias + first, strip)
            for row in range(start, stop):
                write(out + (row * width + first), term, strip, add)
        return
    buffered = item[p.GOES] == p.BUFFER
    x = at_address(call[HEADER_SIZE + item[p.INPUT]], work)
    x = work + (own[_PLACE] - own[_START] * width) if buffered else x
    if side == ROWS:
        _combine(out + start * width, x + start * width, (stop - start) * width, add)
        return
    node, scale, (ptr, twin, far, value, far_scale, edge, weight, last) = _side(call, side, work)
    cut = at_address(call[STARTS], call) + (side * (call[NUM_RELATIONS] + 1) + item[p.RELATION])
    first = _first_slot(node, cut[0], cut[1], start)
    end, no_ints = (
        _first_slot(node, first, min(cut[1], first + stop - start), stop),
        at_address(0, node),
    )
    if (own[_SIDE] if buffered else reads & 1) == side:
        copy_rows((out, node, value if buffered else scale, add), x, width, no_ints, first, end)
    else:
        via = no_ints if buffered or reads >= SRC_SLOTS else far
        entries = (ptr, twin, via, value, far_scale, edge, weight, last)
        add_slots((out, node, scale, add), x, width, entries, first, end)


@helper
def _spread_block(call: Longs, block: int, work: Floats, room: Floats) -> None:
    table, addresses, rows, plans = _parts(call)
    blocks, at = plans + (call[NUM_ITEMS] + 1) * PLAN_SIZE, 0
    while blocks[at + 1] <= block:
        at += 1
    target = table + (call[NUM_ITEMS] * p.ITEM_SIZE + at * p.TARGET_SIZE)
    count, rank, parts = (
        rows[target[p.TARGET_ROWS]],
        block - blocks[at],
        blocks[at + 1] - blocks[at],
    )
    start, stop, width = count * rank // parts, count * (rank + 1) // parts, target[p.WIDTH]
    out = at_address(addresses[target[p.TARGET]], work)
    if not target[p.WRITTEN]:
        _clear(out + start * width, (stop - start) * width)
    for number in range(target[p.FIRST_ITEM], target[p.STOP_ITEM]):
        item, own = table + number * p.ITEM_SIZE, plans + number * PLAN_SIZE
        if item[p.GOES] != p.WRITE:
            _spread_item(call, item, own, work, room, out, width, start, stop)


@Kernel
def run(
    task: int, worker: int, work: Floats, call_at: int, first_step: int, last_step: int,
    shares: int, at_once: int, scratch_at: int, scratch_size: int, partials_at: int, largest: int,
) -> None:  # fmt: skip
    """``work`` is the buffer, the workers' scratch and the shares' partial sums."""
    call, partials = at_address(call_at, int64(0)), work + partials_at
    share, left = call[WORK] // shares + 1, work + (scratch_at + worker * scratch_size)
    part = (scratch_size - 2 * largest) // 48 * 16
    scratch = (left, left + part, left + 2 * part, left + 3 * part)
    for step in range(first_step, last_step + 1):
        count = shares if step == MULTIPLY else call[NUM_BLOCKS] + call[NUM_ITEMS]
        for number in range(task * at_once, min(task * at_once + at_once, count)):
            if step == MULTIPLY:
                _multiply_share(call, number, share, work, scratch, partials + number * largest)
            elif number < call[NUM_BLOCKS]:
                _spread_block(call, number, work, scratch[3])
            else:
                _finish_gradient(call, number - call[NUM_BLOCKS], share, partials, largest)
