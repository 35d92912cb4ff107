"""The Batch that a user's function receives."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from wrapt import register_post_import_hook

from tabpg.arrays import Integers
from tabpg.display import SHOWN_ROWS, Printable, Summary
from tabpg.episodes.layouts import Placement
from tabpg.episodes.steps import Steps
from tabpg.errors import suggest
from tabpg.limits import MAX_BATCH_CELLS, require_room

STEP_FIELDS = (
    "states",
    "actions",
    "rewards",
    "next_states",
    "terminated",
    "truncated",
    "done",
    "episode_starts",
    "t",
    "mask",
    "values",
    "next_values",
    "bootstrapped_rewards",
    "advantages",
    "old_logp",
    "ref_logp",
)
ROW_FIELDS = ("lengths", "group_ids", "last_values")
# Every batch has these, a check's included.
FIELDS = (*STEP_FIELDS, *ROW_FIELDS)
ACTION_FIELDS = ("probabilities", "action_values")
ALL_FIELDS = (*FIELDS, "logp", "q", *ACTION_FIELDS)
_NOT_IN_CHECKS = "A check's batch lacks it. Use tabpg.moments or tabpg.sample for this function."
# For names that mean one thing in some libraries and another in others, or that some batches lack.
_HINTS = {
    "dones": "Did you mean 'done', which marks an episode's last step, or 'episode_starts', which "
    "marks the first after a reset, as CleanRL's dones do?",
    "next_done": "Use 'done' at the last step of each row.",
    "action_mask": "A check supplies one under action_mask=True.",
    "raw_actions": "A check supplies them under distribution='normal' or 'tanh-normal'.",
    "next_value": "Use 'last_values' for one per row, or 'next_values' for one per step.",
    "pi": "Use 'probabilities' for every action's, or exp(logp) for the drawn action's.",
    "ratio": "The importance ratio is exp(logp - old_logp).",
    **dict.fromkeys(("q", *ACTION_FIELDS), _NOT_IN_CHECKS),
}


class Batch(Printable):
    """Episodes as arrays. Each is built on first use, and is the reader's own to edit.

    A field with an entry per step is (rows, time), or (time, rows) if `time_major`, or (steps,) in
    the flat and episode layouts.

    | per step | meaning |
    |---|---|
    | `states`, `actions`, `rewards`, `next_states`, `t` | the transition, and its time step |
    | `terminated`, `truncated`, `done` | the episode ends here, is cut here, or either |
    | `episode_starts`, `mask` | it is an episode's first step; it is a step and not padding |
    | `values`, `next_values` | the critic at s, and at the true s′, before any reset and unmasked |
    | `bootstrapped_rewards` | the reward, plus γV(s′) if it is truncated and not terminated |
    | `advantages` | GAE under the critic, with no correction for a behaviour |
    | `logp`, `old_logp` | log π(a|s), and the same for the behaviour, which drew the action |
    | `ref_logp` | that of a KL term's reference policy, which is π itself outside the checks |
    | `q` | the mean of reward + γV(s′) over the action's outcomes |
    | `probabilities`, `action_values` | π and `q` for every action, along a last axis |

    `lengths`, `group_ids` and `last_values`, the `next_values` of a row's last step, have an entry
    per row, or per episode where there are no rows. `gamma` and `lam` are floats.

    >>> batch = tabpg.rollout(tabpg.garnet(5, actions=3, horizon=4), n=2)
    >>> batch.rewards.shape, batch.probabilities.shape, batch.lengths.tolist()
    ((2, 4), (2, 4, 3), [4, 4])
    """

    def __init__(
        self,
        source: Callable[[str], Any],
        gamma: float,
        lam: float,
        fields: tuple[str, ...] = ALL_FIELDS,
    ) -> None:
        self.source, self.gamma, self.lam, self._fields = source, gamma, lam, fields

    @classmethod
    def of(cls, steps: Steps, placement: Placement) -> "Batch":
        return cls(BatchFields(steps, placement), steps.gamma, steps.lam)

    def __getattr__(self, name: str) -> Any:
        fields = vars(self).get("_fields", ())
        if name not in fields:
            raise AttributeError(_no_field(name, fields))
        vars(self)[name] = field = self.source(name)
        return field

    def __getitem__(self, name: str) -> Any:
        if name not in self.keys():
            raise KeyError(_no_field(str(name), self._fields))
        return getattr(self, name)

    def keys(self) -> tuple[str, ...]:
        """The fields' names, so that `dict(batch)` works."""
        return (*self._fields, "gamma", "lam")

    @property
    def json_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._fields]

    def summary(self) -> Summary:
        settings = f"gamma = {self.gamma:g}, lam = {self.lam:g}"
        if isinstance(self.source, BatchFields):
            return self.source.summary(settings)
        return Summary(f"Batch of shape {tuple(self.rewards.shape)}, {settings}")


@dataclass(frozen=True, eq=False)
class BatchFields:
    """Steps and their places, from which any field can be built afresh."""

    steps: Steps
    placement: Placement

    def __call__(self, name: str) -> NDArray[Any]:
        steps, placement = self.steps, self.placement
        if name == "lengths":
            return placement.lengths.copy()
        if name == "group_ids":
            rows: Integers = np.arange(len(placement.lengths))
            if placement.layout == "packed" and steps.size:
                rows = steps.episode[placement.offsets[:-1]]
            return rows // (steps.group or 1)
        if name == "last_values":
            last = np.zeros(len(placement.lengths))
            used = placement.lengths > 0
            last[used] = steps.next_values[placement.offsets[1:][used] - 1]
            return last
        if name in ACTION_FIELDS:
            entries = math.prod(placement.shape) * steps.mdp.n_actions
            remedy = "Use fewer episodes, or logp and q, which are for the drawn action."
            require_room(entries, f"The batch's {name}", remedy, most=MAX_BATCH_CELLS)
        return placement.spread(getattr(steps, name), self._padding(name))

    def summary(self, settings: str) -> Summary:
        steps, placement, mdp = self.steps, self.placement, self.steps.mdp
        rows = []
        for i in range(min(steps.size, SHOWN_ROWS)):
            state, action = mdp.state_name(steps.states[i]), mdp.action_name(steps.actions[i])
            end = "terminated" if steps.terminated[i] else "truncated" if steps.done[i] else ""
            rows.append(
                (
                    steps.episode[i],
                    steps.t[i],
                    state,
                    action,
                    steps.rewards[i],
                    steps.values[i],
                    end,
                )
            )
        title = (
            f"{mdp.title}: {len(steps.lengths):,} episodes, {steps.size:,} steps, "
            f"{placement.layout} as {placement.shape}, {settings}"
        )
        notes = [f"The first {len(rows)} steps are shown."] if steps.size > len(rows) else []
        columns = ("episode", "t", "state", "action", "reward", "value", "end")
        return Summary(title, columns, rows, notes)

    def _padding(self, name: str) -> bool | Integers:
        if self.placement.layout == "packed":
            # Code for packed rows seldom reads the mask, so each spare cell is an episode itself.
            return name in ("terminated", "done", "episode_starts")
        return np.arange(self.placement.width) if name == "t" else False


def _no_field(name: str, fields: tuple[str, ...]) -> str:
    return f"A batch has no field {name!r}. {_HINTS.get(name) or suggest(name, fields, 30)}"


def _register_pytree(jax: ModuleType) -> None:
    """As a pytree, a batch can be passed to a jitted function."""

    def flatten(batch: Batch) -> tuple[list[Any], tuple[float, float, tuple[str, ...]]]:
        return [batch[name] for name in batch._fields], (batch.gamma, batch.lam, batch._fields)

    def unflatten(static: tuple[float, float, tuple[str, ...]], arrays: list[Any]) -> Batch:
        gamma, lam, fields = static
        return Batch(dict(zip(fields, arrays, strict=True)).__getitem__, gamma, lam, fields)

    jax.tree_util.register_pytree_node(Batch, flatten, unflatten)


# It runs now if JAX is already imported, and otherwise if and when the user imports it.
register_post_import_hook(_register_pytree, "jax")
