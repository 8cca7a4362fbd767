import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.utils import coalesce, scatter, to_torch_csr_tensor

from pyg_hetero_ext.nn import HeteroRGCNConv, NodeEncoder, layer_targets
from tests.helpers import (
    METADATA,
    SIZES,
    assert_close,
    assert_same_model,
    dense_adjacencies,
    hetero_graph,
    leaves,
    with_grads,
)

WIDTHS = {"a": 6, "b": 4, "c": 6}


def relation_weight(conv, kind):
    key = "__".join(kind)
    if conv.num_bases:
        return torch.einsum("b,bio->io", conv.comp[key], conv.basis)
    return torch.block_diag(*conv.weight[key]) if conv.num_blocks else conv.weight[key]


def dense(conv, x, edges, weights):
    out = {kind: x[kind] @ conv.root[kind] + conv.bias[kind] for kind in x}
    for kind, index in edges.items():
        norm = "sum" if conv.norm == "node" else conv.norm or conv.aggr
        size = (SIZES[kind[0]], SIZES[kind[2]])
        matrix = dense_adjacencies(index, index[0] * 0, 1, size, norm, weights.get(kind))[0]
        if conv.norm == "node":
            incoming = torch.cat([e[1] for k, e in edges.items() if k[2] == kind[2]])
            matrix = matrix / incoming.bincount(minlength=size[1]).clamp(min=1)[:, None]
        out[kind[2]] = out[kind[2]] + matrix @ x[kind[0]] @ relation_weight(conv, kind)
    return out


class Subclass(HeteroRGCNConv):
    def message(self, x_j):
        return x_j


@pytest.mark.parametrize("path", ["batched", "subclass"])
@pytest.mark.parametrize(
    ("widths", "options"),
    [
        (WIDTHS, {}),
        (WIDTHS, {"aggr": "sum"}),
        (WIDTHS, {"norm": "sym"}),
        (WIDTHS, {"norm": "node"}),
        (6, {"num_bases": 2}),
        (6, {"num_blocks": 2}),
    ],
)
def test_matches_the_dense_formula(device, path, widths, options):
    x, edges = hetero_graph(widths)
    weights = {kind: torch.rand(25) + 0.5 for kind in METADATA[1][:3]}
    conv = (Subclass if path == "subclass" else HeteroRGCNConv)(-1, 4, METADATA, **options).double()
    conv(x, edges)
    for bias in conv.bias.values():
        torch.nn.init.normal_(bias)
    exact = leaves([x, edges, weights], torch.float64)
    expected = with_grads(dense(conv, *exact), [exact, list(conv.parameters())])
    ours = leaves([x, edges, weights], torch.float64, device)
    out = conv.to(device)(ours[0], dict(reversed(ours[1].items())), ours[2])
    assert_close(with_grads(out, [ours, list(conv.parameters())]), expected)


def test_max_aggregation():
    x, edges = hetero_graph(WIDTHS)
    conv, kind = HeteroRGCNConv(WIDTHS, 4, METADATA, aggr="max").double(), ("b", "to", "c")
    largest = scatter(x["b"][edges[kind][0]], edges[kind][1], dim_size=5, reduce="max")
    assert_close(
        conv(x, edges)["c"], largest @ relation_weight(conv, kind) + x["c"] @ conv.root["c"]
    )


def test_a_subclass_sees_both_ends_and_the_metadata_numbering():
    class Recorder(HeteroRGCNConv):
        def message(self, x_j, x_i, edge_type):
            seen.append((x_j, x_i, edge_type))
            return x_j

    (x, edges), seen = hetero_graph(), []
    conv = Recorder(6, 4, METADATA, targets=["b", "c"]).double()
    conv(x, edges)
    kinds = [METADATA[1][0], METADATA[1][4]]
    ends = [torch.cat([x[kind[2 * end]][edges[kind][end]] for kind in kinds]) for end in (0, 1)]
    assert_close([torch.cat(parts) for parts in zip(*seen)], (*ends, torch.tensor([0] * 25 + [4] * 25)))


def test_absent_is_empty_with_zero_gradients_and_outputs_can_be_edited():
    x, edges = hetero_graph(WIDTHS)
    conv = HeteroRGCNConv(WIDTHS, 4, METADATA).double()
    del edges["b", "to", "c"]
    expected = {kind: out.relu() for kind, out in dense(conv, x, edges, {}).items()}
    out = {kind: out.relu_() for kind, out in conv(x, edges).items()}
    assert_close(out, expected)
    sum(t.sum() for t in out.values()).backward()
    assert not conv.weight["b__to__c"].grad.any()


def test_a_type_without_relations_or_root_gets_its_bias():
    conv = HeteroRGCNConv(3, 2, (["a"], []), root_weight=False)
    torch.nn.init.ones_(conv.bias["a"])
    assert torch.equal(conv({"a": torch.randn(4, 3)}, {})["a"], torch.ones(4, 2))


def test_sparse_inputs_and_plans():
    x, edges = hetero_graph(WIDTHS)
    conv = HeteroRGCNConv(WIDTHS, 4, METADATA).double()
    edges = {kind: coalesce(index) for kind, index in edges.items()}
    weights = {kind: torch.rand(index.size(1)).double() for kind, index in edges.items()}
    matrices = {
        k: to_torch_csr_tensor(e.flip(0), weights[k], (SIZES[k[2]], SIZES[k[0]]))
        for k, e in edges.items()
    }
    expected = dense(conv, x, edges, weights)
    assert_close(conv({kind: t.to_sparse() for kind, t in x.items()}, matrices), expected)
    assert_close(conv(x, conv.plan(edges), weights), expected)


@pytest.mark.parametrize("options", [{}, {"num_bases": 2}])
def test_a_pruned_layer_loads_a_full_checkpoint(options):
    x, edges = hetero_graph()
    full = HeteroRGCNConv(6, 4, METADATA, **options).double()
    pruned = HeteroRGCNConv(-1, 4, METADATA, targets="c", **options).double()
    pruned.load_state_dict(full.state_dict(), strict=True)
    out = pruned(x, edges)
    assert_close(out, {"c": full(x, edges)["c"]})
    out["c"].sum().backward()
    assert all(parameter.grad is not None for parameter in pruned.parameters())
    assert_same_model(HeteroRGCNConv(-1, 4, METADATA, **options), full, x, edges)


def test_layer_targets():
    assert layer_targets(METADATA, "c", 3) == [["a", "b", "c"], ["b", "c"], ["c"]]


def test_bad_input():
    x, edges = hetero_graph(WIDTHS)
    conv = HeteroRGCNConv(WIDTHS, 4, METADATA).double()
    with pytest.raises(ValueError, match=r"num_bases needs .* NodeEncoder"):
        HeteroRGCNConv(WIDTHS, 4, METADATA, num_bases=2)
    with pytest.raises(ValueError, match=r"num_blocks needs .* NodeEncoder"):
        HeteroRGCNConv(-1, 4, METADATA, num_blocks=2).double()(x, edges)
    with pytest.raises(ValueError, match=r"targets .* got \['d'\]"):
        HeteroRGCNConv(WIDTHS, 4, METADATA, targets="d")
    with pytest.raises(ValueError, match=r"no features for the node type 'b'.*NodeEncoder"):
        conv({"a": x["a"], "c": x["c"]}, edges)
    with pytest.raises(ValueError, match=r"x_dict\['b'\] must have shape \[nodes, 4\]"):
        conv(x | {"b": x["a"]}, edges)
    with pytest.raises(IndexError, match=r"\('b', 'to', 'c'\)\] holds the destination node 5"):
        conv(x, edges | {("b", "to", "c"): torch.tensor([[0], [5]])})
    edges["b", "too", "c"] = edges.pop(("b", "to", "c"))
    with pytest.raises(ValueError, match=r"lacks .*'to'.* unknown .*'too'"):
        conv(x, edges)


def test_node_encoder():
    data = HeteroData()
    data["with.dot"].x, data["type"].num_nodes = torch.randn(5, 3), 7
    encoder, ids = NodeEncoder(data, 4), torch.tensor([6, 0, 6])
    lin, table = encoder.lins["with.dot"], encoder.embeddings["type"].weight
    expected = {"with.dot": data["with.dot"].x @ lin.weight.t() + lin.bias, "type": table}
    assert_close(encoder(data.x_dict), expected, torch.float32)
    encoder(data.x_dict)["type"].relu_()
    batch = {"with.dot": data["with.dot"].x[:2]}
    assert torch.equal(encoder(batch, {"type": ids})["type"], table[ids])
    with pytest.raises(ValueError, match="2 of the graph's 5 nodes: pass n_id_dict"):
        encoder(batch)
    with pytest.raises(IndexError, match=r"n_id_dict\['type'\] holds the node id 7"):
        encoder(batch, {"type": ids + 1})
