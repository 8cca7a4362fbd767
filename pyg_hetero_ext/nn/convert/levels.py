"""From an fx graph to steps that know whether they belong to nodes, edges or the whole graph."""

import inspect
import operator
from collections.abc import Mapping
from typing import Any

from torch import fx
from torch.nn import Dropout, Flatten, Identity, Module, Unflatten
from torch_geometric.nn import MessagePassing

from pyg_hetero_ext.nn.convert.program import EDGE, GRAPH, NODE, Step, map_steps
from pyg_hetero_ext.nn.convert.tracer import POOLS, Pooling, Root, attention_of

_OPS = {
    "placeholder": "input",
    "get_attr": "attribute",
    "call_function": "function",
    "call_method": "method",
    "call_module": "module",
    "output": "output",
}


def read_steps(graph: fx.Graph, root: Root, input_levels: Mapping[str, str]) -> list[Step]:
    """``input_levels`` overrides the level that an input's use or name suggests."""
    steps: dict[fx.Node, Step] = {}
    edge_inputs: set[Step] = set()
    for number, node in enumerate(graph.nodes):
        args, kwargs = map_steps((node.args, node.kwargs), steps.__getitem__, fx.Node)
        step = steps[node] = Step(_OPS[node.op], node.target, args, kwargs, number=number)
        step.inputs = [steps[source] for source in node.all_input_nodes]
        step.in_place = kwargs.get("inplace") is True
        if step.op == "attribute":
            _read_attribute(step, root)
        elif step.op == "module":
            edge_inputs |= _read_module_call(step, root)
        elif step.op == "function" and step.target in POOLS:
            step.op = "pool"
        elif step.target is attention_of:
            step.op, step.level, step.inputs[0].has_attention = "attention", EDGE, True
        elif step.target is operator.setitem:
            step.in_place = True
        else:
            name = getattr(step.target, "__name__", step.target)
            step.in_place |= name.endswith("_") and not name.endswith("__") and bool(step.inputs)

    program = list(steps.values())
    for step in program:
        if step.op == "input":
            named = "edge" in step.target or "adj" in step.target or step in edge_inputs
            step.level = input_levels.get(step.target, EDGE if named else NODE)
    _spread_levels(program)
    # A copied module's parameters are read per type, like the module.
    copied = {s.target: EDGE if s.op == "conv" else s.level for s in program if s.calls_module}
    for step in program:
        if step.op == "attribute":
            owner = next((path for path in copied if step.target.startswith(f"{path}.")), None)
            if owner is not None:
                step.level, step.args = copied[owner], (owner, step.target[len(owner) + 1 :])
    _spread_levels(program)
    for step in program:
        if step.op == "conv" and (step.adjacency is None or step.adjacency.level != EDGE):
            step.adjacency = next((source for source in step.inputs if source.level == EDGE), None)
    for number, last in {s.number: step for step in program for s in step.inputs}.items():
        last.frees.append(number)
    return program


def _spread_levels(program: list[Step]) -> None:
    for step in program:
        if step.op == "conv":
            step.level = NODE
        elif step.op in ("function", "method", "module"):
            levels = {source.level for source in step.inputs}
            step.level = EDGE if EDGE in levels else NODE if NODE in levels else GRAPH


def _read_attribute(step: Step, root: Root) -> None:
    path, _, name = step.target.rpartition(".")
    owner = root.get_submodule(path)
    if path and (name in owner._parameters or name in owner._buffers):
        step.target = step.target.removeprefix("model.")
    else:
        step.op, step.target = "constant", operator.attrgetter(step.target)(root)


def _read_module_call(step: Step, root: Root) -> set[Step]:
    """Returns the values that a convolution takes under names that belong to edges."""
    module: Module = root.get_submodule(step.target)
    step.target = step.target.removeprefix("model.")
    step.in_place |= getattr(module, "inplace", False) is True
    step.passes_on = isinstance(module, (Identity, Dropout, Flatten, Unflatten))
    if isinstance(module, Pooling):
        step.op = "pool"
    if not isinstance(module, MessagePassing):
        return set()
    step.op = "conv"
    signature = inspect.signature(module.forward)
    bound: dict[str, Any] = signature.bind_partial(*step.args, **step.kwargs).arguments
    given = {name: value for name, value in bound.items() if isinstance(value, Step)}
    step.adjacency = given.get("edge_index")
    step.required = [
        value.number
        for name, value in given.items()
        if signature.parameters[name].default is inspect.Parameter.empty
        # NNConv and others declare edge_attr optional but fail without it.
        or name == "edge_attr"
    ]
    return {value for name, value in given.items() if name.startswith(("edge_", "adj"))}
