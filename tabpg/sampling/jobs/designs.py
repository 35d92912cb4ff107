"""Kernels that draw an estimate's perturbations, and turn their returns into slopes."""

import math

import numpy as np
from numpy import uint64

from tabpg.arrays import Floats, Integers
from tabpg.jit import YES, inner_kernel, kernel
from tabpg.linalg.least_squares import shortest_fit
from tabpg.sampling.stages.accumulate import Sums, add_rows
from tabpg.sampling.stages.alias import Words
from tabpg.sampling.stages.random import child_key, draw, uniform

# Of an estimate's child keys, the design takes the first and the episodes those that follow.
_DESIGN_STREAM = 0
_TOP_BIT = uint64(2**63)


@kernel
def episode_keys(key: uint64, first: int, count: int, episodes: int, common: bool) -> Words:
    keys = np.empty(count * episodes, uint64)
    for i in range(count):
        own = child_key(key, first + i)
        for k in range(episodes):
            keys[i * episodes + k] = child_key(own, _DESIGN_STREAM + 1 + (0 if common else k))
    return keys


@kernel
def random_signs(key: uint64, first: int, count: int, step: Floats) -> Floats:
    """±step, a row per estimate. One draw gives 64 signs."""
    size = len(step)
    # Only whole words vectorise, so a row spills into the next, which then overwrites it.
    words = np.empty(count * size + 64, uint64)
    for i in range(count):
        own = child_key(child_key(key, first + i), _DESIGN_STREAM)
        for index in range((size + 63) // 64):
            _spread_bits(draw(own, index), words, uint64(i * size + 64 * index))
        _take_signs(words, uint64(i * size), step.view(uint64))
    return words[: count * size].view(np.float64).reshape(count, size)


@inner_kernel()
def _spread_bits(bits: uint64, words: Words, at: uint64) -> None:
    for j in range(64):
        words[at + uint64(j)] = bits << uint64(j)


@inner_kernel()
def _take_signs(words: Words, at: uint64, sizes: Words) -> None:
    """A float's sign is its top bit."""
    for j in range(len(sizes)):
        words[at + uint64(j)] = (words[at + uint64(j)] & _TOP_BIT) | sizes[j]


@kernel
def signs_to_slopes(signs: Floats, returns: Floats, inverse_step: Floats) -> None:
    for i in range(len(signs)):
        half = (returns[2 * i] - returns[2 * i + 1]) / 2
        for j in range(len(inverse_step)):
            signs[i, j] = half * math.copysign(inverse_step[j], signs[i, j])


@kernel
def random_points(key: uint64, first: int, count: int, points: int, step: Floats) -> Floats:
    """(count, points, d), uniform within ±step."""
    size = len(step)
    shifts = np.empty((count, points, size))
    for i in range(count):
        own = child_key(child_key(key, first + i), _DESIGN_STREAM)
        for k in range(points):
            for j in range(size):
                shifts[i, k, j] = step[j] * (2 * uniform(draw(own, k * size + j)) - 1)
    return shifts


@kernel
def regress(shifts: Floats, returns: Floats, step: Floats) -> Floats:
    """Each estimate's slopes. The fit is in units of the step, which may differ greatly."""
    count, points, size = shifts.shape
    slopes, table = np.empty((count, size)), np.empty((size + 1, points))
    for i in range(count):
        for k in range(points):
            table[size, k] = returns[i * points + k] - returns[i * points]
            for j in range(size):
                table[j, k] = shifts[i, k, j] / step[j]
        shortest_fit(table, YES, slopes[i])
        for j in range(size):
            slopes[i, j] /= step[j]
    return slopes


@kernel
def random_patterns(key: uint64, first: int, count: int, rows: int, n_actions: int) -> Integers:
    """Two lines per estimate: a byte of signs for each row, padded to words, and its opposite."""
    words = np.empty((2 * count, (rows + 7) // 8), uint64)
    mask = uint64(2**n_actions - 1) * uint64(0x0101010101010101)
    for i in range(count):
        own = child_key(child_key(key, first + i), _DESIGN_STREAM)
        for j in range(words.shape[1]):
            bits = draw(own, j)
            words[2 * i, j], words[2 * i + 1, j] = bits & mask, ~bits & mask
    return words.view(np.uint8)


@kernel
def add_patterned(patterns: Integers, returns: Floats, inverse_step: Floats, sums: Sums) -> None:
    """Add each pair's estimate, a few at a time so that they stay in cache. Steps are (A, rows)."""
    count, rows = len(returns) // 2, inverse_step.shape[1]
    block = np.empty((max(2, 2048 // inverse_step.size), inverse_step.size))
    for first in range(0, count, len(block)):
        filled = min(len(block), count - first)
        for i in range(filled):
            plus = 2 * (first + i)
            half = (returns[plus] - returns[plus + 1]) / 2
            _write_slopes(patterns[plus, :rows], half, inverse_step, block[i])
        add_rows(sums, block[:filled])


@inner_kernel()
def _write_slopes(patterns: Integers, half: float, inverse_step: Floats, out: Floats) -> None:
    for action in range(len(inverse_step)):
        at, bit = uint64(action * len(patterns)), np.uint8(1 << action)
        for row in range(len(patterns)):
            signed = -half if patterns[row] & bit else half
            out[at + uint64(row)] = signed * inverse_step[action, row]
