"""A JAX function and its parameters as `Network` sees them: see `network.Framework`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from tabpg.arrays import Floats
from tabpg.errors import PolicyError
from tabpg.lazy import cached_property

_TINY = 1e-300


class JaxFunction:
    gives_probabilities = False

    def __init__(self, function: Callable[[Any, Any], Any], inputs: Any, parameters: Any) -> None:
        self._function, self._inputs = function, _widened(inputs)
        self._parameters = jax.tree.map(_widened, parameters)
        leaves = {
            jax.tree_util.keystr(path) or "theta": leaf
            for path, leaf in jax.tree_util.tree_leaves_with_path(self._parameters)
        }
        if not leaves or any(leaf.dtype != np.float64 for leaf in leaves.values()):
            raise PolicyError(
                "The parameters must be a tree of floating-point arrays. Keep anything else inside "
                "the function."
            )
        self.shapes = {name: leaf.shape for name, leaf in leaves.items()}
        self.theta = np.concatenate([leaf.ravel() for leaf in leaves.values()])
        self.trainable = np.ones(len(self.theta), bool)

    def outputs(self, theta: Floats, rows: slice = slice(None)) -> Floats:
        return self._run(_outputs, theta, self._inputs[rows])

    def jacobian(self, theta: Floats, rows: slice) -> Floats:
        return self._run(_jacobian, theta, self._inputs[rows]).reshape(-1, len(theta))

    def pull_back(self, theta: Floats, table: Floats) -> Floats:
        return self._run(_pull_back, theta, self._inputs, table)

    def push_forward(self, theta: Floats, direction: Floats) -> Floats:
        return self._run(_push_forward, theta, self._inputs, direction)

    def curvature(self, theta: Floats, table: Floats, direction: Floats) -> Floats:
        return self._run(_curvature, theta, self._inputs, table, direction)

    def nest(self, parts: dict[str, Floats]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self._parameters), parts.values())

    def _run(self, operation: Callable[..., jax.Array], *arguments: Any) -> Floats:
        """In double precision for this call alone, so the user's own setting stays as it is."""
        key = operation, self.gives_probabilities
        if key not in self._compiled:

            def traced(theta: jax.Array, inputs: jax.Array, *others: jax.Array) -> jax.Array:
                single = partial(operation, lambda point: self._logits(point, inputs))
                return (jax.vmap(single) if theta.ndim > 1 else single)(theta, *others)

            self._compiled[key] = jax.jit(traced)
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            return np.array(self._compiled[key](*arguments))

    def _logits(self, theta: jax.Array, inputs: jax.Array) -> jax.Array:
        output = self._function(ravel_pytree(self._parameters)[1](theta), inputs)
        if getattr(output, "dtype", None) != np.float64:
            kind = getattr(output, "dtype", type(output).__name__)
            raise PolicyError(
                f"The function returned {kind}. It must return the logits alone, in the precision "
                "of the parameters that it is given."
            )
        return jnp.log(jnp.maximum(output, _TINY)) if self.gives_probabilities else output

    @cached_property
    def _compiled(self) -> dict[object, Callable[..., jax.Array]]:
        return {}

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "_compiled"}


Logits = Callable[[jax.Array], jax.Array]


def _outputs(logits: Logits, theta: jax.Array) -> jax.Array:
    return logits(theta)


def _jacobian(logits: Logits, theta: jax.Array) -> jax.Array:
    return jax.jacrev(logits)(theta)


def _pull_back(logits: Logits, theta: jax.Array, table: jax.Array) -> jax.Array:
    return jax.vjp(logits, theta)[1](table)[0]


def _push_forward(logits: Logits, theta: jax.Array, direction: jax.Array) -> jax.Array:
    return jax.jvp(logits, (theta,), (direction,))[1]


def _curvature(
    logits: Logits, theta: jax.Array, table: jax.Array, direction: jax.Array
) -> jax.Array:
    return _push_forward(lambda point: _pull_back(logits, point, table), theta, direction)


def _widened(value: Any) -> np.ndarray:
    """A private copy, in double precision unless it holds whole numbers."""
    array = np.array(value)
    return array.astype(np.float64) if jnp.issubdtype(array.dtype, jnp.floating) else array
