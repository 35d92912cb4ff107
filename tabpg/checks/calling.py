"""Calling the function under check, and watching what it does."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tabpg.arrays import Floats
from tabpg.checks import autodiff
from tabpg.checks.diagnosis.numbers import TOLERANCE, agree
from tabpg.checks.options import Options
from tabpg.checks.probes.trial import Trial
from tabpg.episodes import frameworks
from tabpg.episodes.batch import ROW_FIELDS, Batch
from tabpg.episodes.user_function import Convention, FunctionError, UserFunction, real_array

# It gives the function's result from a source of batches, and the arrays that come before one.
Work = Callable[[Any, list[Any]], Any]
# The fields that carry a gradient under attached=True.
ATTACHED = ("advantages", "values", "next_values")
# Squashing and its inverse lose a digit or two more than a softmax does.
_CONTINUOUS_TOLERANCE = 1e-4
_ROUNDED_ZERO = 1e-13
# The bits of precision in bfloat16 and float16, and the tolerance that each needs.
_HALF_PRECISIONS = (("bfloat16", 8, 1e-2), ("float16", 11, 1.5e-3))


class CheckedFunction(UserFunction):
    """The function, with the fields that it has read and edited, and the precision it has shown."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function)
        self.options = options
        self.read: set[str] = set()
        self.mutated: set[str] = set()
        self.tolerance = options.tolerance or (
            _CONTINUOUS_TOLERANCE if options.continuous else TOLERANCE
        )
        self.nan_on_one_step = False
        self.targets_first = False  # whether its pair is (value targets, weights)
        self.repeatable: bool | None = None
        self.compiled: dict[tuple[Any, ...], Work] | None = {}

    @property
    def single(self) -> bool:
        """Whether it is given floats of 32 bits."""
        if self.backend == "jax":
            return not frameworks.framework("jax").config.jax_enable_x64
        return bool(self.convention and self.convention.single)

    @property
    def backend(self) -> str | None:
        """The one that the function accepted, or until then the one that was asked for."""
        return self.convention.backend if self.convention else self.options.backend

    def run(self, trial: Trial, only: int | None = None) -> dict[str, Floats]:
        """Arrays with an entry per cell, from every call or `only` one, which leaves the rest 0.

        An advantage function gives "weights" and perhaps "targets". A loss gives "slopes", its
        ascent direction per episode in each cell's outputs, and the same in any attached field.
        So does a gradient, as each cell is given a state of its own.
        """
        bounds, results = trial.calls.bounds, {}
        for call in range(len(trial.calls)) if only is None else [only]:
            for name, part in self.call(trial, call).items():
                if name not in results:
                    results[name] = np.zeros((bounds[-1], *part.shape[1:]))
                results[name][bounds[call] : bounds[call + 1]] = part
        return results

    def gradients(self, trial: Trial) -> Floats:
        """(calls, d): what a gradient function gives for the model's own states and theta."""
        theta = trial.calls.probe.policy.source.theta
        return np.array(
            [self.call(trial, i, theta=theta)["slopes"] for i in range(len(trial.calls))]
        )

    def call(self, trial: Trial, index: int, **replaced: NDArray[Any]) -> dict[str, Floats]:
        """One call. The keywords stand in for fields of the batch, or for theta."""

        def results(convention: Convention) -> dict[str, Floats]:
            return _Call(self, trial, index, replaced, convention).results()

        found = self.attempt(results, self._conventions())
        if self.repeatable is None:
            again = self.attempt(results, ())
            self.repeatable = all(agree(found[name], again[name], self.tolerance) for name in found)
        return found

    def _conventions(self) -> Iterator[Convention]:
        has_one_axis = self.options.layout in ("flat", "episode") and not self.options.time_major
        for backend in self._backends():
            yield Convention(backend)
            if has_one_axis:
                yield Convention(backend, one_row=True)

    def _backends(self) -> Iterator[str]:
        if self.options.backend:
            yield self.options.backend
            return
        if not self.options.attached:
            yield "numpy"
        # This is read after the NumPy attempt, in which the function may have imported its own.
        names = ("torch", "jax")
        imported = [name for name in names if name in sys.modules]
        installed = imported or [name for name in names if find_spec(name)]
        yield from installed
        if self.options.attached and not installed:
            yield "torch"  # The attempt then says how to install it.


class _Call:
    """One call's arrays, on their way into the function and out of it."""

    def __init__(
        self,
        user: CheckedFunction,
        trial: Trial,
        index: int,
        replaced: dict[str, NDArray[Any]],
        convention: Convention,
    ) -> None:
        self.user, self.options, self.trial, self.index = user, user.options, trial, index
        self.replaced, self.convention = dict(replaced), convention
        shape = trial.calls.shape(index)
        self.shape = (1, *shape) if convention.one_row else shape
        self.turned = self.options.time_major and len(self.shape) == 2
        self.cells = slice(*trial.calls.bounds[index : index + 2])
        self.arrays: dict[str, NDArray[Any]] = {}
        self.lent: dict[str, Any] = {}

    def results(self) -> dict[str, Floats]:
        level = self.options.level
        if level == "loss":
            return self._loss()
        if level == "gradient":
            return self._gradient()
        result = self._guarded(lambda batch, _: self.user(batch()), [])
        parts = result if _is_pair(result, len(self.shape)) else [result]
        parts = parts[::-1] if self.user.targets_first else parts
        mask = self.trial.field("mask", self.index)
        names = {"weights": "weights", "targets": "value targets"}
        return {
            name: self._finite(np.where(mask, self._flat(part, what), 0), f"The {what} hold")
            for (name, what), part in zip(names.items(), parts, strict=False)
        }

    def _loss(self) -> dict[str, Floats]:
        options, numbers = self.options, self.trial.outputs.numbers[self.cells]
        outputs = [numbers if options.heads else numbers[:, 0]]
        if options.continuous:
            outputs.append(numbers[:, 1])
        attached = ATTACHED if options.attached else ()
        self.user.read.update(attached)
        arrays = outputs + [self.trial.field(name, self.index) for name in attached]
        mask = self._shaped(self.trial.field("mask", self.index))

        def loss(source: Callable[[], Batch], inputs: list[Any]) -> Any:
            batch = source()
            vars(batch).update(zip(attached, inputs[len(outputs) :], strict=True))
            first = tuple(inputs[:2]) if options.continuous else inputs[0]
            return self.user(first, batch)

        def slopes_of(source: Callable[[], Batch], inputs: list[Any]) -> Any:
            backend, is_first = self.convention.backend, self.user.repeatable is None
            return autodiff.differentiate(partial(loss, source), inputs, mask, backend, is_first)

        inputs = [self.convention.convert(self._shaped(array)) for array in arrays]
        value, slopes = self._guarded(slopes_of, inputs)
        self._finite(self._array(value, (), "a loss"), "The loss is")
        flats = [
            self._finite(self._flat(slope, "a gradient", array.shape[1:]), "Its gradient holds")
            * -self.trial.calls.averaged
            for slope, array in zip(slopes, arrays, strict=True)
        ]
        own = np.hstack([flat.reshape(len(numbers), -1) for flat in flats[: len(outputs)]])
        return {"slopes": own} | dict(zip(attached, flats[len(outputs) :], strict=True))

    def _gradient(self) -> dict[str, Floats]:
        by_cell = "theta" not in self.replaced
        if by_cell:
            theta = self.replaced["theta"] = self.trial.outputs.numbers[self.cells, 0]
            self.replaced["states"] = np.arange(len(theta))
            self.replaced["next_states"] = np.roll(self.replaced["states"], -1)
        theta = self.arrays["theta"] = self.replaced["theta"]
        given = self.lent["theta"] = self.convention.convert(theta)
        result = self._guarded(lambda batch, inputs: self.user(inputs[0], batch()), [given])
        slopes = self._finite(self._array(result, theta.shape, "a gradient"), "The gradient holds")
        slopes[abs(slopes) < _ROUNDED_ZERO] = 0
        return {"slopes": slopes * self.trial.calls.averaged if by_cell else slopes.ravel()}

    def _batch(self, field: Callable[[str], Any] | None = None) -> Batch:
        return Batch(field or self._field, self.trial.gamma, self.trial.lam, self.trial.fields)

    def _compiled(self, work: Work, inputs: list[Any]) -> Any:
        """JAX compiles each operation of plain code anew, and at times on every call. So once the
        function has proved to be pure, it is compiled whole. This gives None if it can't be."""
        user = self.user
        if self.convention.backend != "jax" or not user.repeatable or user.compiled is None:
            return None
        key = self.trial.gamma, self.trial.lam, tuple(sorted(user.read))
        if key not in user.compiled:
            user.compiled[key] = frameworks.framework("jax").jit(
                lambda fields, given: work(partial(self._batch, fields.__getitem__), given)
            )
        try:
            return user.compiled[key]({name: self._field(name) for name in key[2]}, inputs)
        except Exception:
            user.compiled = None
            return None

    def _field(self, name: str) -> Any:
        if name not in self.arrays:
            self.user.read.add(name)
            flat = self.replaced.get(name, self.trial.field(name, self.index))
            self.arrays[name] = flat if name in ROW_FIELDS else self._shaped(flat)
        given = self.lent[name] = self.convention.convert(self.arrays[name])
        return given

    def _shaped(self, flat: NDArray[Any]) -> NDArray[Any]:
        array = flat.reshape(*self.shape, *flat.shape[1:])
        return array.swapaxes(0, 1) if self.turned else array

    def _guarded(self, work: Work, inputs: list[Any]) -> Any:
        try:
            result = self._compiled(work, inputs)
            return work(self._batch, inputs) if result is None else result
        except autodiff.BadOutputError:
            raise
        except (Exception, SystemExit) as error:
            described = _described(self.options.layout, self.shape, self.turned)
            raise FunctionError.raised(error, described) from None
        finally:
            if self.convention.backend != "jax":  # Its arrays can't be edited.
                self._note_edits()

    def _note_edits(self) -> None:
        for name, given in self.lent.items():
            now = given.detach().numpy() if self.convention.backend == "torch" else given
            if not np.array_equal(now, self.arrays[name].astype(now.dtype, copy=False)):
                self.user.mutated.add(name)

    def _flat(self, output: Any, what: str, extra: tuple[int, ...] = ()) -> Floats:
        array = self._array(output, (*self.shape[:: -1 if self.turned else 1], *extra), what)
        return (array.swapaxes(0, 1) if self.turned else array).reshape(-1, *extra)

    def _array(self, output: Any, shape: tuple[int, ...], what: str) -> Floats:
        array = real_array(output, shape, what).astype(float)
        # Only the model's own numbers are sure not to be short in binary.
        if not self.options.tolerance and self.trial.padding_values is None:
            self.user.tolerance = max(self.user.tolerance, tolerance_for(output, array))
        return array

    def _finite(self, array: Floats, opening: str) -> Floats:
        """NaN on one-step episodes alone is set aside, so that it hides no other fault."""
        bad = ~np.isfinite(array)
        if not bad.any():
            return array
        calls = self.trial.calls
        steps = np.flatnonzero(calls.call == self.index)
        touched = steps
        if array.shape == (self.cells.stop - self.cells.start,):
            touched = steps[bad[calls.cell[steps] - self.cells.start]]
        if len(touched) and calls.lengths[calls.episode[touched]].max() == 1 < calls.lengths.max():
            self.user.nan_on_one_step = True
            return np.where(bad, 0.0, array)
        count = len(set(calls.episode[steps]))
        where = f"in a batch of {count} episodes of {calls.probe.mdp.title}"
        if self.options.group and np.isnan(array[bad]).all():
            where += ". A group whose rewards all tie has a deviation of 0, so add an epsilon to it"
        kind = "NaN" if np.isnan(array[bad].flat[0]) else "an infinity"
        raise FunctionError(f"{opening} {kind} {where}.")


def tolerance_for(output: Any, array: Floats) -> float:
    """By the output's type, or by its digits if it was computed in a narrower one."""
    if (array != array.astype(np.float32)).any() and not np.isnan(array).any():
        return TOLERANCE
    for name, _, tolerance in _HALF_PRECISIONS:
        if str(getattr(output, "dtype", "")).endswith(name):
            return tolerance
    fractions, exponents = np.frexp(array)
    for _, bits, tolerance in _HALF_PRECISIONS:
        digits = fractions * 2**bits
        # Exact multiples of a power of 2 use their last bit in one binade at most.
        if (digits == np.round(digits)).all() and len(set(exponents[digits % 2 == 1])) > 2:
            return tolerance
    return TOLERANCE


def _described(layout: str, shape: tuple[int, ...], turned: bool) -> str:
    """The batch of one call, whose `shape` has rows first."""
    opening = f"Its batch had layout={layout!r} and the shape {shape[::-1] if turned else shape}"
    if layout in ("flat", "episode"):
        return f"{opening}, with steps along {'the last' if shape[1:] else 'its one'} axis."
    if turned:
        return f"{opening}, which is (time, rows) because of time_major=True."
    return f"{opening}, which is (rows, time). For (time, rows), pass time_major=True."


def _is_pair(result: Any, axes: int) -> bool:
    if isinstance(result, list):
        return len(result) == 2 and all(getattr(part, "ndim", None) == axes for part in result)
    return isinstance(result, tuple) and len(result) == 2
