"""The operator calls that one call of a layer makes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_hetero_ext.ops.library import apply
from pyg_hetero_ext.ops.operator import Spec


class Entry(NamedTuple):
    """One operator call. ``sized`` has, for each size, a number or the tensor whose rows it is.

    In place of a spec there may be a function of the operands.
    """

    spec: Spec | Callable[..., Sequence[Tensor]]
    operands: list[Tensor]
    edges: list[Tensor]
    sized: list[Any]
    dtype: torch.dtype
    scalars: tuple[float, ...]
    num_keys: int
    outputs: Sequence[Tensor]


class Tape:
    """Runs operators, and notes the calls so that a schedule can repeat them.

    A layer must not edit an operator's output in place while its tape may be replayed.

    Attributes:
        scope: see ``cache.find``.
        is_void: whether the layer did something that repeating the calls would leave out.
        report: what the layer wants to be known about this way of running it.
    """

    entries: list[Entry]

    def __init__(self, scope: object = None) -> None:
        self.scope, self.is_void = scope, False
        self.entries = []
        self.report: Any = None

    def run(
        self,
        spec: Spec,
        operands: list[Tensor],
        edges: list[Tensor],
        sized: list[Any],
        dtype: torch.dtype,
        scalars: tuple[float, ...] = (),
        extra: Tensor | None = None,
        num_keys: int = 0,
        sorted_side: int | None = None,
    ) -> Sequence[Tensor]:
        """``extra`` is data, or ``num_keys`` from ``draw_keys``, which a replay draws anew."""
        sizes = count_rows(sized)
        outputs = apply(
            spec, operands, edges, sizes, dtype, scalars, extra, self.scope, sorted_side
        )
        self.is_void = self.is_void or (extra is not None and num_keys == 0)
        self.entries.append(Entry(spec, operands, edges, sized, dtype, scalars, num_keys, outputs))
        return outputs

    def call(
        self, function: Callable[..., Sequence[Tensor]], operands: list[Tensor]
    ) -> Sequence[Tensor]:
        """``function(*operands)``, a fixed number of tensors. A replay calls it again."""
        outputs = function(*operands)
        self.entries.append(Entry(function, operands, [], [], operands[0].dtype, (), 0, outputs))
        return outputs


def count_rows(sized: Sequence[Any]) -> list[int]:
    return [item.shape[0] if isinstance(item, Tensor) else item for item in sized]


def draw_keys(count: int, device: torch.device) -> Tensor | None:
    """Random bits that decide a dropout mask."""
    if count == 0:
        return None
    return torch.randint(-(2**31), 2**31 - 1, (count,), dtype=torch.int32, device=device)
