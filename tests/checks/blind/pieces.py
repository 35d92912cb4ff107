"""The small routines that RL code keeps beside its estimators. Time is the last axis."""

import numpy as np


def backward_sum(terms, decay):
    """out[t] = terms[t] + decay[t] * out[t + 1]."""
    decay = np.broadcast_to(decay, terms.shape)
    out = np.zeros(terms.shape)
    carry = 0.0
    for t in reversed(range(terms.shape[-1])):
        carry = terms[..., t] + decay[..., t] * carry
        out[..., t] = carry
    return out


def following(x, last=0):
    out = np.roll(x, -1, axis=-1)
    out[..., -1] = last
    return out


def preceding(x):
    out = np.roll(x, 1, axis=-1)
    out[..., 0] = 0
    return out


def td_errors(b):
    return (b.rewards + b.gamma * b.next_values * ~b.terminated - b.values) * b.mask


def trace(b, delta):
    return backward_sum(delta, b.gamma * b.lam * ~b.done)


def gae(b):
    return trace(b, td_errors(b))


def rewards_to_go(b):
    return backward_sum(b.rewards, b.gamma * ~b.done)


def scores_by_prompt(b):
    """Each completion's total reward, as (prompts, completions)."""
    return b.rewards.sum(-1).reshape(len(np.unique(b.group_ids)), -1)


def per_token(b, scores):
    return scores.reshape(-1, 1) * b.mask


def log_softmax(logits):
    return logits - np.log(np.exp(logits) @ np.ones(logits.shape[-1]))[..., None]


def taken_logp(logits, b):
    return np.take_along_axis(log_softmax(logits), b.actions[..., None], -1)[..., 0]


def entropy(logits):
    logp = log_softmax(logits)
    return -(np.exp(logp) * logp).sum(-1)


def episode_mean(b, per_step):
    return (per_step * b.mask).sum() / len(b.lengths)


def clipped_objective(logits, b, low=0.2, high=0.2, pick=np.minimum):
    ratio = np.exp(taken_logp(logits, b) - b.old_logp)
    return pick(ratio * b.advantages, np.clip(ratio, 1 - low, 1 + high) * b.advantages)
