"""The heterogeneous graph attention network."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.nn.aggr import SumAggregation
from torch_geometric.nn.inits import glorot, reset
from torch_geometric.nn.resolver import activation_resolver
from torch_geometric.typing import EdgeType, Metadata, NodeType, OptTensor
from torch_geometric.utils import softmax

from pyg_hetero_ext.checks import (
    check_heads,
    check_positive,
    check_probability,
    check_ranges,
    check_shape,
    product_dtype,
)
from pyg_hetero_ext.engine.batches import Batches, Relation, attention_weights, head_logits
from pyg_hetero_ext.engine.edges import edge_argument
from pyg_hetero_ext.engine.steps import has_gradient_hooks
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.engine.terms import AttentionTerm
from pyg_hetero_ext.graph.formats import read_adjacency
from pyg_hetero_ext.graph.plan import plan_each, unplanned
from pyg_hetero_ext.nn import schema
from pyg_hetero_ext.nn.base import FusedConv
from pyg_hetero_ext.nn.blocks import destinations, hop_of, kept_rows
from pyg_hetero_ext.nn.hooks import has_hooks
from pyg_hetero_ext.nn.keys import TypeDict, type_keys
from pyg_hetero_ext.nn.lazy import new_parameter
from pyg_hetero_ext.nn.linear import apply_each, is_plain_linear
from pyg_hetero_ext.nn.masks import EdgeMasks
from pyg_hetero_ext.nn.messages.propagate import Routing
from pyg_hetero_ext.nn.semantic_attention import (
    check_batch,
    check_beta,
    linear_key,
    mix,
    semantic_weights,
)
from pyg_hetero_ext.tracing import constant

_FUSED_ACTIVATIONS = {torch.nn.ReLU: "relu", torch.nn.ELU: "elu", torch.nn.Identity: "none"}


class AttentionWeights(NamedTuple):
    """By edge type: ``node`` is [edges, heads], in the caller's edge order and after dropout;
    ``semantic`` is a number, or [graphs] with ``batch_dict``.
    """

    node: dict[EdgeType, Tensor]
    semantic: dict[EdgeType, Tensor]


class HANConv(FusedConv):
    """HAN (Wang et al., arXiv:1903.07293); a drop-in for PyG's ``HANConv``.

    Per edge type ``p`` and head, ``alpha = softmax over j of LeakyReLU(a_dst . h_i + a_src . h_j)``
    and ``z_i^p = act(sum over j of alpha h_j)``. Semantic attention then merges the ``z^p``.

    Args:
        in_channels: the input width, or a dict of widths by node type; -1 infers it.
        out_channels: the output width, over all heads.
        metadata: the node types and the edge types.
        heads: the number of attention heads.
        negative_slope: of the leaky ReLU.
        dropout: the share of node-level attention weights dropped in training.
        act: the activation: a name, a callable or ``None``. The paper uses ``"elu"``.
        semantic_channels: the width of the semantic attention; ``out_channels`` by default.
        targets: the node types wanted. Work and parameters that only serve others are left out.
        **kwargs: passed to ``MessagePassing``.
    """

    def __init__(
        self,
        in_channels: int | Mapping[NodeType, int],
        out_channels: int,
        metadata: Metadata,
        heads: int = 1,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        *,
        act: str | Callable[[Tensor], Tensor] | None = "relu",
        semantic_channels: int | None = None,
        targets: schema.Targets = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(aggr="add", node_dim=0, **kwargs)
        hidden = out_channels if semantic_channels is None else semantic_channels
        check_heads(out_channels, heads)
        check_positive("semantic_channels", hidden)
        check_probability("dropout", dropout)
        node_types, edge_types = schema.read_metadata(metadata)
        self.in_channels = schema.read_channels(in_channels, node_types)
        self.out_channels, self.metadata, self.heads = out_channels, metadata, heads
        self.negative_slope, self.dropout = negative_slope, dropout
        self.act = torch.nn.Identity() if act is None else activation_resolver(act)
        self.targets = schema.read_targets(targets, node_types)
        self.edge_types = [kind for kind in edge_types if kind[2] in self.targets]
        self._edge_keys, node_keys = (
            type_keys(edge_types),
            type_keys([*node_types, *self.in_channels]),
        )
        needed = {*self.targets, *(kind[0] for kind in self.edge_types)}

        self.k_lin = torch.nn.Linear(out_channels, hidden)
        self.q = new_parameter(1, hidden)
        widths = self.in_channels.items()
        kept = {kind: width for kind, width in widths if targets is None or kind in needed}
        self.proj = TypeDict(
            node_keys, {kind: Linear(width, out_channels) for kind, width in kept.items()}
        )
        self.lin_src, self.lin_dst = torch.nn.ParameterDict(), torch.nn.ParameterDict()
        for kind in self.edge_types:
            for vectors in (self.lin_src, self.lin_dst):
                vectors[self._edge_keys[kind]] = new_parameter(1, heads, out_channels // heads)
        self.masks = EdgeMasks(edge_types)
        pruned = [f"proj.{node_keys[kind]}" for kind in node_types if kind not in needed]
        pruned += [
            f"{name}.{key}"
            for name in ("lin_src", "lin_dst")
            for kind, key in self._edge_keys.items()
            if kind[2] not in self.targets
        ]
        schema.ignore_on_load(self, pruned)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for module in (self.proj, self.k_lin):
            reset(module)
        for vectors in (self.lin_src, self.lin_dst, self.q):
            glorot(vectors)

    plan = staticmethod(plan_each)

    def forward(
        self,
        x_dict: Mapping[NodeType, Tensor],
        edge_index_dict: Mapping[EdgeType, Any],
        return_semantic_attention_weights: bool = False,
        *,
        batch_dict: Mapping[NodeType, Tensor] | None = None,
        semantic_weights_dict: Mapping[Any, Tensor | None] | None = None,
        return_attention_weights: bool = False,
        **message_dicts: Mapping[EdgeType, Any],
    ) -> Any:
        """The new features by node type; a type without incoming edge types keeps its projection.

        Args:
            x_dict: features by node type, dense or sparse.
            edge_index_dict: adjacencies by edge type. An absent one stays out of the softmax.
            return_semantic_attention_weights: also return, by node type, the weights of its
                incoming edge types in the order of ``edge_index_dict``.
            batch_dict: each node's graph; every graph then gets semantic weights of its own.
            semantic_weights_dict: weights to use in place of computed ones, in either of the
                forms in which they are returned.
            return_attention_weights: also return, last, the ``AttentionWeights``.
            **message_dicts: for a subclass's ``message``, which gets each edge type's entry of
                ``edge_attr_dict`` as ``edge_attr``, or ``None`` if there is none.
        """
        for name in message_dicts:
            if not name.endswith("_dict") or name[:-5] not in self._user_args:
                raise TypeError(
                    f"{type(self).__name__}.forward got the unknown argument {name!r}; it hands "
                    "on those that end in '_dict', if message takes them without that"
                )
        hop = hop_of(edge_index_dict)
        own = None if hop is None else destinations("x_dict", x_dict, hop.rows)
        returns = (return_semantic_attention_weights, return_attention_weights)
        if (
            batch_dict is None
            and semantic_weights_dict is None
            and not any(returns)
            and not message_dicts
        ):
            out_dict = self._schedule.run(self, self._convolve, (x_dict, own, edge_index_dict))
            return self.masks.tie(out_dict, x_dict)
        if hop is not None and batch_dict is not None:
            batch_dict = destinations("batch_dict", batch_dict, hop.rows)
        tape = Tape()
        hidden, relations = self._prepare(tape, x_dict, own, edge_index_dict)
        z, weights = self._attend(
            tape, relations, edge_index_dict, return_attention_weights, message_dicts
        )
        out_dict, by_node_type = self._weigh(hidden, z, batch_dict, semantic_weights_dict)
        semantic = {
            edge_type: share
            for kind, beta in by_node_type.items()
            if beta is not None
            for edge_type, share in zip([k for k in z if k[2] == kind], beta.unbind(-1))
        }
        extras = (by_node_type, AttentionWeights(weights, semantic))
        wanted = [extra for extra, is_wanted in zip(extras, returns) if is_wanted]
        out_dict = self.masks.tie(out_dict, x_dict)
        return (out_dict, *wanted) if wanted else out_dict

    def message(
        self,
        x_j: Tensor,
        alpha_i: Tensor,
        alpha_j: Tensor,
        index: Tensor,
        ptr: OptTensor,
        size_i: int,
    ) -> Tensor:
        """[edges, out_channels], from ``x_j`` [edges, heads, channels] and the logits' terms."""
        logit = F.leaky_relu(alpha_i + alpha_j, self.negative_slope)
        alpha = F.dropout(softmax(logit, index, ptr, size_i), self.dropout, self.training)
        return (alpha.unsqueeze(2).to(x_j.dtype) * x_j).flatten(1)

    def _prepare(
        self,
        tape: Tape,
        x_dict: Mapping[NodeType, Tensor],
        own: Any,
        edge_index_dict: Mapping[EdgeType, Any],
    ) -> tuple[dict[NodeType, Tensor], list[Relation]]:
        """The projected features of the targets, and a term for each edge type.

        ``own`` has the destinations' features, if those are only some of the rows.
        """
        schema.check_edge_types(
            "edge_index_dict", edge_index_dict, self._edge_keys, self.edge_types
        )
        edge_types = [k for k in edge_index_dict if k in self._edge_keys and k[2] in self.targets]
        outputs = [kind for kind in (x_dict if own is None else own) if kind in self.targets]
        needed = dict.fromkeys([*outputs, *[end for k in edge_types for end in (k[0], k[2])]])
        for kind in needed:
            check_shape(("x_dict", kind), schema.features_of(x_dict, kind), "nodes", "features")
        schema.require_channels(self.in_channels, needed)
        # Rounding the projections would move logits across the kink of the leaky ReLU.
        linears, wide = {kind: self.proj[kind] for kind in needed}, not self._needs_propagate()
        if own is None:
            sources = hidden = apply_each(tape, linears, "x_dict", x_dict, wide)
        else:  # Projecting these few rows again costs less than the gradient of a slice.
            sources = apply_each(
                tape, {k[0]: linears[k[0]] for k in edge_types}, "x_dict", x_dict, wide
            )
            hidden = apply_each(tape, {k: linears[k] for k in outputs}, "x_dict", own, wide)
        relations, options = [], (self.negative_slope, self.dropout if self.training else 0.0)
        for kind in edge_types:
            src, dst, key = sources[kind[0]], hidden[kind[2]], self._edge_keys[kind]
            self.refuse_fused_step(edge_index_dict[kind])
            edges = read_adjacency(
                edge_argument(kind), edge_index_dict[kind], src.device, self.flow
            )
            vectors = (self.lin_src[key], self.lin_dst[key])
            term = AttentionTerm(src, dst, edges, None, None, *vectors, *options)
            relations.append(Relation(kind, kind[2], term))
        reached, dtype = [kind[2] for kind in edge_types], product_dtype(self.q)
        return {k: hidden[k] if k in reached else hidden[k].to(dtype) for k in outputs}, relations

    def _needs_propagate(self) -> bool:
        is_sum = type(self.aggr_module) is SumAggregation
        return self.masks.is_active() or self.is_customised(HANConv) or not is_sum

    def _convolve(
        self,
        tape: Tape,
        x_dict: Mapping[NodeType, Tensor],
        own: Any,
        edge_index_dict: Mapping[EdgeType, Any],
    ) -> dict[NodeType, Tensor]:
        """Both levels in one operator, if nothing stands between them that it does not know."""
        hidden, relations = self._prepare(tape, x_dict, own, edge_index_dict)
        act, k_lin = _FUSED_ACTIVATIONS.get(type(self.act)), self.k_lin
        is_known = (
            act is not None and not has_hooks(self.act) and getattr(self.act, "alpha", 1) == 1
        )
        is_plain = is_plain_linear(k_lin) and k_lin.bias is not None
        is_hooked = has_gradient_hooks([self.q, *x_dict.values(), *self.proj.parameters()])
        if self._needs_propagate() or not (is_known and is_plain) or is_hooked:
            tape.is_void = True
            return self._weigh(hidden, self._attend(tape, relations, edge_index_dict)[0])[0]
        width = constant(self.q.size(1))
        check_shape("k_lin.weight", k_lin.weight, width, self.out_channels)
        for step in Batches(tape, relations).steps.values():
            key = tuple([step.operand(tensor) for tensor in (k_lin.weight, k_lin.bias, self.q)])
            found = step.run(tape, ("semantic", act, key, width))
            hidden.update({kind: out for (kind, _), out in found.items()})
        return hidden

    def _attend(
        self,
        tape: Tape,
        relations: list[Relation],
        edge_index_dict: Mapping[EdgeType, Any],
        with_weights: bool = False,
        message_dicts: Any = None,
    ) -> tuple[dict[EdgeType, Tensor], dict[EdgeType, Tensor]]:
        """The first level: each edge type's ``z`` and, if wanted, its attention weights."""
        batches = Batches(tape, [Relation(kind, kind, term) for kind, _, term in relations])
        if self._needs_propagate():
            z = {
                k: self._propagate(k, term, edge_index_dict[k], message_dicts or {})
                for k, _, term in relations
            }
        else:
            z = {kind: out for (kind, _), out in batches.run().items()}
        weights = {}
        for step in batches.steps.values() if with_weights else ():
            own = [r for r, other in zip(relations, batches.step_of) if other is step]
            found = attention_weights(step, [relation.term for relation in own], tape)
            weights.update({r.edge_type: a.to(step.dtype) for r, a in zip(own, found)})
        return {kind: self.act(z[kind]) for kind, _, _ in relations}, weights

    def _propagate(self, kind: EdgeType, term: AttentionTerm, edges: Any, dicts: Any) -> Tensor:
        """One call for each edge type, with the arguments that PyG passes."""
        name, ends = edge_argument(kind), (term.x_src, term.x_dst)
        x = tuple([h.unflatten(1, term.att_src.shape[1:]) for h in ends if h is not None])
        pairs = term.edge_index.pairs(name)
        check_ranges([(name, "node", ids, h.size(0)) for ids, h in zip(pairs, x)])
        alpha = (head_logits(x[0], term.att_src), head_logits(x[1], term.att_dst))
        more = {key[:-5]: values.get(kind) for key, values in dicts.items()}
        if hop_of(edges) is not None:
            more = {
                key: kept_rows((f"{key}_dict", kind), v, edges) if isinstance(v, Tensor) else v
                for key, v in more.items()
            }
        mask = self.masks.scale(kind, pairs.size(1), term.x_src)
        if mask is not None:
            return self.propagate(
                self.oriented(pairs), routing=Routing(mask), x=x, alpha=alpha, **more
            )
        edges = unplanned(edges)
        is_usual = (
            not isinstance(edges, Tensor)
            or edges.layout != torch.strided
            or edges.dtype == torch.long
        )
        return self.propagate(edges if is_usual else edges.long(), x=x, alpha=alpha, **more)

    def _weigh(
        self,
        hidden: dict[NodeType, Tensor],
        z: dict[EdgeType, Tensor],
        batch_dict: Mapping[NodeType, Tensor] | None = None,
        given: Mapping[Any, Tensor | None] | None = None,
    ) -> tuple[dict[NodeType, Tensor], dict[NodeType, Tensor | None]]:
        """The second level: the outputs, and the weights of each one's edge types."""
        out_dict, betas = dict(hidden), dict.fromkeys(hidden)
        for kind, h in hidden.items():
            incoming = [edge_type for edge_type in z if edge_type[2] == kind]
            if incoming:
                xs, graphs = [z[k] for k in incoming], self._graphs_of(batch_dict, kind, h)
                if given is None:
                    beta = semantic_weights(xs, self._key(), self.q, graphs)
                else:
                    beta = _given_weights(given, incoming, graphs, h)
                out_dict[kind], betas[kind] = mix(xs, beta, graphs), beta.to(xs[0].dtype)
        return out_dict, betas

    def _key(self) -> Callable[[Tensor], Tensor]:
        if is_plain_linear(self.k_lin):
            return linear_key(self.k_lin.weight, self.k_lin.bias)
        return lambda z: self.k_lin(z).clone()

    @staticmethod
    def _graphs_of(
        batch_dict: Mapping[NodeType, Tensor] | None, kind: NodeType, x: Tensor
    ) -> Tensor | None:
        if batch_dict is None:
            return None
        if kind not in batch_dict:
            raise ValueError(f"batch_dict lacks the node type {kind!r}")
        check_batch(("batch_dict", kind), batch_dict[kind], x)
        return batch_dict[kind]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.out_channels}, heads={self.heads})"


def _given_weights(
    given: Mapping[Any, Any], incoming: list[EdgeType], graphs: Tensor | None, x: Tensor
) -> Tensor:
    """The caller's semantic weights for one node type's ``incoming`` edge types."""
    kind = incoming[0][2]
    name, beta = ("semantic_weights_dict", kind), given.get(kind)
    if beta is None:
        missing = [edge_type for edge_type in incoming if edge_type not in given]
        if missing:
            raise ValueError(f"semantic_weights_dict has neither {kind!r} nor {missing}")
        beta = torch.stack([torch.as_tensor(given[k], device=x.device) for k in incoming], -1)
    check_beta(name, beta, len(incoming), graphs, x)
    return beta
