"""The whole gradient at a policy's last layer, which has the terms that go round a distribution."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.autograd.graph import GradientEdge

from tabpg.arrays import Floats
from tabpg.auditing.recording import IMPOSSIBLE, Gradient, SeenHead
from tabpg.auditing.tensors import Node, numbers
from tabpg.auditing.watching.layers import LayerCall, Layers, nearest_layers
from tabpg.checks.formulas.rollout import ratio_or_zero


class _Origin(NamedTuple):
    """Some of a layer's outputs, each of which gives one parameter with these `slopes`."""

    node: Node
    call: LayerCall
    slopes: Floats

    def at_parameters(self, gradient: Floats) -> Floats:
        """It is unknown where a parameter is clamped."""
        return (gradient.reshape(self.slopes.shape) / self.slopes)[:, self.slopes.any(axis=0)]


def watch_logits(layers: Layers, head: SeenHead, logits: torch.Tensor) -> None:
    shape, calls = head.parameters.shape, nearest_layers(logits.grad_fn)
    if len(calls) != 1:
        return
    ((node, call),) = calls.items()
    if call.result is None or call.result.size != head.parameters.size or not _aligned(call, head):
        return
    if factor := _inverse_temperature(call.result.reshape(shape), head):
        _record(layers, node, call, head.whole, lambda g: g.reshape(shape) / factor)


def watch_chances(layers: Layers, head: SeenHead, chances: torch.Tensor) -> None:
    """A Bernoulli is taken as a softmax of two logits."""
    if origin := _origin(head, chances):
        to_logits = np.exp(head.parameters.sum(axis=2, keepdims=True)) * [-1, 1]
        _record_parameter(layers, origin, head.whole, to_logits)


def watch_normal(layers: Layers, head: SeenHead, mean: torch.Tensor, std: torch.Tensor) -> None:
    if origin := _origin(head, mean):
        _record_parameter(layers, origin, head.whole, np.array([1.0, 0.0]))
    if origin := _origin(head, std.log()):
        _record(layers, origin.node, origin.call, head.slopes, origin.at_parameters)


def watch_beta(layers: Layers, head: SeenHead, alpha: torch.Tensor, beta: torch.Tensor) -> None:
    first, second = _origin(head, alpha), _origin(head, beta)
    if first and second:
        for origin, column in zip((first, second), np.eye(2), strict=True):
            _record_parameter(layers, origin, head.whole, column)


def _origin(head: SeenHead, parameter: torch.Tensor) -> _Origin | None:
    if not (calls := nearest_layers(parameter.grad_fn)):
        return None
    edges = [GradientEdge(node, call.output) for node, call in calls.items()]
    gradients = torch.autograd.grad(parameter.sum(), edges, retain_graph=True, allow_unused=True)
    origins = [
        _Origin(node, call, numbers(gradient).reshape(-1, gradient.shape[-1]))
        for (node, call), gradient in zip(calls.items(), gradients, strict=True)
        if gradient is not None and gradient.any()
    ]
    if len(origins) != 1 or not _aligned(origins[0].call, head):
        return None
    slopes = origins[0].slopes
    return origins[0] if slopes[:, slopes.any(axis=0)].shape == head.parameters.shape[:2] else None


def _aligned(call: LayerCall, head: SeenHead) -> bool:
    return np.array_equal(call.source.rows.ravel(), head.rows)


def _record_parameter(layers: Layers, origin: _Origin, into: Gradient, spread: Floats) -> None:
    """`spread` takes the gradient at one parameter to a head's last axis."""
    node, call, _ = origin
    _record(layers, node, call, into, lambda g: origin.at_parameters(g)[..., None] * spread)


def _record(
    layers: Layers, node: Node, call: LayerCall, into: Gradient, convert: Callable[[Floats], Floats]
) -> None:
    def hook(gradients: tuple[torch.Tensor | None, ...]) -> None:
        if (gradient := gradients[call.output]) is not None and (moment := layers.now()):
            with np.errstate(all="ignore"):
                into.add(convert(numbers(gradient)), moment)

    node.register_prehook(hook)


def _inverse_temperature(outputs: Floats, head: SeenHead) -> float:
    """The factor that makes a layer's outputs the head's logits, or 0 if none does."""
    legal = head.parameters > IMPOSSIBLE
    counts = legal.sum(axis=-1, keepdims=True)
    given, logits = (
        legal * (each - (each * legal).sum(axis=-1, keepdims=True) / counts)
        for each in (outputs, head.parameters)
    )
    factor = float(ratio_or_zero(np.vdot(given, logits), np.vdot(given, given)))
    # One row of two actions would fit any function of the outputs, so it must have no factor.
    factor = 1.0 if abs(factor - 1) < 1e-3 or (counts - 1).sum() < 4 else factor
    return factor if abs(factor * given - logits).max() <= 1e-5 * abs(logits).max() + 1e-6 else 0.0
