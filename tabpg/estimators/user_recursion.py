"""Calling a user's recursion, with the checks that keep a slip in it from becoming a number."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tabpg.arrays import Floats, Integers, floats
from tabpg.errors import EstimatorError, TabpgError, suggest
from tabpg.estimators.recursion import Recursion
from tabpg.estimators.step import STEP_FIELDS, Affine, EveryOutcome, Step, TabularStep
from tabpg.lazy import cached_property

REQUIRED_KEYS = ("term", "decay")
KEYS = (*REQUIRED_KEYS, "first_term", "first_decay", "discount", "all_actions")
# A function is tried on about this many transitions before it is relied on.
_TRIAL_SIZE = 2**14


@dataclass(frozen=True)
class UserRecursion:
    """`function` sees flat arrays of one length. `name` is what errors call it."""

    function: Callable[[Step], Mapping[str, Any]]
    name: str

    def __call__(self, step: Step) -> dict[str, Any]:
        given = self._call(step)
        terms = {key: self._per_step(key, value, step) for key, value in given.items()}
        if "all_actions" in given:
            terms["all_actions"] = self._all_actions(given["all_actions"], step)
        return terms

    def require_fixed(self, recursion: Recursion) -> None:
        """Coefficients are tabulated once, so they must be a fixed function of the transition."""
        agent, count = recursion.agent, len(recursion.mdp.pairs)
        time_steps = EveryOutcome(agent, recursion.truncation).shape[0]
        chosen = np.random.default_rng(0).permutation(count)[: 2 + _TRIAL_SIZE // time_steps]

        def tables(outcomes: Any) -> Floats:
            step = EveryOutcome(agent, recursion.truncation, outcomes=outcomes)
            parts = recursion.coefficients(step)[:-1]
            return np.array([np.broadcast_to(part, step.shape) for part in parts])

        together = tables(chosen)
        if not np.array_equal(together, tables(chosen)):
            raise EstimatorError(
                f"{self.name} gave other coefficients when it was called again on the same "
                "transitions. Take out any random numbers or running state."
            )
        tolerance = 1e-6 * abs(together).max(axis=(1, 2), keepdims=True)
        # Half of the transitions may well have the same maximum, so some are tried alone too.
        parts = [np.arange(len(chosen))[::-2], *_extreme_places(together)[:, None]]
        if any((abs(together[..., at] - tables(chosen[at])) > tolerance).any() for at in parts):
            raise EstimatorError(
                f"The coefficients that {self.name} gives a transition depend on the others, as "
                "with a mean, a maximum or a cumulative sum. The arrays list possible transitions, "
                "and are no episode. For a function of whole episodes, use tabpg.Custom."
            )
        if recursion.reward_slopes is None:
            for moved in recursion.with_noise():
                if not np.array_equal(
                    np.asarray(moved.all_actions), np.asarray(recursion.all_actions)
                ):
                    raise EstimatorError(
                        f"The all_actions of {self.name} depends on a noisy reward. Use its mean, "
                        "as step.q does."
                    )

    def _call(self, step: Step) -> Mapping[str, Any]:
        try:
            # Transitions that cannot happen have a probability of 0, which may be divided by.
            with np.errstate(all="ignore"):
                given = self.function(_FlatStep(step))
        except TabpgError:
            raise
        except Exception as cause:
            raise EstimatorError(f"{self.name} raised {type(cause).__name__}: {cause}") from cause
        if not isinstance(given, Mapping):
            raise EstimatorError(
                f"{self.name} returned a {type(given).__name__}. Return a dictionary, such as "
                "dict(term=step.reward, decay=step.gamma)."
            )
        for key in given:
            if key not in KEYS:
                raise EstimatorError(
                    f"{self.name} returned the key {key!r}. {suggest(str(key), KEYS)}"
                )
        for key in REQUIRED_KEYS:
            if key not in given:
                raise EstimatorError(f"{self.name} returned no {key!r}. Give term and decay.")
        return given

    def _per_step(self, key: str, value: Any, step: Step) -> Any:
        """A number, or an array of the step's own shape."""
        if isinstance(value, Affine) and key != "all_actions":
            return Affine(
                *(self._per_step(key, part, step) for part in (value.offset, value.slope))
            )
        what = f"The {key} of {self.name}"
        array, count = floats(value, what, EstimatorError, finite=False), int(np.prod(step.shape))
        if key == "all_actions" and array.shape != (count,):
            return array
        if array.shape not in ((), (count,)):
            raise EstimatorError(
                f"{what} has shape {array.shape}. It must be a number, or have an entry per "
                "transition as step.reward does. Index a table by step.state and step.action."
            )
        if np.isfinite(array).all():
            return array.reshape(step.shape) if array.ndim else float(array)
        table = np.broadcast_to(array, count).reshape(step.shape)
        wrong = ~np.isfinite(table)
        if isinstance(step, TabularStep):
            wrong &= step.possible
        if wrong.any():
            raise EstimatorError(
                f"{what} is {table[wrong][0]}{_place(step, wrong)}. It must be a finite number."
            )
        return np.where(np.isfinite(table), table, 0.0)

    def _all_actions(self, value: Any, step: Step) -> Floats:
        """(..., time_steps, S, A)."""
        if not isinstance(step, TabularStep):
            raise EstimatorError("all_actions is for tabular models. On this one, leave it out.")
        mdp, what = step.agent.mdp, f"The all_actions of {self.name}"
        shape = mdp.available.shape
        is_own_table = value is vars(step.agent).get("action_values")
        if is_own_table or np.shape(value) in (shape, (mdp.horizon, *shape)):
            return floats(np.where(mdp.available, value, 0.0), what, EstimatorError)
        if np.shape(value) != (np.prod(step.shape),):
            raise EstimatorError(
                f"{what} has shape {np.shape(value)}. It must be {shape}, a row per state and a "
                "column per action, or have an entry per transition as step.q does."
            )
        everywhere = step.everywhere()
        if everywhere is not step:
            value = self._call(everywhere)["all_actions"]
        return everywhere.mean_by_action(self._per_step("all_actions", value, everywhere))


class _FlatStep(Step):
    """A step's fields as flat arrays of one length, which are the function's own to edit."""

    def __init__(self, step: Step) -> None:
        super().__init__(step.gamma, (int(np.prod(step.shape)),))
        self._step = step

    @cached_property
    def td_error(self) -> Floats:
        return self._flat("td_error")

    def __getattr__(self, name: str) -> Any:
        if name == "agent":
            return self._step.agent
        if name not in STEP_FIELDS:
            return super().__getattr__(name)
        return vars(self).setdefault(name, self._flat(name))

    def _flat(self, name: str) -> Any:
        field = getattr(self._step, name)
        if isinstance(field, Affine):
            return Affine(*map(self._flattened, (field.offset, field.slope)))
        return self._flattened(field)

    def _flattened(self, field: Any) -> Any:
        return np.broadcast_to(field, self._step.shape).flatten()


def _extreme_places(tables: Floats) -> Integers:
    """The transitions at which some coefficient is largest, or smallest without being 0."""
    sizes = abs(tables).max(axis=1)
    return np.union1d(sizes.argmax(axis=1), np.where(sizes > 0, sizes, np.inf).argmin(axis=1))


def _place(step: Step, wrong: Any) -> str:
    if not isinstance(step, TabularStep):
        return ""
    mdp = step.agent.mdp
    state, action = (np.broadcast_to(a, step.shape)[wrong][0] for a in (step.state, step.action))
    return f" in state {mdp.quote_state(int(state))}, for action {mdp.action_name(int(action))!r}"
