"""The gradient of a loss in NumPy, PyTorch or JAX."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tabpg.arrays import Flags, Integers
from tabpg.episodes.frameworks import framework
from tabpg.episodes.user_function import FunctionError

# Curvature and rounding then each cost a forward difference under a tenth of the tolerance.
_STEP, _FINER = 2.0**-21, 2.0**-16
_NUMPY_SCALARS = (float, np.ndarray, np.floating)


class BadOutputError(FunctionError):
    """A loss came back that can't be differentiated."""


class ForeignOutputError(BadOutputError):
    """A loss came back in another framework's type."""

    progress = -1.0  # That framework's own attempt has more to say.


def differentiate(
    loss: Callable[[list[Any]], Any], inputs: list[Any], mask: Flags, backend: str, is_first: bool
) -> tuple[Any, list[Any]]:
    """The loss, and its gradient in each of the arrays that it is called with.

    `mask` has their leading shape, and is false at the cells that the loss is likely to ignore.
    If this `is_first` of its calls, a NumPy loss's precision is tested too.
    """
    if backend == "numpy":
        return _differences(loss, inputs, mask, is_first)
    module = framework(backend)
    if backend == "jax":
        return module.value_and_grad(lambda x: _scalar(loss(x), module.Array, "JAX"))(inputs)
    with module.enable_grad():
        # A copy that is no leaf may be edited in place, as a network's output may.
        value = loss([each.requires_grad_().clone() for each in inputs])
        if not _scalar(value, module.Tensor, "PyTorch").requires_grad:
            return value, [module.zeros_like(each) for each in inputs]
        return value, list(module.autograd.grad(value, inputs, materialize_grads=True))


def _differences(
    loss: Callable[[list[Any]], Any], inputs: list[Any], mask: Flags, is_first: bool
) -> tuple[Any, list[Any]]:
    def at(which: int, entries: Any, steps: Any) -> Any:
        moved = [each.copy() for each in inputs]
        moved[which].flat[entries] += steps
        return _scalar(loss(moved), _NUMPY_SCALARS, "NumPy")

    def feels(which: int, entries: Integers, step: float) -> bool:
        """If moving them all, each by a step of its own, changes nothing, then no one does."""
        return bool(at(which, entries, step * (2 + np.sin(entries**2))) != value)

    def is_coarse() -> bool:
        """A cast inside may leave the result's type wide, and shows as blindness to a fine step."""
        every = np.arange(inputs[0].size)
        return not feels(0, every, _STEP * _FINER) and feels(0, every, _STEP)

    value = at(0, 0, 0.0)
    if (is_first and is_coarse()) or np.asarray(value).dtype != np.float64:
        raise BadOutputError("A NumPy loss is differentiated numerically, so keep it in float64.")
    slopes = [np.zeros(each.shape) for each in inputs]
    for which, slope in enumerate(slopes):
        real = np.repeat(mask, slope.size // mask.size)
        for entries in (np.flatnonzero(real), np.flatnonzero(~real)):
            if len(entries) and feels(which, entries, _STEP):
                slope.flat[entries] = [(at(which, i, _STEP) - value) / _STEP for i in entries]
    return value, slopes


def _scalar(value: Any, kind: Any, name: str) -> Any:
    if not isinstance(value, kind):
        error = ForeignOutputError if hasattr(value, "shape") else BadOutputError
        raise error(f"The function returned a {type(value).__name__}. Return a {name} scalar.")
    if shape := tuple(getattr(value, "shape", ())):
        raise BadOutputError(f"The loss has shape {shape}. Return a scalar.")
    return value
