"""Hooks on torch.distributions, which give the policy and each step's weight in the loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import distributions, nn

from tabpg.arrays import Floats, Integers
from tabpg.auditing.patches import Function, Patches
from tabpg.auditing.recording import IMPOSSIBLE, Family, Gradient, Score, SeenHead
from tabpg.auditing.tensors import Node, ancestors, numbers
from tabpg.auditing.watching import last_layer
from tabpg.auditing.watching.layers import Layers, nearest_layers, source_of

_FAMILIES = {
    distributions.Categorical: Family.CATEGORICAL,
    distributions.Bernoulli: Family.CATEGORICAL,
    distributions.Normal: Family.NORMAL,
    distributions.MultivariateNormal: Family.NORMAL,
    distributions.Beta: Family.BETA,
}
_DIFFERENCES = ("SubBackward", "MseLoss", "SmoothL1Loss", "HuberLoss")


class Heads:
    """`scored` collects backward passes and the rows that they scored, for its reader to empty.

    `policy` has the policy's last layers, each with the spread of the actions that it gives.
    """

    def __init__(self, patches: Patches, layers: Layers) -> None:
        self.layers, self.recording = layers, layers.recording
        self.scored: list[tuple[int, Integers]] = []
        self.policy: dict[nn.Module, float] = {}
        self._of: WeakKeyDictionary[Any, SeenHead] = WeakKeyDictionary()
        for kind in _FAMILIES:
            patches.wrap(kind, "__init__", partial(self._built, kind))
            patches.wrap(kind, "log_prob", self._log_prob)
            patches.wrap(kind, "entropy", self._entropy)
            patches.wrap(kind, "sample", self._sample)
            patches.wrap(kind, "rsample", self._rsample)

    def add(
        self, family: Family, tensors: list[torch.Tensor], parameters: Floats
    ) -> SeenHead | None:
        """Record these parameters, if they are a policy's. `tensors` are what gave them."""
        recording, count = self.recording, parameters.shape[-1]
        sizes, cells = recording.action_sizes, parameters.size // count
        if family == Family.CATEGORICAL and count not in sizes:
            return None
        found = [call for tensor in tensors for call in nearest_layers(tensor.grad_fn).values()]
        calls = [c for c in found or self.layers.latest.values() if self.layers.is_narrow(c.layer)]
        if not calls or not cells:
            return None
        # A head holds all the action's dimensions, or one of them.
        is_whole = len(set(sizes)) == 1 and cells % len(sizes) == 0
        dimensions = len(sizes) if is_whole and cells != calls[-1].source.rows.size else 1
        source = source_of(tensors[0], (cells // dimensions,)) or calls[-1].source
        if source.rows.size * dimensions != cells:
            return None
        head = SeenHead(
            family,
            source.rows.ravel(),
            parameters.reshape(-1, dimensions, count),
            source.call,
            next(recording.clock),
            recording.version,
            source.recurrent,
        )
        recording.heads.append(head)
        for call in found:
            call.has_head = True
        if found:
            spread = float(np.median(parameters[..., 1])) if family == Family.NORMAL else 1.0
            self.policy |= dict.fromkeys([call.layer for call in calls], spread)
            recording.policy_layers.update(id(call.layer) for call in calls)
        if tensors[0].requires_grad:
            self._watch_last_layer(head, tensors)
        return head

    def note_scored(self, head: SeenHead) -> None:
        if moment := self.layers.now():
            self.scored.append((moment.backward, head.rows))

    def record_scoring(
        self,
        tensor: torch.Tensor,
        head: SeenHead,
        into: Gradient,
        convert: Callable[[Floats], Floats],
    ) -> None:
        def converted(gradient: Floats) -> Floats:
            self.note_scored(head)
            return convert(gradient)

        self.layers.record_gradient(tensor, into, converted)

    def score(self, head: SeenHead, actions: Any, logp: torch.Tensor, factor: float = 1) -> None:
        """Record the gradient at `logp`: `factor` times the log-probabilities, or their sum."""
        if logp.grad_fn is None:
            return
        n, dimensions = shape = head.parameters.shape[:2]
        actions, logp.grad_fn.metadata["head"] = torch.as_tensor(actions), head
        if actions.numel() != n * dimensions:
            return
        if n > 1 and logp.numel() in (n * n, n * n * dimensions) and logp.numel() != n * dimensions:
            self.recording.signs.add("outer-product-broadcast")
            return
        logp.register_hook(self._note_other_gradient)
        score = Score(numbers(actions).reshape(shape), actions.requires_grad)
        head.scores.append(score)
        self.record_scoring(logp, head, score.gradient, lambda g: _spread(factor * g, shape))

    def _note_other_gradient(self, _: torch.Tensor) -> None:
        if not self.layers.now():
            self.recording.signs.add("autograd.grad")

    def read_graph(self, loss: torch.Tensor) -> None:
        """Note a weight or a target that has a gradient of its own, and what the loss reaches."""
        reaches: dict[Node, set[str]] = {}
        nodes = ancestors(loss.grad_fn, stop=is_marked)
        for node in sorted(nodes, key=lambda node: node._sequence_nr()):
            sides = [reaches.get(parent, set()) for parent, _ in node.next_functions]
            reaches[node] = self._role(node) if is_marked(node) else set().union(*sides)
            call = node.metadata.get("layer")
            if call and call.layer in self.policy and not call.has_head:
                self.recording.signs.add("raw outputs in loss")
            if len(sides) != 2 or is_marked(node):
                continue
            if node.name().startswith(("Mul", "Dot")) and {"critic"} in sides:
                if "policy" in reaches[node]:
                    self.recording.signs.add("advantage-not-detached")
            elif node.name().startswith(_DIFFERENCES) and sides[0] == sides[1] == {"critic"}:
                self.recording.signs.add("target-not-detached")
        self.recording.signs.update(f"loss has {role}" for role in reaches.get(loss.grad_fn, ()))

    def _role(self, node: Node) -> set[str]:
        if "head" in node.metadata or (layer := node.metadata["layer"].layer) in self.policy:
            return {"policy"}
        return {"critic"} if getattr(layer, "out_features", 0) == 1 else {"another layer"}

    def _watch_last_layer(self, head: SeenHead, tensors: list[torch.Tensor]) -> None:
        if head.family == Family.NORMAL:
            if tensors[1].requires_grad:
                self.recording.signs.add("deviation has gradient")
            last_layer.watch_normal(self.layers, head, *tensors)
        elif head.family == Family.BETA:
            last_layer.watch_beta(self.layers, head, *tensors)
        elif tensors[0].numel() < head.parameters.size:
            last_layer.watch_chances(self.layers, head, *tensors)
        else:
            last_layer.watch_logits(self.layers, head, *tensors)
            if any(_is_softmax_of(above, head) for above in heads_above(tensors[0])):
                head.second_softmax = True

    def _built(self, kind: type, original: Function, made: Any, *given: Any, **named: Any) -> None:
        original(made, *given, **named)
        if torch._C._functorch.is_functorch_wrapped_tensor(vars(made).get("loc", torch.empty(0))):
            return
        if kind is distributions.Categorical:
            named |= dict(zip(("probs", "logits"), given, strict=False))
            are_logs = named.get("probs") is None
            tensors = [named["logits" if are_logs else "probs"]]
            parameters = normalised(numbers(tensors[0]), are_logs)
        elif kind is distributions.Bernoulli:
            tensors, chances = [made.probs], numbers(made.probs)
            parameters = normalised(np.stack([1 - chances, chances], axis=-1), are_logs=False)
        else:
            is_beta = kind is distributions.Beta
            tensors = (
                [made.concentration1, made.concentration0] if is_beta else [made.loc, made.stddev]
            )
            parameters = np.stack([numbers(tensor) for tensor in tensors], axis=-1)
        if kind is distributions.MultivariateNormal and made.scale_tril.tril(-1).any():
            self.recording.signs.add("correlated")
        self._of.pop(made, None)
        head = self.add(_FAMILIES[kind], tensors, parameters)
        if tensors[0].requires_grad and (head is None or kind is distributions.Bernoulli):
            self.recording.signs.add("unread distribution")  # Its log π may go unseen.
        if head is None:
            return
        self._of[made] = head
        if kind is distributions.Categorical:
            self._watch_slopes(head, tensors[0], are_logs)

    def _watch_slopes(self, head: SeenHead, given: torch.Tensor, are_logs: bool) -> None:
        """An earlier softmax of the same policy sees this gradient, and that of any other use."""
        above = heads_above(given)
        if above and same_policy(above[0], head):
            head.slopes = above[0].slopes
            return
        parts, are_its_policy = _stacked_parts(head, above)
        if are_its_policy:
            return
        for part in parts:  # They are no policy, so what they see is dropped.
            part.slopes, part.whole = Gradient(), Gradient()
        factor, shape = 1 if are_logs else numbers(given), head.parameters.shape
        self.record_scoring(given, head, head.slopes, lambda g: (g * factor).reshape(shape))

    def _sample(self, original: Function, distribution: Any, *given: Any, **named: Any) -> Any:
        draws, head = original(distribution, *given, **named), self._of.get(distribution)
        if head is not None and draws.numel() == head.parameters[..., 0].size:
            head.draws = numbers(draws).reshape(head.parameters.shape[:2])
        return draws

    def _rsample(self, original: Function, distribution: Any, *given: Any, **named: Any) -> Any:
        """One that follows the action's own draw is there to estimate the entropy."""
        head = self._of.get(distribution)
        if head is not None and head.draws is not None:
            draws = original(distribution, *given, **named)
        else:
            draws = self._sample(original, distribution, *given, **named)
        if head is not None and draws.requires_grad:
            draws.register_hook(self._note_reparameterised)
        return draws

    def _note_reparameterised(self, _: torch.Tensor) -> None:
        if self.layers.now():
            self.recording.signs.add("reparameterised")

    def _log_prob(self, original: Function, distribution: Any, value: Any) -> torch.Tensor:
        result = original(distribution, value)
        if (head := self._of.get(distribution)) is not None:
            self.score(head, value, result)
        return result

    def _entropy(self, original: Function, distribution: Any) -> torch.Tensor:
        result, head = original(distribution), self._of.get(distribution)
        if head is not None:
            shape = head.parameters.shape[:2]
            self.layers.record_gradient(result, head.bonus, lambda g: _spread(g, shape))
        return result


def is_marked(node: Node) -> bool:
    return "layer" in node.metadata or "head" in node.metadata


def heads_above(tensor: torch.Tensor) -> list[SeenHead]:
    nodes = ancestors(tensor.grad_fn, stop=is_marked)
    return [node.metadata["head"] for node in nodes if "head" in node.metadata]


def normalised(array: Floats, are_logs: bool) -> Floats:
    """Log-probabilities, from logits or from probabilities."""
    with np.errstate(all="ignore"):
        logs = array if are_logs else np.log(array)
        logs = logs - logs.max(axis=-1, keepdims=True)
        return np.maximum(logs - np.log(np.exp(logs).sum(axis=-1, keepdims=True)), IMPOSSIBLE)


def same_policy(one: SeenHead, other: SeenHead) -> bool:
    if one.call != other.call or one.parameters.shape != other.parameters.shape:
        return False
    return bool(abs(np.exp(one.parameters) - np.exp(other.parameters)).max() < 1e-5)


def _stacked_parts(head: SeenHead, above: list[SeenHead]) -> tuple[list[SeenHead], bool]:
    """The softmaxes of fewer steps that it is stacked from, and whether they are its policy."""
    parts = [part for part in above if len(part.rows) < len(head.rows)]
    known = {
        row: each for part in parts for row, each in zip(part.rows, part.parameters, strict=True)
    }
    if not parts or not known.keys() >= set(head.rows):
        return [], False
    stacked = replace(head, parameters=np.array([known[row] for row in head.rows]))
    return parts, same_policy(stacked, head)


def _is_softmax_of(first: SeenHead, second: SeenHead) -> bool:
    """Whether the second's logits are the first's probabilities."""
    twice = replace(first, parameters=normalised(np.exp(first.parameters), are_logs=True))
    return same_policy(twice, second) and not same_policy(first, second)


def _spread(gradient: Floats, shape: tuple[int, ...]) -> Floats:
    """A joint density has one gradient for all its dimensions, and a sum for all its rows."""
    return np.broadcast_to(gradient.reshape(min(shape[0], gradient.size), -1), shape)
