"""The first layer of a heterogeneous model: every node type to one width."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import Embedding, Module
from torch_geometric.data import HeteroData
from torch_geometric.nn import Linear
from torch_geometric.nn.inits import reset
from torch_geometric.typing import NodeType

from pyg_hetero_ext.checks import check_index, check_positive, check_ranges, check_shape
from pyg_hetero_ext.nn.keys import TypeDict, type_keys
from pyg_hetero_ext.nn.linear import apply_linear


class NodeEncoder(Module):
    """A linear map for each node type with features, and an embedding for each without.

    Args:
        data: the full graph; only its node types, widths and node counts are read.
        channels: the output width.
    """

    def __init__(self, data: HeteroData, channels: int) -> None:
        super().__init__()
        if not isinstance(data, HeteroData):
            raise TypeError(f"data must be a HeteroData, got {type(data).__name__}")
        check_positive("channels", channels)
        self.channels = channels
        self.num_nodes = {kind: store.num_nodes for kind, store in data.node_items()}
        linears, embeddings = {}, {}
        for kind, store in data.node_items():
            if "x" in store:
                check_shape(f"data[{kind!r}].x", store.x, "nodes", "features")
                linears[kind] = Linear(store.x.size(1), channels)
            elif store.num_nodes is None:
                raise ValueError(f"data[{kind!r}] has neither x nor num_nodes")
            else:
                embeddings[kind] = Embedding(store.num_nodes, channels)
        keys = type_keys(data.node_types)
        self.lins, self.embeddings = TypeDict(keys, linears), TypeDict(keys, embeddings)

    def reset_parameters(self) -> None:
        reset(self.lins)
        reset(self.embeddings)

    def forward(
        self,
        x_dict: Mapping[NodeType, Tensor],
        n_id_dict: Mapping[NodeType, Tensor] | None = None,
    ) -> dict[NodeType, Tensor]:
        """Returns [nodes, channels] by node type.

        Args:
            x_dict: features by node type.
            n_id_dict: for a mini-batch, each node's id in the full graph (``batch.n_id_dict``).
        """
        out = {}
        for kind, count in self.num_nodes.items():
            if kind in self.embeddings:
                if n_id_dict is None:
                    out[kind] = self.embeddings[kind].weight.clone()
                elif kind in n_id_dict:
                    out[kind] = self._look_up(kind, n_id_dict[kind])
            elif kind in x_dict:
                out[kind] = apply_linear(self.lins[kind], ("x_dict", kind), x_dict[kind])
                if n_id_dict is None and len(self.embeddings) > 0 and out[kind].size(0) != count:
                    raise ValueError(
                        f"x_dict[{kind!r}] has {out[kind].size(0)} of the graph's {count} nodes: "
                        "pass n_id_dict, so that the right embeddings are picked"
                    )
        return out

    def _look_up(self, kind: NodeType, ids: Tensor) -> Tensor:
        name, embedding = ("n_id_dict", kind), self.embeddings[kind]
        check_index(name, ids, embedding.weight.device)
        check_shape(name, ids, "nodes")
        check_ranges([(name, "node id", ids, embedding.num_embeddings)])
        return embedding(ids.long())
