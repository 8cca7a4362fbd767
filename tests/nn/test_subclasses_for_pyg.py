"""A subclass written for PyG's layer gives PyG's result after only its base class is changed."""

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.utils import scatter, softmax

from pyg_hetero_ext import nn
from tests.helpers import (
    METADATA,
    SIZES,
    assert_close,
    assert_same_model,
    hetero_graph,
    random_edges,
    typed_edges,
)


def both(name, methods):
    """``methods`` on top of our layer and of PyG's."""
    # PyG's generated propagate could be that of an earlier class.
    plain = {"propagate": pyg.MessagePassing.propagate, "_set_jittable_templates": lambda _: None}
    bases = (getattr(nn, name), type(name, (getattr(pyg, name),), plain))
    return [type(methods.__name__, (methods, base), {}) for base in bases]


def on_four_nodes(layer, weight):
    """Node 0 hears 1 and 3 under one relation, and 10 under the other."""
    conv = layer(1, 1, 2, root_weight=False, bias=False)
    torch.nn.init.constant_(conv.weight, weight)
    x, edge_index = torch.tensor([[0.0], [1], [3], [10]]), torch.tensor([[1, 2, 3], [0, 0, 0]])
    return conv(x, edge_index, torch.tensor([0, 0, 1])).view(-1).tolist()


class AppliesTheWeight:
    def message(self, x_j, edge_type):
        return torch.einsum("ei,eio->eo", x_j, self.weight[edge_type])


class OwnForward:
    def forward(self, x, edge_index, edge_type):
        return self.propagate(edge_index, x=x, edge_type=edge_type)


class SquaresTheMessage:
    def message(self, x_j, edge_type, edge_index_j):
        return super().message(x_j, edge_type, edge_index_j).square()


class SquaresTheTotal:
    def aggregate(self, inputs, edge_type, index, dim_size=None):
        return super().aggregate(inputs, edge_type, index, dim_size).square()


class SumsOverAllRelations:
    def aggregate(self, inputs, index, dim_size=None):
        return scatter(inputs, index, 0, dim_size)


class AddsOne:
    def update(self, inputs):
        return inputs + 1


class CentresItsMessages:
    def message(self, x_j):
        return x_j - x_j.sum(0) / max(len(x_j), 1)


class ScalesByNodeId:
    def message(self, x_j, index):
        return x_j * (index[:, None] + 1)


class AttendsWithinARelation:
    def message(self, x_j, x_i, index, size_i):
        return x_j * softmax((x_i * x_j).sum(1, keepdim=True), index, num_nodes=size_i)


class CountsItsNodes:
    def aggregate(self, inputs, index, dim_size=None):
        return scatter(inputs, index, 0, dim_size) / dim_size


class MixesInTheInput:
    def update(self, inputs, x):
        return inputs + x.sin()


class KeepsPygsSignature:
    def message(self, x_j, edge_type_ptr):
        return super().message(x_j, edge_type_ptr).cos()


def test_fast_rgcn_is_a_subclass_of_its_own():
    assert nn.FastRGCNConv is not nn.RGCNConv and issubclass(nn.FastRGCNConv, nn.RGCNConv)
    assert repr(nn.FastRGCNConv(3, 4, 2)) == "FastRGCNConv(3, 4, num_relations=2)"


@pytest.mark.parametrize(
    ("name", "methods", "weight", "expected"),
    [
        ("FastRGCNConv", AppliesTheWeight, 2, [24, 0, 0, 0]),
        ("FastRGCNConv", OwnForward, 1, [12, 0, 0, 0]),
        ("FastRGCNConv", SquaresTheMessage, 2, [(4 + 36) / 2 + 400, 0, 0, 0]),
        ("FastRGCNConv", SquaresTheTotal, 2, [24**2, 0, 0, 0]),
        ("FastRGCNConv", SumsOverAllRelations, 2, [28, 0, 0, 0]),
        ("FastRGCNConv", AddsOne, 2, [25, 1, 1, 1]),
        ("RGCNConv", AddsOne, 2, [28, 4, 4, 4]),
        ("RGCNConv", CentresItsMessages, 2, [0, 0, 0, 0]),
        ("RGCNConv", CountsItsNodes, 2, [7, 0, 0, 0]),
    ],
)
def test_rgcn_subclasses_on_four_nodes(name, methods, weight, expected):
    assert [on_four_nodes(layer, weight) for layer in both(name, methods)] == [expected] * 2


OPTIONS = [{}, {"aggr": "sum"}, {"num_bases": 2}, {"num_blocks": 2}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("name", "methods"),
    [
        *(
            ("FastRGCNConv", methods)
            for methods in (OwnForward, SquaresTheMessage, SquaresTheTotal, AddsOne)
        ),
        *(
            ("RGCNConv", methods)
            for methods in (
                AddsOne,
                CentresItsMessages,
                ScalesByNodeId,
                AttendsWithinARelation,
                CountsItsNodes,
                MixesInTheInput,
                KeepsPygsSignature,
            )
        ),
    ],
)
def test_rgcn_subclasses_equal_pyg(name, methods, options):
    layers = [layer(6, 4, 5, **options) for layer in both(name, methods)]
    assert_same_model(*layers, torch.randn(17, 6), *typed_edges())


@pytest.mark.parametrize("x", [None, (torch.eye(17, 6), torch.eye(9, 6))], ids=["ids", "pair"])
@pytest.mark.parametrize(
    ("name", "methods"),
    [("FastRGCNConv", SquaresTheMessage), ("RGCNConv", AddsOne), ("RGCNConv", ScalesByNodeId)],
)
def test_featureless_and_bipartite_rgcn_subclasses_equal_pyg(name, methods, x):
    layers = [layer(17 if x is None else 6, 4, 5) for layer in both(name, methods)]
    assert_same_model(*layers, x, *typed_edges(num_dst=9))


class WeighsEachEdgeType:
    """Relies on the edge types' messages being asked for in turn."""

    def forward(self, x_dict, edge_index_dict, edge_weight_dict):
        self.waiting = [edge_weight_dict[kind] for kind in edge_index_dict]
        return super().forward(x_dict, edge_index_dict)

    def message(self, x_j, alpha_i, alpha_j, index, ptr, size_i):
        out = super().message(x_j, alpha_i, alpha_j, index, ptr, size_i)
        return out * self.waiting.pop(0)[:, None]


class RecordsItsCalls:
    def propagate(self, edge_index, size=None, **kwargs):
        self.calls.append([edge_index, kwargs["x"], kwargs["alpha"]])
        return super().propagate(edge_index, size, **kwargs)


class CentresEachEdgeType:
    def update(self, inputs):
        return inputs - inputs.mean(0)


def reordered_graph():
    """The edge types are not in the metadata's order; one is absent and one is empty."""
    kinds = [METADATA[1][at] for at in (3, 0, 4, 1)]
    edges = {
        kind: random_edges(SIZES[kind[0]], SIZES[kind[2]], count)
        for kind, count in zip(kinds, (20, 30, 0, 20))
    }
    return hetero_graph()[0], edges


def test_a_han_subclass_applies_each_types_edge_weights():
    x, edges = reordered_graph()
    weights = {kind: torch.rand(edge_index.size(1)) for kind, edge_index in edges.items()}
    layers = [layer(6, 4, METADATA, 2) for layer in both("HANConv", WeighsEachEdgeType)]
    assert_same_model(*layers, x, edges, weights)


def test_a_han_subclass_sees_statistics_of_one_edge_type():
    layers = [layer(6, 4, METADATA, 2) for layer in both("HANConv", CentresEachEdgeType)]
    assert_same_model(*layers, *reordered_graph())


def test_a_han_subclass_gets_one_propagate_for_each_edge_type_in_the_order_given():
    x, edges = reordered_graph()
    ours, theirs = (layer(6, 4, METADATA, 2).double() for layer in both("HANConv", RecordsItsCalls))
    ours.load_state_dict(theirs.state_dict())
    for layer in (ours, theirs):
        layer.calls = []
        layer(x, edges)
    assert [call[0].tolist() for call in ours.calls] == [t.tolist() for t in edges.values()]
    assert_close(ours.calls, theirs.calls)
