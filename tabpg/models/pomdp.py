"""Noisy observations, turned into an ordinary MDP on (state, last observation) pairs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from tabpg.arrays import Flags, Floats, Integers, floats
from tabpg.errors import ModelError
from tabpg.models import validation
from tabpg.models.expansion import check_expansion, ranges
from tabpg.models.inputs import Matrix, Names
from tabpg.models.mdp import MDP
from tabpg.models.outcomes import NOTED_GAP, SUM_TOLERANCE, Columns, label

NOTHING_YET = "nothing yet"
_PAIRED = "The partially observed model"
_SMALLER = "Use fewer states or observations."

ObservedReward = ArrayLike | Callable[[Integers, Integers, Integers, Integers], ArrayLike]


def pomdp(
    model: MDP,
    observations: Matrix,
    reward: ObservedReward | None = None,
    *,
    observation_names: Iterable[object] | None = None,
    place: Callable[[int, int], str] | None = None,
) -> MDP:
    """`model` as seen through noisy observations: an MDP on (state, last observation) pairs.

    Args:
        model: The hidden process, with S states and A actions.
        observations: `observations[a, s', z]` is the chance of seeing z on entering s' by action
            a. It is (A, S, Z); or (S, Z) if the action makes no difference; or sparse as (A*S, Z)
            with row a*S + s'.
        reward: Rewards that depend on what is seen, in place of the model's. It is (S, A, S, Z),
            in which any axis may have length 1, or a function of those four arrays of indices.
        observation_names: Z names.
        place: For a reader of files. `place(a, s')` begins any error about that row.

    Returns:
        An MDP whose first S states are the model's own, with their names and indices, before
        anything is seen. The rest are named "state | observation". Observations keep their
        indices, and "nothing yet" follows them.

    >>> hidden = tabpg.chain(2, episodic=False)
    >>> noisy = tabpg.pomdp(hidden, [[0.9, 0.1], [0, 1]], observation_names=["dim", "bright"])
    >>> noisy.state_names
    ('0', '1', '0 | dim', '0 | bright', '1 | bright')
    >>> noisy.observation_names
    ('dim', 'bright', 'nothing yet')
    """
    model = tabular(model, "pomdp")
    table = _observation_table(observations, model)
    n_states, n_actions, n_seen = model.n_states, model.n_actions, table.shape[1]
    names = validation.names(observation_names, n_seen, "observation_names")
    row = model.pairs.astype(np.int64) % n_actions * n_states + model.outcomes.next_state
    notes = _normalise(table, row, model, names, place)

    # A joint outcome is one of the model's outcomes with one of the observations that it can give.
    counts = np.diff(table.indptr)[row]
    check_expansion(_PAIRED, _SMALLER, outcomes=_least_outcomes(model, table, row, counts))
    outcome, entry = ranges(table.indptr[row], counts)
    joint, seen = model.columns.take(outcome), table.indices[entry]
    paid = joint.reward
    if reward is not None:
        shape = n_states, n_actions, n_states, n_seen
        paid = _rewards(reward, shape, (joint.state, joint.action, joint.next_state, seen))

    # Where the episode is over, what is seen no longer matters. Telling such pairs apart would
    # turn an absorbing state into a cycle that never ends.
    acting = np.zeros(n_states, bool)
    acting[joint.state[(joint.next_state != joint.state) | (paid != 0) | (joint.noise != 0)]] = True
    going = acting[joint.next_state] & ~joint.terminated
    target = joint.next_state.astype(np.int64)
    pairs, number = np.unique(target[going] * n_seen + seen[going], return_inverse=True)
    target[going] = n_states + number
    hidden = np.concatenate([np.arange(n_states), pairs // n_seen])

    # Each new state gets a copy of its hidden state's joint outcomes.
    first = np.searchsorted(joint.state, np.arange(n_states + 1))
    counts = np.diff(first)[hidden]
    check_expansion(_PAIRED, _SMALLER, len(hidden), counts.sum())
    source, copied = ranges(first[hidden], counts)
    columns = Columns(
        state=source,
        action=joint.action[copied],
        next_state=target[copied],
        probability=(joint.probability * table.data[entry])[copied],
        reward=paid[copied],
        terminated=joint.terminated[copied],
        noise=joint.noise[copied] if len(model.outcomes.noise) else 0.0,
    )
    names = names or tuple(map(str, range(n_seen)))
    own = [model.state_name(state) for state in range(n_states)]
    paired = [f"{own[pair // n_seen]} | {names[pair % n_seen]}" for pair in pairs.tolist()]
    at_first, first_names = _first_observations(model, acting)
    notes.append(
        f"Each of the {n_states:,} hidden states is paired with the last observation, as "
        '"state | observation". A bare name is the state before anything is seen.'
    )
    return enlarged(
        model,
        columns,
        start=model.start,
        observation=np.concatenate([n_seen + at_first, pairs % n_seen]),
        state_names=own + paired,
        observation_names=(*names, *first_names),
        notes=notes,
    )


def tabular(model: object, caller: str) -> MDP:
    """`model`, if it is an MDP."""
    if not isinstance(model, MDP):
        raise ModelError(
            f"{caller} takes a model first, not {type(model).__name__}. Build one with tabpg.MDP "
            "or tabpg.load."
        )
    return model


def enlarged(
    model: MDP,
    columns: Columns,
    *,
    start: Floats,
    observation: ArrayLike,
    state_names: Sequence[str],
    observation_names: Sequence[str],
    notes: Sequence[str],
) -> MDP:
    """A model on a larger state, with `model`'s actions and objective. `start` is padded with 0."""
    if model.features is not None:
        notes = [*notes, "The features were dropped, since they describe other observations."]
    larger = MDP.from_columns(
        columns,
        len(state_names),
        model.n_actions,
        gamma=model.gamma,
        horizon=model.horizon,
        start=np.pad(start, (0, len(state_names) - len(start))),
        observation=observation,
        state_names=state_names,
        action_names=model.action_names,
        observation_names=observation_names,
        name=model.name,
        notes=(*model.notes, *notes),
    )
    return larger.replace(average=True, notes=larger.notes) if model.average else larger


def _observation_table(observations: Any, model: MDP) -> sp.csr_array:
    """A private (A*S, Z) copy."""
    n_states, n_actions = model.n_states, model.n_actions
    if not sp.issparse(observations):
        observations = floats(observations, "observations", ModelError)
    *rows, n_seen = observations.shape or (0,)
    allowed = [[n_actions, n_states], [n_states]]
    if sp.issparse(observations):
        allowed.append([n_actions * n_states])
    if not n_seen or rows not in allowed:
        raise ModelError(
            f"observations has shape {observations.shape}, but the model has {n_states} states and "
            f"{n_actions} actions. Use ({n_actions}, {n_states}, Z) or ({n_states}, Z)."
        )
    table = sp.csr_array(observations.reshape(-1, n_seen), copy=True)
    table.data = np.array(floats(table.data, "observations", ModelError))
    table.sum_duplicates()
    table.eliminate_zeros()
    copies = n_actions * n_states // table.shape[0]
    check_expansion("The table of observations", _SMALLER, n_seen, table.nnz * copies)
    return table[np.tile(np.arange(n_states), copies)] if copies > 1 else table


def _normalise(
    table: sp.csr_array,
    used: Integers,
    model: MDP,
    names: Names,
    place: Callable[[int, int], str] | None,
) -> list[str]:
    """Check the rows and scale them to 1, in place. A row that is never used may be empty."""

    def error(row: int, fault: str) -> ModelError:
        action, state = divmod(row, model.n_states)
        opening = f"{place(action, state)}: on" if place else "On"
        return ModelError(
            f"{opening} entering state {model.quote_state(state)} by action "
            f"{label(model.action_names, action)}, {fault}"
        )

    counts = np.diff(table.indptr)
    row = np.repeat(np.arange(len(counts)), counts)
    if (table.data < 0).any():
        entry = int(table.data.argmin())
        raise error(
            int(row[entry]),
            f"observation {label(names, int(table.indices[entry]))} has the probability "
            f"{table.data[entry]:g}; it must be a number from 0 to 1.",
        )
    totals = np.bincount(row, table.data, len(counts))
    needed = counts > 0
    needed[used] = True
    gaps = np.where(needed, abs(totals - 1), 0.0)
    wrong = np.flatnonzero(gaps > SUM_TOLERANCE)
    if len(wrong):
        others = f" ({len(wrong):,} rows of O are wrong)" if len(wrong) > 1 else ""
        raise error(
            int(wrong[0]),
            f"the observations have probabilities that sum to {totals[wrong[0]]:.10g}, not 1"
            f"{others}. Correct them.",
        )
    table.data /= totals[row]
    if gaps.max() <= NOTED_GAP:
        return []
    return [
        f"Observation probabilities were renormalised in {(gaps > NOTED_GAP).sum():,} rows; the "
        f"largest sum was off by {gaps.max():.2g}."
    ]


def _least_outcomes(model: MDP, table: sp.csr_array, row: Integers, counts: Integers) -> float:
    """A bound on the paired model's size that expands nothing, and needs no rewards."""
    state, next_state = model.outcome_states, model.outcomes.next_state
    movable = np.bincount(state, state != next_state, model.n_states) > 0
    used = np.flatnonzero(np.bincount(row, movable[next_state] & ~model.outcomes.terminated))
    shape = model.n_states, table.shape[0]
    entering = sp.csr_array((np.ones(len(used)), (used % model.n_states, used)), shape=shape)
    copies = 1 + np.diff((entering @ table).indptr)
    return float(copies @ np.bincount(state, counts, model.n_states))


def _rewards(
    reward: ObservedReward, shape: tuple[int, ...], indices: tuple[Integers, ...]
) -> Floats:
    if callable(reward):
        paid = floats(reward(*indices), "The reward function's result", ModelError, finite=False)
        if paid.shape not in ((), indices[0].shape):
            raise ModelError(
                f"The reward function returned shape {paid.shape} for index arrays of shape "
                f"{indices[0].shape}. Return one reward for each."
            )
        return np.broadcast_to(paid, indices[0].shape)
    table = floats(reward, "reward", ModelError, finite=False)
    if table.ndim != 4 or any(n not in (1, m) for n, m in zip(table.shape, shape, strict=True)):
        raise ModelError(
            f"reward has shape {table.shape}; it must be (S, A, S, Z) = {shape}, where any axis "
            "may have length 1."
        )
    return np.broadcast_to(table, shape)[indices]


def _first_observations(model: MDP, acting: Flags) -> tuple[Integers, list[str]]:
    """A policy always knows which actions it has, so each set of them gets a "nothing yet"."""
    number = np.zeros(model.n_states, np.int64)
    available = model.available[acting]
    if (available == available[:1]).all():
        return number, [NOTHING_YET]
    sets, set_of = np.unique(available, axis=0, return_inverse=True)
    number[acting] = set_of.ravel()
    listed = (", ".join(map(model.action_name, np.flatnonzero(row).tolist())) for row in sets)
    return number, [f"{NOTHING_YET} ({actions})" for actions in listed]
