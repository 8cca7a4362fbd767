"""An explainer's edge masks, for layers that take dicts of edge types."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_geometric.typing import EdgeType

from pyg_hetero_ext.nn.base import FusedConv
from pyg_hetero_ext.nn.keys import TypeDict, type_keys


class EdgeMasks(TypeDict):
    """Receives an explainer's masks: PyG hands them only to dicts keyed by edge type.

    A mask's holder exists only while it is in use, since PyG counts each as a hop of the model.
    """

    def __init__(self, edge_types: Iterable[EdgeType]) -> None:
        super().__init__(type_keys(edge_types), {})

    def __contains__(self, kind: Any) -> bool:
        return kind in self.key_of

    def __getitem__(self, kind: Any) -> Any:
        if self.key_of[kind] not in self._modules:
            self[kind] = FusedConv(node_dim=0)
        return super().__getitem__(kind)

    def is_active(self) -> bool:
        active = any([holder._explain for holder in self._modules.values()])
        if not active and len(self._modules) > 0:
            self.clear()
        return active

    def scale(self, edge_type: EdgeType, count: int, like: Tensor) -> Tensor | None:
        """The factor of each of this type's ``count`` edges, if it has a mask."""
        holder = self._modules.get(self.key_of[edge_type])
        if holder is None or not holder._explain:
            return None
        return holder.explain_message(like.new_ones(count), None)

    def tie(self, outputs: Any, inputs: Any) -> Any:
        """While explaining, gives every mask and input a gradient, if only one of zeros.

        ``GNNExplainer`` refuses a type that cannot reach the explained output.
        """
        if not (self._modules and self.is_active()):
            return outputs
        tensors = [holder._edge_mask for holder in self.values()] + tree_leaves(inputs)
        zero = sum(t[:0].sum() for t in tensors if isinstance(t, Tensor) and t.requires_grad)
        return tree_map_only(Tensor, lambda t: t + zero if t.is_floating_point() else t, outputs)

    def __repr__(self) -> str:
        return "EdgeMasks()"
