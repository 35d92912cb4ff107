"""A neural network as a policy, differentiated by its own framework in double precision."""

import copy
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from tabpg.arrays import Flags, Floats, floats, frozen
from tabpg.errors import PolicyError
from tabpg.models.mdp import MDP
from tabpg.policies.base import require_room_for_scores
from tabpg.policies.batching import affordable_size, batch_size, in_batches
from tabpg.policies.logits import LogitPolicy
from tabpg.policies.stack import as_tables

if TYPE_CHECKING:
    import torch

# JAX's parameters are any nest of containers and arrays, which has no narrower type.
Tree = Any
# The Jacobian is found for this many observations at a time, so that its cost is linear in them.
BLOCK = 16
EVERY_ROW = slice(None)
# A step that double precision resolves to several digits, and single precision not at all.
_NUDGE = 1e-9


class Framework(Protocol):
    """A network at a flat theta. Tables are shaped like its outputs.

    All but `jacobian` also take a batch of thetas, and then every array has that axis first.
    """

    theta: Floats
    trainable: Flags
    gives_probabilities: bool
    """If this is set, the outputs are the logarithms of the network's own."""
    shapes: dict[str, tuple[int, ...]]
    """The shape of each parameter by name, in theta's order."""

    def outputs(self, theta: Floats, rows: slice = EVERY_ROW) -> Floats: ...
    def jacobian(self, theta: Floats, rows: slice) -> Floats:
        """A row for each output, and a column for each parameter."""

    def pull_back(self, theta: Floats, table: Floats) -> Floats: ...
    def push_forward(self, theta: Floats, direction: Floats) -> Floats: ...
    def curvature(self, theta: Floats, table: Floats, direction: Floats) -> Floats: ...
    def nest(self, parts: dict[str, Floats]) -> Tree: ...


class Network(LogitPolicy):
    """A PyTorch module or a JAX function that gives the logits of every observation at once.

    theta is the flat parameters, in the order of `module.parameters()` or of JAX's `ravel_pytree`.
    A copy of the network is run on the CPU, in float64 and in evaluation mode, and yours is never
    changed. Unavailable actions are masked for you. A parameter that needs no gradient keeps its
    place in theta, and stays as it is.

    Args:
        network: A module, called as `module(inputs)`, or a JAX `function(parameters, inputs)`. It
            returns (observations, A) logits, or (H, observations, A) to vary by step. It may
            instead end in a softmax, and a module may return a `Categorical`.
        inputs: What the network sees, with a row for each observation.
        parameters: The JAX function's parameters, as any tree of arrays.

    >>> import torch
    >>> policy = tabpg.Network(torch.nn.Linear(5, 2), np.eye(5))
    >>> gradient = tabpg.solve(tabpg.garnet(5, 2, 2), policy).gradient
    >>> policy.unflatten(gradient)["weight"].shape
    (2, 5)
    """

    def __init__(
        self,
        network: "torch.nn.Module | Callable[[Tree, Any], Any]",
        inputs: "ArrayLike | torch.Tensor",
        parameters: Tree = None,
    ) -> None:
        self._framework = framework = _framework_for(network, inputs, parameters)
        self.theta = floats(framework.theta, "the network's parameters", PolicyError)
        if not framework.trainable.any():
            raise PolicyError(
                "The network has no parameter that requires a gradient. If it is frozen, call "
                "requires_grad_() on it."
            )
        rng = np.random.default_rng(0)
        nearby = self._nearby(rng)
        try:
            outputs = framework.outputs(nearby)
        except PolicyError:
            raise
        except Exception as error:
            raise PolicyError(
                f"The network failed on the inputs, which it gets all at once and in float64: "
                f"{type(error).__name__}: {error}"
            ) from error
        if outputs.ndim not in (2, 3) or not outputs.size:
            raise PolicyError(
                f"The network returned shape {outputs.shape}; it must be (observations, A)."
            )
        self._shape = outputs.shape
        if (outputs >= 0).all() and abs(outputs.sum(axis=-1) - 1).max() < 1e-6:
            framework.gives_probabilities = True
            outputs = framework.outputs(nearby)
        self._require_derivative(nearby, outputs, rng)
        self._batch_sizes: dict[str, int] = {}
        self._pads_a_lone_theta = False

    def unflatten(self, vector: ArrayLike) -> Tree:
        """theta or a gradient, as a dict of arrays by parameter name, or as JAX's own tree."""
        shapes = self._framework.shapes
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        parts = np.split(self._like_theta(vector, "vector", finite=False).copy(), ends[:-1])
        named = zip(shapes, parts, strict=True)
        return self._framework.nest({name: part.reshape(shapes[name]) for name, part in named})

    def with_theta(self, theta: ArrayLike) -> Self:
        other = super().with_theta(self._like_theta(theta, "theta"))
        if (moved := (other.theta != self.theta) & ~self._framework.trainable).any():
            raise PolicyError(
                f"theta changes {self._name(int(moved.argmax()))}, which is frozen. Leave it as it "
                "is, or call requires_grad_() on the module."
            )
        return other

    def for_training(self) -> Self:
        other = copy.copy(self)
        other._pads_a_lone_theta = True
        return other

    def require_fit(self, mdp: MDP) -> None:
        if self._shape not in (mdp.offered.shape, (mdp.horizon, *mdp.offered.shape)):
            raise PolicyError(
                f"The network returned shape {self._shape}, but this model needs "
                f"{mdp.offered.shape}: give it a row of inputs for each observation, and an output "
                "for each action."
            )

    def parameter_name(self, mdp: MDP, index: int) -> str:
        return self._name(index)

    @property
    def is_constrained(self) -> bool:
        return not self._framework.trainable.all()

    def constrain(self, mdp: MDP, thetas: Floats, floor: float) -> Floats:
        return np.where(self._framework.trainable, thetas, self.theta)

    @property
    def is_thread_safe(self) -> bool:
        """A framework has threads of its own."""
        return False

    def logits(self, mdp: MDP, thetas: Floats) -> Floats:
        return as_tables(self._each(self._framework.outputs, self._shape, thetas))

    def pull_back_logits(self, mdp: MDP, thetas: Floats, dJ_dlogits: Floats) -> Floats:
        tables = dJ_dlogits.reshape(len(thetas), *self._shape)
        return self._each(self._framework.pull_back, self.theta.shape, thetas, tables)

    def push_forward_logits(
        self, mdp: MDP, thetas: Floats, pi: Floats, directions: Floats
    ) -> Floats:
        change = self._each(self._framework.push_forward, self._shape, thetas, directions)
        return np.where(pi == 0, 0.0, as_tables(change))

    def curvature_logits(
        self, mdp: MDP, thetas: Floats, dJ_dlogits: Floats, directions: Floats
    ) -> Floats:
        tables = dJ_dlogits.reshape(len(thetas), *self._shape)
        return self._each(self._framework.curvature, self.theta.shape, thetas, tables, directions)

    def score_features(self, mdp: MDP, theta: Floats, pi: Floats) -> Floats:
        require_room_for_scores(pi.size, theta.size)
        jacobian = self._jacobian_in_blocks(theta)
        if jacobian is None:
            jacobian = self._framework.jacobian(theta, EVERY_ROW)
        matrix = jacobian.reshape(pi.size, theta.size)
        matrix[pi.ravel() == 0] = 0
        return frozen(matrix)

    def __repr__(self) -> str:
        return f"Network({self.theta.size:,} parameters, logits of shape {self._shape})"

    def _each(
        self, operation: Callable[..., Floats], shape: tuple[int, ...], *stacks: Floats
    ) -> Floats:
        if len(stacks[0]) == 1 and not self._pads_a_lone_theta:
            return in_batches(operation, 1, shape, stacks)
        if operation.__name__ not in self._batch_sizes:
            self._batch_sizes[operation.__name__] = self._batch_size(operation, stacks)
        return in_batches(operation, self._batch_sizes[operation.__name__], shape, stacks)

    def _batch_size(self, operation: Callable[..., Floats], stacks: tuple[Floats, ...]) -> int:
        size = affordable_size(self.theta.size * math.prod(self._shape[:-1]))
        if size == 1:
            return 1
        rng = np.random.default_rng(0)
        thetas = np.array([self._nearby(rng) for _ in range(size)])
        others = [rng.normal(size=(size, *stack.shape[1:])) for stack in stacks[1:]]
        return batch_size(operation, [thetas, *others])

    def _jacobian_in_blocks(self, theta: Floats) -> Floats | None:
        """None unless each observation's logits depend on its own inputs alone."""
        framework, (*_, count, n_actions) = self._framework, self._shape
        if len(self._shape) > 2 or count <= BLOCK:
            return None
        whole, jacobian = framework.outputs(theta), np.empty((*self._shape, theta.size))
        for begin in range(0, count, BLOCK):
            rows = slice(begin, begin + BLOCK)
            try:
                part = framework.outputs(theta, rows)
            except Exception:  # A network may well take no other number of rows.
                return None
            if part.shape != whole[rows].shape or not np.allclose(part, whole[rows], 1e-10, 1e-12):
                return None
            jacobian[rows] = framework.jacobian(theta, rows).reshape(*part.shape, theta.size)
        table = np.random.default_rng(0).normal(size=(count, n_actions))
        gradient = framework.pull_back(theta, table)
        error = abs(np.tensordot(table, jacobian) - gradient).max()
        return jacobian if error <= 1e-10 * abs(gradient).max() else None

    def _require_derivative(self, theta: Floats, outputs: Floats, rng: np.random.Generator) -> None:
        shift, counted = _NUDGE * self._random_direction(rng), np.isfinite(outputs)
        table = rng.normal(size=outputs.shape) * counted
        moved = self._framework.outputs(theta + shift)
        terms = table[counted] * (moved[counted] - outputs[counted])
        claimed = self._framework.pull_back(theta, table) @ shift
        allowed = 1e-3 * np.linalg.norm(terms) + 1e-13 * np.linalg.norm(outputs[counted])
        if not abs(terms.sum() - claimed) <= allowed:
            raise PolicyError(
                "The network's gradient does not match the changes in its outputs. It must not be "
                "random, round to single precision, or stop gradients on the way to its logits."
            )

    def _nearby(self, rng: np.random.Generator) -> Floats:
        """Away from the given theta, zeros hide nothing and no ReLU sits at its kink."""
        return self.theta + 0.01 * (abs(self.theta) + 0.1) * self._random_direction(rng)

    def _random_direction(self, rng: np.random.Generator) -> Floats:
        return rng.normal(size=self.theta.shape) * self._framework.trainable

    def _like_theta(self, vector: ArrayLike, what: str, finite: bool = True) -> Floats:
        array = floats(vector, what, PolicyError, finite)
        if array.shape != self.theta.shape:
            raise PolicyError(
                f"{what} has shape {array.shape}; it must be flat, with an entry for each of the "
                f"network's {self.theta.size:,} parameters."
            )
        return array

    def _name(self, index: int) -> str:
        for name, shape in self._framework.shapes.items():
            if index < math.prod(shape):
                return f"{name}{[int(i) for i in np.unravel_index(index, shape)] or ''}"
            index -= math.prod(shape)
        raise IndexError(index)


def _framework_for(network: object, inputs: object, parameters: Tree) -> Framework:
    if hasattr(network, "named_parameters"):
        if parameters is not None:
            raise PolicyError("A PyTorch module holds its own parameters. Leave them out.")
        from tabpg.policies.network_torch import TorchModule

        return TorchModule(network, inputs)
    if not callable(network) or parameters is None:
        raise PolicyError(
            f"The network is a {type(network).__name__}. Give Network(module, inputs) for PyTorch, "
            "or Network(function, inputs, parameters) for JAX."
        )
    from tabpg.policies.network_jax import JaxFunction

    return JaxFunction(network, inputs, parameters)
