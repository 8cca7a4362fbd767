"""A convolution of the user's choice for each edge type."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch_geometric.nn.module_dict import ModuleDict
from torch_geometric.typing import EdgeType, NodeType
from torch_geometric.utils.hetero import check_add_self_loops

from pyg_hetero_ext.engine.schedule import Schedule
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.graph.plan import plan_each
from pyg_hetero_ext.nn import schema
from pyg_hetero_ext.nn.blocks import destinations, hop_of
from pyg_hetero_ext.nn.keys import type_keys
from pyg_hetero_ext.nn.masks import EdgeMasks
from pyg_hetero_ext.nn.merging import merge_by_type
from pyg_hetero_ext.nn.relations import RelationCall, convolve, describe

_AGGRS = (
    "sum",
    "mean",
    "min",
    "max",
    "cat",
    "prod",
    "amax",
    "amin",
    "median",
    "logsumexp",
    "std",
    "var",
    None,
)


class _Convs(ModuleDict):
    """PyG's dict and keys, except that no two edge types share a key."""

    def __init__(self, convs: Mapping[EdgeType, Module], targets: list[NodeType]) -> None:
        super().__init__()
        self.key_of = type_keys(convs, ModuleDict.to_internal_key)
        for kind, conv in convs.items():
            if kind[2] in targets:
                self[kind] = conv

    def to_internal_key(self, key: Any) -> str:
        return self.key_of.get(key) or ModuleDict.to_internal_key(key)

    def keys(self) -> list[Any]:
        types = {key: kind for kind, key in self.key_of.items()}
        return [types.get(key) or ModuleDict.to_external_key(key) for key in self._modules]

    def items(self) -> list[tuple[Any, Any]]:
        return list(zip(self.keys(), self._modules.values(), strict=True))


class HeteroConv(Module):
    """Runs one layer per edge type and merges what reaches each node type; a drop-in for PyG's.

    Layers that have a rule run together on the fused operators; the others run one by one.

    Args:
        convs: a bipartite layer for each edge type.
        aggr: ``"sum"``, ``"mean"``, ``"min"``, ``"max"``, ``"cat"``, or ``None`` to stack the
            outputs along axis 1.
        targets: the node types wanted. The layers that lead to others are left out.
    """

    def __init__(
        self,
        convs: Mapping[EdgeType, Module],
        aggr: str | None = "sum",
        *,
        targets: schema.Targets = None,
    ) -> None:
        super().__init__()
        if aggr not in _AGGRS:
            raise ValueError(f"aggr must be one of {_AGGRS}, got {aggr!r}")
        for kind, conv in convs.items():
            if not isinstance(kind, tuple) or len(kind) != 3:
                raise ValueError(f"convs: {kind!r} is not (source, relation, destination)")
            check_add_self_loops(conv, [kind])
        unreached = {kind[0] for kind in convs} - {kind[2] for kind in convs}
        if unreached and targets is None:
            warnings.warn(
                f"No edge type leads to {sorted(unreached)}, so the output will lack them",
                stacklevel=2,
            )
        self.targets = schema.read_targets(targets, list(dict.fromkeys([k[2] for k in convs])))
        self.convs, self.aggr = _Convs(convs, self.targets), aggr
        pruned = [key for kind, key in self.convs.key_of.items() if kind[2] not in self.targets]
        schema.ignore_on_load(self, [f"convs.{key}" for key in pruned])
        self.masks = EdgeMasks(convs)
        self._schedule = Schedule()

    def reset_parameters(self) -> None:
        for conv in self.convs.values():
            conv.reset_parameters()

    plan = staticmethod(plan_each)

    def batching_report(self) -> str:
        """Which edge types the last call batched, and why not the others."""
        return describe(self._schedule.report or {}) or "The layer has not been called."

    def forward(
        self, *args_dict: Mapping[Any, Any], **kwargs_dict: Mapping[Any, Any]
    ) -> dict[NodeType, Tensor]:
        """Takes each argument of the layers as a dict keyed by node type or by edge type.

        Keywords end in ``_dict``. An edge type that no argument mentions is skipped.
        """
        names, given = tuple(kwargs_dict), (*args_dict, *kwargs_dict.values())
        hops = [hop for hop in map(hop_of, given) if hop is not None]
        own = (
            [destinations("an argument", values, hops[0].rows) for values in given] if hops else []
        )
        compute = partial(self._convolve, names, len(given))
        parts = self._schedule.run(self, compute, (*given, *own), (names, len(given)))
        return self.masks.tie(merge_by_type(parts, self.aggr), given)

    def _convolve(self, names: tuple[str, ...], count: int, tape: Tape, *dicts: Any) -> Any:
        """The last of the first ``count`` dicts are the keywords with these ``names``.

        Under a layer plan, the destinations' rows of each dict follow.
        """
        for name in names:
            if not name.endswith("_dict"):
                raise ValueError(f"The keywords of HeteroConv must end in '_dict', got {name!r}")
        given, own, calls = dicts[:count], dicts[count:] or [None] * count, []
        deciding = [values for values in given if hop_of(values) is not None] or given
        for kind, conv in self.convs.items():
            if not any([kind in values for values in deciding]):
                continue
            picked, first = [_pick(*pair, kind) for pair in zip(given, own)], count - len(names)
            args = tuple([value for found in picked[:first] for value in found])
            kwargs = {name[:-5]: v for name, found in zip(names, picked[first:]) for v in found}
            of_edges = [values[kind] for values in given if kind in values]
            calls.append(RelationCall(kind, conv, args, kwargs, of_edges))
        return convolve(tape, calls, self.aggr in ("sum", "mean"))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_relations={len(self.convs)})"


def _pick(given: Mapping[Any, Any], own: Mapping[Any, Any] | None, kind: EdgeType) -> list[Any]:
    """One edge type's value of an argument, in a list that is empty if there is none."""
    src, _, dst = kind
    if kind in given:
        return [given[kind]]
    if src not in given and dst not in given:
        return []
    if own is not None:
        return [(given.get(src), own.get(dst))]
    return [given[src] if src == dst else (given.get(src), given.get(dst))]
