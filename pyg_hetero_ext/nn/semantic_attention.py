"""HAN's attention over relations or meta-paths."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter

from pyg_hetero_ext.checks import (
    check_float,
    check_index,
    check_positive,
    check_ranges,
    check_shape,
    check_tensor,
)
from pyg_hetero_ext.engine.batches import project
from pyg_hetero_ext.kernels.dense import order_free_dtype, sum_dtype, tanh_
from pyg_hetero_ext.nn.lazy import LazyModule, is_lazy, materialise, new_parameter


def semantic_weights(
    xs: list[Tensor], key: Callable[[Tensor], Tensor], q: Tensor, batch: Tensor | None
) -> Tensor:
    """[relations], or [graphs, relations] with ``batch``, from each relation's [nodes, width].

    The relations' mean keys differ little, and their gradients cancel. So the means come first,
    and the few numbers after them are kept wide. ``key`` must return a tensor of its own.
    """
    wide, means = order_free_dtype(q.device), []
    for x in xs:
        # A lone relation's weight is one. No rows are scored, which gives zero gradients.
        keys = key(x[:0] if batch is None and len(xs) == 1 else x)
        keys = tanh_(keys.to(sum_dtype(keys.dtype)))
        if batch is None:
            means.append(keys.sum(0).to(wide) / max(x.size(0), 1))
        else:
            means.append(scatter(keys.to(wide), batch.long(), reduce="mean"))
    return (torch.stack(means, -2) * q.to(wide)).sum(-1).softmax(-1).to(keys.dtype)


def linear_keys(z: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``z @ weight.T + bias`` in at least float32, since half precision loses their differences."""
    dtype = sum_dtype(weight.dtype)
    with torch.autocast(z.device.type, enabled=False):
        bias = None if bias is None else bias.to(dtype)
        return project("xs", z.to(dtype), weight.to(dtype), bias, True)


def order_free(terms: Tensor) -> Tensor:
    """Widens what will be added one by one, or on a GPU in any order."""
    return terms.to(order_free_dtype(terms.device))


def mix(xs: list[Tensor], beta: Tensor, batch: Tensor | None) -> Tensor:
    """The sum of ``xs``, weighted by ``beta``."""
    if batch is not None and beta.dim() == 2:
        beta = F.embedding(batch.long(), order_free(beta))
    shares = beta.to(sum_dtype(xs[0].dtype)).unsqueeze(-1).unbind(-2)
    total = xs[0].to(shares[0].dtype) * shares[0]
    for x, share in zip(xs[1:], shares[1:], strict=True):
        total.addcmul_(x, share)
    return total.to(xs[0].dtype)


def check_batch(name: object, batch: Tensor, x: Tensor) -> None:
    check_index(name, batch, x.device)
    check_shape(name, batch, x.size(0))
    check_ranges([(name, "graph number", batch, 2**31)])


def check_beta(name: object, beta: Tensor, count: int, batch: Tensor | None, x: Tensor) -> None:
    check_tensor(name, beta, x.device)
    if batch is None or beta.dim() != 2:
        check_shape(name, beta, count)
        return
    check_shape(name, beta, "graphs", count)
    check_ranges([("batch", "graph number", batch, beta.size(0))])


class SemanticAttention(LazyModule):
    """Merges per-relation outputs as HAN does (Wang et al., arXiv:1903.07293).

    ``w_p = mean over nodes of q . tanh(W z_p + b)``, ``beta = softmax(w)``,
    ``out = sum over p of beta_p z_p``.

    Args:
        channels: the width of each ``z_p``; -1 infers it.
        hidden_channels: the width of ``q``; ``channels`` by default.
    """

    def __init__(self, channels: int, hidden_channels: int | None = None) -> None:
        super().__init__()
        check_positive("channels", channels, lazy=True)
        if hidden_channels is not None:
            check_positive("hidden_channels", hidden_channels)
        self.channels, self.hidden_channels = channels, hidden_channels
        hidden = hidden_channels or channels
        self.weight = new_parameter(hidden, channels)
        self.bias = new_parameter(hidden)
        self.q = new_parameter(1, hidden)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if not is_lazy(self.weight):
            torch.nn.init.xavier_uniform_(self.weight)
        if not is_lazy(self.q):
            torch.nn.init.xavier_uniform_(self.q)
            torch.nn.init.zeros_(self.bias)

    def forward(
        self, xs: Sequence[Tensor] | Tensor, batch: Tensor | None = None, beta: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the merged features and ``beta``: [relations], or [graphs, relations].

        Args:
            xs: one [nodes, channels] tensor per relation, as a list or stacked.
            batch: each node's graph; every graph then gets weights of its own.
            beta: weights to use in place of computed ones, such as the full graph's.
        """
        xs = list(xs.unbind() if isinstance(xs, Tensor) else xs)
        if not xs:
            raise ValueError("xs is empty; it needs a tensor for at least one relation")
        for at, x in enumerate(xs):
            check_float(("xs", at), x, self.weight)
            check_shape(("xs", at), x, "nodes", "channels")
            if is_lazy(self.weight):
                self._materialise(x.size(1))
            check_shape(("xs", at), x, xs[0].size(0), self.weight.size(1))
        if batch is not None:
            check_batch("batch", batch, xs[0])
        if beta is None:
            beta = semantic_weights(
                xs, lambda z: linear_keys(z, self.weight, self.bias), self.q, batch
            )
        else:
            check_beta("beta", beta, len(xs), batch, xs[0])
        return mix(xs, beta, batch), beta.to(xs[0].dtype)

    def _materialise(self, width: int) -> None:
        hidden = self.hidden_channels or width
        materialise(self.weight, hidden, width)
        materialise(self.q, 1, hidden)
        materialise(self.bias, hidden)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.channels}, hidden_channels={self.hidden_channels})"
