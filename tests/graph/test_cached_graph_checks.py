"""Checks of a cached graph that small graphs and plain tensors do not reach."""

import copy

import pytest
import torch

from pyg_hetero_ext import nn as ours
from pyg_hetero_ext.policy import NUMBA
from tests.helpers import METADATA, assert_close, hetero_graph, typed_edges


@pytest.fixture
def compared_apart(monkeypatch):
    monkeypatch.setattr(NUMBA, "compare_apart_from", 1)


@pytest.mark.parametrize("edited", [0, 1])
def test_an_edit_of_the_edges_or_of_their_types_is_seen(compared_apart, edited):
    conv, x, edges = ours.RGCNConv(6, 3, 5).double(), torch.randn(17, 6).double(), typed_edges()
    conv(x, *edges)
    edges[edited].data.copy_(edges[edited].flip(-1))
    assert_close(conv(x, *edges), conv(x, *copy.deepcopy(edges)))


@pytest.mark.parametrize("edited", METADATA[1])
def test_an_edit_of_one_edge_type_is_seen(compared_apart, edited):
    conv, (x, edges) = ours.HeteroRGCNConv(6, 3, METADATA).double(), hetero_graph()
    conv(x, edges)
    edges[edited].data[0] = 0
    assert_close(conv(x, edges), conv(x, copy.deepcopy(edges)))


def test_a_plan_with_more_relations_than_the_layer_is_refused():
    with pytest.raises(IndexError, match=r"relation 3, outside the range \[0, 2\)"):
        ours.RGCNConv(6, 3, 2)(torch.randn(17, 6), ours.Plan(*typed_edges()))
