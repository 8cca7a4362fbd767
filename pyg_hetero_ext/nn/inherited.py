"""The base of layers that inherit PyG's class, and run its code where their rule has no term."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch_geometric import nn as pyg

from pyg_hetero_ext.engine.batches import Batches, Relation
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.graph.plan import Plan, unplanned
from pyg_hetero_ext.nn.base import FusedConv
from pyg_hetero_ext.nn.blocks import bipartite, hop_of, kept_rows
from pyg_hetero_ext.nn.rules import Rule, built_in_rule

Layer = TypeVar("Layer", bound="type[InheritedConv]")


class _Hidden:
    """An inherited class attribute that ``hasattr`` no longer finds."""

    def __get__(self, *_: Any) -> Any:
        raise AttributeError


class Ungenerated(pyg.MessagePassing):
    """Stands before a class of PyG's, which gets generated methods once it has an instance.

    Those would ignore a subclass's arguments, and an explainer's masks.
    """

    propagate = pyg.MessagePassing.propagate
    edge_updater = pyg.MessagePassing.edge_updater
    _orig_propagate = _jinja_propagate = _Hidden()


class InheritedConv(FusedConv, Ungenerated):
    """A subclass lists PyG's class as its second base, and calls ``_run`` in ``forward``.

    ``inherits`` sets the three attributes.
    """

    _stock: type
    _original: Any
    _rule: Callable[..., Any]

    def plan(self, edge_index: Any) -> Plan:
        """A ``Plan`` to pass in place of ``edge_index``."""
        return Plan(edge_index)

    def _run(self, x: Any, edge_index: Any, of_edges: tuple[Any, ...], *rest: Any) -> Any:
        """``of_edges`` are the arguments with a row for each edge."""
        if hop_of(edge_index) is not None:
            x = bipartite(x, edge_index)
            of_edges = tuple([kept_rows("an argument", value, edge_index) for value in of_edges])
        return self._schedule.run(self, self._convolve, (x, edge_index, *of_edges, *rest))

    def _convolve(self, tape: Tape, x: Any, edge_index: Any, *rest: Any) -> Any:
        stock = self._stock
        is_custom = self.is_customised(stock) or self.overrides(stock, ["message_and_aggregate"])
        if is_custom or isinstance(term := self._rule(x, edge_index, *rest), str):
            tape.is_void = True
            return self._forward_as_pyg(x, unplanned(edge_index), *rest)
        return Batches(tape, [Relation(None, None, term)]).run()[None, ()]

    def _forward_as_pyg(self, *arguments: Any) -> Any:
        return self._original.forward(self, *arguments)


def inherits(original: type, rule: Rule) -> Callable[[Layer], Layer]:
    """Makes ``rule`` that of PyG's class ``original``, and of the class that is decorated."""

    def register(layer: Layer) -> Layer:
        layer._stock, layer._original, layer._rule = layer, original, rule
        for kind in (original, layer):
            built_in_rule(kind)(rule)
        return layer

    return register
