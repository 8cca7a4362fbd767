"""The arguments of a model's ``forward``, with a name for each that ``*args`` stands for."""

import inspect
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from torch.nn import Module
from torch_geometric.nn import Sequential

from pyg_hetero_ext.nn.convert.tracer import INPUT, Forwarded, trace

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_MOST_UNNAMED = 8


def read_signature(model: Module) -> tuple[list[Parameter], dict[str, Any]]:
    """The parameters; and the defaults of those that must be passed by position."""
    parameters = inspect.signature(model.forward).parameters.values()
    named = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
    if not named and isinstance(model, Sequential):  # Its forward may be the generic one.
        return list(model.signature.param_dict.values()), {}
    leading = [p for p in named if p.kind != Parameter.KEYWORD_ONLY]
    keywords = named[len(leading) :]
    star = next((p.name for p in parameters if p.kind == Parameter.VAR_POSITIONAL), None)
    if star is None:
        return named, {p.name: p.default for p in named if p.kind == Parameter.POSITIONAL_ONLY}
    taken = {parameter.name for parameter in named}
    for at, parameter in enumerate(_unnamed(model, star, leading, keywords)):
        own = parameter.replace(name=f"{star}_{at}") if parameter.name in taken else parameter
        (keywords if own.kind == Parameter.KEYWORD_ONLY else leading).append(own)
    return leading + keywords, {parameter.name: parameter.default for parameter in leading}


def _unnamed(
    model: Module, star: str, leading: list[Parameter], keywords: list[Parameter]
) -> list[Parameter]:
    """Those of the sub-module that ``*args`` is handed to; or as many as ``forward`` needs."""
    names = [f"{star}_{at}" for at in range(_MOST_UNNAMED)]
    required = {p.name: INPUT for p in keywords if p.default is Parameter.empty}

    def attempt(count: int, probes: int = 0) -> None:
        given = dict.fromkeys([*[p.name for p in leading], *names[:count]], INPUT)
        trace(model, {**given, **required}, {}, given, probes)

    try:
        attempt(_MOST_UNNAMED, _MOST_UNNAMED)
    except Forwarded as found:
        return [parameter for parameter in found.parameters if parameter.kind not in _VARIADIC]
    except ValueError:
        pass
    failures = []
    for count in range(_MOST_UNNAMED + 1):
        try:
            attempt(count)
        except ValueError as error:
            failures.append(error)
            continue
        defaults: list[Any] = [Parameter.empty] * count + [None] * _MOST_UNNAMED
        return [Parameter(n, Parameter.POSITIONAL_ONLY, default=d) for n, d in zip(names, defaults)]
    # The attempt with the right number of arguments failed for another reason than the rest.
    real = [e for e in failures if not any(w in str(e) for w in ("to unpack", "out of range"))]
    raise (real or failures)[-1]


def by_position(arguments: Mapping[str, Any], positional: Mapping[str, Any]) -> dict[str, Any]:
    """``positional`` up to the last of them that is given."""
    names = list(positional)
    count = max([at + 1 for at, name in enumerate(names) if name in arguments], default=0)
    return {name: positional[name] for name in names[:count]}
