"""Explaining the weights of a policy that has not moved, where every ratio is 1 and the KL is 0."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import entr, log_softmax, softmax

from tabpg.arrays import Flags, Floats, Integers
from tabpg.auditing.language import tree
from tabpg.auditing.language.recording import HALF_TOLERANCE, Stage, Transcript
from tabpg.auditing.language.scores import GradientParts, Sampled, Trained
from tabpg.auditing.language.weighting import (
    Advantage,
    Search,
    Weighting,
    advantages,
    aggregations,
    count_within,
)
from tabpg.auditing.report import Unseen
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.diagnosis.normalising import dropped_steps
from tabpg.checks.diagnosis.numbers import figure, listed
from tabpg.checks.formulas.advantages import episode_returns
from tabpg.checks.formulas.normalisation import Drop, Normalisation, Scope, deviation, mean
from tabpg.checks.formulas.objectives import KL
from tabpg.checks.formulas.rollout import mean_within, ratio_or_zero, total


@dataclass(frozen=True, eq=False)
class Measurements:
    """All that was measured."""

    seen: Transcript
    rewards: dict[tuple[str, str], float]
    sampled: Sampled
    trained: Trained
    split: GradientParts

    def logp(self, versions: Integers | int, temperature: float | None = None) -> Floats:
        """log π at each trained token, under one version of the policy or one for each token."""
        return self.sampled_logp(versions, temperature, self.trained.index)

    def sampled_logp(
        self, versions: Integers | int, temperature: float | None, at: Integers | slice
    ) -> Floats:
        logits = np.array(self.seen.tables)[versions, self.sampled.node[at]]
        table = log_softmax(logits / (temperature or self.split.temperature), axis=1)
        return table[np.arange(len(table)), self.sampled.action[at]]

    def at_stage(self, stage: Stage) -> Flags:
        return np.array(self.seen.stages)[self.trained.version] == stage


class Still:
    """The search, from one scale for all tokens to one for each update, micro-batch or group.

    `weighting` is the formula that fits, if any does. It `varies` if each update has a scale or a
    baseline of its own. `kept` marks the trained tokens of kinds that stay in the loss.
    """

    def __init__(self, evidence: Measurements) -> None:
        self.evidence, self.tolerance = evidence, evidence.seen.tolerance
        self.findings: list[Finding] = []
        self.varies = self.is_masked = False
        sampled, trained, weights = evidence.sampled, evidence.trained, evidence.split.weights
        self._still = evidence.at_stage(Stage.STILL) & trained.is_certain
        self._size = float(np.sqrt(np.mean(weights[self._still] ** 2)))
        self._is_zero = abs(weights) <= 0.1 * self.tolerance * self._size
        drops = dropped_steps(replace(trained.rollout, mask=self._still), weights * ~self._is_zero)
        kept = Normalisation(dropped=drops).factors(sampled.rollout) > 0
        self.dropped = tuple(drop for drop in drops if drop != Drop.CUT)
        if self._is_zero[self._still & trained.rollout.starts].all():
            kept &= ~sampled.rollout.starts
        self.kept = kept[trained.index]
        self._shapes = advantages(sampled, trained, mixed=False)
        plain = next(each for each in self._shapes if each.normalisation == Normalisation())
        self._shapes.append(replace(plain, greedy=self._greedy_rewards()))
        self.aggregations = aggregations(sampled, trained, kept)
        self._one = 0 * trained.index
        self.fits = self._formula()
        self.weighting = self.fits[0] if self.fits else None
        if self.weighting:
            self.findings += self._judge_zeros(self.weighting)

    def _search(
        self, scaled: Integers, shifted: Integers, multiplier: Floats | float = 1.0
    ) -> Search:
        weights = self.evidence.split.weights / multiplier
        used = self._still & ~self._is_zero
        return Search(self.evidence.trained.index, weights, used, scaled, shifted)

    def _exact(self, fits: list[Weighting]) -> list[Weighting]:
        return [
            each for each in fits if each.misfit < min(self.tolerance, 2 * fits[0].misfit + 3e-6)
        ]

    def _formula(self) -> list[Weighting]:
        sampled, trained, one = self.evidence.sampled, self.evidence.trained, self._one
        steps, plain = trained.rollout, self._search(one, one)
        nearest = plain.best(self._shapes, self.aggregations)
        if not nearest:
            raise Unseen("Too few tokens had a weight to tell the formula. Use a larger batch.")
        if self._exact(nearest):
            return self._exact(nearest)
        if nearest[0].misfit < HALF_TOLERANCE / 3 and not self._within_answers().any():
            self.tolerance = HALF_TOLERANCE  # The advantages were rounded to half precision.
            return self._exact(nearest)
        if fits := self._exact(plain.best(advantages(sampled, trained, True), self.aggregations)):
            return fits
        has_prompts = np.median(count_within(steps.batch, sampled.prompt[trained.index])) > 1
        for scaled in (one, steps.batch) if has_prompts else (one,):
            search = self._search(scaled, steps.batch)
            if fits := self._exact(search.best(self._shapes, self.aggregations)):
                if not has_prompts:
                    raise Unseen(
                        "Each update has a baseline of no known kind, and one prompt, so it may "
                        "depend on the answers. Put several prompts in each update."
                    )
                self.varies = True
                return fits
        self.findings.append(next(self._explanations(nearest)))
        return []

    def _explanations(self, nearest: list[Weighting]) -> Iterator[Finding]:
        """From the most specific to the most general. Only the first is wanted."""
        evidence, one = self.evidence, self._one
        steps, at = evidence.trained.rollout, evidence.trained.index
        lengths = steps.lengths.astype(int)
        for weights in (evidence.split.weights, evidence.split.weights * lengths):
            parts, used = self.evidence.trained.forward, self._still & self.kept
            means = mean_within(parts, weights, used)
            is_same = abs(weights - means)[used].max() < self.tolerance * self._size
            if is_same and count_within(parts, steps.episode).min() > 1:
                text = "All answers of a micro-batch get the same weight, whatever their rewards."
                yield Finding("outer-product-broadcast", text)
        for finding, multiplier in self._multipliers():
            search = self._search(one, one, multiplier)
            if self._exact(search.best(self._shapes, self.aggregations)):
                yield finding
        bonus = evidence.logp(0) * nearest[0].aggregation.factors
        if self._is_explained(nearest[0], bonus):
            raise Unseen("Its advantages have a term in log π. Set that entropy bonus to 0.")
        for finding, column in self._additions(nearest[0]):
            if any(self._is_explained(each, column) for each in nearest):
                yield finding
        if fit := self._freely(lengths):
            scales = [fit.scales[(lengths == n) & fit.used][:1] for n in np.unique(lengths)]
            shown = listed([figure(each / scales[-1][0]) for each in np.concatenate(scales)])
            text = (
                f"Tokens of answers of length 1 and up are weighed as {shown}, which no mean over"
            )
            yield Finding(
                "wrong-divisor", f"{text} tokens gives. Check the count that is divided by."
            )
        for grouping in {each.rollout: each for each in self._shapes[:-1]}.values():
            if fit := self._freely(grouping.groups[at], [grouping]):
                yield self._explain_groups(fit)
        if self._freely(self.evidence.trained.forward):
            text = (
                "Each micro-batch has a scale or a baseline of its own, so the gradient depends on "
                "how the batch is split for accumulation. Normalise over the whole batch."
            )
            yield Finding("micro-batch-weights", text)
        yield self._describe(nearest[0])

    def _freely(self, ids: Integers, like: list[Advantage] | None = None) -> Weighting | None:
        shapes = [replace(each, normalisation=Normalisation()) for each in like or []]
        fits = self._exact(self._search(ids, ids).best(shapes or self._shapes, self.aggregations))
        return fits[0] if fits else None

    def _multipliers(self) -> Iterator[tuple[Finding, Floats]]:
        """What a fault may multiply every weight by."""
        evidence, temperature = self.evidence, self.evidence.split.temperature
        logp, untempered = evidence.logp(0), evidence.logp(0, 1.0)
        text = "Each weight is multiplied by the token's probability."
        yield Finding("probability-for-log-probability", text), np.exp(logp)
        text = "Each weight is multiplied by 1 + log π, so the ratio keeps its gradient."
        yield Finding("importance-weight-not-detached", text), 1 + logp
        text = "Each weight is multiplied by 1 / log π: the ratio is one of log-probabilities."
        yield Finding("wrong-ratio-weight", f"{text} Use exp(logp − old_logp)."), -1 / logp
        if abs(temperature - 1) > 0.01:
            text = (
                f"The ratio is not 1 before any step: the old log-probabilities are taken at "
                f"temperature 1, and the new ones at {temperature:.3g}."
            )
            yield Finding("temperature-mismatch", text), np.exp(logp - untempered)
        lengths = [len(tree.PROMPTS[i]) for i in evidence.sampled.prompt[evidence.trained.index]]
        steps = evidence.trained.rollout
        text = "The count of tokens that the loss divides by includes the prompt's."
        yield Finding("wrong-divisor", text), 1 / (lengths + total(steps.episode, steps.mask))

    def _additions(self, near: Weighting) -> Iterator[tuple[Finding, Floats]]:
        """What a fault may add to every weight."""
        evidence, factors = self.evidence, near.aggregation.factors
        steps, whole, at = evidence.trained.rollout, near.advantage.rollout, evidence.trained.index
        logp = evidence.sampled_logp(0, None, slice(None))
        gap = logp - evidence.sampled_logp(0, 1.0, slice(None))

        def summed(column: Floats) -> Iterator[Floats]:
            sums = total(whole.episode, column)
            yield from (sums[at], (sums - mean(whole, sums, Scope.GROUP))[at])

        text = (
            "The KL term is not 0 while the policy is the reference, whose log-probabilities are "
            f"taken at temperature 1, and the policy's at {evidence.split.temperature:.3g}."
        )
        for column in (KL.K3.weights(steps, gap[at]), gap[at], *summed(gap)):
            yield Finding("temperature-mismatch", text), column * factors
        text = (
            "Weights have a term in the answer's summed log π, as when a KL penalty in the reward"
        )
        for column in summed(logp):
            yield Finding("advantage-not-detached", f"{text} keeps its gradient."), column * factors
        text = "The entropy is taken of the sampled token alone."
        yield Finding("entropy-of-taken-action", text), (np.exp(logp) * (1 + logp))[at] * factors
        text = "A constant is added to every weight, as when k1 is used as a loss for the KL."
        for each in self.aggregations:
            yield Finding("kl-estimate-as-loss", text), each.factors

    def _is_explained(self, near: Weighting, column: Floats) -> bool:
        factors, weights = near.aggregation.factors, self.evidence.split.weights[near.used]
        how, at = near.advantage.normalisation, self.evidence.trained.index
        # The fit has bent its ε to make up for the missing term, so that is free again.
        shapes = (replace(near.advantage, normalisation=replace(how, epsilon=e)) for e in (0, 1e-3))
        columns = [shape.values()[at] * factors for shape in shapes]
        design = np.column_stack([*columns, factors, column])[near.used]
        left = weights - design @ np.linalg.lstsq(design, weights)[0]
        return bool(np.linalg.norm(left) < near.misfit / 20 * np.linalg.norm(weights))

    def _explain_groups(self, fit: Weighting) -> Finding:
        """Within each group, the weight is a line in the reward."""
        whole, at = fit.advantage.rollout, self.evidence.trained.index
        rewards, used = episode_returns(whole), fit.used & (fit.scales != 0)
        means = mean(whole, rewards, Scope.GROUP)[at]
        baselines = ratio_or_zero(-fit.offsets, fit.scales)
        worst = (abs(baselines - means) * used).argmax()
        if abs(baselines - means)[worst] > 10 * self.tolerance:
            text = (
                f"A group whose mean reward is {figure(means[worst])} gets the baseline "
                f"{figure(baselines[worst])}. Subtract the mean of the group's own rewards."
            )
            return Finding("wrong-baseline", text)
        spreads = deviation(whole, rewards, Scope.GROUP)
        spreads, scales = spreads[at][used], abs(fit.scales[used])
        power = -np.polyfit(np.log(spreads), np.log(scales), 1)[0]
        variance = ", which is the variance" if abs(power - 2) < 0.15 else ""
        text = (
            f"Each group's centred rewards are divided by about their standard deviation to the "
            f"power {power:.1f}{variance}, with scales "
            f"up to {scales.max() / scales.min():.3g} times apart. Divide by the group's own "
            "deviation, or by a constant."
        )
        return Finding("wrong-deviation", text)

    def _within_answers(self) -> Floats:
        """How far each weight is from the mean of its answer's, if that is more than rounding."""
        steps, weights = self.evidence.trained.rollout, self.evidence.split.weights
        used = self._still & ~self._is_zero
        means = mean_within(steps.episode, weights, used)
        gaps = abs(weights - means) * used
        return gaps * (gaps > 5 * self.evidence.seen.tolerance * self._size)

    def _describe(self, near: Weighting) -> Finding:
        steps, at = self.evidence.trained.rollout, self.evidence.trained.index
        weights, gaps = self.evidence.split.weights, self._within_answers()
        if gaps.any():
            own = weights[steps.episode == steps.episode[gaps.argmax()]] / self._size
            text = (
                f"The tokens of one answer have the weights {listed([figure(w) for w in own])}, "
                "where they should share one advantage: before any step the ratio is 1 and the KL "
                "is 0. Check the old and the reference log-probabilities, and any discount."
            )
            return Finding("token-weights-differ", text)
        whole = near.advantage.rollout
        used = np.flatnonzero(near.used & steps.starts)[:400]
        rewards, own = episode_returns(whole)[at][used], (weights / near.aggregation.factors)[used]
        keys = (near.advantage.groups[at] * (steps.batch.max() + 1) + steps.batch)[used]
        better = (keys[:, None] == keys) & (rewards[:, None] > rewards)
        share = ratio_or_zero((better & (own[:, None] < own)).sum(), better.sum())
        if share > 0.15:
            text = (
                f"In {share:.0%} of the pairs in a group, the answer with the higher reward has "
                "the lower advantage. Rewards, advantages and answers are in different orders, as "
                "after a shuffle, a reshape or a repeat, or the baseline is another group's."
            )
            return Finding("advantages-misaligned", text)
        fitted = near.scales * near.advantage.values()[at] + near.offsets
        worst = abs(own - fitted[used]).argmax()
        unit = abs(near.scales[0])
        text = (
            f"No known baseline, deviation and mean over tokens gives the weights: the nearest is "
            f"{near.misfit:.0%} off. An answer with the reward {figure(rewards[worst])} has the "
            f"advantage {figure(own[worst] / unit)}, where that formula has "
            f"{figure(fitted[used][worst] / unit)}. Check what is done to the group's rewards."
        )
        return Finding("wrong-advantage", text)

    def _judge_zeros(self, fit: Weighting) -> Iterator[Finding]:
        """The fit left out the tokens of weight 0 and the tied groups."""
        trained, weights = self.evidence.trained, self.evidence.split.weights
        steps, at = trained.rollout, trained.index
        values = fit.advantage.values()[at]
        wanted = fit.aggregation.factors * (fit.scales * values + fit.offsets)
        known = self._still & fit.advantage.is_known[at]
        is_tied = known & fit.advantage.is_tied[at] & ~self._is_zero
        if (
            is_tied.sum() > 3
            and np.quantile(abs(weights - wanted)[is_tied], 0.1) > 0.05 * self._size
        ):
            text = "Answers of a group whose rewards all tie get a weight, and should get none."
            yield Finding("tied-groups-weighted", text)
        is_named = Normalisation(dropped=self.dropped).factors(steps) == 0
        lost = known & ~is_named & self._is_zero & (abs(wanted) > self.tolerance * self._size)
        if not lost.any():
            return
        self.is_masked = True
        chances = softmax(trained.logits / self.evidence.split.temperature, axis=1)
        entropy = entr(chances).sum(axis=1)
        floors = np.full(trained.forward.max() + 1, np.inf)
        np.minimum.at(floors, trained.forward[fit.used], entropy[fit.used])
        if lost.sum() > 20 and (entropy < floors[trained.forward] + self.tolerance)[lost].all():
            text = "Only the tokens of highest entropy are trained on."
            yield Finding("low-entropy-tokens-dropped", text, practice=True)
            return
        kinds = {
            "that begin an answer": steps.starts,
            "that end an answer that is cut": steps.cut,
            "with a negative advantage": values < 0,
            "with a positive advantage": values > 0,
            "that are end tokens": steps.terminated,
            "of answers that are cut": Drop.CUT_EPISODE.steps(steps),
            "at the last position": steps.t == steps.t.max(),
            "after an answer's first token": ~steps.starts,
        }
        kind = next((f", all of them tokens {k}" for k, v in kinds.items() if v[lost].all()), "")
        text = f"{lost.sum()} of {known.sum()} tokens have weight 0 despite their advantage{kind}."
        yield Finding("tokens-masked", f"{text} Check the mask, and any clamp on the advantage.")

    def _greedy_rewards(self) -> Floats:
        sampled = self.evidence.sampled
        paid = np.zeros((len(self.evidence.seen.tables), len(tree.PROMPTS)))
        for version, index in np.ndindex(paid.shape):
            table, prompt, words = self.evidence.seen.tables[version], tree.PROMPTS[index], ""
            for _ in range(self.evidence.sampled.rollout.t.max() + 1):
                words += tree.ACTIONS[table[tree.NODES[prompt, words]].argmax()].strip(tree.END)
            paid[version, index] = self.evidence.rewards[prompt, words]
        return paid[sampled.version, sampled.prompt]
