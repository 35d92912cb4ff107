"""Running a program on the probe: when its parameters move, and when enough has been seen.

Every optimiser step is undone. The critic is then one fixed function, and a first epoch has ratios
of exactly 1, so its weights are the advantages. After that the policy's last layer is moved at
random, far enough for ratios to reach both sides of a clip.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import cycle
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from tabpg.auditing.harm.guard import active_overlay, guarded
from tabpg.auditing.optimisers import EXPLANATIONS, OptimiserStep, OptimiserWatch, shapes_of
from tabpg.auditing.patches import Function, Patches
from tabpg.auditing.recording import Event, Moment, Recording
from tabpg.auditing.running import Enough, Outcome, run_guarded
from tabpg.auditing.tensors import numbers
from tabpg.auditing.watching.arithmetic import Arithmetic
from tabpg.auditing.watching.heads import Heads
from tabpg.auditing.watching.layers import Layers
from tabpg.auditing.watching.probe import EnvironmentProbe

# How far a move takes the logits. Small ones come first, as a program may stop at a large KL.
_MOVES = (0.08, 0.3, 0.5, 0.15, 0.7, 0.4)
_FEWEST_STEPS, _PLENTY_OF_STEPS, _ONE_LARGE_ROLLOUT = 700, 3000, 4500
_STALE_ROWS = 1000
_UNWATCHED_STEPS, _UNSCORED_UPDATES = 30_000, 300
_GRAPHS_READ = 200
_FLAT_CRITIC = 1e-3
_MOST_LOST = 0.45  # A stop at a large KL may discard one backward pass of a rollout's several.


def record(
    program: Callable[[], object], seconds: float, seed: int, env: str | None, avoid: set[str]
) -> tuple[Recording, Outcome, dict[str, str]]:
    """Run the program. Gives what was seen, how it ended, and the faults of its optimisers.

    `avoid` has signs of an earlier run. After "resumed" it finds no checkpoint, and after "widened"
    a Discrete space keeps its size.
    """
    with guarded() as scratch, Patches() as patches:
        recording, overlay = Recording(), active_overlay()
        patches.set(overlay, "hides_checkpoints", "resumed" in avoid)
        watch = _Watch(patches, recording, seed)
        watch.probe = EnvironmentProbe(
            patches, recording, scratch, seed, watch.on_event, env, "widened" not in avoid
        )
        patches.wrap(torch.autocast, "__init__", _without_autocast)
        patches.on_import("torch._dynamo", lambda module: _run_eagerly(patches, module))

        def seeded() -> None:
            torch.manual_seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            program()

        outcome = run_guarded(seeded, seconds)
        if watch.optimisers.steps:
            recording.signs.add("stepped")
        if overlay.read_checkpoint:
            recording.signs.add("resumed")
        return recording, outcome, watch.finish()


def _run_eagerly(patches: Patches, _: ModuleType) -> None:
    """Compiled code would hide its layers from the hooks."""
    patches.callback(torch.compiler.set_stance("force_eager").__exit__, None, None, None)


def _without_autocast(
    original: Function, mode: object, device_type: str, *_: Any, **__: Any
) -> None:
    """Half precision would drown the differences by which formulas are told apart."""
    original(mode, device_type, enabled=False)


class _Watch:
    probe: EnvironmentProbe

    def __init__(self, patches: Patches, recording: Recording, seed: int) -> None:
        self.recording, self.pid = recording, os.getpid()
        self.optimisers = OptimiserWatch(patches, self.on_step, self.on_backward)
        self.layers = Layers(patches, recording, lambda: self.probe.drain(), self.now)
        self.heads = Heads(patches, self.layers)
        Arithmetic(patches, self.heads)
        self.generator, self.sizes = torch.Generator().manual_seed(seed), cycle(_MOVES)
        self.offsets: dict[torch.Tensor, torch.Tensor] = {}
        self.last: dict[tuple[int, ...], Event] = {}  # each lane's latest step in this rollout
        self.edges: Counter[str] = Counter()
        self.keys: list[int] = []
        self.scored: set[int] = set()  # the observations that this rollout's updates have scored
        self.scored_in: defaultdict[int, set[int]] = defaultdict(set)  # by backward pass
        self.steps = self.new_steps = self.rollout_steps = self.stale_rows = self.looked = 0
        self.later_updates = 0  # those of the policy since it first moved
        self.moved = self.reuses = self.stopped = False

    def finish(self) -> dict[str, str]:
        """Complete the recording with what the optimisers did, and give their faults."""
        optimisers, recording = self.optimisers, self.recording
        faults, recording.starved = optimisers.faults(self._roles()), shapes_of(optimisers.starved)
        if optimisers.copies_gradients:
            recording.signs.add("copies gradients")
            faults.pop("parameters-not-optimised", None)
        if optimisers.maximised and optimisers.maximises_whole_losses:
            recording.signs.add("maximises")  # Whether that is a fault depends on the loss's sign.
            faults.pop("optimiser-ascends", None)
        elif optimisers.maximised:
            faults["optimiser-ascends"] = EXPLANATIONS["optimiser-ascends"]
        discarded = optimisers.discarded_passes
        if self._lost_passes(discarded) > _MOST_LOST * len(self.scored_in):
            faults["gradient-discarded"] = EXPLANATIONS["gradient-discarded"]
        self._recount(set() if "gradient-discarded" in faults else discarded)
        return faults

    def _recount(self, discarded: set[int]) -> None:
        """Keep of each gradient what the steps used, as that of something that is minimised."""
        recording, maximised = self.recording, self.optimisers.maximised
        if not (discarded or maximised):
            return
        upward = {id(x) for x in self.layers.seen if not maximised.isdisjoint(x.parameters())}
        sign = 1 if upward.isdisjoint(recording.policy_layers) else -1
        for head in recording.heads:
            for gradient in (
                head.slopes,
                head.bonus,
                head.whole,
                *(score.gradient for score in head.scores),
            ):
                gradient.recount(sign, discarded)
        for call in recording.values:
            call.gradient.recount(-1 if call.layer in upward else 1, discarded)
        for update, free in recording.free.items():
            recording.free[update] = [(value, sign * gradient) for value, gradient in free]

    def _lost_passes(self, discarded: set[int]) -> int:
        """One that is made only to log its gradient loses nothing, as the next has its steps."""
        lost, next_used = 0, set[int]()
        for backward, keys in sorted(self.scored_in.items(), reverse=True):
            if backward in discarded:
                lost += not keys <= next_used
            else:
                next_used = keys
        return lost

    def _roles(self) -> dict[torch.Tensor, str]:
        """Whose parameters are whose, as far as that is known."""
        roles: dict[torch.Tensor, str] = {}
        for layer in self.layers.seen:
            if layer in self.heads.policy or getattr(layer, "out_features", 0) == 1:
                role = "the policy's" if layer in self.heads.policy else "the critic's"
                roles |= dict.fromkeys(layer.parameters(), role)
        return roles

    def now(self) -> Moment | None:
        if not self.optimisers.in_backward:
            return None
        passes, steps = self.optimisers.backward_passes, self.optimisers.steps
        return Moment(passes, steps, self.recording.rollout - 1)

    def on_event(self, event: Event) -> None:
        if event.action is not None:
            self.new_steps += 1
            self.last[event.lane] = event
        if self.stopped or (self.new_steps > _UNWATCHED_STEPS and not self.recording.inputs):
            raise Enough

    def on_backward(self, loss: torch.Tensor) -> None:
        self.probe.drain()
        if self.new_steps:
            self._end_rollout()
        if self.recording.rollout <= 2 and self.optimisers.backward_passes <= _GRAPHS_READ:
            self.heads.read_graph(loss)

    def _end_rollout(self) -> None:
        for event in self.last.values():
            kind = "terminated" if event.terminated else "truncated" if event.truncated else "open"
            self.edges[kind] += 1
        self.recording.rollout += 1
        self.probe.progress.rollout = self.recording.rollout
        self.probe.progress.cuts = self.edges["open"]
        self.steps, self.rollout_steps = self.steps + self.new_steps, self.new_steps
        self.new_steps, self.last, self.scored, self.moved = 0, {}, set(), False

    def on_step(self, step: OptimiserStep) -> None:
        if os.getpid() != self.pid:
            return
        step.undo()
        recording, free = self.recording, self._free_parameters(step)
        recording.free[self.optimisers.steps - 1] = [
            (numbers(p).ravel(), numbers(step.gradients.get(p, 0 * p)).ravel()) for p in free
        ]
        self._wake_flat_critic(step)
        for inputs in recording.inputs[self.looked :]:
            self.keys += inputs.keys
        self.looked = len(recording.inputs)
        keys = set()
        for backward, rows in self.heads.scored:
            scored = {self.keys[row] for row in rows}
            self.scored_in[backward] |= scored
            keys |= scored
        self.heads.scored.clear()
        repeats = len(keys & self.scored) > 1
        self.scored |= keys
        self.later_updates += self.moved and bool(keys)
        self.reuses |= repeats
        self.stale_rows += len(keys) * self.moved
        # A program with one epoch of minibatches has other ratios only if it is moved midway.
        is_early = recording.rollout > 2 and recording.rollout % 2 == 0 and not self.reuses
        covered = repeats or len(self.scored) >= self.rollout_steps
        if keys and (covered or is_early):
            self._move(step, free)
        is_idle = not self.scored and self.optimisers.steps > _UNSCORED_UPDATES
        if ((self.moved or not self.scored) and self._has_enough()) or (
            is_idle and not recording.version
        ):
            self.stopped = True
            raise Enough

    def _free_parameters(self, step: OptimiserStep) -> list[torch.Tensor]:
        """Those that are in no layer and no larger than an action, such as a log deviation."""
        owned = {parameter for layer in self.layers.seen for parameter in layer.parameters()}
        small = [p for p in step.parameters if p.numel() <= len(self.recording.action_sizes)]
        return [p for p in small if p.requires_grad and p not in owned]

    def _move(self, step: OptimiserStep, free: list[torch.Tensor]) -> None:
        size = next(self.sizes) / np.sqrt(len(self.recording.action_sizes))
        for layer, width in self.heads.policy.items():
            self._offset(step, layer, size * width)
        for parameter in step.before.keys() & free:
            self._replace_offset(parameter, 0.2 * size)
        self.recording.version += 1
        self.moved = True

    def _wake_flat_critic(self, step: OptimiserStep) -> None:
        """A critic that starts at zero would hide every fault in how its values are used."""
        recording = self.recording
        if recording.rollout > 3 or recording.first:
            return
        calls = [each for each in recording.values[:500] if each.is_scalar]
        for layer in self.layers.seen.keys() - self.heads.policy:
            sizes = [abs(each.values).max() for each in calls if each.layer == id(layer)]
            if sizes and max(sizes) < _FLAT_CRITIC and step.before.keys() & layer.parameters():
                self._offset(step, layer, 1.0)
                recording.version += 1
                recording.first, recording.first_version = recording.rollout, recording.version
                self.steps = 0

    def _offset(self, step: OptimiserStep, layer: nn.Module, size: float) -> None:
        length = np.hypot(self.layers.latest[layer].length(), 1)
        for parameter in layer.parameters():
            if parameter in step.before:
                self._replace_offset(parameter, size / length)

    def _replace_offset(self, parameter: torch.Tensor, size: float) -> None:
        offset = (size * torch.randn(parameter.shape, generator=self.generator)).to(parameter)
        parameter.data += offset - self.offsets.get(parameter, 0)
        self.offsets[parameter] = offset

    def _has_enough(self) -> bool:
        recording, edges = self.recording, self.edges
        rollouts = recording.rollout - recording.first
        critics = [each for each in recording.values[-800:] if each.is_scalar]
        critics = [each for each in critics if each.layer not in recording.policy_layers]
        if rollouts < 4 and critics and not any(each.gradient.moment for each in critics):
            return False  # The critic may be trained after the policy.
        if self.steps >= 4 * _ONE_LARGE_ROLLOUT and rollouts > 2:
            return True
        if self.stale_rows < _STALE_ROWS and self.reuses and rollouts < 12:
            return False
        if rollouts < 2 and self.later_updates < 3 and self.steps < 3 * _ONE_LARGE_ROLLOUT:
            return False  # Further epochs may follow.
        if self.steps >= _PLENTY_OF_STEPS:
            # If no rollout has ended in mid-episode, that may be chance.
            is_thorough = rollouts >= 4 or (rollouts >= 2 and edges["open"] and self.reuses)
            return bool(is_thorough or self.steps >= _ONE_LARGE_ROLLOUT * (1 + (rollouts > 1) / 3))
        rare = min(edges["terminated"], edges["truncated"])
        return (
            self.steps >= _FEWEST_STEPS
            and rollouts >= 4
            and rare >= 3
            and edges["open"] not in range(1, 9)
        )
