"""Contenders for a whole step of a model, each time on a new mini-batch."""

from itertools import cycle

import torch
from torch.utils._pytree import tree_map
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.han_conv import group

from benchmarks import batches
from benchmarks.measure import Trial, seeded
from benchmarks.report import BLOCKS, COMPILED, PLANS, READY
from pyg_hetero_ext import nn as ours

WIDTH, HEADS, LAYERS, CLASSES = 128, 4, 2, 32
RGAT_WIDTH, RGAT_LAYERS = 512, 3


class Homogeneous(torch.nn.Module):
    def __init__(self, make, layers=LAYERS):
        super().__init__()
        self.convs = torch.nn.ModuleList(make() for _ in range(layers))

    def forward(self, x, edge_index):
        for conv in self.convs:
            x = conv(x, edge_index).relu()
        return x


class Stack(Homogeneous):
    """Layers on dicts. ``edges`` is one dict for all of them, or a list with one for each."""

    def forward(self, x, edges):
        edges = edges if isinstance(edges, list) else [edges] * len(self.convs)
        for conv, own in zip(self.convs, edges):
            x = {kind: h.relu() for kind, h in conv(x, own).items()}
        return x


def _sage():
    return pyg.SAGEConv(WIDTH, WIDTH)


def _gat(width=WIDTH):
    return pyg.GATConv((width, width), width // HEADS, HEADS, add_self_loops=False)


def _encoder(library, name, metadata):
    if name == "HAN":
        return Stack(lambda: library.HANConv(WIDTH, WIDTH, metadata, HEADS))
    if name == "R-GAT":
        return Stack(
            lambda: library.HeteroConv({kind: _gat(RGAT_WIDTH) for kind in metadata[1]}),
            RGAT_LAYERS,
        )
    if name == "HeteroConv":
        return Stack(lambda: library.HeteroConv({kind: _sage() for kind in metadata[1]}))
    return library.to_hetero(Homogeneous(_gat if name == "GAT" else _sage), metadata)


def _converted_block(convs, x, kind, rows, edges):
    """One node type's first ``rows``, from the copies that ``to_hetero`` made of one layer."""
    ends = x[kind][:rows]
    outs = [convs["__".join(k)]((x[k[0]], ends), index) for k, index in edges.items()]
    return sum(outs[1:], outs[0])


def _han_block(conv, x, kind, rows, edges):
    """PyG's ``HANConv`` is not bipartite, so its parts are called; ``x`` is projected already."""
    ends, outs = x[kind][:rows], []
    for k, index in edges.items():
        key, pair = "__".join(k), (x[k[0]], ends)
        alpha = tuple((h * a[key]).sum(-1) for h, a in zip(pair, (conv.lin_src, conv.lin_dst)))
        outs.append(conv.propagate(index, x=pair, alpha=alpha).relu())
    return group(outs, conv.q, conv.k_lin)[0]


def _on_blocks(encoder, x, edges, batch):
    """PyG's layers on bipartite blocks, cut with the sampler's counts for each hop."""
    for hops, conv in zip(range(LAYERS, 0, -1), encoder.convs.children()):
        block, out = _converted_block, {}
        if isinstance(conv, pyg.HANConv):
            block = _han_block
            x = {kind: conv.proj[kind](h).unflatten(1, (HEADS, -1)) for kind, h in x.items()}
        for kind, counts in batch["hop_nodes"].items():
            if rows := sum(counts[:hops]):
                incoming = {
                    k: index[:, : sum(batch["hop_edges"][k][:hops])]
                    for k, index in edges.items()
                    if k[2] == kind
                }
                out[kind] = block(conv, x, kind, rows, incoming).relu()
        x = out
    return x


def logits(head, z, batch, size):
    """Of the pairs, the graphs or the seed nodes, whichever the batch has."""
    if "pairs" in batch:
        src, dst = (z[kind][ids] for kind, ids in zip(batches.WRITES[::2], batch["pairs"]))
        return head(src * dst)
    if "graph" in batch:
        return head(sum(pyg.global_mean_pool(z[k], ids, size) for k, ids in batch["graph"].items()))
    (kind,) = batch["seeds"]
    return head(z[kind][:size])


def step(contender, sample, size, name, inference, device, dtype):
    """``name`` is "SAGE" or "GAT" under ``to_hetero``, "HAN", "R-GAT" or "HeteroConv" of SAGE."""
    loaded = [batches.with_ids_on(device, batch) for batch in batches.load(sample, size)]
    first, library = loaded[0], ours if contender.startswith("ours") else pyg
    rows, classes = (2 * size, 2) if "pairs" in first else (size, CLASSES)
    width, layers = (RGAT_WIDTH, RGAT_LAYERS) if name == "R-GAT" else (WIDTH, LAYERS)
    encoder = _encoder(library, name, (list(first["nodes"]), list(first["edges"])))
    head = torch.nn.Linear(width, classes)
    model = torch.nn.ModuleList([encoder, head]).to(device, dtype)
    features = {
        kind: seeded(kind, max(batch["nodes"][kind] for batch in loaded), width, like=head.weight)
        for kind in first["nodes"]
    }
    for batch in loaded if contender == READY else ():
        batch["edges"] = ours.layer_plans(batch["edges"], seeds=batch["seeds"], num_layers=layers)
    upcoming = cycle(loaded)
    call = torch.compile(encoder, dynamic=True) if contender == COMPILED else encoder

    def forward():
        batch = next(upcoming)
        x = {kind: features[kind][:count] for kind, count in batch["nodes"].items()}
        # Copies, so that our cache has never seen them.
        edges = tree_map(lambda index: index.to(device, copy=True), batch["edges"])
        if contender == PLANS:
            edges = ours.layer_plans(edges, seeds=batch["seeds"], num_layers=layers)
        z = _on_blocks(encoder, x, edges, batch) if contender == BLOCKS else call(x, edges)
        return logits(head, z, batch, size)

    ids = torch.arange(rows, device=device)
    return Trial(model, forward, labels=(ids, ids % classes), inference=inference)
