"""The public `moments` and `sample`."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain, islice
from typing import Any

import numpy as np

from tabpg.arrays import flag, frozen, whole
from tabpg.errors import EstimatorError, TooLargeError
from tabpg.estimators.base import Estimator
from tabpg.estimators.problem import Problem
from tabpg.estimators.specs import EstimatorLike, as_estimator
from tabpg.exact_moments.result import Moments
from tabpg.formats.loading import ModelLike
from tabpg.limits import MAX_TOTAL_STEPS, within_memory
from tabpg.models.lq import LQ
from tabpg.models.mdp import MDP
from tabpg.sampling.estimates import Progress, Sample
from tabpg.sampling.job import chunk_tallies
from tabpg.sampling.stages.accumulate import Tally
from tabpg.sampling.stages.random import seed_key
from tabpg.verbs.problems import AnyPolicy, problem_for
from tabpg.verbs.routing import exact_moments, job_for

# Chunks are merged shard by shard wherever they ran, so that an executor gives the same bits.
_CHUNKS_PER_SHARD = 128


def moments(
    mdp: ModelLike, policy: AnyPolicy = None, estimator: EstimatorLike = "reinforce"
) -> Moments:
    """The exact mean, bias and variance of one estimate, with no sampling.

    Args:
        mdp: A tabular or a linear-quadratic model, or anything that `load` takes.
        policy: Any policy for that kind of model. None is the model's default, such as theta = 0.
        estimator: A spec such as "gae:lam=0.9", an estimator, or a function of a `Batch`.

    Returns:
        A result whose `mean`, `bias` and `variance` have theta's shape. Its `covariance` is (d, d).

    Raises:
        NotExactError: The estimator can only be sampled on this model.

    >>> found = tabpg.moments(tabpg.load("short-corridor"), None, "reinforce:baseline=value")
    >>> found.verdict, found.mean.round(6), round(found.total_variance)
    ('unbiased', array([ 2., -2.]), 590)
    """
    return exact_moments(problem_for(mdp, policy), as_estimator(estimator))


def sample(
    mdp: ModelLike,
    policy: AnyPolicy = None,
    estimator: EstimatorLike = "reinforce",
    n: int = 100_000,
    seed: int = 0,
    threads: int | None = None,
    variance: bool = True,
    *,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Sample:
    """The mean, variance and standard error of `n` independent estimates.

    Args:
        mdp, policy, estimator: As for `moments`.
        n: The number of estimates. One of a group or a batch takes several episodes.
        seed: It gives the same bits on any number of threads, and on any executor.
        threads: How many to use, or None for every core.
        variance: False finds the mean alone, which is faster.
        executor: Shares the work among processes or machines.
        progress: Called with the number of estimates that have just been finished.

    Returns:
        A result whose `mean`, `stderr` and `variance`, that of one estimate, have theta's shape.

    >>> found = tabpg.sample(tabpg.load("short-corridor"), None, "gae", n=10_000)
    >>> bool((abs(found.mean - [2, -2]) < 4 * found.stderr).all())
    True
    """
    problem, estimator = problem_for(mdp, policy), as_estimator(estimator)
    n, variance = whole(n, "n"), flag(variance, "variance")
    return Sampler(problem, estimator, variance).sample(n, seed, threads, executor, progress)


class Sampler:
    """An estimator that is set up once on a problem, for any number of samples."""

    def __init__(
        self, problem: Problem[Any, Any], estimator: Estimator, variance: bool = True
    ) -> None:
        self.problem, self.estimator, self.variance = problem, estimator, variance
        self.job = job_for(problem, estimator, variance)

    @within_memory
    def sample(
        self,
        n: int,
        seed: int,
        threads: int | None,
        executor: Executor | None = None,
        progress: Progress | None = None,
    ) -> Sample:
        job, key = self.job, seed_key(seed)
        if n * job.steps > MAX_TOTAL_STEPS:
            raise TooLargeError(
                f"{n:,} estimates would take {n * job.steps:.2g} steps, and the limit is "
                f"{MAX_TOTAL_STEPS:.0e}. Lower n, or use moments(), which needs no sample."
            )
        if executor is None:
            chunks = chunk_tallies(job, key, range(n), self.variance, threads)
            shards = _merged(_reported(chunks, progress), _CHUNKS_PER_SHARD)
        else:
            shards = _reported(self._shards_on(executor, n, seed, threads), progress)
        with np.errstate(over="ignore", invalid="ignore"):
            tally = reduce(Tally.merge, shards)
        mean, spread = frozen(job.finish(tally.mean)), None
        if tally.deviations is not None and n > 1:
            spread = frozen(job.finish(tally.deviations / (n - 1)))
        if not np.isfinite(mean).all() or (spread is not None and not np.isfinite(spread).all()):
            raise EstimatorError(
                f"Some estimates of {self.estimator.spec} overflowed or were not numbers. "
                "Scale down the rewards, the features or the importance weights."
            )
        return Sample(self.problem, self.estimator, n, seed, tally.steps, mean, spread, job.notes)

    def _shards_on(
        self, executor: Executor, n: int, seed: int, threads: int | None
    ) -> Iterator[Tally]:
        size, problem = self.job.per_chunk * _CHUNKS_PER_SHARD, self.problem
        task = _Task(problem.mdp, problem.policy.source, self.estimator, self.variance)
        spans = [range(first, min(first + size, n)) for first in range(0, n, size)]
        return executor.map(partial(task.run, seed, threads), spans)


@dataclass(frozen=True, eq=False)
class _Task:
    """What another process needs in order to set up the same job, which can't be pickled."""

    mdp: MDP | LQ
    policy: AnyPolicy
    estimator: Estimator
    variance: bool

    def run(self, seed: int, threads: int | None, span: range) -> Tally:
        job = job_for(problem_for(self.mdp, self.policy), self.estimator, self.variance)
        return reduce(Tally.merge, chunk_tallies(job, seed_key(seed), span, self.variance, threads))


def _reported(tallies: Iterable[Tally], progress: Progress | None) -> Iterator[Tally]:
    for tally in tallies:
        if progress:
            progress(tally.n)
        yield tally


def _merged(tallies: Iterator[Tally], size: int) -> Iterator[Tally]:
    for first in tallies:
        yield reduce(Tally.merge, chain([first], islice(tallies, size - 1)))
