"""The arguments that a function takes at each level of check."""

import inspect
from collections.abc import Callable
from typing import Any

from tabpg.errors import EstimatorError
from tabpg.estimators.base import function_name

ARGUMENTS = {
    "advantages": ("batch",),
    "loss": ("logits", "batch"),
    "gradient": ("theta", "batch"),
    "collector": ("make_env", "values", "gamma", "lam"),
}


def name_of(function: Any) -> str:
    if not callable(function):
        raise EstimatorError(f"The first argument is a {type(function).__name__}. Give a function.")
    return function_name(function)


def require_arguments(function: Callable[..., Any], level: str) -> None:
    """Refuse a function that can't be called as this level calls it."""
    try:
        # An adapter may bear the name and signature of the function that it wraps.
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:
        return
    try:
        signature.bind(*ARGUMENTS[level])
    except TypeError:
        raise EstimatorError(
            f"The function takes ({', '.join(signature.parameters)}). Wrap it in one that takes "
            f"({', '.join(ARGUMENTS[level])})."
        ) from None


def level_of(function: Callable[..., Any]) -> str:
    """The level that the function's required arguments suggest."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return "advantages"
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [p.name for p in parameters if p.kind in kinds and p.default is p.empty]
    if len(names) < 2:
        return "advantages"
    if len(names) == 2:
        return "gradient" if names[0] in ("theta", "params") else "loss"
    # Many a GAE function takes four arguments too.
    if len(names) == 4 and ("env" in names[0].lower() or "make" in names[0].lower()):
        return "collector"
    remedy = "Wrap it in one that takes (batch), (logits, batch) or (theta, batch)."
    if len(names) == 4:
        remedy += " If it runs environments itself, give --level collector."
    raise EstimatorError(f"The function takes ({', '.join(names)}). {remedy}")
