"""The benchmarks' inputs.

Real data comes from the folder that PYG_HETERO_DATA names. It is converted once into compact
files under PYG_HETERO_CACHE, which alone are enough to run the benchmarks on another machine.
"""

import csv
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch_geometric import datasets
from torch_geometric.data import HeteroData
from torch_geometric.loader import NeighborLoader

from pyg_hetero_ext.experiments import Task
from pyg_hetero_ext.experiments.datasets import METAPATHS

KNOWLEDGE_GRAPHS = ("AIFB", "MUTAG", "WN18RR", "FB15k-237")


class TypedGraph(NamedTuple):
    """Edges are sorted by relation, which is what suits the peers best."""

    edge_index: torch.Tensor
    edge_type: torch.Tensor
    num_nodes: int
    num_relations: int

    def to(self, device):
        moved = [t.to(device, torch.long, copy=True) for t in self[:2]]
        return TypedGraph(*moved, *self[2:])


def _sorted(edge_index, edge_type, num_nodes, num_relations):
    edge_type, order = edge_type.sort(stable=True)
    return TypedGraph(edge_index[:, order].int(), edge_type.short(), num_nodes, num_relations)


def _data_folder():
    if "PYG_HETERO_DATA" not in os.environ:
        raise SystemExit("Set PYG_HETERO_DATA to the folder of data sets; see docs/performance.md")
    return Path(os.environ["PYG_HETERO_DATA"])


def _first_graph(dataset, folder, *args):
    """Works on a copy, because PyG writes beside the raw files. It downloads what is missing."""
    with tempfile.TemporaryDirectory() as root:
        source = _data_folder() / folder
        for file in filter(Path.is_file, source.rglob("*")):
            if "processed" not in file.parts:
                copy = Path(root, file.relative_to(source))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        return dataset(root, *args)[0]


def _convert(name):
    if name in ("AM", "BGS"):
        with (_data_folder() / "relation_sizes" / f"{name}.csv").open() as file:
            return [int(row["End"]) - int(row["Start"]) for row in csv.DictReader(file)]
    if name == "DBLP":
        data = _first_graph(datasets.DBLP, "DBLP")
        data["paper"].x = data["paper"].x.to_sparse()
        data["author"].x = data["author"].x.to_sparse()
        return {kind: store.to_dict() for kind, store in data.node_items() + data.edge_items()}
    if name == "WN18RR":
        data = _first_graph(datasets.WordNet18RR, name)
        index, kind = data.edge_index[:, data.train_mask], data.edge_type[data.train_mask]
        data.edge_index = torch.cat([index, index.flip(0)], 1)
        data.edge_type = torch.cat([kind, kind + kind.max() + 1])
    elif name == "FB15k-237":
        data = _first_graph(datasets.RelLinkPredDataset, "RelLinkPred", name)
    else:
        data = _first_graph(datasets.Entities, "Entities", name)
    relations = int(data.edge_type.max()) + 1
    return tuple(_sorted(data.edge_index, data.edge_type, data.num_nodes, relations))


def cached(name, make):
    """What ``make()`` returns, which is kept in a file after the first call."""
    file = Path(os.environ.get("PYG_HETERO_CACHE", "data/benchmarks"), f"{name}.pt")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(make(), file)
    return torch.load(file, weights_only=True)


def _load(name):
    return cached(name, lambda: _convert(name))


def knowledge_graph(name):
    return TypedGraph(*_load(name))


def relation_sizes(name):
    return (
        _load(name)
        if name in ("AM", "BGS")
        else knowledge_graph(name).edge_type.bincount().tolist()
    )


def dblp(dense=True):
    data = HeteroData(_load("DBLP"))
    for kind in ("paper", "author") if dense else ():
        data[kind].x = data[kind].x.to_dense()
    return Task("dblp", data, "author", METAPATHS["author"])


def dense_dblp(width=None):
    """DBLP with random features that have no zeros, of their own widths or of ``width``."""
    task, generator = dblp(dense=False), torch.Generator().manual_seed(0)
    for kind, x in task.data.x_dict.items():
        task.data[kind].x = torch.randn(len(x), width or x.size(1), generator=generator) / 10
    return task


def _draw(count, size, hubs, generator):
    uniform = torch.rand(size, generator=generator, dtype=torch.float64)
    ranks = (uniform ** (5 if hubs else 1) * count).long()
    return torch.randperm(count, generator=generator)[ranks]


@cache
def synthetic(nodes, edges, relations, hubs=False):
    """With ``hubs``, node and relation frequencies follow power laws."""
    generator = torch.Generator().manual_seed(0)
    src, dst, types = (_draw(count, edges, hubs, generator) for count in (nodes, nodes, relations))
    return _sorted(torch.stack([src, dst]), types, nodes, relations)


def synthetic_schema(node_types, edge_types, nodes, edges, width, density=1, hubs=False):
    generator, data = torch.Generator().manual_seed(0), HeteroData()
    for kind in range(node_types):
        data[f"n{kind}"].x = torch.randn(nodes, width, generator=generator)
        if density < 1:  # A bag of words.
            data[f"n{kind}"].x = (torch.rand(nodes, width, generator=generator) < density).float()
    for at in range(edge_types):
        src = int(torch.randint(node_types, (), generator=generator))
        index = torch.randint(nodes, (2, edges), generator=generator)
        if hubs:
            index = torch.stack([_draw(nodes, edges, True, generator) for _ in range(2)])
        data[f"n{src}", f"r{at}", f"n{at % node_types}"].edge_index = index
    data["n0"].y = torch.randint(4, (nodes,), generator=generator)
    data["n0"].train_mask = torch.arange(nodes) % 2 == 0
    return Task("synthetic", data, "n0")


def sampled_batch():
    """Two hops of five neighbours a relation around 128 nodes; needs pyg-lib or torch_sparse."""
    data = synthetic_schema(4, 10, 30_000, 200_000, 128).data
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On several, pyg-lib's sampler does not repeat.
    torch.manual_seed(0)
    batch = next(iter(NeighborLoader(data, [5, 5], input_nodes="n0", batch_size=128)))
    torch.set_num_threads(threads)
    batch["n0"].train_mask = torch.arange(batch["n0"].num_nodes) < 128
    return Task("batch", batch, "n0")
