"""Records a model's ``forward`` with ``torch.fx``, stopping at the modules that get copied."""

import contextlib
import inspect
import math
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch_geometric
from torch import fx
from torch.nn import Module, ModuleDict, ModuleList, Sequential
from torch_geometric.nn import (
    Aggregation,
    MessagePassing,
    global_add_pool,
    global_max_pool,
    global_mean_pool,
)
from torch_geometric.utils import trim_to_layer
from torch_geometric.utils._trim_to_layer import TrimToLayer, trim_adj, trim_feat

from pyg_hetero_ext.nn.convert.failures import is_library, tracing_failure

POOLS = (global_add_pool, global_max_pool, global_mean_pool)
INPUT = "<input>"  # marks an argument whose value comes with each call
# These take sizes, and torch's argument parser refuses a traced one.
FACTORIES = (
    *(torch.zeros, torch.ones, torch.empty, torch.full, torch.eye, torch.arange, torch.linspace),
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.tensor),
)
_OPAQUE_FUNCTIONS = (
    *POOLS,
    *FACTORIES,
    *filter(inspect.isfunction, vars(torch_geometric.utils).values()),
)
_tracing = threading.RLock()  # fx patches torch.nn.Module while it traces.


def is_leaf(module: Module) -> bool:
    """Whether ``module`` is copied whole, rather than traced through."""
    if isinstance(module, (Sequential, ModuleList, ModuleDict)):
        return False
    has_conv = any(isinstance(inner, MessagePassing) for inner in module.modules())
    return isinstance(module, MessagePassing) or not has_conv


class Pooling(Module):
    """Takes an ``Aggregation``'s place in the traced copy: its ``__call__`` inspects its input."""


def hide_aggregations(module: Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, Aggregation):
            setattr(module, name, Pooling())
        elif not is_leaf(child):
            hide_aggregations(child)


def attention_of(features: Any) -> Any:
    """Marks the second result of the convolution that gave ``features``; it is never called."""
    raise AssertionError("attention_of only marks a step of a trace")


class Forwarded(Exception):
    """The probes reached a module whose ``forward`` has these ``parameters`` in their place."""

    def __init__(self, parameters: list[inspect.Parameter]) -> None:
        self.parameters = parameters


class _Proxy(fx.Proxy):
    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, key, value), {})


def trim_edges(edges: Any, layer: int, nodes_per_hop: Any, edges_per_hop: list[int]) -> Any:
    ends = nodes_per_hop if isinstance(nodes_per_hop, tuple) else (nodes_per_hop, nodes_per_hop)
    return trim_adj(edges, layer, *ends, edges_per_hop)


class _Trimmed(tuple):
    node = SimpleNamespace(meta={})  # fx makes a note on what a wrapped function returns.


class _Namespace:
    """Presents a function's globals to fx as if they were a module's."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, model: Module) -> None:
        super().__init__(autowrap_modules=(math,), autowrap_functions=_OPAQUE_FUNCTIONS)
        self._autowrap_search += [
            torch,
            torch_geometric.nn,
            torch_geometric.nn.pool,
            torch_geometric.utils,
        ]
        self._autowrap_search.append(_Namespace(inspect.unwrap(model.forward).__globals__))  # type: ignore[arg-type]
        self.thread = threading.get_ident()
        self.probes: list[Any] = []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return is_leaf(m)

    def call_module(self, m: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self.thread:
            return forward(*args, **kwargs)
        if isinstance(m, TrimToLayer):
            return self._trim(*args, **kwargs)
        first = len(args) - len(self.probes)
        if self.probes and first >= 0 and all(map(operator.is_, args[first:], self.probes)):
            parameters = list(inspect.signature(m.forward).parameters.values())
            if all(parameter.kind != parameter.VAR_POSITIONAL for parameter in parameters):
                raise Forwarded([p for p in parameters[first:] if p.name not in kwargs])
        out = super().call_module(m, forward, args, kwargs)
        if isinstance(m, MessagePassing):
            given = {**inspect.signature(m.forward).bind(*args, **kwargs).arguments, **kwargs}
            if given.get("return_attention_weights") is True:  # Its results lie at two levels.
                return out, self.create_proxy("call_function", attention_of, (out,), {})
        return out

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self.thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **more: Any
    ) -> Any:  # type: ignore[override]
        if kind == "call_function" and inspect.unwrap(target) is inspect.unwrap(trim_to_layer):
            return self._trim(*args, **kwargs)
        return super().create_proxy(kind, target, args, kwargs, *rest, **more)

    def _trim(
        self,
        layer: int,
        num_sampled_nodes_per_hop: Any,
        num_sampled_edges_per_hop: Any,
        x: Any,
        edge_index: Any,
        edge_attr: Any = None,
    ) -> _Trimmed:
        """Three steps, since the results lie at different levels."""
        nodes, edges = num_sampled_nodes_per_hop, num_sampled_edges_per_hop
        if nodes is None and edges is None:
            return _Trimmed((x, edge_index, edge_attr))
        if nodes is None or edges is None:
            raise ValueError("trimming needs the numbers of both nodes and edges per hop")

        def record(function: Callable[..., Any], *args: Any) -> Any:
            return (
                None if args[0] is None else self.create_proxy("call_function", function, args, {})
            )

        return _Trimmed(
            (
                record(trim_feat, x, layer, nodes),
                record(trim_edges, edge_index, layer, nodes, edges),
                record(trim_feat, edge_attr, layer, edges),
            )
        )


class Root(Module):
    """Calls the instance's own ``forward``: PyG's ``Sequential`` overwrites its class's."""

    def __init__(self, model: Module, call: Callable[[], Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self) -> Any:
        return self.call()


def trace(
    model: Module,
    arguments: Mapping[str, Any],
    modes: Mapping[str, bool],
    positional: Mapping[str, Any],
    probes: int = 0,
) -> tuple[fx.Graph, Root]:
    """Traces ``model(**arguments)``, with ``modes`` as the training flags of its containers.

    Args:
        positional: the arguments to pass by position, each with its value if it is not given.
        probes: raises ``Forwarded`` if a sub-module names so many of the last of those.
    """
    tracer = _Tracer(model)

    def call() -> Any:
        given = {
            name: tracer.create_proxy("placeholder", name, (), {}) if value is INPUT else value
            for name, value in arguments.items()
        }
        args = [given.pop(name, default) for name, default in positional.items()]
        tracer.probes = args[len(args) - probes :]
        return model.forward(*args, **given)

    root = Root(model, call)
    with _tracing, _symbolic_len(model):
        for path, training in modes.items():
            model.get_submodule(path).train(training)
        try:
            return tracer.trace(root), root
        except Forwarded:
            raise
        except Exception as error:
            raise tracing_failure(type(model).__name__, error) from error


@contextlib.contextmanager
def _symbolic_len(model: Module) -> Iterator[None]:
    """Python's ``len`` must return an int, so the user's code gets another while it is traced."""

    def length(value: Any) -> Any:
        if not isinstance(value, fx.Proxy):
            return len(value)
        return value.tracer.create_proxy("call_function", len, (value,), {})

    scopes = [getattr(inspect.unwrap(m.forward), "__globals__", {}) for m in model.modules()]
    scopes = [s for s in scopes if "len" not in s and not is_library(s.get("__file__") or "")]
    for scope in scopes:
        scope["len"] = length
    try:
        yield
    finally:
        for scope in scopes:
            scope.pop("len", None)
