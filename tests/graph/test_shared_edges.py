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
