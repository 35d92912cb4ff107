"""The exact expectation of a recognised algorithm on the task's token tree.

An answer's advantage depends on the rest of its group only through their rewards, which take a few
values, so those multisets are listed. A mean over the batch's N tokens is 1/N = ∫₀¹ xᴺ⁻¹ dx, in
which the answers' lengths factorise.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from tabpg.arrays import Floats, Integers
from tabpg.auditing.language import tree
from tabpg.auditing.language.movement import Penalty
from tabpg.checks.formulas.advantages import episode_returns
from tabpg.checks.formulas.normalisation import Divisor, Drop, Normalisation, Scope
from tabpg.checks.formulas.rollout import Rollout, ratio_or_zero, total
from tabpg.episodes.multisets import multisets

MAX_GROUP = 16
_POINTS = 48


@dataclass(frozen=True, eq=False)
class Formula:
    """An update has `groups` groups of `size` answers. Each advantage is multiplied by `gain`, and
    `baseline` is one that does not depend on the batch. `penalty.factors` is not read."""

    normalisation: Normalisation
    size: int
    groups: int = 1
    gain: float = 1.0
    baseline: float = 0.0
    penalty: Penalty | None = None


def expectation(
    formula: Formula,
    logits: Floats,
    reference: Floats,
    rewards: dict[tuple[str, str], float],
    limit: int = tree.MAX_LENGTH,
) -> tuple[Floats, Floats]:
    """The mean update, and the gradient of E[reward] − β KL(π ‖ reference) over whole answers.

    All tables are (nodes, actions), and both results are with respect to `logits`. A statistic of
    the whole batch is taken at its limit. A KL term in the reward must enter linearly.
    """
    leaves = [key for key in rewards if len(key[1]) <= limit]
    paths = [tree.steps(*leaf, limit) for leaf in leaves]
    node, action = np.concatenate(paths).T
    leaf = np.repeat(np.arange(len(leaves)), [len(path) for path in paths])
    last, ends = leaf != np.roll(leaf, -1), action == tree.ACTIONS.index(tree.END)
    paid = np.array([rewards[key] for key in leaves])[leaf]
    steps = Rollout.of(paid * last, ends, truncated=last & ~ends)
    prompt = node // (len(tree.NODES) // len(tree.PROMPTS))
    logp = log_softmax(logits, axis=1)
    k1 = (logp - log_softmax(reference, axis=1))[node, action]
    chance = np.exp(total(leaf, logp[node, action]))

    def pulled_back(weights: Floats) -> Floats:
        table = np.zeros(logits.shape)
        np.add.at(table, (node, action), chance * weights / len(tree.PROMPTS))
        return table - np.exp(logp) * table.sum(axis=1, keepdims=True)

    advantage, factor = _mean_weights(formula, steps, prompt, chance)
    weights, beta = formula.gain * advantage, 0.0
    if penalty := formula.penalty:
        beta, term = penalty.beta, penalty.term(steps, k1)
        if penalty.in_reward:
            centred = term - total(prompt, term * chance * steps.starts)
            is_grouped = formula.normalisation.baseline == Scope.GROUP
            term = formula.gain * (centred * (1 - 1 / formula.size) if is_grouped else term)
        weights = weights - beta * term * factor
    return pulled_back(weights), pulled_back(paid - beta * total(leaf, k1))


def _mean_weights(
    formula: Formula, steps: Rollout, prompt: Integers, chance: Floats
) -> tuple[Floats, Floats]:
    """Given each token's answer: the mean of advantage × factor, and of the factor alone."""
    how, n, paid = formula.normalisation, formula.size, episode_returns(steps)
    kept = ~Drop.CUT_EPISODE.steps(steps) if how.dropped else steps.mask
    lengths = total(steps.episode, kept | how.counts_dropped)
    x, dx = np.ones(1), np.ones(1)
    own = ratio_or_zero(kept, lengths if how.divisor == Divisor.LENGTH else 1)[:, None]
    if how.divisor not in (Divisor.NONE, Divisor.LENGTH):
        x, dx = np.polynomial.legendre.leggauss(_POINTS)
        x, dx = (x + 1) / 2, dx / 2 * n * formula.groups
        own = kept[:, None] * x ** (lengths[:, None] - 1)
    powers = (chance * steps.starts)[:, None] * x ** lengths[:, None]
    prompts = [prompt == index for index in range(len(tree.PROMPTS))]
    dx = dx * np.mean([powers[at].sum(axis=0) ** n for at in prompts], axis=0) ** (
        formula.groups - 1
    )
    counted = chance * (
        steps.mask if Scope.STEPS in (how.baseline, how.deviation) else steps.starts
    )
    overall = np.average(paid, weights=counted)
    advantage, factor = np.zeros((2, len(paid)))
    for at in prompts:
        levels, level = np.unique(paid[at], return_inverse=True)
        masses = np.bincount(level, (chance * steps.starts)[at]).astype(float)
        by_level = (level == np.arange(len(levels))[:, None]) @ powers[at] / masses[:, None]
        others, odds = multisets(masses, n - 1) if n > 1 else (np.zeros((1, 0), int), np.ones(1))
        joint = odds[:, None] * by_level[others].prod(axis=1) * dx
        for index, reward in enumerate(levels):
            group = np.column_stack([levels[others], np.full(len(others), reward)])
            baselines = {Scope.NONE: formula.baseline, Scope.GROUP: group.mean(axis=1)}
            values = reward - baselines.get(how.baseline, overall) + np.zeros(len(group))
            if how.deviation == Scope.GROUP:
                spread = group.std(axis=1, ddof=how.ddof) ** how.epsilon_power + how.epsilon
                values = ratio_or_zero(values, spread ** (1 / how.epsilon_power))
            elif how.deviation != Scope.NONE:
                values /= np.sqrt(np.average((paid - overall) ** 2, weights=counted))
            tokens = np.flatnonzero(at)[level == index]
            advantage[tokens] = own[tokens] @ (values @ joint)
            factor[tokens] = own[tokens] @ joint.sum(axis=0)
    return advantage, factor
