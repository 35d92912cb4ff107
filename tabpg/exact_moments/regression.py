"""What the estimators that fit returns on scores give exactly: their fits on all episodes."""

import dataclasses

import numpy as np

from tabpg.arrays import Floats, frozen
from tabpg.estimators.base import NotExactError
from tabpg.estimators.problem import TabularProblem
from tabpg.estimators.regression import Compatible, Regression
from tabpg.exact_moments.baselines import tuned
from tabpg.exact_moments.first_moments import FirstMoments
from tabpg.exact_moments.result import Moments
from tabpg.exact_moments.variance import recursion_moments
from tabpg.linalg.csr import CSR, as_csr
from tabpg.linalg.least_squares import Scores, fit_advantages, require_small_fit
from tabpg.policies.bound import BoundPolicy


def regression_moments(problem: TabularProblem, estimator: Regression) -> Moments:
    """Only `Compatible` has any, as its fit cancels."""
    terms = estimator.terms_on(problem)
    if not isinstance(estimator, Compatible):
        terms.on(problem)  # Bad options are reported first.
        raise NotExactError(
            f"{estimator.spec} has no exact mean, as it divides by sampled quantities. Use "
            "sample(), or the estimator's limit(mdp, policy) for what it tends to with a large "
            "batch."
        )
    single = recursion_moments(tuned(terms, problem), terms, problem)
    return dataclasses.replace(
        single,
        estimator=estimator,
        find_variance=lambda: single.variance / estimator.batch,
        find_covariance=lambda: single.covariance / estimator.batch,
        find_sources=None,
        find_step_sources=None,
    )


def regression_limit(problem: TabularProblem, estimator: Regression) -> Floats:
    if isinstance(estimator, Compatible):
        return regression_moments(problem, estimator).mean
    return population_weights(problem, estimator)


def population_weights(problem: TabularProblem, estimator: Regression) -> Floats:
    """The fit's w on infinitely many episodes, in theta's shape."""
    first, policy = FirstMoments(estimator.population(problem)), problem.policy

    def total(table: Floats) -> Floats:
        return np.array(first.by_row(first.visits[..., None] * table)).ravel()

    # A baseline changes nothing here, and the advantage keeps more digits than Q.
    mass, score_weights = total(first.pi), total(first.score_weights)
    rows = np.flatnonzero(mass.reshape(-1, problem.mdp.n_actions).max(axis=1) > 0)
    if policy.features is not None:
        equations = int(np.count_nonzero(mass))
        require_small_fit(equations, policy.size, estimator.spec, "fewer features")
    w = np.zeros(policy.size)
    fit_advantages(scores_of(policy), rows, mass, score_weights, w)
    return frozen(w.reshape(policy.shape))


def compatible_critic(problem: TabularProblem, estimator: Compatible) -> Floats:
    """wᵀψ: (observations, A), or one such table per step."""
    policy = problem.policy
    flat = policy.scores @ population_weights(problem, estimator).ravel()
    table = flat.reshape(policy.probabilities.shape)
    return frozen(table if len(table) > 1 else table[0])


def scores_of(policy: BoundPolicy) -> Scores:
    if policy.features is not None:
        return Scores(as_csr(policy.scores), policy.mdp.n_actions)
    scale = np.ones(policy.size) if policy.scale is None else policy.scale.ravel()
    return Scores(CSR(), policy.mdp.n_actions, frozen(policy.centre.ravel()), frozen(scale))
