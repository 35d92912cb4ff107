"""Fresh, independent samples of an estimator, for the plots that show real draws."""

from collections.abc import Iterator
from itertools import count

from tabpg.arrays import Floats
from tabpg.sampling.estimates import Run, Sample
from tabpg.sampling.routing import job_for


class Resampler:
    """Each mean has a seed of its own, which follows from the first sample's."""

    def __init__(self, sample: Sample) -> None:
        setting, estimator = sample.setting, sample.estimator
        self._run = Run(setting, estimator, job_for(setting, estimator, False), False)
        self._seeds = (seed % 2**63 for seed in count(int(sample.seed) + 1))

    def means(self, batch: int, repeats: int) -> Iterator[Floats]:
        for _ in range(repeats):
            yield self._run.sample(batch, next(self._seeds), None).mean
