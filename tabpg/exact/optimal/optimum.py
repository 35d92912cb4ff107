"""The best that any policy can do when it sees the state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tabpg.arrays import Floats, Integers, frozen
from tabpg.display import SHOWN_ROWS, Plottable, Result, Summary
from tabpg.exact.finite import empty_values, spans, timed_action_values
from tabpg.exact.one_step import action_values, tables
from tabpg.exact.optimal.bellman import best_steps
from tabpg.exact.optimal.objectives import best_average, best_discounted, best_episodic
from tabpg.exact.optimal.policy_iteration import one_hot
from tabpg.exact.solution import largest
from tabpg.lazy import cached_property
from tabpg.limits import require_room
from tabpg.models.mdp import MDP
from tabpg.policies.tabular import Direct


@dataclass(frozen=True, eq=False, repr=False)
class Optimum(Result, Plottable):
    """`mdp` is the model with its state visible. Under a horizon, all but J has H as a first axis.

    `actions` is a best action per state, or −1 where there is none to take. Under average reward,
    `gain` is the best from each state, and V and Q are the differential values of `policy`.
    """

    mdp: MDP
    J: float
    actions: Integers
    gain: Floats | None
    _values: Floats

    json_keys = ("objective", "J", "V", "Q", "actions")

    @property
    def V(self) -> Floats:
        return self._values[:-1] if self.mdp.horizon else self._values

    @cached_property
    def Q(self) -> Floats:
        """0 for an unavailable action."""
        mdp = self.mdp
        Q = (timed_action_values if mdp.horizon else action_values)(mdp, self._values)
        if self.gain is not None:
            Q -= self.gain[:, None] * mdp.available
        return frozen(Q)

    @cached_property
    def policy(self) -> Direct:
        """A deterministic policy that attains J on `mdp`."""
        mdp = self.mdp
        require_room(self.actions.size * mdp.n_actions, "The policy's table", "Use .actions.")
        anything = mdp.available.argmax(axis=1)
        return Direct(one_hot(np.where(self.actions < 0, anything, self.actions), mdp.n_actions))

    def summary(self) -> Summary:
        mdp = self.mdp
        V, actions = (self.V[0], self.actions[0]) if mdp.horizon else (self.V, self.actions)
        rows = [
            (mdp.state_name(s), mdp.action_name(actions[s]) if actions[s] >= 0 else None, V[s])
            for s in largest(mdp.start - mdp.ends, SHOWN_ROWS)
        ]
        notes = ["Actions and values are those at t = 0."] if mdp.horizon else []
        if len(rows) < mdp.n_states:
            notes.append(f"These are {len(rows)} of {mdp.n_states:,} states.")
        if missing := int(np.isnan(V).sum()):
            notes.append(f"V is nan in {missing:,} states that have no finite best return.")
        title = f"{mdp.title}: with the state visible, the best J = {self.J:.8g}"
        return Summary(title, ("state", "best action", "V"), rows, notes)


def backward_induction(
    mdp: MDP, horizon: int, steps: Callable[[tuple[int, int], Floats, Integers], None]
) -> tuple[Floats, Integers]:
    """V and an action at each time. `steps(span, V, actions)` fills them in over a span."""
    runs, V = spans(mdp, horizon), empty_values(mdp)
    actions: Integers = np.empty((horizon, mdp.n_states), np.int32)
    for span in reversed(runs):
        steps(span, V, actions)
    return V, actions


def optimal_tabular(mdp: MDP) -> Optimum:
    mdp = mdp if mdp.fully_observed else mdp.replace(observation=None)
    gain = None
    if mdp.horizon:
        steps = partial(best_steps, tables(mdp), mdp.live_actions)
        V, actions = backward_induction(mdp, mdp.horizon, steps)
        first = V[0]
    elif mdp.average:
        first, V, actions = best_average(mdp)
        gain = frozen(first)
    else:
        V, actions = best_episodic(mdp) if mdp.gamma == 1 else best_discounted(mdp)
        first = np.nan_to_num(V) if mdp.gamma == 1 else V
    J = float(np.einsum("s,s", mdp.start, first))
    return Optimum(mdp, J, frozen(actions, np.int32), gain, frozen(V))
