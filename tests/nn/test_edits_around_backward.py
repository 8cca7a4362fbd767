"""In-place edits of what a backward pass reads, and of what it returns."""

import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn as ours
from tests.helpers import METADATA, assert_close, hetero_graph, typed_edges, with_grads


def test_node_ids_may_be_edited_before_the_backward_pass():
    conv, edges = ours.RGCNConv(20, 3, 5, root_weight=False).double(), typed_edges()
    ids = torch.arange(17)
    expected, out = with_grads(conv(ids, *edges), [conv.weight]), conv(ids, *edges)
    ids += 2
    assert_close(with_grads(out, [conv.weight]), expected)


def test_differentiable_gradients_may_be_edited_in_place(kernel_device):
    convs = {kind: pyg.SAGEConv(6, 3).to(kernel_device, torch.float64) for kind in METADATA[1]}
    given = [{k: t.to(kernel_device) for k, t in each.items()} for each in hetero_graph()]
    results = []
    for conv in (ours.HeteroConv(convs), pyg.HeteroConv(convs)):
        parameters = list(conv.parameters())
        loss = sum(out.square().sum() for out in conv(*given).values())
        grads = torch.autograd.grad(loss, parameters, create_graph=True)
        results.append(with_grads([grad.mul_(0.5) for grad in grads], parameters))
    assert_close(*results)
