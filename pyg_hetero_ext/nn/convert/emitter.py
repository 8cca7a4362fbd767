"""A program as a Python function: a typed value is a dict, and each step loops over its types.

Only names that are made here appear in the source. Types, paths and arguments are constants that it
refers to, so a user's text is never code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch_geometric.nn import Linear

from pyg_hetero_ext.nn.convert import runtime
from pyg_hetero_ext.nn.convert.heights import find_heights
from pyg_hetero_ext.nn.convert.program import EDGE, GRAPH, NODE, WHOLE_GRAPH, Step


def emit(
    program: list[Step], template: Module, plans: str | None, kind: type["Emitter"]
) -> Callable[[runtime.Run], Any]:
    """``plans`` names the argument that holds a list of ``layer_plans``, if one does."""
    heights = {} if plans is None else find_heights(program, plans)
    emitter = kind(template, plans, heights)
    # Layers may share one check of the edges, unless the model itself could edit them.
    edits_edges = any(step.in_place and step.level == EDGE for step in program)
    lines = [] if edits_edges else ["run.open_scope()"]
    if plans is not None:
        depth = max(
            [height + 1 for step, height in heights.items() if step.op == "conv"], default=0
        )
        lines.append(f"run.take_plans({emitter.constant(plans)}, {depth})")
    for step in program[:-1]:
        lines += emitter.lines(step) if step.types else [f"v{step.number} = {{}}"]
        lines += [f"v{number} = None" for number in step.frees]
    targets = emitter.constant(program[-1].types)
    result = emitter.spell(
        program[-1].args[0],
        lambda step: f"run.result({emitter.constant(step)}, {emitter.value(step, 0)}, {targets})",
    )
    source = "\n    ".join(["def forward(run):", *lines, f"return {result}"])
    exec(compile(source, "<to_hetero>", "exec"), emitter.names)
    return emitter.names["forward"]


class Emitter:
    def __init__(self, template: Module, plans: str | None, heights: dict[Step, int]) -> None:
        helpers = (runtime.at, runtime.copy_for, runtime.ends)
        self.template, self.plans, self.heights = template, plans, heights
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

    def value(self, step: Step, height: int) -> str:
        """The step's value; under layer plans, only the rows that are needed at ``height``."""
        if self.heights.get(step, 0) > height:
            return f"run.shrink(v{step.number}, {self.heights[step]}, {height})"
        return f"v{step.number}"

    def lines(self, step: Step) -> list[str]:
        name, this, height = f"v{step.number}", self.constant(step), self.heights.get(step)
        if step.op == "constant":
            return [f"{name} = {self.constant(step.target)}"]
        if step.op == "input":
            return [] if step.target == self.plans else [f"{name} = run.read({this}, {height})"]
        if step.op == "attention":
            return [f"{name} = run.attention_weights({this})"]
        if step.op == "conv":
            values = self.spell(tuple(step.inputs), partial(self._operand_of_conv, step))
            return [f"{name} = run.convolve({this}, {values}, {height})"]
        # Each operand is named once, since cutting it takes a call.
        reads = [f"u{source.number} = {self.value(source, height or 0)}" for source in step.inputs]
        return [*reads, *self.each_type(step, name), *[f"u{s.number} = None" for s in step.inputs]]

    def _operand_of_conv(self, step: Step, source: Step) -> str:
        if self.plans is None:
            return f"v{source.number}"
        height = self.heights[step]
        return (
            f"run.plans[{-1 - height}]"
            if source is step.adjacency
            else self.value(source, height + 1)
        )

    def each_type(self, step: Step, name: str) -> list[str]:
        if self._is_linear(step):
            return [f"{name} = run.linear({self.constant(step)}, (u{step.inputs[0].number},))"]
        if step.level == GRAPH and step.op != "pool":
            return [f"kind = {self.constant(WHOLE_GRAPH)}", f"{name} = {self.call(step)}"]
        level = NODE if step.op == "pool" else step.level
        # A type that the first operand lacks is absent from this batch.
        sources = [s for s in step.inputs if s in self.heights] or step.inputs
        leading = [f"u{source.number}" for source in sources if source.level == level]
        return [
            f"{name} = {{}}",
            f"for kind in {self.constant(step.types)}:",
            f"    if kind in {leading[0]}:" if leading else "    if True:",
            f"        {name}[kind] = {self.call(step)}",
            *[f"{name} = run.pool({name})"] * (step.op == "pool"),
        ]

    def _is_linear(self, step: Step) -> bool:
        if step.op != "module" or step.level != NODE or step.kwargs or len(step.args) != 1:
            return False
        is_linear = type(self.template.get_submodule(step.target)) in (Linear, torch.nn.Linear)
        return is_linear and isinstance(step.args[0], Step)

    def operand(self, step: Step, source: Step) -> str:
        """What ``step`` reads of ``source`` for ``kind``."""
        if source.level == GRAPH:
            return f"u{source.number}"
        if source.level == NODE and step.level == EDGE:
            return f"ends(u{source.number}, kind)"
        return f"u{source.number}.get(kind)"

    def call(self, step: Step, read: Callable[[Step], str] | None = None) -> str:
        """The step's value for ``kind``."""
        read = read or partial(self.operand, step)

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
