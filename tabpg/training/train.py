"""The public `train`: many seeds of a learning rule, each scored exactly."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tabpg.arrays import flag, whole
from tabpg.errors import PolicyError, TooLargeError
from tabpg.estimators.base import Estimator
from tabpg.exact.stacked import work_per_policy
from tabpg.formats.loading import ModelLike, as_model
from tabpg.limits import (
    MAX_STEPS_HELD,
    MAX_TOTAL_STEPS,
    require_memory,
    require_room,
    within_memory,
)
from tabpg.models.lq import LQ
from tabpg.models.mdp import MDP
from tabpg.sampling.stages.random import seed_key
from tabpg.threads import thread_count
from tabpg.training.config import (
    FIRST_CHANGE,
    USUAL_OPTIMIZER,
    USUAL_RATE,
    Schedule,
    Schedules,
    TrainConfig,
    as_schedule,
    chosen_rate,
    critic_maker,
    first_iterates,
)
from tabpg.training.gradients import SET_UP_WORK, RunByRun
from tabpg.training.loop import train_blocks
from tabpg.training.methods import Method, as_method
from tabpg.training.optimizers import (
    Optimizer,
    TrustRegion,
    as_optimizer,
    require_separate_runs,
    with_default_damping,
)
from tabpg.training.records import Records
from tabpg.training.result import Training
from tabpg.training.saved_policy import AnyPolicy
from tabpg.verbs.problems import problem_for

# Work is counted in steps. An update of a block has no more, so that its arrays stay in the cache,
# and a thread is worth its Python only with no less.
BLOCK_WORK, THREAD_WORK = 2**18, 2**15
# A user's function gets larger blocks, and so fewer calls.
USER_BLOCK_WORK = 2**23
# About how many operations of an exact evaluation take as long as a step.
OPERATIONS_PER_STEP = 128


@within_memory
def train(
    mdp: ModelLike,
    policy: AnyPolicy | None = None,
    estimator: Estimator | str | Callable[..., Any] | None = None,
    updates: int = 200,
    batch: int = 16,
    rate: Schedule | None = None,
    optimizer: Optimizer | str | None = None,
    seeds: int = 128,
    seed: int = 0,
    record_every: int = 1,
    *,
    threads: int | None = None,
    progress: Callable[[str, float], object] | None = None,
    entropy: Schedule = 0.0,
    barrier: Schedule = 0.0,
    lag: int = 0,
    critic_rate: float | None = None,
    state: object = None,
    expected: bool = False,
    moments: bool = False,
    thetas: bool = False,
    floor: float | None = None,
) -> Training:
    """Train `seeds` runs from one policy, and score each exactly.

    Args:
        mdp, policy: The model, and where every run starts. None is the model's default policy.
        estimator: Anything that `sample` takes, or "exact", "ppo" or "online-actor-critic". None is
            "reinforce", or "gpomdp" under average reward.
        updates, batch: Each update is made from the mean of `batch` estimates.
        rate, optimizer: The step size, and a spec or an `Optimizer`. With neither, Adam is used at
            a rate that suits the policy. With one, the other is 0.01 or "sgd".
        seeds, seed: Run i draws from the seed `seed + i` alone.
        record_every: Records are taken at the start, after this many updates, and at the end.
        threads, progress: The most threads, and a function of a label and the finished share.
        entropy: Adds the exact gradient of this bonus, as in `solve`, to each estimate.
        barrier: Adds the gradient of this multiple of the mean of log π over all actions.
            `rate`, `entropy` and `barrier` may each be a function of the update's index, or a list.
        lag: Episodes are drawn from the policy of this many updates ago.
        critic_rate: How far a critic="learned" moves towards each batch's λ-returns, if not 0.5.
        state: With it, your function takes (batch, state) and returns (weights, state). Each run
            starts from its own copy.
        expected: Follow the estimator's exact mean, with no noise.
        moments, thetas: Also record the estimator's exact bias and variance, or the parameters.
        floor: The least probability of a `Direct` policy, or the least std of a `Gaussian` one.

    >>> runs = tabpg.train(tabpg.load("softmax-bandit"), updates=50, seeds=4)
    >>> runs.J.shape, runs.optimizer, bool((runs.J[:, -1] > runs.J[:, 0]).all())
    ((4, 51), 'adam', True)
    """
    updates, every = whole(updates, "updates", least=0), whole(record_every, "record_every")
    batch, seeds, workers = whole(batch, "batch"), whole(seeds, "seeds"), thread_count(threads)
    seed_key(seed)
    moments, thetas = flag(moments, "moments"), flag(thetas, "thetas")
    mdp = as_model(mdp)
    start = problem_for(mdp, policy)
    if estimator is None:
        estimator = "gpomdp" if mdp.average else "reinforce"
    method = Method(
        start,
        as_method(estimator),
        batch=batch,
        updates=updates,
        lag=whole(lag, "lag", least=0),
        expected=flag(expected, "expected"),
        stateful=state is not None,
    )
    size = start.policy.size
    kept = (updates // every + 2) * (4 + size * thetas) + size
    require_room(seeds * kept, "The records", "Raise record_every, or use fewer seeds.")
    require_room(updates, "The schedules", "Make fewer updates.")

    entropies = as_schedule(entropy, "entropy", updates)
    barriers = as_schedule(barrier, "barrier", updates)
    first, notes = first_iterates(method, float(entropies.max()), float(barriers.max()), floor)
    source = method.source()
    if rate is None and optimizer is None:
        rate, optimizer = chosen_rate(first), "adam"
        notes.append(
            f"No rate or optimizer was given, so Adam was used at rate {rate:g}. Its first "
            f"step then changes log-probabilities by about {FIRST_CHANGE:g}."
        )
    rates = as_schedule(USUAL_RATE if rate is None else rate, "rate", updates)
    optimizer = as_optimizer(USUAL_OPTIMIZER if optimizer is None else optimizer)
    if isinstance(optimizer, TrustRegion) and isinstance(mdp, LQ) and not start.policy.stds:
        raise PolicyError(
            "trust-region bounds a KL divergence, which deterministic policies lack. Use natural, "
            "or Gaussian(gain, std)."
        )
    if optimizer.is_foreign:
        require_separate_runs(optimizer, first)

    config = TrainConfig(
        method=method,
        start=first,
        source=source,
        optimizer=with_default_damping(optimizer, method.noiseless),
        schedules=Schedules(rates, entropies, barriers),
        record_every=min(every, max(updates, 1)),
        seed=int(seed),
        new_critic=critic_maker(method, critic_rate),
        state=state,
        keeps_thetas=thetas,
        keeps_moments=moments,
        moments_of=method.one_run("moments") if moments and not method.is_exact else None,
    )
    records = Records(config, seeds)
    blocks, workers = _share_out(config, records.runs, workers)
    # Each run under way keeps its recent policies: their parameters, probabilities and values.
    lagging = workers * len(blocks[-1]) * min(method.lag, updates)
    require_memory(lagging * 3 * 8 * size, "The lagging policies", "Lower lag.")
    train_blocks(records, blocks, workers, partial(progress or _ignore, method.name))
    return records.training(optimizer.spec, notes)


def _ignore(label: str, share: float) -> None:
    pass


def _share_out(config: TrainConfig, runs: int, threads: int) -> tuple[list[range], int]:
    """Blocks of runs, and the threads that are worth having. No result depends on either."""
    method, source = config.method, config.source
    mdp, policy, run_by_run = method.start.mdp, method.start.policy, isinstance(source, RunByRun)
    if source.steps > MAX_STEPS_HELD and not run_by_run:
        raise TooLargeError(
            f"{method.name} holds its batch, and {source.steps:.2g} steps are too many. "
            "Lower batch, or set max_steps."
        )
    work = source.steps + source.overhead + policy.size
    if isinstance(mdp, MDP):
        work += policy.probabilities.size + work_per_policy(mdp) / OPERATIONS_PER_STEP
    else:
        work += (mdp.horizon or 1) * policy.size + source.steps * (mdp.state_size - 1)
    if (total := runs * config.updates * work) > MAX_TOTAL_STEPS:
        raise TooLargeError(
            f"This would take as long as {total:.2g} steps, and the limit is "
            f"{MAX_TOTAL_STEPS:.0e}. Lower updates, batch or seeds."
        )
    if config.moments_of:
        work += SET_UP_WORK

    # Users' code may not be safe on threads, and work that is mostly Python gains nothing by them.
    users_function = method.estimator.runs_user_code
    is_safe = getattr(policy.source, "is_thread_safe", True) and not config.optimizer.is_foreign
    mostly_python = (run_by_run and source.steps < SET_UP_WORK) or config.moments_of is not None
    if users_function or mostly_python or not is_safe:
        threads = 1
    threads = max(min(threads, runs, int(runs * work / THREAD_WORK)), 1)
    most = USER_BLOCK_WORK if users_function and not mostly_python else BLOCK_WORK
    count = min(math.ceil(runs * work / threads / most) * threads, runs)
    return [range(runs * i // count, runs * (i + 1) // count) for i in range(count)], threads
