"""The converted model's modules: the original tree, with a dict of copies at each leaf."""

import copy
import inspect
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module, ModuleDict, ModuleList, Sequential
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Metadata

from pyg_hetero_ext.nn.convert.program import NO_RELATION, WHOLE_GRAPH
from pyg_hetero_ext.nn.convert.tracer import is_leaf
from pyg_hetero_ext.nn.keys import TypeDict, joined, type_keys
from pyg_hetero_ext.nn.lazy import is_lazy


def spell(kind: Any) -> str:
    name = kind[0] if kind[1:2] == (NO_RELATION,) else joined(kind)
    return name.translate(str.maketrans(" -:", "___"))


def reset_trainable(module: Module) -> None:
    """Re-initialises ``module``, except for its frozen parameters."""
    if not hasattr(module, "reset_parameters"):
        for child in module.children():
            reset_trainable(child)
        return
    frozen: list[torch.Tensor] = [
        p for p in module.parameters() if not p.requires_grad and not is_lazy(p)
    ]
    # A wholly frozen part also keeps its statistics.
    for part in module.modules():
        own = list(part.parameters())
        if own and not any(p.requires_grad for p in own):
            frozen += part.buffers(recurse=False)
    values = [tensor.detach().clone() for tensor in frozen]
    module.reset_parameters()  # type: ignore[operator]
    with torch.no_grad():
        for tensor, value in zip(frozen, values, strict=True):
            tensor.copy_(value)


def make_different(path: str, module: Module, copies: Iterable[Module]) -> None:
    """Gives each copy of ``module`` initial values of its own."""
    if hasattr(module, "reset_parameters"):
        for duplicate in copies:
            reset_trainable(duplicate)
    elif any(parameter.requires_grad for parameter in module.parameters()):
        warnings.warn(
            f"The copies of {path!r} start out equal, as it has no reset_parameters method",
            stacklevel=2,
        )


def is_within(path: str, names: Collection[str]) -> bool:
    return any(path == name or path.startswith(f"{name}.") for name in names)


class Copier:
    """Builds the modules of a converted model.

    Args:
        types: for each leaf that ``forward`` calls, the types that an unpruned model copies it for.
            Its keys, which include the attributes that are read, are in the order of first use.
        kept: the same after pruning, with the paths of the attributes that are read; ``None`` if
            nothing is pruned.
    """

    def __init__(
        self,
        metadata: Metadata,
        types: Mapping[str, list[Any]],
        kept: Mapping[str, list[Any]] | None,
        shared: Collection[str],
    ) -> None:
        self.types, self.kept, self.shared = types, kept, shared
        stand_ins = [(kind, NO_RELATION, kind) for kind in metadata[0]]
        self.families = [[*metadata[0], WHOLE_GRAPH], metadata[1], stand_ins]
        self.containers: list[str] = []
        self.pruned: list[str] = []
        self._keys: dict[tuple[bool, ...], dict[Any, str]] = {}

    def fill(self, converted: Module, original: Module, path: str = "") -> Module:
        self.containers.append(path)
        converted.training = original.training
        prefix = f"{path}." if path else ""
        for name, parameter in original.named_parameters(recurse=False):
            if not self._is_stray(original, prefix + name) and self._is_used(prefix + name):
                converted.register_parameter(name, copy.deepcopy(parameter))
        for name, buffer in original.named_buffers(recurse=False):
            persistent = name not in original._non_persistent_buffers_set
            persistent = persistent and not self._is_stray(original, prefix + name)
            converted.register_buffer(name, buffer.clone(), persistent)
        for name, child in original._modules.items():
            converted._modules[name] = (
                None if child is None else self._convert(child, prefix + name)
            )
        if not path:
            self._sort_by_first_use(converted)
        return converted

    def _sort_by_first_use(self, model: Module) -> None:
        """Gives the parameters PyG's order, on which an optimiser's saved state depends.

        Only the top level moves; children that are never used come last. Sorting after copying
        keeps a seed's initial weights independent of ``forward``.
        """
        children = model._modules
        used = [path.partition(".")[0] for path in self.types]
        for name in dict.fromkeys([*used, *children]):
            if name in children:
                children[name] = children.pop(name)

    def _is_stray(self, owner: Module, path: str) -> bool:
        """Whether this is a top-level tensor that ``forward`` never reads, which PyG leaves out."""
        if "." in path or any(is_within(name, [path]) for name in self.types):
            return False
        # A string argument may select a branch that conversion has not seen.
        arguments = inspect.signature(owner.forward).parameters.values()
        if any(isinstance(argument.default, str) for argument in arguments):
            return False
        self.pruned.append(path)
        return True

    def _is_used(self, path: str) -> bool:
        used = self.kept is None or any(
            types and is_within(name, [path]) for name, types in self.kept.items()
        )
        if not used:
            self.pruned.append(path)
        return used

    def _convert(self, module: Module, path: str) -> Module:
        if not is_leaf(module):
            is_list = isinstance(module, (ModuleList, Sequential)) and all(
                map(str.isdigit, module._modules)
            )
            kind = (
                ModuleList if is_list else ModuleDict if isinstance(module, ModuleDict) else Module
            )
            return self.fill(kind(), module, path)
        return self.copy_leaf(module, path)

    def copy_leaf(self, module: Module, path: str) -> Module:
        types = self.types.get(path, [])
        if types in ([], [WHOLE_GRAPH]) or is_within(path, self.shared):
            return copy.deepcopy(module) if self._is_used(path) else Module()
        keys = self._keys_for(types)
        kept = types if self.kept is None else self.kept.get(path, [])
        self.pruned += [f"{path}.{keys[kind]}" for kind in set(types).difference(kept)]
        copies = {kind: copy.deepcopy(module) for kind in kept}
        if len(types) > 1:
            make_different(path, module, copies.values())
        if isinstance(module, MessagePassing) and getattr(module, "add_self_loops", False):
            for kind, duplicate in copies.items():
                duplicate.add_self_loops = kind[0] == kind[2]  # type: ignore[assignment]
        return TypeDict(keys, copies)

    def _keys_for(self, types: list[Any]) -> dict[Any, str]:
        present = set(types)
        used = tuple(not present.isdisjoint(family) for family in self.families)
        if used not in self._keys:
            kinds = [kind for family, use in zip(self.families, used) if use for kind in family]
            self._keys[used] = type_keys(kinds, spell)
        return self._keys[used]
