"""A short memory of observations, turned into an ordinary MDP on a larger state."""

from typing import NamedTuple

import numpy as np

from tabpg.arrays import Integers, whole
from tabpg.errors import ModelError, TooLargeError
from tabpg.limits import MAX_MEMORY
from tabpg.models.expansion import check_expansion, ranges
from tabpg.models.lq import LQ
from tabpg.models.mdp import MDP
from tabpg.models.outcomes import Columns
from tabpg.models.pomdp import enlarged, tabular

_History = tuple[int, tuple[int, ...]]
"""A state, and the observations before its own that the policy still remembers."""


class _Links(NamedTuple):
    """Each state with each of its distinct successors, sorted by state.

    One more state, numbered S, stands for every end that is flagged on an outcome and not reached
    by entering a state.
    """

    successor: Integers
    first: Integers
    """(S + 2,): state s has the links from first[s] up to first[s + 1]."""
    of_outcome: Integers


def with_memory(mdp: MDP | LQ, k: int) -> MDP:
    """The same problem for a policy that sees the last `k` observations, the present one included.

    Args:
        mdp: A tabular model. Only histories that its start can reach are kept, so set that first.
        k: From 1 to 32. The policy does not see its past actions.

    Returns:
        An MDP whose observations are named oldest first, as "a > b". They are shorter in an
        episode's first steps.

    >>> tabpg.with_memory(tabpg.chain(3), 2).observation_names
    ('0', '0 > 0', '0 > 1', '1 > 0', '2')
    """
    model = tabular(mdp, "with_memory")
    k = whole(k, "k", error=ModelError)
    if k > MAX_MEMORY:
        raise TooLargeError(f"k is {k}, over the limit of {MAX_MEMORY}. Use a shorter memory.")
    if k == 1:
        return model

    links = _links(model)
    first_outcome = np.pad(model.outcomes.first[:: model.n_actions], (0, 1), mode="edge")
    n_outcomes = np.diff(first_outcome)
    histories, targets = _search(model, k, links, n_outcomes)

    # Each history gets a copy of its state's outcomes, and `targets` has a run of links for each.
    hidden = np.array([state for state, _ in histories])
    source, copied = ranges(first_outcome[hidden], n_outcomes[hidden])
    n_links = np.diff(links.first)[hidden]
    shift = np.cumsum(n_links) - n_links - links.first[hidden]
    kept = model.columns.take(copied)
    columns = Columns(
        state=source,
        action=kept.action,
        next_state=np.array(targets)[links.of_outcome[copied] + shift[source]],
        probability=kept.probability,
        reward=kept.reward,
        terminated=kept.terminated,
        noise=kept.noise,
    )
    seen = [*model.observation.tolist(), int(model.observation[hidden[0]])]
    windows = [(*earlier, seen[state]) for state, earlier in histories]
    index = {window: number for number, window in enumerate(dict.fromkeys(windows))}

    def spell(window: tuple[int, ...]) -> str:
        return " > ".join(map(model.observation_name, window))

    def name(state: int, earlier: tuple[int, ...]) -> str:
        own = "(end of episode)" if state == model.n_states else model.state_name(state)
        return f"{own}, after {spell(earlier)}" if earlier else own

    return enlarged(
        model,
        columns,
        start=model.start[model.start > 0],
        observation=[index[window] for window in windows],
        state_names=[name(state, earlier) for state, earlier in histories],
        observation_names=[spell(window) for window in index],
        notes=[f"The policy sees the last {k} observations."],
    )


def _links(mdp: MDP) -> _Links:
    width = mdp.n_states + 1
    state = mdp.outcome_states.astype(np.int64)
    next_state = mdp.outcomes.next_state
    successor = np.where(mdp.stops & ~mdp.ends[next_state], mdp.n_states, next_state)
    keys, of_outcome = np.unique(state * width + successor, return_inverse=True)
    return _Links(keys % width, np.searchsorted(keys, np.arange(width + 1) * width), of_outcome)


def _search(
    mdp: MDP, k: int, links: _Links, n_outcomes: Integers
) -> tuple[list[_History], list[int]]:
    """Breadth first: every history, and the one that each link of each history leads to."""
    successors, first, sizes = links.successor.tolist(), links.first.tolist(), n_outcomes.tolist()
    seen, over = [*mdp.observation.tolist(), 0], [*mdp.ends.tolist(), True]
    starts = np.flatnonzero(mdp.start).tolist()
    # A history's key is its window's number times `width`, plus its state. Tuples hash slowly.
    windows: list[tuple[int, ...]] = [()]
    window_numbers, width = {windows[0]: 0}, len(over)
    keys, index = starts, {state: number for number, state in enumerate(starts)}
    outcomes = sum(sizes[state] for state in starts)
    what, targets = f"A memory of {k} observations", []
    for key in keys:
        earlier, state = divmod(key, width)
        remembered = (*windows[earlier], seen[state])[1 - k :]
        window = window_numbers.setdefault(remembered, len(windows))
        if window == len(windows):
            windows.append(remembered)
        for successor in successors[first[state] : first[state + 1]]:
            next_key = successor if over[successor] else window * width + successor
            target = index.setdefault(next_key, len(keys))
            if target == len(keys):
                keys.append(next_key)
                outcomes += sizes[successor]
            targets.append(target)
        check_expansion(what, "Lower k.", len(keys), outcomes)
    return [(key % width, windows[key // width]) for key in keys], targets
