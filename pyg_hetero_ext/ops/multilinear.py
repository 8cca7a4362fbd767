"""Functions that are linear in each operand, with derivatives of every order.

Take the number ``F = <f(a, b, ...), g>``. Then ``f`` is ``dF/dg``, and its gradients are
``dF/da``, ``dF/db``, ... As ``F`` is linear in each operand, the gradient of any of these is
another of them with one operand replaced. So one operator that computes the wanted partial
derivatives of ``F`` is closed under differentiation.
"""

from collections.abc import Callable, Sequence
from types import ModuleType

from torch import Tensor

from pyg_hetero_ext.ops.operator import Call, Operands, Operator
from pyg_hetero_ext.plan.features import Features
from pyg_hetero_ext.plan.graph import Graph


class Multilinear:
    """A differentiable ``f``, given by the partial derivatives of its ``F``.

    Args:
        partials: ``(back end, call, *operands, g) -> a derivative per operand and for g``. It
            computes at least those marked in ``call.flags``.
        allocate: ``(graph, *operands) -> an empty result of f``.
    """

    def __init__(
        self, name: str, partials: Callable[..., Operands], allocate: Callable[..., Tensor]
    ) -> None:
        self.partials, self.allocate = partials, allocate
        self.operator = Operator(name, self._compute, self._allocate, self._gradient)

    def __call__(
        self, graph: Graph, *operands: Tensor | None, features: Features | None = None
    ) -> Tensor:
        wanted = (0,) * len(operands) + (1,)
        return self.operator(Call(graph, wanted, (), features), *operands, None)[0]

    def _compute(self, backend: ModuleType, call: Call, operands: Operands) -> list[Tensor]:
        found = self.partials(backend, call, *operands)
        return [t for t, wanted in zip(found, call.flags, strict=True) if wanted and t is not None]

    def _allocate(self, call: Call, operands: Operands) -> list[Tensor]:
        return [
            self.allocate(call.graph, *operands[:-1]) if t is None else t.new_empty(t.shape)
            for t, wanted in zip(operands, call.flags, strict=True)
            if wanted
        ]

    def _gradient(
        self, call: Call, operands: Operands, _: Operands, grads: Operands, needs: Sequence[bool]
    ) -> Operands:
        totals: list[Tensor | None] = [None] * len(operands)
        computed = [at for at, wanted in enumerate(call.flags) if wanted]
        for replaced, grad in zip(computed, grads, strict=True):
            wanted = tuple([int(need and at != replaced) for at, need in enumerate(needs)])
            if grad is None or not any(wanted):
                continue
            swapped = [grad if at == replaced else t for at, t in enumerate(operands)]
            found = self.operator(call._replace(flags=wanted), *swapped)
            for at, term in zip([at for at, w in enumerate(wanted) if w], found, strict=True):
                total = totals[at]
                totals[at] = term if total is None else total + term
        return totals
