"""Per-object memoisation: a derived table lives exactly as long as its source."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Result = TypeVar("Result")


def memoised(function: Callable[..., Result]) -> Callable[..., Result]:
    """Store the results of ``function(owner, *args)`` on ``owner``."""

    @functools.wraps(function)
    def lookup(owner: Any, *args: Hashable) -> Result:
        memo = owner.__dict__.setdefault("_memo", {})
        key = (function, args)
        if key not in memo:
            memo[key] = function(owner, *args)
        return memo[key]

    return lookup
