import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import nn as pyg

from pyg_hetero_ext import policy
from pyg_hetero_ext.nn.hetero_linear import HeteroDictLinear, HeteroLinear
from tests.helpers import assert_close, assert_same_model, leaves, loss_of, with_grads

ORDERS = pytest.mark.parametrize("in_order", [True, False], ids=["sorted", "unsorted"])
# On both sides of the number of types from which they share a call.
COUNTS = pytest.mark.parametrize("count", [2, 7])


@pytest.fixture(params=[False, True], ids=["operator", "by row"])
def either_way(request, monkeypatch):
    """Small inputs on both sides of the size from which the operator runs."""
    if not request.param:
        monkeypatch.setattr(policy.NUMBA, "tiny_rows", 0)


def types_of(rows, in_order, count=4):
    """Type 1 has no rows."""
    types = torch.randint(count - 1, (rows,))
    types += types > 0
    return types.sort()[0] if in_order else types


def formula(layer, x, types):
    out = torch.einsum("ni,nio->no", x, layer.weight[types.long()])
    return out if layer.bias is None else out + layer.bias[types.long()]


def check(layer, x, types, dtype=torch.float64, device="cpu", call=None):
    exact = copy.deepcopy(layer.to(dtype)).double()
    x, exact_x = leaves(x.to(dtype), dtype, device), leaves(x.to(dtype), torch.float64)
    out = (layer.to(device) if call is None else call)(x, types.to(device))
    assert out.dtype == dtype
    expected = with_grads(formula(exact, exact_x, types), [exact_x, *exact.parameters()])
    assert_close(with_grads(out, [x, *layer.parameters()]), expected, dtype)


@ORDERS
@pytest.mark.parametrize("bias", [True, False])
def test_matches_the_formula(kernel_device, dtype, in_order, bias):
    layer = HeteroLinear(7, 3, 4, bias=bias)
    check(layer, torch.randn(300, 7), types_of(300, in_order), dtype, kernel_device)


@ORDERS
@pytest.mark.parametrize("width", [5, -1])
def test_equals_pyg(regime, in_order, width):
    ours, theirs = (layer(width, 3, 4, in_order) for layer in (HeteroLinear, pyg.HeteroLinear))
    assert_same_model(ours, theirs, torch.randn(90, 5), types_of(90, in_order))
    assert (repr(ours), list(ours.state_dict())) == (repr(theirs), list(theirs.state_dict()))


@given(st.lists(st.integers(0, 4), max_size=30), st.integers(0, 9), st.integers(0, 9), st.data())
def test_any_types_whatever_is_sorted_claims(either_way, types, width_in, width_out, data):
    layer = HeteroLinear(width_in, width_out, 5, data.draw(st.booleans()))
    torch.nn.init.normal_(layer.bias)
    kind = data.draw(st.sampled_from([torch.long, torch.int32, torch.uint8]))
    types = sorted(types) if data.draw(st.booleans()) else types
    check(layer, torch.randn(len(types), width_in), torch.tensor(types, dtype=kind))


def test_zero_rows(kernel_device):
    check(HeteroLinear(7, 3, 4), torch.randn(0, 7), types_of(0, True), device=kernel_device)


@ORDERS
@pytest.mark.parametrize("trains", ["x", "weight", "bias"])
def test_only_what_trains_gets_a_gradient(kernel_device, either_way, in_order, trains):
    layer = HeteroLinear(5, 3, 4).to(kernel_device, torch.float64)
    x, types = torch.randn(20, 5).to(layer.weight), types_of(20, in_order).to(kernel_device)
    named = {"x": x, **dict(layer.named_parameters())}
    for name, tensor in named.items():
        tensor.requires_grad_(name == trains)
    loss_of(layer(x, types)).backward()
    expected = with_grads(formula(layer, x, types), [named[trains]])[1]
    assert_close({k: t.grad for k, t in named.items()}, dict.fromkeys(named) | {trains: expected})


@ORDERS
def test_many_rows_keep_their_digits(in_order):
    layer, x, types = HeteroLinear(2, 2, 4), torch.rand(400_000, 2), types_of(400_000, in_order)
    exact = copy.deepcopy(layer).double()
    layer(x, types).backward(x)
    formula(exact, x.double(), types).backward(x.double())
    assert_close(*([p.grad for p in m.parameters()] for m in (layer, exact)), torch.float32)


def test_an_edited_type_vector_is_sorted_again(either_way):
    layer, x, types = HeteroLinear(5, 3, 4), torch.randn(20, 5), types_of(20, False)
    check(layer, x, types)
    types.numpy()[3] = 1
    check(layer, x, types)
    with pytest.raises(IndexError, match=r"the type 3, outside the range \[0, 3\)"):
        HeteroLinear(5, 3, 3)(x, types)


def test_leading_axes_and_strided_or_sparse_input(either_way):
    layer, x = HeteroLinear(5, 3, 4).double(), torch.randn(2, 6, 5).double()
    types = types_of(24, False)[::2]
    expected = formula(layer, x.flatten(0, 1), types)
    assert_close(layer(x, types.view(2, 6)), expected.view(2, 6, 3))
    assert_close(layer(x.flatten(0, 1).to_sparse_csr(), types), expected)


@ORDERS
def test_second_derivatives(either_way, in_order):
    layer, types = HeteroLinear(3, 2, 4).double(), types_of(9, in_order)

    def apply(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, (x, types)) ** 2

    inputs = leaves([torch.randn(9, 3), layer.weight, layer.bias], torch.float64)
    assert torch.autograd.gradgradcheck(apply, inputs, fast_mode=True)


@ORDERS
def test_autocast(either_way, in_order):
    layer, x, types = HeteroLinear(5, 3, 4), torch.randn(20, 5), types_of(20, in_order)
    expected = with_grads(formula(layer, x, types), list(layer.parameters()))
    with torch.autocast("cpu"):
        outs = [layer(x, types), layer(x.bfloat16(), types)]
    for out in outs:
        assert out.dtype == torch.bfloat16
        assert_close(with_grads(out, list(layer.parameters())), expected, torch.bfloat16)


def test_a_lazy_layer_loads_and_then_compiles_to_one_graph():
    torch._dynamo.reset()
    layer, saved = HeteroLinear(-1, 3, 4), pyg.HeteroLinear(5, 3, 4).state_dict()
    layer.load_state_dict(HeteroLinear(-1, 3, 4).state_dict())
    layer.load_state_dict(saved)
    assert layer.in_channels == 5 and torch.equal(layer.weight, saved["weight"])
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, in_order in ((20, True), (31, False)):
        check(layer, torch.randn(rows, 5), types_of(rows, in_order), call=compiled)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        HeteroLinear(-1, 3, 5, bias=False).load_state_dict({"weight": saved["weight"]})


def test_lazy_layers_draw_pygs_weights_even_in_inference_mode():
    x, types, found = torch.randn(9, 5), types_of(9, False), []
    for by_vector, by_key, mode in (
        (HeteroLinear, HeteroDictLinear, True),
        (pyg.HeteroLinear, pyg.HeteroDictLinear, False),
    ):
        torch.manual_seed(1)
        layers = torch.nn.ModuleList([by_vector(-1, 3, 4), by_key({"a": -1, "b": 5}, 3)])
        with torch.inference_mode(mode):
            layers[0](x, types)
            layers[1]({"a": x, "b": x})
        outs = [layers[0](x, types), layers[1]({"a": x, "b": x})]
        found.append(with_grads(outs, list(layers.parameters())))
    assert_close(*found, torch.float32)


def test_keyword_arguments_size_lazy_layers():
    x = torch.randn(9, 5)
    assert HeteroLinear(-1, 3, 4)(x=x, type_vec=types_of(9, False)).shape == (9, 3)
    assert HeteroDictLinear(-1, 3, ["a"])(x_dict={"a": x})["a"].shape == (9, 3)


def test_a_subclass_or_a_patch_multiplies_in_its_own_way():
    def doubled(base):
        class Doubled(base):
            def forward_naive(self, x, type_ptr):
                return 2 * super().forward_naive(x, type_ptr)

        return Doubled(5, 3, 4)

    x, types, theirs = torch.randn(20, 5).double(), types_of(20, False), doubled(pyg.HeteroLinear)
    assert_same_model(doubled(HeteroLinear), theirs, x, types)
    patched = HeteroLinear(5, 3, 4).double()
    patched.bias, patched.forward_naive = theirs.bias, theirs.forward_naive
    assert_close(patched(x, types), theirs(x, types))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"type_vec": torch.tensor([0, 1, 4])}, IndexError, r"type_vec .* type 4, .* \[0, 4\)"),
        ({"type_vec": torch.tensor([4, 1, 0])}, IndexError, "type_vec holds the type 4"),
        ({"type_vec": torch.tensor([0, 2**40, 0])}, IndexError, f"the type {2**40}"),
        ({"type_vec": torch.tensor([-1, 0, 1])}, IndexError, "type_vec holds the type -1"),
        ({"type_vec": torch.tensor([0, 1])}, ValueError, r"type_vec .* \[3\], got \[2\]"),
        ({"type_vec": torch.zeros(3)}, TypeError, "type_vec .* torch.float32"),
        ({"type_vec": [0, 1, 2]}, TypeError, "type_vec must be a tensor, got list"),
        ({"x": torch.ones(3, 6)}, ValueError, r"x must have shape \[3, 5\], got \[3, 6\]"),
        ({"x": torch.ones(5)}, ValueError, r"x must have shape \[rows, 5\], got \[5\]"),
        ({"x": torch.ones(3, 5).double()}, TypeError, "x has dtype torch.float64"),
        ({"x": None}, TypeError, "x must be a tensor, got NoneType"),
    ],
)
def test_bad_input(either_way, change, kind, message):
    with pytest.raises(kind, match=message):
        HeteroLinear(5, 3, 4)(**{"x": torch.ones(3, 5), "type_vec": torch.arange(3)} | change)


def test_a_bias_of_another_shape_is_refused():
    layer = HeteroLinear(5, 3, 4)
    layer.bias = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(ValueError, match=r"bias must have shape \[4, 3\], got \[3\]"):
        layer(torch.ones(3, 5), torch.arange(3))


def features(count):
    """In another order than the layer's, and the first type has no rows."""
    return {f"t{at}": torch.randn(3 * at, 2 + at).double() for at in reversed(range(count))}


def dict_layers(count, **options):
    widths = {f"t{at}": 2 + at for at in range(count)}
    ours, theirs = (k(widths, 3, **options) for k in (HeteroDictLinear, pyg.HeteroDictLinear))
    ours.double().load_state_dict(theirs.double().state_dict())
    return ours, theirs


@COUNTS
@pytest.mark.parametrize("bias", [True, False])
def test_dicts_equal_pygs(regime, count, bias):
    (ours, theirs), x = dict_layers(count + 1, bias=bias), features(count)
    x["unknown"] = torch.ones(2, 2)
    for _ in range(2):
        assert_same_model(ours, theirs, x)
    assert list(ours(x)) == list(theirs(x))
    assert (repr(ours), ours.types) == (repr(theirs), theirs.types)
    assert list(ours.state_dict()) == list(theirs.state_dict())


@COUNTS
def test_an_unused_type_gets_no_gradient(count):
    layer, x = dict_layers(count)[0], features(count)
    for _ in range(2):
        layer(x)["t1"].sum().backward()
    reached = [name for name, p in layer.named_parameters() if p.grad is not None]
    assert reached == ["lins.t1.weight", "lins.t1.bias"]


@COUNTS
def test_hooks_and_other_modules_are_obeyed_after_a_first_call(count):
    layers, x = dict_layers(count), features(count)
    for edit in (
        lambda lins: None,
        lambda lins: lins["t1"].register_forward_hook(lambda _, __, out: 2 * out),
        lambda lins: lins.update({"t1": torch.nn.Tanh(), "added": torch.nn.Sigmoid()}),
    ):
        for layer in layers:
            edit(layer.lins)
        for given_x in (x, x, x | {"added": x["t1"], "t0": torch.ones(2, 3, 2).double()}):
            assert_close(*[layer(given_x) for layer in layers])


@COUNTS
def test_lazy_dicts_size_each_type_when_it_comes_and_load(count):
    x = features(count)
    layer, loaded = (HeteroDictLinear(-1, 3, list(x)).double() for _ in range(2))
    layer({"t0": x["t0"], "unknown": x["t1"]})
    expected = layer(x)
    loaded.load_state_dict(layer.state_dict())
    assert loaded.in_channels == {kind: t.size(1) for kind, t in x.items()}
    torch._dynamo.reset()
    assert_close(torch.compile(loaded, fullgraph=True, backend="aot_eager")(x), expected)
    assert_close(pickle.loads(pickle.dumps(layer))(x), expected)
    with torch.autocast("cpu"):
        low = layer.float()({kind: t.float() for kind, t in x.items()})
    assert low["t1"].dtype == torch.bfloat16
    assert_close(low, expected, torch.bfloat16)


def test_any_string_names_a_type_and_pygs_keys_stay():
    accepted = ["copy", "get", "论文", "a b"]
    names = [*accepted, "a.b", "a#b", "type", "<type>", "items", "key_of", ""]
    layer = HeteroDictLinear(-1, 3, names)
    x = {name: torch.randn(2, 1 + at) for at, name in enumerate(names)}
    assert_close(layer(x), {name: layer.lins[name](x[name]) for name in names}, torch.float32)
    assert list(layer.in_channels) == layer.types == names
    assert set(pyg.HeteroDictLinear(1, 3, accepted).state_dict()) < set(layer.state_dict())


@COUNTS
@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        (torch.ones(2, 9).double(), ValueError, r"x_dict\['t1'\] .* got \[2, 9\]"),
        (torch.ones(2, 3), TypeError, r"x_dict\['t1'\] has dtype torch.float32"),
        (None, TypeError, r"x_dict\['t1'\] must be a tensor, got NoneType"),
    ],
)
def test_bad_features(count, value, kind, message):
    layer, x = dict_layers(count)[0], features(count)
    layer(x)
    with pytest.raises(kind, match=message):
        layer(x | {"t1": value})


def test_bad_arguments():
    with pytest.raises(ValueError, match="num_types must be positive, got 0"):
        HeteroLinear(2, 2, 0)
    with pytest.raises(TypeError, match="types must be strings, got 1"):
        HeteroDictLinear(2, 2, [1])
    with pytest.raises(ValueError, match="'types' do not match"):
        HeteroDictLinear({"a": 2}, 2, ["b"])
    with pytest.raises(TypeError, match="x_dict must be a dict keyed by type, got Tensor"):
        HeteroDictLinear(-1, 2, ["a"])(torch.ones(2, 2))
