"""Module and parameter names for node and edge types, which may be any strings."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import quote

from torch.nn import Module, ModuleDict, ParameterDict

_RESERVED = {"", "key_of", *dir(ModuleDict()), *dir(ParameterDict())}


def joined(kind: Any) -> str:
    return kind if isinstance(kind, str) else "__".join(kind)


def type_keys(kinds: Iterable[Any], spell: Callable[[Any], str] = joined) -> dict[Any, str]:
    """PyG's key for each type wherever torch accepts it and no other type has it.

    Checkpoints hold these keys: they must not depend on the order of the types, or change.
    """
    keys = {kind: spell(kind).replace(".", "#") for kind in kinds}
    keys = {kind: f"<{key}>" if key in _RESERVED else key for kind, key in keys.items()}
    uses = Counter(keys.values())
    return {kind: key if uses[key] == 1 else f"{key}<{_exact(kind)}>" for kind, key in keys.items()}


def _exact(kind: Any) -> str:
    names = [kind] if isinstance(kind, str) else kind
    return ",".join(quote(name, safe="").replace(".", "%2E") for name in names)


class TypeDict(ModuleDict):
    """One module per type, found by the type itself or by its key."""

    def __init__(self, key_of: Mapping[Any, str], modules: Mapping[Any, Module]) -> None:
        super().__init__()
        self.key_of = dict(key_of)
        for kind, module in modules.items():
            self.add_module(self.key_of[kind], module)

    def __getitem__(self, kind: Any) -> Any:
        return self._modules[self.key_of.get(kind, kind)]

    def __setitem__(self, kind: Any, module: Module) -> None:
        self.add_module(self.key_of.get(kind, kind), module)

    def __contains__(self, kind: Any) -> bool:
        return self.key_of.get(kind, kind) in self._modules
