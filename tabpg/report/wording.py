"""Numbers and names as a plot or a sentence gives them."""

from collections.abc import Iterable, Sequence

from tabpg.display import rounded

_SCALES = ((1e12, "trillion"), (1e9, "billion"), (1e6, "million"))


def readable(value: float) -> str:
    """Three digits, in the form that is quickest to read: 0.0452, 587,000 or 4.78 billion."""
    value = rounded(value) or 0.0
    if not 1e3 <= value < 1e15:
        return f"{value:.3g}"
    for scale, word in _SCALES:
        if value >= scale:
            return f"{value / scale:g} {word}"
    return f"{value:,.0f}"


def target_word(names: Iterable[str]) -> str:
    """What some estimators estimate, from their `target_name`s."""
    first, *others = set(names)
    return "target" if others else first.replace("_", " ")


def listed(names: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
