"""What is special about a layer's first call must not be replayed for later ones."""

import copy

import pytest
import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn as ours
from tests.helpers import assert_close, random_edges, with_grads

KINDS = [("a", "to", "a"), ("a", "also", "a")]


def features(rows=6, width=4):
    return torch.randn(rows, width, dtype=torch.float64)


def assert_forgets(conv, first, second):
    fresh = copy.deepcopy(conv.double())
    conv(*first)
    assert_close(*[with_grads(each(*second), list(each.parameters())) for each in (conv, fresh)])


@pytest.mark.parametrize("wrapped", [False, True])
def test_edge_attributes_count_after_a_graph_without_edges(wrapped):
    conv = pyg.GATConv if wrapped else ours.GATConv
    conv = conv(4, 3, edge_dim=2, add_self_loops=False)
    calls = [(features(), random_edges(6, 6, count), features(count, 2)) for count in (0, 20)]
    if wrapped:
        conv = ours.HeteroConv({KINDS[0]: conv})
        calls = [({"a": x}, {KINDS[0]: edges}, {KINDS[0]: attr}) for x, edges, attr in calls]
    assert_forgets(conv, *calls)


def test_a_sparse_adjacency_counts_after_an_empty_one():
    matrices = [(torch.rand(6, 6) < share).double().to_sparse() for share in (0, 0.5)]
    assert_forgets(ours.GATConv(4, 3), *[(features(), matrix) for matrix in matrices])


def test_unequal_destinations_are_refused_after_equal_ones():
    conv = ours.HeteroConv({kind: pyg.SAGEConv(4, 3) for kind in KINDS}).double()
    edges = {kind: random_edges(6, 6, 9) for kind in KINDS}
    conv({kind: features() for kind in KINDS}, edges)
    with pytest.raises(ValueError, match="6 and 7 destinations"):
        conv(dict(zip(KINDS, [features(6), features(7)])), edges)


def test_a_parameter_that_was_once_the_input_stays_a_parameter():
    conv, edges = ours.RGCNConv(4, 4, 1), random_edges(4, 4, 9)
    assert_forgets(conv, (conv.root, edges), (torch.nn.Parameter(features(4)), edges))


def test_a_layer_whose_class_is_swapped_runs_the_new_code():
    class Doubled(pyg.SAGEConv):
        def forward(self, x, edge_index):
            return 2 * super().forward(x, edge_index)

    conv = ours.HeteroConv({KINDS[0]: pyg.SAGEConv(4, 3)}).double()
    given = ({"a": features()}, {KINDS[0]: random_edges(6, 6, 9)})
    before = conv(*given)["a"]
    conv.convs[KINDS[0]].__class__ = Doubled
    assert_close(conv(*given)["a"], 2 * before)
