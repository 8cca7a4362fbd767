"""Every operator as the same two ``torch.library`` ops, for compiled and exported code.

A graph's sorted edges, and what a forward pass saves, have shapes that depend on data. So they stay
here, for as long as the *ticket* lives that the forward op returns. A backward op whose ticket was
copied runs the forward pass again.
"""

import ast
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from pyg_hetero_ext.ops import autograd
from pyg_hetero_ext.ops.operator import Call, Grads, Operator, Spec, operator_for
from pyg_hetero_ext.tracing import needs_twin

_CALL = "Tensor[] operands, Tensor[] edges, Tensor? extra, str spec, SymInt[] sizes"
_CALL += ", ScalarType dtype, float[] scalars"
# Looking a graph up may wait for the device, which a CUDA graph would not replay.
_TAGS: Any = (
    {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)
_held: "weakref.WeakKeyDictionary[UntypedStorage, tuple[Call, Sequence[Tensor]]]"
_held = weakref.WeakKeyDictionary()


@torch.compiler.assume_constant_result
def spell(spec: Spec) -> str:
    return repr(spec)


@functools.lru_cache(1024)
def _operator(text: str) -> Operator:
    return operator_for(ast.literal_eval(text))


def _call(edges: Any, extra: Any, text: str, sizes: Any, dtype: torch.dtype, scalars: Any) -> Call:
    return Call(_operator(text), edges, sizes, dtype, scalars, extra)


def _redeem(ticket: Tensor, operands: Any, *arguments: Any) -> tuple[Call, Sequence[Tensor]]:
    fresh, held = _call(*arguments), _held.get(ticket.untyped_storage())
    if held is not None and held[0].operator is fresh.operator:
        return held
    return fresh, fresh.forward([operand.detach() for operand in operands])[1]


def _unshared(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """An op's outputs may not even be disjoint parts of one buffer."""
    whole = tensor.untyped_storage().nbytes() == tensor.nbytes and tensor._base is None
    return tensor.to(dtype, copy=not whole)


def _forward(operands: list[Tensor], *arguments: Any) -> list[Tensor]:
    call, ticket = _call(*arguments), torch.zeros(1, dtype=torch.int8, device="cpu")
    outputs, saved = call.forward(operands)
    _held[ticket.untyped_storage()] = call, saved
    return [*[_unshared(out, out.dtype) for out in outputs], ticket]


def _fake_forward(operands: list[Tensor], *arguments: Any) -> list[Tensor]:
    call = _call(*arguments)
    like = torch.empty(0, device=(operands or call.edges)[0].device)
    ticket = torch.empty(1, dtype=torch.int8, device="cpu")
    return [*call.operator.allocate(call.sizes, like, call.dtype), ticket]


def _backward(
    ticket: Tensor,
    grads: list[Tensor],
    live: list[bool],
    needs: list[bool],
    operands: Any,
    *rest: Any,
) -> list[Tensor]:
    call, saved = _redeem(ticket, operands, *rest)
    given = iter(grads)
    by_output = [next(given) if alive else None for alive in live]
    found = call.backward(operands, saved, by_output, tuple(needs))
    return [_unshared(grad, x.dtype) for grad, x in zip(found, operands) if grad is not None]


def _fake_backward(
    _: Tensor, __: Any, ___: Any, needs: list[bool], operands: Any, *rest: Any
) -> Any:
    return [operand.new_empty(operand.shape) for operand, need in zip(operands, needs) if need]


class TracedCall(Call):
    """A call that goes through the ops, so that a tracer records it. It saves its ticket."""

    def __init__(
        self, text: str, edges: Any, extra: Any, sizes: Any, dtype: Any, scalars: Any
    ) -> None:
        super().__init__(_operator(text), edges, sizes, dtype, scalars, extra)
        self.text = text

    def _arguments(self, operands: Sequence[Tensor]) -> tuple[Any, ...]:
        given = (list(operands), list(self.edges), self.extra, self.text)
        return *given, list(self.sizes), self.dtype, list(self.scalars)

    def forward(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        *outputs, ticket = forward_op(*self._arguments(operands))
        return outputs, [ticket]

    def backward(
        self, operands: Sequence[Tensor], saved: Sequence[Tensor], grads: Grads, needs: Any
    ) -> list[Tensor | None]:
        live = tuple([grad is not None for grad in grads])
        needs, given = (
            self.operator.reached(live, tuple(needs)),
            [g for g in grads if g is not None],
        )
        if True not in needs:
            return [None] * len(needs)
        found = iter(backward_op(saved[0], given, live, needs, *self._arguments(operands)))
        return [next(found) if need else None for need in needs]


def _setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    operands, edges, extra, *ctx.constants = inputs
    ctx.count = len(operands)
    ctx.save_for_backward(output[-1], extra, *operands, *edges)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: Grads) -> tuple[Any, ...]:
    ticket, extra, *tensors = ctx.saved_tensors
    call = TracedCall(ctx.constants[0], tensors[ctx.count :], extra, *ctx.constants[1:])
    given = (tensors[: ctx.count], [ticket], grads[:-1], ctx.needs_input_grad[0])
    found = autograd.gradients(call, *given) if torch.is_grad_enabled() else call.backward(*given)
    # A list of tensors takes a list of Nones.
    rest = [[None] * len(n) if isinstance(n, list) else None for n in ctx.needs_input_grad[1:]]
    return list(found), *rest


def _register(name: str, real: Any, fake: Any, arguments: str) -> Any:
    definition: Any = torch.library.custom_op(
        f"pyg_hetero_ext::{name}",
        real,
        mutates_args=(),
        schema=f"({arguments}) -> Tensor[]",
        **_TAGS,
    )
    definition.register_fake(fake)
    return definition


_register("forward", _forward, _fake_forward, _CALL).register_autograd(
    _differentiate, setup_context=_setup
)
_register(
    "backward",
    _backward,
    _fake_backward,
    f"Tensor ticket, Tensor[] grads, bool[] live, bool[] needs, {_CALL}",
)
forward_op = torch.ops.pyg_hetero_ext.forward.default
backward_op = torch.ops.pyg_hetero_ext.backward.default


def apply(
    spec: Spec,
    operands: list[Tensor],
    edges: list[Tensor],
    sizes: list[int],
    dtype: torch.dtype,
    scalars: Sequence[float] = (),
    extra: Tensor | None = None,
    scope: object = None,
    sorted_side: int | None = None,
) -> Sequence[Tensor]:
    """The outputs of the operator that ``spec`` describes, whether or not the code is traced.

    ``Call`` explains the arguments.
    """
    is_compiling = torch.compiler.is_compiling()
    transformed = not is_compiling and torch._C._are_functorch_transforms_active()
    is_recorded = is_compiling or torch._C._len_torch_dispatch_stack() > 0
    if (transformed or is_recorded) and needs_twin():
        call = Call(operator_for(spec), edges, sizes, dtype, scalars, extra)
        return autograd.twin(call, operands)
    if not is_recorded:
        call = Call(operator_for(spec), edges, sizes, dtype, scalars, extra, scope, sorted_side)
        if transformed:
            return autograd.Transformed.apply(call, extra, *edges, *operands)
        return autograd.run(call, operands)
    if transformed:
        call = TracedCall(spell(spec), edges, extra, sizes, dtype, scalars)
        return autograd.Transformed.apply(call, extra, *edges, *operands)
    return forward_op(operands, edges, extra, spell(spec), sizes, dtype, list(scalars))[:-1]
