"""Every size threshold, by back end. A threshold picks the faster way, never another result."""

import math
from dataclasses import dataclass


@dataclass
class Policy:
    # A sum of more terms is cut into pieces: long sums lose digits and stall a thread.
    longest_sum: int
    # The same for the edges of one softmax.
    longest_softmax: int
    # Dense features of this many elements, and this width, are scanned for zeros to skip.
    scan_from: float = math.inf
    scan_width: int = 256
    # Above this share of non-zeros, multiplying the zeros is faster than skipping them.
    max_density: float = 1 / 8
    # From this many edges on, edge types are compared with their cached copies one by one.
    compare_apart_from: float = math.inf
    # A weight with more cells leaves the cache, and BLAS libraries are better at that.
    largest_weight: float = math.inf
    # From this many multiplications on, a lone linear layer runs on our kernels and not torch's.
    own_linear_from: float = math.inf
    # Up to this many typed rows, and cells of their weights, copying a weight for each row costs
    # less than an operator's call. Only the CPU checks an index at once, and adds in a fixed order.
    tiny_rows: int = 0
    tiny_cells: int = 2**13
    # For fewer linear layers, a call of torch's for each costs less than one of ours for all.
    one_call_from: int = 6
    # From this many elements on, a user's messages are fused; fewer are faster to store.
    fuse_messages_from: int = 2**17
    # Messages that are declared edgewise are made about this many elements at a time.
    piece_elements: int = 2**24
    # Vector operations, a few microseconds' worth: less work is not worth a thread.
    task_work: int = 2**14
    # From this many multiplications on, oneDNN repays its longer way; MKL is slow on AMD.
    onednn_from: int = 2**22
    # Results of fewer elements than this, together, are parts of one buffer.
    own_buffer_from: int = 2**16
    # From this many bytes on, a CPU buffer asks for huge pages, which are cheaper to touch.
    huge_pages_from: int = 2**23
    # From this many elements on, a root or a bias runs alone: copying it costs more than a call.
    alone_from: float = math.inf
    # A weight gradient is cut into about this many programs, of this range of rows each.
    outer_programs: int = 1024
    outer_rows: tuple[int, int] = (256, 8192)


NUMBA = Policy(
    256,
    2**14,
    scan_from=2**19,
    compare_apart_from=2**16,
    largest_weight=2**19,
    own_linear_from=2**22,
    tiny_rows=64,
    piece_elements=2**19,
)
TRITON = Policy(64, 4096, alone_from=2**22)
TORCH = Policy(512, 1024)
