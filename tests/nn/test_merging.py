"""``HeteroConv`` merges only outputs that fit each other."""

import pytest
import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn
from tests.helpers import assert_close, assert_same_model, hetero_graph

FIRST, SECOND = ("a", "first", "a"), ("a", "second", "a")
LAYERS = {
    "sage": lambda width: pyg.SAGEConv(6, width),
    "gat": lambda width: pyg.GATConv(6, width),
    "unbatched": lambda width: pyg.TransformerConv(6, width),
}


def graph():
    return hetero_graph(6, (["a"], [FIRST, SECOND]))


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", None])
@pytest.mark.parametrize("widths", [(8, 1), (1, 8), (8, 4)], ids=str)
@pytest.mark.parametrize(
    "names",
    [("sage", "sage"), ("gat", "gat"), ("sage", "gat"), ("sage", "unbatched"), ("unbatched",) * 2],
    ids="-".join,
)
def test_unequal_widths_are_an_error_that_names_both_edge_types(names, widths, aggr):
    convs = {kind: LAYERS[name](width) for kind, name, width in zip((FIRST, SECOND), names, widths)}
    with pytest.raises(ValueError, match=r"(?s)(?=.*first)(?=.*second)"):
        nn.HeteroConv(convs, aggr).double()(*graph())


@pytest.mark.parametrize("aggr", ["sum", "cat"])
def test_unequal_numbers_of_rows_are_an_error_that_names_both_edge_types(aggr):
    class OneRow(torch.nn.Module):
        def forward(self, x, edge_index):
            return x[:1]

    layer = nn.HeteroConv({FIRST: pyg.SAGEConv(6, 6), SECOND: OneRow()}, aggr).double()
    with pytest.raises(ValueError, match=r"(?s)(?=.*first)(?=.*second)"):
        layer(*graph())


def test_unequal_widths_can_be_concatenated():
    layers = [
        library.HeteroConv({FIRST: pyg.SAGEConv(6, 8), SECOND: pyg.SAGEConv(6, 1)}, "cat")
        for library in (nn, pyg)
    ]
    assert_same_model(*layers, *graph())


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "cat", None])
@pytest.mark.parametrize("asked", [[FIRST, SECOND], [FIRST], [SECOND]], ids=["both", "1st", "2nd"])
def test_tuples_that_would_need_merging_are_refused(asked, aggr):
    layer = nn.HeteroConv({kind: pyg.GATConv(6, 4) for kind in (FIRST, SECOND)}, aggr).double()
    with pytest.raises(TypeError, match="tuple"):
        layer(*graph(), return_attention_weights_dict=dict.fromkeys(asked, True))


def test_a_lone_tuple_is_handed_on():
    conv, (x, edges) = pyg.GATConv(6, 4).double(), graph()
    out = nn.HeteroConv({FIRST: conv})(x, edges, return_attention_weights_dict={FIRST: True})
    assert_close(out, {"a": conv(x["a"], edges[FIRST], return_attention_weights=True)})
