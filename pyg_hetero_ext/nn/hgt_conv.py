"""The heterogeneous graph transformer."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.nn.aggr import SumAggregation
from torch_geometric.nn.parameter_dict import ParameterDict
from torch_geometric.typing import EdgeType, Metadata, NodeType
from torch_geometric.utils import softmax

from pyg_hetero_ext.checks import check_heads, check_ranges, check_shape
from pyg_hetero_ext.engine.batches import Batches, Relation, SelfTerm
from pyg_hetero_ext.engine.edges import edge_argument
from pyg_hetero_ext.engine.schedule import Schedule
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.engine.terms import PairTerm, Projection
from pyg_hetero_ext.graph.features import densify
from pyg_hetero_ext.graph.formats import read_adjacency
from pyg_hetero_ext.graph.plan import plan_each
from pyg_hetero_ext.nn import schema
from pyg_hetero_ext.nn.base import FusedConv
from pyg_hetero_ext.nn.blocks import destinations, hop_of
from pyg_hetero_ext.nn.hetero_linear import HeteroDictLinear, HeteroLinear
from pyg_hetero_ext.nn.hooks import has_hooks
from pyg_hetero_ext.nn.inherited import Ungenerated
from pyg_hetero_ext.nn.keys import type_keys
from pyg_hetero_ext.nn.lazy import new_parameter
from pyg_hetero_ext.nn.linear import apply_each, is_plain_linear, linear_weight
from pyg_hetero_ext.nn.masks import EdgeMasks
from pyg_hetero_ext.nn.messages.propagate import Routing

_KEY, _QUERY, _VALUE = range(3)  # The thirds of kqv_lin's outputs.
_PYG_HELPERS = ("_cat", "_construct_src_node_feat")


class HGTConv(FusedConv, Ungenerated, pyg.HGTConv):
    """HGT (Hu et al., arXiv:2003.01332); a drop-in for PyG's ``HGTConv``.

    Each node type has keys, queries and values, and each edge type transforms its sources' keys and
    values. A node's softmax runs over all of its edges, whatever their type.

    Args:
        in_channels: the input width, or a dict of widths by node type; -1 infers it.
        out_channels: the output width, over all heads.
        metadata: the node types and the edge types.
        heads: the number of attention heads.
        targets: the node types wanted. Work and parameters that only serve others are left out.
        **kwargs: passed to ``MessagePassing``.
    """

    def __init__(
        self,
        in_channels: int | Mapping[NodeType, int],
        out_channels: int,
        metadata: Metadata,
        heads: int = 1,
        *,
        targets: schema.Targets = None,
        **kwargs: Any,
    ) -> None:
        # PyG's own constructor refuses some type names, and gives others one key.
        pyg.MessagePassing.__init__(self, aggr="add", node_dim=0, **kwargs)
        check_heads(out_channels, heads)
        self.node_types, self.edge_types = schema.read_metadata(metadata)
        self.in_channels = schema.read_channels(in_channels, self.node_types)
        self.out_channels, self.heads = out_channels, heads
        self.targets = schema.read_targets(targets, self.node_types)
        self.edge_types_map = {kind: at for at, kind in enumerate(self.edge_types)}
        self.dst_node_types = {kind[2] for kind in self.edge_types}
        self._node_keys, self._edge_keys = type_keys(self.node_types), type_keys(self.edge_types)
        self._incoming = [kind for kind in self.edge_types if kind[2] in self.targets]

        self.kqv_lin = HeteroDictLinear(self.in_channels, 3 * out_channels)
        self.out_lin = HeteroDictLinear(out_channels, out_channels, self.node_types)
        size = (out_channels // heads, out_channels // heads, heads * max(len(self.edge_types), 1))
        self.k_rel, self.v_rel = (HeteroLinear(*size, is_sorted=True, bias=False) for _ in "kv")
        self.skip = ParameterDict({self._node_keys[k]: new_parameter(1) for k in self.targets})
        self.p_rel = ParameterDict()
        for kind in self._incoming:
            self.p_rel[self._edge_keys[kind]] = new_parameter(1, heads)
        if targets is not None:
            self._prune()
        self.masks, self._schedule = EdgeMasks(self.edge_types), Schedule()
        self.reset_parameters()

    def _prune(self) -> None:
        needed = {*self.targets, *(kind[0] for kind in self._incoming)}
        pruned = [f"skip.{key}" for k, key in self._node_keys.items() if k not in self.targets]
        pruned += [f"p_rel.{key}" for k, key in self._edge_keys.items() if k not in self._incoming]
        for name, kept in (("kqv_lin", needed), ("out_lin", self.targets)):
            lins = getattr(self, name).lins
            for key in [key for kind, key in lins.key_of.items() if kind not in kept]:
                del lins[key]
                pruned.append(f"{name}.lins.{key}")
        schema.ignore_on_load(self, pruned)

    plan = staticmethod(plan_each)

    def forward(  # type: ignore[override]
        self,
        x_dict: Mapping[NodeType, Tensor],
        edge_index_dict: Mapping[EdgeType, Any],
        *,
        return_attention_weights: bool = False,
    ) -> Any:
        """The new features by node type.

        Args:
            x_dict: features by node type, dense or sparse.
            edge_index_dict: adjacencies by edge type. An absent one counts as empty.
            return_attention_weights: also return, by edge type, the weights [edges, heads] in the
                caller's edge order. This stores a row for each edge.
        """
        hop = hop_of(edge_index_dict)
        given = (x_dict, None if hop is None else destinations("x_dict", x_dict, hop.rows))
        if return_attention_weights:
            out_dict, weights = self._convolve(Tape(), *given, edge_index_dict, True)
            return self.masks.tie(out_dict, x_dict), weights
        out_dict = self._schedule.run(self, self._convolve, (*given, edge_index_dict))
        return self.masks.tie(out_dict, x_dict)

    def _convolve(
        self, tape: Tape, x_dict: Any, own: Any, edge_index_dict: Any, with_weights: bool = False
    ) -> Any:
        """``own`` has the destinations' features, if those are only some of the rows."""
        schema.check_edge_types("edge_index_dict", edge_index_dict, self._edge_keys, self._incoming)
        edges = {k: edge_index_dict[k] for k in self._incoming if k in edge_index_dict}
        own = {k: x for k, x in (x_dict if own is None else own).items() if k in self.targets}
        needed = dict.fromkeys([*own, *[end for kind in edges for end in kind[::2]]])
        for kind in needed:
            check_shape(("x_dict", kind), schema.features_of(x_dict, kind), "nodes", "features")
        schema.require_channels(self.in_channels, needed)
        x_dict = {kind: x_dict[kind] for kind in needed}
        own = {kind: own[kind] for kind in self.targets if kind in own}
        weights: dict[EdgeType, Tensor] = {}
        if with_weights or not edges or self._needs_propagate():
            tape.is_void = True
            sums, weights = self._propagate(x_dict, own, edges, with_weights)
            hidden = self.out_lin(dict(zip(sums, _gelu(*sums.values()))))
        else:
            sums = self._attend(tape, x_dict, own, edges)
            active = dict(zip(sums, tape.call(_gelu, list(sums.values()))))
            hidden = apply_each(tape, {k: self.out_lin.lins[k] for k in sums}, "x_dict", active)
        out_dict = {kind: hidden[kind] for kind in own}
        for kind, x in own.items():
            if x.size(1) == self.out_channels:
                gate = self.skip[self._node_keys[kind]]
                out_dict[kind] = tape.call(_gated, [x, hidden[kind], gate])[0]
        return (out_dict, weights) if with_weights else out_dict

    def _needs_propagate(self) -> bool:
        dicts, relations = (self.kqv_lin, self.out_lin), (self.k_rel, self.v_rel)
        return (
            self.masks.is_active()
            or self.is_customised(HGTConv)
            or self.overrides(HGTConv, _PYG_HELPERS)
            or type(self.aggr_module) is not SumAggregation
            or any([type(part) is not HeteroDictLinear for part in dicts])
            or any([type(part) is not HeteroLinear or part.bias is not None for part in relations])
            or any([has_hooks(part) for part in (*dicts, *relations)])
            or not all([is_plain_linear(lin) for lin in self.kqv_lin.lins.values()])
        )

    def _attend(self, tape: Tape, x_dict: Any, own: Any, edges: Any) -> dict[NodeType, Tensor]:
        tables = self._project(tape, x_dict, own, {kind[0] for kind in edges})
        places = [self.edge_types_map[kind] for kind in edges]
        priors = [self.p_rel[self._edge_keys[kind]] for kind in edges]
        blocks = tape.call(
            partial(_relation_blocks, places), [self.k_rel.weight, self.v_rel.weight, *priors]
        )
        channels, relations = self.out_channels // self.heads, []
        for at, (kind, given) in enumerate(edges.items()):
            key = Projection(tables[kind[0], _KEY], blocks[at])
            value = Projection(tables[kind[0], _VALUE], blocks[len(edges) + at])
            adjacency = read_adjacency(edge_argument(kind), given, key.x.device, self.flow)
            parts = (Projection(tables[kind[2], _QUERY]), key, value)
            term = PairTerm(adjacency, *parts, self.heads, channels, channels**-0.5, joint=True)
            relations.append(Relation(kind, kind[2], term))
        batches = Batches(tape, relations)
        step = batches.step_of[0]
        # In PyG all types share one tensor, so whatever output is used, all get a gradient.
        for kind in x_dict:
            step.tie(tables[kind, _QUERY if kind in own else _KEY])
        step.tie(blocks[0])
        step.tie(blocks[len(edges)])
        for kind in own:
            step.target(kind, None, tables[kind, _QUERY], self.out_channels)
        return {kind: out for (kind, _), out in batches.run().items()}

    def _project(self, tape: Tape, x_dict: Any, own: Any, sources: set[NodeType]) -> dict:
        """By node type and third: the sources' keys and values, and the destinations' queries."""
        selves = []
        for kind, x in x_dict.items():
            name, linear = ("x_dict", kind), self.kqv_lin.lins[kind]
            weight = linear_weight(linear, name, x)
            thirds = tape.call(_thirds, [weight] if linear.bias is None else [weight, linear.bias])
            wanted = [_KEY, _VALUE] * (kind in sources) + [_QUERY] * (kind in own)
            for third in wanted:
                rows, bias = own[kind] if third == _QUERY else x, (*thirds, *[None] * 3)[3 + third]
                selves.append(
                    SelfTerm(
                        (kind, third), name, rows, self.out_channels, thirds[third], bias, True
                    )
                )
        return {group: out for (group, _), out in Batches(tape, [], selves).run().items()}

    def _propagate(
        self, x_dict: Any, own: Any, edges: Any, with_weights: bool
    ) -> tuple[dict[NodeType, Tensor], dict[EdgeType, Tensor]]:
        """One call for all edge types, with the arguments that PyG passes."""
        thirds = {
            kind: kqv.unflatten(1, (3, self.heads, -1)).unbind(1)
            for kind, kqv in self.kqv_lin(x_dict).items()
        }
        queries = {kind: thirds[kind][_QUERY][: x.size(0)] for kind, x in own.items()}
        if not edges:
            return {kind: q.flatten(1) * 0 for kind, q in queries.items()}, {}
        q, first_query = self._cat(queries)
        keys, values = ({k: own[third] for k, own in thirds.items()} for third in (_KEY, _VALUE))
        k, v, first_key = self._construct_src_node_feat(keys, values, edges)
        shifted, priors, masks = [], [], []
        for kind, given in edges.items():
            name, ends = edge_argument(kind), (keys[kind[0]], queries[kind[2]])
            src, dst = pairs = read_adjacency(name, given, q.device, self.flow).pairs(name)
            check_ranges([(name, "node", ids, end.size(0)) for ids, end in zip(pairs, ends)])
            shifted.append(torch.stack([src + first_key[kind], dst + first_query[kind[2]]]))
            priors.append(self.p_rel[self._edge_keys[kind]].expand(src.size(0), -1))
            mask = self.masks.scale(kind, src.size(0), q)
            masks.append(q.new_ones(src.size(0)) if mask is None else mask)
        pairs, prior = torch.cat(shifted, 1), torch.cat(priors)
        more = {"routing": Routing(torch.cat(masks))} if self.masks.is_active() else {}
        out = self.propagate(self.oriented(pairs), k=k, q=q, v=v, edge_attr=prior, **more)
        sums = {kind: out.narrow(0, at, own[kind].size(0)) for kind, at in first_query.items()}
        if not with_weights:
            return sums, {}
        logit = torch.linalg.vecdot(k[pairs[0]], q[pairs[1]]) * prior * q.size(2) ** -0.5
        alpha = softmax(logit, pairs[1], num_nodes=q.size(0))
        return sums, dict(zip(edges, alpha.split([part.size(1) for part in shifted])))


def _thirds(*parameters: Tensor) -> list[Tensor]:
    return [third for parameter in parameters for third in parameter.chunk(3)]


def _relation_blocks(
    places: Sequence[int], k_rel: Tensor, v_rel: Tensor, *priors: Tensor
) -> list[Tensor]:
    """For the relations at ``places``, the keys' blocks times their priors; then the values'."""
    heads = priors[0].size(1)
    both = torch.stack([w.unflatten(0, (heads, -1)).transpose(0, 1) for w in (k_rel, v_rel)])
    if len(places) < both.size(1):
        both = both[:, places]
    keys, values = both.unbind()
    return [*(keys * torch.cat(priors)[:, :, None, None]).unbind(), *values.unbind()]


def _gelu(*sums: Tensor) -> list[Tensor]:
    return [F.gelu(total) for total in sums]


def _gated(x: Tensor, out: Tensor, gate: Tensor) -> list[Tensor]:
    if x.layout != torch.strided or not x.dtype == out.dtype == gate.dtype:
        dtype = torch.promote_types(torch.promote_types(x.dtype, out.dtype), gate.dtype)
        x, out, gate = densify(x).to(dtype), out.to(dtype), gate.to(dtype)
    return [torch.lerp(x, out, gate.sigmoid())]
