"""Noticing any edit of a module, with no Python loop over its parts."""

import weakref
from itertools import chain
from operator import attrgetter, eq
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

# The attribute of a layer that holds its schedule, which is no part of the layer's state.
SCHEDULE = "_schedule"
_dtype_of, _shape_of = attrgetter("dtype"), attrgetter("shape")
_device_of = Tensor.get_device


class Guard:
    """A snapshot of the attributes, classes, parts, hooks and parameters of a module's tree."""

    def __init__(self, owner: Module) -> None:
        modules = list(owner.modules())
        self.owner, self.own_state = weakref.ref(owner), {**vars(owner), SCHEDULE: None}
        self.parts, self.classes = modules[1:], list(map(type, modules))
        self.tables: list[Any] = [vars(module) for module in modules[1:]]
        self.tables += [module._modules for module in modules]
        bases = {base for kind in set(self.classes) for base in kind.__mro__}
        self.tables += [vars(base) for base in bases - {Module, object}]
        self.copies = [dict(table) for table in self.tables]
        self.no_hooks = [
            table
            for module in modules
            for name, table in vars(module).items()
            if name.endswith("_hooks") and "state_dict" not in name and not table
        ]
        self.parameter_tables = [m._parameters.values() for m in modules if m._parameters]
        self.no_hooks += [module._parameters for module in modules if not module._parameters]
        # Held, so that no other object can take one's id.
        self.parameters = list(chain.from_iterable(self.parameter_tables))
        self.ids = list(map(id, self.parameters))
        self.sized = [p for p in self.parameters if p is not None and not is_lazy(p)]
        self.layouts = [list(map(read, self.sized)) for read in (_dtype_of, _shape_of, _device_of)]

    def holds(self, owner: Module) -> bool:
        try:
            return (
                self.owner() is owner
                and {**owner.__dict__, SCHEDULE: None} == self.own_state
                and [type(owner), *map(type, self.parts)] == self.classes
                and self.tables == self.copies
                and not any(self.no_hooks)
                and list(map(id, chain.from_iterable(self.parameter_tables))) == self.ids
                and list(map(_dtype_of, self.sized)) == self.layouts[0]
                # One shape at a time, since many would wake the garbage collector.
                and all(map(eq, map(_shape_of, self.sized), self.layouts[1]))
                and list(map(_device_of, self.sized)) == self.layouts[2]
            )
        except (RuntimeError, ValueError):  # A tensor or an array was replaced, and compared.
            return False
