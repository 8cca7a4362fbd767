"""Contenders for one layer or operator. Each builder takes the device and dtype last."""

import copy
from itertools import accumulate, cycle

import torch
import torch.nn.functional as F
import torch_geometric
from torch_geometric import nn as pyg

from benchmarks.measure import Trial, parameter_shapes, seeded
from pyg_hetero_ext import nn as ours
from pyg_hetero_ext.graph import cache
from pyg_hetero_ext.ops import segment_matmul


def _aligned(width):
    return -width % 8  # torch._grouped_mm needs rows that are multiples of 16 bytes.


def grouped_mm(rows, weight, ends):
    width_in, width_out = weight.shape[1:]
    if _aligned(width_in) or _aligned(width_out):
        weight = F.pad(weight, (0, _aligned(width_out), 0, _aligned(width_in)))
    return torch._grouped_mm(rows, weight, offs=ends)


class GroupedRGCN(pyg.RGCNConv):
    """pyg-lib's method on torch's grouped matmul: gather, multiply each edge, scatter."""

    def forward(self, x, edge_index, edge_type):
        weight = self.weight
        if self.num_bases:
            weight = torch.einsum("rb,bio->rio", self.comp, weight)
        if self.num_blocks:
            diagonal = torch.eye(self.num_blocks, dtype=x.dtype, device=x.device)
            weight = torch.einsum("rbio,bc->rbico", weight, diagonal).flatten(3).flatten(1, 2)
        relations = torch.arange(1, self.num_relations + 1, device=x.device)
        ends = torch.searchsorted(edge_type, relations, out_int32=True)
        padded = F.pad(x, (0, _aligned(x.size(1)))) if _aligned(x.size(1)) else x
        messages = grouped_mm(padded.index_select(0, edge_index[0]), weight, ends)
        out = messages.new_zeros(x.size(0), messages.size(1)).index_add_(0, edge_index[1], messages)
        return torch.addmm(out[:, : self.out_channels], x, self.root) + self.bias


class _OursScaled(ours.RGCNConv):
    def message(self, x_j, edge_attr):
        return x_j * edge_attr


class _LoopScaled(pyg.RGCNConv):
    """PyG's layers take no edge values; this and the next are how its users add them."""

    def forward(self, x, edge_index, edge_type, edge_attr):
        # propagate_type: (x: Tensor, edge_attr: Tensor)
        out = torch.addmm(self.bias, x, self.root)
        for relation, weight in enumerate(self.weight):
            mask = edge_type == relation
            out = out + self.propagate(edge_index[:, mask], x=x, edge_attr=edge_attr[mask]) @ weight
        return out

    def message(self, x_j, edge_attr):
        return x_j * edge_attr


class _PerEdgeScaled(pyg.RGCNConv):
    def forward(self, x, edge_index, edge_type, edge_attr):
        # propagate_type: (x: Tensor, edge_type: Tensor, edge_attr: Tensor)
        out = self.propagate(edge_index, x=x, edge_type=edge_type, edge_attr=edge_attr)
        return out + torch.addmm(self.bias, x, self.root)

    def message(self, x_j, edge_type, edge_attr):
        if not torch_geometric.backend.use_segment_matmul:
            return torch.bmm((x_j * edge_attr).unsqueeze(1), self.weight[edge_type]).squeeze(1)
        ptr = torch.searchsorted(edge_type, torch.arange(self.num_relations + 1))
        return torch_geometric.typing.pyg_lib.ops.segment_matmul(x_j * edge_attr, ptr, self.weight)


_PLAIN = {
    "ours": ours.RGCNConv,
    "ours, Plan": ours.RGCNConv,
    "ours, compiled": ours.RGCNConv,
    "RGCNConv": pyg.RGCNConv,
    "FastRGCNConv": pyg.FastRGCNConv,
    "FastRGCNConv, compiled": pyg.FastRGCNConv,
    "pyg-lib": pyg.RGCNConv,
    "grouped_mm": GroupedRGCN,
}
_SCALED = {"RGCNConv": _LoopScaled, "FastRGCNConv": _PerEdgeScaled, "pyg-lib": _PerEdgeScaled}


def rgcn(contender, load, widths, options, mode, device, dtype):
    """``mode`` is "train", "inference", "new graph", "edge_weight" or "message"."""
    torch_geometric.backend.use_segment_matmul = contender == "pyg-lib"
    edge_index, edge_type, nodes, relations = load().to(device)
    layer = _PLAIN[contender]
    if mode in ("edge_weight", "message"):
        layer = _SCALED.get(contender, _OursScaled if mode == "message" else layer)
    conv = layer(widths[0] or nodes, widths[1], relations, aggr="sum", is_sorted=True, **options)
    conv.to(device, dtype)
    x = seeded("x", nodes, widths[0], like=conv.bias).requires_grad_() if widths[0] else None
    inputs, extra = [] if x is None else [x], {}
    if mode in ("edge_weight", "message"):
        inputs.append(seeded("values", edge_type.numel(), 1, like=x).requires_grad_())
        fused = layer is ours.RGCNConv
        extra = {"edge_weight": inputs[1].view(-1)} if fused else {"edge_attr": inputs[1]}
    graph = (conv.plan(edge_index, edge_type),) if "Plan" in contender else (edge_index, edge_type)
    call = torch.compile(conv, dynamic=False) if "compiled" in contender else conv

    def forward():
        return call(x, *([t.clone() for t in graph] if mode == "new graph" else graph), **extra)

    return Trial(conv, forward, tuple(inputs), inference=mode == "inference")


def rgcn_for_dgl(load, widths, options):
    graph = load().to("cpu")
    conv = ours.RGCNConv(*widths, graph.num_relations, **options)
    return "rgcn", parameter_shapes(conv), *graph, widths, options


def rgcn_work(load, widths, options):
    """The operations and the elements that forward plus backward cannot avoid."""
    edge_index, edge_type, nodes, relations = load().to("cpu")
    pairs = [(edge_type * nodes + end).unique() // nodes for end in edge_index]
    slots = int(torch.minimum(*(p.bincount(minlength=relations) for p in pairs)).sum())
    width, out, edges = widths[0], widths[1], edge_type.numel()
    if not width:
        bases = options["num_bases"]
        operations = 6 * pairs[0].numel() * bases * out + 4 * edges * out
        return operations, (3 * bases + 4) * nodes * out
    matrix = width * out // options.get("num_blocks", 1)
    operations = 6 * (slots * matrix + nodes * width * out) + 4 * edges * min(width, out)
    return operations, 3 * options.get("num_bases", relations) * matrix + nodes * (
        3 * width + 2 * out
    )


def segments(contender, load, width, device, dtype):
    sizes, holder = load(), torch.nn.Module()
    holder.weight = torch.nn.Parameter(
        torch.empty(len(sizes), width, width, device=device, dtype=dtype)
    )
    x = seeded("x", sum(sizes), width, like=holder.weight).requires_grad_()
    ptr = torch.tensor([0, *accumulate(sizes)])
    ends = ptr[1:].to(device, torch.int32)
    calls = {
        "ours": lambda: segment_matmul(x, ptr, holder.weight),
        "loop": lambda: torch.cat([a @ b for a, b in zip(x.split(sizes), holder.weight.unbind())]),
        "grouped_mm": lambda: grouped_mm(x, holder.weight, ends),
        "pyg-lib": lambda: torch_geometric.typing.pyg_lib.ops.segment_matmul(x, ptr, holder.weight),
    }
    return Trial(holder, calls[contender], (x,))


def segments_work(load, width):
    sizes = load()
    return 6 * sum(sizes) * width**2, 5 * sum(sizes) * width + 3 * len(sizes) * width**2


def gat(contender, load, heads, channels, device, dtype):
    edge_index, _, nodes, _ = load().to(device)
    conv = (ours if contender == "ours" else pyg).GATConv(64, channels, heads).to(device, dtype)
    x = seeded("x", nodes, 64, like=conv.bias).requires_grad_()
    return Trial(conv, lambda: conv(x, edge_index), (x,))


def small_graphs(contender, load, layer, is_new, device, dtype):
    """``HeteroConv`` of "SAGE" or "GAT", of width 16, where only the host's work counts."""
    data = load().data.to(device)
    convs = {
        kind: pyg.SAGEConv(16, 16) if layer == "SAGE" else pyg.GATConv(16, 16, add_self_loops=False)
        for kind in data.edge_types
    }
    conv = (ours if contender == "ours" else pyg).HeteroConv(convs).to(device, dtype)
    x = {kind: t.to(dtype, copy=True).requires_grad_() for kind, t in data.x_dict.items()}
    # More graphs than the cache holds, so each is new when its turn comes.
    copies = range(2 * cache.MAX_GRAPHS if is_new else 1)
    graphs = cycle([copy.deepcopy(data.edge_index_dict) for _ in copies])

    def forward():
        out = conv(x, next(graphs))
        return torch.cat([out[kind] for kind in x])

    return Trial(conv, forward, tuple(x.values()))


class _PerTypeRGCN(ours.HeteroRGCNConv):
    """The same parameters, run as PyG's ``HeteroConv`` would: one edge type at a time."""

    def forward(self, x, edges):
        out = {kind: torch.addmm(self.bias[kind], t, self.root[kind]) for kind, t in x.items()}
        for kind, (src, dst) in edges.items():
            rows = x[kind[0]].index_select(0, src)
            mean = torch_geometric.utils.scatter(rows, dst, 0, x[kind[2]].size(0), "mean")
            out[kind[2]] = torch.addmm(out[kind[2]], mean, self.weight["__".join(kind)])
        return out


def hetero_layer(contender, load, layer, device, dtype):
    """``layer`` is "HeteroRGCNConv" or "HeteroConv"; features are dense and 64 wide."""
    data = load().data.to(device)
    if layer == "HeteroRGCNConv":
        conv = (ours.HeteroRGCNConv if contender == "ours" else _PerTypeRGCN)(
            64, 64, data.metadata()
        )
    else:
        convs = {kind: pyg.SAGEConv(64, 64) for kind in data.edge_types}
        conv = (ours if contender == "ours" else pyg).HeteroConv(convs)
    like = next(conv.to(device, dtype).parameters())
    x = {
        kind: seeded(kind, store.num_nodes, 64, like=like).requires_grad_()
        for kind, store in data.node_items()
    }
    edges = data.edge_index_dict

    def forward():
        out = conv(x, edges)
        return torch.cat([out[kind] for kind in x])

    return Trial(conv, forward, tuple(x.values()))
