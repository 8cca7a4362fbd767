"""Budgets for what a step asks of the host on a GPU; ``benchmarks/counting.py`` counts it."""

import importlib.util
import sys
from functools import partial

import pytest
import torch
from torch_geometric import nn as pyg

from benchmarks import graphs
from benchmarks.counting import count
from benchmarks.host import model_step, rgcn_step, segment_step
from pyg_hetero_ext import nn as ours

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")

# Python calls include torch's own, and so are pinned for the versions that they were counted on.
PINNED = torch.__version__.startswith("2.13") and sys.version_info >= (3, 11)


def schema(node_types=3, edge_types=9):
    return graphs.synthetic_schema(node_types, edge_types, 100, 300, 16)


def typed(relations=8):
    return graphs.synthetic(300, 6000, relations, hubs=True)


STEPS = {
    **{name: partial(model_step, schema(), name, ours) for name in ("HAN", "GAT", "SAGE")},
    "RGCNConv": partial(rgcn_step, typed(), ours),
}
# Calls and Python calls.
BUDGETS = {
    ("HAN", "known"): (183, 285),
    ("HAN", "Plan"): (181, 282),
    ("HAN", "new"): (321, 741),
    ("GAT", "known"): (84, 241),
    ("GAT", "Plan"): (82, 238),
    ("GAT", "new"): (159, 658),
    ("SAGE", "known"): (80, 245),
    ("SAGE", "Plan"): (78, 242),
    ("SAGE", "new"): (142, 743),
    ("RGCNConv", "known"): (29, 89),
    ("RGCNConv", "Plan"): (26, 86),
    ("RGCNConv", "new"): (67, 315),
}


@pytest.mark.parametrize(("name", "graph"), BUDGETS)
def test_budgets(name, graph):
    found, (calls, python) = STEPS[name](graph), BUDGETS[name, graph]
    assert found.calls <= calls
    assert found.python <= python or not PINNED
    assert found.waits == (graph != "Plan")
    assert found.uploads == 0 or graph == "new"


@pytest.mark.parametrize("name", ["HAN", "GAT", "SAGE"])
def test_a_new_batch_with_a_workers_plans_neither_waits_nor_sorts_its_edges(name):
    planned, plain = {}, {}
    assert STEPS[name]("AddLayerPlans", planned).waits == 0
    assert STEPS[name]("new", plain).waits == 1
    assert planned["launches"]["_make_keys"] == 0 < plain["launches"]["_make_keys"]
    # The only sorts left order the entries of the operators' own matrices.
    assert planned["operators"]["sort"] == planned["launches"]["_list_rows"]


def test_segment_matmul_budget():
    found = segment_step([700, 0, 30])
    assert (found.calls, found.nodes, found.waits, found.uploads) == (8, 1, 0, 0)
    assert found.python <= 61 or not PINNED


@pytest.mark.parametrize("graph", ["known", "new"])
@pytest.mark.parametrize("name", ["HAN", "GAT", "SAGE"])
def test_launches_do_not_grow_with_the_types(name, graph):
    few, many = (model_step(schema(*types), name, ours, graph) for types in ((4, 16), (20, 80)))
    assert many.launches <= few.launches


@pytest.mark.parametrize("graph", ["known", "new"])
def test_nothing_grows_with_the_relations_of_an_rgcn(graph):
    few, many = (rgcn_step(typed(relations), ours, graph) for relations in (4, 400))
    assert all(more <= less for less, more in zip(few, many))
    assert many.nodes == 1


def layer_counts(make, task):
    conv, x, edges = make(task.data.metadata()), task.data.x_dict, task.data.edge_index_dict
    return count(lambda: conv(x, edges)[task.target], conv.parameters)


def hetero_conv(make):
    return lambda metadata: ours.HeteroConv({kind: make() for kind in metadata[1]})


@pytest.mark.parametrize(
    ("make", "nodes"),
    [
        (hetero_conv(partial(pyg.SAGEConv, 16, 16)), 1),
        (hetero_conv(partial(pyg.GATConv, (16, 16), 8, 2, add_self_loops=False)), 1),
        (hetero_conv(partial(pyg.GATv2Conv, 16, 8, 2, add_self_loops=False)), 1),
        (hetero_conv(partial(pyg.TransformerConv, 16, 8, 2)), 1),
        (partial(ours.HeteroRGCNConv, 16, 16), 1),
        (partial(ours.HANConv, 16, 16, heads=2), 4),
    ],
    ids=["SAGE", "GAT", "GATv2", "transformer", "R-GCN", "HAN"],
)
def test_a_layers_calls_and_nodes_do_not_grow_with_the_types(make, nodes):
    few, many = (layer_counts(make, schema(*types)) for types in ((4, 16), (10, 80)))
    assert many.calls <= few.calls
    assert many.nodes == few.nodes <= nodes


def test_the_count_sees_each_kind_of_wait():
    x = torch.ones(4, requires_grad=True)

    def forward():
        x.sum().item(), x.tolist(), torch.equal(x, x), x.long().bincount(), torch.tensor([1])
        return x.detach()[x > 0] * x

    assert count(forward, lambda: [x]).waits == 6
