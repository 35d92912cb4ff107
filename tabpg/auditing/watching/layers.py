"""Following each row of a batch from the observation that it is to the layers that it reaches."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._C import _functorch
from torch.autograd.graph import GradientEdge

from tabpg.arrays import Floats, Integers
from tabpg.auditing.patches import Patches
from tabpg.auditing.recording import (
    Gradient,
    Inputs,
    Moment,
    Recording,
    Values,
    keys_of,
    sketches_of,
)
from tabpg.auditing.tensors import Node, ancestors, numbers

_REORDERINGS = ("Index", "Transpose", "Permute", "Stack", "Flip", "Roll", "TBackward")
_CONVOLUTIONS = {nn.Conv1d: 2, nn.Conv2d: 3, nn.Conv3d: 4}


@dataclass(eq=False)
class Source:
    """The inputs behind a tensor's rows, in its shape. `call` is when the last of them entered."""

    rows: Integers
    call: int
    recurrent: bool = False


@dataclass(eq=False)
class LayerCall:
    """`length` is the typical norm of a row of its input, which says how far a weight moves it."""

    layer: nn.Module
    source: Source
    shape: tuple[int, ...]
    output: int  # which of its node's outputs it is
    length: Callable[[], float] = field(repr=False)
    result: Floats | None = field(repr=False)  # if the layer is narrow and is being trained
    has_head: bool = False


class Layers:
    """Hooks on every layer. `now()` is the moment of the backward pass under way, if one is."""

    def __init__(
        self,
        patches: Patches,
        recording: Recording,
        drain: Callable[[], None],
        now: Callable[[], Moment | None],
    ) -> None:
        self.recording, self.drain, self.now = recording, drain, now
        self.seen: dict[nn.Module, bool] = {}  # whether observations enter by each layer
        self.latest: dict[nn.Module, LayerCall] = {}
        self._others: set[nn.Module] = set()
        self._known: set[int] = set()
        self._events = self._rows = 0
        self._source: Source | None = None
        patches.callback(nn.modules.module.register_module_forward_hook(self._forward).remove)

    def record_gradient(
        self, tensor: torch.Tensor, into: Gradient, convert: Callable[[Floats], Floats]
    ) -> None:
        def hook(gradient: torch.Tensor | None) -> None:
            if gradient is not None and (moment := self.now()):
                into.add(convert(numbers(gradient)), moment)

        if tensor.requires_grad:
            tensor.register_hook(hook)

    def is_narrow(self, layer: nn.Module) -> bool:
        """Whether its outputs are as many as a policy's, with or without a value beside them."""
        sizes = self.recording.action_sizes
        width = sum(sizes) or len(sizes)
        widths = {*sizes, width, width + 1, len(sizes), 2 * len(sizes)}
        return getattr(layer, "out_features", None) in widths

    def _forward(self, layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if layer in self._others or not arguments or not isinstance(arguments[0], torch.Tensor):
            return
        if layer not in self.seen and not _is_layer(layer):
            self._others.add(layer)
            return
        given, result = arguments[0], output[0] if isinstance(output, tuple) else output
        if not isinstance(result, torch.Tensor) or given.is_meta or self.now():
            return
        if _functorch.is_batchedtensor(given) and _functorch.is_batchedtensor(result):
            with torch._C._DisableFuncTorch():
                self._forward(layer, (_unbatched(given),), _unbatched(result))
        if _functorch.is_functorch_wrapped_tensor(result):
            return
        shape = _leading_shape(layer, given)
        if not given.numel() or (source := self._source_of(layer, given, shape)) is None:
            return
        if result.dtype in (torch.float16, torch.bfloat16):
            self.recording.signs.add("half precision")
        if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
            source = Source(source.rows, source.call, recurrent=True)
        self._source, kept = source, given.detach()
        outputs = numbers(result) if result.requires_grad and self.is_narrow(layer) else None
        call = LayerCall(layer, source, shape, result.output_nr, lambda: _length(kept), outputs)
        self.latest.pop(layer, None)
        self.latest[layer] = call
        if result.grad_fn is not None:
            result.grad_fn.metadata["layer"] = call
            # An edit in place drops a view's own node, and goes on from its base's.
            if isinstance(layer, nn.Linear) and result._base is not None and result._base.grad_fn:
                result._base.grad_fn.metadata["layer"] = call
        is_scalar = getattr(layer, "out_features", 0) == 1
        if is_scalar or (not any(self.recording.action_sizes) and self.is_narrow(layer)):
            first = numbers(result).reshape(-1, result.shape[-1])[:, 0]
            if source.rows.size == len(first):
                version = self.recording.version
                values = Values(id(layer), source.rows.ravel(), first, version, is_scalar)
                self.recording.values.append(values)
                if is_scalar:
                    self.record_gradient(result, values.gradient, np.ravel)

    def _source_of(
        self, layer: nn.Module, given: torch.Tensor, shape: tuple[int, ...]
    ) -> Source | None:
        self.drain()
        events = self.recording.events[self._events :]
        self._events += len(events)
        self._known.update(key for event in events for key in event.keys)
        if layer not in self.seen and self._events:
            # The first layer to run after an event reads observations, however they were changed.
            keys = keys_of(_rows(given, shape)[:8])
            self.seen[layer] = bool(events) or not self._known.isdisjoint(keys)
        if self.seen.get(layer):
            rows = _rows(given, shape)
            time = next(self.recording.clock)
            inputs = Inputs(time, self._rows, keys_of(rows), sketches_of(rows))
            self.recording.inputs.append(inputs)
            self._known.update(inputs.keys)
            self._rows += len(rows)
            return Source(np.arange(inputs.start, self._rows).reshape(shape), time)
        return source_of(given, shape) or (self._source and _arranged([self._source], shape))


def source_of(tensor: torch.Tensor, shape: tuple[int, ...]) -> Source | None:
    """The inputs behind the rows of a tensor that has a gradient, by its graph."""
    if tensor.grad_fn is None:
        return None
    nodes = list(ancestors(tensor.grad_fn, stop=lambda node: "layer" in node.metadata))
    calls = {node: node.metadata["layer"] for node in nodes if "layer" in node.metadata}
    if not calls:
        return None
    source = _arranged([call.source for call in calls.values()], shape)
    reorders = any(node not in calls and node.name().startswith(_REORDERINGS) for node in nodes)
    if reorders or source.rows.size != math.prod(shape):
        rows = _trace(tensor, calls, math.prod(shape))
        if (rows >= 0).all():
            return Source(rows.reshape(shape), source.call, source.recurrent)
    return source


def _arranged(sources: list[Source], shape: tuple[int, ...]) -> Source:
    """The rows of a tensor of this shape, if it keeps the order of these sources."""
    parts = sorted({source.call: source for source in sources}.values(), key=lambda s: s.call)
    rows, recurrent = parts[-1].rows, any(source.recurrent for source in sources)
    if rows.size != math.prod(shape) == sum(part.rows.size for part in parts):
        rows = np.concatenate([part.rows.ravel() for part in parts])
    if rows.ndim == 2 and rows.shape != shape and rows.T.shape == shape:
        rows = rows.T
    return Source(rows, parts[-1].call, recurrent)


def _trace(tensor: torch.Tensor, calls: dict[Node, LayerCall], count: int) -> Integers:
    """The input behind each of a tensor's rows, or −1, where they were picked or reordered.

    Two backward passes weigh row i by 1 and by i + 1, so their quotient at a layer's row gives i.
    """
    edges = [GradientEdge(node, call.output) for node, call in calls.items()]
    plain = torch.linspace(1, 2, tensor.numel() // count).square().expand(count, -1).to(tensor)
    marked = plain * torch.arange(1, count + 1).to(tensor)[:, None]
    with ExitStack() as hooks:
        for node in calls:  # A recurrent layer would carry one step's gradient to another's.
            hooks.enter_context(node.register_hook(lambda given, _: (None,) * len(given)))
        firsts, seconds = (
            torch.autograd.grad(
                tensor, edges, weights.reshape(tensor.shape), retain_graph=True, allow_unused=True
            )
            for weights in (plain, marked)
        )
    rows = np.full(count, -1)
    found = zip(calls.values(), firsts, seconds, strict=True)
    for call, first, second in sorted(found, key=lambda each: each[0].source.call):
        inputs = call.source.rows.ravel()
        if first is not None and len(inputs) == math.prod(call.shape):
            ones, places = (
                abs(numbers(g)).reshape(len(inputs), -1).sum(1) for g in (first, second)
            )
            quotients = places[ones > 0] / ones[ones > 0]
            if abs(quotients - np.rint(quotients)).max(initial=0) < 0.05:
                rows[np.rint(quotients).astype(int) - 1] = inputs[ones > 0]
    return rows


def nearest_layers(start: Node) -> dict[Node, LayerCall]:
    """The last layers that a tensor went through."""
    nodes = ancestors(start, stop=lambda node: "layer" in node.metadata)
    return {node: node.metadata["layer"] for node in nodes if "layer" in node.metadata}


def _is_layer(module: nn.Module) -> bool:
    """A module with weights or statistics of its own, and no modules inside it."""
    if isinstance(module, nn.Linear):
        return True
    has_state = any(True for _ in module.parameters()) or any(True for _ in module.buffers())
    return has_state and not any(True for _ in module.children())


def _unbatched(tensor: torch.Tensor) -> torch.Tensor:
    """What vmap is mapping over, with that axis first."""
    return _functorch.get_unwrapped(tensor).movedim(_functorch.maybe_get_bdim(tensor), 0)


def _leading_shape(layer: nn.Module, given: torch.Tensor) -> tuple[int, ...]:
    axes = next((axes for kind, axes in _CONVOLUTIONS.items() if isinstance(layer, kind)), 1)
    if isinstance(layer, nn.Embedding):
        axes = 0
    elif isinstance(layer, nn.BatchNorm2d):
        axes = 3
    return tuple(given.shape[: max(given.ndim - axes, 0)])


def _rows(given: torch.Tensor, shape: tuple[int, ...]) -> np.ndarray:
    return given.detach().to("cpu", torch.float32).numpy().reshape(math.prod(shape), -1)


def _length(given: torch.Tensor) -> float:
    return float((given.float() ** 2).sum(-1).mean().sqrt())
