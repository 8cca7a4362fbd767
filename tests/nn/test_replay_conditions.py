"""What must stay the same for a layer's recorded calls to serve again."""

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn as ours
from tests.helpers import METADATA, assert_close, hetero_graph, leaves, random_edges, typed_edges


def sage_twins():
    convs = {kind: pyg.SAGEConv(6, 3).double() for kind in METADATA[1]}
    return ours.HeteroConv(convs), pyg.HeteroConv(convs)


def test_autocast_may_be_switched_between_calls():
    conv, given = ours.RGCNConv(6, 3, 5), (torch.randn(17, 6), *typed_edges())
    for enabled in (False, True, False, True):
        with torch.autocast("cpu", enabled=enabled):
            assert conv(*given).dtype == (torch.bfloat16 if enabled else torch.float32)


@pytest.mark.parametrize("hooked", ["input", "parameter"])
def test_a_later_gradient_hook_is_not_called_without_a_gradient(hooked):
    conv, (x, edges), seen = sage_twins()[0], leaves(hetero_graph(), torch.float64), []
    conv(x, edges)
    tensor = x["a"] if hooked == "input" else conv.convs["a", "to", "b"].lin_l.weight
    tensor.register_hook(seen.append)
    conv(x, edges)["c"].sum().backward()
    assert seen == []
    conv(x, edges)["b"].sum().backward()
    assert_close(seen, [tensor.grad])


def test_a_plans_recorded_size_is_checked_after_a_plan_without_one():
    conv, x, edges = ours.GATConv(6, 3), torch.randn(9, 6), random_edges(5, 5, 12)
    conv(x, ours.Plan(edges))
    with pytest.raises(ValueError, match="has 5 source nodes, but the features have 9"):
        conv(x, ours.Plan(EdgeIndex(edges, sparse_size=(5, 5))))


def test_a_plans_edge_types_count_after_a_plan_without_them():
    conv, x = ours.RGCNConv(6, 3, 5).double(), torch.randn(17, 6).double()
    edges, types = typed_edges()
    conv(x, ours.Plan(edges), types)
    others = types.flip(0)
    assert_close(conv(x, ours.Plan(edges, others), types), conv(x, edges, others))


def test_parameters_whose_data_get_another_shape_give_that_width():
    (conv, reference), graph = sage_twins(), hetero_graph()
    conv(*graph)
    for parameter in conv.parameters():
        parameter.data = torch.cat([parameter.data, -parameter.data])
    assert_close(conv(*graph), reference(*graph))


def test_node_ids_are_looked_up_in_every_call():
    conv, edges = ours.RGCNConv(20, 3, 5, root_weight=False).double(), typed_edges()
    for _ in range(2):
        ids = torch.randperm(20)[:17]
        assert_close(conv(ids, *edges), conv(torch.eye(20).double()[ids], *edges))


def test_hans_elu_follows_its_alpha():
    graph, conv = hetero_graph(), ours.HANConv(6, 4, METADATA, act="elu").double()
    conv(*graph)
    conv.act.alpha = 3.0
    assert_close(conv(*graph), conv(*graph, return_semantic_attention_weights=True)[0])
