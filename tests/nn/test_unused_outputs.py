"""Gradients when the loss reads only some of a layer's outputs."""

import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn as ours
from tests.helpers import METADATA, assert_close, hetero_graph, leaves, loss_of


def twins(make):
    convs = {kind: make().double() for kind in METADATA[1]}
    return ours.HeteroConv(convs), pyg.HeteroConv(convs)


def test_an_output_of_frozen_layers_needs_no_gradient():
    models, graph = twins(lambda: pyg.SAGEConv(6, 3)), hetero_graph()
    models[0].convs["b", "to", "c"].requires_grad_(False)
    for model in models:
        needs = {kind: out.requires_grad for kind, out in model(*graph).items()}
        assert needs == {"a": True, "b": True, "c": False}


def test_a_gradient_penalty_gives_other_relations_no_gradient():
    x, edges = leaves(hetero_graph(), torch.float64)
    results = []
    for model in twins(lambda: pyg.SAGEConv(6, 3)):
        loss = model(x, edges)["c"].sin().sum()
        (first,) = torch.autograd.grad(loss, x["b"], create_graph=True)
        parameters = list(model.parameters())
        results.append(torch.autograd.grad(first.square().sum(), parameters, allow_unused=True))
    assert_close(*results)


def test_edge_attributes_of_the_last_relation_alone_get_their_gradient():
    x, edges = hetero_graph()
    attributes = leaves({kind: torch.randn(25, 2) for kind in edges}, torch.float64)
    results = []
    for model in twins(lambda: pyg.GATConv(6, 3, 2, edge_dim=2, add_self_loops=False)):
        loss = loss_of(model(x, edges, edge_attr_dict=attributes)["c"])
        inputs = [*attributes.values(), *model.parameters()]
        results.append(torch.autograd.grad(loss, inputs, allow_unused=True))
    assert_close(*results)
