import pytest
from numpy.testing import assert_array_equal

import tabpg
from tabpg.report.plots.resampling import Resampler


@pytest.mark.parametrize("batch", [3, 4000])
def test_each_mean_has_the_next_seed(batch):
    first = tabpg.sample("short-corridor", None, "reinforce", n=10, seed=5)
    resampler = Resampler.after(first)
    means = [*resampler.means(batch, 6), *resampler.means(batch, 2)]
    for seed, mean in zip(range(6, 14), means, strict=True):
        alone = tabpg.sample("short-corridor", None, "reinforce", batch, seed=seed, variance=False)
        assert_array_equal(mean, alone.mean)
