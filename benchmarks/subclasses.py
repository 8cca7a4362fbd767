"""Contenders for a user's own layer: one class body, on our base class and on PyG's."""

import torch
import torch.nn.functional as F
import torch_geometric
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import set_hetero_masks
from torch_geometric.utils import degree, softmax

from benchmarks.measure import Trial, seeded
from pyg_hetero_ext import nn as ours

WIDTH, HEADS = 64, 4


def _edge_gate(conv, x_j, edge_type, edge_attr):
    return x_j * conv.gate(edge_attr).sigmoid()


def _composition(conv, x_j, edge_type, edge_attr):
    return x_j * conv.relations.index_select(0, edge_type)


def _relational(contender, compose, gates, relations, is_wide):
    """PyG's layer takes no edge values, so its users write the loop or call pyg-lib."""

    class Ours(ours.RGCNConv):
        edgewise = ("edge_attr",) if is_wide else None

        def message(self, x_j, edge_type, edge_attr):
            return compose(self, x_j, edge_type, edge_attr)

    class Theirs(pyg.RGCNConv):
        def forward(self, x, edge_index, edge_type, edge_attr):
            out = torch.addmm(self.bias, x, self.root)
            ptr = torch.searchsorted(edge_type, torch.arange(relations + 1))
            if contender == "pyg-lib":
                rows = compose(self, x.index_select(0, edge_index[0]), edge_type, edge_attr)
                rows = torch_geometric.typing.pyg_lib.ops.segment_matmul(rows, ptr, self.weight)
                return out + torch_geometric.utils.scatter(rows, edge_index[1], 0, x.size(0))
            counts = ptr.diff().tolist()
            parts = (edge_index.split(counts, 1), edge_type.split(counts), edge_attr.split(counts))
            for weight, edges, types, values in zip(self.weight, *parts):
                rows = compose(self, x.index_select(0, edges[0]), types, values)
                out = out + torch_geometric.utils.scatter(rows, edges[1], 0, x.size(0)) @ weight
            return out

    conv = (Ours if contender == "ours" else Theirs)(WIDTH, WIDTH, relations, aggr="sum")
    if gates:
        conv.gate = torch.nn.Linear(8, gates)
    else:
        conv.relations = torch.nn.Parameter(torch.empty(relations, WIDTH))
    return conv


def _rgcn(compose, gates):
    def build(contender, graph, x):
        conv = _relational(contender, compose, gates, graph.num_relations, gates != 1)
        values = seeded("values", graph.edge_type.numel(), 8, like=x)
        return conv, lambda: conv(x, graph.edge_index, graph.edge_type, edge_attr=values), ()

    return build


def _library(contender):
    return ours if contender == "ours" else pyg


def _gat(contender, graph, x):
    class Squashed(_library(contender).GATConv):
        def edge_update(self, alpha_j, alpha_i, index, ptr, dim_size):
            return softmax((alpha_j + alpha_i).tanh(), index, ptr, dim_size)

    conv = Squashed(WIDTH, WIDTH // HEADS, HEADS)
    return conv, lambda: conv(x, graph.edge_index), ()


def _by_type(graph):
    """The relations, dealt to three edge types."""
    parts = [graph.edge_index[:, graph.edge_type % 3 == at] for at in range(3)]
    return {("node", f"r{at}", "node"): part for at, part in enumerate(parts)}


def _han(contender, graph, x):
    class Tempered(_library(contender).HANConv):
        def message(self, x_j, alpha_i, alpha_j, index, ptr, size_i):
            alpha = softmax(F.elu(alpha_i + alpha_j) / 2, index, ptr, size_i)
            return (x_j * alpha.unsqueeze(-1)).view(-1, self.out_channels)

    edges = _by_type(graph)
    conv = Tempered(WIDTH, WIDTH, (["node"], list(edges)), HEADS)
    return conv, lambda: conv({"node": x}, edges)["node"], ()


def _custom(is_fusable):
    def build(contender, graph, x):
        class Normalised(_library(contender).MessagePassing):
            def forward(self, x, edge_index):
                # propagate_type: (x: Tensor, norm: Tensor)
                scale = (degree(edge_index[1], x.size(0)) + 1).rsqrt()
                norm = scale.index_select(0, edge_index[0]) * scale.index_select(0, edge_index[1])
                return self.propagate(edge_index, x=self.lin(x), norm=norm)

            def message(self, x_j, norm):
                messages = norm.view(-1, 1) * x_j
                return messages if is_fusable else messages - messages.mean(0)

        conv = Normalised()
        conv.lin = torch.nn.Linear(WIDTH, WIDTH)
        return conv, lambda: conv(x, graph.edge_index), ()

    return build


def _masked(name):
    def build(contender, graph, x):
        library, edges = _library(contender), _by_type(graph)
        metadata = (["node"], list(edges))
        if name == "HAN":
            model = library.HANConv(WIDTH, WIDTH, metadata, HEADS)
        else:
            model = library.to_hetero(pyg.GraphSAGE(WIDTH, WIDTH, 2), metadata)
        masks = {k: seeded(k[1], e.size(1), like=x).requires_grad_() for k, e in edges.items()}
        if name == "HAN" and library is pyg:  # PyG's HAN has one mask for all edge types.
            turns = []
            model.register_propagate_forward_pre_hook(
                lambda conv, _: setattr(conv, "_edge_mask", turns.pop(0))
            )
            model.explain, model._loop_mask, model._apply_sigmoid = True, None, True
        else:
            set_hetero_masks(model, masks, edges)

        def forward():
            if name == "HAN" and library is pyg:
                turns.extend(masks.values())
            return model({"node": x}, edges)["node"]

        return model, forward, tuple(masks.values())

    return build


ROWS = {
    "R-GCN, a gate for each edge": _rgcn(_edge_gate, 1),
    "GAT, its own score": _gat,
    "HAN, its own message": _han,
    "a GCN-like layer": _custom(True),
    "R-GCN, a gate for each channel, edgewise": _rgcn(_edge_gate, WIDTH),
    "R-GCN, CompGCN's product, edgewise": _rgcn(_composition, 0),
    "edge masks, converted SAGE": _masked("SAGE"),
    "edge masks, HAN": _masked("HAN"),
    "a message that cannot be fused": _custom(False),
}
LARGE_ROWS = list(ROWS)[:5]


def trial(contender, name, load, device, dtype):
    graph = load().to(device)
    like = torch.empty(0, device=device, dtype=dtype)
    x = seeded("x", graph.num_nodes, WIDTH, like=like).requires_grad_()
    model, forward, inputs = ROWS[name](contender, graph, x)
    return Trial(model.to(device, dtype), forward, (x, *inputs))
