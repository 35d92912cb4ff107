"""Users' estimators, written as users write them, for padded batches unless they say otherwise."""

import numpy as np


def returns(batch):
    result, later = np.zeros(batch.rewards.shape), 0.0
    for t in reversed(range(result.shape[1])):
        result[:, t] = later = batch.rewards[:, t] + batch.gamma * later * ~batch.done[:, t]
    return result


def flat_returns(batch):
    result, later = np.zeros(batch.rewards.shape), 0.0
    for t in reversed(range(len(result))):
        result[t] = later = batch.rewards[t] + batch.gamma * later * (not batch.done[t])
    return result


def leaky_flat_returns(batch):
    return np.cumsum(batch.rewards[::-1])[::-1]


def advantages(batch):
    return batch.advantages


def centred(batch):
    totals = returns(batch)[:, :1]
    return (totals - totals.mean()) * batch.mask


def standardised(batch):
    """GRPO for one group at a time."""
    totals = returns(batch)[:, :1]
    deviation = totals.std() if totals.std() > 1e-12 else np.inf
    return (totals - totals.mean()) / deviation / batch.lengths[:, None] * batch.mask


def centred_by_group(batch):
    totals, ids = returns(batch)[:, 0], batch.group_ids
    return (totals - (np.bincount(ids, totals) / np.bincount(ids))[ids])[:, None] * batch.mask


def over_width(batch):
    return returns(batch) / batch.rewards.shape[1]
