import pytest
import torch
import torch.nn.functional as F
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import clear_masks, set_hetero_masks

from pyg_hetero_ext import nn
from tests.helpers import (
    METADATA,
    assert_close,
    assert_same_model,
    hetero_graph,
    leaves,
    random_edges,
    with_grads,
)

WIDTHS = {"a": 6, "b": 4, "c": 6}


def build(metadata=METADATA, widths=WIDTHS, **options):
    conv = nn.HGTConv(widths, 6, metadata, 2, **options).double()
    for parameter in (*conv.p_rel.values(), *conv.skip.values()):
        parameter.data.normal_()
    return conv


def dense(conv, x, edges, masks=None):
    """The paper's formulas, with one softmax over a [nodes, edges] incidence matrix."""
    kqv = {kind: conv.kqv_lin.lins[kind](h).view(-1, 3, 2, 3) for kind, h in x.items()}
    k_rel, v_rel = (own.weight.view(2, -1, 3, 3) for own in (conv.k_rel, conv.v_rel))
    out, weights = {}, {}
    for kind, h in x.items():
        incoming, total = [k for k in edges if k[2] == kind], h.new_zeros(len(h), 6)
        logits, values = [], []
        for edge_type in incoming:
            (src, dst), at = edges[edge_type], conv.edge_types.index(edge_type)
            key = torch.einsum("ehi,hio->eho", kqv[edge_type[0]][src, 0], k_rel[:, at])
            prior = list(conv.p_rel.values())[at]
            logits.append((key * kqv[kind][dst, 1]).sum(2) * prior / 3**0.5)
            value = torch.einsum("ehi,hio->eho", kqv[edge_type[0]][src, 2], v_rel[:, at])
            values.append(value if masks is None else value * masks[edge_type].view(-1, 1, 1))
        if incoming:
            dst = torch.cat([edges[k][1] for k in incoming])
            mine = (dst == torch.arange(len(h))[:, None]).unsqueeze(2)
            alpha = torch.cat(logits).masked_fill(~mine, -1e300).softmax(1) * mine
            total = torch.einsum("neh,ehc->nhc", alpha, torch.cat(values)).flatten(1)
            weights.update(zip(incoming, alpha.sum(0).split([len(t) for t in logits])))
        out[kind] = conv.out_lin.lins[kind](F.gelu(total))
        if h.size(1) == 6:
            gate = conv.skip[conv._node_keys[kind]].sigmoid()
            out[kind] = gate * out[kind] + (1 - gate) * h
    return out, weights


def assert_matches_dense(conv, x, edges):
    x = leaves(x, torch.float64)
    inputs = [x, list(conv.parameters())]
    assert_close(with_grads(conv(x, edges), inputs), with_grads(dense(conv, x, edges)[0], inputs))


def test_equals_pyg_on_every_back_end(kernel_device):
    convs = [library.HGTConv(-1, 6, METADATA, 2) for library in (nn, pyg)]
    assert_same_model(*convs, *hetero_graph(WIDTHS), dtype=torch.float32, device=kernel_device)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("kept", [[0, 1, 2, 3, 4], [4, 3, 0, 2, 1], [3, 1], [0], []], ids=str)
def test_edge_types_in_any_order_or_absent(kept, hooked):
    conv, (x, edges) = build(), hetero_graph(WIDTHS)
    if hooked:
        conv.register_message_forward_hook(lambda *_: None)
    for _ in range(2):
        assert_matches_dense(conv, x, {METADATA[1][at]: edges[METADATA[1][at]] for at in kept})


def test_empty_types_and_a_type_that_nothing_reaches():
    metadata = (METADATA[0], METADATA[1][:4])
    x, edges = hetero_graph(WIDTHS, metadata, {"a": 7, "b": 0, "c": 4})
    assert_matches_dense(build(metadata), x, edges)


def test_any_type_names():
    kinds = [("a.b", "c__d", "items"), ("a.b__c", "d", "items"), ("items", "", "a.b")]
    metadata = (["a.b", "a.b__c", "items"], kinds)
    x, edges = hetero_graph(6, metadata, dict.fromkeys(metadata[0], 5))
    conv = build(metadata, 6)
    assert len(conv.p_rel) == 3
    assert_matches_dense(conv, x, edges)


def test_logits_far_apart_between_relations():
    conv, (x, edges) = build(), hetero_graph(WIDTHS)
    for prior, size in zip(conv.p_rel.values(), (1, 1e4, -1e4, 1, 1e4)):
        prior.data *= size
    assert_close(conv(x, edges), dense(conv, x, edges)[0])


def test_attention_weights_by_edge_type():
    conv, graph = build(), hetero_graph(WIDTHS)
    assert_close(conv(*graph, return_attention_weights=True), dense(conv, *graph))


def test_masks():
    conv, (x, edges) = build(), hetero_graph(WIDTHS)
    masks, plain = {k: torch.rand(25).double().requires_grad_() for k in edges}, conv(x, edges)
    set_hetero_masks(conv, masks, edges, apply_sigmoid=False)
    expected = with_grads(dense(conv, x, edges, masks)[0], masks)
    assert_close(with_grads(conv(x, edges), masks), expected)
    clear_masks(conv)
    assert_close(conv(x, edges), plain)


@pytest.mark.parametrize("hooked", [False, True])
def test_targets_load_a_full_checkpoint_and_use_every_parameter(hooked):
    full, pruned, graph = build(), build(targets="c"), hetero_graph(WIDTHS)
    if hooked:
        pruned.register_message_forward_hook(lambda *_: None)
    pruned.load_state_dict(full.state_dict())
    out = pruned(*graph)
    assert_close(out, {"c": full(*graph)["c"]})
    out["c"].sum().backward()
    assert all(parameter.grad is not None for parameter in pruned.parameters())
    assert len(pruned.state_dict()) < len(full.state_dict())


@pytest.mark.parametrize("hooked", [False, True])
def test_layer_plans(hooked):
    convs = torch.nn.ModuleList([build(), build(widths=6)])
    for conv in convs if hooked else ():
        conv.register_message_forward_hook(lambda *_: None)
    x, edges = hetero_graph(WIDTHS, sizes={"a": 40, "b": 30, "c": 20})
    found = []
    for given in (nn.layer_plans(edges, {"a": 4}, 2), [edges] * 2, [convs[0].plan(edges)] * 2):
        out = convs[1](convs[0](x, given[0]), given[1])["a"][:4]
        found.append(with_grads(out, list(convs.parameters())))
    assert_close(found[0], found[1])
    assert_close(found[2], found[1])


def test_sparse_features():
    conv, (x, edges) = build(), hetero_graph(WIDTHS)
    assert_close(conv({k: h.to_sparse_csr() for k, h in x.items()}, edges), conv(x, edges))


def test_second_derivatives():
    conv, (x, edges) = build(), hetero_graph(WIDTHS)

    def layer(*features):
        return tuple(conv(dict(zip(x, features)), edges).values())

    inputs = leaves(list(x.values()), torch.float64)
    assert torch.autograd.gradgradcheck(layer, inputs, fast_mode=True)


def test_bad_input():
    with pytest.raises(ValueError, match="heads=4 does not divide out_channels=6"):
        nn.HGTConv(6, 6, METADATA, 4)
    conv, (x, edges) = build(), hetero_graph(WIDTHS)
    with pytest.raises(ValueError, match="no features for the node type 'c'"):
        conv({"a": x["a"], "b": x["b"]}, edges)
    with pytest.raises(IndexError, match=r"edge_index_dict\[\('b', 'to', 'c'\)\] holds"):
        conv(x, {**edges, ("b", "to", "c"): random_edges(9, 5, 25) + 4})


def test_every_dtype_is_kept_and_unused_outputs_are_skipped(kernel_device, dtype):
    conv, exact = build().to(kernel_device, dtype), build()
    exact.load_state_dict(conv.state_dict())
    rounded = leaves(hetero_graph(WIDTHS), dtype, kernel_device)
    given = leaves(rounded, torch.float64)
    found = with_grads(conv(*rounded)["a"], rounded)
    assert {tensor.dtype for tensor in found} == {dtype}
    assert_close(found, with_grads(dense(exact, *given)[0]["a"], given), dtype)
