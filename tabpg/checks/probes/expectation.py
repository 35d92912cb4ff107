"""Which gradient an estimator's expectation is, exactly or from a sample."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tabpg.arrays import Floats
from tabpg.checks.diagnosis.numbers import best_scale
from tabpg.checks.diagnosis.sums import Form
from tabpg.checks.formulas import advantages as formulas
from tabpg.checks.formulas.normalisation import Scope, mean
from tabpg.checks.formulas.rollout import Rollout, ratio_or_zero
from tabpg.checks.probes.batches import UnitDesign, unit_gradients
from tabpg.checks.probes.models import Probe, small_probes
from tabpg.checks.probes.survey import Survey
from tabpg.checks.probes.trial import Trial
from tabpg.sampling.significance import bias_test, largest_event

_CELLS = 200_000


class Target(NamedTuple):
    """A sound formula, with or without γᵗ. If `supplied`, the function's weights are given γᵗ."""

    form: Form
    discounted: bool
    supplied: bool


class UnitMeans(NamedTuple):
    """Means over the units, per parameter, of the estimate u and a target's, r."""

    u: Floats
    r: Floats
    uu: Floats
    rr: Floats
    ur: Floats
    own_terms: Floats
    terms: Floats


@dataclass(frozen=True, eq=False)
class Measurement:
    """`regularisers` is the mean of the entropy and KL terms, which the tallies leave out."""

    probe: Probe
    tallies: dict[Target, UnitMeans]
    regularisers: Floats
    units: int


@dataclass(frozen=True, eq=False)
class Expectation:
    """`outcome` is "unbiased", "biased" or "inconclusive", for `scale` times the target's mean.

    If it is biased, those are the nearest. `detectable` is the bias that a sample could have
    missed, as a share of the target. A scale that is `guessed` was fitted to the same sample.
    """

    outcome: str
    target: Target
    scale: float
    design: UnitDesign
    measurements: list[Measurement]
    exact: bool
    detectable: float | None = None
    guessed: bool = False


def expectation(
    survey: Survey,
    design: UnitDesign,
    regularisers: Callable[[Trial], Any],
    scales: Iterable[float],
    nearest: Form | None = None,
) -> Expectation:
    """A sample is paired with several formulas, `nearest` among them, and tried at the `scales`."""
    options, own = survey.options, survey.options.mdp is not None
    probes = survey.probes
    if own:
        probes = design.affordable(probes, least=1)
    elif design.size > 1:
        probes = design.affordable(small_probes(options), least=2)
    exact = bool(probes) and survey.repeatable
    if not exact:
        probes = survey.probes[:2]
        if options.holes:
            probes.append(survey.probes[-1])
        if design.estimator.by_call and not design.whole_calls:
            design = replace(design, size=design.size * design.arranger.per_call, whole_calls=True)
    targets = list(_targets(survey, exact, nearest))

    def measured(probe: Probe) -> Measurement:
        critic = probe.exact_critic
        if exact:
            trials = design.enumerated(probe, critic, _CELLS)
        else:
            trials = design.sampled(probe, critic, _CELLS, len(probes))
        return _measure(design, probe, trials, targets, regularisers)

    def judged(measurements: list[Measurement]) -> Expectation:
        blank = Expectation("biased", targets[0], 1.0, design, measurements, exact)
        if exact:
            return _judge_exactly(blank, survey.tolerance) or _nearest(blank)
        return _judge_sample(blank, survey.tolerance, scales) or _nearest(blank)

    result = judged([measured(probe) for probe in probes])
    if own and result.scale != 1 and result.outcome != "biased":
        # On one model and policy, a bias along the gradient looks like a scale.
        return judged([*result.measurements, measured(probes[0].nudged)])
    return result


def bias_from_baseline(mean: Expectation, tolerance: float) -> float:
    """For an exact mean that is unbiased: the bias that an error in each first value gives it.

    No sum bootstraps from that value, so a sound estimator has none.
    """
    design, measurements = mean.design, []
    for each in mean.measurements:
        trials = design.enumerated(each.probe, each.probe.wrong_at_first, _CELLS)
        measurements.append(_measure(design, each.probe, trials, [mean.target], None))
    again = replace(mean, measurements=measurements)
    if _judge_exactly(again, tolerance):
        return 0.0
    tally = _joined(again)[mean.target]
    return _ratio(np.linalg.norm(tally.u / mean.scale - tally.r), np.linalg.norm(tally.r))


def unseen_events(probe: Probe, episodes: int, seen: Floats | None = None) -> tuple[str, float]:
    """For a function that is right on every episode drawn: the outcome, and the bias left open."""
    size = np.array([np.linalg.norm(_yardstick(probe, seen))])
    result = bias_test(size, 0 * size, episodes, size, float(np.max(largest_event(probe.problem))))
    return result.verdict, _ratio(result.detectable, size[0])


def _targets(survey: Survey, exact: bool, nearest: Form | None) -> Iterator[Target]:
    options = survey.options
    forms = [
        Form("", partial(formulas.returns, at_limit=boots, at_edge=True), boots)
        for boots in ((False, True) if options.cuts else (False,))
    ]
    if not exact:
        forms += [replace(form, compute=partial(_less_values, form)) for form in forms]
        forms += [Form("", formulas.gae, options.cuts), Form("", formulas.td_errors, options.cuts)]
        forms.append(Form("", formulas.episode_returns, False, whole=True))
        if options.group:
            forms.append(Form("", _leave_one_out, False, whole=True))
        forms += [nearest] if nearest else []
    ways = (
        [(True, True), (True, False)]
        if options.level == "advantages"
        else [(True, False), (False, False)]
    )
    if all(probe.mdp.gamma == 1 for probe in survey.probes):
        ways = ways[:1]
    for (discounted, supplied), form in product(ways, forms):
        if discounted or not form.whole:
            yield Target(form, discounted, supplied)


def _less_values(form: Form, rollout: Rollout) -> Floats:
    return form.compute(rollout) - rollout.values


def _leave_one_out(rollout: Rollout) -> Floats:
    returns, size = formulas.episode_returns(rollout), rollout.group_size
    return (returns - mean(rollout, returns, Scope.GROUP)) * size / (size - 1)


def _measure(
    design: UnitDesign,
    probe: Probe,
    trials: Iterable[Trial],
    targets: list[Target],
    regularisers: Callable[[Trial], Any] | None,
) -> Measurement:
    """Run the estimator and the targets on the same episodes."""
    sums = np.zeros((len(targets), len(UnitMeans._fields), probe.policy.size))
    extra, units = np.zeros(probe.policy.size), 0
    for trial in trials:
        calls, rollout, output = trial.calls, trial.rollout, design.estimator.run(trial)
        chances, discounts = calls.chances, rollout.discounts * rollout.mask
        units += int(np.count_nonzero(chances))
        extra += chances @ regularisers(trial) if regularisers else 0
        own = {False: output if design.estimator.by_call else unit_gradients(calls, output)}
        if any(target.supplied for target in targets):
            own[True] = unit_gradients(calls, output * discounts)
        terms = _term_sizes(trial)
        for row, (form, discounted, supplied) in zip(sums, targets, strict=True):
            factors = discounts if discounted and not form.whole else rollout.mask
            u, r = own[supplied], unit_gradients(calls, form.compute(rollout) * factors)
            row += [*(chances @ each for each in (u, r, u * u, r * r, u * r, abs(u))), terms]
    tallies = {target: UnitMeans(*row) for target, row in zip(targets, sums, strict=True)}
    return Measurement(probe, tallies, extra, units)


def _term_sizes(trial: Trial) -> Floats:
    """(d,): the mean summed size of the terms of an estimate, which bounds its rounding."""
    calls, r, policy = trial.calls, trial.rollout, trial.calls.probe.policy
    sizes = abs(r.rewards) + abs(r.values) + abs(r.next_values) * ~r.terminated
    sizes = formulas.traced(r, sizes, r.gamma) * r.discounts * r.mask
    entries = calls.policy_rows * policy.mdp.n_actions + calls.actions
    weights = sizes * calls.chances[calls.episode // calls.size] / calls.size
    scores: Any = policy.scores
    return np.bincount(entries, weights, policy.probabilities.size) @ abs(scores)


def _judge_exactly(blank: Expectation, tolerance: float) -> Expectation | None:
    """One scale must serve for all the probes, and 1 is tried first."""
    tallies, unsure = _joined(blank), None
    tries = [(target, 1.0) for target in tallies]
    for target, tally in tallies.items():
        scale = _ratio(tally.u @ tally.r, tally.r @ tally.r)
        # A mean that is lost in the function's own rounding is 0, and no multiple of anything.
        if scale * abs(tally.r).max() > 4 * tolerance * tally.own_terms.max():
            tries.append((target, scale))
    for target, scale in tries:
        tally, found = tallies[target], replace(blank, target=target, scale=scale)
        errors, size = abs(tally.u - scale * tally.r), scale * abs(tally.r).max()
        rounding = tolerance * (scale * tally.terms + tally.own_terms)
        # Rounding that is large beside the gradient must not be let in as if it were nothing.
        allowed = np.minimum(rounding, min(100 * tolerance, 0.05) * size)
        if (errors <= np.maximum(allowed, 2e-7 * scale * tally.terms) + 1e-300).all():
            return replace(found, outcome="unbiased")
        if (errors <= rounding).all() and tolerance < 1e-3:
            unsure = unsure or replace(found, outcome="inconclusive")
    return unsure


def _judge_sample(
    blank: Expectation, tolerance: float, scales: Iterable[float]
) -> Expectation | None:
    """Test the differences from each target's closest formula, at 1 and at the named `scales`."""
    tallies, first = _joined(blank), blank.measurements[0]
    for target, tally in tallies.items():
        scale = best_scale(np.array(tally.ur.sum()) / (tally.rr.sum() or 1), np.ones(()), tolerance)
        if scale > 0 and _mean_square(tally, scale).sum() <= (10 * tolerance) ** 2 * tally.uu.sum():
            # It agrees on every unit drawn, so only events too rare to draw are in doubt.
            drawn, seen = first.units * blank.design.size, first.tallies[target].r
            outcome, share = unseen_events(first.probe, drawn, seen)
            return replace(blank, outcome=outcome, target=target, scale=scale, detectable=share)
    classes: dict[object, list[Target]] = {}
    for target in tallies:
        key = target.form.bootstraps, target.discounted, target.supplied
        classes.setdefault(key, []).append(target)
    for scale in (1.0, *scales, 0.0):  # 0 stands for a scale that is fitted.
        results = []
        for members in classes.values():
            means = tallies[members[0]]
            tried = scale or _ratio(means.u @ means.r, means.r @ means.r)
            if scale or (tried > 0 and _cosine(means) > 0.9):
                target = min(members, key=lambda each: _mean_square(tallies[each], tried).sum())
                results.append(_test(replace(blank, target=target, scale=tried, guessed=not scale)))
        if results := [result for result in results if result.outcome != "biased"]:
            return max(results, key=lambda result: result.outcome == "unbiased")
    return None


def _test(tried: Expectation) -> Expectation:
    tally, scale, measurements = _joined(tried)[tried.target], tried.scale, tried.measurements
    yardsticks = [_yardstick(each.probe, each.tallies[tried.target].r) for each in measurements]
    target = scale * np.concatenate(yardsticks)
    events = [
        np.broadcast_to(largest_event(each.probe.problem), each.probe.policy.shape).ravel()
        for each in measurements
    ]
    n, difference = measurements[0].units, tally.u - scale * tally.r
    variance = np.maximum(_mean_square(tally, scale) - difference**2, 0) * n / max(n - 1, 1)
    # A baseline far above the returns makes a rare action's event as much larger.
    weight = max(scale, _ratio(tally.own_terms.sum(), tally.terms.sum())) / tried.design.size
    result = bias_test(target + difference, variance, n, target, weight * np.concatenate(events))
    outcome = "inconclusive" if tried.guessed and result.verdict != "biased" else result.verdict
    return replace(
        tried, outcome=outcome, detectable=_ratio(result.detectable, np.linalg.norm(target))
    )


def _yardstick(probe: Probe, seen: Floats | None) -> Floats:
    """The true gradient, or the target as sampled if that is smaller."""
    true = probe.problem.truth.gradient.ravel()
    return true if seen is None else min(true, seen, key=np.linalg.norm)


def _nearest(blank: Expectation) -> Expectation:
    target, tally = max(_joined(blank).items(), key=lambda entry: round(abs(_cosine(entry[1])), 9))
    scale = _ratio(tally.u @ tally.r, tally.r @ tally.r) if _cosine(tally) > 0 else 1.0
    return replace(blank, target=target, scale=scale)


def _joined(found: Expectation) -> dict[Target, UnitMeans]:
    return {
        target: UnitMeans(
            *np.hstack([np.array(each.tallies[target]) for each in found.measurements])
        )
        for target in found.measurements[0].tallies
    }


def _mean_square(tally: UnitMeans, scale: float) -> Floats:
    return tally.uu - 2 * scale * tally.ur + scale**2 * tally.rr


def _cosine(tally: UnitMeans) -> float:
    size = np.linalg.norm(tally.u)
    lost = size <= 1e-9 * np.linalg.norm(tally.own_terms)
    return 0.0 if lost else _ratio(tally.u @ tally.r, size * np.linalg.norm(tally.r))


def _ratio(top: Any, bottom: Any) -> float:
    return float(ratio_or_zero(top, bottom))
