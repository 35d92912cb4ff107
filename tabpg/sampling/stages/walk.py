"""Stage 1, walk: draw episodes."""

import math
from typing import NamedTuple

import numpy as np
from numpy import uint32, uint64
from numpy.typing import NDArray

from tabpg.arrays import Floats, Integers
from tabpg.episodes.enumeration import Episodes
from tabpg.errors import TooLargeError
from tabpg.exact.lengths import expected_steps
from tabpg.jit import ZERO, inner_kernel, kernel
from tabpg.limits import MAX_MEAN_STEPS, MAX_WALKED_STEPS
from tabpg.policies.bound import BoundPolicy
from tabpg.sampling.stages.alias import (
    MAX_SLOTS,
    Words,
    aim,
    fill_slots,
    row_word,
    row_words,
    settle,
)
from tabpg.sampling.stages.normals import normal
from tabpg.sampling.stages.random import GOLDEN, child_key, draw, mix, seed_key
from tabpg.vectors import on_stack

# Episodes that walk side by side, and how many of them one pass of vectors takes.
LANES, _TEAM = 64, 32
NO_CUT = 2**62
_HUGE_EPISODE = 100_000
_PILOT_EPISODES, _PILOT_STEPS = 64, 50_000
# Of an episode key's draws, step t takes number t + 1.
_START_DRAW, _NOISE_STREAM = ZERO, 2**63 - 1


class Walker(NamedTuple):
    """A model under a policy. One alias row per state chooses action and outcome at once."""

    slots: Words  # One table over all outcomes for each time step of the policy.
    time_stride: int  # The distance between those, and 0 for a stationary policy.
    next_rows: Words  # The row that each outcome leads to, and 0 if it ends the episode.
    start_slots: Words
    start_rows: Words
    reward: Floats
    noise: Floats
    stops: bool  # Whether any outcome ends an episode.
    truncation: int
    mean_steps: float  # A rough figure, by which buffers and chunks are sized.


class Trajectories(NamedTuple):
    """Episode i is `outcomes[begins[i]:ends[i]]`. They lie in any order, with gaps between."""

    outcomes: NDArray[np.uint32]
    begins: NDArray[np.int64]
    ends: NDArray[np.int64]
    steps: int


def end_to_end(episodes: Episodes) -> Trajectories:
    offsets, outcomes, _ = episodes
    return Trajectories(outcomes, offsets[:-1], offsets[1:], len(outcomes))


def make_walker(policy: BoundPolicy, truncation: int | None) -> Walker:
    """Episodes of `policy`, cut after `truncation` steps. Refuses those too long to hold."""
    mdp, outcomes, time_steps = policy.mdp, policy.mdp.outcomes, len(policy.probabilities)
    count = len(outcomes.probability)
    if max(count * time_steps, mdp.n_states) >= MAX_SLOTS:
        raise TooLargeError(
            f"The sampler takes up to {MAX_SLOTS:,} outcomes over all of a policy's steps, and "
            f"this needs {count * time_steps:,}. Use a stationary policy or a smaller model."
        )
    bounds = outcomes.first[:: mdp.n_actions].astype(np.int64)
    slots = np.empty((time_steps, count), uint64)
    for pi, own_slots in zip(policy.by_state, slots, strict=True):
        mass = pi.ravel().take(mdp.pairs)
        mass *= outcomes.probability
        fill_slots(mass, bounds, own_slots)
    rows = np.where(mdp.ends, uint64(0), row_words(bounds))
    next_rows = rows.take(outcomes.next_state)
    next_rows[mdp.stops] = 0
    starts = np.flatnonzero(mdp.start)
    start_slots = np.empty(len(starts), uint64)
    fill_slots(mdp.start[starts], np.array([0, len(starts)]), start_slots)
    walker = Walker(
        slots=slots.ravel(),
        time_stride=count if time_steps > 1 else 0,
        next_rows=next_rows,
        start_slots=start_slots,
        start_rows=rows[starts],
        reward=outcomes.reward,
        noise=outcomes.noise,
        stops=not next_rows.all(),
        truncation=min(truncation or NO_CUT, NO_CUT),
        mean_steps=1.0,
    )
    return walker._replace(mean_steps=max(_mean_steps(walker, policy, truncation), 1.0))


def _mean_steps(walker: Walker, policy: BoundPolicy, truncation: int | None) -> float:
    """From a few pilot episodes, or exactly if those are too long to tell."""
    if walker.stops:
        brief = min(walker.truncation, _PILOT_STEPS)
        pilot = walker._replace(truncation=brief, mean_steps=float(brief))
        _, begins, ends, _ = walk(pilot, seed_key(0), 0, _PILOT_EPISODES)
        lengths = ends - begins
        if lengths.max() < _PILOT_STEPS:
            return float(lengths.mean())
    steps = expected_steps(policy, truncation) if walker.stops else truncation or math.inf
    if steps > MAX_MEAN_STEPS:
        raise TooLargeError(
            f"An episode would last {steps:.3g} steps on average, and the sampler's limit is "
            f"{MAX_MEAN_STEPS:,}. Set a shorter horizon or max_steps, or lower gamma."
        )
    return float(steps)


def draw_episodes(walker: Walker, key: uint64, first: int, count: int, group: int = 1) -> Episodes:
    """Episodes `first` to `first + count` of a key. Each `group` in a row shares a start state."""
    trajectories = walk(walker, uint64(key), first, count, group)
    offsets = np.zeros(count + 1, np.int64)
    np.cumsum(trajectories.ends - trajectories.begins, out=offsets[1:])
    episodes = Episodes(offsets, np.empty(offsets[-1], uint32), np.empty(offsets[-1]))
    _close_gaps(trajectories, walker.reward, episodes)
    if len(walker.noise):
        add_noise(walker.noise, end_to_end(episodes), uint64(key), first, episodes.rewards)
    return episodes


def walk(walker: Walker, key: uint64, first: int, count: int, group: int = 1) -> Trajectories:
    """Walk episodes side by side, so that their cache misses overlap."""
    # Each lane needs room for a rare long episode, so huge ones get fewer lanes.
    lanes = max(min(LANES if walker.mean_steps < _HUGE_EPISODE else _TEAM, count), 1)
    rounds = math.ceil(count / lanes)
    room = int(min(rounds * walker.truncation, (1.5 * rounds + 12) * walker.mean_steps)) + 1
    begins, ends = np.empty(count, np.int64), np.empty(count, np.int64)
    starts = np.empty((2, count), uint64)
    _draw_starts(walker.start_slots, walker.start_rows, key, first, group, starts)
    while True:
        # An odd number of cache lines keeps the lanes from competing for one cache set.
        room = (room // 16 + 1 | 1) * 16
        if lanes * room > MAX_WALKED_STEPS:
            raise TooLargeError("Some episodes are too long to hold. Set a horizon or max_steps.")
        outcomes = np.empty(lanes * room, uint32)
        steps = _fill_lanes(walker, starts, lanes, outcomes, begins, ends)
        if steps >= 0:
            return Trajectories(outcomes, begins, ends, steps)
        room *= 2


@kernel(_nrt=False)
def _draw_starts(
    slots: Words, rows: Words, key: uint64, first: int, group: int, starts: Words
) -> None:
    """Write each episode's key, and below it the row of its first state."""
    count = starts.shape[1]
    for i in range(count):
        starts[0, i] = own = child_key(key, first + i)
        starts[1, i] = draw(own, _START_DRAW)
    if group > 1:
        for i in range(count):
            leader = first + i - (first + i) % group
            starts[1, i] = draw(child_key(key, leader), _START_DRAW)
    for i in range(count):
        slot, fraction = aim(row_word(0, len(slots)), starts[1, i])
        starts[1, i] = rows[settle(slots[slot], slot, fraction)]


@kernel(_nrt=False)
def _fill_lanes(
    walker: Walker, starts: Words, lanes: int, outcomes: Integers, begins: Integers, ends: Integers
) -> int:
    """A lane takes the next episode as soon as its own ends. Gives the steps, or −1 for no room."""
    slots, next_rows = walker.slots, walker.next_rows
    time_stride, truncation = uint64(walker.time_stride), uint64(walker.truncation)
    zero, one = uint64(0), uint64(1)
    room, count = len(outcomes) // lanes, len(begins)
    # One array, so that the compiler can tell that its rows don't overlap, and vectorise.
    state = on_stack(8, LANES, uint64)
    keys, rows, born, homes, episodes = state[0], state[1], state[2], state[3], state[4]
    aimed, fractions, places = state[5], state[6], state[7]
    for i in range(lanes):
        homes[i] = i * room
    waiting, steps, tick = 0, 0, zero
    while True:
        # Where nothing stops, all lanes begin together and are cut together.
        checked = lanes if walker.stops or tick == zero or tick - born[0] == truncation else 0
        # From the last lane down, so that a retired lane's replacement has been seen to.
        for team in range((checked - 1) // _TEAM, -1, -1):
            base, ended = uint64(team * _TEAM), zero
            for i in range(_TEAM):
                at = base + uint64(i)
                ended |= uint64((rows[at] == zero) | (tick - born[at] == truncation)) << uint64(i)
            ended &= (one << uint64(min(lanes - team * _TEAM, _TEAM))) - one
            while ended:
                bit = _highest_bit(ended)
                lane, ended = base + bit, ended ^ (one << bit)
                if tick:
                    ends[episodes[lane]] = homes[lane] + tick
                row = zero
                while not row and waiting < count:
                    own, row = starts[0, uint64(waiting)], starts[1, uint64(waiting)]
                    keys[lane], rows[lane], born[lane] = own + (one - tick) * GOLDEN, row, tick
                    episodes[lane] = episode = uint64(waiting)
                    begins[episode] = ends[episode] = homes[lane] + tick
                    waiting += 1
                if not row:
                    lanes -= 1
                    for field in range(5):
                        state[field, lane] = state[field, uint64(lanes)]
        if not lanes:
            return steps
        if tick == uint64(room):
            return -1
        steps += lanes
        # Arithmetic and look-ups take turns, as a loop with a look-up is not vectorised.
        for team in range((lanes + _TEAM - 1) // _TEAM):
            for member in range(_TEAM):
                at = uint64(team * _TEAM + member)
                aimed[at], fractions[at] = aim(rows[at], mix(keys[at] + tick * GOLDEN))
                # Without AVX-512, multiplying by 0 would take a tenth of this loop.
                table = (tick - born[at]) * time_stride if time_stride else zero
                places[at] = aimed[at] + table
        if lanes > _TEAM:
            for i in range(lanes):
                places[i] = slots[places[i]]
            for i in range(LANES):
                aimed[i] = settle(places[i], aimed[i], fractions[i])
            for i in range(lanes):
                outcomes[homes[i] + tick], rows[i] = aimed[i], next_rows[aimed[i]]
        else:  # So few lanes would wait longer for another turn than it saves.
            for i in range(lanes):
                outcome = settle(slots[places[i]], aimed[i], fractions[i])
                outcomes[homes[i] + tick], rows[i] = outcome, next_rows[outcome]
        tick += one


@inner_kernel()
def _highest_bit(mask: uint64) -> uint64:
    """Read off the exponent of the mask as a float."""
    return (np.float64(np.int64(mask)).view(uint64) >> uint64(52)) - uint64(1023)


@kernel(_nrt=False)
def _close_gaps(trajectories: Trajectories, reward: Floats, episodes: Episodes) -> None:
    """Copy the outcomes to the episodes' offsets, and pay their mean rewards."""
    offsets, outcomes, rewards = episodes
    for episode in range(len(offsets) - 1):
        source, target = uint64(trajectories.begins[episode]), uint64(offsets[episode])
        for t in range(uint64(offsets[episode + 1]) - target):
            outcomes[target + t] = outcome = trajectories.outcomes[source + t]
            rewards[target + t] = reward[outcome]


@kernel(_nrt=False)
def add_noise(
    noise: Floats, trajectories: Trajectories, key: uint64, first: int, rewards: Floats
) -> None:
    """Add the noise in each step's reward. `key` and `first` are those of the walk."""
    outcomes, begins, ends, _ = trajectories
    for episode in range(len(begins)):
        noise_key = child_key(child_key(key, first + episode), _NOISE_STREAM)
        for t in range(ends[episode] - begins[episode]):
            at = uint64(begins[episode] + t)
            if noise[outcomes[at]]:
                rewards[at] += noise[outcomes[at]] * normal(draw(noise_key, t))
