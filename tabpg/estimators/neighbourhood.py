"""The policies near a given one, their exact returns, and designs of points among them."""

import math
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import scipy.sparse as sp

from tabpg.arrays import Flags, Floats, Integers
from tabpg.errors import EstimatorError
from tabpg.estimators import options
from tabpg.estimators.problem import Problem, TabularProblem
from tabpg.exact.landscapes import landscape_tabular
from tabpg.lazy import cached_property
from tabpg.models.validation import Features
from tabpg.policies.base import Policy
from tabpg.policies.bound import BoundPolicy, acting

_ENTRIES_PER_CHUNK = 2**21
# Stability is checked at every corner up to this many parameters, and at as many corners beyond.
_CHECKED_PARAMETERS = 9

OfProblem = TypeVar("OfProblem", bound=Problem[Any, Any])


@dataclass(frozen=True, eq=False)
class Neighbourhood(Generic[OfProblem]):
    """Policies as flat shifts of theta, with episodes cut at `max_steps`.

    Each kind of model registers a subclass with `neighbourhood_of`.
    """

    default_step: ClassVar[float]
    other_estimators: ClassVar[str]  # What to use where no step is small enough.
    problem: OfProblem
    max_steps: int | None = None

    @property
    def size(self) -> int:
        return int(self.problem.policy.size)

    @property
    def truncation(self) -> int | None:
        return options.truncation_of(self.problem.mdp.horizon, self.max_steps)

    @property
    def theta(self) -> Floats:
        """The flat parameters that are shifted."""
        raise NotImplementedError

    @property
    def live(self) -> Integers:
        """The parameters that can change a return."""
        raise NotImplementedError

    @property
    def centring(self) -> sp.csr_array | None:
        """The symmetric matrix that keeps a shift within the policy's constraint, if it has one."""
        return None

    @property
    def step_scale(self) -> float:
        """A step is rounded as a number of this size is, however small its parameter."""
        raise NotImplementedError

    @property
    def return_scale(self) -> float:
        """A return is rounded as a number of this size is, however small it is itself."""
        return 0.0

    @property
    def work_per_return(self) -> float:
        """About how many operations the exact J of one policy takes."""
        raise NotImplementedError

    def require_returns(self, spec: str) -> None:
        """Refuse a problem on which an episode has no finite return."""
        raise NotImplementedError

    def fault(self, design: "Design", margin: float = 1.0) -> str | None:
        """What goes wrong at some point of the design, once it is stretched by `margin`."""
        raise NotImplementedError

    def centred(self, vectors: Floats) -> Floats:
        return vectors if self.centring is None else vectors @ self.centring

    def returns(self, shifts: Features) -> Floats:
        """J for each row of `shifts`, which has a column for each of the `live` parameters."""
        size = math.ceil(_ENTRIES_PER_CHUNK / self.size)
        parts = []
        for first in range(0, shifts.shape[0], size):
            given = shifts[first : first + size]
            whole = np.zeros((given.shape[0], self.size))
            whole[:, self.live] = given if isinstance(given, np.ndarray) else given.toarray()
            thetas = self.theta + self.centred(whole)
            J, _ = self._landscape(thetas[:, self._within_truncation])
            parts.append(J)
        return np.concatenate(parts) if parts else np.empty(0)

    def gradient(self) -> Floats:
        """The exact gradient of the return up to the truncation."""
        if self.truncation == self.problem.mdp.horizon:
            return self.problem.truth.gradient
        kept, gradient = self._within_truncation, np.zeros(self.size)
        _, found = self._landscape(self.theta[None, kept])
        gradient[kept] = found.ravel()
        return gradient.reshape(self.problem.policy.shape)

    def _landscape(self, thetas: Floats) -> tuple[Floats, Floats]:
        """J and its gradient up to the truncation, for rows of the parameters within it."""
        raise NotImplementedError

    @property
    def _stepped_size(self) -> int:
        """How many of the parameters, from the first on, are laid out by time step."""
        return self.size

    @cached_property
    def _within_truncation(self) -> Integers:
        """The parameters, less those of a policy per step that lie beyond the truncation."""
        if self.truncation == self.problem.mdp.horizon:
            return np.arange(self.size)
        time_steps, stepped = self.problem.policy.time_steps, self._stepped_size
        kept = stepped // time_steps * min(time_steps, self.truncation or 1)
        return np.r_[:kept, stepped : self.size]


class TabularNeighbourhood(Neighbourhood[TabularProblem]):
    """Shifts follow the policy's own gradient.

    So those of `Direct` are centred, which keeps each row's sum, and those of a functional `Kernel`
    move its logits.
    """

    default_step, other_estimators = 0.1, "weak-derivative"

    @cached_property
    def source(self) -> Policy:
        """The policy whose theta is shifted."""
        policy = self.problem.policy
        return policy.source.for_perturbing(policy.probabilities)

    @property
    def theta(self) -> Floats:
        return self.source.theta.ravel()

    @property
    def linear(self) -> bool:
        """Whether a shift moves the logits, or the probabilities, in proportion to itself."""
        return self.source.linear_logits or self.source.theta_is_pi

    @cached_property
    def centring(self) -> sp.csr_array | None:
        policy = self.problem.policy
        return None if policy.is_softmax else policy.unscaled.table_scores()

    @property
    def features(self) -> Features | None:
        """Takes a shift to the change in the policy's logits or probabilities."""
        return self.problem.policy.features if self.centring is None else self.centring

    @cached_property
    def acting(self) -> Flags:
        """Per (time step, observation, action), flat: whether it is one side of a real choice."""
        mdp, policy = self.problem.mdp, self.problem.policy
        choosing = acting(mdp) & (mdp.offered.sum(axis=1) > 1)
        table = np.tile(mdp.offered & choosing[:, None], (policy.time_steps, 1, 1))
        table[self.truncation or len(table) :] = False
        return table.ravel()

    @cached_property
    def live(self) -> Integers:
        if not self.linear and not self.source.is_table:
            return np.arange(self.size)  # One with no slope here may have one close by.
        if not self.linear or self.features is None:
            return np.flatnonzero(self.acting)
        return np.flatnonzero(self.acting.astype(float) @ abs(self.features))

    @property
    def step_scale(self) -> float:
        # A probability is rounded on the scale of 1, however small its logit is.
        features = self.problem.policy.features if self.linear else None
        if features is None:
            return 1.0
        return 1 / (max(features.max(), -features.min()) or 1.0)

    @property
    def return_scale(self) -> float:
        # A return near 0 may be the sum of large rewards of both signs.
        return float(abs(self.problem.mdp.outcomes.reward).max())

    @property
    def work_per_return(self) -> float:
        mdp = self.problem.mdp
        outcomes = len(mdp.outcomes.reward)
        if self.truncation:
            solving = 4.0 * self.truncation * outcomes
        else:
            solving = min(mdp.n_states**3 / 8, 2000 * outcomes) + 20 * outcomes
        return 2000 + 20 * self.size + solving

    def require_returns(self, spec: str) -> None:
        options.require_episodes(self.problem.mdp, spec)
        if self.truncation is None and self.problem.mdp.gamma == 1:
            options.require_ending(self.problem.policy, spec)

    def fault(self, design: "Design", margin: float = 1.0) -> str | None:
        if self.centring is None:
            return None
        moves = abs(self.centring) @ sp.diags_array(margin * design.step)
        at_corners = design.has_corners * moves.sum(axis=1)
        on_axes = design.axial * moves.max(axis=1).toarray().ravel()
        short = self.acting & (self.theta <= np.maximum(at_corners, on_axes))
        if not short.any():
            return None
        at = int(short.argmax())
        name = self.problem.policy.parameter_name(at)
        return f"takes the probability of {name}, {self.theta[at]:g}, to 0 or below"

    def _landscape(self, thetas: Floats) -> tuple[Floats, Floats]:
        if self.centring is not None:  # Only a row in which no action is taken can be negative.
            thetas = np.maximum(thetas, 0)
        found = landscape_tabular(self._truncated, thetas.reshape(-1, *self._truncated.shape))
        return found.J, found.gradient

    @cached_property
    def _truncated(self) -> BoundPolicy:
        mdp, source = self.problem.mdp, self.source
        if self.truncation == mdp.horizon:
            return source.on(mdp)
        if self.problem.policy.time_steps > 1:
            if not source.is_table:
                raise EstimatorError(
                    f"{type(source).__name__} varies by step, and its theta can't be cut short "
                    "with the episodes. Leave out max_steps."
                )
            source = source.with_theta(source.theta[: self.truncation])
        return source.on(mdp.replace(horizon=self.truncation))


@singledispatch
def neighbourhood_of(problem: Any, max_steps: int | None) -> Neighbourhood[Any]:
    """The neighbourhood for this kind of problem."""
    return TabularNeighbourhood(problem, max_steps)


@dataclass(frozen=True, eq=False)
class Design:
    """Where an estimator evaluates returns. Every point is used with its mirror image.

    `corners` has a row of ±1 per point, and is None if points are drawn at random from the box of
    ±`step`. Each parameter is also moved alone by `axial` steps, unless that is 0.
    """

    around: Neighbourhood[Any]
    step: Floats
    corners: Floats | None
    axial: float = 0.0
    notes: tuple[str, ...] = ()

    @property
    def has_corners(self) -> bool:
        """Whether some point moves all the parameters at once."""
        return self.corners is None or len(self.corners) > 0

    def slopes(self, differences: Floats) -> Floats:
        """The least-squares slopes, from rows of G(θ + x) − G(θ − x): corners first, then axes.

        The columns of the design are orthogonal to each other and, being mirrored, to the intercept
        and every term of second order. So each slope is a ratio, whether or not those are fitted.
        """
        assert self.corners is not None
        count = len(self.corners)
        sums = np.einsum("nk,kd->nd", differences[:, :count], self.corners)
        if self.axial:
            sums += self.axial * differences[:, count:]
        return sums / (2 * (count + self.axial**2) * self.step)

    @cached_property
    def extremes(self) -> sp.csr_array:
        """The shifts of the `live` parameters that go furthest, or a fair sample of them."""
        live = self.around.live
        if self.corners is not None:
            signs = self.corners[:, live]
        elif len(live) <= _CHECKED_PARAMETERS:
            signs = half_of_the_corners(len(live))
        else:
            shape = 2 ** (_CHECKED_PARAMETERS - 1), len(live)
            signs = np.random.default_rng(0).choice([-1.0, 1.0], shape)
        corners = signs * self.step[live]
        if not self.axial:
            return sp.csr_array(np.vstack([corners, -corners]))
        half = [sp.csr_array(corners), sp.diags_array(self.axial * self.step[live], format="csr")]
        return sp.csr_array(sp.vstack([*half, *(-part for part in half)]))


def half_of_the_corners(size: int) -> Floats:
    """Every row of ±1 that begins with 1."""
    return 1.0 - 2 * (np.arange(2 ** (size - 1))[:, None] >> np.arange(size)[::-1] & 1)
