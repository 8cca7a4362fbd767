"""A model of each kind, and a function that draws its arguments for about ``n`` nodes."""

import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn
from pyg_hetero_ext.ops import segment_matmul
from tests.helpers import METADATA, hetero_graph, typed_edges
from tests.nn.test_to_hetero import Net


class Segments(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(2, 6, 4))

    def forward(self, x, ptr):
        return segment_matmul(x, ptr, self.weight)


def typed(n):
    return torch.randn(n, 6), *typed_edges(n, n, 5 * n), torch.rand(5 * n) + 0.5


def hetero(n):
    return hetero_graph(6, sizes={"a": n, "b": n + 1, "c": n + 2}, count=3 * n)


CASES = {
    "segment_matmul": (Segments, lambda n: (torch.randn(n, 6), torch.tensor([0, 3, n]))),
    "rgcn": (lambda: nn.RGCNConv(6, 4, 5, num_bases=2, norm="sym"), typed),
    "rgcn_max": (lambda: nn.RGCNConv(6, 4, 5, aggr="max"), typed),
    "rgcn_ids": (
        lambda: nn.RGCNConv(40, 4, 5, num_bases=2),
        lambda n: (torch.arange(n), *typed(n)[1:]),
    ),
    "hetero_rgcn": (lambda: nn.HeteroRGCNConv(6, 4, METADATA, norm="node"), hetero),
    "gat": (lambda: nn.GATConv(6, 5, 3), lambda n: typed(n)[:2]),
    "gatv2": (lambda: nn.GATv2Conv(6, 5, 3), lambda n: typed(n)[:2]),
    "transformer": (
        lambda: nn.TransformerConv(6, 5, 3, beta=True, edge_dim=2),
        lambda n: (*typed(n)[:2], torch.randn(5 * n, 2)),
    ),
    "hetero_linear": (
        lambda: nn.HeteroLinear(6, 4, 3),
        lambda n: (torch.randn(40 * n, 6), torch.randint(3, (40 * n,))),
    ),
    "gcn": (lambda: nn.GCNConv(6, 5), lambda n: typed(n)[:2]),
    "hgt": (lambda: nn.HGTConv(6, 15, METADATA, 3), hetero),
    "han": (lambda: nn.HANConv(6, 15, METADATA, 3), hetero),
    "hetero_conv": (
        lambda: nn.HeteroConv({kind: pyg.SAGEConv(6, 4) for kind in METADATA[1]}),
        hetero,
    ),
    "to_hetero": (lambda: nn.to_hetero(Net("gat"), METADATA, targets="c"), hetero),
}
