"""Mini-batches from PyG's loaders on synthetic graphs, sampled once and kept in the cache.

A batch is a dict of plain data: ``nodes`` and ``seeds`` count rows by node type, and ``edges``
holds the edges by type. It has no features, as random ones are quicker to make than to read.
"""

from itertools import islice

import torch
from torch.utils._pytree import tree_map_only
from torch_geometric import loader
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected

from benchmarks import graphs

COUNT = 4
WRITES = ("author", "writes", "paper")


def _skewed(nodes, count):
    """Node ids of which some are far more frequent than others."""
    return torch.randperm(nodes)[(torch.rand(count, dtype=torch.float64) ** 2 * nodes).long()]


def _graph(nodes, edges):
    data = HeteroData({kind: {"num_nodes": count} for kind, count in nodes.items()})
    for kind, ends in edges.items():
        data[kind].edge_index = torch.stack(ends)
    return ToUndirected()(data)


def _like_mag():
    """The schema and mean degrees of ogbn-mag, with a tenth of its nodes."""
    nodes = {"paper": 73_600, "author": 113_500, "institution": 870, "field": 6000}
    sizes = {
        ("paper", "cites", "paper"): 542_000,
        WRITES: 715_000,
        ("author", "works_at", "institution"): 104_000,
        ("paper", "has_topic", "field"): 751_000,
    }
    edges = {k: [_skewed(nodes[end], count) for end in k[::2]] for k, count in sizes.items()}
    return _graph(nodes, edges)


def _like_relbench():
    """20 tables and 30 foreign keys, each from a larger table to a smaller one, and back."""
    nodes, edges = {f"t{at}": 5000 + 2500 * at for at in range(20)}, {}
    for key, child in enumerate([*range(1, 20), *range(9, 20)]):
        source, parent = f"t{child}", f"t{int(torch.randint(child, ()))}"
        rows = torch.arange(nodes[source])
        edges[source, f"key{key}", parent] = [rows, _skewed(nodes[parent], len(rows))]
    return _graph(nodes, edges)


def _plain(batch, seeds, **more):
    nodes = {kind: store.num_nodes for kind, store in batch.node_items()}
    return {"nodes": nodes, "seeds": seeds, "edges": batch.edge_index_dict, **more}


def _around(kind, data, fanout, size, **options):
    sampled = loader.NeighborLoader(
        data, fanout, input_nodes=kind, batch_size=size, shuffle=True, **options
    )
    for batch in sampled:
        hops = {
            "hop_nodes": batch.num_sampled_nodes_dict,
            "hop_edges": batch.num_sampled_edges_dict,
        }
        yield _plain(batch, {kind: size}, **hops)


def mag(size):
    return _around("paper", _like_mag(), [15, 10], size)


def mag_three_hops(size):
    """The fan-outs of MLPerf's R-GAT, from the seeds outwards."""
    return _around("paper", _like_mag(), [15, 10, 5], size)


def relbench(size):
    """Each seed gets a subgraph of its own, as under RelBench's temporal sampling."""
    return _around("t0", _like_relbench(), [16, 8], size, disjoint=True)


def links(size):
    """``size`` authorships, and as many random pairs."""
    options = {"edge_label_index": WRITES, "neg_sampling": "binary", "shuffle": True}
    for batch in loader.LinkNeighborLoader(_like_mag(), [15, 10], batch_size=size, **options):
        pairs = batch[WRITES].edge_label_index
        seeds = {kind: int(ids.max()) + 1 for kind, ids in zip(WRITES[::2], pairs)}
        yield _plain(batch, seeds, pairs=pairs)


def hgt(size):
    """The sampling of PyG's own example for ogbn-mag."""
    for batch in loader.HGTLoader(_like_mag(), [size] * 4, "paper", batch_size=size, shuffle=True):
        yield _plain(batch, {"paper": size})


def small_graphs(size):
    """Graphs of 3 node types and 9 edge types, with 5 to 15 nodes of each type."""
    dataset = []
    for _ in range(COUNT * size):
        nodes = dict(zip("abc", torch.randint(5, 16, (3,)).tolist()))
        data = HeteroData({kind: {"x": torch.empty(count, 0)} for kind, count in nodes.items()})
        for src in nodes:
            for dst in nodes:
                ends = [torch.randint(nodes[end], (2 * nodes[dst],)) for end in (src, dst)]
                data[src, "to", dst].edge_index = torch.stack(ends)
        dataset.append(data)
    for batch in loader.DataLoader(dataset, size):
        yield _plain(batch, {}, graph=batch.batch_dict)


def load(sample, size):
    """The first batches of ``sample(size)``, which is one of the functions above."""

    def make():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # On several, pyg-lib's sampler does not repeat.
        torch.manual_seed(0)
        found = list(islice(sample(size), COUNT))
        torch.set_num_threads(threads)
        return tree_map_only(torch.Tensor, torch.Tensor.int, found)  # To keep the file small.

    stored = graphs.cached(f"batches-{sample.__name__}-{size}", make)
    return tree_map_only(torch.Tensor, torch.Tensor.long, stored)


def with_ids_on(device, batch):
    """With the pairs or the graph of each node, which a model's head reads, on ``device``."""
    ids = {key: batch[key] for key in batch.keys() & {"pairs", "graph"}}
    return batch | tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), ids)
