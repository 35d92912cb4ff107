"""Walker's alias method: one draw and one lookup choose among any number of outcomes.

A table has a slot per outcome. A slot's high 36 bits are the chance of keeping that outcome, and
its low 28 bits are its index XOR that of the outcome taken otherwise. A row is one distribution.
"""

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from tabpg.arrays import Floats, Integers
from tabpg.jit import kernel

Words = NDArray[np.uint64]
MAX_SLOTS = 2**28
_HALF, _LOW = uint64(32), uint64(2**32 - 1)
_INDEX_BITS, _CHANCE_BITS, _CHANCES = uint64(28), uint64(36), 2.0**36


@kernel
def row_word(first: int, width: int) -> uint64:
    """Where a row lies, in one word. No row is 0, which can therefore mean "none"."""
    return uint64(first) | (uint64(width) << _HALF)


@kernel
def aim(row: uint64, bits: uint64) -> tuple[uint64, uint64]:
    """The slot of `row` on which 64 random bits land, and a fraction with which to `settle` it.

    They are the top and the bottom of the 128-bit product bits × width.
    """
    width = row >> _HALF
    lower = (bits & _LOW) * width
    upper = (bits >> _HALF) * width + (lower >> _HALF)
    return (row & _LOW) + (upper >> _HALF), ((upper << _HALF) | (lower & _LOW)) >> _INDEX_BITS


@kernel
def settle(entry: uint64, slot: uint64, fraction: uint64) -> uint64:
    """The outcome: the slot's own or its alias. One with a chance of 0 is never kept."""
    # The top bits of a negative difference are a mask. An `if` here is compiled to a branch.
    return slot ^ (entry & (((entry >> _INDEX_BITS) + ~fraction) >> _CHANCE_BITS))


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
            slots[slot], poor[n_poor], rich[n_rich] = 0, slot, slot
            n_poor += uint64(mass[slot] < 1)
            n_rich += uint64(mass[slot] >= 1)
        while n_poor and n_rich:
            taker, giver = poor[n_poor - one], rich[n_rich - one]
            chance = uint64(np.int64(min(mass[taker] * _CHANCES + 0.5, _CHANCES - 1)))
            slots[taker] = (chance << _INDEX_BITS) | (taker ^ giver)
            mass[giver] -= 1 - mass[taker]
            # A giver that has become poor takes the taker's place, without a branch to mispredict.
            spent = uint64(mass[giver] < 1)
            poor[n_poor - one] = giver
            n_poor, n_rich = n_poor - one + spent, n_rich - spent
