"""Policies for linear-quadratic models: u = −gain φ + std ε, with features φ affine in x."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tabpg.arrays import Floats, floats, frozen
from tabpg.errors import PolicyError
from tabpg.lazy import cached_property
from tabpg.models.lq import LQ, MAX_ENTRY, matrix_text, spectral_radius

DEFAULT_STD = 1.0
# The default gain for an unstable A treats actions as this costly, so it leaves room to learn.
TIMID_ACTION_COST = 100.0


@dataclass(frozen=True, eq=False)
class LinearPolicy:
    """What `Deterministic` and `Gaussian` share."""

    gain: Floats

    def __post_init__(self) -> None:
        fields = vars(self)
        fields.update(gain=np.atleast_2d(_entries(self.gain, "gain")))
        if fields["features"] is not None:
            fields.update(features=np.atleast_2d(_entries(fields["features"], "features")))

    @property
    def theta(self) -> Floats:
        return self.gain.ravel()

    def with_theta(self, theta: Any) -> Self:
        """The same policy class and features with other parameters."""
        theta = floats(theta, "theta", PolicyError)
        if theta.size != self.theta.size:
            raise PolicyError(
                f"theta has {theta.size} entries, but this policy needs {self.theta.size}: the "
                "gain row by row, then the std if there is one."
            )
        return dataclasses.replace(self, **self._fields_from(theta.ravel()))

    def _fields_from(self, theta: Floats) -> dict[str, Any]:
        return {"gain": theta[: self.gain.size].reshape(self.gain.shape)}


@dataclass(frozen=True, eq=False)
class Deterministic(LinearPolicy):
    """u = −gain φ, with theta = gain.ravel().

    `gain` is (m, f) for m action dimensions and f features, or (H, m, f) with one per step.
    `features` is (f, n) for φ = features @ x, or (f, n + 1) to act on (x, 1). By default φ is x.

    >>> lq = tabpg.load("lq-scalar", gamma=1)
    >>> round(tabpg.solve(lq, tabpg.Deterministic(0.2)).J, 4)
    -1.3867
    """

    features: Floats | None = None


@dataclass(frozen=True, eq=False)
class Gaussian(LinearPolicy):
    """u = −gain φ + std ε, with theta = [gain.ravel(), std].

    `gain` and `features` are as in `Deterministic`. `std` is one number that all action dimensions
    share, or one for each.

    >>> policy = tabpg.Gaussian(gain=0.2, std=0.5)
    >>> round(tabpg.solve(tabpg.load("lq-scalar"), policy).J, 4)
    -12.8426
    """

    std: Floats
    features: Floats | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        std = _entries(self.std, "std")
        if std.min() < 1 / MAX_ENTRY:
            raise PolicyError(
                f"std is {matrix_text(std)}; it must be positive. For no exploration, use "
                "Deterministic(gain)."
            )
        vars(self).update(std=std)

    @property
    def theta(self) -> Floats:
        return frozen(np.append(self.gain, self.std))

    def _fields_from(self, theta: Floats) -> dict[str, Any]:
        std = theta[self.gain.size :].reshape(self.std.shape)
        return super()._fields_from(theta) | {"std": std}


@dataclass(frozen=True, eq=False)
class BoundLinear:
    """A linear policy applied to a model. `features` is (f, n + 1), and acts on (x, 1)."""

    mdp: LQ
    source: Gaussian | Deterministic
    features: Floats
    time_steps: int
    notes: tuple[str, ...] = ()

    @cached_property
    def theta(self) -> Floats:
        return self.source.theta

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of theta, and of every gradient."""
        return self.theta.shape

    @property
    def size(self) -> int:
        return self.theta.size

    @property
    def gain_shape(self) -> tuple[int, int, int]:
        return self.time_steps, self.mdp.action_size, len(self.features)

    @property
    def stds(self) -> int:
        """How many parameters follow the gain: none, one that is shared, or one per action."""
        return self.size - self.source.gain.size

    def unpack(self, thetas: Floats) -> tuple[Floats, Floats]:
        """From (k, size): gain @ features, (k, time_steps, m, n + 1), and std, (k, m)."""
        gains, std = thetas[:, : self.source.gain.size], thetas[:, self.source.gain.size :]
        spread = np.broadcast_to(std if self.stds else 0.0, (len(thetas), self.mdp.action_size))
        return gains.reshape(len(thetas), *self.gain_shape) @ self.features, spread

    def parameter_name(self, index: int) -> str:
        past_gain = index - self.source.gain.size
        if past_gain >= 0:
            return f"std[{past_gain}]" if self.stds > 1 else "std"
        step, row, column = np.unravel_index(index, self.gain_shape)
        name = f"gain[{row}, {column}]"
        return f"t={step}, {name}" if self.time_steps > 1 else name


def bind_linear(lq: LQ, policy: Any = None) -> BoundLinear:
    """What every public function does first with a linear-quadratic model and its policy."""
    if isinstance(policy, BoundLinear):
        return policy if policy.mdp is lq else bind_linear(lq, policy.source)
    if policy is None:
        default = default_linear_policy(lq)
        std = f", std={DEFAULT_STD:g}" if isinstance(default, Gaussian) else ""
        text = f"{type(default).__name__}(gain={matrix_text(default.gain)}{std})"
        notes = (f"The policy is the default, {text}.",)
        return dataclasses.replace(bind_linear(lq, default), notes=notes)
    if not isinstance(policy, Gaussian | Deterministic):
        raise PolicyError(
            f"The policy is a {type(policy).__name__}. For a linear-quadratic model, use "
            "Gaussian(gain, std) or Deterministic(gain), or None for the default."
        )
    features = _affine_features(policy.features, lq.state_size)
    m, shape = lq.action_size, policy.gain.shape
    shapes: list[tuple[int, ...]] = [(m, len(features))]
    if lq.horizon:
        shapes.append((lq.horizon, m, len(features)))
    # With one feature, a vector of gains is a column.
    if shape not in shapes and not (len(features) == 1 and shape == (1, m)):
        hint = " A gain per step needs a horizon." if len(shape) == 3 and not lq.horizon else ""
        raise PolicyError(
            f"gain has shape {shape}, but this model needs {' or '.join(map(str, shapes))}: a row "
            f"per action dimension and a column per feature.{hint}"
        )
    if isinstance(policy, Gaussian) and policy.std.shape not in ((), (1,), (m,)):
        raise PolicyError(
            f"std has shape {policy.std.shape}; give one number, or one for each of the {m} "
            "action dimensions."
        )
    return BoundLinear(lq, policy, features, shape[0] if len(shape) == 3 else 1)


def default_linear_policy(lq: LQ) -> Gaussian | Deterministic:
    """A gain of 0 if A is stable, and otherwise a weak gain that makes it so.

    It explores with std = 1, but for gamma = 1 with no horizon, where that would cost for ever.
    """
    from scipy.linalg import solve_discrete_are

    gain = np.zeros(lq.B.T.shape)
    action_cost = TIMID_ACTION_COST * np.eye(lq.action_size)
    # Where no gain makes the state decay, it is enough that the discount outruns it.
    for shrink in (1.0, np.sqrt(lq.gamma)):
        A, B = shrink * lq.A, shrink * lq.B
        if spectral_radius(A) < 1 - 1e-6:
            break
        with suppress(ValueError):
            P = solve_discrete_are(A, B, np.eye(lq.state_size), action_cost)
            gain = np.linalg.solve(action_cost + B.T @ P @ B, B.T @ P @ A)
            break
    if lq.gamma == 1 and not lq.horizon:
        return Deterministic(gain)
    return Gaussian(gain, np.array(DEFAULT_STD))


def _entries(value: Any, what: str) -> Floats:
    array = floats(value, what, PolicyError)
    if not array.size or abs(array).max() > MAX_ENTRY:
        raise PolicyError(f"{what} must hold at least one number, and lie within ±{MAX_ENTRY:g}.")
    return array


def _affine_features(features: Floats | None, n: int) -> Floats:
    if features is None:
        return frozen(np.eye(n, n + 1))
    if features.ndim != 2 or features.shape[1] not in (n, n + 1):
        raise PolicyError(
            f"features has shape {features.shape}; it must be (f, {n}), or (f, {n + 1}) with a "
            "last column of constants."
        )
    return frozen(np.pad(features, [(0, 0), (0, n + 1 - features.shape[1])]))
