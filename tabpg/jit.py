"""The decorator that every compiled function uses."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, overload

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.extending import is_jitted

Function = TypeVar("Function", bound=Callable[..., Any])
# A kernel is compiled again for each integer literal that it is passed, but not for these.
ZERO: Any = np.int64(0)
ONE: Any = np.int64(1)


@overload
def kernel(function: Function, /) -> Function: ...
@overload
def kernel(**options: Any) -> Callable[[Function], Function]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Compile without the GIL, and cache on disk wherever a cache can be written."""

    def decorate(function: Function) -> Function:
        jit = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
        compiled = jit(function)
        if is_jitted(compiled):
            with suppress(RuntimeError):  # Raised when no folder is writable.
                compiled._cache = _SourceKeyedCache(function)
        return compiled

    return decorate(function) if function else decorate


def inner_kernel(allocates: bool = False, **options: Any) -> Callable[[Function], Function]:
    """A kernel that only other kernels may call, as an entry from Python is slow to compile.

    Unless it allocates, it counts no references. Counting can take longer than a short loop.
    """
    return kernel(_nrt=allocates, no_cpython_wrapper=True, **options)


def specialised(function: Function, *arguments: Any) -> Function:
    """A kernel for arguments of just these types, which it then takes on trust.

    Finding the types of nested tuples takes tens of microseconds at each call, with the GIL held.
    """
    dispatcher: Any = function
    if not is_jitted(dispatcher):
        return function
    return dispatcher.compile(tuple(map(numba.typeof, arguments)))


class _SourceKeyedCache(FunctionCache):
    """Numba's own key misses an edit to a callee, or to a named tuple, in another file."""

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        return *super()._index_key(signature, codegen), _digest(self._py_func.__module__)

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except OSError:
            # A full disk costs the cache, not the answer. But the index is written first, and would
            # be left pointing at the machine code of an older source.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()


@cache
def _digest(module_name: str) -> str:
    """A hash of a module's source, and of those whose kernels and named tuples it imports."""
    module = sys.modules[module_name]
    used = {
        value.__module__
        for value in list(vars(module).values())
        if is_jitted(value)
        or (isinstance(value, type) and issubclass(value, tuple))
        or (isinstance(value, FunctionType) and value.__module__ == "tabpg.vectors")
    }
    imported = sorted(name for name in used - {module_name} if name.startswith("tabpg."))
    source = Path(str(module.__file__)).read_bytes()
    return hashlib.sha256(source + "".join(map(_digest, imported)).encode()).hexdigest()
