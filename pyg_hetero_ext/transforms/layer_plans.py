"""``layer_plans`` as a loader's transform, so that its workers check and sort the edges."""

from typing import Any

from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import BaseTransform

from pyg_hetero_ext.checks import check_positive
from pyg_hetero_ext.graph.hops import layer_plans

# Where PyG's link loaders put the nodes of the triplets that are scored.
_TRIPLETS = ("src_index", "dst_pos_index", "dst_neg_index")


class AddLayerPlans(BaseTransform):
    """Sets ``batch.plans`` to the ``layer_plans`` of a sampled batch.

    The seeds are the first ``batch_size`` nodes, or those of the links to be scored.
    """

    def __init__(self, num_layers: int) -> None:
        check_positive("num_layers", num_layers)
        self.num_layers = num_layers

    def forward(self, data: Data | HeteroData) -> Data | HeteroData:
        if isinstance(data, HeteroData):
            seeds = _seeds(data.node_items(), data.edge_items())
            data.plans = layer_plans(data.edge_index_dict, seeds, self.num_layers)
        else:
            count = _seeds([(None, data)], [((None,) * 3, data)])[None]
            data.plans = layer_plans(data.edge_index, count, self.num_layers, data.get("edge_type"))
        return data

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_layers})"


def _seeds(node_items: list[tuple[Any, Any]], edge_items: list[tuple[Any, Any]]) -> dict[Any, int]:
    seeds = {kind: store["batch_size"] for kind, store in node_items if "batch_size" in store}
    scored = [
        (kind, store[name]) for kind, store in node_items for name in _TRIPLETS if name in store
    ]
    for (src, _, dst), store in edge_items:
        if "edge_label_index" in store and "input_id" in store:
            scored += zip((src, dst), store["edge_label_index"])
    for kind, ids in scored:
        seeds[kind] = max(seeds.get(kind, 0), int(ids.max()) + 1 if ids.numel() else 0)
    if not seeds:
        raise ValueError(
            "AddLayerPlans finds no seeds: it is a transform for the batches of PyG's node and "
            "link loaders. For other graphs, call layer_plans"
        )
    return seeds
