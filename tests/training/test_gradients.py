"""Each gradient has memory of its own, and is ``None`` if the loss does not depend on it."""

import pytest
import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn
from tests.helpers import hetero_graph, loss_of, random_edges
from tests.training.cases import CASES, MIXED
from tests.training.harness import (
    assert_no_overlap,
    assert_same_gradients,
    first_weights,
    gradients_of,
)


@pytest.mark.usefixtures("regime")
def test_two_backward_passes_give_each_bias_twice_its_gradient():
    kinds = [("a", "x", "a"), ("a", "y", "a")]
    layer = nn.HeteroConv({kind: pyg.SAGEConv(4, 4) for kind in kinds})
    x, edges = {"a": torch.randn(9, 4)}, {kind: random_edges(9, 9, 20) for kind in kinds}
    for _ in range(2):
        layer(x, edges)["a"].sum().backward()
    assert [conv.lin_l.bias.grad.tolist() for conv in layer.convs.values()] == [[18] * 4] * 2


@pytest.mark.parametrize("nodes", [9, 600, 20_000])
@pytest.mark.parametrize(
    "case", ["han", "hetero_sage_sum", "hetero_gat_sum", "converted_sage", "converted_gat"]
)
def test_what_cannot_reach_the_loss_gets_no_gradient_at_any_size(case, nodes):
    widths = {kind: x.size(1) for kind, x in CASES[case].graph(False)[0].items()}
    features, edges = hetero_graph(widths, MIXED, dict.fromkeys(widths, nodes), 2 * nodes)
    found = []
    for library in (nn, pyg):
        model = CASES[case].build(library).double().eval()
        model.load_state_dict(first_weights(case))
        x = {kind: t.clone().requires_grad_() for kind, t in features.items()}
        loss_of(model(x, edges)["b"]).div(nodes).backward()
        found.append({**gradients_of(model), **{kind: t.grad for kind, t in x.items()}})
    assert {grad for name, grad in found[0].items() if "sink" in name} == {None}
    assert_same_gradients(*found)
    assert_no_overlap(found[0])


@pytest.mark.usefixtures("regime")
@pytest.mark.parametrize("options", [{}, {"num_bases": 2}, {"num_blocks": 2}], ids=str)
def test_hetero_rgcn_gives_no_gradient_to_other_types(options):
    layer = nn.HeteroRGCNConv(6, 4, MIXED, **options).double()
    x, edges = CASES["hetero_sage_sum"].graph(False)
    x["sink"][0, 0] = torch.nan
    loss_of(layer(x, edges)["a"]).backward()
    gradients = gradients_of(layer)
    reached = {name for name, grad in gradients.items() if grad is not None}
    assert reached == {name for name in gradients if name.endswith((".a", "__a", "basis"))}
    assert all(gradients[name].isfinite().all() for name in reached)
    assert_no_overlap(gradients)


def test_the_overlap_check_tells_shared_memory_from_neighbouring_slices():
    buffer = torch.zeros(4, 4)
    assert_no_overlap({"left": buffer[:, :2], "right": buffer[:, 2:], "absent": None})
    for shared in (
        {"row": buffer[1], "column": buffer[:, 3]},
        {"expanded": buffer[0].expand(2, 4)},
    ):
        with pytest.raises(AssertionError, match="share gradient memory"):
            assert_no_overlap(shared)
