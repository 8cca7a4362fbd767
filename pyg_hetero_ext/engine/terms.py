"""Terms: what one relation of a layer computes. A rule turns a layer's call into one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

Finish = Callable[[Tensor, Tensor], Tensor]


class LinearTerm(NamedTuple):
    """``out_i = x_dst_i @ root + bias + sum over j -> i of c_ij * x_src_j @ weight``.

    Args:
        x_src: [sources, in].
        x_dst: [destinations, any width].
        edge_index: the adjacency, in any format that the layers take.
        weight: [in, out], or [blocks, in / blocks, out / blocks]; ``None`` is the identity.
        norm: ``c_ij``: ``"sum"``, ``"mean"`` or ``"sym"``, as for ``RGCNConv``; or ``"gcn"``,
            which takes the in-degree at both ends and no ``edge_weight``.
        edge_weight: [edges]; multiplies ``c_ij``.
        root: [width of ``x_dst``, out].
        bias: [out].
        self_loops: drops the given self-loops and appends one per node. ``edge_weight`` then
            follows the new edge list.
        transposed: whether ``weight`` and ``root`` are [out, in], as linear layers store them.
        finish: ``finish(out, x_dst)`` gives the relation's output, as an MLP or a normalisation
            would. It runs in every call.
    """

    x_src: Tensor
    x_dst: Tensor
    edge_index: Any
    weight: Tensor | None
    norm: str = "sum"
    edge_weight: Tensor | None = None
    root: Tensor | None = None
    bias: Tensor | None = None
    self_loops: bool = False
    transposed: bool = False
    finish: Finish | None = None


class AttentionTerm(NamedTuple):
    """Per head, ``out_i = sum over j -> i of alpha_ij h_j``, plus ``x_dst_i @ root + bias``.

    ``h = x @ weight`` at each end, and ``alpha`` is the softmax over ``j`` of
    ``leaky_relu(att_src . h_j + att_dst . h_i + edge_logit)``.

    Args:
        x_src: [sources, in].
        x_dst: [destinations, in], or ``None`` together with ``num_dst``.
        edge_index: the adjacency, in any format that the layers take.
        weight_src: [in, heads * channels], or ``None`` if both ends are projected already.
        weight_dst: likewise, for ``x_dst``.
        att_src: [1, heads, channels].
        att_dst: likewise.
        negative_slope: of the leaky ReLU.
        dropout: the share of ``alpha`` to drop in this call.
        edge_logit: [edges, heads].
        concat: whether the heads are concatenated or averaged.
        root: [in, output width].
        bias: [output width].
        self_loops: drops the given self-loops and appends one per node. ``edge_logit`` then
            follows the new edge list.
        transposed: whether the weights and ``root`` are [out, in], as linear layers store them.
    """

    x_src: Tensor
    x_dst: Tensor | None
    edge_index: Any
    weight_src: Tensor | None
    weight_dst: Tensor | None
    att_src: Tensor
    att_dst: Tensor
    negative_slope: float = 0.2
    dropout: float = 0.0
    edge_logit: Tensor | None = None
    concat: bool = True
    root: Tensor | None = None
    bias: Tensor | None = None
    self_loops: bool = False
    num_dst: int = 0
    transposed: bool = False


class Projection(NamedTuple):
    """``x @ weight + bias``. The weight is [out, in], or [heads, in / heads, out / heads]."""

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None


class PairTerm(NamedTuple):
    """Per head, ``out_i = sum over j -> i of alpha_ij v_j``, plus ``x_dst_i @ root + bias``.

    ``alpha`` is the softmax over ``j`` of ``factor * q_i . k_j``; or, with a ``vector``, of
    ``vector . leaky_relu(q_i + k_j, factor)``.

    Args:
        query: of the destinations' features, ``x_dst``.
        key: of the sources' features.
        value: likewise; with a ``vector`` it is ``None``, and the values are the keys.
        edge: of the edges' features, without a bias. It is added to ``k_j``, and to a ``value``.
        vector: [1, heads, channels].
        root: [output width, in].
        joint: whether the terms that are summed into one output share one softmax.

    The other arguments are as for ``AttentionTerm`` and ``LinearTerm``.
    """

    edge_index: Any
    query: Projection
    key: Projection
    value: Projection | None
    heads: int
    channels: int
    factor: float
    edge: Projection | None = None
    vector: Tensor | None = None
    dropout: float = 0.0
    concat: bool = True
    root: Tensor | None = None
    bias: Tensor | None = None
    self_loops: bool = False
    joint: bool = False
    finish: Finish | None = None


Term = LinearTerm | AttentionTerm | PairTerm
