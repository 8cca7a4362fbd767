"""In-place edits of what a backward pass reads, and of what it returns."""

import torch

from pyg_hetero_ext import nn as ours
from tests.helpers import assert_close, typed_edges, with_grads


def test_node_ids_may_be_edited_before_the_backward_pass():
    conv, edges = ours.RGCNConv(20, 3, 5, root_weight=False).double(), typed_edges()
    ids = torch.arange(17)
    expected, out = with_grads(conv(ids, *edges), [conv.weight]), conv(ids, *edges)
    ids += 2
    assert_close(with_grads(out, [conv.weight]), expected)
