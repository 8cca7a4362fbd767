"""Messages of the form ``x[source] * weight + addend``, and the steps that keep that form."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Product(NamedTuple):
    """Messages of the given ``shape``, whose first axis is the edges.

    Args:
        x: [sources, width], where the width is all that follows the first axis.
        source: each edge's row of ``x``.
        weight: [edges, heads], where a head is an equal run of the width; or ``None``.
        addend: [edges, width], or ``None``.
    """

    x: Tensor
    source: Tensor
    shape: torch.Size
    weight: Tensor | None = None
    addend: Tensor | None = None

    def times(self, factor: Any) -> "Product | None":
        """``None`` unless ``factor`` is a number for each edge or head, or for all."""
        x, shape = self.x, self.shape
        if isinstance(factor, (bool, int, float)):
            factor = x.new_full((), factor)
        if type(factor) not in (Tensor, torch.nn.Parameter) or factor.layout != torch.strided:
            return None
        sizes = (1,) * (len(shape) - factor.dim()) + tuple(factor.shape)
        if len(sizes) > len(shape) or sizes[0] not in (1, shape[0]):
            return None
        axes = max([axis for axis, size in enumerate(sizes) if size != 1], default=0)
        heads = math.prod(sizes[1:])
        if sizes[1 : axes + 1] != shape[1 : axes + 1] or (heads > 1 and heads == x.size(1)):
            return None
        if factor.device != x.device or torch.result_type(x, factor) != x.dtype:
            return None
        weight = factor.to(x.dtype).reshape(sizes[0], heads).expand(shape[0], heads)
        addend = None if self.addend is None else weighted(self.addend, weight)
        if self.weight is not None:
            few, many = sorted((self.weight, weight), key=lambda t: t.size(1))
            if many.size(1) % few.size(1):
                return None
            weight = weighted(many, few)
        return Product(x, self.source, shape, weight, addend)

    def plus(self, term: Any) -> "Product | None":
        """``None`` unless ``term`` is a tensor just like the messages."""
        if type(term) not in (Tensor, torch.nn.Parameter) or term.layout != torch.strided:
            return None
        if (term.shape, term.dtype, term.device) != (self.shape, self.x.dtype, self.x.device):
            return None
        term = term.reshape(self.shape[0], -1)
        return self._replace(addend=term if self.addend is None else self.addend + term)

    def viewed(self, shape: torch.Size) -> "Product | None":
        """``None`` unless the first axis stays the edges."""
        return self._replace(shape=shape) if len(shape) > 1 and shape[0] == self.shape[0] else None

    def evaluate(self) -> Tensor:
        rows = self.x.index_select(0, self.source)
        rows = rows if self.weight is None else weighted(rows, self.weight)
        return (rows if self.addend is None else rows + self.addend).view(self.shape)


def weighted(rows: Tensor, weight: Tensor) -> Tensor:
    """``rows`` [edges, width] times ``weight`` [edges, heads]."""
    return (rows.unflatten(1, (weight.size(1), -1)) * weight.unsqueeze(2)).flatten(1)
