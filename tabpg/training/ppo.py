"""Several steps up a clipped surrogate of each batch: PPO, and the group estimators."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy import uint64

from tabpg.arrays import Floats, Integers, flag, fraction, whole
from tabpg.episodes.group_weights import group_weights
from tabpg.errors import EstimatorError
from tabpg.estimators import options
from tabpg.estimators.base import Estimator
from tabpg.estimators.groups import GroupEstimator
from tabpg.estimators.likelihood_ratio import GAE
from tabpg.estimators.problem import Problem, TabularProblem
from tabpg.jit import kernel
from tabpg.lq.estimators import lq_recursion
from tabpg.sampling.stages.alias import Words
from tabpg.sampling.stages.random import child_key, draw
from tabpg.training.critics import td_lambda
from tabpg.training.gradients import EpisodeSource, Estimate, Gradient, Update
from tabpg.training.iterates import Experience, Iterates, Rollouts
from tabpg.training.linear import LinearRollouts
from tabpg.training.tabular.experience import TabularRollouts

# Under average reward nothing ends, so a batch is made of paths of this many steps.
PATH_STEPS = 100
MAX_MINIBATCHES = 1000
CRITIC_RATE = 0.5
WHITENING_EPSILON = 1e-8
# Episodes take a key's children from 0 up, and shuffles take those of this one.
_SHUFFLE_STREAM = 2**63 - 1

Sharing = Callable[[Floats], Floats]
"""Multiplies a number for each step by that step's share of the surrogate."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Learner(Estimator):
    """What `PPO` and `OnlineActorCritic` share: advantages by GAE, under any objective."""

    lam: float = 0.95
    critic_rate: float = CRITIC_RATE
    discount_states: bool = True
    max_steps: int | None = None

    def __post_init__(self) -> None:
        self._check_shared("lam", "discount_states", "max_steps")
        self._store(critic_rate=fraction(self.critic_rate, "critic_rate", EstimatorError))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OnlineActorCritic(Learner):
    """Σ γᵗ ψ δ, with a critic that starts at 0 and learns by TD(λ) from the same episodes.

    It takes `lam`, `critic_rate`, `discount_states` and `max_steps`, as `PPO` does.

    >>> method = tabpg.OnlineActorCritic(critic_rate=0.2)
    >>> tabpg.train(tabpg.load("short-corridor"), None, method, updates=2, seeds=3).critic.shape
    (3, 4)
    """

    name = "online-actor-critic"
    critic: ClassVar[str] = "learned"
    lam: float = 0.0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PPO(Learner):
    """Steps up the clipped surrogate of each batch, after Schulman et al. (2017).

    Args:
        lam, discount_states, max_steps: As for `GAE`, which gives the advantages.
        critic: "exact" or "learned". One that learns moves `critic_rate` of the way to each
            batch's λ-returns.
        clip: A step stops counting once its ratio has moved this far from 1 in its own favour.
        epochs, minibatches: In each epoch the batch's steps are shuffled and cut into minibatches,
            and the optimiser takes a step for each.
        whiten: Give each minibatch's advantages a mean of 0 and a sample deviation of 1.
        kl, kl_to: Each step is charged `kl` · (r − 1 − log r), where r is the probability under a
            reference policy over that under the present one. The reference is the policy at the
            "start" of training, or the "old" one that drew the batch.

    >>> method = tabpg.PPO(minibatches=4, whiten=True, critic="learned")
    >>> runs = tabpg.train(tabpg.load("short-corridor"), None, method, updates=2, seeds=3)
    >>> runs.name
    'ppo:critic=learned,minibatches=4,whiten=true'
    """

    name = "ppo"
    clip: float = 0.2
    epochs: int = 4
    critic: str = "exact"
    minibatches: int = 1
    whiten: bool = False
    kl: float = 0.0
    kl_to: str = "start"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(**options.surrogate_options(self.epochs, self.clip, self.kl))
        self._store(minibatches=whole(self.minibatches, "minibatches", error=EstimatorError))
        self._store(whiten=flag(self.whiten, "whiten", EstimatorError))
        if self.minibatches > MAX_MINIBATCHES:
            raise EstimatorError(
                f"minibatches is {self.minibatches:,}; the limit is {MAX_MINIBATCHES:,}. Lower it."
            )
        if not isinstance(self.critic, str) or self.critic not in ("exact", "learned"):
            raise EstimatorError(f"ppo's critic is {self.critic!r}; it must be exact or learned.")
        if not isinstance(self.kl_to, str) or self.kl_to not in ("start", "old"):
            raise EstimatorError(f"kl_to is {self.kl_to!r}; it must be start or old.")
        if self.critic == "exact" and self.critic_rate != CRITIC_RATE:
            raise EstimatorError("critic_rate is for a critic that learns. Add critic=learned.")


class PPOConfig(NamedTuple):
    """How a batch is climbed. The defaults make one plain step."""

    epochs: int = 1
    clip: float = np.inf
    minibatches: int = 1
    whiten: bool = False
    kl: float = 0.0
    kl_to: str = "start"

    @classmethod
    def of(cls, method: Estimator) -> "PPOConfig":
        return cls(**{key: getattr(method, key) for key in cls._fields if hasattr(method, key)})


class SurrogateSource(EpisodeSource):
    """Step i of a batch adds its share of min(ratio · A, clip(ratio) · A) to the surrogate."""

    def __init__(
        self, start: Problem[Any, Any], method: Estimator, rollouts: Rollouts[Any], count: int
    ) -> None:
        self.surrogate, self.rollouts, self.count = PPOConfig.of(method), rollouts, count
        self.steps = count * rollouts.mean_steps
        if self.surrogate.minibatches > 1:
            self.overhead = self.steps * self.surrogate.epochs * self.surrogate.minibatches
        else:
            self.overhead = start.policy.size * self.surrogate.epochs
        self._first_theta = start.policy.source.theta.ravel()

    def is_one_plain_step(self, update: Update[Any]) -> bool:
        """Whether every ratio is 1, so that the surrogate's gradient is the estimator's own."""
        surrogate = self.surrogate
        return surrogate.epochs == surrogate.minibatches == 1 and not (
            surrogate.kl or update.lagged
        )

    def climb(
        self, update: Update[Any], episodes: Experience[Any], advantages: Floats, shared: Sharing
    ) -> Iterable[Gradient]:
        surrogate, drawn = self.surrogate, update.behaviour
        reference = drawn
        if surrogate.kl and surrogate.kl_to == "start":
            reference = drawn.at(np.tile(self._first_theta, (len(update.keys), 1)))

        def gradient_of(advantages: Floats, counts: Floats | None = None) -> Gradient:
            """`counts` is how often each step counts, if not once."""
            weights, charges = shared(advantages if counts is None else counts * advantages), None
            gains, losses = episodes.pooled_by_sign(weights, drawn)
            if surrogate.kl:
                shares = shared(np.ones(len(weights)) if counts is None else counts)
                charges = surrogate.kl * episodes.pooled(shares, drawn)
            return partial(gradient, gains, losses, charges)

        def gradient(
            gains: Floats, losses: Floats, charges: Floats | None, now: Iterates
        ) -> Floats:
            weights = episodes.ratios(now, drawn)
            _clip(weights.ravel(), gains.ravel(), losses.ravel(), surrogate.clip)
            if charges is not None:
                weights += charges * (episodes.ratios(reference, now) - 1)
            return episodes.sum_scores(now, weights)

        def minibatch_gradients() -> Iterator[Gradient]:
            for epoch in range(surrogate.epochs):
                shuffle = update.index * surrogate.epochs + epoch
                parts = _deal(update.keys, shuffle, episodes.run_offsets, surrogate.minibatches)
                for part in range(surrogate.minibatches):
                    taken = 1.0 * (parts == part)
                    own = _whitened(episodes, advantages, taken) if surrogate.whiten else advantages
                    yield gradient_of(own, surrogate.minibatches * taken)

        if surrogate.minibatches > 1:
            return minibatch_gradients()
        if surrogate.whiten:
            advantages = _whitened(episodes, advantages, np.ones(len(advantages)))
        if self.is_one_plain_step(update):
            return [partial(episodes.sum_scores, pooled=episodes.pooled(shared(advantages), drawn))]
        return [gradient_of(advantages)] * surrogate.epochs


class LearnerSource(SurrogateSource):
    def __init__(self, start: Problem[Any, Any], method: Learner, batch: int) -> None:
        rollouts = gae_rollouts(start, method.max_steps, method.discount_states)
        super().__init__(start, method, rollouts, batch)
        self.lam, self.average = method.lam, getattr(start.mdp, "average", False)
        self.discount = start.mdp.gamma if method.discount_states and not self.average else 1.0
        steps = (method.max_steps or PATH_STEPS) if self.average else 1
        self.scale = 1 / (batch * steps)

    def estimate(self, update: Update[Any]) -> Estimate:
        episodes = self.rollouts.draw(update.behaviour, update.request(self.count))
        gain = None
        if self.average:
            gain = update.critic.gain if update.critic else update.policies.J
        advantages = td_lambda(episodes, update.inputs(), self.lam, gain)
        shared = partial(episodes.discounted, discount=self.discount, scale=self.scale)
        gradients = self.climb(update, episodes, advantages, shared)
        return self.finished(update, episodes, gradients, None if update.lagged else advantages)


class GroupSource(SurrogateSource):
    rollouts: TabularRollouts

    def __init__(self, start: TabularProblem, method: GroupEstimator, batch: int) -> None:
        _ = start.policy.scale  # This refuses a policy that has no scores.
        rollouts = TabularRollouts(start.policy, method.member_recursion(start).truncation)
        super().__init__(start, method, rollouts, batch * method.group)
        self.how = method.normalising

    def estimate(self, update: Update[Any]) -> Estimate:
        how = self.how
        episodes = self.rollouts.draw(update.behaviour, update.request(self.count, how.group))
        lengths = np.diff(episodes.offsets)
        returns, sizes = episodes.returns()
        weights = group_weights(how, returns, sizes, lengths) * how.group / self.count
        if self.is_one_plain_step(update):
            pooled = episodes.pooled_episodes(weights, update.policies)
            return self.finished(update, episodes, [partial(episodes.sum_scores, pooled=pooled)])
        divisors = np.maximum(lengths, 1) if how.own_length else np.ones(len(lengths))
        if how.group_length:
            totals = np.maximum(lengths.reshape(-1, how.group).sum(axis=1), 1)
            divisors = np.repeat(totals / how.group, how.group)
        shares = 1 / (self.count * divisors)
        advantages = np.repeat(weights / shares, lengths)
        gradients = self.climb(
            update, episodes, advantages, partial(np.multiply, np.repeat(shares, lengths))
        )
        return self.finished(update, episodes, gradients)


def gae_rollouts(
    start: Problem[Any, Any], max_steps: int | None, discount_states: bool = True
) -> Rollouts[Any]:
    """Episodes as long as GAE's, or under average reward paths of a fixed length."""
    mdp, gae = start.mdp, GAE(max_steps=max_steps, discount_states=discount_states)
    if not isinstance(start, TabularProblem):
        return LinearRollouts(lq_recursion(start, gae))
    _ = start.policy.scale  # This refuses a policy that has no scores.
    truncation = (max_steps or PATH_STEPS) if mdp.average else gae.on(start).sampled_steps
    return TabularRollouts(start.policy, truncation)


def _whitened(episodes: Experience[Any], advantages: Floats, taken: Floats) -> Floats:
    """Standardised over the steps that are `taken`, in each run. A lone step is left as it is."""
    counts, run = episodes.sum_by_run(taken), episodes.run
    centred = advantages - (episodes.sum_by_run(taken * advantages) / np.maximum(counts, 1))[run]
    deviations = np.sqrt(episodes.sum_by_run(taken * centred**2) / np.maximum(counts - 1, 1))
    return np.where((counts > 1)[run], centred / (deviations + WHITENING_EPSILON)[run], advantages)


@kernel(_nrt=False)
def _clip(ratios: Floats, gains: Floats, losses: Floats, clip: float) -> None:
    """Multiply each ratio by the weights that still count."""
    for i, ratio in enumerate(ratios):
        ratios[i] *= gains[i] * (ratio <= 1 + clip) + losses[i] * (ratio >= 1 - clip)


@kernel
def _deal(keys: Words, shuffle: int, offsets: Integers, minibatches: int) -> Integers:
    """Each step's minibatch. A run's steps are dealt out evenly, in an order that is random."""
    parts = np.empty(offsets[-1], np.int64)
    for run in range(len(keys)):
        key = child_key(child_key(keys[run], _SHUFFLE_STREAM), shuffle)
        own = parts[offsets[run] : offsets[run + 1]]
        for step in range(len(own)):
            other = draw(key, step) % uint64(step + 1)
            own[step] = own[other]
            own[other] = step % minibatches
    return parts
