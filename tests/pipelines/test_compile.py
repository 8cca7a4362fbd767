"""torch.compile, export, func, checkpointing and autocast, for every kind of layer."""

import gc
from unittest.mock import patch

import pytest
import torch
from torch.export import Dim, ShapesCollection
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn
from pyg_hetero_ext.kernels import numba_kernels
from pyg_hetero_ext.ops import autograd, library, segment_matmul
from pyg_hetero_ext.ops.operator import Operator, operator_for
from tests.helpers import (
    METADATA,
    assert_close,
    leaves,
    loss_of,
    typed_edges,
    with_grads,
)
from tests.pipelines.cases import CASES, hetero


@pytest.fixture(params=CASES)
def case(request, device):
    torch._dynamo.reset()
    build, draw = CASES[request.param]

    def inputs(n=11):
        return leaves(draw(n), torch.float64, device)

    model = build().to(device, torch.float64)
    model(*inputs())
    return model, inputs


def assert_same(function, model, inputs):
    wrt = [inputs, list(model.parameters())]
    assert_close(with_grads(function(*inputs), wrt), with_grads(model(*inputs), wrt))


def test_one_graph_for_changing_sizes(case):
    model, inputs = case
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in (17, 23, 29):
            assert_same(compiled, model, inputs(n))


def test_an_exported_program_equals_eager(case):
    model, inputs = case
    program = torch.export.export(model, tuple(inputs()), strict=False).module()
    other = inputs()
    assert_close(program(*other), model(*other))


def test_an_export_with_dynamic_sizes_takes_small_and_large_graphs(case):
    model, inputs = case
    given = tuple(leaves(inputs(17), torch.float32, next(model.parameters()).device))
    shapes = ShapesCollection()
    for tensor in tree_leaves(given):
        shapes[tensor] = dict.fromkeys(range(tensor.dim()), Dim.AUTO)
    program = torch.export.export(model.float(), given, dynamic_shapes=shapes, strict=False)
    assert all(float(sizes.upper) > 2**30 for sizes in program.range_constraints.values())
    other = leaves(inputs(29), torch.float32, next(model.parameters()).device)
    assert_close(program.module()(*other), model(*other), torch.float32)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older ones cannot export sparse inputs")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_export_with_sparse_features(layout):
    conv, edges, x = nn.RGCNConv(30, 4, 5), typed_edges(), torch.eye(17, 30)
    given = (x.to_sparse(layout=layout), *edges)
    assert_close(torch.export.export(conv, given).module()(*given), conv(x, *edges), torch.float32)


def test_make_fx_records_the_kernels(case):
    model, inputs = case
    model.requires_grad_(False)
    given, other = (tree_map(torch.Tensor.detach, inputs()) for _ in range(2))
    assert_close(make_fx(lambda given: model(*given))(given)(other), model(*other))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_is_refused_even_without_gradients():
    x, ptr, weight = torch.randn(5, 3), torch.tensor([0, 5]), torch.randn(1, 3, 2)
    with pytest.raises(NotImplementedError, match=r"use torch\.export"):
        torch.jit.trace(lambda x: segment_matmul(x, ptr, weight), x)


def test_func_grad(case):
    model, inputs = case
    given, parameters = inputs(), dict(model.named_parameters())
    found = torch.func.grad(lambda p, given: loss_of(torch.func.functional_call(model, p, given)))(
        parameters, tuple(given)
    )
    assert_close(list(found.values()), with_grads(model(*given), parameters)[1:])


def test_activation_checkpointing(case):
    model, inputs = case
    assert_same(lambda *given: checkpoint(model, *given, use_reentrant=False), model, inputs())


def test_autocast(case, device):
    model, inputs = case
    model, given = model.float(), leaves(inputs(), torch.float32, device)
    with torch.autocast(device.type, torch.bfloat16):
        out = model(*given)
    assert {t.dtype for t in tree_leaves(out)} == {torch.bfloat16}
    assert_close(out, model(*given), torch.bfloat16)
    assert all(grad.isfinite().all() for grad in with_grads(out, list(model.parameters()))[1:])


def test_compiled_code_sees_edits_takes_plans_and_skips_zeros():
    torch._dynamo.reset()
    conv, edges = nn.RGCNConv(2000, 4, 5).double(), typed_edges(300, 300, 900)
    compiled = torch.compile(conv, backend="aot_eager", fullgraph=True)
    for density in (0.002, 1):
        x = torch.randn(300, 2000).double() * (torch.rand(300, 2000) < density)
        assert_same(compiled, conv, (x, *edges))
        edges[0].data[0, ::2] = 0
    assert_same(compiled, conv, (x, conv.plan(*edges)))


def test_a_converted_model_compiles_before_its_first_call():
    torch._dynamo.reset()
    model = nn.to_hetero(pyg.GraphSAGE(6, 6, 2), METADATA).double()
    assert_same(torch.compile(model, backend="aot_eager", fullgraph=True), model, hetero(5))


def test_opcheck_passes_for_every_operator(monkeypatch):
    calls, run = {}, autograd.run

    def record(call, operands):
        spec = next(spec for spec in specs if operator_for(spec) is call.operator)
        rest = (call.extra, library.spell(spec), call.sizes, call.dtype, list(call.scalars))
        calls[spec[0], bool(call.operator.features)] = (operands, call.edges, *rest)
        return run(call, operands)

    specs = []
    with monkeypatch.context() as patch:
        patch.setattr(autograd, "run", record)
        patch.setattr(
            library, "operator_for", lambda spec: specs.append(spec) or operator_for(spec)
        )
        for build, draw in CASES.values():
            build()(*leaves(draw(7), torch.float32))
        words, (edge_index, edge_type) = torch.eye(300, 2000), typed_edges()
        nn.GATConv(2000, 2, dropout=0.5)(words, edge_index)
        nn.RGCNConv(2000, 2, 5)(words, edge_index, edge_type)
        nn.MessagePassing().propagate(edge_index, x=words.requires_grad_())
    assert {name for name, _ in calls} == set(Operator.by_name)
    for operands, *rest in calls.values():
        operands = [t.detach().requires_grad_(t.requires_grad) for t in operands]
        torch.library.opcheck(library.forward_op, (operands, *rest))
        constants = [t.detach() for t in operands]
        *outputs, ticket = library.forward_op(constants, *rest)
        needs = [t.requires_grad for t in operands]
        if any(needs):
            given = (ticket, outputs, [True] * len(outputs), needs, constants, *rest)
            torch.library.opcheck(library.backward_op, given)


def test_attention_over_few_edges_compiles():
    torch._dynamo.reset()
    kind = ("a", "to", "a")
    model = nn.HeteroConv({kind: pyg.GATConv(6, 4, add_self_loops=False)}).double()
    inputs = leaves(({"a": torch.randn(9000, 6)}, {kind: typed_edges()[0]}), torch.float64)
    assert_same(torch.compile(model, backend="aot_eager", fullgraph=True), model, inputs)


def test_a_compiled_step_scans_its_bag_of_words_once():
    conv, edges = nn.RGCNConv(2000, 2, 5), typed_edges()
    compiled, words = torch.compile(conv, fullgraph=True), torch.eye(300, 2000)
    for value in (1, 2):
        words.numpy()[3, 7] = value
        with patch.object(numba_kernels, "compress", wraps=numba_kernels.compress) as compress:
            found = with_grads(compiled(words, *edges), list(conv.parameters()))
        assert compress.call_count == 1
        assert_close(found, with_grads(conv(words, *edges), list(conv.parameters())), torch.float32)
    del found
    gc.collect()
    assert not library._held
