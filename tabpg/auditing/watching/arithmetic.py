"""Hooks on tensor operations, which find policies and ratios that are written by hand.

A policy shows in the numbers, however it is spelled. A softmax is any result whose rows, or their
exponentials, sum to 1. A Gaussian is a mean that is subtracted from an action, and then divided.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.jit import _builtins

from tabpg.arrays import Floats
from tabpg.auditing.patches import Function, Patches
from tabpg.auditing.recording import Family, Ratios, Score
from tabpg.auditing.tensors import ancestors, numbers
from tabpg.auditing.watching.heads import Heads, heads_above, normalised, same_policy
from tabpg.checks.formulas.rollout import ratio_or_zero

_PASSED_THROUGH = ("torch.nn.functional", "torch._tensor", "tabpg.auditing")
_MEAN = 1  # PyTorch's number for that reduction
_ELEMENTWISE = ("Pow", "Neg", "Mul")


class Arithmetic:
    def __init__(self, patches: Patches, heads: Heads) -> None:
        self.heads, self.recording = heads, heads.recording
        readers: dict[str, Callable[..., None]] = {
            "softmax": partial(self._softmax, are_logs=False),
            "log_softmax": partial(self._softmax, are_logs=True),
            "sub": self._difference,
            "div": self._quotient,
            "multinomial": self._draw,
            "exp": self._exponential,
            "clamp": self._clamp,
            "clip": self._clamp,
        }
        for name, reader in readers.items():
            self._watch(patches, torch, name, reader)
            self._watch(patches, torch.Tensor, name, reader)
        self._watch(patches, torch.Tensor, "__sub__", self._difference)
        self._watch(patches, torch.Tensor, "__truediv__", self._quotient)
        self._watch(patches, torch.Tensor, "__mul__", partial(self._deviation, power=-1))
        self._watch(patches, torch._C._nn, "cross_entropy_loss", self._cross_entropy)
        patches.wrap(np.random, "choice", self._choice)

    def _watch(self, patches: Patches, owner: Any, name: str, reader: Callable[..., None]) -> None:
        """Call `reader(result, *arguments)` after each call of an operation."""

        def watched(original: Function, *given: Any, **named: Any) -> Any:
            result = original(*given, **named)
            is_plain = type(result) is torch.Tensor and not is_functorch_wrapped_tensor(result)
            if given and is_plain and not self.heads.layers.now():
                reader(result, *given, **named)
            return result

        # TorchScript knows an operation by its identity.
        table = _builtins._get_builtin_table()
        operation = table.get(id(getattr(owner, name)))
        patches.wrap(owner, name, watched)
        if operation:
            table[id(getattr(owner, name))] = operation
            patches.callback(table.pop, id(getattr(owner, name)))

    def _is_per_action(self, result: torch.Tensor) -> bool:
        is_wide = result.ndim > 0 and result.shape[-1] in self.recording.action_sizes
        return is_wide and result.numel() > 0 and not _is_inside_distribution()

    def _softmax(self, result: torch.Tensor, *_: Any, are_logs: bool, **__: Any) -> None:
        if (
            self._is_per_action(result)
            and not self._policy(result, are_logs)
            and result.requires_grad
        ):
            self.recording.signs.add("softmax-across-steps")

    def _policy(self, result: torch.Tensor, are_logs: bool) -> bool:
        """Record a softmax, if this is one."""
        values = numbers(result)
        chances = np.exp(values.clip(max=1)) if are_logs else values
        if not (abs(chances.sum(axis=-1) - 1).max() < 1e-5 and chances.min() >= 0):
            return False
        head = self.heads.add(Family.CATEGORICAL, [result], normalised(values, are_logs))
        if head is None:
            return True
        head.by_hand, shape, recorded = True, head.parameters.shape, self.recording.heads
        if twins := [each for each in recorded[-4:-1] if each.by_hand and same_policy(each, head)]:
            recorded.pop()
            head = twins[0]
        if result.grad_fn is not None and head not in heads_above(result):
            result.grad_fn.metadata["head"], factor = head, 1 if are_logs else chances
            self.heads.record_scoring(
                result, head, head.slopes, lambda g: (g * factor).reshape(shape)
            )
        return True

    def _cross_entropy(
        self, result: torch.Tensor, logits: Any, actions: Any, weight: Any, reduction: int, *_: Any
    ) -> None:
        if logits.ndim == 2 and actions.ndim == 1 and weight is None:
            parameters = normalised(numbers(logits), are_logs=True)
            if head := self.heads.add(Family.CATEGORICAL, [logits], parameters):
                self.heads.score(
                    head, actions, result, -1 / len(actions) if reduction == _MEAN else -1
                )
                self.heads.layers.record_gradient(logits, head.slopes, lambda g: g[:, None])

    def _draw(self, result: torch.Tensor, chances: torch.Tensor, *_: Any, **__: Any) -> None:
        if self._is_per_action(chances):
            self._drawn(numbers(chances), numbers(result))

    def _choice(self, original: Function, *given: Any, **named: Any) -> Any:
        result = original(*given, **named)
        if named.get("p") is not None and np.size(result) == 1:
            is_index = np.ndim(given[0] if given else named["a"]) == 0
            self._drawn(np.array(named["p"], float), np.array(result if is_index else []))
        return result

    def _drawn(self, chances: Floats, draws: Floats) -> None:
        if draws.size * chances.shape[-1] == chances.size:
            parameters = normalised(chances, are_logs=False)
            if head := self.heads.add(Family.CATEGORICAL, [torch.empty(0)], parameters):
                head.draws = draws.reshape(head.parameters.shape[:2]).astype(float)

    def _difference(self, result: torch.Tensor, first: Any, second: Any = None, **_: Any) -> None:
        if not isinstance(second, torch.Tensor):
            return
        if second.numel() < result.numel() and self._is_per_action(result):
            self._policy(result, are_logs=True)
        elif result.grad_fn and not any(self.recording.action_sizes):
            mean, actions = (first, second) if first.requires_grad else (second, first)
            is_pair = (
                not actions.requires_grad and actions.numel() == mean.numel() == result.numel()
            )
            if is_pair and not heads_above(mean) and not _is_inside_distribution():
                result.grad_fn.metadata["gap"] = mean, actions, numbers(result)
                # The gradient here is the weight times gap / σ², and σ is not known yet.
                readers: list[Callable[[torch.Tensor], None]] = []
                result.grad_fn.metadata["readers"] = readers
                result.register_hook(partial(_call_each, readers))

    def _quotient(self, result: torch.Tensor, first: Any, second: Any = 1, **_: Any) -> None:
        is_row_sum = isinstance(second, torch.Tensor) and second.numel() < result.numel()
        if is_row_sum and self._is_per_action(result):
            self._policy(result, are_logs=False)
        self._deviation(result, first, second, power=1)

    def _deviation(self, result: torch.Tensor, first: Any, second: Any, power: int) -> None:
        """Record a Gaussian, if `second`, to this power, divides the gap or its square."""
        if first.grad_fn is None or any(self.recording.action_sizes):
            return
        is_learned = isinstance(second, torch.Tensor) and second.requires_grad
        nodes = ancestors(first.grad_fn, stop=lambda node: not node.name().startswith(_ELEMENTWISE))
        node = next((node for node in nodes if "gap" in node.metadata), None)
        if node is None or (power < 0 and (not is_learned or second is first)):
            return
        mean, actions, gap = node.metadata["gap"]
        if result.numel() != gap.size or not (is_learned or self._were_taken(actions)):
            return
        divisor = torch.as_tensor(second).to(result).broadcast_to(result.shape) ** power
        factors = ratio_or_zero(numbers(first).ravel(), gap.ravel())
        is_squared = (
            np.ptp(factors[gap.ravel() != 0]) > 1e-5 if gap.size > 1 else abs(factors[0]) != 1
        )
        deviation = divisor.abs().sqrt() if is_squared else divisor
        parameters = np.stack([numbers(mean).ravel(), numbers(deviation).ravel()], axis=-1)
        if (head := self.heads.add(Family.NORMAL, [mean, deviation], parameters)) is None:
            return
        del node.metadata["gap"]
        head.by_hand, head.maybe_doubled, node.metadata["head"] = True, bool(is_squared), head
        shape = head.parameters.shape[:2]
        score = Score(numbers(actions).reshape(shape), attached=False)
        head.scores.append(score)
        factor = ratio_or_zero(-(parameters[:, 1] ** 2), gap.ravel())

        def read(gradient: torch.Tensor) -> None:
            if moment := self.heads.layers.now():
                self.heads.note_scored(head)
                score.gradient.add((numbers(gradient).ravel() * factor).reshape(shape), moment)

        node.metadata["readers"].append(read)

    def _were_taken(self, actions: torch.Tensor) -> bool:
        """With one dimension, a critic's error looks like the gap too."""
        if len(self.recording.action_sizes) > 1:
            return actions.shape[-1:] == (len(self.recording.action_sizes),)
        taken = [e.action[0] for e in self.recording.events[-3000:] if e.action is not None]
        return bool(np.isin(numbers(actions), taken).mean() > 0.1)

    def _exponential(self, result: torch.Tensor, given: torch.Tensor, **_: Any) -> None:
        node = given.grad_fn
        if node is None or not node.name().startswith("Sub") or "head" in node.metadata:
            return
        if any(parent is None for parent, _ in node.next_functions):
            for head in heads_above(given):
                head.ratios = head.ratios or Ratios(numbers(result).ravel())
                if (
                    result.shape == (len(head.rows),) * 2
                    and len(head.rows) > head.parameters[0].size
                ):
                    self.recording.signs.add("outer-product-broadcast")
                result.grad_fn.metadata["ratio"] = True

    def _clamp(self, result: torch.Tensor, given: torch.Tensor, *bounds: Any, **named: Any) -> None:
        if given.grad_fn is None:
            return
        named |= dict(zip(("min", "max"), bounds, strict=False))
        low, high = (_number(named.get(name)) for name in ("min", "max"))
        if 0.3 < low < 1 < high < 3 or ("ratio" in given.grad_fn.metadata and high < 1):
            for head in heads_above(given):
                if head.ratios is None or np.isnan(head.ratios.low):
                    head.ratios = Ratios(numbers(given).ravel(), low, high)


def _call_each(readers: list[Callable[[torch.Tensor], None]], gradient: torch.Tensor) -> None:
    for read in readers:
        read(gradient)


def _is_inside_distribution() -> bool:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(_PASSED_THROUGH):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("torch.distributions")


def _number(bound: Any) -> float:
    return float(bound) if bound is not None and np.prod(np.shape(bound)) == 1 else np.nan
