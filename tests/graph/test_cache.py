"""A cached plan is never stale, is freed with its graph, and is not saved."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pyg_hetero_ext.graph import cache
from pyg_hetero_ext.graph.wiring import Wiring
from pyg_hetero_ext.nn import GATConv, HANConv, HeteroRGCNConv, RGCNConv, layer_targets
from pyg_hetero_ext.ops import segment_matmul
from tests.helpers import METADATA, assert_close, hetero_graph, leaves, typed_edges, with_grads

EDITS = {
    "in_place": lambda t: t.zero_(),
    "data": lambda t: t.data.zero_(),
    "numpy": lambda t: t.numpy().fill(0),
}


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], Wiring.build
    monkeypatch.setattr(Wiring, "build", lambda *a, **k: calls.append(1) or build(*a, **k))
    return calls


def setting(device="cpu"):
    x, *edges = (t.to(device) for t in (torch.randn(17, 7), *typed_edges()))
    return RGCNConv(7, 5, 5).to(device), x, edges


def test_layers_and_steps_share_one_plan(builds):
    conv, x, edges = setting()
    for _ in range(2):
        weight = torch.rand(90, requires_grad=True)
        RGCNConv(5, 3, 5)(conv(x, *edges, weight), *edges).sum().backward()
    assert len(builds) == 1


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("which", [0, 1])
def test_edits_are_seen(device, edit, which, inference):
    if edit == "numpy" and device.type == "cuda":
        pytest.skip("CUDA tensors have no NumPy view")
    with torch.inference_mode(inference):
        conv, x, edges = setting(device)
        before = conv(x, *edges)
        EDITS[edit](edges[which])
        after = conv(x, *edges)
        assert torch.equal(after, conv(x, *[t.clone() for t in edges]))
        assert not torch.equal(after, before)


def test_edits_are_seen_among_many_edge_types_and_in_ptr(device):
    x, edges = leaves(hetero_graph(), torch.float32, device)
    conv = HeteroRGCNConv(6, 4, METADATA).to(device)
    conv(x, edges)
    edges["c", "to", "a"].data[0, 7:] = 0
    assert_close(conv(x, edges), conv(x, copy.deepcopy(edges)))
    inputs, ptr, other = x["a"], torch.tensor([0, 2, 13]), torch.randn(2, 6, 3, device=device)
    segment_matmul(inputs, ptr, other)
    ptr.data[1] = 13
    assert_close(segment_matmul(inputs, ptr, other), inputs @ other[0], torch.float32)


def test_a_reused_address_is_a_new_graph():
    conv, x, (edge_index, edge_type) = setting()
    memory = edge_index.numpy().copy()
    for _ in range(3):
        memory[:] = typed_edges()[0].numpy()
        fresh = conv(x, torch.tensor(memory), edge_type)
        assert torch.equal(conv(x, torch.from_numpy(memory), edge_type), fresh)


def test_a_plan_built_under_inference_mode_serves_training(builds):
    conv, x, edges = setting()
    with torch.inference_mode():
        conv(x, *edges)
    found = with_grads(conv(x, *edges), conv.weight)
    assert len(builds) == 1
    assert_close(found, with_grads(conv(x, *[t.clone() for t in edges]), conv.weight))


def test_backward_uses_the_graph_of_its_forward():
    conv, x, edges = setting()
    expected = with_grads(conv(x.requires_grad_(), *edges), x)
    out = conv(x, *edges)
    edges[0].zero_()
    conv(x, *edges)
    assert_close(with_grads(out, x), expected)


@pytest.mark.parametrize("freed", [0, 1])
def test_freed_with_its_graph(freed):
    conv, x, edges = setting()
    gc.collect()
    before = cache.size()
    conv(x, *edges).sum().backward()
    assert cache.size() == before + 1
    del edges[freed]
    assert cache.size() == before


@pytest.mark.parametrize(("limit", "value", "kept"), [("MAX_GRAPHS", 40, 40), ("MAX_EDGES", 5000, 10), ("MAX_EDGES", 1, 4)])
def test_views_of_one_tensor_stay_within_the_bounds(monkeypatch, builds, limit, value, kept):
    monkeypatch.setattr(cache, limit, value)
    conv, x = GATConv(7, 5, add_self_loops=False), torch.randn(17, 7)
    edge_index, favourite = typed_edges(count=1000)[0], typed_edges(count=500)[0]
    for start in range(300):
        conv(x, edge_index[:, start : start + 500])
        conv(x, favourite)
    assert len(cache._recent) == kept
    assert len(builds) == 301  # A graph that is in use stays.


def test_layers_of_any_width_norm_and_targets_share_one_sort(builds):
    x, edges = leaves(hetero_graph(), torch.float32)
    first, second, third = layer_targets(METADATA, "c", 3)
    stack = [
        HeteroRGCNConv(6, 8, METADATA, norm="sym", targets=first),
        HANConv(8, 4, METADATA, targets=second),
        HeteroRGCNConv(4, 2, METADATA, norm="node", targets=third),
    ]

    def step(each_layers_edges):
        h = x
        for conv, given in zip(stack, each_layers_edges):
            h = conv(h, given)
        return with_grads(h, x)

    found = step([edges] * 3)
    assert len(builds) == 1
    assert_close(found, step([copy.deepcopy(edges) for _ in stack]), torch.float32)
    plans, before = stack[0].plan(edges), len(builds)
    assert_close(found, step([plans] * 3), torch.float32)
    assert len(builds) == before


def test_an_edit_between_two_layers_that_share_some_edges_is_seen():
    x, edges = leaves(hetero_graph(), torch.float32)
    whole, part = HeteroRGCNConv(6, 4, METADATA), HeteroRGCNConv(6, 4, METADATA, targets="c")
    whole(x, edges)
    edges["b", "to", "c"].data.zero_()
    assert_close(part(x, edges), part(x, copy.deepcopy(edges)))


def test_stays_out_of_checkpoints_and_pickles():
    conv, x, edges = setting()
    sizes = [len(pickle.dumps(item)) for item in (conv, conv.state_dict(), edges)]
    conv(x, *edges)
    assert [len(pickle.dumps(item)) for item in (conv, conv.state_dict(), edges)] == sizes


def test_a_users_plan_is_a_snapshot_that_is_never_compared(monkeypatch, builds):
    conv, x, edges = setting()
    expected, plan = conv(x, *edges), conv.plan(*edges)
    edges[0].zero_()
    monkeypatch.setattr(cache, "_is_unchanged", None)
    twin = pickle.loads(pickle.dumps(plan))
    assert all(torch.equal(conv(x, given), expected) for given in (plan, plan, twin, twin))
    assert len(builds) == 2  # A pickle carries the sorted edges.


def test_threads_share_a_layer_and_the_cache():
    conv, x, _ = setting()
    graphs = [typed_edges() for _ in range(8)]
    expected = [with_grads(conv(x, *copy.deepcopy(edges)), conv.weight) for edges in graphs]

    def work(step):
        edges = graphs[step % 8] if step % 3 else copy.deepcopy(graphs[step % 8])
        return with_grads(conv(x, *edges), conv.weight)

    with ThreadPoolExecutor(2) as pool:
        for step, found in enumerate(pool.map(work, range(200))):
            assert_close(found, expected[step % 8], torch.float32)


def test_too_many_nodes_are_refused():
    with pytest.raises(ValueError, match="2,147,483,648 nodes or edges; the limit is"):
        RGCNConv(1, 1, 1)(torch.ones(1, 1).expand(2**31, 1), torch.zeros(2, 1, dtype=torch.long))
