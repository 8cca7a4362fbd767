"""A convolution as a sum of bases: copies that each weigh their messages by edge type."""

import copy
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from pyg_hetero_ext.nn.convert.copies import make_different, reset_trainable
from pyg_hetero_ext.nn.convert.gine_bases import gine_outputs, is_stock_gine
from pyg_hetero_ext.nn.convert.joined_graph import JoinedGraph
from pyg_hetero_ext.nn.convert.linear_bases import LinearBases
from pyg_hetero_ext.nn.message_passing import fusing
from pyg_hetero_ext.nn.messages.propagate import last_report
from pyg_hetero_ext.nn.relations import BATCHED


class HeteroBasisConv(Module):
    """``convs[b].edge_type_weight[0, r]`` multiplies basis ``b``'s messages along type ``r``.

    Attributes:
        report: how the last call ran.
    """

    convs: Any

    def __init__(self, conv: Module, num_relations: int, num_bases: int, path: str) -> None:
        super().__init__()
        self.num_relations, self.num_bases, self.report = num_relations, num_bases, ""
        self._linear = LinearBases()
        self.convs = ModuleList([copy.deepcopy(conv) for _ in range(num_bases)])
        if num_bases > 1:
            make_different(path, conv, self.convs)
        like = next(conv.parameters(), torch.empty(0))
        for basis in self.convs:
            basis.fuse = False  # message_and_aggregate makes no messages to weigh.
            weight = torch.empty(1, num_relations, dtype=like.dtype, device=like.device)
            basis.edge_type_weight = Parameter(torch.nn.init.xavier_uniform_(weight))
        self.train(conv.training)

    def reset_parameters(self) -> None:
        for basis in self.convs:
            reset_trainable(basis)
            torch.nn.init.xavier_uniform_(basis.edge_type_weight)

    def forward(
        self, graph: JoinedGraph, mask: Tensor | None, is_block: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The layer's own arguments follow an explainer's mask, and whether ``graph`` is only a
        layer plan's part of a batch. Attention weights have the heads of all bases side by side."""
        coefficients = torch.cat([basis.edge_type_weight for basis in self.convs])
        linear = self._linear.read(self.convs, graph, is_block, args, kwargs)
        if not isinstance(linear, str):
            self._note(BATCHED)
            return self._linear.run(*linear, graph, coefficients, mask)
        scales, convs = coefficients.index_select(1, graph.edge_type), list(self.convs)
        scales, outputs = scales if mask is None else scales * mask, []
        if all([is_stock_gine(basis) for basis in convs]) and (
            shared := gine_outputs(convs, graph, scales, *args, **kwargs)
        ):
            self._note(BATCHED)
            return sum(shared[1:], shared[0])
        for basis, scale in zip(convs, scales.unbind()):
            if torch.compiler.is_compiling():
                outputs.append(_call_weighed(basis, graph, scale, args, kwargs))
                continue
            with fusing(basis):
                outputs.append(_call_weighed(basis, graph, scale, args, kwargs))
        if not torch.compiler.is_compiling():
            self._note(f"run one by one: {linear} (messages {last_report(self.convs[0])})")
        if isinstance(outputs[0], Tensor):
            return sum(outputs[1:], outputs[0])
        features, attention = zip(*outputs)
        alpha = torch.cat([alpha for _, alpha in attention], -1)
        return sum(features[1:], features[0]), (attention[0][0], alpha)

    def _note(self, report: str) -> None:
        if not torch.compiler.is_compiling():
            self.__dict__["report"] = report

    def __repr__(self) -> str:
        return f"HeteroBasisConv(num_relations={self.num_relations}, num_bases={self.num_bases})"


def _call_weighed(conv: Any, graph: JoinedGraph, scale: Tensor, args: Any, kwargs: Any) -> Any:
    """Calls the layer with its messages times ``scale``, in a way that can still be fused."""
    factors = [scale]

    def propagate(_: Any, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        factors[0] = scale
        if edge_index is not graph.pairs:  # The layer's own self-loops count once.
            own = scale[graph.origin(edge_index, type(conv).__name__)]
            factors[0] = F.pad(own, (0, edge_index.size(1) - own.size(0)), value=1.0)
        return plain_propagate(edge_index, *args, **kwargs)

    def weighed(out: Tensor) -> Tensor:
        later_axes = out.dim() - 1 - conv.node_dim % out.dim()
        return out * factors[0].to(out.dtype).view(-1, *[1] * later_axes)

    def message(*args: Any, **kwargs: Any) -> Tensor:
        return weighed(plain_message(*args, **kwargs))

    plain_propagate, plain_message, state = conv.propagate, conv.message, conv.__dict__
    bind: Any = partial if torch.compiler.is_compiling() else MethodType
    # Pieces of the edges would each need their piece of the scale.
    changes: dict[str, Any] = {"propagate": bind(propagate, conv), "edgewise": None}
    if hooks := conv._message_forward_hooks:  # As in PyG, these see the messages first.
        changes["_message_forward_hooks"] = {**hooks, None: lambda *given: weighed(given[2])}
    else:
        changes["message"] = message
    before = {name: state[name] for name in changes if name in state}
    state.update(changes)
    try:
        return conv(*args, **kwargs)
    finally:
        for name in changes:
            state.pop(name, None)
        state.update(before)
