"""Handing a batch to NumPy, PyTorch or JAX code, and reading what it returns."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from tabpg.errors import EstimatorError, suggest
from tabpg.estimators.batch import Batch

BACKENDS = ("numpy", "torch", "jax")


def check_backend(backend: Any) -> None:
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise EstimatorError(f"There is no backend {backend!r}. {suggest(str(backend), BACKENDS)}")


def converter(backend: str) -> Callable[[Any], Any]:
    """The function that takes a NumPy array to the backend's own kind."""
    try:
        module = import_module("jax.numpy" if backend == "jax" else backend)
    except ImportError:
        raise EstimatorError(f"backend={backend!r} needs {backend}. Install it.") from None
    return module.from_numpy if backend == "torch" else module.asarray


def converted(batch: Batch, convert: Callable[[Any], Any], narrow: bool) -> Batch:
    """A batch whose fields are `batch`'s, converted on first use, and to float32 if `narrow`."""

    def field(name: str) -> Any:
        array = batch[name]
        return convert(array.astype("float32") if narrow and array.dtype.kind == "f" else array)

    return Batch(field, batch.gamma, batch.lam)


def detached(output: Any) -> Any:
    """A function's output in a form that NumPy can read."""
    if isinstance(output, tuple):
        return tuple(map(detached, output))
    return output.detach().cpu().double() if hasattr(output, "detach") else output
