"""The public `rollout`."""

from tabpg.arrays import fraction, whole
from tabpg.episodes.batch import Batch
from tabpg.episodes.layouts import place
from tabpg.episodes.steps import Steps, batch_agent, batch_truncation
from tabpg.errors import EstimatorError, ModelError, TooLargeError
from tabpg.estimators import options
from tabpg.estimators.custom import DEFAULT_LAM, check_layout
from tabpg.estimators.options import Behaviour, Table
from tabpg.estimators.problem import TabularProblem
from tabpg.formats.loading import ModelLike, as_model
from tabpg.limits import MAX_MEAN_STEPS, within_memory
from tabpg.models.mdp import MDP
from tabpg.policies.base import Policy
from tabpg.policies.tabular import bind
from tabpg.sampling.stages.random import seed_key
from tabpg.sampling.stages.walk import Walker, draw_episodes, make_walker


@within_memory
def rollout(
    mdp: ModelLike,
    policy: Policy | None = None,
    n: int = 64,
    seed: int = 0,
    *,
    layout: str = "padded",
    time_major: bool = False,
    max_steps: int | None = None,
    critic: Table = None,
    lam: float = DEFAULT_LAM,
    group: int | None = None,
    behaviour: Behaviour = None,
) -> Batch:
    """The first `n` episodes that `sample` draws for this seed.

    They are cut at the horizon or `max_steps`, or else where γᵗ is negligible. As in the group
    estimators, those of a `group` are not cut for γᵗ.

    Args:
        mdp: A tabular model.
        policy: The policy π, or None for theta = 0. It draws the actions unless `behaviour` does.
        n: The number of episodes, even with a `group`.
        seed: The same seed gives the same episodes.
        layout, time_major, max_steps, critic, lam, group, behaviour: As for `Custom`.

    Returns:
        A `Batch`. In the default layout its arrays are (n, the longest episode's steps).

    >>> mdp, policy = tabpg.garnet(3, actions=2, horizon=5), tabpg.Softmax(np.eye(3, 2))
    >>> batch = tabpg.rollout(mdp, policy, n=4, behaviour="uniform")
    >>> batch.logp.shape, np.exp(batch.old_logp[0])
    ((4, 5), array([0.5, 0.5, 0.5, 0.5, 0.5]))
    """
    mdp = as_model(mdp)
    if not isinstance(mdp, MDP):
        raise ModelError("rollout needs a tabular model. On a linear-quadratic one, use sample().")
    problem = TabularProblem(mdp, bind(mdp, policy))
    n, key, lam = whole(n, "n"), seed_key(seed), fraction(lam, "lam", EstimatorError)
    check_layout(layout, time_major)
    critic = options.table_option(critic, "critic", ("exact",), "exact")
    max_steps = None if max_steps is None else whole(max_steps, "max_steps")
    size = 1 if group is None else whole(group, "group")
    if n % size:
        raise EstimatorError(
            f"n is {n}, which is not a whole number of groups of {size}. It counts episodes, so "
            "use a multiple of the group."
        )
    behaviour = options.behaviour_option(behaviour)
    drawing = options.behaviour_policy(problem.policy, behaviour) or problem.policy
    discounted = group is None and not mdp.average
    walker = make_walker(drawing, batch_truncation(drawing, max_steps, discounted, "rollout"))
    steps_of(walker, n)
    episodes = draw_episodes(walker, key, 0, n, size)
    steps = Steps(batch_agent(problem, critic, drawing), episodes, lam, size)
    return Batch.of(steps, place(episodes.offsets, layout, time_major))


def steps_of(walker: Walker, count: int) -> float:
    """About how many steps `count` episodes take. Refuses more than can be held at once."""
    steps = count * walker.mean_steps
    if steps > MAX_MEAN_STEPS:
        raise TooLargeError(
            f"{count:,} episodes would have about {steps:.3g} steps, and the limit for one batch "
            f"is {MAX_MEAN_STEPS:,}. Use fewer episodes, or set a horizon or max_steps."
        )
    return steps
