"""PyG transforms."""

from pyg_hetero_ext.transforms.layer_plans import AddLayerPlans
from pyg_hetero_ext.transforms.metapaths import AddNamedMetaPaths
from pyg_hetero_ext.transforms.relational_norm import RelationalNorm

__all__ = ["AddLayerPlans", "AddNamedMetaPaths", "RelationalNorm"]
