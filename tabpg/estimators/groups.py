"""The estimators that compare several episodes from one start, as answers to one prompt."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple

from tabpg.arrays import amount, one_of, whole
from tabpg.errors import EstimatorError, TooLargeError
from tabpg.estimators import options
from tabpg.estimators.base import Estimator
from tabpg.estimators.likelihood_ratio import TotalReturn
from tabpg.estimators.problem import TabularProblem
from tabpg.estimators.recursion import Recursion
from tabpg.limits import MAX_GROUP


class Normalising(NamedTuple):
    """An episode's weight is scale · (G₀ − the group's mean), over any deviation and length."""

    group: int
    scale: float
    divisor: float  # Of the squared deviations: n or n − 1, and 0 for no deviation.
    epsilon: float
    own_length: bool
    group_length: bool


@dataclass(frozen=True, eq=False, repr=False)
class GroupEstimator(Estimator):
    """One estimate is the mean of (Σ ψ) · advantage over `group` episodes with the same start.

    `GRPO` describes the options.
    """

    leaves_one_out: ClassVar[bool] = False
    group: int = 8
    _: KW_ONLY
    deviation: str | None = None
    epsilon: float = 0.0
    length: str | None = None
    max_steps: int | None = None
    epochs: int = 1
    clip: float = 0.2
    kl: float = 0.0

    def __post_init__(self) -> None:
        self._store(
            group=episode_count(self.group, "group", 2),
            deviation=_switch(self.deviation, "deviation", ("population", "sample")),
            epsilon=amount(self.epsilon, "epsilon", EstimatorError),
            length=_switch(self.length, "length", ("own", "group")),
        )
        self._store(**options.surrogate_options(self.epochs, self.clip, self.kl))
        self._check_shared("max_steps")
        if self.epsilon and not self.deviation:
            raise EstimatorError(
                f"epsilon is added to a deviation, and {self.spec} divides by none. "
                "Drop epsilon, or set deviation=population."
            )

    @property
    def normalising(self) -> Normalising:
        n = self.group
        divisor = {None: 0, "population": n, "sample": n - 1}[self.deviation]
        # G₀ less the others' mean is n/(n − 1) times G₀ less the whole group's.
        scale = 1 / (n - self.leaves_one_out)
        return Normalising(
            group=n,
            scale=scale,
            divisor=float(divisor),
            epsilon=self.epsilon,
            own_length=self.length == "own",
            group_length=self.length == "group",
        )

    def member_recursion(self, problem: TabularProblem) -> Recursion:
        """(Σ ψ) G₀, which is one member's estimate before the group comes into it."""
        mdp = problem.mdp
        options.require_episodes(mdp, self.spec)
        if options.truncation_of(mdp.horizon, self.max_steps) is None:
            options.require_ending(problem.policy, self.spec)
        return TotalReturn(max_steps=self.max_steps).on(problem)


@dataclass(frozen=True, eq=False, repr=False)
class RLOO(GroupEstimator):
    """The advantage is G₀ less the mean of the group's other returns. It is unbiased.

    Args:
        group, deviation, epsilon, length, max_steps, epochs, clip, kl: As for `GRPO`, but by
            default it divides by nothing.

    >>> tabpg.moments(tabpg.token_tree(), None, tabpg.RLOO(group=4)).verdict
    'unbiased'
    """

    name, leaves_one_out = "rloo", True


@dataclass(frozen=True, eq=False, repr=False)
class DrGRPO(GroupEstimator):
    """The advantage is G₀ less the whole group's mean, which is (n − 1)/n times RLOO's.

    Args:
        group, deviation, epsilon, length, max_steps, epochs, clip, kl: As for `RLOO`.

    >>> found = tabpg.moments(tabpg.token_tree(), None, tabpg.DrGRPO(group=4))
    >>> np.allclose(found.mean, found.target * 3 / 4)
    True
    """

    name = "dr-grpo"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GRPO(GroupEstimator):
    """Dr. GRPO's advantage, over the group's standard deviation and the episode's own length.

    Args:
        group: How many episodes share a start state and make one estimate.
        deviation: Divide by the "population" or the "sample" deviation of the group's returns, or
            by neither if None. TRL and verl use the sample's.
        epsilon: It is added to the deviation.
        length: Divide by the episode's "own" number of steps, or by the mean of its "group", or by
            neither if None.
        max_steps: Cut episodes after this many steps.
        epochs, clip, kl: In `train`, each batch gets `epochs` steps with PPO's `clip`, and a charge
            of `kl` for straying from the first policy. They change nothing at the first step, which
            is what `moments` and `sample` show.

    >>> tabpg.moments(tabpg.token_tree(), None, tabpg.GRPO(group=4)).verdict
    'biased'
    """

    name = "grpo"
    deviation: str | None = "population"
    length: str | None = "own"


def episode_count(value: int, what: str, least: int) -> int:
    """The size of a group or a batch."""
    count = whole(value, what, least, EstimatorError)
    if count > MAX_GROUP:
        raise TooLargeError(f"{what} is {count:,}; the limit is {MAX_GROUP:,} episodes. Lower it.")
    return count


def _switch(value: object, what: str, words: tuple[str, ...]) -> str | None:
    """One of `words`, or None for off. True stands for the first word."""
    if value is None or isinstance(value, bool):
        return words[0] if value else None
    word = one_of(value, what, (*words, "none"), EstimatorError)
    return None if word == "none" else word
