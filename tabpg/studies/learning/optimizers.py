"""The optimisers as specs, and the parts of a step that know nothing of the model."""

import math
from typing import Any, NamedTuple

import numpy as np

from tabpg.arrays import Flags, Floats
from tabpg.errors import TabpgError
from tabpg.estimators.specs import spec_name, spec_options
from tabpg.jit import inner_kernel
from tabpg.studies.learning.methods import amount

PLAIN, ADAM, NATURAL, TRUST_REGION = range(4)
# Each optimiser's kind, and the options that it has besides the schedule's.
_OPTIMIZERS = {
    "sgd": (PLAIN, ()),
    "robbins-monro": (PLAIN, ()),
    "adam": (ADAM, ("beta1", "beta2", "epsilon")),
    "natural": (NATURAL, ("damping",)),
    "trust-region": (TRUST_REGION, ("damping",)),
}


class Optimizer(NamedTuple):
    """Update k, counted from 0, has the rate `rate` / (1 + k / delay) ** decay."""

    kind: int
    rate: float
    decay: float = 0.0
    delay: float = 100.0
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    damping: float = 1e-3


class Bounds(NamedTuple):
    """Where theta must stay: its rows on the simplex, or its last `stds` entries above `floor`."""

    offered: Flags  # (observations, A) for `Direct`, and otherwise empty.
    stds: int
    floor: float


def as_optimizer(spec: Any, rate: Any) -> tuple[Optimizer, str]:
    """The optimiser, and its spec in one standard form."""
    if not isinstance(spec, str):
        raise TabpgError(f"optimizer is a {type(spec).__name__}. Give a spec, such as 'adam'.")
    name = spec_name(spec, _OPTIMIZERS, "optimizer")
    kind, own = _OPTIMIZERS[name]
    given = spec_options(spec, (*own, "decay", "delay"))
    options = {key: amount(given[key], key) for key in sorted(given)}
    defaults = {"decay": 1.0} if name == "robbins-monro" else {}
    optimizer = Optimizer(kind, amount(rate, "rate"), **defaults | options)
    for key, valid, needed in [
        ("decay", not defaults or 0.5 < optimizer.decay <= 1, "above 0.5 and at most 1"),
        ("delay", optimizer.delay > 0, "above 0"),
        ("delay", optimizer.decay or "delay" not in given, "given together with a decay"),
        ("beta1", optimizer.beta1 < 1, "below 1"),
        ("beta2", optimizer.beta2 < 1, "below 1"),
        ("epsilon", optimizer.epsilon > 0, "above 0"),
    ]:
        if not valid:
            raise TabpgError(f"{name}'s {key} is {options[key]:g}; it must be {needed}.")
    text = ",".join(f"{key}={value:.12g}" for key, value in options.items())
    return optimizer, f"{name}:{text}" if text else name


@inner_kernel()
def rate_at(optimizer: Optimizer, update: int) -> float:
    if not optimizer.decay:
        return optimizer.rate
    return optimizer.rate / (1 + update / optimizer.delay) ** optimizer.decay


@inner_kernel()
def adam(optimizer: Optimizer, count: int, momenta: Floats, direction: Floats) -> None:
    """Replace the gradient of step number `count`, from 1, by Kingma and Ba's direction."""
    beta1, beta2 = optimizer.beta1, optimizer.beta2
    first, second = 1 - beta1 ** float(count), 1 - beta2 ** float(count)
    for j in range(len(direction)):
        momenta[0, j] = beta1 * momenta[0, j] + (1 - beta1) * direction[j]
        momenta[1, j] = beta2 * momenta[1, j] + (1 - beta2) * direction[j] ** 2
        size = math.sqrt(momenta[1, j] / second) + optimizer.epsilon
        direction[j] = momenta[0, j] / first / size + 0 * size  # An overflow must show.


@inner_kernel()
def move(bounds: Bounds, theta: Floats, size: float, direction: Floats, out: Floats) -> bool:
    """The point within bounds that is nearest to theta + size · direction. False on overflow."""
    check = 0.0
    for j in range(len(theta)):
        out[j] = theta[j] + size * direction[j]
        check += 0 * out[j]
    if check != 0:
        return False
    for j in range(len(theta) - bounds.stds, len(theta)):
        out[j] = max(out[j], bounds.floor)
    observations, width = bounds.offered.shape
    for row in range(len(theta) // width if observations else 0):
        _onto_simplex(out[row * width :], bounds.offered[row % observations], bounds.floor)
    return True


@inner_kernel()
def _onto_simplex(row: Floats, offered: Flags, floor: float) -> None:
    """Lower the offered entries by one amount, to no less than `floor`, so that they sum to 1.

    After Michelot (1986): the amount that suits the entries still above it only ever grows.
    """
    peak, spare = -np.inf, 1.0
    for a in range(len(offered)):
        if offered[a]:
            peak, spare = max(peak, row[a]), spare - floor
    level = -np.inf
    for _ in range(len(offered)):
        total, count = 0.0, 0
        for a in range(len(offered)):
            if offered[a] and row[a] - peak > level:  # From the peak, as a step may be huge.
                total, count = total + (row[a] - peak), count + 1
        if not count or (total - spare) / count <= level:
            break
        level = (total - spare) / count
    for a in range(len(offered)):
        if offered[a]:
            row[a] = floor + max(row[a] - peak - level, 0.0)
