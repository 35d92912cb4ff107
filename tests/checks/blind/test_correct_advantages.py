"""Correct advantage functions in many styles. None may raise an alarm."""

from itertools import accumulate

import numpy as np
import pytest
from scipy.signal import lfilter

import tabpg
from tests.checks.blind import pieces as p
from tests.checks.blind.cases import Cases

case = Cases("advantages")


@case.correct()
@case.correct(layout="packed")
@case.correct(layout="flat")
@case.correct(layout="episode")
@case.correct(expect="gae")
@case.correct(expect="gae", layout="packed")
@case.correct(expect="gae", layout="flat")
@case.correct(expect="gae", layout="episode")
@case.correct(expect="gae", group=4)
def gae_backward_loop(b):
    return p.gae(b)


@case.correct(layout="episode")
@case.correct(expect="gae", layout="episode")
def gae_by_lfilter(b):
    values = np.append(b.values, 0.0 if b.terminated[-1] else b.last_values[0])
    deltas = b.rewards + b.gamma * values[1:] - values[:-1]
    return lfilter([1], [1, -b.gamma * b.lam], deltas[::-1])[::-1]


@case.correct()
@case.correct(expect="gae")
def gae_by_toeplitz_matrix(b):
    steps = np.arange(b.rewards.shape[1])
    return p.td_errors(b) @ np.tril((b.gamma * b.lam) ** np.abs(steps[:, None] - steps))


@case.correct(expect="gae", layout="packed")
def gae_by_linear_solve(b):
    width = b.rewards.shape[1]
    system = np.eye(width) - (b.gamma * b.lam * ~b.done)[:, :, None] * np.eye(width, k=1)
    return np.linalg.solve(system, p.td_errors(b)[..., None])[..., 0]


@case.correct(expect="gae", layout="flat")
def gae_by_doubling_scan(b):
    total, decay, reach = p.td_errors(b), b.gamma * b.lam * ~b.done, 1
    while reach < len(total):
        total[:-reach] = total[:-reach] + decay[:-reach] * total[reach:]
        decay[:-reach] = decay[:-reach] * decay[reach:]
        reach *= 2
    return total


@case.correct(layout="packed", time_major=True)
@case.correct(expect="gae", layout="packed", time_major=True)
def rollout_buffer_in_float32(b):
    rewards, values = b.bootstrapped_rewards.astype(np.float32), b.values.astype(np.float32)
    advantages, running = np.zeros_like(rewards), 0
    for t in reversed(range(len(rewards))):
        if t == len(rewards) - 1:
            alive, upcoming = 1.0 - b.done[-1], b.last_values.astype(np.float32)
        else:
            alive, upcoming = 1.0 - b.episode_starts[t + 1], values[t + 1]
        delta = rewards[t] + b.gamma * upcoming * alive - values[t]
        advantages[t] = running = delta + b.gamma * b.lam * alive * running
    return advantages, advantages + values


@case.correct()
@case.correct(expect="gae")
def float32_error_in_a_float64_output(b):
    return p.gae(b).astype(np.float32).astype(np.float64)


@case.correct()
@case.correct(expect="gae", layout="packed")
def gae_in_place(b):
    out, upcoming = b.rewards, b.next_values
    upcoming[b.terminated] = 0
    out += b.gamma * upcoming
    out -= b.values
    for t in range(out.shape[1] - 2, -1, -1):
        out[:, t] += np.where(b.done[:, t], 0, b.gamma * b.lam * out[:, t + 1])
    return out


@case.correct(time_major=True)
@case.correct(expect="gae", time_major=True)
@case.correct(expect="gae", layout="packed", time_major=True)
def lambda_returns_less_values(b):
    targets, upcoming = np.empty_like(b.rewards), b.next_values[-1]
    for t in reversed(range(len(targets))):
        tail = np.where(b.done[t], b.next_values[t], upcoming)
        mixed = (1 - b.lam) * b.next_values[t] + b.lam * tail
        targets[t] = upcoming = b.rewards[t] + b.gamma * ~b.terminated[t] * mixed
    return targets - b.values, targets


@case.correct()
@case.correct(expect="gae")
@case.correct(expect="gae", layout="packed")
def gae_that_carries_the_discount(b):
    return b.gamma**b.t * p.gae(b)


@case.correct(gamma=0.99)
@case.correct(expect="gae", gamma=0.99, lam=0.95)
def gae_with_constants(b):
    delta = b.rewards + 0.99 * b.next_values * ~b.terminated - b.values
    return p.backward_sum(delta, 0.99 * 0.95 * ~b.done)


@case.correct(truncation=False)
@case.correct(expect="gae", truncation=False)
def gae_for_episodes_that_always_terminate(b):
    values = b.values * b.mask
    return p.backward_sum(b.rewards + b.gamma * p.following(values) - values, b.gamma * b.lam)


@case.scaled()
@case.scaled(expect="gae")
def gae_in_other_units(b):
    return 0.01 * p.gae(b)


@case.correct(layout="episode")
@case.correct(expect="returns", layout="episode")
def returns_by_accumulate(b):
    return list(accumulate(b.rewards[::-1].tolist(), lambda g, r: r + b.gamma * g))[::-1]


@case.correct()
@case.correct(expect="returns")
def textbook_returns_by_reversed_cumsum(b):
    return np.cumsum((b.gamma**b.t * b.rewards)[:, ::-1], axis=1)[:, ::-1]


@case.correct()
@case.correct(layout="flat")
@case.correct(expect="returns", layout="flat")
@case.correct(expect="returns", layout="packed")
def plain_rewards_to_go(b):
    return p.rewards_to_go(b)


@case.correct(layout="packed")
@case.correct(expect="returns", layout="packed")
def returns_with_a_bootstrap(b):
    out, running = np.zeros_like(b.rewards), b.last_values
    for t in reversed(range(out.shape[1])):
        out[:, t] = running = b.bootstrapped_rewards[:, t] + b.gamma * running * ~b.done[:, t]
    return out


@case.correct(gamma=1.0)
@case.correct(expect="returns", gamma=1.0)
def undiscounted_returns(b):
    return b.rewards.sum(1, keepdims=True) - b.rewards.cumsum(1) + b.rewards


@case.correct()
def whole_return_at_every_step(b):
    return (b.gamma**b.t * b.rewards).sum(1, keepdims=True) * b.mask


@case.correct()
def returns_less_the_critic(b):
    return p.rewards_to_go(b) - b.values


@case.correct()
@case.correct(layout="flat")
def baseline_of_time(b):
    return p.rewards_to_go(b) - 3 / (1 + b.t)


@case.correct()
def baseline_of_the_history(b):
    earned = b.rewards.cumsum(1) - b.rewards
    return p.rewards_to_go(b) - np.tanh(earned) - 0.7 * p.preceding(b.actions) + b.states**2


@case.correct()
@case.correct(batch=3)
def baseline_of_the_other_episodes(b):
    returns = p.rewards_to_go(b)
    return returns - (returns.sum(0) - returns) / (len(returns) - 1)


@case.correct()
def baseline_of_the_neighbouring_episode(b):
    returns = p.rewards_to_go(b)
    return returns - np.roll(returns[:, :1], 1, axis=0)


@case.correct(layout="flat")
def baseline_running_over_earlier_episodes(b):
    returns, average, start = p.rewards_to_go(b), 0.0, 0
    for length in b.lengths:
        first = returns[start]
        returns[start : start + length] -= average
        average, start = 0.5 * (average + first), start + length
    return returns


@case.correct()
@case.correct(layout="packed")
def one_step_td_error(b):
    return p.td_errors(b)


@case.correct()
def two_step_return(b):
    delta = p.td_errors(b)
    return b.values + delta + b.gamma * ~b.done * p.following(delta)


@case.correct(expect="returns", holes=True)
@case.correct(holes=True)
def returns_that_discount_across_holes(b):
    return p.rewards_to_go(b) * b.mask


@case.correct(expect="gae", holes=True, group=2)
def gae_that_skips_holes(b):
    out = np.zeros_like(b.rewards)
    for row, kept in enumerate(b.mask):
        values = b.values[row, kept]
        delta = b.rewards[row, kept] + b.gamma * p.following(values) - values
        out[row, kept] = p.backward_sum(delta, b.gamma * b.lam)
    return out


@case.correct(group=3)
@case.correct(expect="rloo", group=2)
@case.correct(expect="rloo", group=4)
def rloo_by_matrix(b):
    scores = p.scores_by_prompt(b)
    size = scores.shape[1]
    return p.per_token(b, scores - scores @ (1 - np.eye(size)) / (size - 1))


@case.correct(expect="rloo", group=3, layout="flat")
def rloo_over_flat_tokens(b):
    scores = np.add.reduceat(b.rewards, np.flatnonzero(b.episode_starts))
    counts, totals = np.bincount(b.group_ids), np.bincount(b.group_ids, scores)
    others = (totals[b.group_ids] - scores) / (counts[b.group_ids] - 1)
    return np.repeat(scores - others, b.lengths)


@case.scaled(group=4)
@case.scaled(expect="rloo", group=4)
@case.correct(expect="dr-grpo", group=4)
def centred_in_the_group(b):
    scores = p.scores_by_prompt(b)
    return p.per_token(b, scores - scores.mean(1, keepdims=True))


@case.correct(expect="grpo", group=4)
@case.correct(expect="grpo", group=8)
def grpo_with_the_sample_deviation(b):
    scores = p.scores_by_prompt(b)
    spread = scores.std(1, ddof=1, keepdims=True) + 1e-4
    return p.per_token(b, (scores - scores.mean(1, keepdims=True)) / spread)


@case.correct(expect="grpo", group=3)
def grpo_by_dictionary_with_lengths(b):
    scores, by_prompt = b.rewards.sum(1), {}
    for prompt, score in zip(b.group_ids, scores, strict=True):
        by_prompt.setdefault(prompt, []).append(score)
    for row, prompt in enumerate(b.group_ids):
        peers = by_prompt[prompt]
        scores[row] = (scores[row] - np.mean(peers)) / np.sqrt(np.var(peers) + 1e-8)
    return p.per_token(b, scores / b.lengths)


@case.correct(expect="gae", holes=True)
def gae_that_discounts_across_holes(b):
    return p.trace(b, b.rewards + b.gamma * b.next_values * ~b.terminated - b.values)


@case.correct(expect="grpo", group=16)
@case.correct(expect="grpo", group=2, holes=True)
def grpo_that_zeroes_tied_groups(b):
    scores = p.scores_by_prompt(b)
    centred, spread = scores - scores.mean(1, keepdims=True), scores.std(1, keepdims=True)
    return p.per_token(b, np.divide(centred, spread, out=0 * centred, where=spread > 1e-9))


@case.correct(group=3)
def baseline_is_the_best_of_the_others(b):
    scores = p.scores_by_prompt(b)
    others = np.maximum(np.roll(scores, 1, axis=1), np.roll(scores, 2, axis=1))
    return p.per_token(b, scores - others)


@case.correct()
def baseline_per_state_from_the_other_episodes(b):
    returns = p.rewards_to_go(b)
    visits = np.eye(b.states.max() + 1)[b.states] * b.mask[..., None]
    counts, totals = visits.sum(1), (visits * returns[..., None]).sum(1)
    table = (totals.sum(0) - totals) / np.maximum(counts.sum(0) - counts, 1)
    return returns - np.take_along_axis(table, b.states, axis=1)


@case.correct()
def baseline_far_from_the_returns(b):
    return p.rewards_to_go(b) - 100.0


def test_a_moving_average_over_earlier_calls_is_not_called_wrong():
    average = 0.0

    def reinforce(b):
        nonlocal average
        returns = p.rewards_to_go(b)
        weights = returns - average
        average += 0.1 * (returns[0] - average)
        return weights

    verdict = tabpg.check_advantages(reinforce, layout="episode")
    assert verdict.status != "wrong", str(verdict)


def test_leave_one_out_at_a_real_batch_size_is_not_called_wrong():
    verdict = tabpg.check_advantages(baseline_of_the_other_episodes, batch=64)
    assert verdict.status in ("correct", "inconclusive"), str(verdict)


@pytest.mark.parametrize("example", case)
def test_no_false_alarm(example):
    example.verify()
