"""A batch is used only where it is seen to give each row what that row gets alone."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tabpg.policies.batching import batch_size, in_batches

THETAS = np.random.default_rng(0).normal(size=(8, 3))


def by_position(theta):
    return theta * (1 + 1e-15 * np.arange(theta.size).reshape(theta.shape))


def warns_of_a_batch(theta):
    if theta.ndim > 1:
        warnings.warn("There is no rule for a batch.", stacklevel=1)
    return theta


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (np.square, 8),
        (lambda theta: np.where(theta > 0, theta, -np.inf), 8),
        (lambda theta: theta - theta.max(), 1),
        (lambda theta: theta if theta[0] > 0 else -theta, 1),
        (by_position, 1),
        (warns_of_a_batch, 1),
    ],
)
def test_the_size_of_a_batch(function, size):
    assert batch_size(function, [THETAS]) == size


@pytest.mark.parametrize(("size", "shape"), [(1, (3,)), (4, (4, 3)), (16, (16, 3))])
def test_every_call_has_one_shape_and_no_lost_theta(size, shape):
    thetas, seen = THETAS.copy(), []
    thetas[2, 1] = np.inf

    def product(theta, other):
        seen.append((theta.shape, np.isfinite(theta).all()))
        return theta * other

    expected = THETAS * THETAS[::-1]
    expected[2] = np.nan
    assert_array_equal(in_batches(product, size, (3,), [thetas, THETAS[::-1]]), expected)
    assert set(seen) == {(shape, True)}
