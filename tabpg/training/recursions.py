"""The likelihood-ratio estimators for all runs at once, read through their coefficients alone."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from tabpg.arrays import Floats, Integers
from tabpg.errors import EstimatorError
from tabpg.estimators.likelihood_ratio import LikelihoodRatio
from tabpg.estimators.options import sampled_steps
from tabpg.estimators.problem import Problem, TabularProblem
from tabpg.estimators.recursion import Recursion
from tabpg.estimators.step import Coefficients, EveryOutcome
from tabpg.lq.estimators import lq_recursion
from tabpg.lq.walk import square_root
from tabpg.sampling.stages.weigh import NOTHING, discounting, make_weighing
from tabpg.training.gradients import EpisodeSource, Estimate, Update
from tabpg.training.iterates import Experience, Iterates, StepInputs
from tabpg.training.linear import LinearIterates, LinearRollouts
from tabpg.training.tabular.experience import TabularExperience, TabularRollouts
from tabpg.training.tabular.passes import PlainRecursion
from tabpg.training.tabular.tables import TabularIterates

# A product of discounts that is still this large where an episode is cut would bias the updates.
NOTICEABLE = 1e-4


class RecursionSource(EpisodeSource):
    """`estimator` has the exact critic in place of one that learns, which an update brings."""

    _baseline: Floats | None  # One that is given, shaped like a critic.

    def __init__(self, estimator: LikelihoodRatio, batch: int, lagged: bool) -> None:
        if lagged and hasattr(estimator, "behaviour"):
            # Whichever behaviour it is, having one makes an estimator use the step's ratio.
            estimator = dataclasses.replace(estimator, behaviour="uniform")  # type: ignore[call-arg]
        self.estimator, self.batch = estimator, batch
        self.follows_values = isinstance(estimator.option("baseline"), str)

    def value_baseline(self, policies: Iterates) -> Floats:
        """What baseline="value" stands for."""
        if self.estimator.whole_return:
            return policies.constant_values(policies.J)
        return policies.values

    def baselines(self, policies: Iterates) -> Floats | None:
        return self.value_baseline(policies) if self.follows_values else self._baseline

    def weights(
        self,
        update: Update[Any],
        episodes: Experience[Any],
        coefficients: Coefficients,
        columns: Integers,
        scale: float = 1.0,
        tails: Floats = NOTHING,
    ) -> Floats:
        weighing = make_weighing(coefficients, scale / self.batch, self.estimator.whole_return)
        table = self.baselines(update.policies)
        baselines = NOTHING if table is None else episodes.at_states(table)
        return episodes.weigh(weighing, columns, baselines, tails)


class LinearRecursion(RecursionSource):
    rollouts: LinearRollouts

    def __init__(
        self, start: Problem[Any, Any], estimator: LikelihoodRatio, batch: int, lagged: bool
    ) -> None:
        first = lq_recursion(start, estimator)
        super().__init__(estimator, batch, lagged)
        self.rollouts = LinearRollouts(first)
        self.steps, self.notes = batch * self.rollouts.mean_steps, first.notes
        self._baseline = None if first.baseline is None else first.baseline[None]
        is_given = first.critic is not None and estimator.option("critic") is not None
        self._critic = first.critic[None] if is_given else None  # type: ignore[index]

    def estimate(self, update: Update[LinearIterates]) -> Estimate:
        episodes = self.rollouts.draw(update.behaviour, update.request(self.batch))
        inputs = update.inputs(self._critic)
        coefficients, columns = episodes.coefficients(self.estimator.coefficients, inputs)
        weights = self.weights(update, episodes, coefficients, columns)
        return self.finished(update, episodes, [partial(episodes.sum_scores, pooled=weights)])


class ModelBasedRecursion(LinearRecursion):
    """The score is that of the transition, and the reward's own slope in the action is added."""

    def __init__(
        self, start: Problem[Any, Any], estimator: LikelihoodRatio, batch: int, lagged: bool
    ) -> None:
        super().__init__(start, estimator, batch, lagged)
        self._noise_score = np.linalg.solve(square_root(start.mdp.noise), start.mdp.B).T

    def estimate(self, update: Update[LinearIterates]) -> Estimate:
        policies, (n, m) = update.policies, self.rollouts.lq.B.shape
        episodes = self.rollouts.draw(policies, update.request(self.batch))
        coefficients, columns = episodes.coefficients(self.estimator.coefficients, update.inputs())
        table = self.baselines(policies)
        baselines = episodes.action_values(
            np.zeros((1, 1, n + 1, n + 1)) if table is None else table
        )
        weights = episodes.weigh(make_weighing(coefficients, 1 / self.batch), columns, baselines)
        discounts = episodes.weigh(discounting(1.0, coefficients.discount, 1 / self.batch), columns)

        def times_state(weights: Floats) -> Floats:
            products = episodes.sum_products(weights, episodes.points, policies.start.time_steps)
            return products[..., self.rollouts.state_rows]

        normals = times_state(weights)[..., :n, :]
        actions = times_state(discounts)[..., 2 * n : 2 * n + m, :]
        gradient = policies.loop.by_gain(self._noise_score @ normals - 2 * policies.lq.R @ actions)
        return self.finished(update, episodes, [lambda _: gradient])


class TabularRecursion(RecursionSource):
    rollouts: TabularRollouts

    def __init__(
        self, start: TabularProblem, estimator: LikelihoodRatio, batch: int, lagged: bool
    ) -> None:
        _ = start.policy.scale  # This refuses a policy that has no scores.
        self.first = first = estimator.on(start)
        super().__init__(estimator, batch, lagged)
        self.rollouts = TabularRollouts(first.drawing, _cut(first))
        self.steps = batch * self.rollouts.mean_steps

        # The values of an endless path are discounted as the recursion itself decays.
        self._path_model = None
        if start.mdp.average:
            self._path_model = start.mdp.replace(gamma=float(first.tables.decay))
        self._behaviour = None
        if first.behaviour:
            theta = first.behaviour.source.theta.reshape(1, -1)
            self._behaviour = TabularIterates(first.behaviour, 0.0, theta)
        has_values = estimator.option("critic") is not None
        has_values &= first.agent.given_action_values is None
        self._critic = first.agent.values[None] if has_values else None

        self._baseline = None if first.baseline is None else first.baseline[None]
        self._plain = self._as_plain()
        self._all_actions_only = not estimator.runs_user_code and first.all_actions_only
        if first.all_actions is not None:
            self.overhead = first.all_actions.size

    def _as_plain(self) -> PlainRecursion | None:
        """The usual case, which takes one pass over the steps."""
        first = self.first
        if self.estimator.runs_user_code or first.whole_return or first.tail is not None:
            return None
        step = EveryOutcome(first.agent, first.truncation, outcomes=np.zeros(1, np.intp))
        given = self.estimator.coefficients(step)
        has_critic = given.term is not step.reward
        is_plain = (
            (not has_critic or given.term is vars(step).get("td_error"))
            and given.first_term is given.term
            and given.first_decay is given.decay
            and given.all_actions is None
            and not any(map(np.ndim, (given.decay, given.discount, given.baseline_weight)))
            and given.baseline_weight == 1
        )
        if not is_plain:
            return None
        scale = first.scale / self.batch
        return PlainRecursion(has_critic, float(given.decay), float(given.discount), scale)

    def estimate(self, update: Update[TabularIterates]) -> Estimate:
        policies, first, request = update.policies, self.first, update.request(self.batch)
        if self._behaviour:
            update.behaviour = self._behaviour
        if first.tail is not None:
            return self._long_run_estimate(update, policies)
        if plain := self._plain:
            inputs, baselines = update.inputs(self._critic), self.baselines(policies)
            episodes, pooled = self.rollouts.draw_pooled(inputs, request, plain, baselines)
            gradient = policies.sum_scores(pooled)
        else:
            episodes = self.rollouts.draw(update.behaviour, request)
            gradient = self._gradient(update, episodes, NOTHING)
        return self.finished(update, episodes, [lambda _: gradient])

    def _long_run_estimate(
        self, update: Update[TabularIterates], policies: TabularIterates
    ) -> Estimate:
        """Paths begin in the limiting distribution. What it lacks has ended, and adds nothing."""
        limit = np.nan_to_num(np.maximum(policies.rho[:, 0], 0))
        mass = limit.sum(axis=1, keepdims=True)
        starts = np.where(mass > 0, limit / mass, policies.mdp.start)
        episodes = self.rollouts.draw(update.behaviour, update.request(self.batch), starts)
        tails = episodes.after_cuts(self._path_values(policies))
        gradient = mass * self._gradient(update, episodes, tails)
        return self.finished(update, episodes, [lambda _: gradient])

    def _path_values(self, policies: TabularIterates) -> Floats:
        assert self._path_model is not None
        return policies.values_on(self._path_model)

    def value_baseline(self, policies: Iterates) -> Floats:
        if self._path_model and isinstance(policies, TabularIterates):
            return self._path_values(policies)[:, None]
        return super().value_baseline(policies)

    def _gradient(
        self, update: Update[TabularIterates], episodes: TabularExperience, tails: Floats
    ) -> Floats:
        first, inputs = self.first, update.inputs(self._critic)
        inputs = dataclasses.replace(inputs, action_values=first.agent.given_action_values)
        coefficients, columns = episodes.coefficients(self.estimator.coefficients, inputs)
        if self.estimator.runs_user_code and not first.truncation:
            self._require_fading(episodes, coefficients, columns)
        scale = first.scale if first.tail is None else 1 / self.rollouts.truncation
        gradient = np.zeros(inputs.policies.thetas.shape)
        if not self._all_actions_only:
            weights = self.weights(update, episodes, coefficients, columns, scale, tails)
            gradient = inputs.policies.sum_scores(episodes.pooled(weights, inputs.policies))
        if coefficients.all_actions is not None:
            gradient += scale / self.batch * _all_actions(episodes, coefficients, columns, inputs)
        return gradient

    def _require_fading(
        self, episodes: TabularExperience, coefficients: Coefficients, columns: Integers
    ) -> None:
        """Episodes are cut where the first policy's coefficients have faded. Later ones may not."""
        truncation = self.rollouts.truncation
        last_steps = episodes.offsets[1:][np.diff(episodes.offsets) == truncation] - 1
        if not len(last_steps):
            return
        for key in ("discount", "decay"):
            sizes = np.abs(getattr(coefficients, key))
            if sizes.max() <= NOTICEABLE ** (1 / truncation):
                continue
            left = episodes.weigh(discounting(sizes, sizes), columns)[last_steps]
            if left.sum() > NOTICEABLE * (len(episodes.offsets) - 1):
                raise EstimatorError(
                    f"The {key} of {self.estimator.spec} has grown with the policy, so it no "
                    f"longer fades within the {truncation:,} steps of an episode. Set max_steps."
                )


def _all_actions(
    episodes: TabularExperience,
    coefficients: Coefficients,
    columns: Integers,
    inputs: StepInputs[TabularIterates],
) -> Floats:
    """Σₜ (the discounts before t) Σₐ ∇π(a|sₜ) all_actions(sₜ, a)."""
    table, time_steps = coefficients.all_actions, inputs.policies.start.time_steps
    assert table is not None
    discounts = episodes.weigh(discounting(1.0, coefficients.discount), columns)
    visits = episodes.by_state(discounts, max(table.shape[-3], time_steps))
    if time_steps == 1:
        dJ_dpi = (visits.mT[:, :, None] @ table.swapaxes(-3, -2)).swapaxes(1, 2)
    else:
        dJ_dpi = visits[..., None] * table
    return inputs.policies.pull_back(dJ_dpi)


def _cut(first: Recursion) -> int | None:
    """Coefficients that depend on the policy may come to fade more slowly than they do at first."""
    truncation, usual = first.sampled_steps, sampled_steps(first.truncation, first.mdp.gamma)
    return max(truncation, usual) if truncation and usual else None
