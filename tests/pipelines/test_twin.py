"""What runs on the operators' twins: ONNX, vmap, Jacobians and forward-mode differentiation."""

import importlib.util

import pytest
import torch
from torch.autograd import forward_ad
from torch.export import Dim, ShapesCollection
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn
from tests.helpers import (
    METADATA,
    Stack,
    assert_close,
    hetero_graph,
    leaves,
    loss_of,
    random_edges,
    typed_edges,
    with_grads,
)
from tests.pipelines import cases
from tests.pipelines.cases import hetero, typed


def plain(n):
    return typed(n)[:2]


def converted(make, **options):
    return lambda: nn.to_hetero(Stack(make(), torch.nn.Tanh()), METADATA, **options)


CASES = cases.CASES | {
    "rgcn_blocks": (lambda: nn.RGCNConv(6, 4, 5, num_blocks=2), typed),
    "rgcn_node": (lambda: nn.FastRGCNConv(6, 4, 5, norm="node"), typed),
    "rgcn_table": (lambda: nn.RGCNConv(40, 4, 5), lambda n: (torch.arange(n), *typed(n)[1:])),
    "gat_edges": (
        lambda: nn.GATConv(6, 5, 3, False, edge_dim=2, residual=True),
        lambda n: (*plain(n), torch.randn(5 * n, 2)),
    ),
    "gatv2_edges": (
        lambda: nn.GATv2Conv(6, 5, 3, edge_dim=2),
        lambda n: (*plain(n), torch.randn(5 * n, 2)),
    ),
    "sage": (lambda: nn.SAGEConv(6, 5, normalize=True), plain),
    "graph_conv": (lambda: nn.GraphConv(6, 5), lambda n: (*plain(n), torch.rand(5 * n))),
    "dict_linear": (lambda: nn.HeteroDictLinear(6, 4, METADATA[0]), lambda n: hetero(n)[:1]),
    "converted_gcn": (converted(lambda: pyg.GCNConv(6, 4)), hetero),
    "converted_gin": (converted(lambda: pyg.GINConv(pyg.Linear(6, 4)), aggr="semantic"), hetero),
    "bases": (lambda: nn.to_hetero_with_bases(Stack(pyg.SAGEConv(6, 4)), METADATA, 2), hetero),
}


@pytest.fixture(params=CASES)
def case(request):
    """A function of the first float input or else of the first parameter; and its value."""
    build, draw = CASES[request.param]
    model, given = build().double(), tree_map(torch.Tensor.detach, leaves(draw(7), torch.float64))
    model(*given)
    flat, layout = tree_flatten((given, dict(model.named_parameters())))
    at = next(at for at, t in enumerate(flat) if t.dim() > 1 and t.is_floating_point())

    def function(x):
        arguments, parameters = tree_unflatten([*flat[:at], x, *flat[at + 1 :]], layout)
        out = torch.func.functional_call(model, parameters, tuple(arguments))
        return torch.cat([t.flatten() for t in tree_leaves(out)])

    return function, flat[at].detach()


def test_vmap(case):
    function, x = case
    batch = torch.randn(3, *x.shape).double().requires_grad_()
    looped = torch.stack([function(own) for own in batch])
    assert_close(with_grads(torch.vmap(function)(batch), batch), with_grads(looped, batch))


def test_jacobians_in_every_mode(case):
    function, x = case
    expected = torch.autograd.functional.jacobian(function, x)
    assert_close(torch.func.jacrev(function)(x), expected)
    assert_close(torch.func.jacfwd(function)(x), expected)
    assert_close(torch.autograd.functional.jacobian(function, x, vectorize=True), expected)
    tangent = torch.randn_like(x)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent
    assert_close(found, expected.flatten(1) @ tangent.flatten())


def test_hessian_vector_products_equal_differences_of_the_kernels_gradients(case):
    function, x = case
    gradient, tangent = torch.func.grad(lambda x: function(x).square().sum()), torch.randn_like(x)
    forward = torch.func.jvp(gradient, (x,), (tangent,))[1]
    assert_close(forward, torch.func.vjp(gradient, x)[1](tangent)[0])
    difference = (gradient(x + 1e-7 * tangent) - gradient(x - 1e-7 * tangent)) / 2e-7
    assert_close(forward, difference, torch.float32)


def test_gradients_for_each_graph_of_a_batch():
    conv = nn.SAGEConv(6, 4).double()
    x, edges = torch.randn(3, 9, 6).double(), torch.stack([random_edges(9, 9, 20) for _ in "abc"])

    def loss(parameters, *graph):
        return loss_of(torch.func.functional_call(conv, parameters, graph))

    parameters = dict(conv.named_parameters())
    found = torch.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, x, edges)
    for at in range(3):
        expected = torch.func.grad(loss)(parameters, x[at], edges[at])
        assert_close({name: grad[at] for name, grad in found.items()}, expected)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_under_vmap(randomness):
    conv, (x, edges) = nn.HANConv(6, 4, METADATA, 2, dropout=0.5).double(), hetero_graph()
    torch.manual_seed(1)
    expected = conv(x, edges)["a"]
    torch.manual_seed(1)
    run = torch.vmap(lambda a: conv({**x, "a": a}, edges)["a"], randomness=randomness)
    first, second = run(x["a"].expand(2, -1, -1))
    assert_close(first, expected)
    assert torch.equal(first, second) == (randomness == "same")


def test_bad_edges_are_refused_under_vmap():
    conv, (edge_index, edge_type) = nn.RGCNConv(6, 4, 3), typed_edges()
    with pytest.raises(IndexError, match="edge_type holds the relation 3"):
        torch.vmap(lambda x: conv(x, edge_index, edge_type))(torch.randn(2, 17, 6))


@pytest.mark.skipif(not importlib.util.find_spec("onnxscript"), reason="needs onnxscript")
@pytest.mark.parametrize("name", CASES)
def test_onnx_with_dynamic_sizes(name):
    import onnxruntime

    build, draw = CASES[name]

    def inputs(n):
        return tuple(tree_map(torch.Tensor.detach, leaves(draw(n), torch.float32)))

    model, given, shapes = build().eval(), inputs(17), ShapesCollection()
    model(*given)
    for tensor in tree_leaves(given):
        shapes[tensor] = dict.fromkeys(range(tensor.dim()), Dim.AUTO)
    shapes = shapes.dynamic_shapes(model, given)
    # torch takes a last argument that is a dict for the keywords.
    program = torch.onnx.export(model, (*given, {}), dynamo=True, dynamic_shapes=shapes)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    names = [value.name for value in session.get_inputs()]
    for n in (29, 3):
        other = inputs(n)
        found = session.run(None, dict(zip(names, [t.numpy() for t in tree_leaves(other)])))
        assert_close(list(map(torch.from_numpy, found)), tree_leaves(model(*other)), torch.float32)
