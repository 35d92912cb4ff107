"""Compiled kernels on disk, each in a file that is named by a hash of all that it was made from.

Numba's own cache misses an edit to a callee or a constant in another file, numbers its files
without a lock, and raises on a damaged one. Here there is no index to race for, and a file that is
missing, stale or damaged costs a recompile and nothing more.
"""

import dis
import hashlib
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import EnumMeta
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import FunctionCache, NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.extending import is_jitted

import tabpg
from tabpg.errors import TabpgError
from tabpg.files import atomic_write

_CHECKSUM_BYTES = 32


class KernelCache(NullCache):
    """Takes the place of a dispatcher's own cache."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        context.refresh()
        try:
            stored = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != hashlib.sha256(payload).digest():
            return None
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: CompileResult) -> None:
        if compiled.library.has_dynamic_globals:  # It holds addresses of this process.
            return
        payload = dumps(compiled._reduce())
        with suppress(OSError, TabpgError):
            path = self._path(signature, compiled.codegen)
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(hashlib.sha256(payload).digest() + payload)

    def _path(self, signature: Any, codegen: Any) -> Path:
        function = self.kernel.py_func
        made_from = [
            _toolchain(),
            codegen.magic_tuple(),
            _kernel_digest(self.kernel),
            [_type_text(argument) for argument in getattr(signature, "args", signature)],
        ]
        return _folder(function) / f"{function.__name__}-{_digest(made_from)}.kernel"


def _folder(function: FunctionType) -> Path:
    if numba.config.CACHE_DIR:
        return Path(numba.config.CACHE_DIR, "tabpg")
    try:
        return Path(FunctionCache(function).cache_path)
    except RuntimeError as cause:
        raise OSError("No folder for compiled kernels is writable.") from cause


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@cache
def _toolchain() -> str:
    versions = [package.__version__ for package in (tabpg, numba, llvmlite, np)]
    settings = [numba.config.BOUNDSCHECK, int(numba.config.OPT)]
    return _digest([sys.version, versions, settings])


def _type_text(kind: Any) -> str:
    """Numba's name for a named tuple leaves out its module and the order of its fields."""
    if not isinstance(kind, numba.types.BaseTuple):
        return str(kind)
    members = [_type_text(member) for member in kind]
    return f"{_value_text(getattr(kind, 'instance_class', None))}{members}"


@cache
def _kernel_digest(kernel: Any) -> str:
    """A hash of a kernel's options and code, and of every global that it reads."""
    function = kernel.py_func
    options = {key: _value_text(value) for key, value in kernel.targetoptions.items()}
    parts = [function.__module__, function.__qualname__, _value_text(function.__defaults__)]
    for code in _nested_code(function.__code__):
        constants = [_value_text(value) for value in code.co_consts]
        parts.append(repr([code.co_code, code.co_names, code.co_varnames, constants]))
        parts += [_value_text(value) for value in _globals_read(code, function.__globals__)]
    return _digest([sorted(options.items()), parts])


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _globals_read(code: CodeType, namespace: dict[str, Any]) -> Iterator[object]:
    """The values behind the code's names, in its own module and in those of ours that it names."""
    for instruction in dis.get_instructions(code):
        if instruction.opname != "LOAD_GLOBAL":  # An attribute may share a kernel's name.
            continue
        value = namespace.get(instruction.argval)
        yield value
        if isinstance(value, ModuleType) and value.__name__.startswith("tabpg."):
            yield from (vars(value).get(attribute) for attribute in code.co_names)


def _value_text(value: Any) -> str:
    """Text that is the same in every process, and changes when the value does."""
    if is_jitted(value):
        return _kernel_digest(value)
    if isinstance(value, np.ndarray):
        return _digest([value.dtype, value.shape, value.tobytes()])
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_value_text, value)))
    if isinstance(value, tuple):
        return repr([_value_text(type(value)), *map(_value_text, value)])
    if isinstance(value, EnumMeta):
        return repr(dict(value.__members__))
    if isinstance(value, type) and hasattr(value, "_fields"):
        defaults = tuple(vars(value).get("_field_defaults", {}).values())
        return repr([value.__module__, value.__name__, value._fields, _value_text(defaults)])
    if isinstance(value, FunctionType) and value.__module__.startswith("tabpg."):
        # Its machine code is written elsewhere in its file.
        return _digest(Path(value.__code__.co_filename).read_bytes())
    return str(getattr(value, "__name__", None) or getattr(value, "co_name", None) or repr(value))
