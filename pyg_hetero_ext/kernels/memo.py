"""Per-object memoisation: a derived table lives exactly as long as its source."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from pyg_hetero_ext.kernels import streams

Result = TypeVar("Result")


def memoised(function: Callable[..., Result]) -> Callable[..., Result]:
    """Store the results of ``function(owner, *args)`` on ``owner``."""

    @functools.wraps(function)
    def lookup(owner: Any, *args: Hashable) -> Result:
        memo, key = owner.__dict__.setdefault("_memo", {}), (function, args)
        found = memo.get(key, memo)
        if found is memo:
            found = function(owner, *args)
            if streams.several:  # Threads may build two results at once, so ids tell them apart.
                streams.built(owner, (key, id(found)), found)
            memo[key] = found
        elif streams.several:
            streams.use(owner, (key, id(found)), found)
        return found

    return lookup
