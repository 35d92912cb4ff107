"""Estimators that perturb the parameters and compare returns. They need no scores."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from tabpg.arrays import Floats, flag, floats, frozen, one_of, whole
from tabpg.errors import EstimatorError, TooLargeError
from tabpg.estimators.base import Estimator
from tabpg.estimators.neighbourhood import Design, Neighbourhood, neighbourhood_of
from tabpg.estimators.problem import Problem
from tabpg.limits import MAX_CORNER_PARAMETERS
from tabpg.linalg.least_squares import require_small_fit

if TYPE_CHECKING:
    from tabpg.models.lq import LQ
    from tabpg.models.mdp import MDP
    from tabpg.verbs.problems import AnyPolicy

DESIGNS = ("coordinate", "random")
MAX_STEP = 1e50
_MOST_HALVINGS = 24


@dataclass(frozen=True, eq=False, repr=False)
class Perturbation(Estimator):
    """The options that these estimators share. `SPSA` describes them."""

    step: ArrayLike | None = None
    common: bool = True
    max_steps: int | None = None

    def __post_init__(self) -> None:
        self._store(common=flag(self.common, "common", EstimatorError))
        self._check_shared("max_steps")
        if self.step is not None:
            self._store(step=_positive(self.step, "step"))

    def design_on(self, problem: Problem[Any, Any]) -> Design:
        """The points, once it is certain that each is a policy with a finite return."""
        around = neighbourhood_of(problem, self.max_steps)
        around.require_returns(self.spec)
        corners, axial = self._points(around.size)
        if self.step is not None:
            design = Design(around, self._steps(around), corners, axial)
            if fault := around.fault(design):
                raise EstimatorError(f"{self.spec} {fault}. Use a smaller step, or leave it out.")
            return design
        step = around.default_step
        for _ in range(_MOST_HALVINGS):
            notes = (f"The step is {step:g}.",)
            design = Design(around, frozen(np.full(around.size, step)), corners, axial, notes)
            if not (fault := around.fault(design, margin=2)):
                return design
            step /= 2
        raise EstimatorError(
            f"Even the smallest step of {self.spec} {fault}. Use {around.other_estimators}."
        )

    def _points(self, size: int) -> tuple[Floats | None, float]:
        """A design's `corners` and `axial`."""
        raise NotImplementedError

    def _steps(self, around: Neighbourhood[Any]) -> Floats:
        policy = around.problem.policy
        given = np.asarray(self.step)
        if given.shape not in ((), (around.size,), policy.shape):
            raise EstimatorError(
                f"step has shape {given.shape}; give one number, or theta's shape, {policy.shape}."
            )
        step = frozen(np.broadcast_to(given.ravel(), around.size))
        if (lost := step < 1e-12 * np.maximum(abs(around.theta), around.step_scale)).any():
            raise EstimatorError(
                f"A step of {step[lost][0]:g} is lost in the rounding of "
                f"{policy.parameter_name(int(lost.argmax()))}. Use a larger one."
            )
        return step


@dataclass(frozen=True, eq=False, repr=False)
class SPSA(Perturbation):
    """(G₀(θ + cΔ) − G₀(θ − cΔ)) Δ / 2c with Δ = ±1 at random, after Spall (1992).

    Args:
        step: c, as a number or in theta's shape. By default it is 0.1, or 0.01 on a
            linear-quadratic model, and is halved until twice it would still give valid policies.
        common: Whether all the episodes of an estimate share their random numbers.
        max_steps: Cut episodes after this many steps.

    >>> tabpg.moments(tabpg.load("short-corridor"), None, tabpg.SPSA(step=0.01)).mean.round(2)
    array([ 2., -2.])
    """

    name = "spsa"

    def _points(self, size: int) -> tuple[Floats | None, float]:
        return None, 0.0


@dataclass(frozen=True, eq=False, repr=False)
class ResponseSurface(Perturbation):
    """The slope at θ of a quadratic fitted on a central composite design.

    Its corners are all of them for up to three parameters, and otherwise a fraction of resolution
    IV.

    Args:
        step, common, max_steps: As for `SPSA`.
        axial: How many steps out the axial points lie: by default the fourth root of the number of
            corners.

    >>> surface = tabpg.ResponseSurface(step=0.01)
    >>> tabpg.moments(tabpg.load("short-corridor"), None, surface).mean.round(2)
    array([ 2., -2.])
    """

    name = "response-surface"
    axial: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.axial is not None:
            self._store(axial=_positive(self.axial, "axial"))
            if np.ndim(self.axial):
                raise EstimatorError("axial is an array; it must be one number.")

    def _points(self, size: int) -> tuple[Floats | None, float]:
        from scipy.linalg import hadamard

        if size > MAX_CORNER_PARAMETERS:
            raise TooLargeError(
                f"response-surface takes up to {MAX_CORNER_PARAMETERS:,} parameters, and this "
                f"policy has {size:,}. Use spsa or finite-difference."
            )
        count = 1 << (size - 1).bit_length()
        return frozen(hadamard(count, np.int8)[:, :size]), self.axial or (2 * count) ** 0.25


@dataclass(frozen=True, eq=False, repr=False)
class FiniteDifference(Perturbation):
    """The regression of returns on perturbations, with an intercept.

    Args:
        step, common, max_steps: As for `SPSA`.
        perturbations: How many episodes make one estimate.
        design: "coordinate" moves each parameter up and down by its step. "random" draws points
            uniformly within ±step, and is the default once their number is given.

    >>> differences = tabpg.FiniteDifference(step=0.01, perturbations=20)
    >>> differences.limit(tabpg.load("short-corridor")).round(2)
    array([ 2., -2.])
    """

    name = "finite-difference"
    perturbations: int | None = None
    design: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.perturbations is not None:
            count = whole(self.perturbations, "perturbations", error=EstimatorError)
            self._store(perturbations=count)
        if self.design is not None:
            one_of(self.design, "design", DESIGNS, EstimatorError)

    @property
    def random(self) -> bool:
        return self.design == "random" or (self.design is None and self.perturbations is not None)

    def count(self, size: int) -> int:
        """The episodes in one estimate, for a policy with `size` parameters."""
        return self.perturbations or (2 * size + 4 if self.random else 2 * size)

    def warnings(self, size: int) -> tuple[str, ...]:
        if not self.random or self.count(size) >= size + 3:
            return ()
        return (
            f"With fewer than {size + 3:,} perturbations the design is so often nearly singular "
            "that the variance is infinite. Use more.",
        )

    def limit(self, mdp: "MDP | LQ", policy: "AnyPolicy" = None) -> Floats:
        """What an estimate tends to as its perturbations grow in number, in theta's shape.

        For a random design it is E[Δ J(θ + Δ)] / E Δ², which is not the mean of an estimate. For
        the coordinate design it is that mean.
        """
        from tabpg.verbs.large_batch import limit

        return limit(self, mdp, policy)

    def _points(self, size: int) -> tuple[Floats | None, float]:
        count = self.count(size)
        if not self.random:
            if count != 2 * size:
                raise EstimatorError(
                    f"The coordinate design has {2 * size:,} perturbations here, not {count:,}. "
                    "Leave their number out, or use design=random."
                )
            return frozen(np.empty((0, size))), 1.0
        if count <= size:
            raise EstimatorError(
                f"{count:,} perturbations are too few for {size:,} parameters and an intercept, so "
                f"the design is singular. Use {size + 3:,} or more, or spsa, which needs two."
            )
        require_small_fit(count, size, self.spec, "spsa or design=coordinate")
        return None, 0.0


def _positive(value: object, what: str) -> float | Floats:
    if isinstance(value, bool | str):
        raise EstimatorError(f"{what} is {value!r}; it must be a positive number, such as 0.1.")
    array = floats(value, what, EstimatorError)
    if (wrong := (array <= 0) | (array > MAX_STEP)).any():
        place = np.argwhere(wrong)[0].tolist()
        reason = ", which makes the design singular" if array[tuple(place)] == 0 else ""
        raise EstimatorError(
            f"{what}{place or ''} is {array[tuple(place)]:g}{reason}. Use a positive number, "
            f"such as 0.1, and at most {MAX_STEP:g}."
        )
    return array if array.ndim else float(array)
