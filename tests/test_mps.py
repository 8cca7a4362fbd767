"""Apple's MPS, simulated: the torch kernels, without float64 or the operators that MPS lacks."""

import re
import sys
from pathlib import Path

import pytest
import torch
import torchgen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_geometric import nn as pyg

from pyg_hetero_ext import kernels, nn
from pyg_hetero_ext.experiments import load_task, make_recipe, train
from pyg_hetero_ext.kernels import dense
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.torch_kernels import sparse
from tests.helpers import METADATA, assert_close, hetero_graph, leaves, typed_edges
from tests.training.cases import CASES
from tests.training.harness import first_weights

# What the installed torch may have gained since 2.7, and what sparse conversions call.
LACKING_IN_2_7 = {
    "_convert_indices_from_coo_to_csr",
    "_embedding_bag",
    "_embedding_bag_forward_only",
    "_to_sparse",
    "_unique",
    "index_copy",
    "index_copy_",
    "index_reduce",
    "index_reduce_",
    "kthvalue",
    "nonzero_static",
    "unique_dim",
}


def lacking_operators():
    """Those with a kernel for the CPU, but none for MPS or for every device."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    texts = re.sub("#.*", "", table.read_text()).split("\n- func: ")[1:]
    entries = {text.partition("(")[0]: text for text in texts}

    def devices(text):
        own = " ".join(re.findall(r"^    ([A-Z][\w, ]*):", text, re.MULTILINE))
        delegate = re.search(r"structured_delegate: (\S+)", text)
        return f"{own} {devices(entries[delegate[1]])}" if delegate else own

    return {
        name
        for name, found in zip(entries, map(devices, entries.values()))
        if re.search(r"\bCPU\b", found) and not re.search(r"\bMPS\b|Composite", found)
    }


class Mps(TorchDispatchMode):
    lacking = lacking_operators()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.name().removeprefix("aten::")
        wide = any(getattr(t, "dtype", None) is torch.float64 for t in tree_leaves(result))
        if wide or name in self.lacking or name.partition(".")[0] in LACKING_IN_2_7:
            raise NotImplementedError(f"MPS cannot run {name}" + " in float64" * wide)
        return result


@pytest.fixture
def mps(monkeypatch):
    monkeypatch.setattr(kernels, "backend", lambda _: kernels.torch_kernels)
    monkeypatch.setattr(sparse, "DEVICES_WITH_BAG", ())
    monkeypatch.setattr(dense, "_HAS_ONEDNN", False)
    widest = dense.order_free_dtype
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("order_free_dtype") is widest:
            monkeypatch.setattr(module, "order_free_dtype", lambda _: widest(torch.device("mps")))
    # Or the layers would take the simulation for tracing, and go another way.
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", int)
    return Mps()


def step(model, *inputs):
    out = model(*inputs)
    sum(t.sin().sum() for t in tree_leaves(out)).backward()
    return out, {name: p.grad for name, p in model.named_parameters()}


def test_the_simulation_refuses(mps):
    x = torch.ones(2)
    for call in (x.double, lambda: x.take(x.long()), lambda: x.index_copy(0, x.long(), x)):
        with mps, pytest.raises(NotImplementedError, match="MPS cannot"):
            call()


@pytest.mark.parametrize("case", CASES)
def test_layers_give_pygs_result(mps, monkeypatch, case):
    for name in ("longest_sum", "longest_softmax", "fuse_messages_from"):
        monkeypatch.setattr(kernels.torch_kernels.POLICY, name, 4)
    ours, theirs = (CASES[case].build(library).double().eval() for library in (nn, pyg))
    for model in (ours, theirs):
        model.load_state_dict(first_weights(case))
    graph = CASES[case].graph(False)
    expected = step(theirs, *leaves(graph, torch.float64))
    ours, graph = ours.float(), leaves(graph, torch.float32)
    with mps:
        found = step(ours, *graph)
    assert_close(found[0], expected[0], torch.float32)
    reached = [name for name, grad in expected[1].items() if grad is not None]
    joined = [
        torch.cat([grads[name].flatten() for name in reached]) for _, grads in (found, expected)
    ]
    assert_close(*joined, torch.float32)


@pytest.mark.parametrize("elements", [1, 50, 2**22])
def test_sparse_products_in_tiles(mps, monkeypatch, elements):
    monkeypatch.setattr(sparse, "GATHERED_ELEMENTS", elements)
    cells, value, x = torch.randint(9, (2, 40)), torch.randn(40), torch.randn(9, 7)
    with mps:
        found = sparse.spmm(Csr.from_entries(*cells.int(), (11, 9), value), x)
    matrix = torch.zeros(11, 9).double().index_put_(tuple(cells), value.double(), accumulate=True)
    assert_close(found, matrix @ x.double(), torch.float32)


def test_sparse_features_with_repeated_entries(mps):
    conv, edges, cells = nn.RGCNConv(6, 4, 5), typed_edges(), torch.randint(6, (2, 50))
    x = torch.sparse_coo_tensor(cells, torch.randn(50), (17, 6))
    with mps:
        found = conv(x, *edges)
    assert_close(found, conv.double()(x.double().to_dense(), *edges), torch.float32)


def test_plans_of_layers_and_of_some_relations(mps):
    x, edges = leaves(hetero_graph(), torch.float32)
    conv = nn.HeteroConv({kind: pyg.SAGEConv(6, 4) for kind in METADATA[1][::-2]})
    with mps:
        given = (edges, conv.plan(edges), nn.layer_plans(edges, {"a": 13}, 1)[0])
        whole, *planned = (conv(x, graph)["a"] for graph in given)
    assert_close(planned, [whole, whole], torch.float32)


@pytest.mark.parametrize("model", ["rgcn", "han", "hgt"])
def test_train(mps, model):
    recipe = make_recipe(model, load_task("synthetic"))
    expected = train(recipe, epochs=2, progress=False)
    with mps:
        found = train(recipe, epochs=2, progress=False)
    assert found.history["val_loss"] == pytest.approx(expected.history["val_loss"], rel=1e-5)
    assert found.test_accuracy == pytest.approx(expected.test_accuracy)
