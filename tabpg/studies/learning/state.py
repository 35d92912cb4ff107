"""What the loop and its stages hand to one another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy import uint64

from tabpg.arrays import Floats, Integers
from tabpg.estimators.rule import Weighing

# Why the loop returns. A sampler gives one of the negative ones in place of its steps.
FINISHED, PAUSED, NEEDS_TRUTH, NEEDS_ESTIMATE, TOO_LONG, OVERFLOW = 0, 1, 2, -1, -2, -3
# The entries of `Run.counts`. The last two say which update Python has seen to.
UPDATES, STEPS, TRUTH_FOR, ESTIMATE_FOR = range(4)


class Run(NamedTuple):
    """One seed's state and its rows of the records. Nothing else carries over between updates."""

    key: uint64
    counts: Integers
    theta: Floats
    momenta: Floats  # (2, d), for Adam.
    critic: Floats  # A learned critic, flat.
    J: Floats
    gradient_norm: Floats
    steps: Integers
    thetas: Floats


class Truth(NamedTuple):
    """What is known exactly at the present theta. A part that nothing needs is empty.

    On a linear-quadratic model, a row of `values` or `visits` is a flat matrix over (x, 1).
    """

    J: Floats  # (1,)
    gradient: Floats
    bonus: Floats  # The gradient of the entropy bonus alone.
    values: Floats  # (horizon or 1, S)
    visits: Floats  # (the policy's layers, S)


class Turn(NamedTuple):
    """Update u takes estimates u · batch to (u + 1) · batch of its run's key, as `sample` would."""

    first: int
    batch: int
    epoch: int


class Lesson(NamedTuple):
    """The options of PPO or of the actor-critic. `horizon` is 0 if there is none."""

    weighing: Weighing
    horizon: int
    clip: float
    critic_rate: float


@dataclass(frozen=True)
class Source:
    """Where estimates come from, and what that needs of the truth at every update."""

    sampler: Callable[[Truth, int], Any]  # From a thread's truth and the limit on an episode.
    steps: float  # About how many one estimate takes at the start.
    informed: bool = False
    values: bool = False
    visits: bool = False
    threaded: bool = True
    critic: tuple[int, tuple[int, ...]] = 0, ()  # Its entries, and the shape of those for the user.
    notes: tuple[str, ...] = ()


class General(NamedTuple):
    """In place of a compiled stage: the loop returns, and Python does the stage's work."""

    unused: int = 0


class Exact(NamedTuple):
    """In place of a sampler: the true gradient."""

    unused: int = 0


class Flat(NamedTuple):
    """In place of a geometry, for an optimiser that has no use for the Fisher matrix."""

    unused: int = 0
