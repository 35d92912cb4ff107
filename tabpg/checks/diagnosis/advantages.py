"""What a set of measured weights is, and how it differs from an algorithm's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from tabpg.arrays import Flags, Floats
from tabpg.checks.diagnosis.findings import FLIPPED_SIGN, GENERAL, Finding
from tabpg.checks.diagnosis.normalising import (
    NormalisationSearch,
    dropped_steps,
    judge_normalisation,
)
from tabpg.checks.diagnosis.numbers import TOLERANCE, Blocks, agree, differs, figure, multiple
from tabpg.checks.diagnosis.patterns import Differences, name_differences
from tabpg.checks.diagnosis.recursion import BackwardSum, Fit, Input, Nuisance, textbook
from tabpg.checks.diagnosis.sums import Form, accepted_forms, misread_forms
from tabpg.checks.formulas.algorithms import Algorithm, Sum
from tabpg.checks.formulas.normalisation import Divisor, Drop, Normalisation, Scope
from tabpg.checks.formulas.rollout import Rollout, ratio_or_zero

# A fit with a coefficient this large has only found a way to make its sum constant.
_ABSURD = 1e9
# By whether V(s) is subtracted, and whether λ is 1.
_FAMILIES = {
    (True, False): ("GAE", Sum.GAE),
    (False, False): ("the λ-return", Sum.LAMBDA_RETURN),
    (True, True): ("the discounted return less V(s)", Sum.RETURNS_LESS_VALUES),
    (False, True): ("the discounted return", Sum.RETURNS),
}


@dataclass(frozen=True, eq=False)
class Reading:
    """weights = scale × normalisation(raw advantages), and `findings` are the departures.

    If `exact`, the raw advantages are those of `form`. Otherwise a recursion was fitted, `form` is
    the sound formula nearest to it, and `gamma` and `lam` are the constants that it really uses.
    """

    form: Form
    normalisation: Normalisation
    scale: float
    findings: tuple[Finding, ...]
    exact: bool = True
    gamma: float | None = None
    lam: float | None = None
    raw: Floats | None = None  # the fitted recursion's advantages, at every step

    def weights(self, rollout: Rollout) -> Floats:
        """The weights that this reading gives to a rollout."""
        return self.scale * self.normalisation.apply(rollout, self.form.compute(rollout))


def recognise(
    rollout: Rollout,
    weights: Floats,
    algorithm: Algorithm,
    tolerance: float = TOLERANCE,
    given: Floats | None = None,
    misread: bool = True,
) -> Reading | None:
    """Match the weights to one of the algorithm's formulas, under any known normalisation.

    `weights` has one entry per step, of which those outside `rollout.mask` are ignored. `given`
    are advantages that the code may have used as they are. This suits groups, and code that is
    sound. With `misread` it also tries the commonest faults inside a sum over time. For any other
    there, it gives None: go on to `measure_recursion`.

    >>> from tabpg.checks.formulas.algorithms import ALGORITHMS
    >>> rollout = Rollout.of([1, 2, 6, 5, 9, 2], [True] * 6, group=[0, 0, 0, 1, 1, 1])
    >>> pooled = rollout.rewards - rollout.rewards.mean()
    >>> [each.name for each in recognise(rollout, pooled, ALGORITHMS["dr-grpo"]).findings]
    ['groups-pooled']
    """
    weights, forms = np.where(rollout.mask, weights, 0), accepted_forms(algorithm, rollout)
    if given is not None:
        forms.insert(0, Form.of_given(given, rollout))
    if misread:
        forms += list(misread_forms(forms))
    raws = [(form, form.compute(rollout)) for form in forms]
    plain = [pair for pair in raws if multiple(weights, pair[1] * rollout.mask, tolerance)]
    search = NormalisationSearch(rollout, weights, tolerance)
    for form, raw in plain or raws:
        if found := search.find(raw):
            return judged(rollout, Reading(form, found[0], found[1], ()), algorithm)
    return None


def judged(rollout: Rollout, reading: Reading, algorithm: Algorithm) -> Reading:
    """The reading with its findings under this algorithm."""
    findings = [*reading.form.findings]
    findings += judge_normalisation(
        rollout, reading.normalisation, algorithm, reading.form.is_given
    )
    if reading.scale < 0:
        findings.append(FLIPPED_SIGN)
    return replace(reading, findings=tuple(findings))


def measure_recursion(
    rollout: Rollout,
    weights: Floats,
    algorithm: Algorithm,
    tolerance: float = TOLERANCE,
    recover: bool = False,
    symbol: str = "A",
) -> Reading | None:
    """Fit the coefficients at each kind of step, and name every difference from the algorithm's.

    Rewards and values must be in general position, as random ones are, with about ten steps of
    each kind and one γ and λ for all. With `recover`, the rollout's γ and λ are only a first
    guess, and the code's own are taken as right. It gives None if no recursion fits.

    >>> from tabpg.checks.formulas.advantages import gae
    >>> from tabpg.checks.formulas.algorithms import ALGORITHMS
    >>> rng = np.random.default_rng(0)
    >>> r, v, ahead = rng.normal(size=(3, 300))
    >>> ended, cut = rng.random((2, 300)) < 0.15
    >>> ahead = np.where(ended | cut, ahead, np.append(v[1:], 0.3))
    >>> seen = Rollout.of(r, ended, truncated=cut, values=v, next_values=ahead, gamma=0.9, lam=0.9)
    >>> faulty = gae(replace(seen, terminated=seen.done, gamma=0.99, lam=0.95))
    >>> reading = measure_recursion(seen, faulty, ALGORITHMS["unbiased"], recover=True)
    >>> round(reading.gamma, 6), round(reading.lam, 6), reading.findings[0].text
    (0.99, 0.95, 'At a truncated step, A takes 0 of V(s′), and should take γ.')
    """
    weights = np.where(rollout.mask, weights, 0)
    # Steps with weight 0 were either left out of the sum, or masked after it.
    readings = [
        _fitted(rollout, weights, dropped, algorithm, tolerance, recover, symbol)
        for dropped in dict.fromkeys([dropped_steps(rollout, weights), ()])
    ]
    return min(filter(None, readings), key=_faults, default=None)


def _faults(reading: Reading) -> int:
    return sum(not finding.practice for finding in reading.findings)


def _fitted(
    rollout: Rollout,
    full: Floats,
    dropped: tuple[Drop, ...],
    algorithm: Algorithm,
    tolerance: float,
    recover: bool,
    symbol: str,
) -> Reading | None:
    weights = full[~rollout.holes]
    recursion = BackwardSum(rollout[~rollout.holes], np.roll(rollout.holes, -1)[~rollout.holes])
    steps, gamma, lam = recursion.rollout, float(rollout.gamma[0]), float(rollout.lam[0])
    start = textbook(steps, gamma, lam, 1, True, True)
    fits = (
        (guess, recursion.fit(weights, start, nuisance, tolerance))
        for guess, nuisance in _nuisances(steps, weights, dropped, tolerance)
    )
    guess, fit = next((pair for pair in fits if pair[1]), (None, None))
    if fit is None or not fit.scale:  # The scale is 0 if most batches have no weights at all.
        return None
    choices = list(_comparisons(recursion, fit, algorithm, recover, symbol))
    for flipped in (True, False):
        allowed = [choice for choice in choices if flipped or choice[2] > 0]
        form, differences, sign = min(allowed, key=lambda choice: choice[1].distance())
        findings = name_differences(differences, guess is None or guess.discounted)
        # The sign is called flipped only if that leaves no difference without a name.
        if sign > 0 or not any(finding.name in GENERAL for finding in findings):
            break
    if abs(differences.measured).max() > _ABSURD:
        return None
    raw = np.zeros(len(rollout.rewards))
    raw[~rollout.holes] = recursion.evaluate(differences.measured)
    fitted = raw.copy()
    found = NormalisationSearch(rollout, full, 10 * tolerance).find(raw)
    if not found and guess and guess.baseline == Scope.NONE:
        factors = replace(guess, divisor=Divisor.NONE).factors(rollout)
        findings.append(_unknown_statistics(rollout, raw * factors, full))
        guess = replace(guess, whitened_mean=Scope.NONE)
    if found and not findings:
        # A kind of step that is too rare for its coefficients to be told apart may still be off.
        raw[~rollout.holes] = recursion.evaluate(differences.right)
        off = differs(full, found[1] * found[0].apply(rollout, raw), 1e-3 + 10 * tolerance)
        if off.any():
            text = f"{symbol} is not the formula's at {off.sum()} steps, too few to say why."
            findings.append(Finding("wrong-coefficient", text))
    normalisation, scale = found or (guess or Normalisation(), 1.0)
    own = differences.own_gamma
    own_lam = float(ratio_or_zero(differences.carry, own))
    form = replace(form, findings=tuple(findings))
    reading = Reading(form, normalisation, scale, (), False, own, own_lam, fitted)
    return judged(rollout, reading, algorithm)


def _unknown_statistics(rollout: Rollout, raw: Floats, weights: Floats) -> Finding:
    steps = rollout.mask & (rollout.batch == rollout.batch[rollout.mask.argmax()])
    design = np.column_stack([raw[steps], np.ones(steps.sum())])
    scale, shift = np.linalg.lstsq(design, weights[steps], rcond=None)[0]
    mean, spread = raw[steps].mean(), raw[steps].std()
    text = (
        "Each batch is shifted or scaled by numbers of its own. One whose A has the mean "
        f"{figure(mean)} and the deviation {figure(spread)} has the weights {figure(scale)} "
        f"(A − m) with m = {figure(round(-shift / scale, 6))}. Whitening has "
        f"{figure(1 / spread)}, and m is the mean."
    )
    return Finding("wrong-scale", text)


def _nuisances(
    rollout: Rollout, weights: Floats, dropped: tuple[Drop, ...], tolerance: float
) -> Iterator[tuple[Normalisation | None, Nuisance]]:
    """What may lie between the recursion and the weights. A shift is tried only if it shows."""
    batches = rollout.batch if rollout.has_batches else 0 * rollout.batch
    discounts = (False, True) if rollout.gamma[0] not in (0, 1) else (False,)
    for divisor, discounted in product((Divisor.NONE, Divisor.LENGTH), discounts):
        guess = Normalisation(discounted=discounted, dropped=dropped, divisor=divisor)
        factors = guess.factors(rollout)
        bare, kept = ratio_or_zero(weights, factors), 1.0 * (factors != 0)
        if agree(Blocks(rollout.episode).without(bare, kept), bare, 10 * tolerance):
            own = replace(guess, baseline=Scope.EPISODE)
            yield own, Nuisance(factors, rollout.episode, shifts=True)
        yield guess, Nuisance(factors, batches)
        if rollout.has_batches and divisor == Divisor.NONE:
            yield replace(guess, whitened_mean=Scope.STEPS), Nuisance(factors, batches, shifts=True)
    yield None, Nuisance((rollout.gamma * rollout.lam) ** rollout.t * rollout.mask, batches)


def _comparisons(
    recursion: BackwardSum, fit: Fit, algorithm: Algorithm, recover: bool, symbol: str
) -> Iterator[tuple[Form, Differences, float]]:
    """The fitted table beside each sound one, at each factor that it may plausibly be known to."""
    r = recursion.rollout
    rough = Differences(recursion, fit.table, fit.table, fit.errors, symbol)
    rewards = (Input.REWARD, Input.PREVIOUS_REWARD, Input.NEXT_REWARD)
    coefficients = [*map(rough.usual, rewards), -rough.usual(Input.VALUE)]
    relative = [size for size in coefficients if abs(size) > 1e-3 * max(map(abs, coefficients))]
    as_given = float(ratio_or_zero(1, fit.scale))
    # The first wins a tie. Where γ and λ are unknown, so is the unit of the weights.
    for size in [*relative, as_given] if recover else [as_given, *relative]:
        factors = np.where(np.arange(len(Input)) == Input.CARRY, 1, 1 / size)[:, None]
        table, slack = fit.table * factors, 2e-4 + 8 * fit.errors * abs(factors)
        # An input that the fit did without has the coefficient 0, wherever anything was measured.
        seen_at = np.isfinite(slack)
        unused = ~(seen_at | (table != 0)).any(axis=1, keepdims=True) & (recursion.inputs != 0)
        slack[unused & seen_at.any(axis=0)] = 2e-4
        carry, ahead = rough.carry, rough.usual(Input.NEXT_VALUE) / size
        has_values = bool(r.values.any())
        for critic in (1.0, 0.0) if has_values else (0.0,):
            seen = recursion
            if recover:
                gamma = float(np.clip(ahead + carry * (1 - critic) if has_values else carry, 0, 1))
                lam = float(np.clip(ratio_or_zero(carry, gamma), 0, 1))
                seen = BackwardSum(r.at(gamma, lam), recursion.before_hole)
            for form, right in _sound_tables(seen, algorithm, critic, carry):
                yield form, Differences(seen, table, right, slack, symbol), size * fit.scale


def _sound_tables(
    recursion: BackwardSum, algorithm: Algorithm, critic: float, carry: float
) -> Iterator[tuple[Form, Floats]]:
    r, sums = recursion.rollout, algorithm.sums
    gamma, lam = float(r.gamma[0]), float(r.lam[0])
    choices = []
    if (Sum.GAE if critic else Sum.LAMBDA_RETURN) in sums:
        choices.append((lam, True, True))
        if len(sums) == len(Sum) and gamma > 0 and -1e-4 <= carry <= gamma + 1e-4:
            choices.append((carry / gamma, True, True))
    if Sum.N_STEP in sums:
        choices.append((0.0, True, True))
    if (Sum.RETURNS_LESS_VALUES if critic else Sum.RETURNS) in sums or Sum.N_STEP in sums:
        boots = product((False, True), repeat=2) if Sum.N_STEP not in sums[:1] else [(True, True)]
        choices += [(1.0, at_limit, at_edge) for at_limit, at_edge in boots]
    for used, at_limit, at_edge in choices:
        title, family = _FAMILIES[bool(critic), abs(used - 1) < 1e-4]
        compute = _Textbook(None if used == lam else used, critic, at_limit, at_edge)
        table = textbook(r, gamma, used, critic, at_limit, at_edge)
        for crossed in _across_holes(table, recursion.before_hole, gamma, used, critic):
            yield Form(title, compute, at_limit, family=family), crossed


def _across_holes(
    table: Floats, before_hole: Flags, gamma: float, lam: float, critic: float
) -> Iterator[Floats]:
    """A masked step may be discounted across, or skipped with or without its value."""
    carry, ahead = gamma * lam, gamma * (1 - lam + critic * lam)
    ways = [(carry**2, gamma * (1 - lam), carry * ahead), (carry, 0, ahead), (carry, ahead, 0)]
    for way in ways if before_hole.any() else ways[:1]:
        crossed = table.copy()
        for row, value in zip(
            (Input.CARRY, Input.NEXT_VALUE, Input.FOLLOWING_VALUE), way, strict=True
        ):
            crossed[row, before_hole] = value
        yield crossed


@dataclass(frozen=True)
class _Textbook:
    """The sound recursion as a formula. With `lam=None` it takes each rollout's own."""

    lam: float | None
    critic: float
    at_limit: bool
    at_edge: bool

    def __call__(self, rollout: Rollout) -> Floats:
        lam = rollout.lam if self.lam is None else self.lam
        table = textbook(rollout, rollout.gamma, lam, self.critic, self.at_limit, self.at_edge)
        return BackwardSum(rollout, np.zeros_like(rollout.last)).evaluate(table)
