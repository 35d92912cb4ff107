"""What exact second moments would take, from counts of operations, and the refusal of too much.

The rates are rough, and the same on every machine, so a model is accepted or refused everywhere.
"""

import math

import numpy as np

from tabpg.errors import TooLargeError
from tabpg.estimators.sweeps import Sweeps

MAX_SECONDS = 60.0
MAX_BYTES = 4e9
# Seconds for: an entry of a NumPy pass, a multiply-add in a kernel, and one in a dense solve.
PASS, CARRY, DENSE = 2e-9, 3e-10, 5e-11
# How many passes go over a table with an entry per step and outcome, and how many tables are held.
TABLE_PASSES, TABLES = 40, 12
# The sparse products that one solve takes, where it iterates.
SOLVE_PRODUCTS = 60


def seconds(sweeps: Sweeps, returning: bool = True, products: bool = False) -> float:
    """For the variance; or, with `returning` false, for vectors that are needed in every state.

    `products` adds the work of a whole covariance. Where memory would run out, the answer is inf.
    """
    process, size = sweeps.process, sweeps.size
    mdp, steps, features = process.mdp, process.steps, process.rule.policy.features
    entries = steps * max(len(mdp.pairs), mdp.available.size)
    # A sparse score mixes the features of all the actions.
    scores = process.pi.size * (
        size
        if isinstance(features, np.ndarray)
        else min(
            size, mdp.n_actions * (1 if features is None else features.size / features.shape[0])
        )
    )
    if 8 * (TABLES * entries + 5 * scores + 4 * products * size**2) > MAX_BYTES:
        return math.inf
    total = PASS * (TABLE_PASSES * entries + 20 * scores)
    total += products * size * (10 * PASS * size + CARRY * scores)

    columns, passed = sweeps.work(returning)
    if not len(columns):
        return total
    fields = 3 if process.kappa else 1
    width = min(sweeps.width, len(columns))
    total += len(columns) / width * (5e-4 + 10 * PASS * len(mdp.pairs))
    if process.graph.cut:
        return float(
            total + (fields + (not returning)) * steps * passed.sum() * (CARRY + PASS / width)
        )
    solves = len(columns) / (mdp.n_actions if features is None and mdp.fully_observed else 1)
    states, links = mdp.n_states, process.chain.matrix.nnz
    solve = min(DENSE * states**2 + 2 * PASS * links, SOLVE_PRODUCTS * PASS * (links / 2 + states))
    reading = 0 if returning else PASS * len(columns) * len(mdp.pairs)
    return total + reading + (fields * solves + 4) * solve


def require_affordable(cost: float, what: str, sweeps: Sweeps) -> None:
    """Refuse work that `seconds` puts beyond the limits."""
    if cost <= MAX_SECONDS:
        return
    process = sweeps.process
    need = f"over {MAX_BYTES / 1e9:g} GB" if math.isinf(cost) else f"about {cost:,.0f} s"
    cut = f" over {process.steps:,} steps" if process.graph.cut else ""
    raise TooLargeError(
        f"The exact {what} of {sweeps.size:,} parameters on {process.mdp.n_states:,} states{cut} "
        f"would need {need}. Use a smaller model or fewer parameters, or use sample()."
    )
