"""A PyTorch module as `Network` sees it: see `network.Framework`."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tabpg.arrays import Floats
from tabpg.errors import PolicyError
from tabpg.lazy import cached_property

# A working copy holds one theta at a time.
_LOCK = RLock()
_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
_TINY = 1e-300


class TorchModule:
    gives_probabilities = False

    def __init__(self, module: Any, inputs: Any) -> None:
        try:
            self._module = copy.deepcopy(module).cpu().double().eval()
            given = inputs if isinstance(inputs, torch.Tensor) else torch.tensor(np.array(inputs))
        except (TypeError, ValueError, RuntimeError) as error:
            raise PolicyError(f"The module or its inputs can't be copied: {error}") from error
        self._inputs = _widened(given.detach().cpu().clone())
        named = dict(self._module.named_parameters())
        if not named or any(map(torch.nn.parameter.is_lazy, named.values())):
            raise PolicyError("The module has no parameters yet. If it is lazy, run it once first.")
        self.shapes = {name: tuple(each.shape) for name, each in named.items()}
        self._free = {name: each.shape for name, each in named.items() if each.requires_grad}
        self.theta = _array(_flat(list(named.values())))
        flags = [np.full(each.numel(), each.requires_grad) for each in named.values()]
        self.trainable = np.concatenate(flags)

    def outputs(self, theta: Floats, rows: slice = slice(None)) -> Floats:
        with self._at(theta, rows, differentiable=False) as (logits, _):
            return _array(logits)

    def jacobian(self, theta: Floats, rows: slice) -> Floats:
        with self._at(theta, rows) as (table, parameters):
            logits = table.flatten()
            matrix = np.zeros((len(logits), len(theta)))
            # Each pick has its own copy of every layer's gradient, so they go a few at a time.
            for picks in torch.arange(len(logits)).split(64):
                ones = torch.nn.functional.one_hot(picks, len(logits)).double()
                parts = torch.autograd.grad(
                    logits, parameters, ones, True, allow_unused=True, is_grads_batched=True
                )
                columns = [
                    torch.zeros(len(picks), each.numel()) if part is None else part
                    for part, each in zip(parts, parameters, strict=True)
                ]
                block = torch.cat([part.reshape(len(picks), -1) for part in columns], dim=1)
                matrix[int(picks[0]) : int(picks[-1]) + 1, self.trainable] = block.numpy()
        return matrix

    def pull_back(self, theta: Floats, table: Floats) -> Floats:
        with self._at(theta) as (logits, parameters):
            return self._like(theta, _gradient(logits, parameters, torch.tensor(table)))

    def push_forward(self, theta: Floats, direction: Floats) -> Floats:
        """The pull-back is linear in its table, so its own pull-back is the push-forward."""
        with self._at(theta) as (logits, parameters):
            table = torch.zeros_like(logits, requires_grad=True)
            pulled = _gradient(logits, parameters, table, again=True)
            change = _gradient(pulled, [table], self._trainable_part(direction).flatten())
            return _array(change).reshape(logits.shape)

    def curvature(self, theta: Floats, table: Floats, direction: Floats) -> Floats:
        with self._at(theta) as (logits, parameters):
            pulled = _gradient(logits, parameters, torch.tensor(table), again=True)
            along = self._trainable_part(direction).flatten()
            return self._like(theta, _gradient(pulled, parameters, along))

    def nest(self, parts: dict[str, Floats]) -> dict[str, Floats]:
        return parts

    @cached_property
    def _working(self) -> tuple[Any, list[torch.Tensor]]:
        """A copy whose parameters may be overwritten, and those of them that are trainable."""
        with torch.enable_grad():  # Else a scripted module's copy has no trainable parameter.
            module = copy.deepcopy(self._module)
        return module, [each for each in module.parameters() if each.requires_grad]

    @cached_property
    def _batched(self) -> Any:
        """Batches have a copy to themselves, as a module may keep what it has computed."""
        return copy.deepcopy(self._module)

    @contextmanager
    def _at(
        self, theta: Floats, rows: slice = slice(None), differentiable: bool = True
    ) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
        """The logits at theta and the tensors that hold it, whatever the caller's gradient mode."""
        with _LOCK, torch.inference_mode(False), torch.set_grad_enabled(differentiable):
            values = self._trainable_part(theta)
            if theta.ndim == 1:
                module, parameters = self._working
                torch.nn.utils.vector_to_parameters(values, parameters)
                yield self._logits(module, rows), parameters
            else:
                yield torch.vmap(self._logits_given)(values.requires_grad_(), rows=rows), [values]

    def _logits_given(self, values: torch.Tensor, rows: slice) -> torch.Tensor:
        parts = values.split([math.prod(shape) for shape in self._free.values()])
        named = {
            name: part.view(self._free[name]) for name, part in zip(self._free, parts, strict=True)
        }
        return self._logits(partial(torch.func.functional_call, self._batched, named), rows)

    def _logits(self, module: Callable[[torch.Tensor], Any], rows: slice) -> torch.Tensor:
        with _DoublePrecision():
            # The inputs are copied, as a module may work on them in place.
            output = module(self._inputs[rows].clone())
        if isinstance(output, torch.distributions.Categorical):
            output = output.logits
        if not isinstance(output, torch.Tensor):
            raise PolicyError(
                f"The module returned a {type(output).__name__}. Give the part of it that returns "
                "the logits alone, or wrap it in a module that does."
            )
        return output.clamp_min(_TINY).log() if self.gives_probabilities else output

    def _trainable_part(self, vector: Floats) -> torch.Tensor:
        # PyTorch aligns its own copy, and a product's last bits may depend on alignment.
        return torch.tensor(vector.compress(self.trainable, axis=-1))

    def _like(self, theta: Floats, gradient: torch.Tensor) -> Floats:
        whole = np.zeros(theta.shape)
        whole[..., self.trainable] = _array(gradient).reshape(*theta.shape[:-1], -1)
        return whole

    def __getstate__(self) -> dict[str, object]:
        copies = "_working", "_batched"
        return {key: value for key, value in vars(self).items() if key not in copies}


class _DoublePrecision(TorchFunctionMode):
    """Modules often call `.float()`, or hold plain float32 tensors that `.double()` misses."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _CASTS:
            return args[0].double()
        options = {key: _widened(value) for key, value in (kwargs or {}).items()}
        return _widened(func(*map(_widened, args), **options))


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


def _gradient(
    output: torch.Tensor, leaves: list[torch.Tensor], weights: torch.Tensor, again: bool = False
) -> torch.Tensor:
    """The flat gradient of Σ weights · output. With `again`, it can itself be differentiated."""
    if not output.requires_grad:
        return torch.zeros_like(_flat(leaves))
    parts = torch.autograd.grad(output, leaves, weights, create_graph=again, materialize_grads=True)
    return _flat(parts)


def _flat(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().numpy()
