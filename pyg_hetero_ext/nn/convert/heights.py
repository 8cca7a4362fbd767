"""Which of ``layer_plans``'s layers each step of a program belongs to.

A value's *height* is the most convolutions between it and the output. It needs the rows that the
plan so many layers before the end computes.
"""

import operator

from pyg_hetero_ext.nn.convert.program import EDGE, NODE, Step
from pyg_hetero_ext.nn.convert.tracer import FACTORIES


def find_heights(program: list[Step], argument: str) -> dict[Step, int]:
    """The heights of the steps that have a row for each node. ``argument`` holds the plans."""
    heights: dict[Step, int] = {}
    for step in program[:-1]:
        _check(step, argument, heights)
        is_start = step.op == "conv" or (step.op == "input" and step.level == NODE)
        if is_start or any(source in heights for source in step.inputs):
            heights[step] = 0
    for step in reversed(heights):
        if step.in_place:  # It must edit every row that is read later, through whichever view.
            own = _viewed(step)
            heights[step] = max(h for other, h in heights.items() if _viewed(other) is own)
        for source in step.inputs:
            if source in heights:
                heights[source] = max(heights[source], heights[step] + (step.op == "conv"))
    for step in heights:  # What is made from a size has the rows of the tensor that was measured.
        if _takes_sizes(step):
            heights[step] = max(heights[source] for source in step.inputs if source in heights)
    return heights


def _takes_sizes(step: Step) -> bool:
    """Whether this makes a new tensor or a number, from sizes alone."""
    if step.op != "function" or not (step.target in FACTORIES or step.target in _ARITHMETIC):
        return False
    return step.target in FACTORIES or all(map(_is_size, step.inputs))


def _is_size(step: Step) -> bool:
    if step.target in ("size", len) or (step.target is getattr and step.args[1] == "shape"):
        return True
    return step.target in _ARITHMETIC and all(map(_is_size, step.inputs))


_ARITHMETIC = (operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv)
_ALIASING = {
    *("getitem", "getattr", "view", "view_as", "reshape", "flatten", "unflatten", "narrow"),
    *("squeeze", "unsqueeze", "t", "transpose", "permute", "expand", "select", "chunk", "split"),
    *("unbind", "detach", "contiguous", "to", "float", "double", "half", "dropout"),
}


def _viewed(step: Step) -> Step:
    """The step whose memory this one's value may share."""
    while step.inputs and step.op != "conv":
        name = getattr(step.target, "__name__", step.target)
        if not (step.in_place or step.passes_on or (step.op != "module" and name in _ALIASING)):
            break
        step = step.inputs[0]
    return step


def _check(step: Step, argument: str, has_rows: dict[Step, int]) -> None:
    name = getattr(step.target, "__name__", step.target)
    plans = [s for s in step.inputs if s.op == "input" and s.target == argument]
    if step.op == "pool":
        reason = f"it pools with {name}, which needs every node"
    elif step.op == "attention":
        reason = "it returns attention weights, which a plan has for only some of the edges"
    elif step.op == "conv" and [step.adjacency] != plans:
        reason = f"{name} does not get {argument} as it was passed"
    elif step.op != "conv" and plans:
        reason = f"{name} reads {argument}, which only convolutions may"
    elif step.level == EDGE and any(source in has_rows for source in step.inputs):
        reason = f"{name} computes values for edges from those of nodes"
    else:
        return
    raise ValueError(f"This model cannot take a list of layer plans: {reason}")
