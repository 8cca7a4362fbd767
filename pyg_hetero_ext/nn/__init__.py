"""Layers and converters. Names that PyG also has are drop-ins for PyG's."""

from pyg_hetero_ext.engine.terms import AttentionTerm, LinearTerm
from pyg_hetero_ext.graph.hops import layer_plans
from pyg_hetero_ext.graph.plan import Plan
from pyg_hetero_ext.nn import pyg_rules  # noqa: F401
from pyg_hetero_ext.nn.convert import HeteroModel, to_hetero
from pyg_hetero_ext.nn.fast_rgcn_conv import FastRGCNConv
from pyg_hetero_ext.nn.gat_conv import GATConv
from pyg_hetero_ext.nn.han_conv import AttentionWeights, HANConv
from pyg_hetero_ext.nn.hetero_conv import HeteroConv
from pyg_hetero_ext.nn.hetero_rgcn_conv import HeteroRGCNConv
from pyg_hetero_ext.nn.node_encoder import NodeEncoder
from pyg_hetero_ext.nn.rgcn_conv import RGCNConv
from pyg_hetero_ext.nn.rules import register_rule
from pyg_hetero_ext.nn.schema import layer_targets
from pyg_hetero_ext.nn.semantic_attention import SemanticAttention

__all__ = [
    "AttentionTerm",
    "AttentionWeights",
    "FastRGCNConv",
    "GATConv",
    "HANConv",
    "HeteroConv",
    "HeteroModel",
    "HeteroRGCNConv",
    "LinearTerm",
    "NodeEncoder",
    "Plan",
    "RGCNConv",
    "SemanticAttention",
    "layer_plans",
    "layer_targets",
    "register_rule",
    "to_hetero",
]
