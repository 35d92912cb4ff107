"""The steps that a formula is evaluated on, as flat arrays."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tabpg.arrays import Flags, Floats, Integers
from tabpg.lazy import cached_property

# These may be left out, or given as one number for all the steps.
_DEFAULTS: dict[str, Any] = {
    "values": 0.0,
    "next_values": 0.0,
    "truncated": False,
    "last": False,
    "gamma": 1.0,
    "lam": 1.0,
    "mask": True,
    "holes": False,
    "batch": 0,
    "padding": 0,
    "padding_values": 0.0,
}


@dataclass(frozen=True, eq=False)
class Rollout:
    """Rows end to end, where a row is one environment's steps in order. Make one with `of`.

    Every array has one entry per step. `next_values` is the critic at the true next state, before
    any reset and not masked. `last` marks the final step of each row, which may be in mid-episode.
    `mask` marks the steps whose weights are known and count, and `holes` those that the policy did
    not choose. Steps with the same `batch` id are normalised together, and `group` is a prompt's
    id. `micro_batch` ids are for a caller that knows how a batch was split.

    `padding` is the number of padded cells after a step, and `padding_values` is the critic in the
    first of them. `packed` says that rows are cut at a fixed width, wherever their episode is.
    `averaged` is the number of rows or episodes that a batch's loss is a mean over.

    >>> rollout = Rollout.of([1.0, 2.0, 3.0], terminated=[False, True, False], gamma=0.9)
    >>> rollout.t.tolist(), rollout.edge.tolist()
    ([0, 1, 0], [False, False, True])
    """

    rewards: Floats
    terminated: Flags
    truncated: Flags
    last: Flags
    values: Floats
    next_values: Floats
    gamma: Floats
    lam: Floats
    mask: Flags
    holes: Flags
    batch: Integers
    padding: Integers
    padding_values: Floats
    group: Integers | None = None
    micro_batch: Integers | None = None
    states: Integers | None = None
    averaged: int | None = None
    packed: bool = False

    @classmethod
    def of(cls, rewards: Any, terminated: Any, **fields: Any) -> "Rollout":
        """Any other field is a keyword. `gamma`, `lam` and the like may be single numbers."""
        rewards = np.asarray(rewards, float)
        for name, default in _DEFAULTS.items():
            given = np.asarray(fields.get(name, default), type(default))
            fields[name] = np.broadcast_to(given, rewards.shape).copy()
        fields["last"][-1] = True
        fields["mask"] &= ~fields["holes"]
        for name in ("batch", "group", "micro_batch"):
            if fields.get(name) is not None:
                fields[name] = np.unique(fields[name], return_inverse=True)[1]
        return cls(rewards, np.asarray(terminated, bool), **fields)

    @cached_property
    def done(self) -> Flags:
        return self.terminated | self.truncated

    @cached_property
    def cut(self) -> Flags:
        """The steps that meet a time limit and don't terminate."""
        return self.truncated & ~self.terminated

    @cached_property
    def edge(self) -> Flags:
        """The last steps of rows that end in mid-episode."""
        return self.last & ~self.done

    @cached_property
    def ends(self) -> Flags:
        """The steps after which nothing more of the episode is stored."""
        return self.done | self.last

    @cached_property
    def starts(self) -> Flags:
        return np.roll(self.ends, 1)

    @cached_property
    def episode(self) -> Integers:
        return np.cumsum(self.starts) - 1

    @cached_property
    def row(self) -> Integers:
        return np.cumsum(np.roll(self.last, 1)) - 1

    @cached_property
    def t(self) -> Integers:
        return np.arange(len(self.rewards)) - np.flatnonzero(self.starts)[self.episode]

    @cached_property
    def lengths(self) -> Floats:
        """The number of steps in each step's episode, masked ones included."""
        return total(self.episode, np.ones(len(self.rewards)))

    @cached_property
    def discounts(self) -> Floats:
        """γᵗ."""
        return self.gamma**self.t

    @cached_property
    def group_size(self) -> Floats:
        """The number of episodes in each step's group, or in its batch if there are no groups."""
        return total(self.batch if self.group is None else self.group, self.starts)

    @cached_property
    def has_batches(self) -> bool:
        """Whether any batch holds more than one episode."""
        return bool(total(self.batch, self.starts).max() > 1)

    def following(self, column: NDArray[Any], beyond: Any = 0) -> NDArray[Any]:
        """The next entry in each step's row, whatever its episode, and `beyond` at a row's end."""
        return np.where(self.last, beyond, np.roll(column, -1))

    def at(self, gamma: float, lam: float | None = None) -> "Rollout":
        """The same steps under another γ, and another λ if one is given."""
        ones = np.ones(len(self.rewards))
        return replace(self, gamma=gamma * ones, lam=self.lam if lam is None else lam * ones)

    def __getitem__(self, steps: Flags) -> "Rollout":
        """These steps alone. The ids of batches and groups stay as they are."""
        return replace(self, **{name: column[steps] for name, column in self.columns().items()})

    def columns(self) -> dict[str, Any]:
        """The fields that have an entry per step."""
        named = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: each for name, each in named.items() if isinstance(each, np.ndarray)}


def joined(rollouts: list[Rollout]) -> Rollout:
    """One rollout, in which the batches and groups of each stay apart."""
    columns: dict[str, Any] = {}
    for name in rollouts[0].columns():
        parts = [getattr(rollout, name) for rollout in rollouts]
        if name in ("batch", "group"):
            firsts = np.cumsum([0, *(part.max() + 1 for part in parts)])
            parts = [part + first for part, first in zip(parts, firsts, strict=False)]
        columns[name] = np.concatenate(parts)
    return replace(rollouts[0], **columns)


def total(ids: Integers, column: NDArray[Any]) -> Floats:
    """For each entry, the sum of `column` over the entries that share its id."""
    return np.asarray(np.bincount(ids, column), float)[ids]


def mean_within(ids: Integers, column: NDArray[Any], counted: Flags | bool = True) -> Floats:
    """For each entry, the mean of `column` over the `counted` entries that share its id."""
    counts = np.broadcast_to(counted, ids.shape)
    return ratio_or_zero(total(ids, column * counts), total(ids, counts))


def ratio_or_zero(top: Any, bottom: Any) -> Floats:
    """`top / bottom`, and 0 where the bottom is."""
    return np.divide(top, bottom, out=np.zeros(np.broadcast(top, bottom).shape), where=bottom != 0)
