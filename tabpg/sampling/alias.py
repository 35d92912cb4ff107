"""Walker's alias method: one draw and one lookup choose among any number of outcomes.

A table has a slot per outcome. A slot's high 36 bits are the chance of keeping that outcome, and
its low 28 bits are the index of the outcome taken otherwise. A row of slots is one distribution.
"""

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from tabpg.arrays import Floats, Integers
from tabpg.jit import kernel

Words = NDArray[np.uint64]
INDEX_BITS = uint64(28)
INDEX_MASK = uint64(2**28 - 1)
MAX_SLOTS = 2**28
_HALF, _LOW = uint64(32), uint64(2**32 - 1)
_CHANCES = 2.0**36


@kernel
def row_word(first: int, width: int) -> uint64:
    """Where a row lies, in one word. No row is 0, which can therefore mean "none"."""
    return uint64(first) | (uint64(width) << _HALF)


@kernel
def pick(slots: Words, base: uint64, row: uint64, bits: uint64) -> uint64:
    """The outcome that 64 random bits choose from `row` of the table that begins at `base`."""
    width = row >> _HALF
    # The top of the 128-bit product bits × width is the slot, and the bottom a fresh fraction.
    slot = (row & _LOW) + (((bits >> _HALF) * width + (((bits & _LOW) * width) >> _HALF)) >> _HALF)
    entry = slots[base + slot]
    return slot if ((bits * width) | INDEX_MASK) < entry else entry & INDEX_MASK


@kernel
def fill_slots(mass: Floats, bounds: Integers, slots: Words) -> None:
    """Row r lies from bounds[r] to bounds[r + 1], and its `mass` sums to 1. `mass` is used up."""
    widest = 0
    for row in range(len(bounds) - 1):
        widest = max(widest, bounds[row + 1] - bounds[row])
    poor, rich = np.empty(widest + 1, uint64), np.empty(widest + 1, uint64)
    one = uint64(1)
    for row in range(len(bounds) - 1):
        width = bounds[row + 1] - bounds[row]
        n_poor = n_rich = uint64(0)
        for index in range(bounds[row], bounds[row + 1]):
            slot = uint64(index)
            mass[slot] *= width
            slots[slot] = poor[n_poor] = rich[n_rich] = slot
            n_poor += uint64(mass[slot] < 1)
            n_rich += uint64(mass[slot] >= 1)
        while n_poor and n_rich:
            taker, giver = poor[n_poor - one], rich[n_rich - one]
            chance = uint64(np.int64(min(mass[taker] * _CHANCES + 0.5, _CHANCES - 1)))
            slots[taker] = (chance << INDEX_BITS) | giver
            mass[giver] -= 1 - mass[taker]
            # A giver that has become poor takes the taker's place, without a branch to mispredict.
            spent = uint64(mass[giver] < 1)
            poor[n_poor - one] = giver
            n_poor, n_rich = n_poor - one + spent, n_rich - spent
