"""A program as a Python function: a typed value is a dict, and each step loops over its types.

Only names that are made here appear in the source. Types, paths and arguments are constants that it
refers to, so a user's text is never code.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch_geometric.nn import Linear

from pyg_hetero_ext.nn.convert import runtime
from pyg_hetero_ext.nn.convert.program import EDGE, GRAPH, NODE, WHOLE_GRAPH, Step


def emit(program: list[Step], template: Module) -> Callable[[runtime.Run], Any]:
    emitter = _Emitter(template)
    # Layers may share one check of the edges, unless the model itself could edit them.
    edits_edges = any(step.in_place and step.level == EDGE for step in program)
    lines = [] if edits_edges else ["run.open_scope()"]
    for step in program[:-1]:
        lines += emitter.lines(step) if step.types else [f"v{step.number} = {{}}"]
        lines += [f"v{number} = None" for number in step.frees]
    targets = emitter.constant(program[-1].types)
    result = emitter.spell(
        program[-1].args[0],
        lambda step: f"result({emitter.constant(step)}, v{step.number}, {targets})",
    )
    source = "\n    ".join(["def forward(run):", *lines, f"return {result}"])
    exec(compile(source, "<to_hetero>", "exec"), emitter.names)
    return emitter.names["forward"]


class _Emitter:
    def __init__(self, template: Module) -> None:
        helpers = (runtime.at, runtime.copy_for, runtime.ends, runtime.result)
        self.template = template
        self.names: dict[str, Any] = {helper.__name__: helper for helper in helpers}

    def constant(self, value: Any) -> str:
        name = f"c{len(self.names)}"
        self.names[name] = value
        return name

    def spell(self, value: Any, read: Callable[[Step], str]) -> str:
        """An expression for ``value``, with ``read`` for each step inside it."""
        if isinstance(value, Step):
            return read(value)
        if isinstance(value, slice):
            return f"slice(*{self.spell((value.start, value.stop, value.step), read)})"
        if isinstance(value, dict):
            pairs = [f"{self.constant(k)}: {self.spell(item, read)}" for k, item in value.items()]
            return f"{{{', '.join(pairs)}}}"
        if not isinstance(value, (tuple, list)):
            return self.constant(value)
        items = "".join(f"{self.spell(item, read)}, " for item in value)
        if hasattr(value, "_fields"):
            return f"{self.constant(type(value))}({items})"
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"

    def lines(self, step: Step) -> list[str]:
        name, this = f"v{step.number}", self.constant(step)
        if step.op == "constant":
            return [f"{name} = {self.constant(step.target)}"]
        if step.op == "input":
            return [f"{name} = run.read({this})"]
        if step.op == "conv" or self._is_linear(step):
            values = self.spell(tuple(step.inputs), lambda source: f"v{source.number}")
            return [
                f"{name} = run.{'convolve' if step.op == 'conv' else 'linear'}({this}, {values})"
            ]
        if step.level == GRAPH and step.op != "pool":
            return [f"kind = {self.constant(WHOLE_GRAPH)}", f"{name} = {self._call(step)}"]
        level = NODE if step.op == "pool" else step.level
        # A type that the first operand lacks is absent from this batch.
        leading = [f"v{source.number}" for source in step.inputs if source.level == level]
        return [
            f"{name} = {{}}",
            f"for kind in {self.constant(step.types)}:",
            f"    if kind in {leading[0]}:" if leading else "    if True:",
            f"        {name}[kind] = {self._call(step)}",
            *[f"{name} = run.pool({name})"] * (step.op == "pool"),
        ]

    def _is_linear(self, step: Step) -> bool:
        if step.op != "module" or step.level != NODE or step.kwargs or len(step.args) != 1:
            return False
        is_linear = type(self.template.get_submodule(step.target)) in (Linear, torch.nn.Linear)
        return is_linear and isinstance(step.args[0], Step)

    def _call(self, step: Step) -> str:
        """The step's value for ``kind``."""

        def read(source: Step) -> str:
            if source.level == GRAPH:
                return f"v{source.number}"
            if source.level == NODE and step.level == EDGE:
                return f"ends(v{source.number}, kind)"
            return f"v{source.number}.get(kind)"

        def module(path: str) -> str:
            return f"copy_for(at(run.model, {self.constant(path)}), kind)"

        if step.op == "attribute":
            owner, path = (
                (module(step.args[0]), step.args[1]) if step.args else ("run.model", step.target)
            )
            return f"at({owner}, {self.constant(path)})"
        args = [self.spell(arg, read) for arg in step.args]
        if step.op == "method":
            callee = f"getattr({args.pop(0)}, {self.constant(step.target)})"
        else:
            callee = module(step.target) if step.calls_module else self.constant(step.target)
        keywords = [f"**{self.spell(step.kwargs, read)}"] if step.kwargs else []
        return f"{callee}({', '.join(args + keywords)})"
