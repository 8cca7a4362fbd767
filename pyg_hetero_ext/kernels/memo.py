"""Per-object memoisation: a derived table lives exactly as long as its source."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Result = TypeVar("Result")


def memoised(function: Callable[..., Result]) -> Callable[..., Result]:
    """Store the results of ``function(owner, *args)`` on ``owner``."""

    @functools.wraps(function)
    def lookup(owner: Any, *args: Hashable) -> Result:
        memo, key = owner.__dict__.setdefault("_memo", {}), (function, args)
        found = memo.get(key, memo)
        if found is memo:
            found = memo[key] = function(owner, *args)
        return found

    return lookup
