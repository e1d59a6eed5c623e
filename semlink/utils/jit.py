"""Numba compilation with an on-disk cache that recovers from truncated files."""

from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache


class _RecoveringCache(FunctionCache):  # type: ignore[misc]
    """Treats a truncated index or data file as a cache miss. Numba's own cache raises on every start."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except EOFError, UnpicklingError:
            self.flush()
            return None


def compile_cached[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]:
    """Return a decorator like `numba.njit(cache=True, **options)`."""

    def compile_function(function: Function) -> Function:
        dispatcher: Any = numba.njit(**options)(function)
        dispatcher._cache = _RecoveringCache(function)
        return cast(Function, dispatcher)

    return compile_function
