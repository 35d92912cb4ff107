"""How much work and memory one call may take.

The fixed limits are the same on every machine, and are set above real use. Work is also refused,
before it allocates, if it would not fit in the memory that this process can still get.
Only work that can be far larger than its input asks first, and its need is an estimate. Any other
allocation that fails becomes the same error, in `within_memory`.
A constant that only chooses between two methods stays beside them.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from tabpg.errors import TooLargeError

Arguments = ParamSpec("Arguments")
Found = TypeVar("Found")

MAX_ENTRIES = 250_000_000  # of an array that `require_room` is asked about, by default

# Files
MAX_TEXT_BYTES = 250_000_000  # a text file of any format
MAX_ARRAY_BYTES = 8_000_000_000  # the arrays of an npy or npz file, once unpacked
MAX_TOML_CHARACTERS = 50_000_000  # a TOML model, read or written
MAX_KEY_PARTS = 16  # of a dotted key, whose square is what tomllib takes to read it
MAX_TOML_COUNT = 10_000_000  # a count is short to write, and takes memory by its value
MAX_SIGNALS = 1_000_000  # entries of `signals`, once its wildcards are expanded

# Models
MAX_PAIRS = 100_000_000  # states times actions
MAX_OUTCOMES = 200_000_000  # of all states and actions together
MAX_NAMED_STATES = 2_000_000  # of a model that is expanded from a shorter description
MAX_EXPANDED_OUTCOMES = 20_000_000  # of such a model
MAX_MEMORY = 32  # how far back a model with memory looks
MAX_TOKENS = 256  # the `max_length` of a token tree

# Linear-quadratic models
MAX_LQ_DIMENSION = 1000  # the side of any matrix
MAX_LQ_HORIZON = 100_000  # also the latest cut that has an exact mean
MAX_LQ_TABLE_ENTRIES = 50_000_000  # the matrices of all steps together
MAX_LQ_EPISODE_ENTRIES = 30_000_000  # the numbers that one sampled episode holds
MAX_LQ_CURVATURE_SIZE = 5000  # parameters of a Hessian or a Fisher matrix
MAX_LQ_CRITIC_DIMENSION = 40  # a learned critic's fit is cubic in the pairs of dimensions

# Exact values and moments
MAX_HORIZON_WORK = 100_000_000_000  # operations of a recursion over steps
MAX_SIGNED_STATES = 20_000  # for a recursion with a negative decay or discount
MAX_STEP_TABLE_ENTRIES = 200_000_000  # steps times pairs, or steps times outcomes
MAX_VARIANCE_SECONDS = 60.0  # as estimated from the model's size, and never timed
MAX_VARIANCE_BYTES = 4e9  # likewise
MAX_PERTURBATION_WORK = 4e9  # operations of an exact mean: several seconds' worth

# Enumeration
MAX_ENUMERATED_EPISODES = 200_000  # also the batches of a user's estimator
MAX_ENUMERATED_STEPS = 5_000_000  # of those episodes or batches together
MAX_MULTISETS = 1_000_000  # kinds of group
MAX_MEMBERS = 10_000_000  # of those groups together
MAX_ENUMERATED_ENTRIES = 50_000_000  # of an array that is made from the enumeration
MAX_SEPARATE_CALLS = 20_000  # of a user's function that takes one batch at a time

# Estimators
MAX_GROUP = 1_000_000  # episodes in a group
MAX_CORNER_PARAMETERS = 4096  # of response-surface, whose design is a Hadamard matrix
MAX_FIT_ENTRIES = 2**25  # equations times parameters, in one estimate's regression
MAX_FIT_WORK = 2**34  # operations of that regression

# Sampling and training
MAX_TOTAL_STEPS = 1e14  # of one call to `sample` or `train`
MAX_MEAN_STEPS = 30_000_000  # expected in an episode, or in a whole `rollout`
MAX_WALKED_STEPS = 2**29  # that the walker holds at once
MAX_REGRESSION_STEPS = 20_000_000  # expected in the batch of one regression
MAX_BATCH_CELLS = 200_000_000  # of one array of a `Batch`, with its padding
MAX_STEPS_HELD = 2**25  # of a run's batch; a larger one goes in pieces where it can
MAX_FISHER_SIZE = 2000  # parameters of a natural gradient, unless theta is a table

# Sweeps
MAX_SWEEP_CELLS = 200_000  # and so the values of any one of its axes

# Asking the system takes longer than work smaller than this does.
_ALWAYS_FITS = 2**26


def require_room(
    entries: int, what: str, remedy: str, copies: int = 2, most: int | None = None
) -> None:
    """Refuse an array that is too large, or that would not fit with the `copies` made of it."""
    most = MAX_ENTRIES if most is None else most
    if entries > most:
        raise TooLargeError(
            f"{what} would take {8e-9 * entries:,.1f} GB, and the limit is "
            f"{8e-9 * most:g} GB. {remedy}"
        )
    require_memory(copies * 8 * entries, what, remedy)


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse work whose arrays would take `size` bytes, if so many are not to be had."""
    if size > _ALWAYS_FITS and size > (free := free_memory()):
        raise TooLargeError(
            f"{what} would take about {size / 1e9:,.1f} GB, and only {free / 1e9:,.1f} GB of "
            f"memory is free. {remedy}"
        )


def within_memory(function: Callable[Arguments, Found]) -> Callable[Arguments, Found]:
    """`function`, with a `TooLargeError` in place of any `MemoryError`.

    Callers can then leave a part out, as `compare` does an exact variance, and go on.
    """

    @wraps(function)
    def guarded(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Found:
        try:
            return function(*arguments, **keywords)
        except MemoryError as cause:
            raise out_of_memory() from cause

    return guarded


def out_of_memory() -> TooLargeError:
    return TooLargeError(
        "There is not enough free memory for this. Use a smaller model or horizon, or fewer "
        "threads."
    )


def free_memory() -> float:
    """The bytes that the machine has free, or fewer if the process's address space is capped."""
    import psutil

    process, allowed = psutil.Process(), math.inf
    if hasattr(psutil, "RLIMIT_AS"):
        cap = process.rlimit(psutil.RLIMIT_AS)[0]
        if cap != psutil.RLIM_INFINITY:
            allowed = max(cap - process.memory_info().vms, 0)
    return float(min(psutil.virtual_memory().available, allowed))
