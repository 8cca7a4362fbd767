"""The models that train beside PyG's. A layer joins with one row in ``CASES``."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import BatchNorm1d, LayerNorm, Module, ModuleList
from torch_geometric import nn as pyg
from torch_geometric.utils import softmax

from tests.helpers import hetero_graph, random_edges, typed_edges

# No edge leads from "sink" to another type, so only a loss on "sink" sees its features.
TYPES = ["a", "b", "sink"]
MIXED = (
    TYPES,
    [
        ("a", "to", "b"),
        ("b", "to", "a"),
        ("sink", "self", "sink"),
        ("a", "self", "a"),
        ("a", "to", "sink"),
    ],
)
# PyG converts GCNConv only for relations within one type.
WITHIN = (TYPES, [("a", "other", "a"), *((kind, "self", kind) for kind in TYPES)])
SIZES = {"a": 13, "b": 9, "sink": 5}
WIDTHS = {"a": 6, "b": 3, "sink": 5}


def bag_of_words(rows=2048, width=256):
    """Large, wide and empty enough for its zeros to be skipped."""
    words = torch.randint(width, (rows, 2))
    return torch.zeros(rows, width).double().scatter_(1, words, torch.rand(rows, 2).double() + 0.5)


def typed_graph(empty, widths=6, metadata=MIXED, words=False):
    """Each graph function gives ``forward``'s arguments; with ``empty``, a relation has no edge."""
    x, edges = hetero_graph(widths, metadata, SIZES)
    if words:
        x["b"] = bag_of_words()
    if empty:
        edges["a", "self", "a"] = random_edges(0, 0, 0)
    return x, edges


def relational_graph(empty, features=lambda: torch.randn(17, 6).double()):
    edge_index, edge_type = typed_edges(relations=4)
    return features(), edge_index, edge_type.clamp(min=1) if empty else edge_type


def plain_graph(empty, edge_dim=None, features=lambda: torch.randn(17, 6).double()):
    edge_index = random_edges(17, 17, 0 if empty else 60)
    edge_attr = edge_dim and torch.randn(edge_index.size(1), edge_dim).double()
    return features(), edge_index, edge_attr


def typed_rows(empty, order=lambda types: types):
    types = torch.randint(int(empty), 4, (70,))
    return torch.randn(70, 6).double(), order(types)


def many_types(empty):
    """Enough types to share one call."""
    sizes = SIZES | {"c": 0 if empty else 4, "d": 3, "e": 2}
    return ({kind: torch.randn(size, 6).double() for kind, size in sizes.items()},)


class Chain(Module):
    """Layers that share their edges; the second makes the first's gradient pass through inputs."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = ModuleList(layers)

    def forward(self, x, *edges):
        for layer in self.layers:
            x = layer(x, *edges)
            x = {kind: h.tanh() for kind, h in x.items()} if isinstance(x, dict) else x.tanh()
        return x


class Network(Module):
    """Two layers with a norm, a skip connection and a head, created out of their calling order."""

    def __init__(self, conv, norm):
        super().__init__()
        self.head, self.second, self.first = pyg.Linear(4, 3), conv(), conv()
        self.norm, self.skip = norm(4), pyg.Linear(-1, 4)

    def forward(self, x, edge_index):
        x = (self.norm(self.first(x, edge_index)) + self.skip(x)).tanh()
        return self.head(self.second(x, edge_index) + x)


def sage(_=None):
    return pyg.SAGEConv((-1, -1), 4)


def graph_conv(_=None):
    return pyg.GraphConv((-1, -1), 4)


def gat(library=pyg):
    return library.GATConv((-1, -1), 2, 2, add_self_loops=False)


def sage_max(_=None):
    return pyg.SAGEConv((-1, -1), 4, "max")


def rgcn(name, width=6, **options):
    return lambda library: Chain(*(getattr(library, name)(n, 4, 4, **options) for n in (width, 4)))


def gats(width=6, **options):
    channels = 2 if options.get("concat", True) else 4
    return lambda library: Chain(*(library.GATConv(n, channels, 2, **options) for n in (width, 4)))


def hetero_linears(library):
    return Chain(library.HeteroLinear(6, 4, 4), library.HeteroLinear(4, 4, 4, bias=False))


def dict_linears(library):
    return Chain(*(library.HeteroDictLinear(n, 4, [*TYPES, *"cde"]) for n in (-1, 4)))


def han(depth):
    return lambda library: Chain(*(library.HANConv(-1, 4, MIXED, 2) for _ in range(depth)))


def hetero_conv(convs, aggr, depth=1):
    """The edge types take turns among ``convs``."""

    def layer(library):
        table = {kind: convs[at % len(convs)](library) for at, kind in enumerate(MIXED[1])}
        return library.HeteroConv(table, aggr)

    return lambda library: Chain(*(layer(library) for _ in range(depth)))


def converted(conv, norm, aggr="sum", metadata=MIXED):
    return lambda library: library.to_hetero(Network(conv, norm), metadata, aggr)


def with_bases(conv, norm, in_channels=None):
    return lambda library: library.to_hetero_with_bases(Network(conv, norm), MIXED, 3, in_channels)


def gated(width, declared=None):
    """A user's own layer, with a gate for each edge or for each channel."""

    def build(library):
        class Gated(library.MessagePassing):
            edgewise = declared

            def __init__(self):
                super().__init__("mean")
                self.lin, self.gate = torch.nn.Linear(6, 6), torch.nn.Linear(3, width)

            def forward(self, x, edge_index, edge_attr):
                return self.propagate(edge_index, x=self.lin(x), edge_attr=edge_attr)

            def message(self, x_j, edge_attr):
                return x_j * self.gate(edge_attr).sigmoid()

        return Chain(Gated(), Gated())

    return build


def own_score(library):
    class Squashed(library.GATConv):
        def edge_update(self, alpha_j, alpha_i, index, ptr, dim_size):
            return softmax((alpha_j + alpha_i).tanh(), index, ptr, dim_size)

    return Chain(Squashed(6, 2, 2), Squashed(4, 2, 2))


def own_han_message(library):
    class Tempered(library.HANConv):
        def message(self, x_j, alpha_i, alpha_j, index, ptr, size_i):
            alpha = softmax((alpha_i + alpha_j).tanh() / 2, index, ptr, size_i)
            return (x_j * alpha.unsqueeze(-1)).view(-1, self.out_channels)

    return Chain(Tempered(-1, 4, MIXED, 2), Tempered(-1, 4, MIXED, 2))


def without_a_rule(_=None):
    return pyg.ResGatedGraphConv((-1, -1), 4)


def alone(name, *sizes, **options):
    return lambda library: Chain(*(getattr(library, name)(n, *sizes, **options) for n in (6, 4)))


def of_library(name, *sizes, **options):
    return lambda library=pyg: getattr(library, name)((-1, -1), *sizes, **options)


def gin(_=None):
    return pyg.GINConv(torch.nn.Sequential(pyg.Linear(6, 6), torch.nn.Tanh()), 0.3, train_eps=True)


def hgt(library):
    return Chain(*(library.HGTConv(n, 4, MIXED, 2) for n in (-1, 4)))


def own_hgt_message(library):
    class Tempered(library.HGTConv):
        def message(self, k_j, q_i, v_j, edge_attr, index, ptr, size_i):
            alpha = softmax(((q_i * k_j).sum(-1) * edge_attr).tanh(), index, ptr, size_i)
            return (v_j * alpha.unsqueeze(-1)).view(-1, self.out_channels)

    return Chain(Tempered(-1, 4, MIXED, 2), Tempered(4, 4, MIXED, 2))


def with_edge_features(empty):
    x, edges = typed_graph(empty)
    return x, edges, {kind: torch.randn(e.size(1), 3).double() for kind, e in edges.items()}


def unweighted(empty):
    return plain_graph(empty)[:2]


def weighted(empty):
    x, edge_index = unweighted(empty)
    return x, edge_index, torch.rand(edge_index.size(1)).double() + 0.5


gatv2 = partial(of_library, "GATv2Conv", 2, 2, add_self_loops=False)
transformer = partial(of_library, "TransformerConv", 2, 2)


class Case(NamedTuple):
    build: Callable  # takes the library: PyG's ``nn`` or ours
    graph: Callable
    typed: bool = True
    keeps_types_apart: bool = True  # In PyG, whether a NaN reaches only what depends on it.


mixed_widths = partial(typed_graph, widths=WIDTHS)
typed_words = partial(typed_graph, words=True)
with_edges = partial(plain_graph, edge_dim=3)
featureless = partial(relational_graph, features=lambda: None)
relational_words = partial(relational_graph, features=bag_of_words)

CASES = {
    "rgcn": Case(rgcn("RGCNConv"), relational_graph, False),
    "rgcn_bases": Case(rgcn("RGCNConv", num_bases=2, aggr="sum"), relational_graph, False),
    "rgcn_blocks": Case(rgcn("RGCNConv", num_blocks=2), relational_graph, False),
    "rgcn_featureless": Case(rgcn("RGCNConv", 17), featureless, False),
    "rgcn_words": Case(lambda library: library.RGCNConv(256, 4, 4), relational_words, False),
    "fast_rgcn": Case(rgcn("FastRGCNConv", num_bases=2), relational_graph, False),
    "gat": Case(gats(residual=True), plain_graph, False),
    "gat_edges": Case(gats(concat=False, edge_dim=3), with_edges, False),
    "sage": Case(alone("SAGEConv", 4, normalize=True), unweighted, False),
    "gcn": Case(alone("GCNConv", 4), unweighted, False),
    "gcn_weights": Case(alone("GCNConv", 4, improved=True), weighted, False),
    "graph_conv": Case(alone("GraphConv", 4, aggr="mean"), weighted, False),
    "gatv2": Case(alone("GATv2Conv", 2, 2, share_weights=True, residual=True), unweighted, False),
    "gatv2_edges": Case(alone("GATv2Conv", 4, 2, False, edge_dim=3), with_edges, False),
    "transformer": Case(alone("TransformerConv", 2, 2, beta=True), unweighted, False),
    "transformer_edges": Case(alone("TransformerConv", 4, 2, False, edge_dim=3), with_edges, False),
    "hgt": Case(hgt, mixed_widths, keeps_types_apart=False),
    "hgt_words": Case(hgt, typed_words, keeps_types_apart=False),
    "own_hgt_message": Case(own_hgt_message, mixed_widths, keeps_types_apart=False),
    "hetero_pairs": Case(hetero_conv([gatv2(), transformer()], "sum", 2), mixed_widths),
    "hetero_gatv2_edges": Case(hetero_conv([gatv2(edge_dim=3)], "sum"), with_edge_features),
    "hetero_transformer_edges": Case(
        hetero_conv([transformer(edge_dim=3)], "sum"), with_edge_features
    ),
    "hetero_gin": Case(hetero_conv([gin], "sum", 2), typed_graph),
    "converted_gatv2": Case(converted(gatv2(), LayerNorm), mixed_widths),
    "hetero_linear": Case(hetero_linears, typed_rows, False),
    "hetero_linear_sorted": Case(hetero_linears, partial(typed_rows, order=torch.msort), False),
    "hetero_dict_linear": Case(dict_linears, many_types),
    "han": Case(han(2), mixed_widths),
    "han_words": Case(han(1), typed_words),
    "hetero_sage_sum": Case(hetero_conv([sage], "sum", 2), typed_graph),
    "hetero_sage_cat": Case(hetero_conv([sage], "cat"), mixed_widths),
    "hetero_graph_conv_mean": Case(hetero_conv([graph_conv], "mean"), mixed_widths),
    "hetero_gat_sum": Case(hetero_conv([gat], "sum"), typed_graph),
    "hetero_gat_max": Case(hetero_conv([gat], "max"), mixed_widths),
    "hetero_mixed_sum": Case(hetero_conv([sage, gat, graph_conv, sage_max], "sum"), mixed_widths),
    "hetero_mixed_stacked": Case(hetero_conv([gat, sage, graph_conv], None), typed_graph),
    "hetero_words": Case(hetero_conv([sage, gat], "sum"), typed_words),
    "own_edge_gate": Case(gated(1), with_edges, False),
    "own_channel_gate": Case(gated(6), with_edges, False),
    "own_edgewise": Case(gated(6, ("edge_attr",)), with_edges, False),
    "own_score": Case(own_score, plain_graph, False),
    "own_han_message": Case(own_han_message, mixed_widths),
    "hetero_without_a_rule": Case(hetero_conv([without_a_rule], "sum", 2), typed_graph),
    "bases_sage": Case(with_bases(sage, LayerNorm, {"x": 5}), mixed_widths, False),
    "bases_gcn": Case(
        with_bases(lambda: pyg.GCNConv(-1, 4, add_self_loops=False), LayerNorm), typed_graph, False
    ),
    "bases_one_by_one": Case(with_bases(sage_max, LayerNorm), typed_graph, False),
    "converted_sage": Case(converted(sage, BatchNorm1d), mixed_widths),
    "converted_gat": Case(converted(gat, LayerNorm, "mean"), typed_graph),
    "converted_gcn": Case(
        converted(lambda: pyg.GCNConv(-1, 4), LayerNorm, metadata=WITHIN),
        partial(typed_graph, metadata=WITHIN),
    ),
}
