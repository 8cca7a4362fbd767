"""What a converted model knows besides its modules: its schema, options and traced programs."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch_geometric.typing import Metadata

from pyg_hetero_ext.nn import schema
from pyg_hetero_ext.nn.blocks import hop_of
from pyg_hetero_ext.nn.convert.emitter import Emitter, emit
from pyg_hetero_ext.nn.convert.failures import refuse_data_objects
from pyg_hetero_ext.nn.convert.levels import read_steps
from pyg_hetero_ext.nn.convert.program import EDGE, GRAPH, NODE, WHOLE_GRAPH, Step
from pyg_hetero_ext.nn.convert.pruning import assign_types, reads_a_convolution, unreached
from pyg_hetero_ext.nn.convert.signature import by_position, read_signature
from pyg_hetero_ext.nn.convert.tracer import INPUT, hide_aggregations, trace

# How an argument enters a trace, unless it is None, a bool or a string, which are part of it.
BY_TYPE, BY_LAYER, FOR_ALL, OMITTED = ("by type",), ("by layer",), ("for all",), ("omitted",)


class Conversion:
    emitter = Emitter
    positional: Mapping[str, Any] = {}

    def __init__(
        self,
        module: Module,
        metadata: Metadata,
        aggr: str,
        input_map: Mapping[str, str],
        targets: schema.Targets,
    ) -> None:
        self.node_types, self.edge_types = schema.read_metadata(metadata)
        self.targets = None if targets is None else schema.read_targets(targets, self.node_types)
        self.aggr, self.input_map = aggr, dict(input_map)
        self.template = copy.deepcopy(module)
        hide_aggregations(self.template)
        named, self.positional = read_signature(self.template)
        self.names = [parameter.name for parameter in named]
        self.required = [p.name for p in named if p.default is inspect.Parameter.empty]
        self.optional = [p.name for p in named if p.default is None]
        self.flipped_flags = {p.name: not p.default for p in named if isinstance(p.default, bool)}
        for name, level in self.input_map.items():
            if name not in self.names or level not in (NODE, EDGE, GRAPH):
                raise ValueError(
                    f"input_map must map some of {self.names} to 'node', 'edge' or 'graph', "
                    f"got {name!r}: {level!r}"
                )
        self.stand_ins: list[str] = []
        self.containers = [""]
        self.served: dict[str, list[Any]] = {}
        self.programs: dict[Any, list[Step]] = {}
        self.functions: dict[Any, Callable[..., Any]] = {}
        self._checked: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "programs": {}, "functions": {}, "_checked": None}

    def survey(self) -> tuple[list[Step], dict[str, list[Any]], dict[str, list[Any]] | None]:
        """Traces with and without the optional arguments, in training and evaluation.

        Returns one program, and the types that each module serves before and after pruning.
        """
        programs: list[list[Step]] = []
        for training in (True, False):
            found, failures = [], []
            for given in dict.fromkeys([(*self.required, *self.optional), tuple(self.required)]):
                pattern = tuple(BY_TYPE if name in given else OMITTED for name in self.names)
                try:
                    found.append(self._trace(pattern, {"": training}))
                except ValueError as error:
                    failures.append(error)
            if not found:
                raise failures[-1]
            programs += found
        # One optional argument or flag may guard a branch that neither extreme takes.
        changes: dict[str, Any] = {**dict.fromkeys(self.optional, BY_TYPE), **self.flipped_flags}
        for changed, form in changes.items():
            forms = {**dict.fromkeys(self.required, BY_TYPE), changed: form}
            with contextlib.suppress(ValueError):
                pattern = tuple(forms.get(name, OMITTED) for name in self.names)
                programs.append(self._trace(pattern, {"": True}))

        orphans = unreached(self.node_types, self.edge_types)
        needed = any(map(reads_a_convolution, programs))
        self.stand_ins = [kind for kind in orphans if needed or kind in (self.targets or ())]
        types = self._module_types(programs, None)
        kept = None if self.targets is None else self._module_types(programs, self.targets)
        self.served = types if kept is None else kept
        return programs[0], types, kept

    def _module_types(
        self, programs: list[list[Step]], targets: list[str] | None
    ) -> dict[str, list[Any]]:
        types: dict[str, dict[Any, None]] = {}
        for program in programs:
            assign_types(program, self.node_types, self.edge_types, self.stand_ins, targets)
            earlier = set(types)
            for step in program:
                # Without its optional input, a step only seems to belong to the whole graph.
                apparent = (
                    step.types == [WHOLE_GRAPH] and not step.inputs and step.target in earlier
                )
                if (step.calls_module or step.op == "attribute") and not apparent:
                    path = step.args[0] if step.op == "attribute" and step.args else step.target
                    types.setdefault(path, {}).update(dict.fromkeys(step.types))
        return {path: list(kinds) for path, kinds in types.items()}

    def _trace(self, pattern: tuple[Any, ...], modes: Mapping[str, bool]) -> list[Step]:
        forms = {
            name: form for name, form in zip(self.names, pattern, strict=True) if form != OMITTED
        }
        arguments = {
            name: INPUT if form in (BY_TYPE, BY_LAYER, FOR_ALL) else form
            for name, form in forms.items()
        }
        levels = {
            **self.input_map,
            **{name: GRAPH for name, form in forms.items() if form == FOR_ALL},
        }
        positional = by_position(arguments, self.positional)
        program = read_steps(*trace(self.template, arguments, modes, positional), levels)
        refuse_data_objects(type(self.template).__name__, program)
        return program

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        inputs = {name: args[at] for at, name in enumerate(self.names[: len(args)])}
        wrong = [name for name in kwargs if name in inputs or name not in self.names]
        inputs.update(kwargs)
        if (
            wrong
            or len(args) > len(self.names)
            or any([name not in inputs for name in self.required])
        ):
            raise TypeError(
                f"forward takes {self.names} and needs {self.required}, but got {len(args)} "
                f"positional arguments and the keywords {list(kwargs)}"
            )
        return inputs

    def function(self, inputs: dict[str, Any], modes: tuple[bool, ...]) -> Callable[..., Any]:
        """The code for this kind of call, after checking the inputs against it."""
        key = (tuple([self._form(name, inputs) for name in self.names]), modes)
        self._prepare(key)
        if torch.compiler.is_compiling():
            self._check(self.programs[key], inputs)
            return self.functions[key]
        dicts = [inputs[name] for name, form in zip(self.names, key[0]) if form is BY_TYPE]
        seen = (key, list(map(tuple, dicts)), list(map(hop_of, dicts)))
        if seen != self._checked:
            self._check(self.programs[key], inputs)
            self._checked = seen
        return self.functions[key]

    def _form(self, name: str, inputs: dict[str, Any]) -> Any:
        if name not in inputs:
            return OMITTED
        value = inputs[name]
        if isinstance(value, (dict, Mapping)):
            return BY_TYPE
        if isinstance(value, (list, tuple)) and len(value) > 0 and hop_of(value[0]) is not None:
            return BY_LAYER
        return value if value is None or isinstance(value, (bool, str)) else FOR_ALL

    @torch.compiler.assume_constant_result
    def _prepare(self, key: tuple[tuple[Any, ...], tuple[bool, ...]]) -> None:
        if key not in self.programs:
            program = self._trace(key[0], dict(zip(self.containers, key[1], strict=True)))
            assign_types(program, self.node_types, self.edge_types, self.stand_ins, self.targets)
            self.check_modules(program)
            plans = self.names[key[0].index(BY_LAYER)] if BY_LAYER in key[0] else None
            self.functions[key] = emit(program, self.template, plans, self.emitter)
            self.programs[key] = program

    def check_modules(self, program: list[Step]) -> None:
        """That the converted model has every module that the program calls."""
        for step in program:
            served = set(self.served.get(step.target, ())) if step.calls_module else None
            if served is not None and not served.issuperset(step.types):
                raise ValueError(
                    f"These arguments reach {step.target!r} in a way that conversion did not "
                    "see, so it has no copies for them: make that way the default of forward"
                )

    def _check(self, program: list[Step], inputs: dict[str, Any]) -> None:
        adjacencies = [step.adjacency for step in program if step.adjacency is not None]
        edge_inputs = [step for step in program if step.op == "input" and step.level == EDGE]
        for step in program:
            if step.op == "conv" and step.adjacency is None:
                raise TypeError(
                    f"{step.target} gets no argument that is keyed by edge type: pass a dict such "
                    "as edge_index_dict, and name the argument in input_map={'name': 'edge'}"
                )
            if step.op != "input" or step.level == GRAPH:
                continue
            value, other = inputs[step.target], NODE if step.level == EDGE else EDGE
            if not isinstance(value, Mapping):
                value = value[0]  # The first layer's plans have every edge type that is used.
                if not isinstance(value, Mapping):
                    raise TypeError(f"{step.target} needs the layer_plans of a dict of edge types")
            elif hop_of(value) is not None:
                raise ValueError(f"{step.target} is one layer's plan: pass the whole list")
            if any([isinstance(kind, tuple) == (other == EDGE) for kind in value]):
                raise ValueError(
                    f"{step.target} is keyed by {other} type, but was taken to be {step.level} "
                    f"level: convert with input_map={{'{step.target}': '{other}'}}"
                )
            if step.level == EDGE and (
                step is edge_inputs[0] or any([step is a for a in adjacencies])
            ):
                schema.check_edge_types(step.target, value, self.edge_types, step.types)
