"""Checking a whole collector, which is where the faults of time limits and resets live."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from tabpg.arrays import Flags, Floats
from tabpg.checks import hints, wording
from tabpg.checks.calling import tolerance_for
from tabpg.checks.diagnosis.advantages import Reading, measure_recursion, recognise
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.numbers import differs, figure
from tabpg.checks.diagnosis.sums import accepted_forms
from tabpg.checks.diagnosis.targets import is_swapped, judge_targets
from tabpg.checks.failing_episode import FailingEpisode, episode_of, failing_episodes
from tabpg.checks.formulas.normalisation import Normalisation
from tabpg.checks.formulas.rollout import Rollout, joined
from tabpg.checks.options import Options
from tabpg.checks.probes.models import LONG_CUT, constants
from tabpg.checks.run import conclude, invalid
from tabpg.checks.signatures import name_of, require_arguments
from tabpg.checks.verdict import Verdict
from tabpg.episodes.frameworks import to_numpy
from tabpg.episodes.user_function import FunctionError
from tabpg.errors import EstimatorError

_FORMULAS = ("gae", "returns", "lambda-return", "n-step")
# Time limits this short truncate many episodes, and give many steps both flags.
_LIMITS = (3, 4, 2)
_FURTHER_RUNS = 7
_SWAPPED = "swapped-outputs"


class Collected(NamedTuple):
    """`resets` has the weights that it gave to the steps on which an environment only reset."""

    rollout: Rollout
    weights: Floats
    targets: Floats | None
    records: NDArray[Any]
    resets: Floats
    tolerance: float


def check_whole_collector(collect: Callable[..., Any], options: Options) -> Verdict:
    name = name_of(collect)
    require_arguments(collect, "collector")
    if options.expect not in _FORMULAS:
        raise EstimatorError(
            f"expect is {options.expect!r}, but a collector is compared with a formula. Use one "
            f"of {', '.join(_FORMULAS)}."
        )
    try:
        with np.errstate(all="ignore"):
            return _judge(name, collect, options)
    except FunctionError as failure:
        return invalid(name, options, failure)


def _judge(
    name: str, collect: Callable[..., Any], options: Options, allowed: Finding | None = None
) -> Verdict:
    """If a swap of the outputs was found and `allowed`, `collect` has them in the right order."""
    runs = [_collect(collect, options, index, index) for index in range(len(_LIMITS))]

    @cache
    def at_one_gamma() -> Collected:
        seeds = range(len(runs), len(runs) + _FURTHER_RUNS)
        return _together([runs[0], *(_collect(collect, options, 0, seed) for seed in seeds)])

    seen = _together(runs)
    rollout, (reading, findings) = seen.rollout, _read(seen, at_one_gamma, options)
    if not allowed and findings and findings[0].name == _SWAPPED and _SWAPPED in options.allow:
        return _judge(name, lambda *given: collect(*given)[::-1], options, findings[0])
    episode = _failing_episode(seen, options, reading)
    if episode and reading is None and not findings:
        step = int(abs(episode.actual - episode.expected).argmax())
        text = (
            f"In an episode of {len(episode)} steps, A{step} is {figure(episode.actual[step])}, "
            f"and should be {figure(episode.expected[step])}. No backward recursion gives that."
        )
        findings.append(Finding("wrong-coefficient", text))
    if seen.resets.any():
        text = (
            f"{len(seen.resets):,} of its {len(seen.resets) + len(seen.weights):,} rows are the "
            "step after an episode's end, on which the environment only resets. They have weights "
            f"of up to {figure(abs(seen.resets).max())}, and should have 0."
        )
        findings.append(Finding("reset-step-as-transition", text))
    both_flags = rollout.truncated & rollout.terminated
    ends = {"time limits": rollout.cut, "steps with both flags": both_flags}
    missed = tuple(text for text, steps in ends.items() if not steps.any())
    own, notes = hints.own_constants(reading), []
    if own:
        notes.append(
            f"It keeps constants of its own. Pass {hints.spelled(own)} to check with those."
        )
    verdict = conclude(
        name,
        options,
        wording.expected(options),
        [*findings, allowed] if allowed else findings,
        abs(reading.scale) if reading else 1.0,
        {},
        seen.tolerance,
        method=f"Exact: each of its {len(seen.weights):,} steps, under a wrong critic.",
        episode=episode,
        notes=tuple(notes),
        not_exercised=missed if rollout.edge.any() else (*missed, "rows cut mid-episode"),
    )
    if verdict.ok and missed:
        note = "It met too few ends of episodes. Collect 100 steps or more."
        return replace(verdict, status="inconclusive", scale=None, notes=(note,))
    return verdict


def _read(
    seen: Collected, at_one_gamma: Callable[[], Collected], options: Options
) -> tuple[Reading | None, list[Finding]]:
    """What the weights are, and their faults. The targets are judged once the weights are known."""
    rollout, weights, targets, tolerance = seen.rollout, seen.weights, seen.targets, seen.tolerance
    if targets is not None and (swapped := is_swapped(rollout, weights, targets, tolerance)):
        return None, [swapped]
    reading = recognise(rollout, weights, options.algorithm, tolerance)
    if reading is None:
        more = at_one_gamma()
        reading = measure_recursion(more.rollout, more.weights, options.algorithm, tolerance)
        if reading is None or all(each.practice for each in reading.findings):
            return None, []
    if targets is None:
        return reading, list(reading.findings)

    def redrawn() -> tuple[Rollout, Floats]:
        return at_one_gamma().rollout, np.asarray(at_one_gamma().targets)

    faults = judge_targets(rollout, weights, targets, reading, tolerance, redrawn)
    unknown = Finding("wrong-value-targets", "Its value targets are no return or λ-return.")
    return reading, [*reading.findings, *([unknown] if faults is None else faults)]


def _failing_episode(
    seen: Collected, options: Options, reading: Reading | None
) -> FailingEpisode | None:
    rollout, weights = seen.rollout, seen.weights
    own, scale = (reading.normalisation, abs(reading.scale)) if reading else (Normalisation(), 1.0)
    forms = accepted_forms(options.algorithm, rollout)
    sound = [scale * own.apply(rollout, form.compute(rollout)) for form in forms]
    expected = min(sound, key=lambda each: differs(weights, each, seen.tolerance).sum())
    for episode in failing_episodes(rollout, expected, weights, seen.tolerance / 2)[:1]:
        steps = np.flatnonzero(rollout.episode == episode)
        states, actions = (tuple(map(str, seen.records[key][steps])) for key in ("state", "action"))
        shown = episode_of(rollout, steps, expected, weights, "that make_env gives,")
        return replace(shown, states=states, actions=actions)
    return None


def _together(runs: list[Collected]) -> Collected:
    rollouts, weights, targets, records, resets, tolerances = zip(*runs, strict=True)
    return Collected(
        joined(list(rollouts)),
        np.concatenate(weights),
        None if any(each is None for each in targets) else np.concatenate(targets),
        np.concatenate(records),
        np.concatenate(resets),
        max(tolerances),
    )


def _collect(collect: Callable[..., Any], options: Options, index: int, seed: int) -> Collected:
    from tabpg.checks.probes.recorder import N_STATES, Maker

    gamma, lam = constants(options, index)
    values = np.random.default_rng(seed).normal(0, 1.5, N_STATES)
    with tempfile.TemporaryDirectory(prefix="tabpg-") as folder:
        maker = Maker(
            Path(folder), LONG_CUT if options.expect == "n-step" else _LIMITS[index], seed
        )
        try:
            result = collect(maker, values.copy(), gamma, lam)
        except (Exception, SystemExit) as error:
            raise FunctionError.raised(error) from None
        logs, elsewhere = maker.logs()
    if not logs:
        raise FunctionError("It took no step in an environment from make_env().")
    outputs = result if isinstance(result, tuple) and len(result) == 2 else (result,)
    parts = [_rows(output, len(logs), options.time_major) for output in outputs]
    if elsewhere:
        logs = _matched(parts[0], logs)
    kept = np.concatenate([_steps(row, log) for row, log in zip(parts[0], logs, strict=True)])
    weights, *targets = (np.concatenate(rows) for rows in parts)
    if any(len(each) != len(kept) for each in (weights, *targets)):
        took, gave = (", ".join(str(len(each)) for each in rows[:8]) for rows in (logs, parts[-1]))
        raise FunctionError(
            f"Its environments took {took} steps, and it returned {gave} numbers. Return one for "
            "each step, with or without the steps on which a vector environment only resets."
        )
    if not np.isfinite([weights, *targets])[:, kept].all():
        raise FunctionError("Its output holds NaN or an infinity.")
    log = np.concatenate(logs)
    last = np.isin(np.arange(1, len(log) + 1), np.cumsum([len(each) for each in logs]))
    rollout = Rollout.of(
        log["reward"],
        log["terminated"],
        # A collector that resets in mid-episode has cut it.
        truncated=log["truncated"] | (log["reset"] & ~log["terminated"] & ~last),
        last=last,
        values=values[log["state"]],
        next_values=values[log["next_state"]],
        gamma=gamma,
        lam=lam,
        packed=True,
    )
    tolerance = options.tolerance or tolerance_for(outputs[0], weights)
    own_targets, resets = targets[0][kept] if targets else None, np.nan_to_num(weights[~kept])
    return Collected(rollout, weights[kept], own_targets, log, resets, tolerance)


def _steps(row: Floats, log: NDArray[Any]) -> Flags:
    """Which of a row's entries are steps, or none at all if its length fits no way of counting.

    Under next-step autoreset, each reset has an entry too.
    """
    if len(row) == len(log):
        return np.ones(len(row), bool)
    places = np.arange(len(log)) + np.cumsum(log["reset"]) - log["reset"]
    fits = len(row) in (places[-1] + 1, places[-1] + 1 + log["reset"][-1])
    return np.isin(np.arange(len(row) if fits else 0), places)


def _matched(rows: list[Floats], logs: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Processes start in any order, so each row is given the log whose rewards it follows."""
    likeness = np.zeros((len(rows), len(logs)))
    for i, j in np.ndindex(likeness.shape):
        if (steps := _steps(rows[i], logs[j])).any():
            correlation = np.corrcoef(rows[i][steps], logs[j]["reward"])[0, 1]
            likeness[i, j] = 1 + abs(np.nan_to_num(correlation))
    return [logs[j] for j in linear_sum_assignment(likeness, maximize=True)[1]]


def _rows(output: Any, count: int, time_major: bool) -> list[Floats]:
    """From (environments, steps), a list with an array for each, or one array if there is one."""
    listed = isinstance(output, list) and len(output) == count and not time_major
    try:
        arrays = [np.asarray(to_numpy(each), float) for each in (output if listed else [output])]
    except (TypeError, ValueError, RuntimeError):
        raise FunctionError("Return arrays of real numbers, as (environments, steps).") from None
    shapes = ", ".join(str(each.shape) for each in arrays[:8])
    if not listed and arrays[0].ndim == 2:
        arrays = list(arrays[0].T if time_major else arrays[0])
    if len(arrays) != count or any(each.ndim != 1 for each in arrays):
        raise FunctionError(
            f"It stepped {count} environments, and returned the shape {shapes}. Return "
            "(environments, steps), or (steps, environments) with time_major=True."
        )
    return arrays
