"""Fresh, independent samples of an estimator, for the plots that show real draws."""

from collections.abc import Iterator
from itertools import count, islice
from threading import Event
from typing import Self

from tabpg.arrays import Floats
from tabpg.estimators.base import Estimator
from tabpg.estimators.problem import Problem
from tabpg.sampling.estimates import Sample
from tabpg.threads import map_in_order, thread_count
from tabpg.verbs.estimates import Sampler


class Resampler:
    """Each mean has a seed of its own, counting up from `seed`."""

    def __init__(self, problem: Problem, estimator: Estimator, seed: int = 0) -> None:
        self._sampler = Sampler(problem, estimator, variance=False)
        self._seeds = count(seed)

    @classmethod
    def after(cls, sample: Sample) -> Self:
        """More of the same, sharing no draws with `sample`."""
        return cls(sample.problem, sample.estimator, int(sample.seed) + 1)

    def means(self, batch: int, repeats: int) -> Iterator[Floats]:
        job, seeds = self._sampler.job, islice(self._seeds, repeats)
        # A sample of one chunk has no use for threads, so several are then drawn at once.
        together = job.threaded and job.per_call / 4 <= batch <= job.per_chunk

        def mean(seed: int, _: Event) -> Floats:
            return self._sampler.sample(batch, seed, None).mean

        return map_in_order(mean, seeds, thread_count() if together else 1)
