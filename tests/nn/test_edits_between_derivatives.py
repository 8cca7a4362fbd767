"""Derivatives belong to the edges that the forward pass saw, whatever is written there later."""

import pytest
import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn
from tests.helpers import Stack, assert_close, hetero_graph, loss_of

KINDS = [("a", "x", "a"), ("a", "y", "a")]
METADATA = (["a"], KINDS)


class OnFirstRelation(Stack):
    def forward(self, x, edges):
        return self.conv(x["a"], edges[KINDS[0]])


MODELS = {
    "gat": lambda library: OnFirstRelation(library.GATConv(6, 2, 2)),
    "gat_no_loops": lambda library: OnFirstRelation(library.GATConv(6, 2, add_self_loops=False)),
    "han": lambda library: library.HANConv(6, 4, METADATA, 2),
    "hetero_gat": lambda library: library.HeteroConv({k: pyg.GATConv(6, 2, 2) for k in KINDS}),
    "converted_gat": lambda library: library.to_hetero(Stack(pyg.GATConv(6, 2, 2)), METADATA),
    "converted_sage": lambda library: library.to_hetero(Stack(pyg.SAGEConv(6, 4)), METADATA),
}


@pytest.mark.parametrize("tracked", [True, False], ids=["in_place", "through_data"])
@pytest.mark.parametrize("moment", ["before_the_first", "before_the_second"])
@pytest.mark.parametrize("name", MODELS)
def test_editing_the_edges_changes_no_derivative(name, moment, tracked):
    ours, theirs = (MODELS[name](library).double() for library in (nn, pyg))
    ours.load_state_dict(theirs.state_dict())
    x, edges = hetero_graph(6, METADATA)
    x["a"].requires_grad_()

    def edit(now):
        for edge_index in edges.values() if now else ():
            (edge_index if tracked else edge_index.data)[0] = edge_index[0].roll(1)

    def derivatives(model, moment):
        loss = loss_of(model(x, edges)).square()
        edit(moment == "before_the_first")
        (first,) = torch.autograd.grad(loss, x["a"], create_graph=True)
        edit(moment == "before_the_second")
        return first, torch.autograd.grad(loss_of(first), [x["a"], *model.parameters()])

    expected = derivatives(theirs, None)
    assert_close(derivatives(ours, moment), expected)
