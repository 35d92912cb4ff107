"""A user's function from a batch to a weight per step, as an estimator."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from tabpg.arrays import flag, one_of
from tabpg.errors import EstimatorError
from tabpg.estimators.base import Estimator
from tabpg.estimators.groups import episode_count
from tabpg.estimators.options import Behaviour, Table

if TYPE_CHECKING:
    from tabpg.episodes.batch import Batch

LAYOUTS = ("padded", "packed", "flat", "episode")
BACKENDS = ("numpy", "torch", "jax")
DEFAULT_LAM = 0.95


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Estimator):
    """Σ γᵗ ψ · function(batch), where tabpg supplies the policy's score ψ, the mask and γᵗ.

    Its exact moments list every episode, so they need short ones. `Trace` has them at any horizon.

    Args:
        function: From a `Batch` to a weight per step, shaped like `batch.rewards`. The batch's
            arrays are fresh in each call, so the function may edit them.
        layout: "padded" or "packed" give arrays of (rows, time), "flat" and "episode" of (steps,).
        time_major: Whether arrays are (time, rows).
        backend: "numpy", "torch" or "jax": the kind of array that the function gets.
        group: How many episodes in a row share a start state. One estimate is their mean.
        batch: How many episodes one call holds, if weights depend on the other episodes. It is a
            multiple of `group`, and one estimate is then the mean over a call.
        critic: The exact V of the policy if None. Otherwise a number, or an array (S,) or (H, S).
        lam: `batch.lam`, and the λ of `batch.advantages`.
        behaviour: The policy μ that draws the actions, "uniform", or None for π itself. Nothing is
            reweighted unless the function uses the ratio exp(batch.logp − batch.old_logp).
        max_steps: Cut episodes after this many steps.
        discount_states: False leaves γᵗ out, for weights that carry it or are meant to lack it.

    >>> def reweighted(batch):
    ...     return np.exp(batch.logp - batch.old_logp) * batch.rewards
    >>> bandit, policy = tabpg.garnet(1, actions=3, horizon=1), tabpg.Softmax([[0, 1, 2]])
    >>> tabpg.moments(bandit, policy, tabpg.Custom(reweighted, behaviour="uniform")).verdict
    'unbiased'
    """

    name, runs_user_code = "custom", True
    function: Callable[["Batch"], object]
    _: KW_ONLY
    layout: str = "padded"
    time_major: bool = False
    backend: str = "numpy"
    group: int | None = None
    batch: int | None = None
    critic: Table = None
    lam: float = DEFAULT_LAM
    behaviour: Behaviour = None
    max_steps: int | None = None
    discount_states: bool = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise EstimatorError(
                f"Custom was given a {type(self.function).__name__}. Give it a function from a "
                "batch to a weight per step."
            )
        check_layout(self.layout, self.time_major)
        one_of(self.backend, "backend", BACKENDS, EstimatorError)
        self._store(
            group=None if self.group is None else episode_count(self.group, "group", 1),
            batch=None if self.batch is None else episode_count(self.batch, "batch", 1),
        )
        self._check_shared("critic", "lam", "behaviour", "discount_states", "max_steps")
        if self.layout == "episode" and self.episodes > 1:
            raise EstimatorError(
                "A call in the episode layout holds one episode, so it can't hold a group or a "
                "batch. Use another layout."
            )
        if self.episodes % (self.group or 1):
            raise EstimatorError(
                f"batch is {self.batch}, which is not a whole number of groups of {self.group}. "
                "It counts episodes, so use a multiple of the group."
            )

    @property
    def episodes(self) -> int:
        """How many episodes make one estimate."""
        return self.batch or self.group or 1


def check_layout(layout: object, time_major: object = False) -> None:
    one_of(layout, "layout", LAYOUTS, EstimatorError)
    flag(time_major, "time_major", EstimatorError)
