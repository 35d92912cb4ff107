"""A policy's last layer: the log-probability, the score and the entropy's gradient at each step."""

from typing import NamedTuple

import numpy as np

from tabpg.arrays import Flags, Floats, Integers


class Head(NamedTuple):
    """`logp` is (steps,). `score` and `entropy` are (steps, outputs): the derivatives of `logp`
    and of the entropy in the head's outputs."""

    logp: Floats
    score: Floats
    entropy: Floats

    def split(self, slopes: Floats) -> tuple[Floats, Floats]:
        """Each step's weight on its score in `slopes`, and the part of them that is left over."""
        weights = (slopes * self.score).sum(1) / np.maximum((self.score**2).sum(1), 1e-300)
        return weights, slopes - weights[:, None] * self.score


def categorical(
    logits: Floats, actions: Integers, legal: Flags | None = None, temperature: float = 1.0
) -> Head:
    """softmax(logits / temperature) over the `legal` actions. `logits` is (steps, actions).

    >>> categorical(np.zeros((1, 2)), np.array([0])).score.tolist()
    [[0.5, -0.5]]
    """
    scaled = logits / temperature if legal is None else np.where(legal, logits / temperature, -1e30)
    scaled = scaled - scaled.max(axis=1, keepdims=True)
    logs = scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True))
    chances, taken = np.exp(logs), np.arange(logits.shape[1]) == actions[:, None]
    terms = chances * logs
    entropy = chances * terms.sum(axis=1, keepdims=True) - terms
    return Head(logs[taken], (taken - chances) / temperature, entropy / temperature)


def excess_likelihood(logp: Floats, actions: Integers) -> float:
    """By how many standard errors these actions are likelier than draws from the policy would be.

    `logp` is (steps, actions).
    """
    centred = logp - (np.exp(logp) * logp).sum(axis=1, keepdims=True)
    variance = (np.exp(logp) * centred**2).sum()
    excess = centred[np.arange(len(logp)), actions].sum()
    return float(excess / np.sqrt(variance)) if variance > 1e-12 else 0.0


def normal(mean: Floats, log_std: Floats, raw_actions: Floats, squashed: bool = False) -> Head:
    """A diagonal Gaussian, of which each argument is (steps, dimensions).

    The outputs are the means and then the log deviations. If `squashed`, `logp` is the density of
    tanh(raw_actions). That has the same score, and `entropy` stays the Gaussian's.
    """
    z = (raw_actions - mean) / np.exp(log_std)
    logp = (-0.5 * z**2 - log_std - 0.5 * np.log(2 * np.pi)).sum(axis=1)
    if squashed:
        logp = logp - tanh_correction(raw_actions)
    score = np.hstack([z / np.exp(log_std), z**2 - 1])
    return Head(logp, score, np.hstack([np.zeros_like(z), np.ones_like(z)]))


def tanh_correction(raw_actions: Floats) -> Floats:
    """Σ log(1 − tanh²), over the last axis."""
    return 2 * (np.log(2) - np.logaddexp(raw_actions, -raw_actions)).sum(axis=-1)


def joint(heads: list[Head]) -> Head:
    """Independent heads as one, with their outputs side by side."""
    logps, scores, entropies = zip(*heads, strict=True)
    return Head(np.sum(logps, axis=0), np.hstack(scores), np.hstack(entropies))
