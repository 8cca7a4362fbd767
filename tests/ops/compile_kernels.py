"""Compiles, without a GPU, what the Triton back end launches; prints one JSON line per kernel.

Usage: python -m tests.ops.compile_kernels ARCHITECTURE... [--all ARCHITECTURE...]

Those after --all get every launch. The others get the largest matmuls, and each other kernel once.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pyg_hetero_ext import kernels
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.kernels import jobs, torch_kernels, triton_kernels
from pyg_hetero_ext.kernels.jobs import Job, Layout, Scales
from pyg_hetero_ext.kernels.lookup import Lookup
from pyg_hetero_ext.kernels.softmax import Additive, Logits
from pyg_hetero_ext.kernels.triton_kernels import matmul
from pyg_hetero_ext.kernels.triton_kernels.launch import Kernel
from tests.helpers import typed_edges

POINTERS = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


def record_launches(with_half=True):
    launches = {}

    def record(kernel, programs, tensors, scalars, config):
        assert {type(number) for number in (programs, *scalars)} == {int}  # The launcher needs it.
        types = (*(POINTERS[t.dtype] for t in tensors), *("i32" for _ in scalars))
        launches[kernel, types, config] = None

    Kernel.__call__ = record
    triton_kernels.POLICY.outer_rows = (16, 16)  # So that weight gradients have partial sums.
    edge_index, edge_type = typed_edges(count=900)
    for types in (edge_type, None):
        triton_kernels.sort_edges(edge_index, [0, 900], types)
    topology = Topology(*torch_kernels.sort_edges(edge_index, [0] * 6, edge_type))
    slots = [starts[-1] for starts in topology.starts]

    def step(dtype, stored, listed, shapes, rows):
        layout = Layout(listed, [listed[0].shape[0] * listed[0].shape[2]])
        operands = [torch.ones(shape, dtype=stored or dtype) for shape in shapes]
        factor = torch.ones(900, dtype=torch.promote_types(dtype, torch.float32))
        scales = Scales() if listed[0].writes == jobs.SRC_SLOTS else Scales(None, factor)
        options = (dtype, scales, factor)
        grads = triton_kernels.linear_forward(layout, topology, operands, [rows], *options)
        needs = (True,) * len(operands)
        triton_kernels.linear_backward(layout, topology, operands, grads, needs, *options)

    def relational(dtype, width, blocks=1, stored=None):
        shape = (blocks, width // blocks, width // blocks)
        job = Job(jobs.SRC_NODES, 0, jobs.DST_NODES, 0, (1,), shape, False, 0, 5)
        step(dtype, stored, [job], [(17, width), (5, *shape)], 17)
        x = torch.ones(900, width, dtype=dtype)
        triton_kernels.sddmm(topology.matrix(jobs.DST), x, x)

    # Widths 16 to 256 reach every tile shape; wider layers repeat the largest.
    for dtype in (torch.float32, torch.bfloat16)[: 1 + with_half]:
        for width in (16, 32, 64, 256):
            relational(dtype, width)
        relational(dtype, 500, blocks=100)
        segments = Job(jobs.SRC_SLOTS, 0, jobs.SRC_SLOTS, 0, (1,), (1, 128, 128), False, 0, 5)
        step(dtype, None, [segments], [(slots[0], 128), (5, 128, 128)], slots[0])
        # The end of an attention layer: slots without weights, and roots and biases to be summed.
        finish = [Job(jobs.DST_SLOTS, 0, jobs.DST_NODES, 0, (), (1, 64, 64), False, 0, 5)]
        for at in (2, 4):
            finish.append(Job(jobs.ROWS, 1, jobs.ROWS, 0, (at, at + 1), (1, 64, 64), True))
            finish.append(Job(jobs.ONES, -1, jobs.ROWS, 0, (at + 4, at + 5), (1, 1, 64)))
        step(dtype, None, finish, [(slots[1], 64), (17, 64), *[(64, 64)] * 4, *[(64,)] * 4], 17)
        lookup = Lookup(topology.nodes(jobs.SRC), topology.by_relation(jobs.SRC), 17)
        for bases, width in ((30, 16), (100, 200)):
            table, grad = (torch.ones(*n, width, dtype=dtype) for n in ((bases, 17), slots[:1]))
            triton_kernels.basis_products(lookup, table, torch.ones(5, bases), grad, [True] * 3)
        for heads, channels in ((8, 8), (2, 1024)):
            values = torch.ones(slots[0], heads, channels, dtype=dtype)
            parts = [torch.ones(count, heads) for count in (*slots, 900)]
            logits = Logits(*parts, 0.2, torch.ones(heads + 1, dtype=torch.int32), 0.5, 900)
            by_src, by_dst = topology.matrix(jobs.SRC), topology.matrix(jobs.DST)
            out, softmax = triton_kernels.attention_forward(by_dst, values, logits)
            triton_kernels.attention_backward(
                by_src, by_dst, values, logits, softmax, out, parts[1]
            )
            own, far = out.flatten(1), values.flatten(1)
            terms = Additive(own, far, far, topology.slot_relations(jobs.DST), heads, 0.2)
            triton_kernels.head_sums(by_dst, far, triton_kernels.head_dots(by_dst, own, far, heads))
            scores = triton_kernels.additive_scores(by_dst, terms)
            triton_kernels.additive_gradients(by_dst, terms, scores, None, True)
    relational(torch.float64, 256)
    if with_half:
        relational(torch.float16, 256)
        relational(torch.bfloat16, 256, stored=torch.float32)
    torch.set_float32_matmul_precision("high")
    relational(torch.float32, 256)
    torch.set_float32_matmul_precision("highest")
    return list(launches)


def heaviest(launches):
    """The matmuls with the largest tiles, and each other kernel's first launch."""
    chosen = {}
    for launch in launches:
        kernel, types, config = launch
        if kernel not in (matmul.multiply, matmul.outer):
            chosen.setdefault(kernel, launch)
        elif config.constants[0] == 256 and types[0] != "*fp16":  # It has bfloat16's tiles.
            chosen.setdefault((kernel, types[0], config.constants[9]), launch)
    return list(chosen.values())


def kit_for(architecture):
    """What ``choose`` gives such a GPU under the installed Triton."""
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=divmod(architecture, 10)),
        mock.patch.object(triton_kernels.launch, "try_out"),
        mock.patch.dict(os.environ, {"CC": "cc", kernels.SETTING: "auto"}),
    ):
        return kernels.choose(torch.device("cuda", 0)).kit


def report(kernel, types, config, architecture):
    names = kernel.jitted.arg_names
    signature = dict(zip(names, [*types, *["constexpr"] * len(config.constants)], strict=True))
    constants = dict(zip(names[len(types) :], config.constants, strict=True))
    aligned = {
        (at,): [["tt.divisibility", 16]]
        for at, kind in enumerate(types)
        if "*" in kind and not kernel.jitted.params[at].do_not_specialize_on_alignment
    }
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
        "architecture": architecture,
        "kernel": kernel.jitted.__name__,
        "types": types,
        "constants": {name: str(value) for name, value in constants.items()},
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": bool(re.search(r"mma\.", ptx)),
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.global", ptx)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("some", nargs="*", type=int)
    parser.add_argument("--all", nargs="*", type=int, default=[])
    args = parser.parse_args()
    for architecture in (*args.some, *args.all):
        if (kit := kit_for(architecture)).NAME == "triton":
            launches = record_launches(kit.SUPPORTS_HALF)
            for launch in launches if architecture in args.all else heaviest(launches):
                print(json.dumps(report(*launch, architecture)), flush=True)
