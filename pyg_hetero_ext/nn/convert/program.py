"""A traced ``forward`` as plain data: steps, each run once per node type or edge type."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

NODE, EDGE, GRAPH = "node", "edge", "graph"
# The key of a graph-level value, and the relation of a node type that nothing points to.
WHOLE_GRAPH = ("<graph>",)
NO_RELATION = "<no neighbours>"


@dataclass(eq=False)
class Step:
    """``op`` is input, constant, attribute, function, method, module, conv, pool or output; or
    attention, for the weights that its one input, a convolution, returns beside its features."""

    op: str
    target: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    level: str = GRAPH
    number: int = 0
    inputs: list["Step"] = field(default_factory=list)
    in_place: bool = False
    passes_on: bool = False  # a module that may return its input itself
    # For a convolution: the step that gives its adjacency, and others that it cannot do without.
    adjacency: "Step | None" = None
    required: list[int] = field(default_factory=list)
    has_attention: bool = False  # whether a convolution also returns its attention weights
    types: list[Any] = field(default_factory=list)  # those it is run for
    frees: list[int] = field(default_factory=list)  # the values that no later step reads

    @property
    def calls_module(self) -> bool:
        return self.op in ("module", "conv", "pool") and isinstance(self.target, str)

    def __repr__(self) -> str:
        return f"%{self.number}"

    def describe(self) -> str:
        target = getattr(self.target, "__name__", self.target)
        arguments = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"{self!r} = {self.op} {target}({', '.join(arguments)})  # {self.level} level"


def map_steps(value: Any, convert: Callable[[Any], Any], kind: type = Step) -> Any:
    """``value`` with every ``kind`` inside it converted."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, tuple):
        items = [map_steps(item, convert, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, list):
        return [map_steps(item, convert, kind) for item in value]
    if isinstance(value, dict):
        return {key: map_steps(item, convert, kind) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_steps((value.start, value.stop, value.step), convert, kind))
    return value
