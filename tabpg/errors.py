"""The errors that tabpg raises. Each message names the place, the value and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class TabpgError(ValueError):
    """Bad input, or work that cannot be done. The command line prints it as one line."""


class ModelError(TabpgError):
    """A model, or the file that holds it, is not valid."""


class PolicyError(TabpgError):
    """A policy is not valid, or does not fit the model."""


class EstimatorError(TabpgError):
    """An estimator is not valid, or does not exist for this model and policy."""


class NeverEndsError(TabpgError):
    """A quantity needs episodes to end, and some never do."""


class TooLargeError(TabpgError):
    """The work would not finish, or would not fit in memory."""


class ConvergenceError(TabpgError):
    """A computation could not be verified to the accuracy that tabpg promises."""


def suggest(word: str, known: Iterable[str], most: int = 12) -> str:
    """A sentence that offers the nearest valid word or, failing that, lists the valid ones."""
    known = list(known)
    if close := get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from {', '.join(known[:most])}{', ...' if len(known) > most else '.'}"
