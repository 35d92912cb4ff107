"""Watching backward passes and optimiser steps, and judging what a step does with its gradient."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import optimizer as hooks

from tabpg.auditing.patches import Function, Patches
from tabpg.auditing.tensors import ancestors

Tensors = dict[torch.Tensor, torch.Tensor]
_WALKED_PASSES = 4
_PARALLEL = 0.9995  # the cosine beyond which two gradients differ only by a factor
EXPLANATIONS = {
    "gradient-not-zeroed": "A step uses gradients that an earlier step has used already, added to "
    "its own. Call zero_grad() before each update's backward pass.",
    "gradient-discarded": "Gradients are computed and then cleared before any step uses them. Call "
    "zero_grad() before the first backward pass of an update, and step() after the last.",
    "gradient-altered": "The gradient that the optimiser is given points against the one that the "
    "backward pass computed.",
    "optimiser-ascends": "The optimiser moves parameters up the gradient of the loss, as with "
    "maximize=True or a negative learning rate.",
    "no-step": "The optimiser's steps change no parameter. Its learning rate is 0.",
    "parameters-not-optimised": "Tensors of shape {shapes}{whose} get a gradient and never move, "
    "as they are in no optimiser that takes a step. Pass them to one, or freeze them.",
}


@dataclass(frozen=True)
class OptimiserStep:
    """One step of one optimiser. The tables have those of its `parameters` that had a gradient.

    `gradients` are the sums that the backward passes computed since the last step, before any
    clipping, and `given` are those that the optimiser got. `before` has the values before the step.
    """

    parameters: list[torch.Tensor]
    gradients: Tensors
    given: Tensors
    before: Tensors

    def undo(self) -> None:
        for parameter, value in self.before.items():
            parameter.data.copy_(value)


class OptimiserWatch:
    """Calls `on_step(step)` after each step, and `on_backward(loss)` before each backward pass.

    Either may raise `Enough`. `faults()` then gives each fault's name and explanation.
    """

    def __init__(
        self,
        patches: Patches,
        on_step: Callable[[OptimiserStep], None],
        on_backward: Callable[[torch.Tensor], None] = lambda loss: None,
    ) -> None:
        self.backward_passes = 0
        self.steps = self._last_step_pass = 0
        self.ascends = False  # whether the last step's optimiser was told to maximise
        self._patches, self._on_step, self._on_backward = patches, on_step, on_backward
        self._pending: Tensors = {}  # what has been added to .grad since the parameter last moved
        self._pending_passes: dict[torch.Tensor, set[int]] = {}  # and by which backward passes
        self._used_passes: set[int] = set()
        self._watched: set[torch.Tensor] = set()
        self.optimised: set[torch.Tensor] = set()
        self.maximised: set[torch.Tensor] = set()
        self._of_one_loss: list[set[torch.Tensor]] = []  # the parameters of each early pass
        self.copies_gradients = False  # to the parameters of another model, as A3C does
        self._used: set[torch.Tensor] = set()
        self._reached: set[torch.Tensor] = set()
        self._opposed: dict[torch.Tensor, list[bool]] = {}  # by an optimiser's first parameter
        self._counts: Counter[str] = Counter()
        self._open: list[OptimiserStep] = []
        self.in_backward = False
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.callback(hooks.register_optimizer_step_pre_hook(self._before_step).remove)
        patches.callback(hooks.register_optimizer_step_post_hook(self._after_step).remove)

    @property
    def idle(self) -> list[torch.Tensor]:
        """The parameters that get a gradient, and that no optimiser has stepped."""
        idle = [p for p in self._watched - self.optimised if isinstance(p, torch.nn.Parameter)]
        return [p for p in idle if p in self._pending and self._pending[p].any()]

    @property
    def starved(self) -> list[torch.Tensor]:
        """The trainable parameters of an optimiser that no gradient has reached."""
        return [p for p in self.optimised if p.requires_grad and p not in self._reached]

    @property
    def maximises_whole_losses(self) -> bool:
        """Whether each loss is maximised by all of its parameters or by none."""
        splits = (
            {p in self.maximised for p in each & self.optimised} for each in self._of_one_loss
        )
        return not self._counts["negative rate"] and all(len(split) < 2 for split in splits)

    @property
    def discarded_passes(self) -> set[int]:
        """The backward passes that no step has used or can still use, though a later one was."""
        kept = self._used_passes.union(*self._pending_passes.values())
        return set(range(1, max(self._used_passes, default=0))) - kept

    def faults(self, roles: Mapping[torch.Tensor, str] = {}) -> dict[str, str]:
        """`roles` may say whose some parameters are, as "the critic's"."""
        counts = self._counts
        names = ["gradient-not-zeroed"] if counts["gradient-not-zeroed"] else []
        # A gradient that is summed by hand points against its last part now and then.
        is_opposed = any(sum(each) > 0.8 * len(each) for each in self._opposed.values())
        if is_opposed or counts["reversed"] > 2:
            names.append("gradient-altered")
        if counts["gradient-discarded"] >= self.steps / 2 > 0:
            names.append("gradient-discarded")
        if counts["moved"] == 0 and counts["given"] > 2:  # A warm-up starts at a rate of 0.
            names.append("no-step")
        if counts["optimiser-ascends"] > counts["moved"] / 2:
            names.append("optimiser-ascends")
        idle = self.idle
        if idle and self.steps:
            names.append("parameters-not-optimised")
        shapes = shapes_of(idle)
        owners = " and ".join(sorted({roles[p] for p in idle if p in roles}))
        whose = f", {owners} among them," if owners else ""
        return {name: EXPLANATIONS[name].format(shapes=shapes, whose=whose) for name in names}

    def _backward(self, original: Function, tensors: Any, *rest: Any, **more: Any) -> None:
        if self.in_backward:  # Gradient checkpointing calls it again from within.
            return original(tensors, *rest, **more)
        loss = tensors if isinstance(tensors, torch.Tensor) else tensors[0]
        self.backward_passes += 1
        if self.steps < _WALKED_PASSES:
            reached = {
                node.variable for node in ancestors(loss.grad_fn) if hasattr(node, "variable")
            }
            self._of_one_loss.append(reached)
            self._watch(reached)
        self._on_backward(loss)
        self.in_backward = True
        try:
            return original(tensors, *rest, **more)
        finally:
            self.in_backward = False

    def _watch(self, parameters: set[torch.Tensor]) -> None:
        for parameter in parameters - self._watched:
            self._watched.add(parameter)
            handle = parameter.register_hook(lambda gradient, p=parameter: self._add(p, gradient))
            self._patches.callback(handle.remove)

    def _add(self, parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
        """This runs just before a gradient is added to `.grad`."""
        if not self.in_backward or gradient is None:
            return
        gradient = gradient.detach().to_dense()
        if parameter.grad is None or not parameter.grad.to_dense().any():
            self._used.discard(parameter)
            self._pending.pop(parameter, None)
            self._pending_passes.pop(parameter, None)
        self._pending_passes.setdefault(parameter, set()).add(self.backward_passes)
        self._pending[parameter] = self._pending.get(parameter, 0) + gradient

    def _before_step(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        parameters = [p for group in optimiser.param_groups for p in group["params"]]
        self.optimised.update(parameters)
        for group in optimiser.param_groups:
            self.maximised.update(group["params"] if group.get("maximize") else ())
        gradients = {p: self._pending.pop(p) for p in parameters if p in self._pending}
        given = {p: p.grad.to_dense().clone() for p in parameters if p.grad is not None}
        if not self._open:  # A subclass's step may call its parent's.
            cosine = _cosine(gradients, given)
            self._judge_gradients(gradients, given, cosine)
            self._note_passes(given, cosine)
        before = {parameter: parameter.detach().clone() for parameter in given}
        self._open.append(OptimiserStep(parameters, gradients, given, before))

    def _judge_gradients(self, computed: Tensors, given: Tensors, cosine: float) -> None:
        live = [p for p in given if given[p].any()]
        if any(p in self._used for p in live if p in computed):
            self._counts["gradient-not-zeroed"] += 1
        elif not live and any(gradient.any() for gradient in computed.values()):
            self._counts["gradient-discarded"] += 1
        elif live:
            self._opposed.setdefault(live[0], []).append(cosine < 0)
            self._counts["reversed"] += cosine < -_PARALLEL
        self._counts["given"] += bool(live)
        self._used.update(live)

    def _note_passes(self, given: Tensors, cosine: float) -> None:
        self._reached.update(given)
        self.copies_gradients |= bool(given) and self._watched.isdisjoint(given) and bool(self.idle)
        for parameter in given:
            self._used_passes |= self._pending_passes.pop(parameter, set())
        # A program that makes up its own gradient may have saved those of any pass for it.
        if abs(cosine) <= _PARALLEL:
            self._used_passes.update(range(self._last_step_pass, self.backward_passes + 1))
        self._last_step_pass = self.backward_passes

    def _after_step(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        step = self._open.pop()
        if self._open:
            return
        self.steps += 1
        self.ascends = any(group.get("maximize") for group in optimiser.param_groups)
        moves = {parameter: parameter.detach() - value for parameter, value in step.before.items()}
        if any(move.any() for move in moves.values()):
            self._counts["moved"] += 1
            rates = [float(group.get("lr", 0)) for group in optimiser.param_groups]
            self._counts["negative rate"] += min(rates) < 0
            self._counts["optimiser-ascends"] += self.ascends or min(rates) < 0
        self._on_step(step)


def shapes_of(parameters: list[torch.Tensor]) -> str:
    return ", ".join(sorted({str(tuple(parameter.shape)) for parameter in parameters}))


def _cosine(first: Tensors, second: Tensors) -> float:
    sizes = math.sqrt(_inner(first, first) * _inner(second, second))
    return _inner(first, second) / sizes if sizes else 0.0


def _inner(first: Tensors, second: Tensors) -> float:
    return sum(float((first[p] * second[p]).sum()) for p in first if p in second)
