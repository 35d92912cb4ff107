"""What weights look like at each level of check, and the gradient that an output amounts to."""

from functools import lru_cache
from typing import Any

import numpy as np
import scipy.sparse as sp

from tabpg.arrays import Floats
from tabpg.checks.trials import Trial

_DENSE_ENTRIES = 1_000_000


def express(level: str, trial: Trial, weights: Floats, entropy: Floats | None = None) -> Floats:
    """The flat output of a function that has these weights. Leading axes are kept."""
    if level == "advantages":
        return weights
    if level == "gradient":
        return weights @ _call_scores(trial)
    slopes = weights[..., None] * trial.scores
    if entropy is not None:
        slopes += entropy[..., None] * trial.entropy_slopes
    return slopes.reshape(*weights.shape[:-1], -1)


def unit_gradients(level: str, trial: Trial, output: Floats, discount: bool = False) -> Any:
    """(units, d), dense or sparse. `discount` supplies γᵗ to weights that lack it."""
    policy = trial.probe.policy
    if level == "gradient":
        return output.reshape(trial.calls, -1)
    if level == "advantages":
        weights = output * trial.discounts if discount else output
        return _product(_credit(trial, weights[:, None], trial["actions"][:, None]), policy.scores)
    actions = np.arange(policy.mdp.n_actions)
    credit = _credit(trial, output.reshape(-1, len(actions)), actions)
    if policy.scale is not None:
        return _product(credit, policy.scores)
    # Through the logits themselves. The scores would centre a gradient that is not centred.
    return _product(credit, policy.features)


def term_sizes(trial: Trial, magnitudes: Floats) -> Floats:
    """(d,): the mean summed size of the terms of an estimate whose weights have these sizes."""
    policy = trial.probe.policy
    entries = trial.policy_rows * policy.mdp.n_actions + trial["actions"]
    weights = magnitudes * trial.chances[trial.unit] / trial.size
    scores: Any = policy.scores
    return np.bincount(entries, weights, policy.probabilities.size) @ abs(scores)


def _credit(trial: Trial, weights: Floats, actions: Any) -> sp.csr_array:
    """(units, entries of the policy's table), from (cells, k) weights on k actions each."""
    policy = trial.probe.policy
    entries = trial.policy_rows[:, None] * policy.mdp.n_actions + actions
    starts = np.searchsorted(trial.unit, np.arange(len(trial.chances) + 1)) * weights.shape[1]
    shape = len(trial.chances), policy.probabilities.size
    return sp.csr_array((weights.ravel() / trial.size, entries.ravel(), starts), shape)


def _product(credit: sp.csr_array, matrix: Any) -> Any:
    result: Any = credit if matrix is None else credit @ matrix
    if isinstance(result, np.ndarray):
        return result
    if np.prod(result.shape) <= _DENSE_ENTRIES:
        return result.toarray()
    result.sum_duplicates()
    return result


@lru_cache(maxsize=8)
def _call_scores(trial: Trial) -> sp.csr_array:
    """(cells, calls × d): takes weights to each call's mean gradient."""
    policy = trial.probe.policy
    rows = sp.coo_array(policy.scores[trial.policy_rows * policy.mdp.n_actions + trial["actions"]])
    columns = trial.call[rows.row] * policy.size + rows.col
    shape = len(trial.call), trial.calls * policy.size
    return sp.csr_array((rows.data / trial.averaged, (rows.row, columns)), shape)
