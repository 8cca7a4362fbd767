"""Compiles, without a GPU, what the Triton back end launches; prints one JSON line per kernel.

Usage: python -m tests.ops.compile_kernels ARCHITECTURE
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pyg_hetero_ext import kernels
from pyg_hetero_ext.kernels import triton_kernels
from pyg_hetero_ext.kernels.triton_kernels.launch import Kernel
from pyg_hetero_ext.nn import GATConv, RGCNConv
from pyg_hetero_ext.ops import segment_matmul
from tests.helpers import typed_edges

POINTERS = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
}


def record_launches():
    launches = {}

    def record(kernel, programs, tensors, scalars, config):
        types = (*(POINTERS[t.dtype] for t in tensors), *("i32" for _ in scalars))
        launches[kernel, types, config] = None

    Kernel.__call__, kernels.backend = record, lambda _: triton_kernels
    edge_index, edge_type = typed_edges()

    def relational(dtype, width, **options):
        x, weight = (torch.ones(s, dtype=dtype, requires_grad=True) for s in ((17, width), (90,)))
        RGCNConv(width, width, 5, **options).to(dtype)(
            x, edge_index, edge_type, weight
        ).sum().backward()

    # Widths 16 to 256 reach every tile shape; wider layers repeat the largest.
    for dtype in (torch.float32, torch.bfloat16):
        for width in (16, 32, 64, 256):
            relational(dtype, width)
        relational(dtype, 500, num_blocks=100)
        other = torch.ones(1, 128, 128, dtype=dtype, requires_grad=True)
        segment_matmul(other[0], torch.tensor([0, 128]), other).sum().backward()
        for heads, channels in ((8, 8), (2, 1024)):
            conv = GATConv(4, channels, heads, dropout=0.5, edge_dim=1).to(dtype)
            conv(
                torch.ones(17, 4, dtype=dtype), edge_index, torch.ones(90, dtype=dtype)
            ).sum().backward()
    for dtype in (torch.float64, torch.float16):
        relational(dtype, 256)
    torch.set_float32_matmul_precision("high")
    relational(torch.float32, 256)
    return launches


def report(kernel, types, config, architecture):
    names = kernel.jitted.arg_names
    signature = dict(zip(names, [*types, *["constexpr"] * len(config.constants)], strict=True))
    constants = dict(zip(names[len(types) :], config.constants, strict=True))
    aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(types) if "*" in kind}
    compiled = triton.compile(
        ASTSource(kernel.jitted, signature, constants, aligned),
        GPUTarget("cuda", architecture, 32),
        {
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
            "enable_fp_fusion": config.fuse_multiply_add,
        },
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        Path(binary.name).write_bytes(compiled.asm["cubin"])
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        usage = subprocess.check_output([tool, "-res-usage", binary.name], text=True)
    ptx = compiled.asm["ptx"]
    return {
        "kernel": kernel.jitted.__name__,
        "types": types,
        "constants": {name: str(value) for name, value in constants.items()},
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in ptx,
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.global", ptx)),
    }


if __name__ == "__main__":
    for launch in record_launches():
        print(json.dumps(report(*launch, int(sys.argv[1]))), flush=True)
