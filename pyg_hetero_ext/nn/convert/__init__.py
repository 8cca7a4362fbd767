"""``to_hetero``: trace a homogeneous model, prune it, and interpret it over types."""

from pyg_hetero_ext.nn.convert.model import HeteroModel, to_hetero
from pyg_hetero_ext.nn.convert.rules import register_rule

__all__ = ["HeteroModel", "register_rule", "to_hetero"]
