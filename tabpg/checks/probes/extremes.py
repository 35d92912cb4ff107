"""Trials that lie outside the probes' own range, and within that of real training."""

from dataclasses import replace

import numpy as np

from tabpg.checks.probes.calls import Arranger
from tabpg.checks.probes.models import cycle_probe, unless_pinned
from tabpg.checks.probes.outputs import Outputs
from tabpg.checks.probes.trial import Trial
from tabpg.episodes.enumeration import Episodes
from tabpg.models.mdp import MDP

OUTLIER = 100.0
FAR_RATIOS = (0.02, 40.0)
# Longer than a chunk or a window of 64, and yet quick to compile as an unrolled loop in JAX.
LONG_EPISODE = 72
_SLOW_GAMMA, _SLOW_LAM = 0.99, 0.97
_LOGIT_SHIFT, _LOG_STDS, _FAR_MEAN = 7.0, (-3.0, 0.7), 2.5


def with_zeros(trial: Trial) -> Trial:
    """About half of the rewards are exactly 0, and so is the critic in every other episode."""
    paid = np.random.default_rng(3).random(len(trial.rewards)) < 0.5
    valued = trial.calls.episode % 2
    return replace(
        trial,
        rewards=trial.rewards * paid,
        values=trial.values * valued,
        next_values=trial.next_values * valued,
    )


def with_outliers(trial: Trial, sign: int) -> Trial:
    """Each call's first episode gets a huge last reward, and a first value as far the other way."""
    calls, rollout = trial.calls, trial.rollout
    is_first = calls.episode == calls.episode[np.searchsorted(calls.call, calls.call)]
    change = sign * OUTLIER * (is_first & calls.mask)
    return replace(
        trial,
        rewards=trial.rewards + change * rollout.ends,
        values=trial.values - change * rollout.starts,
    )


def with_sharp_policy(trial: Trial) -> Trial:
    """Large logits and unlikely actions, or narrow, wide and distant Gaussians, in turn."""
    usual, options = Outputs.of(trial.calls, seed=1), trial.calls.options
    kind = np.arange(len(usual.numbers))[:, None] % 3
    if options.continuous:
        means, logs = usual.numbers[:, 0], usual.numbers[:, 1]
        draws = (usual.actions - means) / np.exp(logs)
        means = np.where(kind == 2, _FAR_MEAN * np.sign(means), means)
        logs = np.select([kind == 0, kind == 1], _LOG_STDS, logs)
        numbers, actions = np.stack([means, logs], 1), means + draws * np.exp(logs)
        return replace(trial, chosen=replace(usual, numbers=numbers, actions=actions))
    taken = np.eye(usual.numbers.shape[2])[usual.actions]
    shifts = _LOGIT_SHIFT * np.where(kind[..., None] == 0, 1.0, -taken)
    return replace(
        trial, chosen=replace(usual, numbers=usual.numbers + options.temperature * shifts)
    )


def with_ratio(stale: Trial, ratio: float) -> Trial:
    """One ratio at every step. A reference that is the old policy stays so."""
    log_ratios = np.full(len(stale.log_ratios), np.log(ratio))
    if stale.calls.options.level == "advantages":  # A trace shows only between unweighted steps.
        log_ratios *= stale.calls.t % 2
    return replace(stale, log_ratios=log_ratios, k1=log_ratios if stale.k1.any() else stale.k1)


def with_a_long_episode(arranger: Arranger) -> Trial:
    """One call, in which the others are short. Unless they are pinned, γ and λ are near 1."""
    options, probe = arranger.options, cycle_probe(arranger.options)
    # The episode of one step only fills the gaps in packed rows.
    episodes = _ending_after(probe.mdp, [LONG_EPISODE, 2, 3, 1])
    units = 1 + np.arange(arranger.per_call * (options.group or 1)) % 2
    units[0] = 0
    width = LONG_EPISODE // 2 if arranger.fills_rows else LONG_EPISODE
    calls = replace(arranger, width=width).arrange(
        probe, episodes, units.reshape(arranger.per_call, -1)
    )
    gamma, lam = unless_pinned(options, _SLOW_GAMMA, _SLOW_LAM)
    trial = Trial.of(calls, probe.wrong_critic).redrawn(np.random.default_rng(4), gamma, lam)
    return trial.times(0.2)  # Its long sums must stay inside any clip that the probes don't meet.


def _ending_after(mdp: MDP, lengths: list[int]) -> Episodes:
    """An episode of each length, on a model in which every state can go on and can stop."""
    outcomes = []
    for length in lengths:
        state = mdp.start.argmax()
        for t in range(length):
            suits = (mdp.outcome_states == state) & (mdp.stops == (t == length - 1))
            outcomes.append(suits.argmax())
            state = mdp.outcomes.next_state[outcomes[-1]]
    offsets = np.cumsum([0, *lengths])
    return Episodes(offsets, np.array(outcomes, np.uint32), mdp.outcomes.reward[outcomes])
