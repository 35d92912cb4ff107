"""The four stages in a row: the job that runs a `Rule`."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy import uint32, uint64

from tabpg.arrays import Flags, Floats, Integers, frozen
from tabpg.estimators.enumeration import Episodes
from tabpg.estimators.rule import Form, Rule, Weighing
from tabpg.exact.lengths import expected_steps
from tabpg.jit import ONE, ZERO, kernel
from tabpg.sampling.accumulate import Sums
from tabpg.sampling.jobs import Job
from tabpg.sampling.project import (
    Finish,
    Projector,
    cost_of,
    new_scratch,
    policy_projector,
    project,
    score_projector,
)
from tabpg.sampling.walk import Walker, make_walker, unpack, walk
from tabpg.sampling.weigh import weigh

# Steps per block: its outcomes, rewards and weights stay in the fastest cache between stages.
BLOCK = 2048
_PAYOFF, _ALL_ACTIONS = int(Form.PAYOFF), int(Form.ALL_ACTIONS)


class Tables(NamedTuple):
    """A rule's tables as (layers, states or pairs), empty where it has none, and their indices."""

    weighing: Weighing
    values: Floats
    last_values: Floats
    payoffs: Floats
    ratios: Floats
    states: Integers
    pairs: Integers
    next_states: Integers
    stops: Flags


def rule_tables(rule: Rule) -> Tables:
    mdp = rule.mdp
    last_values = None if rule.last_values is None else rule.last_values[None]
    if rule.steps is None and rule.weighing.form == Form.RETURN:
        # The sampler's own cut stands for no cut. Under huge rewards even its tiny tail is noise,
        # which the baseline's estimate of that tail takes out.
        last_values = rule.values
    tables = [
        frozen(np.empty((0, 0)) if table is None else table.reshape(len(table), -1))
        for table in (rule.values, last_values, rule.payoffs, rule.ratios)
    ]
    states = frozen([] if rule.values is None else mdp.pairs // mdp.n_actions, np.int32)
    form, *numbers = rule.weighing
    weighing = Weighing(int(form), *map(float, numbers))
    indices = states, mdp.pairs, mdp.outcomes.next_state, mdp.stops
    return Tables._make([weighing, *tables, *indices])


def rule_job(rule: Rule, variance: bool) -> Job:
    cut = rule.weighing.sampled_steps(rule.steps)
    drawing = rule.behaviour or rule.policy
    walker, tables = make_walker(drawing, cut), rule_tables(rule)
    steps = walker.mean_steps
    if rule.weighing.form == Form.ALL_ACTIONS:
        projector, finish = _all_actions_projector(rule, steps)
    else:
        projector, finish = policy_projector(rule.policy, steps, variance, rule.parameter_baseline)

    def add(key: uint64, first: int, count: int, sums: Sums) -> int:
        return add_estimates(walker, tables, projector, key, first, count, sums)

    cost, exact = cost_of(projector, steps), partial(expected_steps, drawing, cut)
    return Job(add, projector.size, finish, steps, cost, exact_steps=exact)


def _all_actions_projector(rule: Rule, steps: float) -> tuple[Projector, Finish]:
    assert rule.payoffs is not None
    mdp = rule.mdp
    layers = min(max(len(rule.payoffs), rule.policy.layers), rule.steps or 1)
    parts: list[Any] = [rule.state_scores(layer) for layer in range(layers)]
    scores = sp.vstack(parts, format="csr") if sp.issparse(parts[0]) else np.vstack(parts)
    rows = frozen(mdp.pairs // mdp.n_actions, uint32)
    return score_projector(scores, rows, (layers > 1) * mdp.n_states, rule.policy.shape, steps)


@kernel
def add_estimates(
    walker: Walker,
    tables: Tables,
    projector: Projector,
    key: uint64,
    first: int,
    count: int,
    sums: Sums,
) -> int:
    """Add the estimates of episodes `first` to `first + count` to `sums`. Returns their steps."""
    trail = walk(walker, key, first, count, ONE)
    room = BLOCK
    for length in trail.lengths:
        room = max(room, length)
    offsets, outcomes = np.empty(BLOCK + 1, np.int64), np.empty(room, uint32)
    buffers, scratch = np.empty((6, room)), new_scratch(projector)
    rewards, weights, second = buffers[0], buffers[1], buffers[2]
    done = total = ZERO
    while done < count:
        taken = steps = 0
        while taken < min(BLOCK, count - done) and steps + trail.lengths[done + taken] <= room:
            steps += trail.lengths[done + taken]
            taken += 1
        block = Episodes(offsets[: taken + 1], outcomes, rewards)
        unpack(walker, trail, key, first, done, block)
        values = _look_up(tables.values, tables.states, block, buffers[3])
        ratios = _look_up(tables.ratios, tables.pairs, block, buffers[4])
        last_values = _last_values(tables, block, buffers[5])
        if tables.weighing.form == _ALL_ACTIONS:
            _discounts(tables.weighing, block, ratios, weights)
        else:
            _look_up(tables.payoffs, tables.pairs, block, rewards)
            weigh(tables.weighing, block.offsets, rewards, values, last_values, ratios, weights)
        if len(projector.baseline):
            _discounts(tables.weighing, block, ratios, second)
        project(projector, block, ONE, weights, second, scratch, sums)
        done, total = done + taken, total + steps
    return total


@kernel
def _look_up(table: Floats, columns: Integers, block: Episodes, out: Floats) -> Floats:
    """Each step's entry of a table, in `out`; or nothing if the table is empty."""
    offsets, outcomes = block.offsets, block.outcomes
    if len(table) == 1:
        for step in range(offsets[-1]):
            out[step] = table[0, uint32(columns[outcomes[step]])]
    elif len(table):
        for episode in range(len(offsets) - 1):
            for t in range(offsets[episode + 1] - offsets[episode]):
                at = uint64(offsets[episode] + t)
                out[at] = table[t, uint32(columns[outcomes[at]])]
    return out[: len(out) if len(table) else 0]


@kernel
def _last_values(tables: Tables, block: Episodes, out: Floats) -> Floats:
    """What each episode is worth after its last step: nothing, unless it was cut."""
    count = len(block.offsets) - 1 if len(tables.last_values) else 0
    for episode in range(count):
        out[episode] = 0.0
        if block.offsets[episode + 1] > block.offsets[episode]:
            last = block.outcomes[block.offsets[episode + 1] - 1]
            if not tables.stops[last]:
                out[episode] = tables.last_values[0, tables.next_states[last]]
    return out[:count]


@kernel
def _discounts(weighing: Weighing, block: Episodes, ratios: Floats, out: Floats) -> None:
    """The weights of an advantage of 1 at every step. It overwrites the block's rewards."""
    for step in range(block.offsets[-1]):
        block.rewards[step] = 1.0
    plain = Weighing(ZERO + _PAYOFF, 0.0, 1.0, weighing.alpha, weighing.scale, 0.0)
    weigh(plain, block.offsets, block.rewards, out[:0], out[:0], ratios, out)
