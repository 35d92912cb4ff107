"""Running a network at many thetas, with the same bits for each whatever the others are.

A batched product's rounding depends on the batch's size. So every batch of one network has the same
size, and a short one is padded.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from tabpg.arrays import Floats

# A batch may take this many multiplications, which makes one padded theta about 3 times as slow.
_SPARE_MULTIPLICATIONS = 2**22
_BATCH_SIZES = (64, 32, 16, 8, 4)


def batch_size(function: Callable[..., Floats], examples: Sequence[Floats]) -> int:
    """As many thetas as the examples have, if a batch of them is seen to work, or else one."""
    try:
        with warnings.catch_warnings(action="error"):
            together = function(*examples)
            rotated = function(*(np.roll(stack, 1, axis=0) for stack in examples))
    except Exception:  # As when a module branches on a value.
        return 1
    alone = np.array([function(*row) for row in zip(*examples, strict=True)])
    scale = abs(alone[np.isfinite(alone)]).max(initial=0)
    is_right = np.allclose(together, alone, rtol=0, atol=1e-11 * scale)
    has_same_bits = np.array_equal(rotated, np.roll(together, 1, axis=0))
    return len(together) if is_right and has_same_bits else 1


def affordable_size(multiplications: int) -> int:
    """The largest batch worth padding to, given the multiplications that one theta takes."""
    return next((k for k in _BATCH_SIZES if k * multiplications <= _SPARE_MULTIPLICATIONS), 1)


def in_batches(
    function: Callable[..., Floats], size: int, shape: tuple[int, ...], stacks: Sequence[Floats]
) -> Floats:
    """`function` of each row of the stacks. A theta that is not finite gives NaN."""
    results = np.full((len(stacks[0]), *shape), np.nan)
    finite = np.flatnonzero(np.isfinite(stacks[0]).all(axis=1))
    for begin in range(0, len(finite), size):
        rows = finite[begin : begin + size]
        if size == 1:
            results[rows] = function(*(stack[rows[0]] for stack in stacks))
        else:
            padded = rows.take(np.arange(size), mode="clip")
            results[rows] = function(*(stack[padded] for stack in stacks))[: len(rows)]
    return results
