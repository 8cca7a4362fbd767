"""One convolution step over all edge types; ``to_hetero`` and ``HeteroConv`` share it."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import GraphConv, MessagePassing, SAGEConv
from torch_geometric.typing import EdgeType

from pyg_hetero_ext.engine.batches import Batches, Relation, has_finish
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.engine.terms import LinearTerm
from pyg_hetero_ext.graph.plan import Plan, unplanned
from pyg_hetero_ext.nn.base import FusedConv
from pyg_hetero_ext.nn.blocks import hop_of, kept_rows
from pyg_hetero_ext.nn.gcn_conv import BY_DEGREES, on_any_graph, on_block
from pyg_hetero_ext.nn.hooks import has_hooks, watches_messages, watches_sums
from pyg_hetero_ext.nn.inherited import InheritedConv
from pyg_hetero_ext.nn.message_passing import fusing
from pyg_hetero_ext.nn.messages.propagate import last_report
from pyg_hetero_ext.nn.rules import REPLAYABLE, RULES

BATCHED = "batched"


class RelationCall(NamedTuple):
    edge_type: EdgeType
    conv: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    of_edges: list[Any]  # The arguments that were given by edge type.


def convolve(tape: Tape, calls: list[RelationCall], summed: bool) -> dict[Any, Any]:
    """The outputs by (destination type, the edge types in that output), in the calls' order.

    Each edge type has its own, unless they may be ``summed`` on the way. The tape's report says
    how each edge type was run.
    """
    relations, found, how, others = [], {}, {}, []
    for call in calls:
        plans = [value for value in call.of_edges if hop_of(value) is not None]
        cut = _on_block(call, plans[0]) if plans else call
        kind, term = call.edge_type, term_of(tape, cut)
        if plans and isinstance(term, LinearTerm) and term.norm in ("sym", "gcn"):
            raise needs_degrees(call.conv)
        how[kind] = term if isinstance(term, str) else BATCHED
        if isinstance(term, str):
            found[kind], tape.is_void = ((kind,), _run_alone(call, cut)), True
            report = None if torch.compiler.is_compiling() else last_report(call.conv)
            how[kind] = term if report is None else f"{term} (messages {report})"
        else:
            group = kind[2] if summed and not has_finish(term) else kind
            relations.append(Relation(kind, group, term))
            others += list(call.conv.parameters()) if has_finish(term) else []
    for (_, kinds), out in Batches(tape, relations, (), others).run().items():
        found[kinds[0]] = (kinds, out)
    tape.report = how
    return {(kind[2], found[kind][0]): found[kind][1] for kind in how if kind in found}


def describe(how: Mapping[EdgeType, str]) -> str:
    counts = Counter(how.values())
    return "; ".join(
        f"{count} of {len(how)} edge types "
        + (reason if reason == BATCHED else f"run alone: {reason}")
        for reason, count in counts.items()
    )


def term_of(tape: Tape, call: RelationCall) -> Any:
    conv = call.conv
    rule = RULES.get(type(conv))
    if rule is None:
        return f"there is no rule for {type(conv).__name__}"
    is_passing = isinstance(conv, MessagePassing)
    if has_hooks(conv) or (is_passing and (watches_messages(conv) or watches_sums(conv))):
        return "it has hooks"
    if is_passing and conv._explain:
        tape.is_void = True
        return _masked(rule, conv, *call.args, **call.kwargs)
    if not torch.compiler.is_compiling() and rule not in REPLAYABLE:
        tape.is_void = True
    return rule(conv, *call.args, **call.kwargs)


def _masked(rule: Any, conv: Any, *args: Any, **kwargs: Any) -> LinearTerm | str:
    """An explainer's mask as edge weights, for layers whose messages are the edges given."""
    edges = args[1] if len(args) > 1 else kwargs.get("edge_index")
    is_plain = type(edges) is Tensor and edges.layout == torch.strided
    if edges is None or not is_plain or not isinstance(conv, (SAGEConv, GraphConv)):
        return "it has an explainer's mask"
    term = rule(conv, *args, **kwargs)
    if isinstance(term, str):
        return term
    weight = term.x_src.new_ones(edges.size(1)) if term.edge_weight is None else term.edge_weight
    return term._replace(edge_weight=conv.explain_message(weight.view(-1, 1), None).view(-1))


def _run_alone(call: RelationCall, cut: RelationCall) -> Any:
    """``cut`` is the call within its layer plan's block, or just the call."""
    conv = cut.conv
    is_own = isinstance(conv, FusedConv) and not isinstance(conv, InheritedConv)
    if is_own and type(conv).forward.__module__.startswith("pyg_hetero_ext."):
        return conv(*call.args, **call.kwargs)
    if cut is not call and getattr(conv, "norm", None) == "sym":
        raise needs_degrees(conv)
    args, kwargs = map(unplanned, cut.args), {name: unplanned(v) for name, v in cut.kwargs.items()}
    run = conv
    if isinstance(conv, BY_DEGREES) and (cut is not call or call.edge_type[0] != call.edge_type[2]):
        run = partial(on_any_graph, Module.__call__, conv)
    if torch.compiler.is_compiling() or not isinstance(conv, MessagePassing):
        return run(*args, **kwargs)
    with fusing(conv):
        return run(*args, **kwargs)


def needs_degrees(conv: Module) -> ValueError:
    return ValueError(
        f"{type(conv).__name__} counts its sources' edges, most of which a layer plan leaves out: "
        "pass the batch's edges, or compute the coefficients first and pass them as edge weights"
    )


def _on_block(call: RelationCall, plan: Plan) -> RelationCall:
    """Cuts the arguments that have a row for each edge of the batch."""
    kind, conv = call.edge_type, call.conv
    if isinstance(conv, BY_DEGREES) and conv.normalize:
        twin, arguments = on_block(conv, kind[0] == kind[2], *call.args, **call.kwargs)
        return RelationCall(kind, twin, arguments, {}, [])

    def cut(value: Any) -> Any:
        is_whole = isinstance(value, Tensor) and any([value is own for own in call.of_edges])
        return kept_rows(("an argument", kind), value, plan) if is_whole else value

    kwargs = {name: cut(value) for name, value in call.kwargs.items()}
    return RelationCall(kind, conv, tuple([cut(value) for value in call.args]), kwargs, [])
