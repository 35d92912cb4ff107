"""The one place where users' numbers become arrays and scalars of a known type.

Numba compiles again for each dtype, layout and writability, so everything that is stored on a
model or a policy is contiguous and read-only.
"""

import math
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tabpg.errors import TabpgError, TooLargeError, suggest
from tabpg.limits import require_memory

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]
CACHE_LINE = 64


def frozen(array: Any, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """A contiguous, read-only view. It copies only if it must, so pass arrays that you own."""
    view = np.asarray(array, dtype, order="C")
    if view.flags.writeable:
        view = view.view()
        view.setflags(write=False)
    return view


def all_finite(array: Floats) -> bool:
    """On a small array, counting takes half as long as `all` does."""
    return bool(np.count_nonzero(np.isfinite(array)) == array.size)


def finite_or_zero(array: Floats) -> Floats:
    """With 0 for whatever is not finite. It copies only if there is any."""
    return array if all_finite(array) else np.where(np.isfinite(array), array, 0.0)


def aligned(*shape: int) -> Floats:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    room = np.zeros(size + CACHE_LINE // 8)
    return room[-room.ctypes.data % CACHE_LINE // 8 :][:size].reshape(shape)


def keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it reuses the memory of smaller arrays.

    Otherwise each of a batch's arrays is mapped afresh, which takes as long as all the rest.
    """
    np.empty(31 * 2**20, np.uint8)


def floats(
    value: Any, what: str, error: type[TabpgError] = TabpgError, finite: bool = True
) -> Floats:
    """A private, read-only copy of a user's array; `what` names it in the error."""
    try:
        if np.iscomplexobj(value):
            raise TypeError("it holds complex numbers")
        given = np.asarray(value)
        require_memory(8 * given.size, what, "Use a smaller array.")
        array = frozen(given.astype(np.float64, order="C"))
    except TooLargeError:
        raise
    except (TypeError, ValueError, OverflowError, RuntimeError) as cause:
        raise error(f"{what} must be a rectangular array of real numbers: {cause}") from None
    if finite and not all_finite(array):
        place = np.argwhere(~np.isfinite(array))[0].tolist()
        raise error(f"{what}{place or ''} is {array[tuple(place)]}; it must be a finite number.")
    return array


def whole(value: Any, what: str, least: int = 1, error: type[TabpgError] = TabpgError) -> int:
    """A count. 1e6 is accepted, as people write it that way."""
    number: Any = value
    if not _is_real(value) or not least <= number < 2**63 or number != int(number):
        raise error(f"{what} is {value!r}; it must be a whole number of at least {least}.")
    return int(number)


def fraction(value: Any, what: str, error: type[TabpgError] = TabpgError) -> float:
    """A number from 0 to 1, both included."""
    if not _is_real(value) or not 0 <= value <= 1:
        raise error(f"{what} is {value!r}; it must be a number from 0 to 1.")
    return float(value)


def amount(value: Any, what: str, error: type[TabpgError] = TabpgError) -> float:
    """One finite number that is not negative."""
    if isinstance(value, bool | str | None) or floats(value, what, error).ndim or value < 0:
        raise error(f"{what} is {value!r}; it must be a number, 0 or more.")
    return float(value)


def flag(value: Any, what: str, error: type[TabpgError] = TabpgError) -> bool:
    """A switch. The text "false" would count as true, so only booleans pass."""
    if not isinstance(value, bool | np.bool_):
        raise error(f"{what} is {value!r}; it must be true or false.")
    return bool(value)


def one_of(
    value: object, what: str, known: Collection[str], error: type[TabpgError] = TabpgError
) -> str:
    """One of the `known` words."""
    if not isinstance(value, str) or value not in known:
        raise error(f"{what} is {value!r}. {suggest(str(value), known)}")
    return value


def _is_real(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
