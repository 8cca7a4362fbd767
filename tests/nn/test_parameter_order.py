"""An optimiser's saved state is positional, so every drop-in lists its parameters as PyG does."""

import copy

import pytest
import torch
from torch.nn import BatchNorm1d, Linear, Module, ModuleDict, ModuleList, Parameter, Sequential
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn
from tests.helpers import METADATA, assert_close, hetero_graph

SHUFFLED = (METADATA[0][::-1], METADATA[1][::-1])


def assert_same_order(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        *(
            (name, (6, 4, 3), options)
            for name in ("RGCNConv", "FastRGCNConv")
            for options in ({}, {"num_bases": 2}, {"num_blocks": 2}, {"root_weight": False})
        ),
        ("RGCNConv", (6, 4, 3), {"aggr": pyg.SoftmaxAggregation(learn=True)}),
        ("GATConv", (6, 4, 2), {}),
        ("GATConv", (6, 4, 2), {"edge_dim": 3, "residual": True}),
        ("GATConv", ((-1, -1), 4, 2), {"edge_dim": 3, "residual": True}),
        ("HANConv", (6, 4, METADATA, 2), {}),
        ("HANConv", (-1, 4, SHUFFLED, 2), {}),
        ("HANConv", ({"b": 3, "c": 4, "a": 5}, 4, METADATA), {}),
        ("HeteroConv", ({kind: pyg.SAGEConv(6, 4) for kind in SHUFFLED[1]},), {}),
    ],
)
def test_layers_list_their_parameters_as_pyg_does(name, args, options):
    assert_same_order(*(getattr(library, name)(*args, **options) for library in (nn, pyg)))


def sage():
    return pyg.SAGEConv(6, 6)


class Reversed(Module):
    def __init__(self):
        super().__init__()
        self.head, self.norm, self.second, self.first = Linear(6, 2), BatchNorm1d(6), sage(), sage()

    def forward(self, x, edge_index):
        return self.head(self.second(self.norm(self.first(x, edge_index)), edge_index))


class Nested(Module):
    """The containers are called out of order, interleaved, and only in part."""

    def __init__(self):
        super().__init__()
        self.head = Sequential(Linear(6, 6), Sequential(BatchNorm1d(6), Linear(6, 2)))
        self.parts = ModuleDict({"z": ModuleList([Linear(6, 6), Linear(6, 6)]), "y": sage()})
        self.convs = ModuleList([sage(), sage(), sage()])

    def forward(self, x, edge_index):
        x = self.parts["y"](self.convs[2](x, edge_index), edge_index)
        return self.head(self.convs[0](self.parts["z"][1](x), edge_index))


class Uncalled(Reversed):
    def __init__(self):
        super().__init__()
        self.spare_block, self.spare = Reversed(), Linear(6, 6)
        self.spare_block.scale = Parameter(torch.ones(1))
        self.vectors = torch.nn.ParameterList([torch.ones(2)])

    def forward(self, x, edge_index):
        return self.norm(self.first(x, edge_index))


class Unread(Reversed):
    def __init__(self):
        super().__init__()
        self.temperature = Parameter(torch.ones(1))
        self.register_buffer("counts", torch.ones(1))


class CalledTwice(Reversed):
    def forward(self, x, edge_index):
        x = self.second(self.norm(self.first(self.norm(x), edge_index)), edge_index)
        return self.head(self.first(x, edge_index))


class EdgeEncoder(Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GATConv(6, 6, edge_dim=2, add_self_loops=False)
        self.encoder = Linear(3, 2)

    def forward(self, x, edge_index, edge_attr=None):
        if edge_attr is not None:
            edge_attr = self.encoder(edge_attr)
        return self.conv(x, edge_index, edge_attr)


class Pooled(Reversed):
    def __init__(self):
        super().__init__()
        self.pool = pyg.SoftmaxAggregation(learn=True)

    def forward(self, x, edge_index, batch):
        return self.head(self.pool(self.first(x, edge_index), batch))


MODELS = {
    **{
        model.__name__: model
        for model in (Reversed, Nested, Uncalled, Unread, CalledTwice, EdgeEncoder, Pooled)
    },
    "GraphSAGE": lambda: pyg.GraphSAGE(6, 6, 3, 2, norm="batch_norm", act="prelu", jk="lstm"),
}


@pytest.mark.parametrize("metadata", [METADATA, SHUFFLED], ids=["sorted", "shuffled"])
@pytest.mark.parametrize("name", MODELS)
def test_converted_models_list_their_parameters_as_pyg_does(name, metadata):
    ours, theirs = (library.to_hetero(MODELS[name](), metadata) for library in (nn, pyg))
    assert_same_order(ours, theirs)
    assert_same_order(copy.deepcopy(ours), theirs)


def test_targets_keep_the_order_of_what_is_left():
    pruned = list(nn.to_hetero(Nested(), METADATA, targets="c").state_dict())
    full = list(pyg.to_hetero(Nested(), METADATA).state_dict())
    assert len(pruned) < len(full)
    assert pruned == [key for key in full if key in pruned]


def test_bare_tensors_that_forward_reads_come_first():
    class Scaled(Unread):
        def forward(self, x, edge_index):
            return super().forward(x, edge_index) * self.temperature + self.counts

    plain = pyg.to_hetero(Reversed(), METADATA).state_dict()
    assert list(nn.to_hetero(Scaled(), METADATA).state_dict()) == ["temperature", "counts", *plain]


def test_a_tensor_that_only_a_string_argument_reaches_is_kept():
    class Moded(Unread):
        def forward(self, x, edge_index, mode="plain"):
            x = self.first(x, edge_index)
            return x + self.temperature if mode == "shifted" else x

    model, graph = nn.to_hetero(Moded(), METADATA).double(), hetero_graph()
    assert_close(model(*graph, mode="shifted")["a"], model(*graph)["a"] + 1)


def test_weights_saved_with_unread_tensors_still_load():
    saved, model = (nn.to_hetero(Unread(), METADATA).double() for _ in range(2))
    stray = {"temperature": torch.ones(1), "counts": torch.ones(1)}
    model.load_state_dict({**stray, **saved.state_dict()}, strict=True)
    graph = hetero_graph()
    assert_close(model(*graph), saved(*graph))
