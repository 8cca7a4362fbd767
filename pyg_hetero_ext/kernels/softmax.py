"""What the attention kernels of both back ends share: their inputs and the dropout mask."""

from typing import NamedTuple

from torch import Tensor

# The multipliers of MurmurHash3's finaliser, as int32.
MIX_FIRST, MIX_SECOND = -2048144789, -1028477387


class Logits(NamedTuple):
    """``leaky_relu(src[j] + dst[i] + edge[e], slope)`` per edge and head.

    ``keys`` holds ``heads + 1`` random int32 that decide the dropout mask, or is ``None``.
    ``num_edges`` bounds the edge numbers; a matrix may hold only some of those edges.
    """

    src: Tensor
    dst: Tensor
    edge: Tensor | None
    slope: float
    keys: Tensor | None
    dropout: float
    num_edges: int

    def threshold(self) -> int:
        """An edge is kept if its hash, a uniform int32, is at least this."""
        return min(round(self.dropout * 2**32) - 2**31, 2**31 - 1)

    def rescale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    def kept(self, edge: Tensor) -> Tensor:
        """The dropout mask [heads, edges] as zeros and ones.

        It hashes edge numbers, so passes that visit edges in different orders agree.
        """
        assert self.keys is not None
        bits = edge ^ self.keys[0]
        for multiplier in (MIX_FIRST, MIX_SECOND):
            bits = (bits ^ ((bits >> 16) & 0xFFFF)) * multiplier
        bits = bits ^ ((bits >> 16) & 0xFFFF)
        head_keys = self.keys[1:, None]
        bits = (bits ^ head_keys) * (head_keys | 1)
        return (bits >= self.threshold()).to(self.src.dtype)


class Additive(NamedTuple):
    """Per edge and head, ``vector . leaky_relu(own[row] + far[col], slope)``: GATv2's score.

    The tables are [rows, heads * channels]. ``pick`` has each row's place in ``vectors``.
    """

    own: Tensor
    far: Tensor
    vectors: Tensor
    pick: Tensor
    heads: int
    slope: float


class Softmax(NamedTuple):
    """Per destination and head: the largest logit, and the sum of ``exp(logit - peak)``.

    They are kept apart because ``peak + log(total)`` loses the second to rounding when logits
    are huge. A destination without edges has a total of one.
    """

    peak: Tensor
    total: Tensor


class AttentionGrads(NamedTuple):
    values: Tensor
    src: Tensor
    dst: Tensor
    edge: Tensor | None
