"""``to_hetero_with_bases`` and the module that it returns."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.typing import Metadata

from pyg_hetero_ext.checks import check_positive
from pyg_hetero_ext.engine.schedule import Schedule
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.nn import schema
from pyg_hetero_ext.nn.convert.basis_conv import HeteroBasisConv
from pyg_hetero_ext.nn.convert.conversion import Conversion
from pyg_hetero_ext.nn.convert.copies import Copier, spell
from pyg_hetero_ext.nn.convert.joint import ALIGN, JointEmitter, JointRun
from pyg_hetero_ext.nn.convert.model import HeteroModel, check_model
from pyg_hetero_ext.nn.convert.program import EDGE, Step
from pyg_hetero_ext.nn.keys import TypeDict, type_keys
from pyg_hetero_ext.nn.linear import apply_each
from pyg_hetero_ext.nn.masks import EdgeMasks


class BasesModel(HeteroModel):
    """A model converted with bases. It takes the original's arguments as dicts keyed by type."""

    _run = JointRun

    def batching_report(self) -> str:
        """Whose bases the last call ran as one layer, and why not the others."""
        lines = [f"{path}: bases {how}" for path, how in self._batching.items()]
        return "\n".join(lines) or "The model has not been called."


class LinearAlign(Module):
    """Projects each type's features to one width."""

    def __init__(self, name: str, kinds: list[Any], out_channels: int, like: Tensor) -> None:
        super().__init__()
        self.name, self.out_channels, self._schedule = name, out_channels, Schedule()
        lins = {kind: Linear(-1, out_channels, bias=False).to(like) for kind in kinds}
        self.lins = TypeDict(type_keys(kinds, spell), lins)

    def forward(self, parts: dict[Any, Tensor]) -> dict[Any, Tensor]:
        return self._schedule.run(self, self._project, (parts,))

    def _project(self, tape: Tape, parts: dict[Any, Tensor]) -> dict[Any, Tensor]:
        return apply_each(tape, {kind: self.lins[kind] for kind in parts}, self.name, parts)

    def __repr__(self) -> str:
        return f"LinearAlign(num_relations={len(self.lins)}, out_channels={self.out_channels})"


class _JointConversion(Conversion):
    emitter = JointEmitter

    def check_modules(self, program: list[Step]) -> None:
        """Every module serves all types, so only a convolution's own parameters can be missing."""
        for step in program:
            owner = step.args[0] if step.op == "attribute" and step.args else ""
            if isinstance(self.template.get_submodule(owner), MessagePassing):
                raise ValueError(
                    f"forward reads {step.target}, but with bases {owner} has one for each basis"
                )


class _BasesCopier(Copier):
    def __init__(self, metadata: Metadata, types: Mapping[str, list[Any]], num_bases: int) -> None:
        super().__init__(metadata, types, None, ())
        self.sizes = (len(metadata[1]), num_bases)

    def copy_leaf(self, module: Module, path: str) -> Module:
        if isinstance(module, MessagePassing):
            return HeteroBasisConv(module, *self.sizes, path)
        return copy.deepcopy(module)


def to_hetero_with_bases(
    module: Module,
    metadata: Metadata,
    num_bases: int,
    in_channels: Mapping[str, int] | None = None,
    input_map: Mapping[str, str] | None = None,
    debug: bool = False,
) -> BasesModel:
    """Converts a homogeneous model with shared bases; a drop-in for PyG's function of this name.

    The model runs once, on the nodes and edges of all types. Every convolution becomes the sum of
    ``num_bases`` copies, each of which multiplies its messages by a learnt number for each edge
    type. The result shares nothing with ``module``.

    Args:
        module: the homogeneous model.
        metadata: the node types and the edge types.
        num_bases: the number of copies of each convolution.
        in_channels: for arguments of ``forward`` whose types differ in width, the width that a
            linear layer for each type projects them to.
        input_map: ``"node"`` or ``"edge"`` for arguments of ``forward`` whose names mislead.
        debug: print the traced steps.
    """
    check_model(module)
    check_positive("num_bases", num_bases)
    if not isinstance(in_channels or {}, Mapping):
        raise TypeError(f"in_channels must map arguments of forward to widths, got {in_channels!r}")
    conversion, widths = _JointConversion(module, metadata, "sum", input_map or {}, None), {}
    if not conversion.edge_types:
        raise ValueError(f"metadata must have an edge type, got {metadata!r}")
    for name, width in (in_channels or {}).items():
        if name not in conversion.names:
            raise ValueError(f"in_channels names {name!r}, but forward takes {conversion.names}")
        check_positive(f"in_channels[{name!r}]", width)
        widths[name] = width
    program, types, _ = conversion.survey()
    conversion.check_modules(program)
    if debug:
        print("\n".join(step.describe() for step in program))
    copier = _BasesCopier((conversion.node_types, conversion.edge_types), types, num_bases)
    model = BasesModel(conversion)
    copier.fill(model, module)
    levels = {step.target: step.level for step in program if step.op == "input"}
    like = next(module.parameters(), torch.empty(0))
    like = torch.empty(0, dtype=like.dtype, device=like.device)
    for name in filter(widths.__contains__, conversion.names):
        is_edges = levels[name] == EDGE if name in levels else "edge" in name
        kinds = conversion.edge_types if is_edges else conversion.node_types
        model.add_module(ALIGN + name, LinearAlign(name, kinds, widths[name], like))
    model._masks = EdgeMasks(conversion.edge_types)
    conversion.containers = copier.containers
    schema.ignore_on_load(model, copier.pruned)
    return model
