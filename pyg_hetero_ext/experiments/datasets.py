"""Node classification tasks, from PyG's data sets or the synthetic graph."""

import http.client
import zipfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch_geometric import datasets
from torch_geometric.data import HeteroData
from torch_geometric.utils import index_to_mask

from pyg_hetero_ext.experiments.synthetic import synthetic_dblp
from pyg_hetero_ext.experiments.task import Task

_FOLDERS = {"dblp": "DBLP", "imdb": "IMDB", "aifb": "Entities", "mutag": "Entities"}
DATASETS = ("synthetic", "synthetic-large", *_FOLDERS)
ENTITY_EDGES = ("entity", "to", "entity")


def is_dblp(task: Task) -> bool:
    """DBLP, or one of the synthetic graphs that stand in for it."""
    has_schema = set(task.data.node_types) == {"author", "paper", "term", "conference"}
    return has_schema and task.name in ("dblp", "synthetic", "synthetic-large")


def is_entity_graph(task: Task) -> bool:
    """AIFB or MUTAG, whose relations lie in one ``edge_type`` tensor."""
    is_named = task.name in ("aifb", "mutag") and task.data.edge_types == [ENTITY_EDGES]
    return is_named and "edge_type" in task.data[ENTITY_EDGES]


def _paths(*chains: str) -> list[list[tuple[str, str]]]:
    return [list(pairwise(chain.split())) for chain in chains]


METAPATHS = {
    "movie": _paths("movie actor movie", "movie director movie"),
    "author": _paths(
        "author paper author",
        "author paper conference paper author",
        "author paper term paper author",
    ),
}


def load_task(name: str, root: str | Path | None = None) -> Task:
    """``root`` is the PyG data set's root, ``data/<set>`` by default; PyG downloads into it."""
    if name not in DATASETS:
        raise ValueError(f"name must be one of {DATASETS}, got {name!r}")
    folder = str(Path("data", _FOLDERS.get(name, "")) if root is None else root)
    if name in ("aifb", "mutag"):
        return Task(name, _as_entities(_read(datasets.Entities, folder, name)), "entity")
    if name == "imdb":
        return Task(name, _read(datasets.IMDB, folder), "movie", METAPATHS["movie"])
    if name == "dblp":
        data = _read(datasets.DBLP, folder)
    elif name == "synthetic":
        data = synthetic_dblp()
    else:  # The size of ogbn-mag: 2 million nodes and 21 million edges.
        data = synthetic_dblp(1_100_000, 750_000, 150_000, terms_per_paper=11, words=128)
    return Task(name, data, "author", METAPATHS["author"])


def _read(dataset: Any, *args: str) -> Any:
    class Explained(dataset):
        def download(self) -> None:
            try:
                super().download()
            except (OSError, http.client.HTTPException, zipfile.BadZipFile) as error:
                raise FileNotFoundError(
                    f"Could not download {dataset.__name__} ({error}). "
                    f"Put {', '.join(self.raw_file_names)} into {self.raw_dir}"
                ) from error

    return Explained(*args)[0]


def _as_entities(graph: Any) -> HeteroData:
    """One node type, with each edge's relation in ``edge_type``. There is no validation split."""
    data, count = HeteroData(), graph.num_nodes
    y = torch.full((count,), -1)
    y[graph.train_idx], y[graph.test_idx] = graph.train_y, graph.test_y
    data["entity"].update(
        {
            "num_nodes": count,
            "y": y,
            "train_mask": index_to_mask(graph.train_idx, count),
            "val_mask": torch.zeros(count, dtype=torch.bool),
            "test_mask": index_to_mask(graph.test_idx, count),
        }
    )
    data[ENTITY_EDGES].update({"edge_index": graph.edge_index, "edge_type": graph.edge_type})
    return data
