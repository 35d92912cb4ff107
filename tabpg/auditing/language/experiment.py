"""Running a trainer while holding its parameters, so that each part of its loss shows alone.

Every optimiser step is undone, and the policy is put where the next `Stage` needs it. A program
that ends too soon is run again.
"""

import copy
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tabpg.auditing.language import tree
from tabpg.auditing.language.hooks import HALF, Hooks
from tabpg.auditing.language.recording import Pass, Stage, Transcript
from tabpg.auditing.language.task import Model, Task, TaskSource, backbone_of
from tabpg.auditing.optimisers import OptimiserStep, OptimiserWatch
from tabpg.auditing.patches import Function, Patches
from tabpg.auditing.running import Ending, Enough, Outcome, run_guarded
from tabpg.auditing.tensors import ancestors
from tabpg.checks.diagnosis.findings import Finding

_MAX_RUNS, _MAX_UPDATES_PER_STAGE = 40, 160
# The answers and the eras that each stage needs. The last needs few if no answer is used again.
_NEEDED = {Stage.STILL: (80, 3), Stage.APART: (40, 1), Stage.MOVING: (300, 1)}
# How far the logits are moved. Small moves are for ratios of whole answers.
_DISTANCES = (0.45, 0.2, 0.15, 0.07, 0.07, 0.2, 0.6)
_PADDING_LOGIT = -13
_RECOMPUTED_UPDATES, _MAX_BACKWARD_PASSES = 3, 1024


class Experiment:
    def __init__(self, train: Callable[[Task], object], probe: TaskSource, seed: int) -> None:
        self.recording, self.stage = Transcript(), Stage.STILL
        self._train, self._probe = train, probe
        self._generator = torch.Generator().manual_seed(seed)
        self._stage_began, self._recomputed, self._noise = 0, 0, 0.0
        self._keeps_autocast = False
        self._moved_first: list[str] = []

    def run(self, seconds: float) -> Outcome:
        deadline, seen = time.monotonic() + seconds, self.recording
        for run in range(_MAX_RUNS):
            updates, answers = seen.updates, len(seen.answers)
            outcome = run_guarded(lambda run=run: self._run_once(run), seconds)  # type: ignore[misc]
            seconds = max(deadline - time.monotonic(), 1e-3)
            if outcome.ending == Ending.CRASHED and seen.has_autocast and not self._keeps_autocast:
                # It may mix dtypes that only autocast reconciles.
                self._keeps_autocast, self.recording = True, (seen := Transcript())
                self.stage, self._stage_began = Stage.STILL, 0
                continue
            if outcome.ending != Ending.FINISHED or seen.updates == updates:
                break
            seen.forget_untrained()
            if len({answer.era for answer in seen.answers[answers:]}) == 1:
                # It samples once, so the policy must be moved before it starts.
                named = self._hooks.first.named_parameters()
                self._moved_first = [name for name, each in named if each in self._origins]
        return outcome

    def _run_once(self, run: int) -> None:
        self._origins: dict[torch.Tensor, torch.Tensor] = {}
        self._passes = len(self.recording.passes)
        self._policy: Model = None
        self._backwards = self.recording.updates << 20  # so that no two runs share a number
        with Patches() as patches:
            self._watch = watch = OptimiserWatch(patches, self._on_step, self._on_backward)
            self._hooks = Hooks(
                patches,
                self._probe,
                self.recording,
                self._generator,
                lambda: self._backwards + watch.backward_passes if watch.in_backward else None,
                self._before_first,
            )
            self._confine(patches)
            patches.callback(self._judge_optimiser)
            torch.manual_seed(int(torch.randint(2**31, (), generator=self._generator)))
            self._train(self._probe.task(run, self._hooks.reward))

    def _confine(self, patches: Patches) -> None:
        def start_afresh(original: Function, trainer: object, *rest: Any, **more: Any) -> Any:
            more.pop("resume_from_checkpoint", None)
            return original(trainer, None, *rest[1:], **more)

        def in_accelerate(module: ModuleType) -> None:
            patches.wrap(module.Accelerator, "load_state", lambda *_, **__: None)
            for state in (module.AcceleratorState, module.PartialState, module.GradientState):
                patches.callback(state._shared_state.update, copy.copy(state._shared_state))
                patches.callback(state._shared_state.clear)

        def set_autocast(original: Function, *arguments: Any) -> None:
            self.recording.has_autocast |= arguments[-1]
            original(*arguments[:-1], arguments[-1] and self._keeps_autocast)

        patches.on_import(
            "transformers.trainer",
            lambda module: patches.wrap(module.Trainer, "train", start_afresh),
        )
        patches.on_import("accelerate.accelerator", in_accelerate)
        patches.wrap(torch, "set_autocast_enabled", set_autocast)
        patches.enter_context(torch.compiler.set_stance("force_eager"))

    def _before_first(self, backbone: Model) -> None:
        if self._moved_first and self.stage > Stage.STILL:
            with torch.inference_mode(False):
                named = dict(backbone.named_parameters())
                self._move(backbone, [named[name] for name in self._moved_first])

    def _on_backward(self, loss: torch.Tensor) -> None:
        if self._watch.backward_passes > _MAX_BACKWARD_PASSES * (self._watch.steps + 1):
            raise Enough
        if self.recording.updates == 0 and self._watch.backward_passes < 3:
            inputs = (each for node in ancestors(loss.grad_fn) for each in node._input_metadata)
            self.recording.is_half |= any(each.dtype in HALF for each in inputs)

    def _on_step(self, step: OptimiserStep) -> None:
        step.undo()
        seen, hooks = self.recording, self._hooks
        held = set(step.parameters)
        graded = [each for each in seen.passes[self._passes :] if each.gradients]
        passes = [each for each in graded if held.intersection(self._parameters(each.backbone))]
        if not passes:
            if self._watch.steps > _MAX_UPDATES_PER_STAGE + seen.updates:
                raise Enough
            return
        self._policy, self._passes = passes[0].backbone, len(seen.passes)
        first = len(seen.rows)
        seen.add_update(passes)
        if len(seen.tables) == hooks.version:
            seen.tables.append(self._table(self._policy)[:, tree.LIVE])
            seen.stages.append(self.stage if self._origins else Stage.STILL)
        if seen.stray or not all(np.isfinite(row.gradient).all() for row in seen.rows[first:]):
            raise Enough
        if self._recomputed < _RECOMPUTED_UPDATES and any(map(torch.any, step.given.values())):
            self._recomputed += 1
            self._compare_gradients(step, passes, first)
        hooks.era = seen.updates
        if self._has_enough():
            self.stage, self._stage_began = Stage(self.stage + 1), seen.updates
        if self.stage == Stage.DONE:
            raise Enough
        if self.stage == Stage.MOVING or (self.stage == Stage.APART and not self._origins):
            hooks.version += 1
            self._move(self._policy, [p for p in self._parameters(self._policy) if p in held])

    def _has_enough(self) -> bool:
        seen, updates = self.recording, self.recording.updates - self._stage_began
        rows = [row for row in seen.rows if seen.stages[row.source.version] == self.stage]
        is_stale = [seen.answers[row.answer].version != row.source.version for row in rows]
        if self.stage == Stage.MOVING and all(
            seen.answers[row.answer].era == row.update for row in seen.rows
        ):
            return updates >= 2
        wanted = self.stage == Stage.MOVING
        rows = [row for row, stale in zip(rows, is_stale, strict=True) if stale == wanted]
        answers, eras = _NEEDED[self.stage]
        return updates >= _MAX_UPDATES_PER_STAGE or (
            len({(row.answer, row.source.version) for row in rows}) >= answers
            and len({seen.answers[row.answer].era for row in rows}) >= eras
            and (not wanted or updates >= len(_DISTANCES))
        )

    def _parameters(self, backbone: Model) -> list[torch.Tensor]:
        head = self._hooks.heads.get(backbone)
        return [*backbone.parameters(), *(head.parameters() if head else ())]

    def _table(self, backbone: Model) -> Any:
        with torch.no_grad():
            return self._hooks.clean_logits(backbone).double().numpy()

    def _move(self, backbone: Model, parameters: list[torch.Tensor]) -> None:
        """Put the policy at a random point near its start. The head stays, if anything else can."""
        inner = [p for p in parameters if p.ndim > 1 and tree.VOCABULARY not in p.shape]
        moved = inner or parameters
        self._origins = self._origins or {p: p.detach().clone() for p in moved}
        noise = {p: torch.randn(p.shape, generator=self._generator) for p in self._origins}

        def place(size: float) -> None:
            for parameter, origin in self._origins.items():
                parameter.data.copy_(origin + size * noise[parameter].to(origin.device))

        if not self._noise:  # Adapters need much more of it than whole matrices do.
            self._noise = 0.05
            for _ in range(3):
                place(self._noise * _DISTANCES[0])
                change = self._table(backbone)[:, tree.LIVE] - self.recording.tables[0]
                self._noise *= min(_DISTANCES[0] / max(change.std(axis=1).mean(), 1e-9), 8) ** 0.8
        turn = self.recording.updates - self._stage_began if self.stage == Stage.MOVING else 0
        for shrunk in 0.7 ** np.arange(12):  # Other tokens must stay all but impossible.
            place(shrunk * self._noise * _DISTANCES[turn % len(_DISTANCES)])
            table = self._table(backbone)
            if (table[:, 0] - table[:, tree.LIVE].max(axis=1)).max() < _PADDING_LOGIT:
                break

    def _compare_gradients(self, step: OptimiserStep, passes: list[Pass], first: int) -> None:
        """The optimiser must be given what was read at the logits, sent through a clean pass."""
        seen, rows = self.recording, self.recording.rows[first:]
        parameters = [p for p in self._parameters(self._policy) if p in step.given]
        with torch.enable_grad():
            logits = self._hooks.clean_logits(self._policy)[:, tree.LIVE]

        def sent_back(since: int) -> torch.Tensor:
            total = np.zeros((len(logits) + 1, len(tree.ACTIONS)))
            for row in (row for row in rows if row.source.backward >= since):
                nodes = [row.span.node(t) for t in range(len(row.columns))]
                np.add.at(total, nodes, row.gradient[row.columns, tree.LIVE])
            parts = torch.autograd.grad(
                logits, parameters, torch.tensor(total[:-1]), True, materialize_grads=True
            )
            return flat(dict(zip(parameters, parts, strict=True)))

        def flat(table: dict[torch.Tensor, torch.Tensor]) -> torch.Tensor:
            return torch.cat([table.get(p, 0 * p.detach()).double().ravel() for p in parameters])

        def apart(first: torch.Tensor, second: torch.Tensor) -> bool:
            gap = first / first.norm() - second / second.norm()
            return not gap.norm() < (0.2 if seen.is_half else 2e-3)

        if not parameters or not logits.requires_grad:
            return
        right, computed, given = sent_back(0), flat(step.gradients), flat(step.given)
        if not apart(right, given) or not right.any():
            return
        later = sorted({each.backward for each in passes})[1:]
        if not apart(right, computed):
            if (computed * given < 0).any():  # Clipping, by norm or by value, keeps every sign.
                seen.findings.append(Finding("gradient-altered", _ALTERED))
        elif any(not apart(sent_back(since), computed) for since in later[-2:] + later[:1]):
            seen.findings.append(Finding("gradient-discarded", _DISCARDED))
        else:
            seen.unseen.append(_ELSEWHERE)

    def _judge_optimiser(self) -> None:
        seen, faults = self.recording, self._watch.faults()
        graded = {each.backbone for each in seen.passes[self._passes :] if each.gradients}
        models = [self._policy] if self._policy is not None else graded
        own = {p for backbone in models for p in self._parameters(backbone)}
        if not own.intersection(self._watch.idle):  # A reference need not be under no_grad.
            faults.pop("parameters-not-optimised", None)
        if self._watch.steps == 0 and self._watch.backward_passes > 1:
            start = dict(backbone_of(self._probe.model).named_parameters())
            named = [
                pair for each in graded for pair in each.named_parameters() if pair[1].requires_grad
            ]
            if named and all(n in start and torch.equal(p, start[n].to(p)) for n, p in named):
                faults["no-step"] = "No parameter ever moves: optimizer.step() is never called."
        if self._watch.ascends:  # Then the loss must have the other sign.
            seen.direction = -1
            faults.pop("optimiser-ascends", None)
        if "gradient-not-zeroed" in faults:
            seen.findings[:] = [each for each in seen.findings if each.text != _ALTERED]
        if self._watch.optimised - own and self._policy is not None:
            seen.has_critic |= any(p.grad is not None for p in self._watch.optimised - own)
        seen.findings += [Finding(name, text) for name, text in faults.items()]


_ALTERED = (
    "The optimiser is given another gradient than the sum of the backward passes', as when it is "
    "clipped or scaled after each micro-batch. Do that once, after the accumulation."
)
_DISCARDED = (
    "The gradients of earlier micro-batches are cleared before the step, so the accumulation keeps "
    "only the last. Call zero_grad() once for each step."
)
_ELSEWHERE = (
    "Part of the policy's gradient does not pass through its logits as they were seen: it may come "
    "from a critic, a router or a penalty on the weights. Switch that term off for the audit."
)
