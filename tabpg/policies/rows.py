"""Compiled operations on (layers, observations, A) tables, a row at a time."""

import numpy as np

from tabpg.arrays import Flags, Floats, Integers
from tabpg.jit import kernel


@kernel(_nrt=False)
def softmax_rows(logits: Floats, offered: Flags, out: Floats) -> bool:
    """Probabilities over the offered actions, or zeros if none is. False if a logit overflowed."""
    layers, n_rows, n_actions = logits.shape
    check = 0.0
    for layer in range(layers):
        for row in range(n_rows):
            peak, total = -np.inf, 0.0
            for a in range(n_actions):
                check += 0 * logits[layer, row, a]
                if offered[row, a] and logits[layer, row, a] > peak:
                    peak = logits[layer, row, a]
            for a in range(n_actions):
                weight = np.exp(logits[layer, row, a] - peak) if offered[row, a] else 0.0
                out[layer, row, a] = weight
                total += weight
            for a in range(n_actions if total > 0 else 0):
                out[layer, row, a] /= total
    return check == 0


@kernel(_nrt=False)
def pull_rows(pi: Floats, slope: Floats, centre: Floats, worth: Floats, out: Floats) -> None:
    """Σₐ worth(a) slope(a) (eₐ − centre) in each row. `worth` may stack several tables.

    A constant in a row changes nothing, so the likeliest action's worth is taken off first. That
    keeps the digits of a gradient that is tiny because the policy is nearly certain.
    """
    count, n_rows, n_actions = worth.shape
    for table in range(count):
        layer = table % len(pi)
        for row in range(n_rows):
            peak, level, total = -1.0, 0.0, 0.0
            for a in range(n_actions):
                p, value = pi[layer, row, a], worth[table, row, a]
                level = value if p > peak else level
                peak = p if p > peak else peak
            for a in range(n_actions):
                out[table, row, a] = slope[layer, row, a] * (worth[table, row, a] - level)
                total += out[table, row, a]
            for a in range(n_actions):
                out[table, row, a] -= centre[layer, row, a] * total


@kernel
def kron_identity(gram: Floats, n_actions: int) -> tuple[Floats, Integers, Integers]:
    """The CSR arrays of gram ⊗ I. SciPy's `kron` takes ten times as long as a solve."""
    count, filled = n_actions * np.count_nonzero(gram), 0
    values, columns = np.empty(count), np.empty(count, np.int32)
    starts = np.zeros(len(gram) * n_actions + 1, np.int64)
    for row in range(len(gram)):
        for a in range(n_actions):
            for other in range(len(gram)):
                if gram[row, other]:
                    values[filled], columns[filled] = gram[row, other], other * n_actions + a
                    filled += 1
            starts[row * n_actions + a + 1] = filled
    return values, columns, starts
