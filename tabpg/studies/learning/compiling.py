"""What lets one compiled loop take stages of many kinds, at little cost in compiling or running."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from numba import typeof, types
from numba.extending import lower_builtin, type_callable

Value = TypeVar("Value")


def by_class(kernels: dict[type, Callable[..., Any]]) -> Callable[..., Any]:
    """One name for several kernels, chosen by the class of the named tuple that comes first.

    The choice is made on compiling, so only the stages in use are compiled, and the loop caches.
    """

    def chosen(stage: Any, *arguments: Any) -> Any:
        return kernels[type(stage)](stage, *arguments)

    # `overload` would do, but its wrapper has the whole stage optimised once more.
    @type_callable(chosen)
    def _type(context: Any) -> Any:
        def typer(stage: Any, a: Any, b: Any, c: Any, d: Any = None) -> Any:
            given = (stage, a, b, c, d)[: 4 + (d is not None)]
            return typeof(kernels[stage.instance_class]).get_call_type(context, given, {})

        return typer

    @lower_builtin(chosen, types.VarArg(types.Any))
    def _lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        callee = typeof(kernels[signature.args[0].instance_class])
        return context.get_function(callee, signature)(builder, values)

    return chosen


def borrowed(value: Value) -> Value:
    """The same tuple of arrays, but uncounted. The caller must keep the original alive.

    Numba otherwise counts every array of a tuple, by atomic operations, at each call that takes it.
    """
    return value


@type_callable(borrowed)
def _type_borrowed(context: Any) -> Any:
    return lambda value: value


@lower_builtin(borrowed, types.Any)
def _lower_borrowed(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    def arrays(kind: Any, path: list[int]) -> Iterator[list[int]]:
        if isinstance(kind, types.Array):
            yield [*path, context.data_model_manager[kind].get_field_position("meminfo")]
        for index, part in enumerate(kind if isinstance(kind, types.BaseTuple) else ()):
            yield from arrays(part, [*path, index])

    value, nobody = values[0], context.get_constant_null(types.MemInfoPointer(types.byte))
    for path in arrays(signature.args[0], []):
        value = builder.insert_value(value, nobody, path)
    return value
