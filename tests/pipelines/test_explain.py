"""GNNExplainer finds the one edge that decides a prediction."""

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import get_num_hops

from pyg_hetero_ext import nn
from tests.helpers import Stack

KIND, METADATA = ("a", "to", "b"), (["a", "b"], [("a", "to", "b"), ("b", "to", "a")])
EDGES = torch.tensor([[0, 1, 2, 3, 4], [0, 0, 0, 0, 0]])
SIGNAL = torch.tensor([[0.0], [0], [8], [0], [0]])  # Only the third source says anything.


class Classifier(torch.nn.Module):
    """Class 1 wins if, and only if, the signal arrives."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        for name, parameter in layer.named_parameters():
            silent = any(word in name for word in ("bias", "att", "lin_src.a", "lin_src.b"))
            torch.nn.init.constant_(parameter, 0 if silent else 1)

    def forward(self, x, edge_index, **kwargs):
        out = self.layer(x, edge_index, **kwargs)
        out = out["b"] if isinstance(out, dict) else out
        return torch.cat([torch.full_like(out, 0.5), out], 1)


def explain(layer, *inputs, **kwargs):
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    model = Classifier(layer)
    before, hops = model(*inputs, **kwargs), get_num_hops(model)
    explainer = Explainer(
        model,
        GNNExplainer(epochs=80, lr=0.05),
        "model",
        config,
        node_mask_type="object",
        edge_mask_type="object",
    )
    explanation = explainer(*inputs, index=0, **kwargs)
    assert torch.equal(model(*inputs, **kwargs), before)
    assert get_num_hops(model) == hops
    return explanation


def assert_finds_the_signal(mask):
    assert mask[2] > 0.8 and mask[[1, 3, 4]].max() < 0.3


def test_rgcn():
    explanation = explain(
        nn.RGCNConv(1, 1, 2), SIGNAL, EDGES, edge_type=torch.tensor([0, 0, 1, 1, 1])
    )
    assert_finds_the_signal(explanation.edge_mask)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.HeteroRGCNConv(1, 1, METADATA),
        lambda: nn.HANConv(1, 1, METADATA, targets="b"),
        lambda: nn.to_hetero(Stack(pyg.SAGEConv(1, 1)), METADATA),
        lambda: nn.to_hetero(Stack(pyg.GCNConv(1, 1)), METADATA),
        lambda: nn.to_hetero(Stack(nn.GATConv(1, 1)), METADATA, targets="b"),
        lambda: nn.HeteroConv({kind: pyg.SAGEConv(1, 1) for kind in METADATA[1]}),
    ],
    ids=["hetero_rgcn", "han", "sage", "gcn", "gat", "hetero_conv"],
)
def test_heterogeneous(build):
    x, edges = {"a": SIGNAL, "b": torch.zeros(2, 1)}, {KIND: EDGES, METADATA[1][1]: EDGES.flip(0)}
    assert_finds_the_signal(explain(build(), x, edges)[KIND].edge_mask)
