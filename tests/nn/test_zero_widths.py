"""Features without columns, whose products are zero."""

import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn as ours
from pyg_hetero_ext.ops import segment_matmul
from tests.helpers import METADATA, assert_close, hetero_graph, with_grads


def test_a_node_type_without_columns_gives_pygs_result():
    x, edges = hetero_graph({"a": 0, "b": 4, "c": 0})
    convs = {kind: pyg.SAGEConv((-1, -1), 3).double() for kind in METADATA[1]}
    theirs, conv = pyg.HeteroConv(convs), ours.HeteroConv(convs)
    theirs(x, edges)
    torch.use_deterministic_algorithms(True)  # Fresh memory then holds NaN.
    try:
        assert_close(*[with_grads(c(x, edges), list(c.parameters())) for c in (conv, theirs)])
        ptr = torch.tensor([0, 2, 5])
        assert_close(segment_matmul(torch.ones(5, 0), ptr, torch.ones(2, 0, 3)), torch.zeros(5, 3))
    finally:
        torch.use_deterministic_algorithms(False)
