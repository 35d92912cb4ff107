"""A trial: the numbers that some calls are made with, which are all that an experiment varies."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tabpg.arrays import Floats, Integers
from tabpg.checks.formulas import advantages as formulas
from tabpg.checks.formulas.heads import Head
from tabpg.checks.formulas.normalisation import Normalisation, Scope
from tabpg.checks.formulas.rollout import Rollout
from tabpg.checks.probes.calls import Calls
from tabpg.checks.probes.outputs import SOUND, Outputs, Scoring
from tabpg.episodes.batch import FIELDS, ROW_FIELDS
from tabpg.lazy import cached_property

# What each field's padding holds, as a multiple of a trial's `junk`.
_JUNK = {"values": 1.0, "next_values": -0.7, "advantages": 0.4}
_PADDED_LOGP = {"logp": -0.7, "old_logp": -0.8, "ref_logp": -0.9, "old_head_logp": -0.4}


@dataclass(frozen=True, eq=False)
class Trial:
    """Arrays are by step. `log_ratios` is log π − old_logp, and `k1` is log π − ref_logp.

    Padding holds multiples of `junk`, but for its first cell's value if `padding_values` is given.
    `given` stands in for the batch's advantages, and `chosen` for the model's own logits.
    """

    calls: Calls
    rewards: Floats
    values: Floats
    next_values: Floats
    gamma: float
    lam: float
    junk: float
    log_ratios: Floats
    k1: Floats
    padding_values: Floats | None = None
    given: Floats | None = None
    chosen: Outputs | None = None
    scoring: Scoring = SOUND

    @classmethod
    def of(cls, calls: Calls, critic: Floats) -> "Trial":
        """The model's own rewards and policy, under a critic of shape (time steps, S)."""
        probe, top, zeros = calls.probe, len(critic) - 1, np.zeros(len(calls.t))
        values = critic[np.minimum(calls.t, top), calls.states]
        ahead = critic[np.minimum(calls.t + 1, top), calls.next_states] * ~calls.at_horizon
        rewards, gamma = calls.episodes.rewards, probe.mdp.gamma
        return cls(calls, rewards, values, ahead, gamma, probe.lam, probe.junk, zeros, zeros)

    def redrawn(self, rng: np.random.Generator, gamma: float, lam: float) -> "Trial":
        """The same steps with a random number of its own for each reward and each visit's value."""
        skeleton = self.calls.skeleton
        rewards, values, finals, beyond, given = rng.normal(0, 1.5, (5, len(self.rewards)))
        paid = skeleton.ends if self.calls.options.on_prompts else skeleton.mask
        ahead = np.where(skeleton.ends, finals * ~self.calls.at_horizon, np.roll(values, -1))
        return replace(
            self,
            rewards=rewards * paid,
            values=values,
            next_values=ahead,
            gamma=gamma,
            lam=lam,
            junk=0.0,
            padding_values=beyond * (skeleton.padding > 0),
            given=given if self.calls.options.level == "loss" else None,
        )

    def times(self, factor: float) -> "Trial":
        """With every reward, value and advantage multiplied."""
        return replace(
            self,
            rewards=factor * self.rewards,
            values=factor * self.values,
            next_values=factor * self.next_values,
            junk=factor * self.junk,
            padding_values=factor * self.rollout.padding_values,
            given=factor * self.advantages if self.calls.options.level == "loss" else None,
        )

    def with_one_advantage(self) -> "Trial":
        """With each episode's first advantage given at all of its steps."""
        return replace(self, given=self.advantages[self.calls.episodes.offsets[self.calls.episode]])

    @cached_property
    def rollout(self) -> Rollout:
        skeleton, ones = self.calls.skeleton, np.ones(len(self.rewards))
        beyond = self.padding_values
        return replace(
            skeleton,
            rewards=self.rewards,
            values=self.values,
            next_values=self.next_values,
            gamma=self.gamma * ones,
            lam=self.lam * ones,
            padding_values=np.where(skeleton.padding, self.junk, 0.0) if beyond is None else beyond,
        )

    @cached_property
    def advantages(self) -> Floats:
        """What `batch.advantages` holds: those of the formula that is expected."""
        options, rollout = self.calls.options, self.rollout
        if self.given is not None:
            return self.given
        if options.on_prompts:
            spread = Scope.GROUP if options.algorithm.standardised else Scope.NONE
            returns = formulas.episode_returns(rollout)
            centred = Normalisation(Scope.GROUP, spread).advantages(rollout, returns)[0]
            leaves_one_out = options.expect == "rloo" or not options.algorithm.grouped
            return centred * rollout.group_size / (rollout.group_size - leaves_one_out)
        if options.expect in ("returns", "reinforce++"):
            return formulas.returns(rollout)
        if options.expect == "unbiased" and options.level == "loss":
            # Advantages with a mean of exactly 0 would hide a score that is not centred.
            return formulas.gae(rollout) + 0.3 * self.junk * np.cos(self.calls.states)
        return formulas.gae(rollout)

    @cached_property
    def outputs(self) -> Outputs:
        return self.chosen or Outputs.of(self.calls)

    @cached_property
    def head(self) -> Head:
        return self.outputs.head(self.scoring)

    def on_score(self, output: Floats) -> Floats:
        """Each step's weight on its score, from slopes in the policy's outputs or from weights."""
        return output if output.ndim == 1 else self.head.split(output)[0]

    @cached_property
    def fields(self) -> tuple[str, ...]:
        options = self.calls.options
        optional = {
            "action_mask": options.action_mask,
            "raw_actions": options.continuous,
            "old_head_logp": options.continuous or options.heads,
        }
        return (*FIELDS, "logp", *(name for name, present in optional.items() if present))

    def field(self, name: str, call: int) -> NDArray[Any]:
        """One call's share of a field of the batch, with its cells on one axis. Don't edit it."""
        if name not in self._built:
            self._built[name] = self._build(name)
        if name in ROW_FIELDS:
            count = self.calls.rows_per_call
            return self._built[name][call * count : (call + 1) * count]
        return self._built[name][self.calls.bounds[call] : self.calls.bounds[call + 1]]

    @cached_property
    def _built(self) -> dict[str, NDArray[Any]]:
        return {}

    def _build(self, name: str) -> NDArray[Any]:
        calls, options = self.calls, self.calls.options
        match name:
            case "lengths":
                return np.diff(calls.rows)
            case "group_ids":
                within: Integers = np.arange(len(calls.rows) - 1) % calls.rows_per_call
                return within // options.group if options.group else 0 * within
            case "last_values":
                return self.next_values[calls.rows[1:] - 1]
            case "raw_actions":
                return self.outputs.actions
            case "actions" if options.continuous:
                return self.outputs.sent(self.outputs.actions)
            case "actions" if options.heads:
                return self.outputs.actions
            case "action_mask":
                assert self.outputs.legal is not None
                return self.outputs.legal if options.heads else self.outputs.legal[:, 0]
        column = self._column(name)
        cells = np.empty((calls.bounds[-1], *column.shape[1:]), column.dtype)
        cells[:] = self.junk * _JUNK[name] if name in _JUNK else _PADDED_LOGP.get(name, 0)
        if options.layout == "packed":
            # Code for packed rows seldom reads the mask, so each spare cell is an episode itself.
            cells[:] = True if name in ("terminated", "done", "episode_starts") else cells
        elif name == "t" and calls.width:
            cells[:] = np.arange(len(cells)) % calls.width
        if name == "values":
            padded = self.rollout.padding > 0
            cells[calls.cell[padded] + 1] = self.rollout.padding_values[padded]
        cells[calls.cell] = column
        return cells

    def _column(self, name: str) -> NDArray[Any]:
        match name:
            case "states" | "actions" | "next_states" | "t" | "mask":
                return getattr(self.calls, name)
            case "episode_starts":
                return self.calls.t == 0
            case "bootstrapped_rewards":
                return self.rewards + self.gamma * self.next_values * self.rollout.cut
            case "advantages":
                return self.advantages
            case "logp":
                return self.head.logp
            case "old_logp":
                return self.head.logp - self.log_ratios
            case "ref_logp":
                return self.head.logp - self.k1
            case "old_head_logp":
                parts = np.column_stack([part.logp for part in self.outputs.parts(self.scoring)])
                return parts - self.log_ratios[:, None] / parts.shape[1]
        return getattr(self.rollout, name)
