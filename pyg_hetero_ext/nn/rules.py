"""Rules, which rewrite the call of a layer as a term, and the checks that they share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch_geometric.nn import aggr

from pyg_hetero_ext.engine.schedule import Schedule
from pyg_hetero_ext.engine.terms import Term
from pyg_hetero_ext.nn.linear import is_plain_linear

Rule = Callable[..., Term | str]
RULES: dict[type, Rule] = {}
# Rules that read nothing but the layer and its arguments, so that a schedule may skip them.
REPLAYABLE: set[Rule] = set()
LINEAR_AGGREGATIONS = {aggr.SumAggregation: "sum", aggr.MeanAggregation: "mean"}


def register_rule(layer: type) -> Callable[[Rule], Rule]:
    """A decorator that lets ``to_hetero`` and ``HeteroConv`` batch exactly the class ``layer``.

    The rule takes the layer and the arguments of its ``forward``. It returns a ``LinearTerm`` or
    an ``AttentionTerm`` that equals the call, or a string that says why there is none.
    """

    def register(rule: Rule) -> Rule:
        if RULES.get(layer) in REPLAYABLE:
            Schedule.forget_all()
        RULES[layer] = rule
        return rule

    return register


def built_in_rule(layer: type) -> Callable[[Rule], Rule]:
    """``register_rule`` for a rule that is ``REPLAYABLE``."""

    def register(rule: Rule) -> Rule:
        REPLAYABLE.add(rule)
        return register_rule(layer)(rule)

    return register


def pair(x: Any) -> tuple[Any, Any]:
    return (x[0], x[1]) if isinstance(x, (tuple, list)) else (x, x)


def not_matrices(x: Any) -> str | None:
    fits = all([isinstance(t, Tensor) and t.dim() == 2 and t.is_floating_point() for t in pair(x)])
    return None if fits else "the features are not [nodes, features] floats"


def not_linear(conv: Any, x: Any, size: Any, *linears: Any) -> str | None:
    if type(conv.aggr_module) not in LINEAR_AGGREGATIONS:
        return f"aggr={conv.aggr!r}"
    if conv.flow != "source_to_target" or conv.node_dim not in (0, -2):
        return "flow or node_dim is not the default"
    if size is not None:
        return "size is given"
    if not all([is_plain_linear(linear) for linear in linears]):
        return "a modified linear layer"
    return not_matrices(x)
