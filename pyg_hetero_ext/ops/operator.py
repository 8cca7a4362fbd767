"""One definition of an operator, served three ways.

Compiled and exported code calls a ``torch.library`` custom op. ``torch.func`` calls that op
through an ``autograd.Function``. Eager code skips the dispatcher, which costs more than a small
graph's kernels, and keeps its plans for the backward pass.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyg_hetero_ext import kernels
from pyg_hetero_ext.ops.scan import redeem, ticket_for
from pyg_hetero_ext.plan.features import Features
from pyg_hetero_ext.plan.graph import Graph

Operands = Sequence[Tensor | None]
_SCHEMA = "(Tensor[] tensors, SymInt[] layout, str names, int[] flags, float[] scalars) -> Tensor[]"
_DENSE, _SCANNED, _TICKETED = range(3)  # How the first operand is read.
_HALF = {torch.float16, torch.bfloat16}


class Call(NamedTuple):
    """All that an operator is given besides its operands."""

    graph: Graph
    flags: tuple[int, ...] = ()
    scalars: tuple[float, ...] = ()
    features: Features | None = None  # of the first operand
    traced: bool = False


class Operator:
    """A function of a graph and tensors, registered as ``pyg_hetero_ext::name``.

    Args:
        compute: ``(back end, call, operands) -> outputs``, on contiguous tensors.
        allocate: ``(call, operands) -> outputs``, empty but of the right shapes and dtypes.
        gradient: ``(call, operands, outputs, grads, needs) -> a gradient per operand``.
        keeps_outputs: whether ``gradient`` reads ``outputs``.
    """

    def __init__(
        self,
        name: str,
        compute: Callable[[ModuleType, Call, Any], Sequence[Tensor]],
        allocate: Callable[[Call, Any], Sequence[Tensor]],
        gradient: Callable[..., Operands] | None = None,
        keeps_outputs: bool = False,
    ) -> None:
        self.compute, self.allocate, self.gradient = compute, allocate, gradient
        self.keeps_outputs = keeps_outputs
        # Looking a plan up may wait for the device, which a CUDA graph would not replay.
        unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
        definition = torch.library.custom_op(
            f"pyg_hetero_ext::{name}",
            self._run_packed,
            mutates_args=(),
            schema=_SCHEMA,
            **({"tags": (unsafe,)} if unsafe else {}),
        )
        definition.register_fake(lambda *packed: list(allocate(*_unpack(*packed))))
        if gradient is not None:
            definition.register_autograd(self._packed_backward, setup_context=self._packed_setup)
        self.op = getattr(torch.ops.pyg_hetero_ext, name).default

    def __call__(self, call: Call, *operands: Tensor | None) -> Sequence[Tensor]:
        if torch.compiler.is_compiling():
            return self.op(*pack(call, operands))
        if torch._C._are_functorch_transforms_active():
            tensors, *rest = pack(call, operands)
            return _Transformed.apply(self, _Opaque(rest), *tensors)
        if call.traced or torch._C._len_torch_dispatch_stack():
            return self.op(*pack(call, operands))
        if torch._C._is_tracing() or forward_ad._current_level >= 0:
            _refuse_unseen(operands)
        if torch.is_grad_enabled():
            for operand in operands:
                if operand is not None and operand.requires_grad:
                    return _Eager.apply(self, call, *operands)
        return self.run(call, operands)

    def run(self, call: Call, operands: Operands) -> Sequence[Tensor]:
        present = [t for t in operands if t is not None]
        device = (present or call.graph.tensors)[0].device
        kind = device.type
        if torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return self.run(call, operands)
        if kind == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.run(call, operands)
        backend = kernels.backend(device)
        skipped = 0 if call.features is None else 1  # Features reads its tensor itself.
        dense = [None if t is None else _in_memory(t) for t in operands[skipped:]]
        if backend.SUPPORTS_HALF or _HALF.isdisjoint([t.dtype for t in present[skipped:]]):
            return self.compute(backend, call, [*operands[:skipped], *dense])
        dense = [t.float() if t is not None and t.dtype in _HALF else t for t in dense]
        results = self.compute(backend, call, [*operands[:skipped], *dense])
        outputs = self.allocate(call, operands)
        return [out.copy_(result) for out, result in zip(outputs, results, strict=True)]

    def _run_packed(self, *packed: Any) -> list[Tensor]:
        call, operands = _unpack(*packed)
        if call.features is not None:
            call = call._replace(features=redeem(call.features))
        return list(self.run(call, operands))

    def _packed_setup(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        tensors, *ctx.rest = inputs
        ctx.num_inputs = len(tensors)
        ctx.save_for_backward(*tensors, *(output if self.keeps_outputs else ()))

    def _packed_backward(self, ctx: Any, grads: Operands) -> tuple[Any, ...]:
        # Lists of numbers take a list of Nones.
        rest = [[None] * len(n) if isinstance(n, list) else None for n in ctx.needs_input_grad[1:]]
        return self.packed_gradient(ctx, grads, ctx.needs_input_grad[0]), *rest

    def packed_gradient(self, ctx: Any, grads: Operands, needs: Sequence[bool]) -> Operands:
        assert self.gradient is not None
        saved = ctx.saved_tensors
        call, operands = _unpack(saved[: ctx.num_inputs], *ctx.rest)
        first = ctx.num_inputs - sum([t is not None for t in operands])
        given = iter(needs[first:])
        needs = [t is not None and next(given) for t in operands]
        found = self.gradient(call, operands, saved[ctx.num_inputs :], grads, needs)
        present = [grad for grad, t in zip(found, operands, strict=True) if t is not None]
        return [None] * first + present


def _refuse_unseen(operands: Operands) -> None:
    """These two would not notice what a kernel does, and give wrong numbers."""
    if torch.jit.is_tracing():
        raise NotImplementedError("pyg_hetero_ext does not support torch.jit; use torch.export")
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in operands):
        raise NotImplementedError("pyg_hetero_ext does not support forward-mode differentiation")


def _in_memory(tensor: Tensor) -> Tensor:
    """Kernels read raw memory. A gradient may be sparse, own no memory, or negate its own."""
    if tensor.is_contiguous() and tensor.data_ptr() and not tensor.is_neg():
        return tensor
    return tensor.to_dense().clone(memory_format=torch.contiguous_format)


def pack(call: Call, operands: Operands) -> tuple[Any, ...]:
    """The arguments of the custom op."""
    present = [int(t is not None) for t in operands]
    ticket = None if call.features is None else ticket_for(call.features)
    reading = _DENSE if call.features is None else _SCANNED if ticket is None else _TICKETED
    flags = [reading, len(operands), *present, *call.flags]
    tensors = [*call.graph.tensors, *[t for t in (ticket, *operands) if t is not None]]
    return (tensors, *call.graph.pack(), flags, [float(s) for s in call.scalars])


def _unpack(
    tensors: Sequence[Tensor], layout: list[int], names: str, flags: list[int], scalars: list[float]
) -> tuple[Call, Operands]:
    reading, count, *flags = flags
    has_ticket = reading == _TICKETED
    first = len(tensors) - sum(flags[:count])
    given = iter(tensors[first:])
    operands = [next(given) if present else None for present in flags[:count]]
    graph = Graph.unpack(tensors[: first - has_ticket], layout, names)
    ticket = tensors[first - 1] if has_ticket else None
    features = None if reading == _DENSE else Features(tensors[first], ticket)
    return Call(graph, tuple(flags[count:]), tuple(scalars), features, traced=True), operands


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, call: Call, *operands: Tensor | None) -> Any:
        outputs = operator.run(call, operands)
        ctx.operator, ctx.call, ctx.num_inputs = operator, call, len(operands)
        ctx.save_for_backward(*operands, *(outputs if operator.keeps_outputs else ()))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        saved, count = ctx.saved_tensors, ctx.num_inputs
        needs = ctx.needs_input_grad[2:]
        return (
            None,
            None,
            *ctx.operator.gradient(ctx.call, saved[:count], saved[count:], grads, needs),
        )


class _Opaque:
    """Keeps ``torch.func`` from looking inside a list."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(operator: Operator, rest: _Opaque, *tensors: Tensor) -> Any:
        return tuple(operator.op(list(tensors), *rest.items))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.operator, rest, *tensors = inputs
        ctx.operator._packed_setup(ctx, (tensors, *rest.items), output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *ctx.operator.packed_gradient(ctx, grads, ctx.needs_input_grad[2:])
