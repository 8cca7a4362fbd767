"""The converters: trace a homogeneous model, prune it, copy it, and emit its code over types."""

from pyg_hetero_ext.nn.convert.bases import to_hetero_with_bases
from pyg_hetero_ext.nn.convert.model import HeteroModel, to_hetero

__all__ = ["HeteroModel", "to_hetero", "to_hetero_with_bases"]
