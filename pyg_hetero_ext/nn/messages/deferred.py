"""Running ``message`` on a stand-in for ``x_j``, which is not gathered unless it has to be.

A stand-in follows views, products with a number for each edge or head, and sums with a tensor of
its own shape. At any other use, every stand-in *becomes* the real tensor, by the very operations
that the user's code asked for. So the code runs once, and cannot tell the difference.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pyg_hetero_ext.nn.messages.product import Product, weighted

_METADATA = {"size", "dim", "numel", "ndimension", "__len__", "is_floating_point", "is_contiguous"}
_PROPERTIES = {"shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "requires_grad"}
_VIEWS = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}
_PRODUCTS = {"mul", "multiply", "__mul__", "__rmul__"}
_QUOTIENTS = {"div", "divide", "true_divide", "__truediv__"}
_SUMS = {"add", "__add__", "__radd__"}
# These read their arguments, and neither edit them nor return a part of them.
_READERS = {
    *("linear", "matmul", "__matmul__", "mm", "bmm", "cat", "concat", "stack", "sub", "__sub__"),
    *("__rsub__", "sum", "mean", "norm", "cosine_similarity", "sigmoid", "tanh", "abs", "square"),
    *("new_zeros", "new_ones", "new_full", "new_empty", "zeros_like", "ones_like"),
    *_PRODUCTS, *_QUOTIENTS, *_SUMS,
}  # fmt: skip
# These let memory be edited where no mode can see it.
_EXPOSING = {"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage"}
_EDITING = {
    "__setitem__",
    "__set__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__ipow__",
}


class _Value:
    """What a stand-in stands for: ``function(*arguments)``, where those may hold other values."""

    def __init__(self, product: Product, function: Callable[..., Tensor], arguments: Any) -> None:
        self.product, self.function, self.arguments = product, function, arguments
        self.real: Tensor | None = None
        self.stand_in: Any = None  # a weak reference

    def compute(self) -> Tensor:
        if self.real is None:
            args, kwargs = self.arguments
            args = [arg.compute() if isinstance(arg, _Value) else arg for arg in args]
            self.real = self.function(*args, **kwargs)
        return self.real


class StandIn(Tensor):
    value: _Value
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For code that no mode sees, such as TorchScript. Autograd has then used ``_Gather``."""
        if func._schema.is_mutable:
            raise RuntimeError(f"{func} cannot edit x_j here: pass it x_j.clone()")
        args, kwargs = tree_map_only(StandIn, lambda t: t.value.product.evaluate(), (args, kwargs))
        return func(*args, **(kwargs or {}))


class _Gather(torch.autograd.Function):
    """A stand-in's place in autograd's graph, which custom functions link to before modes run."""

    @staticmethod
    def forward(ctx: Any, product: Product, *_: Tensor | None) -> Tensor:
        ctx.product = product
        return _make_stand_in(product)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        x, source, _, weight, addend = ctx.product
        grad, to_weight = grad.reshape(source.size(0), -1), None
        to_x = torch.zeros_like(x).index_add(
            0, source, grad if weight is None else weighted(grad, weight)
        )
        if weight is not None:
            to_weight = (grad * x.index_select(0, source)).unflatten(1, (weight.size(1), -1)).sum(2)
        return None, to_x, to_weight, None if addend is None else grad


_gather = super(torch.autograd.Function, _Gather).apply


def _make_stand_in(product: Product) -> Tensor:
    x = product.x
    return Tensor._make_wrapper_subclass(StandIn, product.shape, dtype=x.dtype, device=x.device)


class Deferral(TorchFunctionMode):
    """Sees every torch call of the user's code, from ``stand_in`` until ``finish``.

    Attributes:
        obstacle: why the messages had to be stored, or ``None``.
        last_reader: the last operation that needed the gathered rows, and left them unchanged.
    """

    def __init__(self) -> None:
        super().__init__()
        self.values: list[_Value] = []
        self.read: list[Tensor] = []  # What the values will be computed from.
        self.obstacle: str | None = None
        self.last_reader: str | None = None
        self.has_grad = torch.is_grad_enabled()

    def stand_in(self, x: Tensor, source: Tensor) -> Tensor:
        """For ``x.index_select(0, source)``."""
        product = Product(x.flatten(1), source, torch.Size((source.size(0), *x.shape[1:])))
        return self._defer(product, torch.index_select, (x, 0, source), {})

    def _defer(self, product: Product, function: Any, args: Any, kwargs: Any) -> Tensor:
        given = [arg.value if type(arg) is StandIn else arg for arg in args]
        self.read += [arg for arg in given if isinstance(arg, Tensor)]
        value = _Value(product, function, (given, kwargs))
        stand_in = _gather(product, product.x, product.weight, product.addend)
        stand_in.value, value.stand_in = value, weakref.ref(stand_in)
        self.values.append(value)
        return stand_in

    @torch.compiler.disable  # Compiled code inside a message must not record this.
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.obstacle is not None:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if not any(type(arg) is StandIn for arg in _leaves((*args, *kwargs.values()))):
            if self._may_edit(name, args, kwargs):
                self.give_up(f"{name} edits a tensor that the messages are made of")
            return func(*args, **kwargs)
        if name == "__get__":
            name = func.__self__.__name__
        if name in _METADATA or name in _PROPERTIES:
            return func(*args, **kwargs)
        if torch.is_grad_enabled() == self.has_grad and "out" not in kwargs:
            product = _follow(name, func, args, kwargs)
            if product is not None:
                return self._defer(product, func, args, kwargs)
            if name in _READERS:
                args, kwargs = tree_map_only(StandIn, lambda t: t.value.compute(), (args, kwargs))
                self.last_reader = name
                return func(*args, **kwargs)
        self.give_up(f"{name} needs the messages themselves")
        return func(*args, **kwargs)

    def _may_edit(self, name: str, args: Any, kwargs: Any) -> bool:
        is_in_place = name.endswith("_") and not name.endswith("__")
        if not (is_in_place or name in _EDITING or name in _EXPOSING or kwargs.get("inplace")):
            args = ()
        targets = _leaves((*args[:1], kwargs.get("out")))
        edited = {_memory(t) for t in targets if isinstance(t, Tensor)}
        return bool(edited) and not edited.isdisjoint(map(_memory, self.read))

    def give_up(self, obstacle: str) -> None:
        """Turns every stand-in that still exists into its real tensor."""
        self.obstacle = self.obstacle or obstacle
        with torch.set_grad_enabled(self.has_grad):
            for value in self.values:
                stand_in = value.stand_in()
                if type(stand_in) is StandIn:
                    _swap(stand_in, value.compute())
                    value.real = stand_in

    def finish(self, holder: list[Any]) -> Product | Any:
        """The result of the user's code, which ``holder`` must have the only reference to."""
        if self.obstacle is not None or type(holder[0]) is not StandIn:
            reader = self.last_reader
            self.give_up(
                f"{reader} needs the messages themselves" if reader else "x_j is not in it"
            )
            return holder[0]
        value = holder.pop().value
        if all(other.stand_in() is None for other in self.values):
            return value.product
        self.give_up("the messages are kept after the call")
        return value.compute()


def _follow(name: str, func: Any, args: Any, kwargs: Any) -> Product | None:
    """The result of this call as a ``Product``, if it is one."""
    if not args:
        return None
    first, *rest = args
    if name in _VIEWS and type(first) is StandIn and StandIn not in map(type, rest):
        if "memory_format" in kwargs or torch.dtype in map(type, (*rest, *kwargs.values())):
            return None
        like = torch.empty(first.shape, dtype=first.dtype, device="meta")
        return first.value.product.viewed(func(like, *rest, **kwargs).shape)
    if name in ("neg", "__neg__") and len(args) == 1:
        return first.value.product.times(-1)
    if len(args) != 2 or kwargs:
        return None
    own, other = args if type(first) is StandIn else args[::-1]
    if name in _PRODUCTS:
        return own.value.product.times(other)
    if name in _SUMS:
        return own.value.product.plus(other)
    if name in _QUOTIENTS and own is first:
        product = own.value.product
        if type(other) in (int, float):
            return product.times(1 / other) if other else None
        if product.times(other) is not None:
            return product.times(other.to(product.x.dtype).reciprocal())
    return None


def _leaves(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (tuple, list)):
            yield from _leaves(value)
        else:
            yield value


def _memory(tensor: Tensor) -> Any:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _swap(stand_in: Tensor, real: Tensor) -> None:
    """``torch.utils.swap_tensors``, which would refuse tensors that autograd has saved."""
    stand_in.__class__, real.__class__ = real.__class__, stand_in.__class__
    stand_in.__dict__, real.__dict__ = real.__dict__, stand_in.__dict__
    torch._C._swap_tensor_impl(stand_in, real)
