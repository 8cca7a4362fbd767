"""Edge tensors that share their memory, or that move to other memory."""

import io
import pickle

import pytest
import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn as ours
from tests.helpers import assert_close, random_edges, typed_edges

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


class MovingPickler(pickle.Pickler):
    """Moves each tensor to new memory, as ``torch.multiprocessing`` does with those it sends."""

    def __init__(self, file):
        super().__init__(file)
        self.left = []

    def reducer_override(self, value):
        if isinstance(value, torch.Tensor):
            self.left.append(value.data)
            value.data = value.clone()
        return NotImplemented


def test_sending_a_plan_leaves_no_graph_at_its_old_address():
    conv, x = ours.RGCNConv(4, 3, 5).double(), torch.randn(17, 4, dtype=torch.float64)
    first, second, file = typed_edges(), typed_edges(), io.BytesIO()
    plan, pickler = conv.plan(*first), MovingPickler(file)
    conv(x, plan)
    pickler.dump(plan)
    # The allocator may hand the memory that they left to the next graph.
    left = {tensor.shape: tensor for tensor in pickler.left}
    reused = [left[tensor.shape].copy_(tensor) for tensor in second]
    assert_close(conv(x, *reused), conv(x, *second))
    assert_close([conv(x, plan), conv(x, pickle.loads(file.getvalue()))], [conv(x, *first)] * 2)
