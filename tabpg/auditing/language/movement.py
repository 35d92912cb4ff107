"""Explaining the weights of a policy that has moved: the KL term, and what is done with ratios."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import least_squares, minimize_scalar
from scipy.special import expit

from tabpg.arrays import Flags, Floats
from tabpg.auditing.language.advantages import Still
from tabpg.auditing.language.forward import reference_eras
from tabpg.auditing.language.recording import FULL_TOLERANCE, Stage
from tabpg.auditing.language.weighting import Weighting
from tabpg.auditing.report import Unseen
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.numbers import figure
from tabpg.checks.diagnosis.ratios import RatioTable
from tabpg.checks.formulas.normalisation import Divisor, Drop, Scope
from tabpg.checks.formulas.objectives import KL, RatioRule, Surrogate, sequence_ratios
from tabpg.checks.formulas.rollout import Rollout, ratio_or_zero, total

KLWeights = Callable[[Rollout, Floats], Floats]
_BETAS = np.outer([1, -1], 4.0 ** np.arange(-6, 1)).ravel()
_LEAST_TOKENS = 25
_NEAR = 0.17  # The usual clip does not act this close to a ratio of 1.
_MISPLACED = "It is the gradient of no KL. Put k1, summed over the answer, in the reward."


def _k3(k1: Floats) -> Floats:
    return np.exp(-k1) + k1 - 1


# Each term's weight on the score, and what is wrong with it.
_IN_LOSS: list[tuple[str, KLWeights, str | None]] = [
    *((kind, kind.weights, None) for kind in (KL.K3, KL.K2, KL.TO_GO, KL.EPISODE)),
    (KL.ABSOLUTE, KL.ABSOLUTE.weights, "It is the gradient of no KL. Use k2 or k3."),
    (
        "k3 with its ratio inverted",
        lambda _, k1: np.expm1(k1),
        "k3 is r − 1 − log r with r = ref/π.",
    ),
    ("k3 with the sign of its log flipped", lambda _, k1: -1 - np.exp(-k1), "k3 is r − 1 − log r."),
    ("k3, detached, in the advantage", lambda _, k1: _k3(k1), _MISPLACED),
]
_IN_REWARD: list[tuple[str, KLWeights, str | None]] = [
    *((kind, kind.weights, None) for kind in (KL.EPISODE, KL.TO_GO)),
    (KL.K2, KL.K2.weights, None),
    (
        f"{KL.EPISODE}, unless it is cut",
        lambda r, k1: KL.EPISODE.weights(r, k1) * ~Drop.CUT_EPISODE.steps(r),
        None,
    ),
    ("k3 in the reward", lambda r, k1: total(r.episode, _k3(k1)), _MISPLACED),
    ("k2 in the reward", lambda r, k1: total(r.episode, k1**2 / 2), _MISPLACED),
    (
        "the answer's mean k1 in the reward",
        lambda r, k1: total(r.episode, k1) / total(r.episode, r.mask),
        _MISPLACED,
    ),
]


@dataclass(frozen=True, eq=False)
class Penalty:
    """A KL term. In the loss, it takes beta × `factors` × `term` from each weight."""

    name: str
    beta: float
    term: KLWeights
    factors: Floats | float = 0.0
    in_reward: bool = False
    fault: str | None = None
    is_split: bool = False


class Moved:
    """`unit` is the weighting's scale without any leave-one-out factor."""

    def __init__(self, still: Still, fit: Weighting, unit: float) -> None:
        self.still, self.fit, self.unit = still, fit, unit
        self.findings: list[Finding] = []
        self.penalty: Penalty | None = None
        self.saw_penalty = False
        self.surrogate: str | None = None
        self.rule: RatioRule | None = None
        self.constants: dict[str, float] = {}
        evidence = still.evidence
        self.steps, self.at = evidence.trained.rollout, evidence.trained.index
        self.weights, self.tolerance = evidence.split.weights, still.tolerance
        logp, everything = evidence.logp(evidence.trained.version), slice(None)
        old = evidence.sampled_logp(evidence.sampled.version, None, everything)
        self.logp, self.ratios, self.k1 = logp, np.exp(logp - old[self.at]), logp - evidence.logp(0)
        self.old_k1 = old - evidence.sampled_logp(0, None, everything)
        self.is_fresh = total(self.steps.episode, abs(logp - old[self.at])) < 1e-5
        known = evidence.trained.is_certain & still.kept & fit.advantage.is_known[self.at]
        self.known = known & ~evidence.at_stage(Stage.STILL)
        eras = reference_eras(evidence.seen)
        if eras and max(eras) < evidence.sampled.era[self.at].max():  # It was refreshed then.
            self.known &= evidence.sampled.era[self.at] <= max(eras)
        # A KL in a tied group's rewards is divided by its own deviation, which may be rounding.
        is_divided = fit.advantage.normalisation.deviation == Scope.GROUP
        self.is_steady = ~(fit.advantage.is_tied[self.at] & is_divided)
        # With no baseline of its own, a constant in every weight is one. Otherwise it is k1's.
        offset = 0.0 if still.varies else float(fit.offsets[0])
        self.offset = offset * (abs(offset) > self.tolerance / 3 * self._advantage_size())
        self.has_baseline = fit.advantage.normalisation.baseline != Scope.NONE

    def find_penalty(self) -> None:
        fresh, stale = self.known & self.is_fresh, self.known & ~self.is_fresh
        attempts: list[tuple[Flags, Floats | float]] = [(fresh, 1.0)]
        if fresh.sum() < _LEAST_TOKENS:  # The sampler is a copy that lags.
            attempts = [
                (stale & (abs(self.ratios - 1) < _NEAR), self.ratios),
                (stale, 1.0),
            ]
        attempts = [pair for pair in attempts if pair[0].sum() >= _LEAST_TOKENS / 2]
        for used, ratios in attempts:
            self.saw_penalty, self.penalty = self._best_penalty(used, ratios)
            is_pair = self.fit.advantage.group_size == 2 and not self.is_steady.all()
            if is_pair and self.penalty and self.penalty.in_reward:
                # The standardised rewards of a pair keep only their order, which tells no β.
                self.saw_penalty, self.penalty = False, None
                return
            if self.saw_penalty:
                self.findings += self._judge_penalty()
                return
        if attempts:
            self.findings.append(self._explain_fresh(attempts[0][0]))

    def find_rule(self, accepted: tuple[Surrogate, ...]) -> None:
        """Tabulate the weight against the ratio, for each way in which the KL term may use it."""
        used = self.known & ~self.is_fresh & self.is_steady
        if used.sum() < 2 * _LEAST_TOKENS:
            return
        outcomes: list[tuple[float, int, list[Finding]]] = []
        for advantage, added in self._stale_parts(used):
            size = np.sqrt(np.mean(advantage[used] ** 2))
            clear = used & (abs(advantage) > 0.05 * size)
            # Rounding would swamp the smaller part of a weight.
            if self.tolerance > FULL_TOLERANCE:
                part = abs(advantage) * np.minimum(self.ratios, 1)
                clear &= (part > 0.3 * size) & (part > 2 * abs(added)) & (self.ratios > 0.3)
            factors = (self.weights - added)[clear] / advantage[clear]
            factors[abs(factors) < 3 * self.tolerance] = 0
            signs = np.sign(advantage * self.unit)[clear]
            for whole, table in self._tables(clear, signs, factors):
                rule, findings = _without_doubt(table, self.tolerance).explain(accepted)
                if rule is not None:
                    self._adopt(table, rule, findings, whole)
                    return
                usual = [0 * table.ratios, table.ratios, 1 / table.ratios]
                is_plain = np.isclose(table.factors, usual, table.tolerance).any(axis=0)
                outcomes.append((is_plain.mean(), -len(outcomes), findings))
            if self._is_smooth(clear, signs, factors):
                return
        if self.still.varies:
            raise Unseen(
                "Each update has a scale of its own, which hides what is done with ratios."
            )
        self.findings += self._explain_stale(used) or max(outcomes)[2]

    def _advantage_size(self) -> float:
        values = self.fit.scales * self.fit.advantage.values()[self.at]
        return float(np.sqrt(np.mean(values[self.fit.used] ** 2)))

    def _policy_term(self, penalty: Floats | float = 0.0) -> Floats:
        scale = self.fit.scales[self.fit.used].mean()
        values = scale * self.fit.advantage.values(penalty)[self.at]
        return self.fit.aggregation.factors * (values + self.offset * (not self.has_baseline))

    def _constant(self) -> Floats:
        return self.fit.aggregation.factors * self.offset * self.has_baseline

    def _per_update(self, term: Floats) -> Floats:
        """The columns that give each update a scale and a baseline, if it has its own."""
        updates = self.steps.batch == np.unique(self.steps.batch[self.known])[:, None]
        columns = np.vstack([updates * term, updates * self.fit.aggregation.factors])
        return columns.T if self.still.varies else columns.T[:, :0]

    def _best_penalty(self, used: Flags, ratios: Floats | float) -> tuple[bool, Penalty | None]:
        """Whether any fits, and which. Errors are relative, as half precision's are."""
        size = abs(self.weights[used]) + 0.1 * np.sqrt(np.mean(self.weights[used] ** 2))

        def fit(
            term: Floats, column: Floats, at: Flags | slice = slice(None)
        ) -> tuple[float, float]:
            design = (
                np.column_stack([column, self._per_update(term * ratios)])[used] / size[:, None]
            )
            left = (self.weights - term * ratios - self._constant())[used] / size
            found = np.linalg.lstsq(design[at], left[at])[0]
            errors = np.sort((left - design @ found)[at] ** 2)
            return float(np.sqrt(errors[: len(errors) - len(errors) // 30].mean())), float(found[0])

        plain = self._policy_term()
        without, options = fit(plain, 0 * plain)[0], []
        if without < self.tolerance / 5:
            return True, None
        means = [self.fit.aggregation, *self.still.aggregations]
        for mean, (name, term, fault) in ((mean, each) for mean in means for each in _IN_LOSS):
            for power in (0, 1) if np.ndim(ratios) else (0,):
                factors = abs(self.unit) * mean.factors
                misfit, beta = fit(plain, -factors * term(self.steps, self.k1) * ratios**power)
                is_split = mean.divisor == Divisor.MICRO_BATCH and mean is not self.fit.aggregation
                options.append((misfit, Penalty(name, beta, term, factors, False, fault, is_split)))
        for name, term, fault in _IN_REWARD if min(o[0] for o in options) > 2e-5 else ():
            column = term(self.fit.advantage.rollout, self.old_k1)

            def misfit_at(beta: float, column: Floats = column) -> float:
                return (
                    fit(self._policy_term(beta * column), 0 * plain, self.is_steady[used])[0] ** 2
                )

            start = min(_BETAS, key=misfit_at)
            bounds = min(start / 4, start * 4), max(start / 4, start * 4)
            search = minimize_scalar(misfit_at, bounds=bounds, options={"xatol": 1e-8})
            options.append((search.fun**0.5, Penalty(name, search.x, term, 0.0, True, fault)))
        least = min(misfit for misfit, _ in options)
        if without < min(2 * least, 2 * self.tolerance):
            return True, None
        chosen = next(each for misfit, each in options if misfit <= 1.3 * least + 1e-6)
        return (True, chosen) if least < 3 * self.tolerance else (False, None)

    def _judge_penalty(self) -> Iterator[Finding]:
        penalty, constant = self.penalty, -self.offset * self.has_baseline / abs(self.unit)
        if (
            constant
            and penalty
            and penalty.name == KL.K2
            and abs(constant / penalty.beta - 1) < 0.1
        ):
            self.penalty = replace(penalty, name=KL.K1_PLUS_ONE)
        elif constant and not (penalty and penalty.fault):
            text = (
                f"{figure(-constant)} is added to every advantage, as when k1 = log π − log ref is "
                "used as a loss for the KL. In expectation that has no gradient."
            )
            yield Finding("kl-estimate-as-loss", text)
        if penalty and penalty.fault:
            yield Finding("wrong-kl-estimator", f"The KL term is {penalty.name}. {penalty.fault}")
        if penalty and penalty.beta < 0:
            text = f"The KL term has the coefficient {figure(penalty.beta)}, whose sign pushes the"
            yield Finding("flipped-kl-sign", f"{text} policy away from the reference.")
        if penalty and penalty.is_split:
            text = "The KL term is divided by the number of tokens in its micro-batch."
            yield Finding("micro-batch-token-mean", text)

    def _explain_fresh(self, used: Flags) -> Finding:
        ratios = np.exp(self.k1)
        if self._best_penalty(used & (abs(ratios - 1) < _NEAR), ratios)[0]:
            text = (
                "The ratio of a fresh answer is not 1: its old log-probabilities are those of the "
                "reference, or of a copy that is never refreshed. Use the policy that sampled it."
            )
            return Finding("stale-old-policy", text)
        if self.still.varies:
            raise Unseen("Each update has a scale of its own, which hides the KL term.")
        gaps = (self.weights - self._policy_term()) / self.unit
        gaps = ratio_or_zero(gaps, self.fit.aggregation.factors)
        points = np.flatnonzero(used)[np.argsort(self.k1[used])][[0, used.sum() // 2, -1]]
        shown = "; ".join(f"{figure(gaps[i])} at {figure(self.k1[i])}" for i in points)
        text = (
            "Once the policy has left the reference, the weights of fresh answers change as under "
            f"no KL estimator. The change against log π − log ref is {shown}. Check the KL term, "
            "the reference's log-probabilities, and that the old ones are the sampler's."
        )
        return Finding("wrong-regulariser", text)

    def _stale_parts(self, used: Flags) -> Iterator[tuple[Floats, Floats]]:
        """What the rule for ratios multiplies, and what is added to that."""
        penalty, constant, term = self.penalty, self._constant(), self._policy_term()
        added = before = 0 * term
        if penalty and penalty.in_reward:
            column = penalty.term(self.fit.advantage.rollout, self.old_k1)
            term = self._policy_term(penalty.beta * column)
        elif penalty:
            added = -penalty.beta * penalty.factors * penalty.term(self.steps, self.k1)
            before = (
                -penalty.beta * penalty.factors * penalty.term(self.steps, self.old_k1[self.at])
            )
        ways = [(term, added + constant)]
        if added.any() or constant.any():
            ways += [(term, (added + constant) * self.ratios), (term + before, constant)]
            ways += [(term + added, constant), (term, before)]
        for advantage, extra in ways:
            if self.still.varies:
                near, columns = used & (abs(self.ratios - 1) < _NEAR), self._per_update(term)
                target = (self.weights - extra) / self.ratios
                is_told = total(self.steps.batch, near & self.steps.starts) > 3
                yield columns @ np.linalg.lstsq(columns[near], target[near])[0] * is_told, extra
            else:
                yield advantage, extra

    def _tables(
        self, at: Flags, signs: Floats, factors: Floats
    ) -> Iterator[tuple[bool, RatioTable]]:
        """One with each token's ratio, and one with its whole answer's."""
        geometric = sequence_ratios(self.steps, self.ratios)
        whole = geometric ** total(self.steps.episode, self.steps.mask)
        tolerance = min(30 * self.tolerance, 0.15)
        for is_whole, ratios, sequence in (
            (False, self.ratios, geometric[at]),
            (True, whole, None),
        ):
            table = RatioTable(ratios[at], signs, factors, sequence, self.logp[at], tolerance)
            yield is_whole, table

    def _adopt(
        self, table: RatioTable, rule: RatioRule, faults: list[Finding], whole: bool
    ) -> None:
        self.findings += faults
        scope = " on the whole answer's ratio" if whole else ""
        self.rule, self.surrogate = rule, rule.surrogate + scope
        if rule.surrogate == Surrogate.CISPO:
            self.constants = {"clip": round(rule.low, 3), "clip_high": round(float(rule.high), 3)}
        if rule.surrogate == Surrogate.GSPO and table.sequence is not None:
            table = replace(table, ratios=table.sequence)
        for name, (low, high) in table.brackets().items():
            self.constants[name] = _roundest(low - self.tolerance, high + self.tolerance)

    def _is_smooth(self, at: Flags, signs: Floats, factors: Floats) -> bool:
        """SAPO's gate and VESPO's kernel, each with constants of its own for each sign."""
        ratios, whole = self.ratios[at], total(self.steps.episode, np.log(self.ratios))[at]
        side = (signs > 0).astype(int)

        def sapo(x: Floats) -> Floats:
            gate = expit(x[side] * (ratios - 1))
            return 4 * gate * (1 - gate) * ratios

        def vespo(x: Floats) -> Floats:
            return np.exp(x[side] * whole + x[side + 2] * (1 - np.exp(whole)))

        def errors(curve: Callable[[Floats], Floats], x: Floats) -> Floats:
            return curve(x) - factors

        for name, curve, start in [
            ("SAPO's gate", sapo, [1.0] * 2),
            ("VESPO's kernel", vespo, [2.0] * 4),
        ]:
            fit = least_squares(partial(errors, curve), start, bounds=(0.05, 50))
            if np.sqrt(np.mean(fit.fun**2)) < 3 * self.tolerance:
                self.surrogate = name
                return True
        return False

    def _explain_stale(self, used: Flags) -> list[Finding]:
        """A KL term towards the policy that sampled is 0 for fresh answers."""
        near = used & (abs(self.ratios - 1) < _NEAR)
        reference, self.k1 = self.k1, np.log(self.ratios)
        penalty = None if self.penalty else self._best_penalty(near, self.ratios)[1]
        self.k1 = reference
        text = (
            "The KL term is measured from the policy that sampled the answer, so it is 0 for fresh "
            "ones. Measure it from a reference that is a frozen copy."
        )
        return [Finding("reference-follows-policy", text)] if penalty else []


def _without_doubt(table: RatioTable, noise: float) -> RatioTable:
    """Leave out the ratios that rounding could put on either side of a clip's edge."""
    clear = np.ones(len(table.ratios), bool)
    for ratios in (table.ratios, table.sequence):
        for side in np.ndindex(2, 2):
            if ratios is not None and (
                edges := replace(table, ratios=ratios).edges(*map(bool, side))
            ):
                own = (table.signs > 0) == side[0]
                clear &= ~own | (abs(np.log(ratios / edges[1])) > 3 * noise * (noise > 1e-3) - 1e-9)
    columns: dict[str, Any] = {
        k: v[clear] for k, v in vars(table).items() if isinstance(v, np.ndarray)
    }
    return replace(table, **columns)


def _roundest(low: float, high: float) -> float:
    """A number of few digits between two others, and the usual 0.2 if that is one."""
    middle = (low + high) / 2
    options = [0.2, float(round(middle)), *(round(middle, digits) for digits in range(2, 8))]
    return next((each for each in options if each and low <= each <= high), middle)
