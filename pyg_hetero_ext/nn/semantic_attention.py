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
    check_shape,
    check_tensor,
)
from pyg_hetero_ext.nn.support.lazy import LazyModule, is_lazy, materialise, new_parameter
from pyg_hetero_ext.ops.precision import sum_dtype
from pyg_hetero_ext.plan.edges import check_ranges
from pyg_hetero_ext.tracing import is_traced


def semantic_weights(
    blocks: list[Tensor], key: Callable[[Tensor], Tensor], q: Tensor, batch: Tensor | None
) -> Tensor:
    """[relations], or [graphs, relations] with ``batch``; blocks are [nodes, relations, width]."""
    if batch is None and len(blocks) == 1 and blocks[0].size(1) == 1:
        # A lone relation's weight is one. No rows are scored, which gives zero gradients.
        return (key(blocks[0][:0, 0]).sum(0, keepdim=True) * q).sum(1).exp().to(blocks[0].dtype)
    scores = [_score(key(block.flatten(0, 1)), q).view(block.shape[:2]) for block in blocks]
    per_node = scores[0] if len(scores) == 1 else torch.cat(scores, 1)
    if batch is None:
        total = per_node.sum(0, dtype=sum_dtype(per_node.dtype))
        return (total / max(per_node.size(0), 1)).softmax(0).to(per_node.dtype)
    mean = scatter(order_free(per_node), batch.long(), reduce="mean")
    return mean.softmax(1).to(per_node.dtype)


def _score(keys: Tensor, q: Tensor) -> Tensor:
    """``tanh(keys) . q``. On the CPU, sigmoid is up to ten times as fast as tanh."""
    if keys.is_cpu and keys.element_size() >= 4:
        return (2 * keys).sigmoid_().sub(0.5) @ (2 * q.view(-1))
    return keys.tanh() @ q.view(-1)


def order_free(terms: Tensor) -> Tensor:
    """Widens what a GPU will add in any order, so that the order does not reach the result."""
    return terms.double() if terms.is_cuda else terms.to(sum_dtype(terms.dtype))


def mix(blocks: list[Tensor], beta: Tensor, batch: Tensor | None) -> Tensor:
    """The sum of the blocks' relations, weighted by ``beta``."""
    if batch is not None and beta.dim() == 2:
        beta = F.embedding(batch.long(), beta)
    shares = beta.to(blocks[0].dtype).unsqueeze(-1).split([block.size(1) for block in blocks], -2)
    terms = [
        block.squeeze(1) * share.squeeze(-2)
        if block.size(1) == 1
        else (block * share).sum(1, dtype=block.dtype)
        for block, share in zip(blocks, shares, strict=True)
    ]
    for term in terms[1:]:
        terms[0] += term
    return terms[0]


def check_batch(name: object, batch: Tensor, x: Tensor) -> None:
    check_index(name, batch, x.device)
    check_shape(name, batch, x.size(0))
    if not is_traced():
        check_ranges([(name, "graph number", batch, 2**31)])


def check_beta(name: object, beta: Tensor, count: int, batch: Tensor | None, x: Tensor) -> None:
    check_tensor(name, beta, x.device)
    if batch is None or beta.dim() != 2:
        check_shape(name, beta, count)
        return
    check_shape(name, beta, "graphs", count)
    if not is_traced():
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
        blocks = [x.unsqueeze(1) for x in xs]
        if beta is None:
            beta = semantic_weights(
                blocks, lambda z: F.linear(z, self.weight, self.bias), self.q, batch
            )
        else:
            check_beta("beta", beta, len(xs), batch, xs[0])
        return mix(blocks, beta, batch), beta

    def _materialise(self, width: int) -> None:
        hidden = self.hidden_channels or width
        materialise(self.weight, hidden, width)
        materialise(self.q, 1, hidden)
        materialise(self.bias, hidden)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.channels}, hidden_channels={self.hidden_channels})"
