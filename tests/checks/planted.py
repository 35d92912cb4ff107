"""Plain loops with a switch for each fault. They share nothing with the reference."""

import numpy as np

SUM_FAULTS = (
    *("time-limit-as-termination", "trace-through-truncation", "trace-through-end"),
    *("trace-cut-early", "bootstrap-from-reset-state", "bootstrap-from-state-before-action"),
    *("bootstrap-where-both-flags", "no-terminal-mask", "start-flags-as-end-flags"),
    *("stale-last-value", "rewards-a-step-late", "discounted-not-summed", "lambda-ignored"),
    "gamma-missing-from-trace",
)
LATER_FAULTS = (
    *("action-dependent-baseline", "same-batch-baseline", "normalised-within-episode"),
    *("divided-by-group-deviation", "divided-by-episode-length", "token-mean", "flipped-sign"),
)


def gae(b, *faults):
    """For any layout with rows first."""
    names = "rewards values next_values terminated truncated done episode_starts mask t actions"
    r, v, after, term, trunc, done, starts, mask, step, actions = (
        np.atleast_2d(b[name]) for name in names.split()
    )
    has = set(faults).__contains__
    out, width = np.zeros(r.shape), r.shape[1]
    decay = (1 if has("gamma-missing-from-trace") else b.gamma) * (
        1 if has("lambda-ignored") else b.lam
    )
    for i in range(len(r)):
        trace = 0.0
        for t in reversed(range(width)):
            last, ahead = t == width - 1, after[i, t]
            if trunc[i, t] and has("bootstrap-from-state-before-action"):
                ahead = v[i, t]
            from_next_cell = has("bootstrap-from-reset-state") or has("bootstrap-from-padding")
            if trunc[i, t] and from_next_cell and not last:
                ahead = v[i, t + 1]
            if last and has("stale-last-value"):
                ahead = v[i, t]
            stops = term[i, t] and not has("no-terminal-mask")
            if trunc[i, t] and term[i, t] and has("bootstrap-where-both-flags"):
                stops = False
            if trunc[i, t] and not term[i, t] and has("time-limit-as-termination"):
                stops = True
            ends = done[i, t]
            if has("trace-through-truncation"):
                ends = term[i, t]
            if has("trace-through-end"):
                ends = False
            if has("start-flags-as-end-flags"):
                ends = starts[i, t]
            if not last and has("trace-cut-early"):
                ends = ends or done[i, t + 1]
            if not last and has("return-reset-at-masked-tokens"):
                ends = ends or not mask[i, t + 1]
            reward = r[i, t]
            if has("rewards-a-step-late"):
                reward = r[i, t - 1] if t else 0
            delta = reward + b.gamma * ahead * (not stops) - v[i, t]
            trace = delta + decay * trace * (not ends)
            out[i, t] = delta * decay ** step[i, t] if has("discounted-not-summed") else trace
    if has("action-dependent-baseline"):
        out -= 0.4 * actions
    if has("same-batch-baseline"):
        out -= out[mask].mean()
    episode = np.cumsum(starts).reshape(r.shape)
    episodes = [mask & (episode == index) for index in np.unique(episode)]
    for own in episodes * has("normalised-within-episode"):
        out[own] = (out[own] - out[own].mean()) / (out[own].std() + 1e-8)
    if has("divided-by-group-deviation"):
        out /= out[mask].std() + 1e-8
    for own in episodes * has("divided-by-episode-length"):
        out[own] /= own.sum()
    if has("token-mean"):
        out /= mask.sum()
    return (-out if has("flipped-sign") else out).reshape(b.rewards.shape)


def returns(b, bootstrap=False):
    rewards = np.atleast_2d(b.bootstrapped_rewards if bootstrap else b.rewards)
    done, out = np.atleast_2d(b.done), np.zeros(rewards.shape)
    total = b.last_values if bootstrap and b.rewards.ndim == 2 else 0
    for t in reversed(range(rewards.shape[1])):
        out[:, t] = total = rewards[:, t] + b.gamma * total * ~done[:, t]
    return out.reshape(b.rewards.shape)


def grouped(b, leave_out=False, std=False, length=False, ddof=0, epsilon=1e-6):
    totals, out = b.rewards.sum(axis=1), np.zeros(len(b.lengths))
    for group in np.unique(b.group_ids):
        own = totals[b.group_ids == group]
        mean = (own.sum() - own) / (len(own) - 1) if leave_out else own.mean()
        out[b.group_ids == group] = (own - mean) / (own.std(ddof=ddof) + epsilon if std else 1)
    return (out / b.lengths if length else out)[:, None] * b.mask


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def logp(logits, b):
    return np.take_along_axis(log_softmax(logits), b.actions[..., None], -1)[..., 0]


def gradient(theta, b, weights):
    """The mean over episodes of the weighted scores."""
    total, pi = np.zeros(theta.shape), np.exp(log_softmax(theta))
    for s, a, w in zip(b.states[b.mask], b.actions[b.mask], weights[b.mask], strict=True):
        total[s] -= w * pi[s]
        total[s, a] += w
    return total / b.episode_starts.sum()
