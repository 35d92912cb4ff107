"""Validation of everything in a model other than its outcomes."""

from collections import Counter
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp

from tabpg.arrays import Flags, Floats, Integers, flag, floats, fraction, frozen, whole
from tabpg.errors import ModelError, TabpgError, suggest
from tabpg.models.inputs import Names
from tabpg.models.outcomes import ROUNDING, SUM_TOLERANCE, label

Features = Floats | sp.csr_array
DEFAULT_GAMMA_NOTE = "gamma is 0.99 by default, as the source gives none."


def objective(gamma: Any, horizon: Any, average: Any) -> tuple[float, int | None, bool]:
    average = flag(average, "average", ModelError)
    if horizon is not None:
        horizon = whole(horizon, "horizon", error=ModelError)
        if average:
            raise ModelError("Average reward has no horizon. Drop either average or horizon.")
    return fraction(gamma, "gamma", ModelError), horizon, average


def describe_objective(gamma: float, horizon: int | None, average: bool) -> str:
    if average:
        return "average reward"
    if horizon is not None:
        return f"horizon {horizon}, gamma = {gamma:.12g}"
    return "episodic, gamma = 1" if gamma == 1 else f"discounted, gamma = {gamma:.12g}"


def names(given: Iterable[Any] | None, count: int | None, what: str) -> Names:
    if given is None:
        return None
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ModelError(f"{what} is {given!r}; it must be a list of names.")
    texts = tuple(map(str, given))
    if count is not None and len(texts) != count:
        raise ModelError(f"{what} has {len(texts)} names; the model needs {count}.")
    if len(set(texts)) < len(texts):
        raise ModelError(f"{what} repeats {Counter(texts).most_common(1)[0][0]!r}. Rename one.")
    return texts


def state_index(state: Any, n_states: int, state_names: Names, what: str) -> int:
    """The index of a state that is given by its index or its name."""
    if isinstance(state, str) and state_names:
        if state in state_names:
            return state_names.index(state)
        raise ModelError(f"{what} names the unknown state {state!r}. {suggest(state, state_names)}")
    if isinstance(state, Integral) and not isinstance(state, bool) and 0 <= int(state) < n_states:
        return int(state)
    raise ModelError(f"{what} has {state!r}; a state is an index from 0 to {n_states - 1}.")


def terminal_mask(terminal: Any, n_states: int, state_names: Names) -> Flags:
    """From one state, several states or a boolean per state."""
    if isinstance(terminal, str | Integral):
        terminal = [terminal]
    if not isinstance(terminal, Iterable):
        raise ModelError(f"terminal is {terminal!r}; it must be a list of states.")
    states = terminal if isinstance(terminal, np.ndarray) else list(terminal)
    if len(states) == n_states and np.asarray(states).dtype == bool:
        return np.array(states, bool)
    mask = np.zeros(n_states, bool)
    mask[[state_index(state, n_states, state_names, "terminal") for state in states]] = True
    return mask


def start_distribution(start: Any, terminal: Flags, state_names: Names) -> Floats:
    """From one state, a probability per state, a mapping of states to probabilities, or None."""
    n_states = len(terminal)
    if start is None:
        return frozen(~terminal / (~terminal).sum())
    if isinstance(start, str | Integral):
        start = {start: 1.0}
    if isinstance(start, dict):
        states = [state_index(state, n_states, state_names, "start") for state in start]
        start = np.bincount(states, floats(list(start.values()), "start", ModelError), n_states)
    vector = floats(start, "start", ModelError)
    if vector.shape != (n_states,):
        raise ModelError(
            f"start has shape {vector.shape}; give one state, or {n_states} probabilities."
        )
    if vector.min() < 0:
        state = label(state_names, int(vector.argmin()))
        raise ModelError(f"start gives state {state} the probability {vector.min():g}; use 0 to 1.")
    if abs(vector.sum() - 1) > SUM_TOLERANCE:
        raise ModelError(f"start sums to {vector.sum():.10g}, not 1. Divide it by its sum.")
    return vector if abs(vector.sum() - 1) <= ROUNDING else frozen(vector / vector.sum())


def observation_indices(observation: Any, n_states: int) -> Integers:
    if observation is None:
        return frozen(np.arange(n_states), np.int32)
    values = floats(observation, "observation", ModelError)
    if values.shape != (n_states,):
        raise ModelError(f"observation has shape {values.shape}; give {n_states} indices.")
    wrong = (values < 0) | (values != np.floor(values)) | (values > 1000 + 2 * n_states)
    if wrong.any():
        raise ModelError(
            f"observation[{wrong.argmax()}] is {values[wrong.argmax()]:g}; "
            "number the observations 0, 1, 2 and so on."
        )
    return frozen(values, np.int32)


def offered_actions(
    available: Flags, acting: Flags, observation: Integers, count: int, state_names: Names
) -> Flags:
    """The actions of each observation. The `acting` states that share one must agree on them."""
    offered = np.zeros((count, available.shape[1]), bool)
    offered[observation[~acting]] = available[~acting]
    offered[observation[acting]] = available[acting]
    differs = acting & (offered[observation] != available).any(axis=1)
    if differs.any():
        state = int(differs.argmax())
        other = int(np.flatnonzero(acting & (observation == observation[state]))[-1])
        raise ModelError(
            f"States {label(state_names, state)} and {label(state_names, other)} share an "
            "observation but offer different actions. Give them the same actions, or separate "
            "observations."
        )
    return frozen(offered, bool)


def feature_table(features: Any, error: type[TabpgError]) -> Features:
    """Dense features as (observations, A, d), or sparse ones as (observations*A, d)."""
    if not sp.issparse(features):
        table = floats(features, "features", error)
        if table.ndim != 3 or not table.size:
            raise error(f"features has shape {table.shape}; it must be (observations, A, d).")
        return table
    matrix = sp.csr_array(features.reshape(-1, features.shape[-1]), copy=True)
    matrix.sum_duplicates()
    matrix.data = floats(matrix.data, "features.data", error)
    return matrix


def check_feature_shape(
    features: Features, shape: tuple[int, ...], error: type[TabpgError]
) -> None:
    if features.shape[:-1] != ((shape[0] * shape[1],) if sp.issparse(features) else shape):
        raise error(
            f"features has shape {features.shape}, but the model has {shape[0]} observations and "
            f"{shape[1]} actions. Use ({shape[0]}, {shape[1]}, d), or "
            f"({shape[0] * shape[1]}, d) if sparse."
        )
