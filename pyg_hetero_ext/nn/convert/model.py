"""``to_hetero`` and the module that it returns."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import EdgeType, Metadata

from pyg_hetero_ext.engine.schedule import Schedule
from pyg_hetero_ext.graph.plan import plan_each
from pyg_hetero_ext.nn import schema
from pyg_hetero_ext.nn.convert.conversion import Conversion
from pyg_hetero_ext.nn.convert.copies import Copier, reset_trainable
from pyg_hetero_ext.nn.convert.runtime import Run, at
from pyg_hetero_ext.nn.keys import TypeDict, type_keys
from pyg_hetero_ext.nn.masks import EdgeMasks
from pyg_hetero_ext.nn.merging import PAIRWISE
from pyg_hetero_ext.nn.relations import describe
from pyg_hetero_ext.nn.semantic_attention import SemanticAttention


class HeteroModel(Module):
    """A converted model. It takes the original's arguments as dicts keyed by type.

    Each sub-module that ``forward`` calls is now a dict of copies, so ``model.conv["a__to__b"]``
    and ``model.conv["a", "to", "b"]`` are one edge type's layer.

    Attributes:
        semantic_weights: under ``aggr="semantic"``, the last call's weights by convolution name
            and edge type.
    """

    _masks: EdgeMasks
    _run = Run

    def __init__(self, conversion: Conversion) -> None:
        super().__init__()
        self._conversion, self._schedule = conversion, Schedule()
        self._batching: dict[str, dict[EdgeType, str]] = {}
        self.semantic_weights: dict[str, dict[EdgeType, Tensor]] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        conversion = self._conversion
        inputs = conversion.bind(args, kwargs)
        modes = tuple([at(self, path).training for path in conversion.containers])
        run = self._run(self, conversion.aggr, inputs)
        out = conversion.function(inputs, modes)(run)
        if not torch.compiler.is_compiling():
            self.__dict__.update(_batching=run.batching, semantic_weights=run.semantic_weights)
        return self._masks.tie(out, inputs)

    def reset_parameters(self) -> None:
        """Re-initialises the sub-modules; frozen parameters keep their values."""
        for child in self.children():
            reset_trainable(child)

    plan = staticmethod(plan_each)

    def batching_report(self) -> str:
        """Which convolutions the last call batched, and why not the others."""
        lines = [f"{path}: {describe(how)}" for path, how in self._batching.items()]
        return "\n".join(lines) or "The model has not been called."

    def __repr__(self) -> str:
        return super().__repr__().replace("  (_masks): EdgeMasks()\n", "")

    def _get_name(self) -> str:
        return f"Hetero{type(self._conversion.template).__name__}"


def check_model(module: Module) -> None:
    if not isinstance(module, Module) or isinstance(module, MessagePassing):
        raise TypeError(
            f"module must be a model that calls its convolutions, got {type(module).__name__}; "
            "for a single layer there is HeteroConv"
        )


def to_hetero(
    module: Module,
    metadata: Metadata,
    aggr: str = "sum",
    input_map: Mapping[str, str] | None = None,
    debug: bool = False,
    *,
    targets: schema.Targets = None,
    shared: str | Iterable[str] = (),
) -> HeteroModel:
    """Converts a homogeneous model; a drop-in for PyG's ``to_hetero``.

    Every convolution is copied per edge type, and every other sub-module per node type. The
    result shares nothing with ``module``.

    Args:
        module: the homogeneous model.
        metadata: the node types and the edge types.
        aggr: how the relations that reach one node type are merged: ``"sum"``, ``"mean"``,
            ``"max"``, ``"min"``, ``"mul"``, or ``"semantic"`` for HAN's attention.
        input_map: ``"node"`` or ``"edge"`` for arguments of ``forward`` whose names mislead.
        debug: print the traced steps.
        targets: the node types wanted. Work and parameters that only serve others are left out.
        shared: the names of sub-modules that keep one copy for all types.
    """
    check_model(module)
    if aggr not in (*PAIRWISE, "semantic"):
        raise ValueError(f"aggr must be one of {[*PAIRWISE, 'semantic']}, got {aggr!r}")
    shared = [shared] if isinstance(shared, str) else list(shared)
    paths = dict(module.named_modules(remove_duplicate=False))
    for name in shared:
        if not name or name not in paths:
            raise ValueError(f"shared names {name!r}, which is no sub-module of the model")

    conversion = Conversion(module, metadata, aggr, input_map or {}, targets)
    program, types, kept = conversion.survey()
    if debug:
        print("\n".join(step.describe() for step in program))
    copier = Copier((conversion.node_types, conversion.edge_types), types, kept, shared)
    model = HeteroModel(conversion)
    copier.fill(model, module)
    model._masks = EdgeMasks(conversion.edge_types)
    conversion.containers = copier.containers
    if aggr == "semantic":
        if hasattr(model, "semantic_attention"):
            raise ValueError("aggr='semantic' needs the name 'semantic_attention', which is taken")
        keys = type_keys(path for path in types if isinstance(paths.get(path), MessagePassing))
        used = [path for path in keys if kept is None or kept.get(path)]
        model.semantic_attention = TypeDict(keys, {path: SemanticAttention(-1) for path in used})
        copier.pruned += [
            f"semantic_attention.{key}" for path, key in keys.items() if path not in used
        ]
    schema.ignore_on_load(model, copier.pruned)
    return model
