"""Reading a table of the score's weight against the ratio and the advantage's sign."""

from dataclasses import dataclass, replace

import numpy as np

from tabpg.arrays import Flags, Floats
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.numbers import figure
from tabpg.checks.formulas.objectives import RatioRule, Surrogate

USUAL_CLIPS = (0.04, 0.45)
_POWERS: dict[float, str] = {-1: "importance-ratio-inverted", 2: "importance-ratio-squared"}
# Which of (A > 0 below 1, A > 0 above, A < 0 below, A < 0 above) lose their gradient.
_MISPLACED_CLIPS = {
    (True, False, False, True): "max-for-min-in-clip",
    (True, True, True, True): "clip-without-minimum",
    (False, True, False, True): "minimum-before-advantage",
}
_UNEXPECTED = {
    Surrogate.ON_POLICY: "importance-ratio-missing",
    Surrogate.UNCLIPPED: "clip-missing",
    Surrogate.DUAL_CLIP: "dual-clip",
    Surrogate.GSPO: "sequence-level-ratio",
    Surrogate.CISPO: "clipped-importance-weight",
}


@dataclass(frozen=True, eq=False)
class RatioTable:
    """For some steps: the ratio, the advantage or its sign, and the weight over the advantage.

    The weight is that on the score, so at a ratio of 1 every sound loss has the factor 1.
    `sequence` holds the geometric mean of each step's episode's ratios, and `logp` its log π. Both
    are optional, and let more be recognised.

    >>> ratios, signs = np.tile([0.5, 0.9, 1.1, 1.5], 2), np.repeat([1, -1], 4)
    >>> table = RatioTable(ratios, signs, ratios * (abs(ratios - 1) < 0.2))
    >>> finding = table.explain((Surrogate.PPO,))[1][0]
    >>> finding.name, finding.text[:62]
    ('clip-without-minimum', 'At ratio 0.5 with A > 0 the weight is 0, and should be 0.5 A. ')
    """

    ratios: Floats
    signs: Floats
    factors: Floats
    sequence: Floats | None = None
    logp: Floats | None = None
    tolerance: float = 1e-3
    heads: int = 1

    def explain(
        self, accepted: tuple[Surrogate, ...], clip: tuple[float, float] | None = None
    ) -> tuple[RatioRule | None, list[Finding]]:
        """The rule that it follows, if it is a published one, and its departures from `accepted`.

        The rule's edges lie midway between the nearest ratios on their two sides: see `edges`.
        `clip` is the declared (low, high). Without it, any usual range passes.
        """
        rule, right = self._rule(), self.right_rule(accepted, clip)
        if rule is None:
            return None, [Finding(self._fault(), self._sentences(right))]
        if rule.surrogate != right.surrogate:
            name = _UNEXPECTED.get(rule.surrogate, "wrong-ratio-weight")
            points = self._sentences(right)
            if rule.surrogate == Surrogate.GSPO:  # Its weights are no function of the step's ratio.
                points = "Each step's weight should follow its own ratio."
            return rule, [Finding(name, f"It uses {rule.surrogate}. {points}")]
        if self._off(right).any():
            return rule, [Finding("wrong-clip-range", self._sentences(right))]
        return rule, []

    def right_rule(
        self, accepted: tuple[Surrogate, ...], clip: tuple[float, float] | None = None
    ) -> RatioRule:
        """The accepted rule that is nearest to the table."""
        clipping = tuple(s for s in accepted if s not in (Surrogate.ON_POLICY, Surrogate.UNCLIPPED))
        accepted = clipping if clip else accepted
        rule = self._rule()
        if rule is None or rule.surrogate not in accepted:
            unclipped = Surrogate.UNCLIPPED in accepted and not self._is(0.0).any()
            surrogate = Surrogate.UNCLIPPED if unclipped or not clipping else clipping[0]
            dual = 3.0 if surrogate == Surrogate.DUAL_CLIP else np.inf
            return RatioRule(surrogate, *(clip or self._usual_clip()), dual)
        if not clip and rule.surrogate not in (Surrogate.PPO, Surrogate.DUAL_CLIP):
            return rule
        low, high = clip or self._usual_clip()
        # CISPO is published without a lower bound.
        unbounded = rule.surrogate == Surrogate.CISPO and rule.low == 1
        return replace(rule, low=1.0 if unbounded else low, high=high)

    def edges(self, positive: bool, above: bool) -> tuple[float, float] | None:
        """For one sign and side of 1: the last ratio that keeps its gradient, and the first that
        loses it. It is None if none loses it."""
        side = ((self.signs > 0) == positive) & ((self.ratios > 1) == above)
        lost = side & self._is(0.0)
        if not lost.any():
            return None
        distances = abs(np.log(self.ratios))
        outer = self.ratios[lost][distances[lost].argmin()]
        kept = side & (distances < abs(np.log(outer)))
        return float(self.ratios[kept][distances[kept].argmax()] if kept.any() else 1), float(outer)

    def brackets(self) -> dict[str, list[float]]:
        """The bounds on each constant whose edge it shows: "clip", "clip_high" and "dual_clip"."""
        found = {}
        for name, side in {"clip": (False, False), "clip_high": (True, True)}.items():
            if edges := self.edges(*side):
                found[name] = sorted(abs(edge - 1) for edge in edges)
        if edges := self.edges(positive=False, above=True):
            found["dual_clip"] = list(edges)
        return found

    def _is(self, values: Floats | float) -> Flags:
        return abs(self.factors - values) <= self.tolerance * np.maximum(np.abs(values), 0.05)

    def _off(self, rule: RatioRule) -> Flags:
        return ~self._is(rule.factors(self._ratios_of(rule), self.signs))

    def _ratios_of(self, rule: RatioRule) -> Floats:
        if rule.surrogate == Surrogate.GSPO and self.sequence is not None:
            return self.sequence
        return self.ratios

    def _middle(self, positive: bool, above: bool, otherwise: float) -> float:
        edges = self.edges(positive, above)
        return sum(edges) / 2 if edges else otherwise

    def _clip(self, surrogate: Surrogate) -> RatioRule:
        low, high = 1 - self._middle(False, False, 0), self._middle(True, True, np.inf) - 1
        return RatioRule(surrogate, low, high, self._middle(False, True, np.inf))

    def _rule(self) -> RatioRule | None:
        rules = [RatioRule(Surrogate.UNCLIPPED), RatioRule(Surrogate.ON_POLICY)]
        clip = self._clip(Surrogate.PPO)
        if np.isfinite(clip.dual):
            beyond = clip.dual > 1 + min(clip.high, USUAL_CLIPS[1]) and self._has_dual_gap()
            if beyond:
                rules.append(replace(clip, surrogate=Surrogate.DUAL_CLIP))
        else:
            rules.append(clip)
        floor, cap = self.factors.min(initial=1), self.factors.max(initial=1)
        if floor > self.tolerance:
            floored = floor > self.ratios.min() * (1 + self.tolerance)
            rules.append(RatioRule(Surrogate.CISPO, 1 - floor if floored else 1.0, cap - 1))
        if self.sequence is not None:
            rules.append(replace(self, ratios=self.sequence)._clip(Surrogate.GSPO))
        return next((rule for rule in rules if not self._off(rule).any()), None)

    def _has_dual_gap(self) -> bool:
        """Whether A < 0 keeps its gradient at some ratio where A > 0 has lost it."""
        rising, falling = self.edges(True, True), self.edges(False, True)
        return falling is not None and (rising is None or falling[0] >= rising[1])

    def _is_clip(self, positive: bool, above: bool) -> bool:
        """Whether every ratio beyond the first that loses its gradient loses it too."""
        if (edges := self.edges(positive, above)) is None:
            return True
        beyond = self.ratios >= edges[1] if above else self.ratios <= edges[1]
        return bool(self._is(0.0)[beyond & ((self.signs > 0) == positive)].all())

    def _usual_clip(self) -> tuple[float, float]:
        """The loss's own range as far as it shows one and that is usual, and otherwise 0.2."""
        sides = []
        for above in (False, True):
            middles = (self._middle(positive, above, np.inf) for positive in (above, not above))
            widths = [abs(middle - 1) for middle in middles]
            sides.append(next((w for w in widths if USUAL_CLIPS[0] < w < USUAL_CLIPS[1]), 0.2))
        return sides[0], sides[1]

    def _fault(self) -> str:
        lost = self._is(0.0)

        def follows(values: Floats) -> bool:
            capped = np.minimum(values, self.factors.max())
            return (
                bool((self._is(values) | lost).all() or self._is(capped).all()) and not lost.all()
            )

        if follows(self.ratios):
            sides = [(sign, above) for sign in (True, False) for above in (False, True)]
            if not all(self._is_clip(*side) for side in sides):
                return "wrong-ratio-weight"
            clipped = tuple(self.edges(*side) is not None for side in sides)
            return _MISPLACED_CLIPS.get(clipped, "wrong-ratio-weight")  # type: ignore[arg-type]
        for power, name in (_POWERS | {1 / self.heads: "ratio-per-head"}).items():
            if follows(self.ratios**power):
                return name
        if self.logp is not None and follows(self.ratios * (1 + self.logp)):
            return "importance-weight-not-detached"
        return "wrong-ratio-weight"

    def _sentences(self, right: RatioRule) -> str:
        """One point of the table for each sign and side on which it is off."""
        ratios = self._ratios_of(right)
        wanted, off, sentences = right.factors(ratios, self.signs), self._off(right), []
        for positive in (True, False):
            for typical in (0.5, 1.5):
                side = off & ((self.signs > 0) == positive) & ((ratios > 1) == (typical > 1))
                if side.any():
                    i = np.flatnonzero(side)[abs(ratios[side] - typical).argmin()]
                    sentences.append(
                        f"At ratio {ratios[i]:.3g} with A {'>' if positive else '<'} 0 the weight "
                        f"is {_times_a(self.factors[i])}, and should be {_times_a(wanted[i])}."
                    )
        return " ".join(sentences)


def _times_a(factor: float) -> str:
    if abs(factor) < 1e-4:
        return "0"
    return "A" if abs(factor - 1) < 1e-4 else f"{figure(float(f'{factor:.3g}'))} A"
