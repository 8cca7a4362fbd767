"""Contenders for HGT, GATv2, transformers, bases, the plain convolutions and ``HeteroLinear``.

A graph is a list of batches as in ``batches.py``. If it has several, each step gets new tensors.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, cycle
from typing import NamedTuple

import torch
from torch_geometric import nn as pyg

from benchmarks import batches, graphs
from benchmarks.measure import Trial, seeded
from benchmarks.report import COMPILED, DENSE
from benchmarks.sampled import CLASSES, Homogeneous, Stack, logits
from pyg_hetero_ext import nn as ours

WIDTH, HEADS, BASES, EDGE_WIDTH = 64, 4, 3, 16


def _whole(task):
    """A tenth of the target nodes have labels."""
    nodes = {kind: store.num_nodes for kind, store in task.data.node_items()}
    seeds = {task.target: -(-nodes[task.target] // 10)}
    return [{"nodes": nodes, "seeds": seeds, "edges": task.data.edge_index_dict}]


GRAPHS = {
    "DBLP": lambda: _whole(graphs.dblp(dense=False)),
    "synthetic hubs": lambda: _whole(graphs.synthetic_schema(3, 6, 3000, 20_000, 0, hubs=True)),
    "synthetic hubs, 2M edges": lambda: _whole(
        graphs.synthetic_schema(3, 6, 30_000, 333_333, 0, hubs=True)
    ),
    "like mag, 64 seeds": partial(batches.load, batches.mag, 64),
    "60 edges": lambda: _whole(graphs.synthetic_schema(3, 6, 8, 10, 0)),
    "32 small graphs": partial(batches.load, batches.small_graphs, 32),
}


class _WithEdgeFeatures(Homogeneous):
    def forward(self, x, edge_index, edge_attr):
        for conv in self.convs:
            x = conv(x, edge_index, edge_attr).relu()
        return x


def _hgt(library, metadata):
    return Stack(lambda: library.HGTConv(WIDTH, WIDTH, metadata, HEADS))


def _attention(name, **options):
    def build(library, metadata):
        model = _WithEdgeFeatures if "edge_dim" in options else Homogeneous
        make = partial(getattr(pyg, name), WIDTH, WIDTH // HEADS, HEADS, **options)
        return library.to_hetero(model(make), metadata)

    return build


def _bases(make, model=Homogeneous):
    return lambda library, metadata: library.to_hetero_with_bases(model(make), metadata, BASES)


def _alone(name):
    return lambda library, _: Homogeneous(partial(getattr(library, name), WIDTH, WIDTH))


def _gine():
    return pyg.GINEConv(torch.nn.Linear(WIDTH, WIDTH), edge_dim=EDGE_WIDTH)


TYPED = {
    "HGTConv": _hgt,
    "GATv2Conv": _attention("GATv2Conv", add_self_loops=False),
    "TransformerConv": _attention("TransformerConv"),
    "bases of SAGEConv": _bases(partial(pyg.SAGEConv, WIDTH, WIDTH)),
}
# PyG's bases take only layers whose messages have no axis of heads.
WITH_EDGE_FEATURES = {
    "GATv2Conv, edge features": _attention("GATv2Conv", add_self_loops=False, edge_dim=EDGE_WIDTH),
    "TransformerConv, edge features": _attention("TransformerConv", edge_dim=EDGE_WIDTH),
    "bases of GINEConv, edge features": _bases(_gine, _WithEdgeFeatures),
}
ALONE = {name: _alone(name) for name in ("SAGEConv", "GCNConv", "GraphConv")}
MODELS = TYPED | WITH_EDGE_FEATURES | ALONE


def _as_one_type(batch):
    """The seeds' type comes first."""
    ((target, count),) = batch["seeds"].items()
    nodes = {target: 0} | batch["nodes"]
    first = dict(zip(nodes, accumulate(nodes.values(), initial=0)))
    edges = [e + torch.tensor([[first[k[0]]], [first[k[2]]]]) for k, e in batch["edges"].items()]
    return {
        "nodes": {"node": sum(nodes.values())},
        "seeds": {"node": count},
        "edges": {("node", "to", "node"): torch.cat(edges, 1)},
    }


class Network(NamedTuple):
    """``forward(*arguments())`` gives the ``size`` rows of logits of the next batch."""

    model: torch.nn.Module
    forward: Callable
    arguments: Callable
    size: int


def network(library, name, graph, is_new=None, device="cpu", dtype=torch.float32):
    """Two layers of ``MODELS[name]`` with ReLU, and a linear head, on dense features."""
    loaded = [_as_one_type(batch) if name in ALONE else batch for batch in GRAPHS[graph]()]
    is_new = len(loaded) > 1 if is_new is None else is_new
    first, loaded = loaded[0], loaded if is_new else loaded[:1]
    size = sum(first["seeds"].values()) or int(first["graph"]["a"].max()) + 1
    encoder = MODELS[name](library, (list(first["nodes"]), list(first["edges"])))
    head = torch.nn.Linear(WIDTH, CLASSES)
    model = torch.nn.ModuleList([encoder, head]).to(device, dtype)
    most_nodes = max(sum(batch["nodes"].values()) for batch in loaded)
    features, inputs = seeded("x", most_nodes, WIDTH, like=head.weight), []
    for batch in loaded:
        batch = batches.with_ids_on(device, batch)
        counts = list(batch["nodes"].values())
        x = dict(zip(batch["nodes"], features[: sum(counts)].split(counts)))
        edges = {kind: index.to(device, copy=True) for kind, index in batch["edges"].items()}
        values = {
            kind: seeded("/".join(kind), index.size(1), EDGE_WIDTH, like=features)
            for kind, index in (edges.items() if name in WITH_EDGE_FEATURES else ())
        }
        inputs.append((batch, x, edges, [values] if values else []))
    upcoming = cycle(inputs)

    def arguments():
        batch, x, edges, values = next(upcoming)
        if is_new:  # Copies, so that our cache has never seen them.
            edges = {kind: index.clone() for kind, index in edges.items()}
        return batch, x, edges, values

    def forward(batch, x, edges, values):
        if name in ALONE:
            return logits(head, {"node": encoder(x["node"], *edges.values())}, batch, size)
        return logits(head, encoder(x, edges, *values), batch, size)

    return Network(model, forward, arguments, size)


def step(contender, name, graph, device, dtype):
    library = ours if contender == "ours" else pyg
    model, forward, arguments, size = network(library, name, graph, None, device, dtype)
    if contender == COMPILED:
        model[0].compile()
    ids = torch.arange(size, device=device)
    return Trial(model, lambda: forward(*arguments()), labels=(ids, ids % CLASSES))


def hetero_linear(contender, rows, num_types, is_sorted, is_new, device, dtype):
    """Forward and backward. With ``is_new``, each call gets another tensor of types."""
    types = torch.randint(num_types, (rows,), generator=torch.Generator().manual_seed(0))
    types = (types.sort()[0] if is_sorted else types).to(device)
    x = seeded("x", rows, WIDTH, like=types.new_empty(0, dtype=dtype)).requires_grad_()
    if contender == DENSE:
        dense = torch.nn.Linear(WIDTH, WIDTH).to(device, dtype)
        return Trial(dense, lambda: dense(x), (x,))
    library = ours if contender == "ours" else pyg
    layer = library.HeteroLinear(WIDTH, WIDTH, num_types, is_sorted).to(device, dtype)
    return Trial(layer, lambda: layer(x, types.clone() if is_new else types), (x,))
