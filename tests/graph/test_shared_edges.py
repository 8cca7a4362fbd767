"""Edge tensors that share their memory, or that move to other memory."""

import pytest
import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn as ours
from tests.helpers import assert_close, random_edges

KINDS = [("a", str(number), "a") for number in range(6)]


@pytest.mark.parametrize("planned", [False, True])
def test_one_known_graph_may_serve_many_edge_types(planned):
    convs = {kind: pyg.SAGEConv(4, 3).double() for kind in KINDS}
    conv, x = ours.HeteroConv(convs), {"a": torch.randn(6, 4, dtype=torch.float64)}
    edges = random_edges(6, 6, 30)
    given = ours.Plan(edges) if planned else edges
    conv(x, {KINDS[0]: given})
    expected = pyg.HeteroConv(convs)(x, dict.fromkeys(KINDS, edges))
    assert_close(conv(x, dict.fromkeys(KINDS, given)), expected)


class TwoGraphs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.SAGEConv(4, 4), pyg.SAGEConv(4, 4)

    def forward(self, x, edge_index, other_edge_index):
        return self.second(self.first(x, edge_index), other_edge_index)


def test_views_that_start_at_one_address_are_different_graphs():
    model = ours.to_hetero(TwoGraphs(), (["a"], KINDS[:1])).double()
    x, triples = {"a": torch.randn(6, 4, dtype=torch.float64)}, torch.randint(6, (3, 20))
    views = (triples[:2], triples[::2])
    expected = model(x, *[{KINDS[0]: view.clone()} for view in views])
    assert_close(model(x, *[{KINDS[0]: view} for view in views]), expected)
