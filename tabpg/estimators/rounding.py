"""How far rounding can move an exact mean or its target, so that it is not taken for a bias.

No one tolerance will do: a gradient of 1e-27 can be right to the last digit, while rewards near
1e9 leave few digits in a gradient of 1. So each parameter gets a bound from the sizes of the
numbers that went into it, and from the residuals that the solves really left.
"""

import dataclasses
from typing import Any

import numpy as np

from tabpg.arrays import Floats
from tabpg.estimators.base import Estimator
from tabpg.estimators.options import true_values
from tabpg.estimators.process import UNIT, Process
from tabpg.estimators.rule import Form, Rule, Weighing
from tabpg.estimators.setting import Setting
from tabpg.models.mdp import MDP
from tabpg.policies.bound import BoundPolicy

TRIALS = 4
MARGIN = 8


def target_rounding(setting: Setting[Any, Any], estimator: Estimator) -> Floats:
    """A bound per parameter on the rounding error in what `estimator` estimates."""
    mdp, truth, target = setting.mdp, setting.truth, estimator.target(setting)
    if not isinstance(mdp, MDP):
        return np.full(target.shape, 1e-9 * abs(target).max() + 1e-12 * abs(truth.J))
    values = true_values(setting)
    largest = abs(values).max() + abs(mdp.expected_reward).max()
    if estimator.target_name != "gradient":
        return np.full(target.shape, 1e-9 * abs(target).max() + 1e-13 * largest)
    if mdp.average or np.isinf(truth.rho).any():
        # Time is unlimited. Where the visits are too, nothing is paid and every value is exactly 0.
        visits = np.nan_to_num(abs(truth.rho), posinf=0)
        error = visits[:, None] * (1e-11 * abs(values).max() + 1e-14 * largest)
        by_row = setting.policy.pool(error * mdp.available)
        return _spread(setting.policy, by_row) + 1e-11 * abs(target).max()
    weighing = Weighing(int(Form.RETURN), mdp.gamma, alpha=mdp.gamma)
    process = Process(Rule(setting.policy, weighing, mdp.horizon))
    if mdp.horizon:
        return mean_rounding(process)
    return _rounding(process, values, truth.rho[None])


def mean_rounding(process: Process) -> Floats:
    """A bound per parameter on the rounding error in a rule's mean."""
    return abs(process.rule.weighing.scale) * _rounding(process, process.values, process.visits)


def _rounding(process: Process, values: Floats, visits: Floats) -> Floats:
    graph, mdp, steps = process.graph, process.mdp, process.steps
    action_values = process.action_values_from(values)
    advantage = action_values - values[:steps, :, None]
    sizes = abs(values) + abs(process.critic)
    size = abs(process.terms) + sizes[:steps, :, None]
    if process.paid:
        size += mdp.expectation(abs(mdp.outcomes.reward)) + graph.expected_next(sizes[-steps:])
    slip = UNIT * process.under_policy(size) + abs(process.under_policy(advantage))

    # An error that all of a state's actions share cancels, so a worst case would be far too wide.
    # Errors of the size that is possible are passed through the recursion instead.
    signs = np.random.default_rng(0).standard_normal((TRIALS, mdp.n_states))
    signs[0] = 1
    moved = np.zeros(size.shape)
    for sign in signs if process.kappa else ():
        shift = graph.expected_next(process.flow(process.kappa).values(slip * sign)[-steps:])
        moved = np.maximum(moved, abs(shift - process.under_policy(shift)[..., None]))

    visits, start = abs(visits), mdp.live_start
    if graph.cut:
        drift = UNIT * np.arange(1, steps + 1)[:, None] * visits
    else:
        flow = process.flow(process.alpha)
        residual = start + process.alpha * (visits[0] @ process.chain.matrix) - visits[0]
        drift = abs(flow.visits(abs(residual) + UNIT * visits[0]))
    error = (visits + drift)[..., None] * (UNIT * size + MARGIN * process.kappa * moved)
    return _spread(process.rule.policy, process.by_row(error + drift[..., None] * abs(advantage)))


def _spread(policy: BoundPolicy, error: Floats) -> Floats:
    """Σ error · |∇π|, for an error per (layer, observation, action)."""
    # These scores are ∇π / slope, which exists even where π is 0.
    directions: Any = dataclasses.replace(policy, probabilities=policy.slope).scores
    return ((policy.slope * error).ravel() @ abs(directions)).reshape(policy.shape)
