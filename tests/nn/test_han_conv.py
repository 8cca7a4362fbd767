import pytest
import torch
import torch.nn.functional as F
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, HeteroData
from torch_geometric.explain.algorithm.utils import set_hetero_masks
from torch_geometric.nn.conv.han_conv import group

from pyg_hetero_ext.nn import HANConv, SemanticAttention
from tests.helpers import (
    METADATA,
    assert_close,
    assert_same_model,
    dense_attention,
    hetero_graph,
    with_grads,
)


class Subclass(HANConv):
    def update(self, inputs):
        return inputs


def as_data(x, edges):
    return HeteroData(
        {kind: {"x": t} for kind, t in x.items()}
        | {kind: {"edge_index": t} for kind, t in edges.items()}
    )


def node_level(conv, x, edges, kind, kept=1):
    src, dst = (conv.proj[end](x[end]).unflatten(1, (conv.heads, -1)) for end in kind[::2])
    key = "__".join(kind)
    terms = ((src * conv.lin_src[key]).sum(2), (dst * conv.lin_dst[key]).sum(2))
    return dense_attention(edges[kind], src, *terms, kept=kept)


@pytest.mark.parametrize("path", ["fused", "weights", "subclass"])
@pytest.mark.parametrize("change", ["none", "absent", "empty"])
def test_equals_pyg(device, path, change):
    x, edges = hetero_graph({"a": 6, "b": 3, "c": 1})
    edges = dict(reversed(edges.items()))
    if change == "absent":
        del edges["c", "to", "a"]
    if change == "empty":
        edges["c", "to", "a"] = edges["c", "to", "a"][:, :0]
    ours = (Subclass if path == "subclass" else HANConv)(-1, 15, METADATA, heads=3)
    assert_same_model(ours, pyg.HANConv(-1, 15, METADATA, heads=3), x, edges, path != "fused", device=device)


@pytest.mark.parametrize("layer", [HANConv, Subclass])
def test_reversed_flow_and_repr_equal_pyg(layer):
    x, edges = hetero_graph(sizes=dict.fromkeys("abc", 7))
    pair = [kind(6, 8, METADATA, 2, flow="target_to_source") for kind in (layer, pyg.HANConv)]
    assert repr(pair[0]) == repr(pair[1]).replace("HANConv", layer.__name__)
    assert_same_model(*pair, x, {kind: index.flip(0) for kind, index in edges.items()})


def test_an_empty_node_type():
    x, edges = hetero_graph(sizes={"a": 13, "b": 9, "c": 0})
    assert_same_model(HANConv(6, 8, METADATA), pyg.HANConv(6, 8, METADATA), x, edges)


def test_the_papers_options_and_both_levels_of_weights():
    x, edges = hetero_graph()
    conv = HANConv(6, 8, METADATA, 2, act="elu", semantic_channels=5).double()
    out, weights = conv(x, edges, return_attention_weights=True)
    incoming = [kind for kind in edges if kind[2] == "a"]
    z, alpha = zip(*[node_level(conv, x, edges, kind) for kind in incoming])
    expected, beta = group([F.elu(t.flatten(1)) for t in z], conv.q, conv.k_lin)
    assert conv.q.shape == (1, 5)
    assert_close(out["a"], expected)
    assert_close([weights.node[kind] for kind in incoming], alpha)
    assert_close([weights.semantic[kind] for kind in incoming], list(beta))


def test_masks_scale_messages(device):
    x, edges = hetero_graph()
    conv, kind = HANConv(6, 8, METADATA, 2).double(), ("b", "to", "c")
    masks = {kind: torch.rand(25).double() for kind in edges}
    expected = node_level(conv, x, edges, kind, masks[kind][:, None])[0].flatten(1).relu()
    data = as_data(x, edges).to(device)
    set_hetero_masks(
        conv.to(device), {k: m.to(device) for k, m in masks.items()}, edges, apply_sigmoid=False
    )
    assert_close(conv(data.x_dict, data.edge_index_dict)["c"], expected)


def test_a_type_that_is_never_a_destination_carries_forward():
    metadata = (["a", "b"], [("a", "to", "b")])
    x, edges = hetero_graph(6, metadata)
    first, second = HANConv(6, 8, metadata).double(), HANConv(8, 4, metadata).double()
    out = second(first(x, edges), edges)
    assert_close(out["a"], second.proj["a"](first.proj["a"](x["a"])))


def test_each_graph_of_a_batch_equals_its_run_alone(device):
    graphs = [as_data(*hetero_graph(sizes={"a": n, "b": 4, "c": 3})).to(device) for n in (3, 8, 5)]
    conv, batch = HANConv(6, 8, METADATA, 2).to(device, torch.float64), Batch.from_data_list(graphs)
    out = conv(batch.x_dict, batch.edge_index_dict, batch_dict=batch.batch_dict)
    alone = [conv(graph.x_dict, graph.edge_index_dict) for graph in graphs]
    assert_close(out, {kind: torch.cat([one[kind] for one in alone]) for kind in out})


def test_a_subgraph_equals_the_full_graph_given_its_weights():
    x, edges = hetero_graph()
    conv = HANConv(6, 8, METADATA, 2).double()
    full, by_node_type, weights = conv(x, edges, True, return_attention_weights=True)
    part = {kind: index[:, index[1] < 3] for kind, index in edges.items()}
    assert not torch.allclose(conv(x, part)["a"][:3], full["a"][:3])
    for given in (by_node_type, weights.semantic):
        assert_close(conv(x, part, semantic_weights_dict=given)["a"][:3], full["a"][:3])


def test_early_errors_name_the_cure():
    with pytest.raises(ValueError, match=r"heads=3 does not divide out_channels=8.* 9 would do"):
        HANConv(6, 8, METADATA, heads=3)
    x, edges = hetero_graph()
    del x["c"]
    with pytest.raises(ValueError, match=r"no features for the node type 'c'.*NodeEncoder"):
        HANConv(-1, 8, METADATA).double()(x, edges)


def test_any_string_is_a_type_name():
    names = {"a": "type", "b": "v1.0", "c": "v1#0"}
    relations = ["items", "", "x__y", "train", "论文"]
    renamed = [(names[s], name, names[d]) for (s, _, d), name in zip(METADATA[1], relations)]
    x, edges = hetero_graph()
    torch.manual_seed(1)
    plain = HANConv(6, 8, METADATA).double()
    odd = HANConv(6, 8, (list(names.values()), renamed)).double()
    with torch.no_grad():
        for name in ("lin_src", "lin_dst"):
            for old, new in zip(METADATA[1], renamed):
                getattr(odd, name)[odd._edge_keys[new]].copy_(getattr(plain, name)["__".join(old)])
    odd.q, odd.k_lin = plain.q, plain.k_lin
    for old, new in names.items():
        odd.proj[new] = plain.proj[old]
    out = odd({names[kind]: t for kind, t in x.items()}, dict(zip(renamed, edges.values())))
    assert_close(out, {names[kind]: t for kind, t in plain(x, edges).items()})
    clash = HANConv(6, 8, (["a", "a__b"], [("a", "b__c", "a"), ("a__b", "c", "a")]))
    assert len(clash.lin_src) == 2


def test_targets_prune_and_load_a_full_checkpoint():
    x, edges = hetero_graph()
    full, pruned = (
        HANConv(6, 8, METADATA).double(),
        HANConv(-1, 8, METADATA, targets=["c"]).double(),
    )
    pruned.load_state_dict(full.state_dict(), strict=True)
    out = pruned(x, edges)
    assert_close(out, {"c": full(x, edges)["c"]})
    out["c"].relu_().sum().backward()
    assert all(parameter.grad is not None for parameter in pruned.parameters())


def test_semantic_attention_equals_pygs_group():
    module, xs = SemanticAttention(-1, 5).double(), list(torch.randn(3, 7, 4, dtype=torch.float64))
    found = module(xs)
    expected = group(xs, module.q, lambda z: F.linear(z, module.weight, module.bias))
    assert_close(*[with_grads(out, list(module.parameters())) for out in (found, expected)])
    assert_close(module(torch.stack(xs), beta=torch.tensor([0.0, 1, 0]))[0], xs[1])
    out, beta = module(xs, batch=torch.tensor([0, 0, 0, 1, 1, 1, 1]))
    assert_close((out[3:], beta[1]), module([x[3:] for x in xs]))
    with pytest.raises(ValueError, match=r"xs\[1\] must have shape \[7, 4\], got \[2, 4\]"):
        module([xs[0], xs[1][:2]])
