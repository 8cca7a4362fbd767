"""Repeating a layer's operator calls without running the layer's code again.

A call is recorded if every tensor that its operators got is, by identity, an argument, a parameter
or an earlier call's output. The record serves for as long as the layer and the kinds of its
arguments stay the same; the numbers of nodes and edges may change.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from pyg_hetero_ext.engine.guard import Guard
from pyg_hetero_ext.engine.tape import Tape, draw_keys
from pyg_hetero_ext.graph.plan import Plan
from pyg_hetero_ext.ops import autograd
from pyg_hetero_ext.ops.operator import Call, Operator, operator_for
from pyg_hetero_ext.tracing import is_traced

_MOST_FORMS, _MOST_VARIANTS = 32, 3  # Variants of one form are mostly training and evaluation.
_UNDERSTOOD = {Tensor, Parameter, Plan, type(None)}
_kind_of = attrgetter("dtype", "layout", "device", "ndim", "requires_grad")
_shape_of, _hooks_of = attrgetter("shape"), attrgetter("_backward_hooks")
_edge_index_of, _plan_form_of = attrgetter("edge_index"), attrgetter("form")


class _Replayed(NamedTuple):
    """A call, with each tensor as its place among the record's values."""

    operator: Operator | Callable[..., Sequence[Tensor]]
    operands: list[int]
    edges: list[int]
    sized: list[int]
    dtype: torch.dtype
    scalars: tuple[float, ...]
    num_keys: int


class _Record:
    """The values are the arguments' tensors, then the constants, then the operators' outputs."""

    def __init__(self, leaves: list[Any]) -> None:
        self.tensor_places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self.plan_places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Plan)]
        self.plan_forms = [leaves[at].form for at in self.plan_places]
        self.has_types = any(leaves[at].edge_type is not None for at in self.plan_places)
        self.calls: list[_Replayed] = []
        self.constants: list[Tensor] = []

    def tensors(self, leaves: list[Any]) -> list[Tensor] | None:
        found = list(map(leaves.__getitem__, self.tensor_places))
        if self.plan_places:
            plans = list(map(leaves.__getitem__, self.plan_places))
            if list(map(_plan_form_of, plans)) != self.plan_forms:
                return None
            found += map(_edge_index_of, plans)
            if self.has_types:
                found += [plan.edge_type for plan in plans if plan.edge_type is not None]
        return found

    def signature(self, tensors: list[Tensor]) -> tuple[Any, ...] | None:
        """All that a layer's code reads of its arguments, besides how many rows or edges."""
        kinds = list(map(_kind_of, tensors))
        if kinds != self.kinds or any(map(_hooks_of, tensors)):
            return None
        shapes = map(_shape_of, map(tensors.__getitem__, self.matrices))
        kind = kinds[0][2].type if kinds else "cpu"
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        twins = [tensors[a] is tensors[b] for a, b in self.twins] if self.twins else []
        owned = [tensors[at] is known for at, known in self.owned] if self.owned else []
        return list(map(getitem, shapes, self.fixed_axes)), autocast, twins, owned

    def learn(self, owner: Module, leaves: list[Any], tape: Tape, result: Any) -> bool:
        """Whether the tape's calls can stand for the layer's call."""
        tensors = self.tensors(leaves)
        if tensors is None or None in self.plan_forms or not tape.entries:
            return False
        places: dict[int, int] = {}
        firsts = [places.setdefault(id(tensor), at) for at, tensor in enumerate(tensors)]
        self.twins = [(first, at) for at, first in enumerate(firsts) if first != at]
        outputs = [out for entry in tape.entries for out in entry.outputs]
        made = set(map(id, outputs))
        results = list(result.values()) if isinstance(result, dict) else [result]
        sized = [[_counted(size) for size in entry.sized] for entry in tape.entries]
        # Else an empty tensor may be the indices of a sparse argument, which is not always empty.
        all_dense = all([tensor.layout is torch.strided for tensor in tensors])
        for entry, own in zip(tape.entries, sized):
            for tensor in (*entry.operands, *entry.edges, *own):
                if id(tensor) not in places and id(tensor) not in made:
                    is_empty = tensor.numel() == 0 and not tensor.is_floating_point()
                    if type(tensor) is not Parameter and not (is_empty and all_dense):
                        return False
                    places[id(tensor)] = len(tensors) + len(self.constants)
                    self.constants.append(tensor)
        if not made.issuperset(map(id, results)):
            return False
        first = len(tensors) + len(self.constants)

        def find(values: Sequence[Tensor]) -> list[int]:
            return [places[id(value)] for value in values]

        for entry, own in zip(tape.entries, sized):
            given = (find(entry.operands), find(entry.edges), find(own))
            callee = entry.spec if callable(entry.spec) else operator_for(entry.spec)
            self.calls.append(_Replayed(callee, *given, *entry[4:7]))
            # Only now, since a function may return its operand.
            places.update({id(out): first + at for at, out in enumerate(entry.outputs)})
            first += len(entry.outputs)
        self.results, self.keys = find(results), list(result) if isinstance(result, dict) else None
        self.kinds = list(map(_kind_of, tensors))
        self.matrices = [at for at, tensor in enumerate(tensors) if tensor.ndim == 2]
        self.fixed_axes = [int(tensors[at].is_floating_point()) for at in self.matrices]
        self.guard = Guard(owner)
        has_functions = any([callable(entry.spec) for entry in tape.entries])
        self.watched = self.constants + self.guard.sized * has_functions  # For gradient hooks.
        # Operators take these from the arguments, even where the layer meant its own parameter.
        self.owned = [(at, t) for at, t in enumerate(tensors) if id(t) in self.guard.ids]
        self.expected, self.report = self.signature(tensors), tape.report
        return self.expected is not None

    def replay(self, values: list[Tensor], scope: object) -> Any:
        values += self.constants
        value = values.__getitem__
        for operator, operands, edges, sized, dtype, scalars, num_keys in self.calls:
            given = list(map(value, operands))
            if not isinstance(operator, Operator):
                values += operator(*given)
                continue
            sizes = [shape[0] for shape in map(_shape_of, map(value, sized))]
            keys = draw_keys(num_keys, given[0].device) if num_keys else None
            call = Call(operator, list(map(value, edges)), sizes, dtype, scalars, keys, scope)
            values += autograd.run(call, given)
        if self.keys is None:
            return values[self.results[0]]
        return dict(zip(self.keys, map(value, self.results)))


def _counted(size: Tensor | int) -> Tensor:
    """A number as a tensor without elements that has that many rows."""
    return (
        size if isinstance(size, Tensor) else torch.empty(size, 0, dtype=torch.long, device="meta")
    )


class Schedule:
    """The records of a layer, or of a model's layers. Copies and pickles start out empty.

    Attributes:
        report: that of the last call's tape.
    """

    _generation = 0

    def __init__(self) -> None:
        self.records: dict[Hashable, list[_Record]] = {}
        self.report: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, ()

    @staticmethod
    def forget_all() -> None:
        """For a change that no module shows, such as another rule for a layer."""
        Schedule._generation += 1

    def run(
        self,
        owner: Module,
        compute: Callable[..., Any],
        arguments: Sequence[Any],
        key: Hashable = None,
        scope: object = None,
    ) -> Any:
        """``compute(tape, *arguments)``, which may read nothing but those and ``owner``.

        It returns a tensor, or a dict of tensors. ``key`` tells functions apart.
        """
        if torch.compiler.is_compiling():
            return compute(Tape(), *arguments)
        layout: list[Any] = [key, self._generation]
        leaves: list[Any] = []
        for argument in arguments:
            kind = type(argument)
            layout.append(
                tuple(argument) if kind is dict else kind is tuple and (len(argument), kind)
            )
            leaves += (
                argument.values() if kind is dict else argument if kind is tuple else [argument]
            )
        form, is_eager = (*layout, *map(type, leaves)), not is_traced()
        records = self.records.get(form, ()) if is_eager else ()
        for record in records:
            tensors = record.tensors(leaves)
            if (
                tensors is not None
                and record.guard.holds(owner)
                and record.signature(tensors) == record.expected
                and not any(map(_hooks_of, record.watched))
            ):
                self.report = record.report
                return record.replay(tensors, scope)
        tape = Tape(scope)
        result = compute(tape, *arguments)
        self.report = tape.report
        if is_eager and not tape.is_void and _UNDERSTOOD.issuperset(map(type, leaves)):
            record = _Record(leaves)
            if record.learn(owner, leaves, tape, result):
                kept = self.records if len(self.records) < _MOST_FORMS else {}
                self.records = {**kept, form: [record, *records][:_MOST_VARIANTS]}
        return result
