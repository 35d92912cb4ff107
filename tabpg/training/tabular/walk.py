"""Episodes of a tabular model under a stack of policies.

The policies change at every update and the model never does. So an action is drawn from thresholds,
which are quick to fill, and its outcome from the model's own alias table, which is built once.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint32, uint64
from numpy.typing import NDArray

from tabpg.arrays import Flags, Floats, Integers
from tabpg.jit import ZERO, inner_kernel, kernel
from tabpg.models.mdp import MDP
from tabpg.sampling.stages.alias import Words, aim, fill_slots, row_word, row_words, settle
from tabpg.sampling.stages.normals import normal
from tabpg.sampling.stages.random import child_key, draw
from tabpg.training.iterates import Request

# Episodes that walk side by side, so that their look-ups overlap.
LANES = 64
# An action is found by bisection, whose last pass chooses among this many.
_FAN = 4
_CERTAIN = 2.0**31
_OVER = uint32(2**32 - 1)
# Of an episode key's draws, step t takes number t + 1.
_START_DRAW, _NOISE_STREAM = ZERO, 2**63 - 1

Indices = NDArray[np.uint32]


class AliasModel(NamedTuple):
    """A state is known by where its actions begin in a table whose rows have `width` entries."""

    width: int  # A power of two, and at least the number of actions.
    rows: Words  # Where each action's outcomes lie in `slots`.
    slots: Words
    next_states: Indices  # Of each outcome, or _OVER.
    states: Indices  # Of each state, likewise.
    stops: bool  # Whether any episode can end before it is cut.


def alias_model(mdp: MDP) -> AliasModel:
    first = mdp.outcomes.first.astype(np.int64)
    width = max(1 << (mdp.n_actions - 1).bit_length(), _FAN)
    slots = np.empty(len(mdp.pairs), uint64)
    fill_slots(mdp.outcomes.probability.copy(), first, slots)
    rows = np.zeros((mdp.n_states, width), uint64)
    rows[:, : mdp.n_actions] = row_words(first).reshape(mdp.available.shape)
    states = np.where(mdp.ends, _OVER, np.arange(mdp.n_states) * width).astype(uint32)
    next_states = np.where(mdp.stops, _OVER, states[mdp.outcomes.next_state])
    stops = bool(mdp.stops.any() or mdp.ends.any())
    return AliasModel(width, rows.ravel(), slots, next_states, states, stops)


def start_slots(starts: Floats) -> Words:
    """An alias row for each of the (k, S) distributions."""
    slots = np.empty(starts.size, uint64)
    fill_slots(starts.flatten(), np.arange(len(starts) + 1) * starts.shape[1], slots)
    return slots.reshape(starts.shape)


class Walked(NamedTuple):
    """All runs' episodes end to end, and which runs had one reach the limit, so left empty."""

    offsets: NDArray[np.int64]
    outcomes: Indices
    too_long: Flags


class Bounds(NamedTuple):
    mean_steps: float
    room: int  # The steps that each lane has space for at first.
    truncation: int
    limit: int


@inner_kernel()
def _fill_thresholds(pi: Floats, thresholds: Indices) -> None:
    """Each row's cumulative probabilities, as 31-bit fractions."""
    runs, time_steps, n_states, n_actions = pi.shape
    chances, width = pi.reshape(pi.size), len(thresholds) // (runs * time_steps * n_states)
    for row in range(runs * time_steps * n_states):
        total, last = 0.0, 0
        for action in range(n_actions):
            chance = chances[uint64(row * n_actions + action)]
            total += chance
            thresholds[uint64(row * width + action)] = np.int64(total * _CERTAIN + 0.5)
            last = action if chance > 0 else last
        # Rounding must not leave room for an action that has no probability.
        for action in range(last, width):
            thresholds[uint64(row * width + action)] = _CERTAIN


@kernel
def walk(model: AliasModel, pi: Floats, starts: Words, request: Request, bounds: Bounds) -> Walked:
    """`pi` is (runs, time_steps, S, A) and `starts` is (runs, S). Either may have one for all."""
    rows, slots, next_states = model.rows, model.slots, model.next_states
    policies, time_steps, table_size = len(pi), pi.shape[1], len(rows)
    cdf = np.empty(policies * time_steps * table_size, uint32)
    _fill_thresholds(pi, cdf)
    first_slots, n_states = starts.reshape(starts.size), starts.shape[1]
    done, total = 0, len(request.keys) * request.episodes
    longest = min(bounds.truncation, bounds.limit)
    room = min(bounds.room, longest)
    offsets, outcomes = np.empty(total + 1, np.int64), np.empty(0, uint32)
    offsets[0], too_long = 0, np.zeros(len(request.keys), np.bool_)
    keys, bits, aimed = np.empty(LANES, uint64), np.empty(LANES, uint64), np.empty(LANES, uint64)
    tables, homes = np.empty(LANES, uint64), np.empty(LANES, uint64)
    states, chances = np.empty(LANES, uint32), np.empty(LANES, uint32)
    lengths = np.empty(LANES, np.int64)
    while done < total:
        used = offsets[done]
        lanes = live = min(LANES, total - done)
        if used + lanes * room > len(outcomes):
            likely = int((total - done) * min(2 * bounds.mean_steps, room))
            larger = np.empty(2 * used + likely + lanes * room, uint32)
            for step in range(used):
                larger[step] = outcomes[step]
            outcomes = larger
        run, index = done // request.episodes, done % request.episodes
        for i in range(lanes):
            number = request.first + index
            leader = number - index % request.group if request.group > 1 else number
            keys[i], homes[i], bits[i] = request.keys[run], number, leader
            aimed[i] = row_word(min(run, len(starts) - 1) * n_states, n_states)
            tables[i] = min(run, policies - 1) * time_steps * table_size
            run, index = (run, index + 1) if index + 1 < request.episodes else (run + 1, 0)
        for i in range(lanes):
            bits[i] = draw(child_key(keys[i], bits[i]), _START_DRAW)
            keys[i] = child_key(keys[i], homes[i])
        for i in range(lanes):
            slot, fraction = aim(aimed[i], bits[i])
            states[i] = model.states[settle(first_slots[slot], slot, fraction) - uint32(aimed[i])]
            homes[i], lengths[i] = used + i * room, room

        for t in range(room + 1):
            if model.stops:
                for i in range(live - 1, -1, -1):
                    if states[i] == _OVER:
                        lengths[(np.int64(homes[i]) - used) // room], live = t, live - 1
                        keys[i], states[i] = keys[live], states[live]
                        tables[i], homes[i] = tables[live], homes[live]
            if not live or t == room:
                break
            # Arithmetic and look-ups take turns, as a loop with a look-up is not vectorised.
            for i in range(live):
                bits[i] = draw(keys[i], t + 1)
                chances[i] = uint32(bits[i]) >> uint32(1)
            now, half = cdf[min(t, time_steps - 1) * table_size :], model.width // 2
            while half >= _FAN:
                for i in range(live):
                    passed = chances[i] >= now[tables[i] + uint64(states[i]) + uint64(half - 1)]
                    states[i] += passed * half
                half //= 2
            for i in range(live):
                at = tables[i] + uint64(states[i])
                action = uint64(2) * uint64(chances[i] >= now[at + uint64(1)])
                action += uint64(chances[i] >= now[at + action])
                aimed[i] = rows[uint64(states[i]) + action]
            # The high bits settle the outcome, to within 2⁻³², and the low ones chose the action.
            for i in range(live):
                aimed[i], bits[i] = aim(aimed[i], bits[i])
            for i in range(live):
                outcome = settle(slots[aimed[i]], aimed[i], bits[i])
                outcomes[homes[i] + uint64(t)], states[i] = outcome, next_states[outcome]
        if live and room < longest:  # Walk these episodes again.
            room = min(2 * room, longest)
            continue

        for lane in range(lanes):
            length, source, target = lengths[lane], used + lane * room, offsets[done]
            if length == bounds.limit:
                length, too_long[done // request.episodes] = 0, True
            if source != target:
                for t in range(length):
                    outcomes[uint64(target + t)] = outcomes[uint64(source + t)]
            done += 1
            offsets[done] = target + length
    return Walked(offsets, outcomes[: offsets[total]], too_long)


@kernel
def reward_noise(spreads: Floats, request: Request, offsets: Integers, outcomes: Indices) -> Floats:
    """(steps,): the Gaussian noise of each reward, where `spreads` is by outcome."""
    noise = np.empty(len(outcomes))
    for episode in range(len(offsets) - 1):
        run, index = divmod(episode, request.episodes)
        key = child_key(child_key(request.keys[run], request.first + index), _NOISE_STREAM)
        for step in range(offsets[episode], offsets[episode + 1]):
            spread = spreads[outcomes[step]]
            noise[step] = spread * normal(draw(key, step - offsets[episode])) if spread else 0.0
    return noise
