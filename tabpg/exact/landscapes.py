"""J and its gradient over a stack of parameters."""

from dataclasses import dataclass
from threading import Event

import numpy as np
from numpy.typing import ArrayLike

from tabpg.arrays import Floats, floats, frozen
from tabpg.display import Plottable, Result, Summary
from tabpg.errors import PolicyError, TabpgError
from tabpg.exact.finite import WORK_PER_CALL
from tabpg.exact.stacked import evaluate_stack, work_per_policy
from tabpg.limits import require_memory
from tabpg.linalg.solve import ALWAYS_DENSE
from tabpg.models.lq import LQ
from tabpg.models.mdp import MDP
from tabpg.policies.bound import BoundPolicy
from tabpg.threads import map_in_order, thread_count

# Fewer operations than this are not worth a thread.
LEAST_SHARE = 3_000_000
ENTRIES_PER_CALL = 2**15


@dataclass(frozen=True, eq=False, repr=False)
class Landscape(Result, Plottable):
    """`gradient` is shaped like `thetas`, and J like their leading axes, with nan for no J."""

    mdp: MDP | LQ
    thetas: Floats
    J: Floats
    gradient: Floats
    entropy: float = 0.0
    """The weight of the entropy bonus that J and the gradient include."""

    json_keys = ("objective", "thetas", "J", "gradient")

    def summary(self) -> Summary:
        missing = int(np.isnan(self.J).sum())
        rows = []
        for label, pick in (("highest", np.nanargmax), ("lowest", np.nanargmin)):
            if missing < self.J.size:
                place = np.unravel_index(pick(self.J), self.J.shape)
                norm = np.linalg.norm(self.gradient[place])
                rows.append((label, str(list(map(int, place))), self.J[place], norm))
        bonus = f", with an entropy bonus of {self.entropy:g}" if self.entropy else ""
        return Summary(
            f"{self.mdp.title}{bonus}: J at {self.J.size:,} points",
            ("point", "index", "J", "gradient norm"),
            rows,
            [f"J is nan at {missing:,} points. For the reason, solve one."] if missing else [],
        )


def landscape_tabular(policy: BoundPolicy, thetas: ArrayLike, entropy: float = 0.0) -> Landscape:
    thetas = floats(thetas, "thetas", PolicyError)
    leading = thetas.shape[: thetas.ndim - len(policy.shape)]
    if thetas.shape != (*leading, *policy.shape):
        raise PolicyError(
            f"thetas has shape {thetas.shape}; it must end in theta's shape, {policy.shape}."
        )
    points = thetas.reshape(-1, *policy.shape)
    require_memory(points.nbytes, "The gradients", "Use fewer thetas at a time.")
    J, gradient = np.empty(len(points)), np.empty(points.shape)

    def fill(part: slice, _: Event) -> TabpgError | None:
        stack = policy.stack(points[part])
        if not stack.valid.all():
            policy.at(stack.thetas[stack.valid.argmin()])  # This raises, with the reason.
        found = evaluate_stack(stack, entropy)
        for error in found.failures.values():
            if isinstance(error, PolicyError):
                raise error
        J[part], gradient[part] = found.J, stack.pull_back(found.dJ_dpi)
        return next(iter(found.failures.values()), None)

    parts, threads = _shares(policy, len(points))
    failures = [failure for failure in map_in_order(fill, parts, threads) if failure]
    if failures and np.isnan(J).all():
        raise failures[0]
    J, gradient = frozen(J.reshape(leading)), frozen(gradient.reshape(thetas.shape))
    return Landscape(policy.mdp, thetas, J, gradient, entropy)


def _shares(policy: BoundPolicy, count: int) -> tuple[list[slice], int]:
    """Runs of points that are short enough for the cache and for Ctrl-C, and the threads to use."""
    mdp, each = policy.mdp, work_per_policy(policy.mdp)
    # A larger model is solved point by point, and those solves have threads of their own.
    threaded = policy.source.is_thread_safe and (mdp.horizon or mdp.n_states <= ALWAYS_DENSE)
    threads = max(min(thread_count(), count * each // LEAST_SHARE), 1) if threaded else 1
    entries = max(policy.time_steps * mdp.available.size, policy.size)
    length = max(min(-(-count // threads), WORK_PER_CALL // each, ENTRIES_PER_CALL // entries), 1)
    return [slice(begin, begin + length) for begin in range(0, count, length)], threads
