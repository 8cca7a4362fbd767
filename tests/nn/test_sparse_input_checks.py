"""Sparse input that a layer cannot use is an error. torch does not check it on construction."""

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import HeteroData

from pyg_hetero_ext import nn
from tests.helpers import Stack, assert_close, needs

KIND = ("a", "to", "a")
METADATA = (["a"], [KIND])
EDGES = torch.tensor([[0, 1, 2], [1, 2, 5]])
GOOD_POINTER = [0, 1, 2, 3, 3, 3, 3]


def coo(rows, cols):
    return lambda: torch.sparse_coo_tensor(
        torch.tensor([rows, cols]), torch.zeros(3), (6, 6), check_invariants=False
    )


def compressed(layout, pointer, ids=(0, 1, 2)):
    return lambda: torch.sparse_compressed_tensor(
        torch.tensor(pointer),
        torch.tensor(ids),
        torch.zeros(3),
        (6, 6),
        layout=layout,
        check_invariants=False,
    )


POINTERS = {
    "overshoots": [0, 9, 3, 3, 3, 3, 3],
    "falls": [0, 2, 1, 3, 3, 3, 3],
    "too_short": [0, 1, 3],
    "too_long": [0, 1, 2, 2, 2, 2, 2, 2, 3],
    "starts_at_one": [1, 1, 2, 3, 3, 3, 3],
    "ends_early": [0, 1, 2, 2, 2, 2, 2],
    "ends_late": [0, 1, 2, 3, 3, 3, 10**8],
}
LAYOUTS = {"csr": torch.sparse_csr, "csc": torch.sparse_csc}
MALFORMED = {
    "coo_huge_row": coo([0, 1, 10**8], [0, 1, 2]),
    "coo_huge_column": coo([0, 1, 2], [0, 1, 10**8]),
    "coo_row_past_the_end": coo([0, 1, 6], [0, 1, 2]),
    "coo_column_past_the_end": coo([0, 1, 2], [0, 1, 6]),
    "coo_negative_row": coo([-1, 1, 2], [0, 1, 2]),
    **{
        f"{name}_pointer_{fault}": compressed(layout, pointer)
        for name, layout in LAYOUTS.items()
        for fault, pointer in POINTERS.items()
    },
    **{
        f"{name}_huge_index": compressed(layout, GOOD_POINTER, (0, 1, 10**8))
        for name, layout in LAYOUTS.items()
    },
}


def on_dicts(layer):
    return lambda x, edges: layer({"a": x}, {KIND: edges})["a"]


# The matrices are 6 x 6, to serve as features or as adjacency; RGCNConv reads values as relations.
LAYERS = {
    "rgcn": lambda: nn.RGCNConv(6, 4, 1),
    "gat": lambda: nn.GATConv(6, 4),
    "han": lambda: on_dicts(nn.HANConv(6, 4, METADATA)),
    "hetero_rgcn": lambda: on_dicts(nn.HeteroRGCNConv(6, 4, METADATA)),
    "hetero_sage": lambda: on_dicts(nn.HeteroConv({KIND: pyg.SAGEConv(6, 4)})),
    "converted_gat": lambda: on_dicts(nn.to_hetero(Stack(pyg.GATConv(6, 4)), METADATA)),
}


def refused(argument):
    return pytest.raises((ValueError, IndexError), match=rf"\b{argument}(_dict)?\b")


@pytest.mark.parametrize("layer", LAYERS)
def test_well_formed_matrices_are_accepted(layer):
    call, x = LAYERS[layer](), torch.randn(6, 6)
    loops = torch.arange(3).expand(2, 3)
    for make in (
        coo([0, 1, 2], [0, 1, 2]),
        *(compressed(t, GOOD_POINTER) for t in LAYOUTS.values()),
    ):
        assert_close(call(make(), EDGES), call(torch.zeros(6, 6), EDGES), torch.float32)
        # In these layers, the matrix's zeros are edge weights.
        weighted = layer in ("hetero_rgcn", "hetero_sage")
        assert_close(call(x, make()), call(x, loops[:, :0] if weighted else loops), torch.float32)


@pytest.mark.parametrize("fault", MALFORMED)
@pytest.mark.parametrize("layer", LAYERS)
def test_malformed_features_are_named(layer, fault):
    call, x = LAYERS[layer](), MALFORMED[fault]()
    with refused("x"):
        call(x, EDGES)


@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_features_that_need_a_gradient_are_named(fault):
    x = MALFORMED[fault]().requires_grad_()
    with refused("x"):
        nn.RGCNConv(6, 4, 1)(x, EDGES)


@pytest.mark.parametrize("fault", MALFORMED)
def test_the_encoder_names_malformed_features(fault):
    encoder, x = nn.NodeEncoder(HeteroData(a={"x": torch.ones(6, 6)}), 4), MALFORMED[fault]()
    with refused("x"):
        encoder({"a": x})


@pytest.mark.parametrize("fault", MALFORMED)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_malformed_adjacency_is_named(layer, fault):
    call, adjacency = LAYERS[layer](), MALFORMED[fault]()
    with refused("edge_index"):
        call(torch.ones(6, 6), adjacency)


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_plan_of_a_malformed_adjacency_is_refused(fault):
    conv, adjacency = nn.GATConv(6, 4), MALFORMED[fault]()
    with refused("edge_index"):
        conv(torch.ones(6, 6), conv.plan(adjacency))


@needs("torch_sparse")
@pytest.mark.parametrize("fault", ["overshoots", "falls", "starts_at_one", "ends_early"])
def test_a_malformed_sparse_tensor_is_named(fault):
    from torch_sparse import SparseTensor

    pointer, ids = torch.tensor(POINTERS[fault]), torch.arange(3)
    adjacency = SparseTensor(None, pointer, ids, None, (6, 6), is_sorted=True, trust_data=True)
    with refused("edge_index"):
        nn.GATConv(6, 4)(torch.ones(6, 6), adjacency)


@needs("torch_sparse")
@pytest.mark.parametrize("wrapped", [False, True], ids=["alone", "in_hetero_conv"])
@pytest.mark.parametrize("given", ["scalar values", "vector values", "edge_attr"])
def test_gat_refuses_edge_attributes_with_self_loops_on_a_sparse_tensor(given, wrapped):
    from torch_sparse import SparseTensor

    values = {"scalar values": torch.rand(3), "vector values": torch.rand(3, 1)}.get(given)
    adjacency = SparseTensor.from_edge_index(EDGES, values, (6, 6))
    x, edge_attr = torch.randn(6, 6), torch.rand(3, 1) if values is None else None
    for library in (pyg, nn):
        conv = library.GATConv(6, 4, edge_dim=1)
        with pytest.raises(NotImplementedError, match="add_self_loops"):
            if wrapped:
                library.HeteroConv({KIND: conv})({"a": x}, {KIND: adjacency}, {KIND: edge_attr})
            else:
                conv(x, adjacency, edge_attr)
