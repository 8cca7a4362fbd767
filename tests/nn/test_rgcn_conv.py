import copy
import io

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import coalesce, softmax, to_torch_sparse_tensor

from pyg_hetero_ext.nn import FastRGCNConv, RGCNConv
from tests.helpers import (
    METADATA,
    Stack,
    assert_close,
    assert_same_model,
    dense_adjacencies,
    hetero_graph,
    needs,
    typed_edges,
    with_grads,
)


def both(*args, **kwargs):
    return RGCNConv(*args, **kwargs), pyg.RGCNConv(*args, **kwargs)


def small():
    return torch.randn(17, 6, dtype=torch.float64), *typed_edges()


@pytest.mark.parametrize("weights", [{}, {"num_bases": 2}, {"num_blocks": 2}])
@pytest.mark.parametrize("aggr", ["mean", "add", "max", "min", "mul", "std", "softmax"])
def test_equals_pyg(device, weights, aggr):
    ours, theirs = both(6, 4, 5, aggr=aggr, **weights)
    assert repr(ours) == repr(theirs)
    x, edge_index, edge_type = small()
    assert_same_model(ours, theirs, x, edge_index.int().long(), edge_type, device=device)


@pytest.mark.parametrize(
    "options",
    [
        {"root_weight": False, "bias": False},
        {"flow": "target_to_source"},
        {"flow": "target_to_source", "aggr": "max"},
        {"aggr": "powermean", "aggr_kwargs": {"p": 2.0}},
        {"aggr": ["sum", "max"], "aggr_kwargs": {"mode": "sum"}},
    ],
)
def test_options_equal_pyg(options):
    assert_same_model(*both(6, 4, 5, **options), *small())


@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize("x", [None, torch.arange(17).flip(0) // 2])
def test_featureless_equals_pyg(device, x, aggr):
    assert_same_model(*both(17, 4, 5, num_bases=3, aggr=aggr), x, *typed_edges(), device=device)


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_bipartite_equals_pyg(aggr):
    edges = typed_edges(17, 8)
    assert_same_model(
        *both((6, 3), 4, 5, aggr=aggr), (torch.randn(17, 6), torch.randn(8, 3)), *edges
    )
    assert_same_model(*both((17, 9), 4, 5, aggr=aggr), (None, torch.arange(8) + 1), *edges)


def test_median_of_each_relation():
    conv, (x, edge_index, edge_type) = RGCNConv(6, 4, 5, aggr="median").double(), small()
    expected = x @ conv.root
    for relation, node in torch.stack([edge_type, edge_index[1]]).unique(dim=1).t():
        sources = edge_index[0, (edge_type == relation) & (edge_index[1] == node)]
        expected[node] += x[sources].median(0).values @ conv.weight[relation]
    assert_close(conv(x, edge_index, edge_type), expected)


def test_fast_variant_equals_pyg():
    assert_same_model(FastRGCNConv(6, 4, 5), pyg.FastRGCNConv(6, 4, 5), *small())


def test_mean_is_per_relation_and_node_norm_is_over_all(device):
    x, (edge_index, edge_type) = torch.randn(500, 32), typed_edges(500, 500, 20_000, 300)
    assert_same_model(
        *both(32, 32, 300), x, edge_index, edge_type, dtype=torch.float32, device=device
    )
    conv = RGCNConv(32, 32, 300, norm="node", root_weight=False)
    messages = torch.bmm(x[edge_index[0], None], conv.weight[edge_type]).squeeze(1)
    expected = pyg.MeanAggregation()(messages, edge_index[1], dim_size=500)
    assert_close(conv(x, edge_index, edge_type), expected, torch.float32)


def test_a_false_is_sorted_changes_nothing():
    assert_same_model(RGCNConv(6, 4, 5, is_sorted=True), pyg.RGCNConv(6, 4, 5), *small())


EDGES, TYPES = torch.tensor([[0, 1, 2], [1, 2, 0]]), torch.tensor([0, 1, 1])


@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"edge_type": TYPES - 1}, IndexError, r"edge_type holds the relation -1, .*\[0, 2\)"),
        ({"edge_type": TYPES + 1}, IndexError, "edge_type holds the relation 2"),
        ({"edge_index": EDGES + 1}, IndexError, "edge_index holds the source node 3"),
        ({"edge_index": EDGES - 2**32}, IndexError, "edge_index holds the source node -4294967296"),
        ({"edge_type": TYPES[:2]}, ValueError, r"edge_type must have shape \[3\], got \[2\]"),
        ({"edge_type": TYPES[:, None]}, ValueError, r"edge_type .* got \[3, 1\]"),
        ({"edge_type": TYPES.float()}, TypeError, "edge_type .* torch.float32"),
        ({"edge_type": None}, ValueError, "edge_type is None, but num_relations is 2"),
        ({"edge_index": EDGES.t()}, ValueError, r"edge_index .* got \[3, 2\]"),
        ({"edge_index": EDGES.float()}, TypeError, "edge_index .* torch.float32"),
        ({"edge_index": EDGES.tolist()}, TypeError, "edge_index .* got list"),
        ({"edge_weight": torch.ones(2)}, ValueError, r"edge_weight .* got \[2\]"),
        ({"x": torch.ones(2, 3, 4)}, ValueError, r"x must have shape .* got \[2, 3, 4\]"),
        ({"x": torch.ones(3, 5)}, ValueError, r"x .*\[nodes, 4\], got \[3, 5\]"),
        ({"x": torch.ones(3, 4).double()}, TypeError, "x has dtype torch.float64"),
        ({"x": torch.tensor([0, 1, 4])}, IndexError, "x holds the node id 4"),
        ({"x": (None, torch.tensor([0, 1, 4]))}, IndexError, "x holds the node id 4"),
    ],
)
def test_bad_input_is_an_error_that_names_the_argument(device, aggr, change, kind, message):
    given = {"x": torch.ones(3, 4), "edge_index": EDGES, "edge_type": TYPES} | change
    given = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(device), given)
    with pytest.raises(kind, match=message):
        RGCNConv(4, 4, 2, aggr=aggr).to(device)(**given)


def test_wrong_device_and_unknown_keyword():
    conv = RGCNConv(4, 4, 2)
    with pytest.raises(ValueError, match="edge_index is on device meta, expected cpu"):
        conv(torch.ones(3, 4), EDGES.to("meta"), TYPES)
    with pytest.raises(TypeError, match="edge_wieght"):
        conv(torch.ones(3, 4), EDGES, TYPES, edge_wieght=TYPES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_blocks": 4}, "num_blocks=4 does not divide in_channels=6"),
        ({"num_blocks": 3}, "num_blocks=3 does not divide out_channels=4"),
        ({"num_blocks": 2, "num_bases": 3}, "num_bases=3 and num_blocks=2"),
        ({"num_bases": 0}, "num_bases must be positive, got 0"),
        ({"norm": "left"}, "norm .* got 'left'"),
        ({"norm": "sym", "aggr": "max"}, "norm='sym' needs .* got 'max'"),
        ({"aggr": pyg.LSTMAggregation(6, 6)}, "LSTMAggregation is not supported"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        RGCNConv(6, 4, 2, **options)


def test_absent_relations_cost_no_product_and_get_zero_gradients():
    conv, (x, edge_index, edge_type) = RGCNConv(6, 4, 100, root_weight=False).double(), small()
    with torch.no_grad():
        conv.weight[1:40] = torch.nan
    out = conv(x, edge_index, edge_type % 3 * 40)
    assert out.isfinite().all()
    out.sum().backward()
    assert conv.weight.grad.flatten(1).any(1).nonzero().view(-1).tolist() == [0, 40, 80]


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_bfloat16_and_autocast(device, aggr):
    x, *edges = (t.to(device) for t in small())
    conv = RGCNConv(6, 4, 5, num_bases=2, aggr=aggr).to(device)
    expected = conv(x.float(), *edges)
    with torch.autocast(device.type, torch.bfloat16):
        mixed = conv(x.float(), *edges)
    mixed.sum().backward()
    assert conv.weight.grad.dtype == torch.float32
    low = conv.bfloat16()(x.bfloat16(), *edges)
    assert mixed.dtype == low.dtype == torch.bfloat16
    assert_close([mixed, low], [expected, expected], torch.bfloat16)


@pytest.mark.parametrize("options", [{}, {"num_bases": 2}, {"num_blocks": 2}])
def test_lazy_sizes_come_from_the_first_input(options):
    conv, x, edges = (
        RGCNConv(-1, 4, 5, **options),
        (torch.randn(17, 6), torch.randn(8, 3)),
        typed_edges(17, 8),
    )
    optimizer, fresh = torch.optim.SGD(conv.parameters(), 0.1), copy.deepcopy(conv)
    fresh.load_state_dict(conv.state_dict())
    with torch.inference_mode():
        before = conv(x, *edges)
    conv(x, *edges).sum().backward()
    optimizer.step()
    assert conv.root.shape == (3, 4) and not torch.equal(conv(x, *edges), before)
    fresh.load_state_dict(conv.state_dict())
    assert torch.equal(fresh(x, *edges), conv(x, *edges))


def test_copies_and_in_place_edits():
    conv, graph = RGCNConv(6, 4, 5, root_weight=False, bias=False).double(), small()
    expected = with_grads(conv(*graph).relu(), conv.weight)
    file = io.BytesIO()
    torch.save(conv, file)
    file.seek(0)
    for twin in (copy.deepcopy(conv), torch.load(file, weights_only=False)):
        assert_close(with_grads(twin(*graph).relu_(), twin.weight), expected)


def formats(edge_index, values, size):
    for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        yield to_torch_sparse_tensor(edge_index.flip(0), values, size[::-1], layout=layout)


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_adjacency_formats(device, aggr):
    edge_index, edge_type = coalesce(*typed_edges(17, 8), reduce="max")
    edge_index, edge_type = edge_index.to(device), edge_type.to(device)
    conv = RGCNConv(6, 4, 5, aggr=aggr).to(device)
    x = (torch.randn(17, 6, device=device), torch.randn(8, 6, device=device))
    expected = conv(x, edge_index, edge_type)
    variants = [
        (edge_index.int(), edge_type.int()),
        (edge_index.t().contiguous().t(), edge_type.to(torch.uint8)),
        (EdgeIndex(edge_index, sparse_size=(17, 8)), edge_type),
        (conv.plan(edge_index, edge_type),),
        *((matrix,) for matrix in formats(edge_index, edge_type.float(), (17, 8))),
        *((conv.plan(matrix),) for matrix in formats(edge_index, edge_type, (17, 8))),
    ]
    for graph in variants:
        assert_close(conv(x, *graph), expected, torch.float32)


@needs("torch_sparse")
def test_sparse_tensor_equals_pyg():
    from torch_sparse import SparseTensor

    x, (src, dst), edge_type = small()
    assert_same_model(
        *both(6, 4, 5), x, SparseTensor(row=dst, col=src, value=edge_type, sparse_sizes=(17, 17))
    )


class Gated(RGCNConv):
    def message(self, x_j, x_i, edge_type, edge_attr=None):
        self.seen = (x_j, edge_type)
        return x_j if edge_attr is None else (x_j + x_i) * edge_attr


@pytest.mark.parametrize("norm", ["mean", "sym", "node"])
def test_a_subclass_sees_every_edge_once_in_order(device, norm):
    x, edge_index, edge_type = small()
    gate, weight = torch.rand(90, 6).double(), torch.rand(90).double()
    conv = Gated(6, 4, 5, norm=None if norm == "mean" else norm, root_weight=False).double()
    # With each edge as a node of its own, the dense form gives per-edge coefficients.
    merged = dense_adjacencies(edge_index, edge_type, 5, (17, 17), norm, weight)
    summed = dense_adjacencies(edge_index, edge_type, 5, (17, 17), "sum", weight)
    share = (merged / summed)[edge_type, edge_index[1], edge_index[0]] * weight
    messages = torch.einsum(
        "e,ei,eio->eo", share, x[edge_index].sum(0) * gate, conv.weight[edge_type]
    )
    expected = torch.zeros(17, 4).double().index_add(0, edge_index[1], messages)
    given = [t.to(device) for t in (x, edge_index, edge_type, weight, gate)]
    assert_close(conv.to(device)(*given[:4], edge_attr=given[4]), expected)
    assert_close(conv.seen, (x[edge_index[0]], edge_type))
    assert_close(
        conv(*given[:4]),
        torch.func.functional_call(
            RGCNConv(6, 4, 5, norm=conv.norm, root_weight=False),
            conv.state_dict(),
            tuple(given[:4]),
        ),
    )


def test_subclasses_written_for_pyg_work():
    def subclass(base):
        class Attentive(base):
            def message(self, x_j, edge_type_ptr, index, size_i):
                return super().message(x_j, edge_type_ptr) * softmax(x_j, index, num_nodes=size_i)

            def update(self, inputs):
                return inputs.tanh()

        return Attentive(6, 4, 5)

    assert_same_model(subclass(RGCNConv), subclass(pyg.RGCNConv), *small())


def test_a_message_that_takes_the_weights_applies_them_once():
    class Weighted(RGCNConv):
        def message(self, x_j, edge_weight):
            return x_j * edge_weight[:, None]

    assert_same_model(
        Weighted(6, 4, 5, norm="sym"), RGCNConv(6, 4, 5, norm="sym"), *small(), torch.rand(90)
    )


@pytest.mark.parametrize("step", ["propagate", "message", "aggregate"])
def test_hooks_are_obeyed_and_can_be_removed(step):
    conv, graph, calls = RGCNConv(6, 4, 5, root_weight=False).double(), small(), []
    expected = conv(*graph)
    handles = [
        getattr(conv, f"register_{step}_forward_hook")(lambda _, __, out: 2 * out),
        getattr(conv, f"register_{step}_forward_pre_hook")(lambda *_: calls.append(step)),
    ]
    assert_close(conv(*graph), 2 * expected)
    for handle in handles:
        handle.remove()
    assert_close(conv(*graph), expected)
    assert calls == [step] * 5  # Once for each relation, as in PyG.


def test_a_redefined_subclass_runs_its_own_code_and_obeys_masks():
    graph, parent = small(), RGCNConv(6, 4, 5, root_weight=False).double()

    class Layer(RGCNConv):
        def message(self, x_j):
            return x_j

    Layer(6, 4, 5)

    class Layer(RGCNConv):
        def message(self, x_j, edge_type):
            return x_j * edge_type[:, None]

    conv, mask = Layer(6, 4, 5, root_weight=False).double(), torch.rand(90).double()
    conv.load_state_dict(parent.state_dict())
    set_masks(conv, mask, graph[1], apply_sigmoid=False)
    assert_close(conv(*graph), parent(*graph, mask * graph[2]))
    clear_masks(conv)
    assert_close(conv(*graph), parent(*graph, graph[2]))


def test_pyg_still_has_the_private_names_that_we_override_or_call():
    for name in ("_set_jittable_templates", "_collect", "_check_input"):
        assert callable(vars(pyg.MessagePassing)[name])


def test_inside_pygs_own_converters():
    x, edges = hetero_graph()
    model = pyg.to_hetero(Stack(RGCNConv(-1, 4, 1)), METADATA).double()
    out, kind = model(x, edges), ("b", "to", "c")
    conv = model.conv["b__to__c"]
    mean = pyg.SimpleConv("mean")((x["b"], x["c"]), edges[kind])
    assert_close(out["c"], mean @ conv.weight[0] + x["c"] @ conv.root)
    assert_close(pyg.HeteroConv({kind: conv, ("c", "to", "b"): conv})(x, edges)["c"], out["c"])
