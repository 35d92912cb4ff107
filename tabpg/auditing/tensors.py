"""Reading PyTorch's tensors, and walking the graph behind them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from tabpg.arrays import Floats

Node = Any  # A node of PyTorch's autograd graph has no public type.


def numbers(tensor: torch.Tensor) -> Floats:
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()


def ancestors(start: Node, stop: Callable[[Node], bool] = lambda node: False) -> Iterator[Node]:
    """Each node that a gradient reaches from `start`, without passing beyond a `stop`."""
    seen, stack = {start, None}, [start] if start is not None else []
    while stack:
        node = stack.pop()
        yield node
        if not stop(node):
            following = {parent for parent, _ in node.next_functions} - seen
            seen |= following
            stack += following
