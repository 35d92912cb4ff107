"""What is recorded of a program: its environments' events, and its networks' inputs and outputs."""

from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tabpg.arrays import Floats, Integers

TIME_LIMIT = 12
WIDE = 4096  # A Discrete observation space is widened to this, so that a state names its step.
IMPOSSIBLE = -80.0  # the log-probability of a masked action
_SKETCHED = 24


class Family(Enum):
    """A kind of distribution. Its parameters for one action dimension are as named."""

    CATEGORICAL = "log-probabilities"
    NORMAL = "mean and deviation"
    BETA = "concentrations"


@dataclass
class Event:
    """A step or, if `action` is None, a reset, as the outermost wrapper gave it.

    Events of one environment share a `lane`, and lanes sort as a vector environment's do. `keys`
    and `sketch` describe the new observation. `overrun` marks a step after an episode's end.
    """

    lane: tuple[int, ...]
    keys: list[int]
    sketch: Floats
    action: Floats | None = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    overrun: bool = False
    time: int = 0
    rollout: int = 0
    version: int = 0


class Inputs(NamedTuple):
    """A batch that entered a network. Its rows are numbered on from `start`."""

    time: int
    start: int
    keys: list[int]
    sketches: NDArray[np.float32]


class Moment(NamedTuple):
    """Counts of the backward passes, optimiser steps and rollouts so far."""

    backward: int
    update: int
    rollout: int


@dataclass
class Gradient:
    """The loss's gradient at some tensor, summed over backward passes, and when it first came."""

    array: Floats = field(default_factory=lambda: np.zeros(1))
    moment: Moment | None = None
    _parts: list[tuple[Floats, Moment]] = field(default_factory=list)

    def add(self, array: Floats, moment: Moment) -> None:
        self.array = self.array + array
        self.moment = self.moment or moment
        self._parts.append((array, moment))

    def recount(self, sign: int, without: set[int]) -> None:
        """Sum its parts afresh, times a sign and without those of some backward passes."""
        kept = [(array, moment) for array, moment in self._parts if moment.backward not in without]
        self.array = sum((sign * array for array, _ in kept), np.zeros(1))
        self.moment = kept[0][1] if kept else None


@dataclass
class Score:
    """A call of `log_prob`. `actions` and the gradient at its result are (rows, dimensions)."""

    actions: Floats
    attached: bool
    gradient: Gradient = field(default_factory=Gradient)


class Ratios(NamedTuple):
    """The program's own ratios, and the range that it clamps them to."""

    values: Floats | float
    low: float = np.nan
    high: float = np.nan


@dataclass(eq=False)
class SeenHead:
    """A distribution, or one `by_hand`. `parameters` is (rows, dimensions, parameters).

    `rows` numbers the inputs that it came from, and heads of one forward pass share `call`.
    `version` counts the moves of the policy. `slopes` is the gradient at the log-probabilities, or
    at a Gaussian's log σ, and `bonus` is that at the entropy. `whole` is the gradient by every
    route at the logits, a Gaussian's mean or a Beta's concentrations, if a layer gives them. If
    `maybe_doubled`, what was taken for σ² may be 2σ².
    """

    family: Family
    rows: Integers
    parameters: Floats
    call: int
    time: int
    version: int
    recurrent: bool
    by_hand: bool = False
    maybe_doubled: bool = False
    second_softmax: bool = False
    draws: Floats | None = None
    scores: list[Score] = field(default_factory=list)
    slopes: Gradient = field(default_factory=Gradient)
    bonus: Gradient = field(default_factory=Gradient)
    whole: Gradient = field(default_factory=Gradient)
    ratios: Ratios | None = None


@dataclass
class Values:
    """The first output of a narrow layer. If that is its only one, it may be the critic's."""

    layer: int
    rows: Integers
    values: Floats
    version: int
    is_scalar: bool
    gradient: Gradient = field(default_factory=Gradient)


@dataclass
class Recording:
    """`signs` are things that were seen directly, by name. Rollouts before `first` don't count,
    nor do versions before `first_version`.

    `free` holds, for each optimiser step, the value and gradient of each parameter that belongs to
    no layer, such as a log deviation.
    """

    events: list[Event] = field(default_factory=list)
    inputs: list[Inputs] = field(default_factory=list)
    heads: list[SeenHead] = field(default_factory=list)
    values: list[Values] = field(default_factory=list)
    free: dict[int, list[tuple[Floats, Floats]]] = field(default_factory=dict)
    policy_layers: set[int] = field(default_factory=set)
    signs: set[str] = field(default_factory=set)
    action_sizes: tuple[int, ...] = ()  # the number of choices in each dimension; 0 is continuous
    starved: str = ""  # the shapes of an optimiser's parameters that never got a gradient
    rollout: int = 0
    version: int = 0
    first: int = 0
    first_version: int = 0
    clock: "count[int]" = field(default_factory=count)


def keys_of(rows: NDArray[np.float32]) -> list[int]:
    """A number for each row that equal rows share. A one-hot row has its index's."""
    if rows.shape[1] >= WIDE and (np.count_nonzero(rows, axis=1) == 1).all():
        rows = rows.argmax(axis=1)[:, None].astype(np.float32)
    return [hash(row.tobytes()) for row in rows]


def sketches_of(rows: NDArray[Any]) -> NDArray[Any]:
    """A few numbers of each row that survive scaling, stacking and a change of axes."""
    if rows.shape[1] <= 2 * _SKETCHED:
        return rows.copy()
    moments = rows.mean(axis=1), rows.std(axis=1)
    return np.column_stack([rows[:, :_SKETCHED], rows[:, -_SKETCHED // 3 :], *moments])
