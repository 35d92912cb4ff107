"""A policy applied to a model: its probabilities, and the projection onto its parameters."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp

from tabpg.arrays import Flags, Floats, frozen
from tabpg.errors import PolicyError
from tabpg.lazy import cached_property
from tabpg.limits import require_room
from tabpg.models.mdp import MDP
from tabpg.models.validation import Features
from tabpg.policies.stack import PolicyStack, centred_features, even_table

if TYPE_CHECKING:
    from tabpg.policies.base import Policy


@dataclass(frozen=True, eq=False)
class BoundPolicy:
    """All that solvers and samplers know of a policy, whatever its class.

    Tables are (time_steps, observations, A), with one time step if the policy is stationary. In
    each row, ∇π(a) = slope(a) Φᵀ(eₐ − centre), where Φ is `features`. Unless theta is π itself, a
    policy is locally a softmax: `slope` and `centre` are both π, and Φ is the Jacobian of log π.
    """

    mdp: MDP
    source: "Policy"
    probabilities: Floats

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of theta, and of every gradient."""
        return self.source.theta.shape

    @property
    def size(self) -> int:
        return self.source.theta.size

    @property
    def time_steps(self) -> int:
        return len(self.probabilities)

    @property
    def is_softmax(self) -> bool:
        """Whether the policy is locally a softmax."""
        return not self.source.theta_is_pi

    def parameter_name(self, index: int) -> str:
        return self.source.parameter_name(self.mdp, index)

    def stack(self, thetas: Floats) -> PolicyStack:
        """The same class of policy at each of (k, *shape) `thetas`, which may also be flat."""
        return PolicyStack.at(self.source, self.mdp, thetas.reshape(len(thetas), *self.shape))

    def at(self, theta: Floats) -> "BoundPolicy":
        """The same class of policy at one other theta. It raises if that makes no policy."""
        source, stack = self.source.with_theta(theta.reshape(self.shape)), self.stack(theta[None])
        if not stack.valid[0]:
            return source.on(self.mdp)
        return BoundPolicy(self.mdp, source, stack.probabilities[0])

    @cached_property
    def by_state(self) -> Floats:
        """(time_steps, S, A): the probabilities in each state, and 0 where the episode is over."""
        return by_state(self.mdp, self.probabilities)

    def pool(self, table: Floats) -> Floats:
        """Sum a (..., S, A) table over the states that share an observation."""
        return pool(self.mdp, table)

    def project(self, score_weights: Floats) -> Floats:
        """Σ score_weights · ∇log π, for a weight per (time step, observation, action)."""
        _ = self.scale  # This refuses a policy that has no scores.
        return self._alone.sum_scores(score_weights)[0]

    def pull_back(self, dJ_dpi: Floats) -> Floats:
        """Σ dJ_dpi · ∇π, for a table per (time step, observation, action), such as ρ·Q."""
        source, pi = self.source, self.probabilities[None]
        if source.is_foreign:
            return self._alone.pull_back(dJ_dpi)[0]
        # A small model's whole solve takes some microseconds, so even the stack is spared.
        return source.pull_back(self.mdp, source.theta[None], pi, dJ_dpi.reshape(pi.shape))[0]

    def pull_back_stack(self, dJ_dpi: Floats) -> Floats:
        """(k, d): `pull_back` of k tables at once."""
        count = dJ_dpi.size // self.probabilities.size
        return self._alone.repeated(count).pull_back(dJ_dpi).reshape(count, self.size)

    def push_forward(self, directions: Floats) -> Floats:
        """(k, time_steps, observations, A): ∇π · v for k directions v."""
        return self._alone.repeated(directions.size // self.size).push_forward(directions)

    def curvature(self, dJ_dpi: Floats, directions: Floats) -> Floats:
        """(k, d): Σ dJ_dpi · ∇²π v, for one table and k directions v."""
        stack = self._alone.repeated(directions.size // self.size)
        tables = np.broadcast_to(dJ_dpi, stack.probabilities.shape)
        return stack.curvature(tables, directions).reshape(-1, self.size)

    @cached_property
    def features(self) -> Features | None:
        """Φ, with a row per entry of a table and a column per parameter. None is the identity."""
        return self.source.score_features(self.mdp, self.source.theta, self.probabilities)

    @cached_property
    def centre(self) -> Floats:
        pi = self.probabilities
        return pi if self.is_softmax else frozen(even_table(self.mdp, pi.shape))

    @cached_property
    def slope(self) -> Floats:
        return self.probabilities if self.is_softmax else frozen(self.centre > 0)

    @cached_property
    def scale(self) -> Floats | None:
        """slope / π, which turns a score weight into a multiple of eₐ − centre. None is ones."""
        if self.is_softmax:
            return None
        barred = (self.probabilities == 0) & (self.slope != 0) & acting(self.mdp)[:, None]
        if barred.any():
            raise PolicyError(
                f"The probability of {self.parameter_name(int(barred.argmax()))} is 0, so its "
                "score does not exist. Give every available action a positive probability."
            )
        return frozen(self.slope / np.where(self.probabilities > 0, self.probabilities, 1))

    @property
    def unscaled(self) -> "BoundPolicy":
        """The softmax whose scores are this policy's ∇π / slope, which exists even where π is 0."""
        if self.is_softmax:
            return self
        from tabpg.policies.tabular import Softmax

        return Softmax(np.zeros(self.shape)).on(self.mdp)

    @cached_property
    def scores(self) -> Features:
        """∇log π, with a row per (time step, observation, action) and a column per parameter.

        It is dense for dense features, and sparse otherwise. An unavailable action's row is 0.
        """
        if self.features is None:
            return self.table_scores()
        if not isinstance(self.features, np.ndarray):
            return sp.csr_array(self.table_scores() @ self.features)
        scores = centred_features(self.features.reshape(*self.centre.shape, -1), self.centre)
        scores *= self.mdp.offered[..., None]
        return frozen(scores.reshape(self.features.shape))

    def table_scores(self) -> sp.csr_array:
        """What `scores` would be if `features` were the identity."""
        n_actions = self.mdp.n_actions
        what = f"The scores of {n_actions:,} actions in every observation"
        require_room(self.centre.size * n_actions, what, "Use fewer actions.", copies=4)
        factor = frozen(self.mdp.offered) if self.scale is None else self.scale
        scale = np.broadcast_to(factor, self.centre.shape).reshape(-1, n_actions, 1)
        centre = self.centre.reshape(-1, 1, n_actions)
        # The other actions' sum is 1 − centre without the cancellation.
        others = 1 - np.eye(n_actions)
        blocks = scale * (np.eye(n_actions) * (centre @ others) - others * centre)
        count = len(blocks)
        matrix = sp.csr_array(sp.bsr_array((blocks, np.arange(count), np.arange(count + 1))))
        matrix.eliminate_zeros()
        return matrix

    @property
    def _alone(self) -> PolicyStack:
        return PolicyStack(self.source, self.mdp, self.source.theta[None], self.probabilities[None])


def by_state(mdp: MDP, pi: Floats) -> Floats:
    """(..., S, A), from probabilities by observation. They are 0 where the episode is over."""
    table = pi if mdp.fully_observed else pi[..., mdp.observation, :]
    return frozen(table * mdp.live_actions if np.count_nonzero(mdp.ends) else table)


def pool(mdp: MDP, table: Floats) -> Floats:
    """Sum a (..., S, A) table over the states that share an observation."""
    if mdp.fully_observed:
        return table
    *leading, _, width = table.shape
    count, block = math.prod(leading), mdp.n_observations * width
    places = mdp.observation.astype(np.intp)[:, None] * width + np.arange(width)
    places = np.arange(count)[:, None, None] * block + places
    pooled = np.bincount(places.ravel(), table.ravel(), count * block)
    return np.asarray(pooled, float).reshape(*leading, mdp.n_observations, width)


def acting(mdp: MDP) -> Flags:
    """(observations,): whether some state that shows each has a step still to take."""
    return np.bincount(mdp.observation[~mdp.ends], minlength=mdp.n_observations) > 0
