"""One name for several kernels, chosen by the class of the named tuple that comes first."""

from collections.abc import Callable
from typing import Any

from numba.extending import overload


def by_class(kernels: dict[type, Callable[..., Any]]) -> Callable[..., Any]:
    """The choice is made on compiling, so only the stages in use are compiled, and they cache."""

    def chosen(stage: Any, *arguments: Any) -> Any:
        return kernels[type(stage)](stage, *arguments)

    @overload(chosen, jit_options={"_nrt": False})
    def _compile(stage, *arguments):  # type: ignore[no-untyped-def]
        kernel = kernels[stage.instance_class]
        return lambda stage, *arguments: kernel(stage, *arguments)

    return chosen
