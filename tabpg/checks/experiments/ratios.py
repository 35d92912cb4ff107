"""How the weights change when the episodes came from another policy."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from tabpg.arrays import Floats
from tabpg.checks.diagnosis.advantages import Reading
from tabpg.checks.diagnosis.findings import GENERAL, Finding
from tabpg.checks.diagnosis.numbers import agree, figure
from tabpg.checks.diagnosis.ratios import RatioTable
from tabpg.checks.experiments.extremes import Formula, read_far_ratios
from tabpg.checks.experiments.impulses import explain
from tabpg.checks.formulas import advantages as formulas
from tabpg.checks.formulas.algorithms import Sum
from tabpg.checks.formulas.objectives import RatioRule, Surrogate, sequence_ratios
from tabpg.checks.probes.outputs import Outputs
from tabpg.checks.probes.survey import Survey
from tabpg.checks.probes.trial import Trial

# None lies on the edge of a usual clip, and the last few lie beyond any usual dual clip.
RATIOS = [0.3, 0.5, 0.573, 0.684, 0.773, 0.834, 0.923, 0.974, 1.026, 1.077, 1.166, 1.227, 1.316]
RATIOS += [1.427, 1.55, 2.2, 3.5, 6.0, 12.0]
_DWARFING = 1e8


class _Tabulated(NamedTuple):
    """A table, how its weights were read, and one of the pairs of trials behind it."""

    table: RatioTable
    weigh: Formula
    pair: tuple[Trial, Trial]


def stale_trials(survey: Survey, sign: float = 1.0, size: float = 1) -> list[tuple[Trial, Trial]]:
    """Pairs of trials, on-policy and not, in which each sign of the weight meets every ratio."""
    ratios, pairs, rng = list(RATIOS), [], np.random.default_rng(2)
    if survey.options.clip:
        low, high = survey.options.clip
        ratios += [(1 - low) ** share for share in (0.95, 1.05) if 0.01 < low < 1]
        ratios += [(1 + high) ** share for share in (0.95, 1.05) if high > 0.01]
    used = {True: 0, False: 0}
    trials = survey.trials if size == 1 else [trial.times(size) for trial in survey.trials]
    for seed, trial in enumerate(trials * 20):
        if min(used.values()) >= len(ratios) and seed >= 2:
            break
        if survey.options.level != "advantages":
            # One advantage for each episode suits a ratio of the whole episode too.
            trial = replace(trial.with_one_advantage(), chosen=Outputs.of(trial.calls, seed + 1))
        weights, episode = sign * survey.weights(trial), trial.calls.episode
        # Some episodes have one ratio throughout, so that their mean ratio gets far from 1 too.
        chosen = rng.choice(ratios, episode.max() + 1)[episode]
        free = (abs(weights) > 0.02 * abs(weights).max()) & (episode % 4 != 3)
        for positive in used:
            steps = rng.permutation(np.flatnonzero(free & ((weights > 0) == positive)))
            chosen[steps] = np.roll(ratios, -used[positive])[np.arange(len(steps)) % len(ratios)]
            used[positive] += len(steps)
        stale = replace(trial, log_ratios=np.log(chosen))
        if "ref_logp" in survey.user.read:
            # A KL term may read the new or the old log-probability. The reference follows that one.
            both = stale, replace(stale, k1=stale.log_ratios)
            stale = min(both, key=lambda each: abs(survey.unrewarded(each)).sum())
        pairs.append((trial, stale))
    return pairs


def read_first_ratio(survey: Survey) -> bool:
    """Whether the on-policy ratio lies inside the loss's clip, if it has one."""
    first = survey.trials[0]
    if survey.options.level != "loss" or "old_logp" not in survey.user.read:
        return True
    counted = survey.rollout.mask & (survey.advantages != 0)
    silent = survey.all_weights()[counted] == 0
    if silent.mean() < 0.1:
        return True
    rough = _clip_edges(survey, -4, 4)
    if not (edges := rough and _clip_edges(survey, min(rough) - 0.5, max(rough) + 0.5)):
        return True
    low, high = edges
    if low < 0 < high:
        return True
    text = f"Before any update its clip silences {silent.mean():.0%} of the steps."
    if 0.15 < high - low < 1:  # The range has a usual width, and lies elsewhere.
        ratio = float(f"{np.exp(-(low + high) / 2):.1g}")
        text += f" It acts as if its ratio were about {figure(ratio)} there, and that should be 1."
        survey.fault("wrong-old-log-probability", text)
    else:
        survey.fault("wrong-clip-range", f"{text} The ratio must be 1 there, inside the range.")
    survey.show(first, first.advantages, survey.weights(first))
    return False


def _clip_edges(survey: Survey, least: float, most: float) -> tuple[float, float] | None:
    """Of log-ratios in a range, the least at which A < 0 counts and the most at which A > 0 does.

    It is None unless all that lie on the inner side of those count too.
    """
    rng, signs = np.random.default_rng(5), np.sign(survey.advantages) * survey.rollout.mask
    spread = [replace(t, log_ratios=rng.uniform(least, most, len(t.k1))) for t in survey.trials]
    logs, live = np.concatenate([t.log_ratios for t in spread]), survey.all_weights(spread) != 0
    gains, losses = signs > 0, signs < 0
    low, high = logs[losses & live].min(initial=np.inf), logs[gains & live].max(initial=-np.inf)
    is_clip = live[gains & (logs < high)].all() and live[losses & (logs > low)].all()
    return (low, high) if is_clip and np.isfinite(low - high) else None


def read_ratios(survey: Survey, reading: Reading | None) -> tuple[RatioRule | None, list[Finding]]:
    """Tabulate a loss's weight against the ratio and the advantage's sign."""
    options, sign = survey.options, np.sign(reading.scale) if reading else 1.0
    if (
        not survey.user.read & {"old_logp", "old_head_logp"}
        and Surrogate.ON_POLICY in options.surrogates
        and not options.clip
    ):
        return RatioRule(Surrogate.ON_POLICY), []
    tables = _tables(survey, sign)
    if (plain := next(tables, None)) is None:
        return None, []

    def has_a_name(table: RatioTable) -> bool:
        findings = table.explain(options.surrogates, options.clip)[1]
        return not any(each.name in GENERAL for each in findings)

    table, weigh, (fresh, stale) = next(
        (each for each in chain([plain], tables) if has_a_name(each.table)), plain
    )
    rule, findings = table.explain(options.surrogates, options.clip)

    def following(rule: RatioRule, trial: Trial) -> Floats:
        weights, own = weigh(fresh), np.exp(trial.log_ratios)
        own = sequence_ratios(trial.rollout, own) if rule.surrogate == Surrogate.GSPO else own
        return weights * rule.factors(own, sign * weights)

    if findings:
        right = table.right_rule(options.surrogates, options.clip)
        survey.show(stale, following(right, stale), weigh(stale))
    elif rule:
        read_far_ratios(survey, stale, partial(following, rule), weigh)
    return rule, findings


def _tables(survey: Survey, sign: float) -> Iterator[_Tabulated]:
    """A term that adds to the advantages, such as a baseline, may lie on either side of the clip.

    It is subtracted, then left in, and last dwarfed, which suits terms on both sides.
    """
    pairs = stale_trials(survey, sign)
    if not (table := _tabulate(survey, pairs, survey.weights, sign)):
        return
    yield _Tabulated(table, survey.weights, pairs[0])
    if not survey.has_offset:
        return
    if table := _tabulate(survey, pairs, survey.raw_weights, sign):
        yield _Tabulated(table, survey.raw_weights, pairs[0])
    if _adds_to_advantages(survey):
        pairs = stale_trials(survey, sign, _DWARFING)
        if table := _tabulate(survey, pairs, survey.weights, sign):
            yield _Tabulated(table, survey.weights, pairs[0])


def _adds_to_advantages(survey: Survey) -> bool:
    first = survey.trials[0]
    if survey.options.level != "loss" or survey.is_imprecise:
        return False
    offset = survey.offset(first)
    return agree(offset - first.head.split(offset)[1], offset, 0.01)


def _tabulate(
    survey: Survey, pairs: list[tuple[Trial, Trial]], weigh: Formula, sign: float
) -> RatioTable | None:
    fresh, stale = zip(*pairs, strict=True)
    before, after = (np.concatenate([weigh(trial) for trial in side]) for side in (fresh, stale))
    ratios = np.exp(np.concatenate([trial.log_ratios for trial in stale]))
    used = abs(before) > 0.02 * abs(before).max()
    if not used.any():
        return None
    return RatioTable(
        ratios[used],
        sign * before[used],
        after[used] / before[used],
        np.concatenate([sequence_ratios(t.rollout, np.exp(t.log_ratios)) for t in stale])[used],
        tolerance=max(1e-3, 10 * survey.tolerance),
        heads=len(stale[0].outputs.parts(stale[0].scoring)),
    )


def read_traces(survey: Survey, reading: Reading | None) -> str:
    """Hold an advantage function to V-trace, and give the caps that it was found to have."""
    stale = stale_trials(survey)[0][1]
    ends, ratios = stale.rollout.ends & stale.calls.mask, np.exp(stale.log_ratios)
    # With a reward at each episode's last step and nothing else, that step's weight is its factor.
    paid = replace(stale.times(0), rewards=ends.astype(float))
    fresh, weights = survey.weights(replace(paid, log_ratios=0 * ratios)), survey.weights(paid)
    kept, dropped = ends & (fresh != 0), ends & (fresh == 0)
    table = RatioTable(ratios[kept], np.ones(kept.sum()), weights[kept] / fresh[kept])
    if not kept.any():
        return ""
    cap = table.factors.max() if table.factors.max() < 0.999 * table.ratios.max() else np.inf
    sound = bool(reading and reading.exact and all(each.practice for each in reading.form.findings))
    capped = agree(table.factors, np.minimum(table.ratios, cap), 1e-3)
    if not capped and not (reading and reading.normalisation.standardises):
        findings = table.explain((Surrogate.CISPO,), (1.0, 0.0))[1]
        # A fault in the sum bends this table too, into no shape that has a name.
        survey.findings += [each for each in findings if sound or each.name not in GENERAL]
        survey.show(paid, np.minimum(ratios, 1) * fresh * ends, weights * ends)
        return ""
    if reading is None or not sound:
        survey.missed.append("the ratios inside its trace, which a fault in its sum hides")
        return ""
    full_step = any(each.name == "td-on-lambda-return" for each in reading.findings)

    def formula(trial: Trial, rho: float, c: float, outer: float) -> Floats:
        """On-policy it is the reading. `outer` caps the ratio of a policy weight, if it is one."""
        rollout, own = trial.rollout, np.exp(trial.log_ratios) * ~dropped
        if reading.form.family == Sum.RETURNS_LESS_VALUES:
            rollout = replace(rollout, lam=np.ones(len(own)))
        errors, raw = formulas.td_errors(rollout), formulas.vtrace(rollout, own, rho, c)[1]
        if outer:
            reach = rollout.gamma * (1 if full_step else rollout.lam)
            raw = np.minimum(own, outer) * (errors + reach * formulas.next_in_episode(rollout, raw))
        raw = raw + rollout.values * (reading.form.family == Sum.LAMBDA_RETURN)
        return reading.scale * reading.normalisation.apply(rollout, raw)

    caps, weights = dict.fromkeys((1.0, float(cap), 2.0, np.inf)), survey.weights(stale)
    choices = product(caps, caps, (0.0, *caps))
    rho, c, outer = min(choices, key=lambda each: np.sum((weights - formula(stale, *each)) ** 2))
    fitted = partial(formula, rho=rho, c=c, outer=outer)
    if agree(weights, fitted(stale), 3 * survey.tolerance):
        _judge_targets(survey, stale, ratios * ~dropped, rho, c)
        read_far_ratios(survey, stale, fitted, survey.weights)
        return f", with ratios capped at {figure(rho)} on δ and at {figure(c)} in the trace"
    survey.show(stale, fitted(stale), weights)
    found = explain(survey, lambda trial, _: fitted(trial), reading.scale, trials=[stale])
    text = f"It is right on-policy, and no V-trace at other ratios. {found.text if found else ''}"
    survey.fault("wrong-ratio-weight", text)
    return ""


def _judge_targets(survey: Survey, stale: Trial, ratios: Floats, rho: float, c: float) -> None:
    if (cells := survey.results(stale).get("targets")) is None:
        return
    targets = cells[stale.calls.cell]
    rollouts = stale.rollout, replace(stale.rollout, lam=np.ones(len(ratios)))
    caps = product(rollouts, {rho, 1.0, 2.0, np.inf}, {c, 1.0})
    sound = [(stale.values + formulas.vtrace(r, ratios, a, b)[1]) * r.mask for r, a, b in caps]
    if not any(agree(targets, each, 3 * survey.tolerance) for each in sound):
        step = int(abs(targets - sound[0]).argmax())
        text = (
            f"At a step with the ratio {figure(ratios[step])}, its value target is "
            f"{figure(targets[step])}, and V-trace's is {figure(sound[0][step])}."
        )
        survey.fault("wrong-value-targets", text)
