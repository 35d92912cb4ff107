"""Comparing measured numbers, and writing them in γ and λ."""

from functools import cache
from itertools import product
from typing import Any

import numpy as np
import scipy.sparse as sp

from tabpg.arrays import Flags, Floats, Integers
from tabpg.checks.formulas.rollout import ratio_or_zero

# Output in float64 can carry the error of float32 work inside.
TOLERANCE = 1e-5
_SUPERSCRIPTS = ("", "", "²", "³", "⁴", "⁵")


def differs(actual: Floats, expected: Floats, tolerance: float = TOLERANCE) -> Flags:
    """The entries that differ by more than rounding, which grows with the typical entry too."""
    sizes = np.maximum(abs(actual), abs(expected))
    typical = np.sqrt(np.vdot(sizes, sizes) / max(sizes.size, 1))
    return ~(abs(actual - expected) <= tolerance * (sizes + 2 * typical))


def agree(actual: Floats, expected: Floats, tolerance: float = TOLERANCE) -> bool:
    return not differs(actual, expected, tolerance).any()


def best_scale(actual: Floats, expected: Floats, tolerance: float = TOLERANCE) -> float:
    """The least-squares c in actual = c × expected. Within rounding of ±1, it is exactly that."""
    scale = float(ratio_or_zero(np.vdot(actual, expected), np.vdot(expected, expected)))
    return float(np.sign(scale)) if abs(abs(scale) - 1) <= 2 * tolerance else scale


def multiple(actual: Floats, expected: Floats, tolerance: float = TOLERANCE) -> float | None:
    """The constant c ≠ 0 for which actual = c × expected, if there is one."""
    scale = best_scale(actual, expected, tolerance)
    return scale if scale and agree(actual, scale * expected, tolerance) else None


class Blocks:
    """Least squares on one column at a time, with a coefficient of its own in each block."""

    def __init__(self, ids: Integers) -> None:
        self.ids = ids

    def slopes(self, rows: Floats, column: Floats) -> Floats:
        """For each entry of `rows`, which is (steps,) or (steps, k), its block's coefficient."""
        sizes = np.bincount(self.ids, column**2)
        if rows.ndim == 1:
            return ratio_or_zero(np.bincount(self.ids, rows * column), sizes)[self.ids]
        # Each step is a column with one entry, in its block's row.
        members = sp.csc_array((column, self.ids, np.arange(len(column) + 1)))
        return ratio_or_zero(members @ rows, sizes[:, None]).take(self.ids, axis=0)

    def without(self, rows: Floats, column: Floats) -> Floats:
        """What is left of `rows` after the fit."""
        return rows - (self.slopes(rows, column).T * column).T


def written(number: float, gamma: float, lam: float, tolerance: float = 1e-4) -> str:
    """A coefficient as a short product of γ, λ and their complements, or else in figures.

    >>> written(0.9 * 0.3, 0.9, 0.7), written(-0.63**2, 0.9, 0.7), written(0.123, 0.9, 0.7)
    ('γ(1−λ)', '−γ²λ²', '0.123')
    """
    sign, size = "−" if number < 0 else "", abs(number)
    if abs(size - round(size)) <= tolerance:
        return f"{sign}{round(size)}" if round(size) else "0"
    values, texts = _products(float(gamma), float(lam))
    close = abs(values - size) <= min(tolerance, 1e-3) * max(size, 0.05)
    text = texts[close.argmax()] if close.any() else f"{size:.4g}"
    return f"{sign}({text})" if sign and text[:2] in ("1−", "1+") else sign + text


def figure(number: Any) -> str:
    return f"{float(number) + 0.0:.4g}".replace("-", "−", int(number < 0))


def listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


@cache
def _products(gamma: float, lam: float) -> tuple[Floats, list[str]]:
    """Simplest first, and few enough that a chance match is unlikely."""
    brackets = {
        "": 1.0,
        "(1−λ)": 1 - lam,
        "(1+λ)": 1 + lam,
        "(1−γ)": 1 - gamma,
        "(1−γλ)": 1 - gamma * lam,
    }
    entries = []
    for twice, i, j, bracket in product((1, 2), range(6), range(6), brackets):
        if (twice == 2 or bracket not in ("", "(1−λ)")) and (i + j > 2 or (twice == 2 and bracket)):
            continue
        powers = "".join(f"{s}{_SUPERSCRIPTS[k]}" for s, k in (("γ", i), ("λ", j)) if k)
        text = ("2" if twice == 2 else "") + powers + (bracket if powers else bracket[1:-1])
        value = twice * gamma**i * lam**j * brackets[bracket]
        entries.append((i + j + twice + 1.5 * bool(bracket), text, value))
    entries.sort()
    return np.array([value for _, _, value in entries]), [text for _, text, _ in entries]
