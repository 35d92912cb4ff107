"""The tables of the walker that draws by inversion: a model, a family of policies, and runs."""

from typing import NamedTuple

import numpy as np
from numpy import uint32, uint64
from numpy.typing import NDArray

from tabpg.arrays import Floats, Integers, frozen
from tabpg.jit import kernel
from tabpg.linalg.csr import CSR
from tabpg.models.immutable import once_per_model
from tabpg.models.mdp import MDP
from tabpg.sampling.stages.alias import Words
from tabpg.sampling.stages.walk import NO_CUT

# With no cut, an episode is given up at this length, or at this multiple of the usual one.
LEAST_PATIENCE, PATIENCE = 2**22, 100
_NO_INDICES = frozen(np.empty(0), np.int64)
_NO_CDF = frozen(np.empty(0), uint64)
# Up to this many choices are told apart by comparing with all the thresholds between them.
FEW = 5
MAX_CDF_ROWS = 2**20
Indices = NDArray[np.uint32]


class CoupledModel(NamedTuple):
    """A model with one more state, last of all, in which episodes that are over stay unpaid."""

    first: Indices
    below: Floats  # The probability of the earlier outcomes of the same pair.
    next_state: Indices
    reward: Floats
    noise: Floats
    observation: Indices
    start_below: Floats
    start_states: Indices
    n_actions: int
    gamma: float
    truncation: int
    patience: int
    cdf: Words  # Of each pair's outcomes, or empty if some pair has too many.


class PerturbedPolicy(NamedTuple):
    """A family of policies: each (time step, observation, action) has `base + features @ shift`."""

    base: Floats
    logits: bool  # Otherwise they are in proportion to the probabilities.
    time_stride: int  # The observations in a time step, and 0 for a stationary policy.
    features: CSR = CSR()
    cdf: Words = _NO_CDF  # Of each row's actions under each pattern, in place of `base`.


class CoupledRuns(NamedTuple):
    """Episode i draws from `keys[i]`. Its shift is `amounts[i]` times `pool` from `offsets[i]` on.

    With `actions`, the episodes are branches, two by two. Branch i begins at step `times[i]` in
    `states[i]` with `actions[i]`, and a pair stops as soon as it is in one state again.

    For a policy with a `cdf`, `patterns` takes the place of `pool`. It has a byte per row, whose
    bit a says which way action a's logit is shifted.
    """

    keys: Words
    pool: Floats
    offsets: Integers
    amounts: Floats
    states: Integers = _NO_INDICES
    times: Integers = _NO_INDICES
    actions: Integers = _NO_INDICES
    patterns: NDArray[np.uint8] = frozen(np.empty(0), np.uint8)


def make_coupled_model(mdp: MDP, truncation: int | None, steps: float = 1.0) -> CoupledModel:
    """`steps` is about how long an episode is."""
    return _uncut_model(mdp)._replace(
        truncation=min(truncation or NO_CUT, NO_CUT),
        patience=NO_CUT if truncation else max(LEAST_PATIENCE, int(PATIENCE * steps)),
    )


@once_per_model
def _uncut_model(mdp: MDP) -> CoupledModel:
    first, probability, next_state, reward, _, noise = mdp.outcomes
    over, extra = mdp.n_states, np.zeros(mdp.n_actions)
    first = np.append(first, first[-1] + 1 + np.arange(mdp.n_actions))
    starts = np.flatnonzero(mdp.start)
    below, widths = _mass_below(np.append(probability, extra), first), np.diff(first)
    has_cdf = widths.max() <= FEW and len(widths) <= MAX_CDF_ROWS
    return CoupledModel(
        first=frozen(first, uint32),
        below=frozen(below),
        next_state=frozen(np.append(np.where(mdp.stops, over, next_state), extra + over), uint32),
        reward=frozen(np.append(reward, extra)),
        noise=frozen(np.append(noise, extra) if len(noise) else noise),
        observation=frozen(np.append(mdp.observation, 0), uint32),
        start_below=frozen(_mass_below(mdp.start[starts], np.array([0, len(starts)]))),
        start_states=frozen(np.where(mdp.ends[starts], over, starts), uint32),
        n_actions=mdp.n_actions,
        gamma=float(mdp.gamma),
        truncation=NO_CUT,
        patience=LEAST_PATIENCE,
        cdf=_cdf(below, first) if has_cdf else _NO_CDF,
    )


def cdf_of(probabilities: Floats) -> Words:
    """For distributions along the last axis, which has at most `FEW` entries."""
    bounds = np.arange(0, probabilities.size + 1, probabilities.shape[-1])
    sums = probabilities.cumsum(axis=-1)
    # Dividing by the total makes it exactly 1, so that no last action of weight 0 is drawn.
    shares = sums / np.where(sums[..., -1:] > 0, sums[..., -1:], 1)
    return _cdf(np.roll(shares, 1, axis=-1).ravel(), bounds)


def _cdf(below: Floats, bounds: Integers) -> Words:
    """`FEW` − 1 per distribution: where each later choice begins, and then 1, as floats' bits."""
    at = bounds[:-1, None] + np.arange(1, FEW)
    return frozen(np.where(at < bounds[1:, None], below.take(at, mode="clip"), 1.0).ravel()).view(
        uint64
    )


@kernel
def _mass_below(probability: Floats, bounds: Integers) -> Floats:
    below = np.empty(len(probability))
    for row in range(len(bounds) - 1):
        total = 0.0
        for at in range(bounds[row], bounds[row + 1]):
            below[at] = total
            total += probability[at]
    return below
