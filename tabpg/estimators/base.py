"""What every estimator has: a name, options and a target."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from tabpg.arrays import Floats
from tabpg.errors import EstimatorError
from tabpg.estimators.options import stored_form
from tabpg.estimators.problem import Problem


class NotExactError(EstimatorError):
    """The estimator exists here and can be sampled, but the figure asked for has no exact form."""


@dataclass(frozen=True, eq=False, repr=False)
class Estimator:
    """A declaration. Its dataclass fields are its options, checked when it is built.

    It evaluates nothing. `tabpg.verbs.routing` finds its exact moments and its job by its class.
    """

    name: ClassVar[str] = ""
    target_name: ClassVar[str] = "gradient"
    runs_user_code: ClassVar[bool] = False

    @property
    def spec(self) -> str:
        """The text that `parse` reads, with arrays and objects abbreviated."""
        options = []
        for field in dataclasses.fields(self):
            text = _option_text(getattr(self, field.name))
            if field.default is dataclasses.MISSING:
                options.append(text)
            elif text != _option_text(field.default):
                options.append(f"{field.name}={text}")
        name = self.name or type(self).__name__
        return f"{name}:{','.join(options)}" if options else name

    def option(self, name: str) -> Any:
        """An option's value, or None if this estimator has no such option."""
        return getattr(self, name, None)

    def target(self, problem: Problem[Any, Any]) -> Floats:
        """What it estimates, and so what its bias is measured from."""
        return getattr(problem.truth, self.target_name)

    def _check_shared(self, *names: str) -> None:
        """Check and store these options, which mean the same in every estimator that has them."""
        self._store(**{name: stored_form(name, getattr(self, name)) for name in names})

    def _store(self, **options: object) -> None:
        vars(self).update(options)

    def __repr__(self) -> str:
        return self.spec


def _option_text(value: object) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, np.ndarray):
        return "array"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value) if isinstance(value, str | int) else function_name(value)


def function_name(function: object) -> str:
    """What messages call a user's function, or else the name of an object's class."""
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", type(function).__name__))
