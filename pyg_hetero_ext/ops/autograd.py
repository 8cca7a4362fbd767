"""A call as one autograd node, in eager code and under ``torch.func``.

An output that the loss does not use arrives as ``None``. Its relations are skipped, and their
parameters get ``None``, as they do in PyG.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import Function, forward_ad

from pyg_hetero_ext.graph.features import densify
from pyg_hetero_ext.ops.operator import Call, Grads, is_given
from pyg_hetero_ext.tracing import needs_twin

_requires_grad = attrgetter("requires_grad")


def run(call: Call, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """The call's outputs. Eager code skips the dispatcher, which costs more than small kernels."""
    if torch._C._is_tracing():  # It would not notice what a kernel does, and give wrong numbers.
        raise NotImplementedError(
            "pyg_hetero_ext does not support torch.jit; use torch.export, or for ONNX, dynamo=True"
        )
    if forward_ad._current_level >= 0:
        return twin(call, operands)
    if torch.is_grad_enabled() and any(map(_requires_grad, operands)):
        return _apply(call, *operands)
    return call.forward(operands)[0]


def twin(call: Call, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs of the operator's twin. Edges that can be read are checked and cached as ever."""
    if not (torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()):
        edges = list(map(_unwrapped, call.edges))
        if not any(map(_functorch.is_batchedtensor, edges)):
            call.edges, call.device = edges, (operands or edges)[0].device
            with temporarily_clear_interpreter_stack():
                call.topology = call.operator.topology(call)
    return call.twin(operands)


def _unwrapped(tensor: Tensor) -> Tensor:
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


class Fused(Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *operands: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = call.forward(operands)
        ctx.call, ctx.needs = call, ctx.needs_input_grad[1:]
        ctx.save_for_backward(*operands, *saved)
        ctx.set_materialize_grads(False)
        if len(outputs) > 1 and False in ctx.needs:
            constant = call.operator.constant_outputs(ctx.needs)
            ctx.mark_non_differentiable(*map(outputs.__getitem__, constant))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        tensors, needs = ctx.saved_tensors, ctx.needs
        given = (tensors[: len(needs)], tensors[len(needs) :], grads, needs)
        if (
            torch.is_grad_enabled()
            or torch._C._are_functorch_transforms_active()
            or forward_ad._current_level >= 0
            or any(map(_functorch.is_legacy_batchedtensor, filter(is_given, grads)))
        ):
            return None, *gradients(ctx.call, *given)
        return None, *ctx.call.backward(*given)


# Function.apply would look at every operand in Python, for the sake of torch.func.
_apply = super(Function, Fused).apply


class Transformed(Function):
    """``torch.func`` unwraps only a node's own inputs, so the call's integers are among them."""

    @staticmethod
    def forward(call: Call, extra: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        call.edges, call.extra = tensors[: len(call.edges)], extra
        outputs, call.saved = call.forward(tensors[len(call.edges) :])  # type: ignore[attr-defined]
        return tuple(outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.call, ctx.first = inputs[0], 2 + len(inputs[0].edges)
        ctx.save_for_backward(*inputs[ctx.first :])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        needs = ctx.needs_input_grad[ctx.first :]
        found = gradients(ctx.call, ctx.saved_tensors, ctx.call.saved, grads, needs)
        return *[None] * ctx.first, *found


def gradients(
    call: Call, operands: Sequence[Tensor], saved: Sequence[Tensor], grads: Grads, needs: Any
) -> Grads:
    """``call.backward``, as a node that can be differentiated again."""
    # The gradients may be batched, as under jacrev or is_grads_batched, or have tangents.
    if needs_twin() or any(map(_functorch.is_legacy_batchedtensor, filter(is_given, grads))):
        reached = call.operator.reached(tuple([grad is not None for grad in grads]), tuple(needs))
        places = [at for at, need in enumerate(reached) if need]
        return _replaced(
            [None] * len(needs), places, _twin_gradients(call, operands, grads, places)
        )
    return _Gradients.apply(_Pending(call, saved, tuple(needs)), *operands, *grads)


def _replaced(base: Sequence[Any], places: list[int], values: Sequence[Tensor]) -> list[Any]:
    changes = dict(zip(places, values))
    return [changes.get(at, tensor) for at, tensor in enumerate(base)]


def _twin_gradients(
    call: Call, operands: Sequence[Tensor], grads: Grads, places: list[int]
) -> tuple[Tensor, ...]:
    """The gradients of the operands at ``places``."""

    def outputs(*values: Tensor) -> list[Tensor]:
        found = call.twin(_replaced(operands, places, values))
        return [out for out, grad in zip(found, grads) if grad is not None]

    if not places:
        return ()
    pull = torch.func.vjp(outputs, *[operands[at] for at in places])[1]
    return pull([densify(grad) for grad in grads if grad is not None])


class _Pending:
    """No tuple, which ``torch.func`` would look into."""

    def __init__(self, call: Call, saved: Sequence[Tensor], needs: tuple[bool, ...]) -> None:
        self.call, self.saved, self.needs = call, saved, needs


class _Gradients(Function):
    @staticmethod
    def forward(pending: _Pending, *tensors: Any) -> Any:
        count, saved = len(pending.needs), pending.saved
        pending.saved = ()
        found = pending.call.backward(tensors[:count], saved, tensors[count:], pending.needs)
        # Autograd refuses in-place edits of views that a node returns.
        return tuple([g if g is None or g._base is None else g.clone() for g in found])

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.pending = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        """Differentiates the twin twice, so this stores a row for each edge."""
        call, tensors, count = ctx.pending.call, ctx.saved_tensors, len(upstream)
        inner = [at for at, grad in enumerate(upstream) if grad is not None]
        live = tuple([grad is not None for grad in tensors[count:]])
        wanted = ctx.needs_input_grad[1:]
        reached = (*call.operator.reached(live, wanted[:count]), *wanted[count:])
        outer = [at for at, need in enumerate(reached) if need]
        if not inner or not outer:
            return (None,) * (1 + len(tensors))

        def first_derivatives(*values: Tensor) -> tuple[Tensor, ...]:
            given = _replaced(tensors, outer, values)
            return _twin_gradients(call, given[:count], given[count:], inner)

        pull = torch.func.vjp(first_derivatives, *[tensors[at] for at in outer])[1]
        found = pull(tuple([upstream[at] for at in inner]))
        return None, *_replaced([None] * len(tensors), outer, found)
