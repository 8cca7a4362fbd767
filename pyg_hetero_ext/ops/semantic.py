"""HAN's two levels of attention as one operator, which never leaves the slots.

A node without edges under a relation has ``z = act(0) = 0`` there, so all such nodes score alike.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_hetero_ext.graph.norms import UNSCALED
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.dense import order_free_dtype, tanh_, upload
from pyg_hetero_ext.kernels.jobs import DST, ONES, ROWS, Job, Layout, Scales
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.ops.attention import Attention
from pyg_hetero_ext.ops.operator import Call


class _Rivals(NamedTuple):
    """The relations that share their output with others. Any other has the weight one."""

    relations: tuple[int, ...]
    slots: Csr  # [all relations, the rivals' slots]
    same_output: Tensor  # [relations, relations]
    slot_counts: Tensor  # [relations, 1], zero for those that are no rivals
    node_counts: Tensor  # [relations, 1], at least one


@memoised
def _rivals(topology: Topology, targets: tuple[int, ...], nodes: tuple[int, ...]) -> _Rivals:
    relations = tuple([at for at, target in enumerate(targets) if targets.count(target) > 1])
    slots = topology.by_relation(DST, relations)
    table = upload([targets, [max(count, 1) for count in nodes]], slots.ptr.device).unsqueeze(2)
    return _Rivals(relations, slots, table[0] == table[0].t(), slots.lengths()[:, None], table[1])


class _Scores(NamedTuple):
    rivals: _Rivals
    z: Tensor  # The rivals' slots.
    keys: Tensor  # tanh(W z + b)
    empty_key: Tensor  # tanh(b)
    mean: Tensor  # [relations, hidden]: the mean key, less the empty key, which cancels in beta.
    beta: Tensor


class Semantic(Attention, name="semantic"):
    """``out = sum over relations p of beta_p act(z_p)``, with ``z_p`` from ``Attention``.

    Args:
        act: ``"relu"``, ``"elu"`` or ``"none"``.
        key: the operands ``W`` [hidden, width], ``b`` and ``q``.
    """

    def __init__(self, act: str, key: Sequence[int], hidden: int, *attention: Any) -> None:
        super().__init__(*attention)
        self.act, self.key = act, key
        self.uses = [[*uses, *key] for uses in self.uses]
        product = Job(ROWS, 0, ROWS, 0, (1,), (1, self.heads * self.channels, hidden), True)
        self.key_layout = Layout([product, Job(ONES, -1, ROWS, 0, (2,), (1, 1, hidden))], [hidden])

    def _score(
        self,
        call: Call,
        operands: list[Any],
        topology: Topology,
        relations: Sequence[int],
        z: Tensor,
    ) -> _Scores:
        targets = tuple([self.targets[at] for at in relations])
        rivals = _rivals(topology, targets, tuple([call.sizes[self.places[t]] for t in targets]))
        weight, bias, q = (operands[at] for at in self.key)
        z = topology.rows_of(z, DST, rivals.relations)
        given = ([z, weight, bias], [z.size(0)], z.dtype, UNSCALED, None)
        keys = tanh_(call.kit.linear_forward(self.key_layout, None, *given)[0])
        # The means differ little and their gradients cancel, so these few numbers are kept wide.
        wide = order_free_dtype(z.device)
        empty_key, sums = bias.to(wide).tanh(), call.kit.spmm(rivals.slots, keys).to(wide)
        mean = (sums - rivals.slot_counts * empty_key) / rivals.node_counts
        score = torch.where(rivals.same_output, mean @ q.view(-1).to(wide), -torch.inf)
        return _Scores(rivals, z, keys, empty_key, mean, score.softmax(1).diagonal())

    def _activate(self, out: Tensor) -> Tensor:
        """ReLU may overwrite ``out``: where that changes it, its gradient is zero."""
        z = out.flatten(1)
        return F.elu(z) if self.act == "elu" else z.relu_() if self.act == "relu" else z

    def merge(self, call: Call, operands: list[Any], out: Tensor) -> tuple[Tensor, Scales]:
        z, topology = self._activate(out), call.topology
        if len(self.targets) == len(self.outputs):
            return z, UNSCALED
        beta = self._score(call, operands, topology, self.whole.relations, z).beta
        return z, Scales(None, beta.to(z.dtype).index_select(0, topology.slot_relations(DST)))

    def merge_backward(
        self,
        call: Call,
        operands: list[Any],
        topology: Topology,
        relations: tuple[int, ...],
        out: Tensor,
        grad: Tensor,
        needs: tuple[bool, ...],
    ) -> tuple[Tensor, dict[int, Tensor]]:
        z = F.elu(out.flatten(1)) if self.act == "elu" else out.flatten(1)
        if len(relations) == len({self.targets[at] for at in relations}):
            found = [torch.zeros_like(operands[at]) for at in self.key]
        else:
            found = self._weigh_backward(call, operands, topology, relations, z, grad)
        if self.act == "relu":
            grad = torch.ops.aten.threshold_backward.grad_input(grad, z, 0, grad_input=grad)
        elif self.act == "elu":
            grad = torch.ops.aten.elu_backward(grad, 1, 1, 1, True, z)
        return grad.view(out.shape), dict(zip(self.key, found))

    def _weigh_backward(
        self,
        call: Call,
        operands: list[Any],
        topology: Topology,
        relations: tuple[int, ...],
        z: Tensor,
        grad: Tensor,
    ) -> list[Tensor]:
        """Turns ``grad`` into the gradient of ``z``; returns those of ``W``, ``b`` and ``q``."""
        rivals, rows, keys, empty_key, mean, beta = self._score(
            call, operands, topology, relations, z
        )
        weight, bias, q = (operands[at] for at in self.key)
        dots = torch.linalg.vecdot(topology.rows_of(grad, DST, rivals.relations), rows)
        to_logit = beta * call.kit.spmm(rivals.slots, dots.unsqueeze(1)).view(-1)
        to_score = to_logit - beta * torch.where(rivals.same_output, to_logit, 0).sum(1)
        to_sums = to_score.unsqueeze(1) / rivals.node_counts * q
        to_keys = to_sums.to(z.dtype).index_select(0, rivals.slots.rows())
        torch.ops.aten.tanh_backward.grad_input(to_keys, keys, grad_input=to_keys)
        del keys
        given = ([rows, weight, bias], [to_keys], (True,) * 3, z.dtype, UNSCALED, None)
        to_rows, to_weight, to_bias = call.kit.linear_backward(self.key_layout, None, *given)[0]
        to_bias = to_bias - (to_sums * rivals.slot_counts).sum(0) * (1 - empty_key.square())
        grad *= beta.to(z.dtype).index_select(0, topology.slot_relations(DST)).unsqueeze(1)
        slots = topology.slots_of(DST, rivals.relations)
        if isinstance(slots, slice):
            grad[slots] += to_rows
        else:
            grad.index_add_(0, slots, to_rows)
        return [to_weight, to_bias.to(bias.dtype), (to_score @ mean).to(q.dtype).view_as(q)]

    def weighed(self, sums: list[Tensor], operands: list[Tensor]) -> list[Tensor]:
        weight, bias, q = (operands[at] for at in self.key)
        z = [self._activate(total.clone()) for total in sums]
        scores = [
            (F.linear(own, weight, bias).tanh() * q).sum() / torch.sym_max(own.size(0), 1)
            for own in z
        ]
        weighed = list(z)
        for target in set(self.targets):
            rivals = [at for at, own in enumerate(self.targets) if own == target]
            for at, beta in zip(
                rivals, torch.stack([scores[at] for at in rivals]).softmax(0).unbind()
            ):
                weighed[at] = z[at] * beta
        return weighed
