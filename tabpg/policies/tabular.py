"""The standard policies for tabular models, and how any policy is applied to one."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from tabpg.arrays import Flags, Floats, flag, floats
from tabpg.errors import PolicyError
from tabpg.lazy import cached_property
from tabpg.limits import require_memory
from tabpg.linalg.csr import CSR, as_csr
from tabpg.linalg.products import multiply, multiply_transposed
from tabpg.models.mdp import MDP
from tabpg.models.outcomes import SUM_TOLERANCE
from tabpg.models.validation import Features, check_feature_shape, feature_table
from tabpg.policies.base import Policy, require_table
from tabpg.policies.bound import BoundPolicy, acting
from tabpg.policies.logits import LogitPolicy
from tabpg.policies.rows import centred, onto_simplex, score_rows
from tabpg.policies.stack import as_tables, even_table


@dataclass(frozen=True, eq=False)
class Softmax(LogitPolicy):
    """A logit for each observation and action.

    Args:
        theta: (observations, A), or (H, observations, A) for a policy that varies by step.

    >>> bandit = tabpg.MDP(np.ones((1, 2, 1)), [[0.0, 1.0]], horizon=1)
    >>> tabpg.solve(bandit, tabpg.Softmax([[0.0, 0.0]])).gradient
    array([[-0.25,  0.25]])
    """

    theta: Floats
    is_table = linear_logits = True

    def __init__(self, theta: ArrayLike) -> None:
        self._store(theta=floats(theta, "theta", PolicyError))

    def logits(self, mdp: MDP, thetas: Floats) -> Floats:
        return as_tables(thetas)

    def pull_back_logits(self, mdp: MDP, thetas: Floats, dJ_dlogits: Floats) -> Floats:
        return dJ_dlogits.reshape(thetas.shape)

    def push_forward_logits(
        self, mdp: MDP, thetas: Floats, pi: Floats, directions: Floats
    ) -> Floats:
        return as_tables(directions)

    def score_features(self, mdp: MDP, theta: Floats, pi: Floats) -> None:
        return None


@dataclass(frozen=True, eq=False)
class Gibbs(LogitPolicy):
    """A softmax whose logits are features @ theta.

    Args:
        features: (observations, A, d), or a sparse (observations*A, d) matrix.
        theta: (d,).

    >>> bandit = tabpg.MDP(np.ones((1, 2, 1)), [[0.0, 1.0]], horizon=1)
    >>> tabpg.solve(bandit, tabpg.Gibbs([[[0.0], [2.0]]], [0.0])).gradient
    array([0.5])
    """

    features: Features
    theta: Floats
    linear_logits = True

    def __init__(self, features: ArrayLike | sp.sparray, theta: ArrayLike) -> None:
        self._store(features=feature_table(features, PolicyError))
        self._store(theta=floats(theta, "theta", PolicyError))
        if self.theta.shape != self.features.shape[-1:]:
            raise PolicyError(
                f"theta has shape {self.theta.shape}; it needs one entry for each of the "
                f"{self.features.shape[-1]} features."
            )

    def require_fit(self, mdp: MDP) -> None:
        check_feature_shape(self.features, mdp.offered.shape, PolicyError)

    def logits(self, mdp: MDP, thetas: Floats) -> Floats:
        return multiply(self._matrix, thetas).reshape(len(thetas), 1, *mdp.offered.shape)

    def pull_back_logits(self, mdp: MDP, thetas: Floats, dJ_dlogits: Floats) -> Floats:
        return multiply_transposed(self._matrix, dJ_dlogits)

    def push_forward_logits(
        self, mdp: MDP, thetas: Floats, pi: Floats, directions: Floats
    ) -> Floats:
        return self.logits(mdp, directions)

    def score_features(self, mdp: MDP, theta: Floats, pi: Floats) -> Features:
        return self.features if isinstance(self._matrix, CSR) else self._matrix

    @cached_property
    def _matrix(self) -> Floats | CSR:
        if isinstance(self.features, np.ndarray):
            return self.features.reshape(-1, len(self.theta))
        return as_csr(self.features)


@dataclass(frozen=True, eq=False)
class Kernel(LogitPolicy):
    """A softmax whose logits are gram @ theta.

    Args:
        gram: (observations, observations), and symmetric.
        theta: (observations, A).
        functional: Take gradients and scores in the kernel's own (RKHS) norm. They are then gram⁻¹
            times the ordinary ones, which is what a tabular softmax gives.

    >>> bandit = tabpg.MDP(np.ones((1, 2, 1)), [[0.0, 1.0]], horizon=1)
    >>> tabpg.solve(bandit, tabpg.Kernel([[2.0]], [[0.0, 0.0]])).gradient
    array([[-0.5,  0.5]])
    """

    gram: Floats
    theta: Floats
    functional: bool
    is_table = linear_logits = True

    def __init__(self, gram: ArrayLike, theta: ArrayLike, functional: bool = False) -> None:
        gram = floats(gram, "gram", PolicyError)
        theta = floats(theta, "theta", PolicyError)
        if theta.ndim != 2 or gram.shape != (len(theta), len(theta)):
            raise PolicyError(
                f"gram has shape {gram.shape} and theta {theta.shape}; they must be "
                "(observations, observations) and (observations, A)."
            )
        if abs(gram - gram.T).max() > 1e-6 * abs(gram).max():
            raise PolicyError("gram is not symmetric, so it is no kernel. Use (gram + gram.T) / 2.")
        self._store(gram=gram, theta=theta, functional=flag(functional, "functional", PolicyError))

    @property
    def metric(self) -> Floats | None:
        return self.gram if self.functional else None

    def for_perturbing(self, pi: Floats) -> Policy:
        return Softmax(self.gram @ self.theta) if self.functional else self

    def logits(self, mdp: MDP, thetas: Floats) -> Floats:
        return _from_columns(multiply(self.gram, _columns(thetas)), thetas.shape)[:, None]

    def pull_back_logits(self, mdp: MDP, thetas: Floats, dJ_dlogits: Floats) -> Floats:
        tables = dJ_dlogits[:, 0]
        if self.functional:
            return tables
        return _from_columns(multiply_transposed(self.gram, _columns(tables)), thetas.shape)

    def push_forward_logits(
        self, mdp: MDP, thetas: Floats, pi: Floats, directions: Floats
    ) -> Floats:
        return directions[:, None] if self.functional else self.logits(mdp, directions)

    def score_features(self, mdp: MDP, theta: Floats, pi: Floats) -> sp.csr_array | None:
        if self.functional:
            return None
        entries = int(np.count_nonzero(self.gram)) * mdp.n_actions
        require_memory(32 * entries, "The kernel's scores", "Use functional=True.")
        identity = sp.eye_array(mdp.n_actions, format="csr")
        return sp.csr_array(sp.kron(sp.csr_array(self.gram), identity, format="csr"))


@dataclass(frozen=True, eq=False)
class Direct(Policy):
    """The probabilities are the parameters.

    Scores and gradients are centred over the available actions, so they stay on the simplex.

    Args:
        probabilities: (observations, A), or (H, observations, A) for a policy that varies by step.

    >>> bandit = tabpg.MDP(np.ones((1, 2, 1)), [[0.0, 1.0]], horizon=1)
    >>> tabpg.solve(bandit, tabpg.Direct([[0.9, 0.1]])).gradient
    array([[-0.5,  0.5]])
    """

    probabilities: Floats
    is_table = theta_is_pi = True

    def __init__(self, probabilities: ArrayLike) -> None:
        table = floats(probabilities, "probabilities", PolicyError)
        if (table < 0).any():
            place = np.argwhere(table < 0)[0].tolist()
            raise PolicyError(f"probabilities{place} is negative. Use numbers from 0 to 1.")
        self._store(probabilities=table, theta=table)

    def with_theta(self, theta: ArrayLike) -> Self:
        return type(self)(theta)

    def require_fit(self, mdp: MDP) -> None:
        require_table(self.theta, mdp, "probabilities")
        totals = (as_tables(self.theta[None])[0] * mdp.offered).sum(axis=-1)
        if (wrong := _off_simplex(mdp, totals)).any():
            step, row = np.argwhere(wrong)[0]
            raise PolicyError(
                f"The probabilities of the available actions in {mdp.observation_name(row)!r} sum "
                f"to {totals[step, row]:.10g}, not 1. Divide them by their sum."
            )

    def action_probabilities(self, mdp: MDP, thetas: Floats) -> Floats:
        table = np.where(mdp.offered, as_tables(thetas), 0.0)
        table[table < 0] = np.nan
        totals = table.sum(axis=-1)
        divisors = np.where(_off_simplex(mdp, totals), np.nan, totals + (totals == 0))
        return table / divisors[..., None]

    def pull_back(self, mdp: MDP, thetas: Floats, pi: Floats, dJ_dpi: Floats) -> Floats:
        return self.push_forward(mdp, thetas, pi, dJ_dpi).reshape(thetas.shape)  # It is symmetric.

    def sum_scores(self, mdp: MDP, thetas: Floats, pi: Floats, score_weights: Floats) -> Floats:
        weights = score_weights / np.where(pi == 0, 1, pi) * mdp.offered
        return score_rows(even_table(mdp, pi.shape), weights).reshape(thetas.shape)

    def push_forward(self, mdp: MDP, thetas: Floats, pi: Floats, directions: Floats) -> Floats:
        return mdp.offered * centred(as_tables(directions), even_table(mdp, mdp.offered.shape))

    def curvature(
        self, mdp: MDP, thetas: Floats, pi: Floats, dJ_dpi: Floats, directions: Floats
    ) -> Floats:
        return np.zeros(thetas.shape)

    def score_features(self, mdp: MDP, theta: Floats, pi: Floats) -> None:
        return None

    def constrain(self, mdp: MDP, thetas: Floats, floor: float) -> Floats:
        return onto_simplex(thetas, mdp.offered, floor)

    def for_perturbing(self, pi: Floats) -> Policy:
        return Direct(pi.reshape(self.theta.shape))


def default_policy(mdp: MDP) -> Policy:
    """theta = 0: Gibbs if the model carries features, else Softmax."""
    if mdp.features is None:
        return Softmax(np.zeros(mdp.offered.shape))
    return Gibbs(mdp.features, np.zeros(mdp.features.shape[-1]))


def bind(mdp: MDP, policy: object) -> BoundPolicy:
    """What every public function does first with its model and policy."""
    if isinstance(policy, BoundPolicy):
        return policy if policy.mdp is mdp else policy.source.on(mdp)
    if not isinstance(policy, Policy | None):
        raise PolicyError(
            f"The policy is a {type(policy).__name__}. For a tabular model, use Softmax(theta), "
            "Gibbs, Direct, Kernel, Escort, Network or a subclass of Policy, or None for "
            "theta = 0. Estimators come after the policy."
        )
    return (policy or default_policy(mdp)).on(mdp)


def _off_simplex(mdp: MDP, totals: Floats) -> Flags:
    return (abs(totals - 1) > SUM_TOLERANCE) & acting(mdp)


def _columns(tables: Floats) -> Floats:
    """(k*A, observations), from (k, observations, A)."""
    return tables.swapaxes(1, 2).reshape(-1, tables.shape[1])


def _from_columns(columns: Floats, shape: tuple[int, ...]) -> Floats:
    count, n_observations, n_actions = shape
    return np.ascontiguousarray(columns.reshape(count, n_actions, n_observations).swapaxes(1, 2))
