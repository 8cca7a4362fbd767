"""Layers and converters. Names that PyG also has are drop-ins for PyG's."""

from pyg_hetero_ext.engine.terms import AttentionTerm, LinearTerm
from pyg_hetero_ext.graph.hops import layer_plans
from pyg_hetero_ext.graph.plan import Plan
from pyg_hetero_ext.nn import gin_rule  # noqa: F401
from pyg_hetero_ext.nn.convert import HeteroModel, to_hetero, to_hetero_with_bases
from pyg_hetero_ext.nn.fast_rgcn_conv import FastRGCNConv
from pyg_hetero_ext.nn.gat_conv import GATConv
from pyg_hetero_ext.nn.gatv2_conv import GATv2Conv
from pyg_hetero_ext.nn.gcn_conv import GCNConv
from pyg_hetero_ext.nn.graph_conv import GraphConv
from pyg_hetero_ext.nn.han_conv import AttentionWeights, HANConv
from pyg_hetero_ext.nn.hetero_conv import HeteroConv
from pyg_hetero_ext.nn.hetero_linear import HeteroDictLinear, HeteroLinear
from pyg_hetero_ext.nn.hetero_rgcn_conv import HeteroRGCNConv
from pyg_hetero_ext.nn.hgt_conv import HGTConv
from pyg_hetero_ext.nn.message_passing import MessagePassing
from pyg_hetero_ext.nn.node_encoder import NodeEncoder
from pyg_hetero_ext.nn.rgcn_conv import RGCNConv
from pyg_hetero_ext.nn.rules import register_rule
from pyg_hetero_ext.nn.sage_conv import SAGEConv
from pyg_hetero_ext.nn.schema import layer_targets
from pyg_hetero_ext.nn.semantic_attention import SemanticAttention
from pyg_hetero_ext.nn.transformer_conv import TransformerConv

__all__ = [
    "AttentionTerm",
    "AttentionWeights",
    "FastRGCNConv",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GraphConv",
    "HANConv",
    "HGTConv",
    "HeteroConv",
    "HeteroDictLinear",
    "HeteroLinear",
    "HeteroModel",
    "HeteroRGCNConv",
    "LinearTerm",
    "MessagePassing",
    "NodeEncoder",
    "Plan",
    "RGCNConv",
    "SAGEConv",
    "SemanticAttention",
    "TransformerConv",
    "layer_plans",
    "layer_targets",
    "register_rule",
    "to_hetero",
    "to_hetero_with_bases",
]
