"""Slow, obvious descriptions of models, against which the readers are checked."""

from collections import defaultdict

import numpy as np


def named_outcomes(mdp):
    """Every outcome as (state, action, next state, probability, reward, terminated), sorted."""
    columns = mdp.columns
    return sorted(
        zip(
            map(mdp.state_name, columns.state.tolist()),
            map(mdp.action_name, columns.action.tolist()),
            map(mdp.state_name, columns.next_state.tolist()),
            columns.probability.round(12).tolist(),
            columns.reward.tolist(),
            columns.terminated.tolist(),
            strict=True,
        )
    )


def dense_tables(mdp):
    """P and R as (S, A, S), for a model that repeats no next state."""
    columns = mdp.columns
    tables = np.zeros((2, mdp.n_states, mdp.n_actions, mdp.n_states))
    tables[:, columns.state, columns.action, columns.next_state] = (
        columns.probability,
        columns.reward,
    )
    return tables


def return_by_histories(P, sensor, R, start, gamma, horizon, act):
    """J of a POMDP, by following every history of observations.

    P is (S, A, S), sensor (A, S, Z) and R (S, A, S, Z). `act(history)` gives action probabilities,
    and a history begins with Z, for "nothing yet".
    """
    n_seen = sensor.shape[-1]
    reach, total = {(n_seen,): np.asarray(start)}, 0.0
    for t in range(horizon):
        following = defaultdict(float)
        for history, weights in reach.items():
            joint = np.einsum("s,a,san,anz->sanz", weights, act(history), P, sensor)
            total += gamma**t * (joint * R).sum()
            for seen in np.flatnonzero(joint.sum(axis=(0, 1, 2))).tolist():
                following[*history, seen] += joint[..., seen].sum(axis=(0, 1))
        reach = following
    return total
