"""The protocol that every policy for a tabular model follows."""

import copy
import dataclasses
from typing import ClassVar, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from tabpg.arrays import Floats, all_finite, floats, frozen
from tabpg.errors import PolicyError
from tabpg.limits import require_room
from tabpg.models.mdp import MDP
from tabpg.models.validation import Features
from tabpg.policies.bound import BoundPolicy
from tabpg.policies.differences import verified_derivatives
from tabpg.policies.rows import centred
from tabpg.policies.stack import PolicyStack
from tabpg.policies.verification import verified

ENTRIES_PER_CALL = 2_000_000
# Dividing by a smaller probability could overflow, and no episode ever takes such an action.
_NEGLIGIBLE = 1e-290


class Policy:
    """A policy of your own: subclass this, and write `action_probabilities` and `pull_back`.

    If the probabilities are a softmax, subclass `LogitPolicy`, which leaves less to write.

    Every method works on a stack of k parameters at once. `thetas` is (k, *theta.shape), and
    tables are (k, time_steps, observations, A), where time_steps is 1 for a stationary policy and
    otherwise the horizon. Use `thetas`, never `self.theta`, and change no argument. When a policy
    is applied to a model, its derivatives are checked against finite differences.

    Args:
        theta: The parameters, of any shape. Every gradient has that shape.

    >>> class Coin(tabpg.Policy):  # takes the second of two actions with chance sin² θ
    ...     def action_probabilities(self, mdp, thetas):
    ...         return np.stack([np.cos(thetas), np.sin(thetas)], axis=-1)[:, None] ** 2
    ...
    ...     def pull_back(self, mdp, thetas, pi, dJ_dpi):
    ...         return np.sin(2 * thetas) * (dJ_dpi[:, 0, :, 1] - dJ_dpi[:, 0, :, 0])
    >>> bandit = tabpg.MDP(np.ones((1, 2, 1)), [[0.0, 1.0]], horizon=1)
    >>> tabpg.solve(bandit, Coin([np.pi / 4])).gradient
    array([1.])
    """

    theta: Floats

    is_table: ClassVar[bool] = False
    """Whether theta has one entry for each observation and action, and perhaps each step."""
    linear_logits: ClassVar[bool] = False
    """Whether the policy is the softmax of `score_features` @ theta, for fixed features."""
    theta_is_pi: ClassVar[bool] = False
    """Whether theta holds the probabilities themselves. Every other policy is locally a softmax."""
    is_foreign: ClassVar[bool] = False
    """Whether the class has code from outside tabpg, which is checked where ours is trusted."""

    def __init_subclass__(cls) -> None:
        outside = [base for base in cls.__mro__ if not base.__module__.startswith("tabpg.")]
        cls.is_foreign = any(not name.startswith("__") for base in outside for name in vars(base))

    def __init__(self, theta: ArrayLike) -> None:
        self.theta = floats(theta, "theta", PolicyError)

    def action_probabilities(self, mdp: MDP, thetas: Floats) -> Floats:
        """(k, time_steps, observations, A): π, which is 0 wherever `mdp.offered` is false.

        Where a row of `thetas` makes no policy, its table holds a nan.
        """
        raise self._missing("action_probabilities(mdp, thetas)")

    def pull_back(self, mdp: MDP, thetas: Floats, pi: Floats, dJ_dpi: Floats) -> Floats:
        """Σ dJ_dpi · ∇π, shaped like `thetas`. `pi` is what `action_probabilities` gave."""
        raise self._missing("pull_back(mdp, thetas, pi, dJ_dpi)")

    def sum_scores(self, mdp: MDP, thetas: Floats, pi: Floats, score_weights: Floats) -> Floats:
        """Σ score_weights · ∇log π, shaped like `thetas`."""
        dJ_dpi = score_weights / np.where(pi > _NEGLIGIBLE, pi, np.inf)
        return PolicyStack(self, mdp, thetas, pi).pull_back(dJ_dpi)

    def push_forward(self, mdp: MDP, thetas: Floats, pi: Floats, directions: Floats) -> Floats:
        """∇π · v as tables, for `directions` v shaped like `thetas`: `pull_back` transposed."""
        return centred(self._times_features(mdp, thetas, pi, directions), pi, weighted=True)

    def curvature(
        self, mdp: MDP, thetas: Floats, pi: Floats, dJ_dpi: Floats, directions: Floats
    ) -> Floats:
        """Σ dJ_dpi · ∇²π v, shaped like `thetas`. Only the Hessian needs it.

        The default extrapolates differences of `pull_back`, and raises unless they settle.
        """

        def gradient(points: Floats) -> Floats:
            return PolicyStack.at(self, mdp, points).pull_back(dJ_dpi)

        return verified_derivatives(gradient, thetas, directions, type(self).__name__)

    def score_features(self, mdp: MDP, theta: Floats, pi: Floats) -> Features | None:
        """The Jacobian of log π at one `theta`, up to a constant among each observation's actions.

        It is dense or sparse, with a row for each entry of the (time_steps, observations, A) `pi`
        and a column for each parameter. None stands for the identity.
        """
        require_room_for_scores(pi.size, theta.size)
        matrix = np.empty((pi.size, theta.size))
        step = max(ENTRIES_PER_CALL // max(pi.size, theta.size), 1)
        one = PolicyStack(self, mdp, theta[None], pi[None])
        for begin in range(0, pi.size, step):
            picks = np.eye(min(step, pi.size - begin), pi.size, begin) * (pi.ravel() > 0)
            scores = one.repeated(len(picks)).sum_scores(picks)
            matrix[begin : begin + step] = scores.reshape(len(picks), -1)
        is_sparse = 10 * np.count_nonzero(matrix) < matrix.size
        return sp.csr_array(matrix) if is_sparse else frozen(matrix)

    def constrain(self, mdp: MDP, thetas: Floats, floor: float) -> Floats:
        """The nearest parameters that are allowed, which `train` takes after each update.

        `floor` is the least probability to leave to an action, where a constraint decides that.
        """
        return thetas

    @property
    def is_constrained(self) -> bool:
        return type(self).constrain is not Policy.constrain

    @property
    def is_thread_safe(self) -> bool:
        """Whether several threads may call the methods at once."""
        return not self.is_foreign

    @property
    def metric(self) -> Floats | None:
        """The inner product, over theta's rows, in which gradients are taken. None is the usual."""
        return None

    def for_perturbing(self, pi: Floats) -> "Policy":
        """The same policy, with a theta along which finite differences give its gradient."""
        return self

    def for_training(self) -> Self:
        """The same policy, giving each theta the same bits in a stack of any length."""
        return self

    def require_fit(self, mdp: MDP) -> None:
        """Raise a `PolicyError` if this policy can't be applied to `mdp`."""
        if self.is_table:
            require_table(self.theta, mdp, "theta")

    def parameter_name(self, mdp: MDP, index: int) -> str:
        """What reports call the entry at a flat `index` of theta."""
        place = [int(i) for i in np.unravel_index(index, self.theta.shape)]
        if not self.is_table:
            return f"theta{place or ''}"
        name = f"{mdp.observation_name(place[-2])}, {mdp.action_name(place[-1])}"
        return f"t={place[0]}, {name}" if len(place) == 3 else name

    def with_theta(self, theta: ArrayLike) -> Self:
        """The same policy with other parameters."""
        if dataclasses.is_dataclass(self) and not self.is_foreign:
            return dataclasses.replace(self, theta=theta)
        other = copy.copy(self)
        other._store(theta=floats(theta, "theta", PolicyError))
        return other

    def on(self, mdp: MDP) -> BoundPolicy:
        """This policy applied to `mdp`."""
        if self.is_foreign:
            if not hasattr(self, "theta"):
                raise self._missing("theta, an array of its parameters")
            # A private copy, as its owner may go on to change theta in place.
            return verified(self.with_theta(self.theta), mdp)
        self.require_fit(mdp)
        pi = self.action_probabilities(mdp, self.theta[None])[0]
        if not all_finite(pi):
            raise PolicyError("The logits overflow. Scale down theta or the features.")
        return BoundPolicy(mdp, self, frozen(pi))

    def _times_features(self, mdp: MDP, thetas: Floats, pi: Floats, directions: Floats) -> Floats:
        """`score_features` @ v as tables. Along a Hessian's stack, theta does not change."""
        change, features = np.empty(pi.shape), None
        for row, theta in enumerate(thetas):
            if row == 0 or not np.array_equal(theta, thetas[row - 1]):
                features = self.score_features(mdp, theta, pi[row])
            v = directions[row].ravel()
            change[row] = (v if features is None else features @ v).reshape(pi.shape[1:])
        return change

    def _store(self, **fields: object) -> None:
        vars(self).update(fields)

    def _missing(self, what: str) -> PolicyError:
        return PolicyError(f"{type(self).__name__} must define {what}. See help(tabpg.Policy).")


def require_table(theta: Floats, mdp: MDP, what: str) -> None:
    shapes = [mdp.offered.shape]
    if mdp.horizon:
        shapes.append((mdp.horizon, *mdp.offered.shape))
    if theta.shape not in shapes:
        hint = " A policy per step needs a horizon." if theta.ndim == 3 and not mdp.horizon else ""
        raise PolicyError(
            f"{what} has shape {theta.shape}, but this model needs "
            f"{' or '.join(map(str, shapes))}: a row per observation and a column per action.{hint}"
        )


def require_room_for_scores(actions: int, parameters: int) -> None:
    what = f"The scores of {parameters:,} parameters for {actions:,} observation-action pairs"
    require_room(actions * parameters, what, "Use fewer parameters. J and its gradient need none.")
