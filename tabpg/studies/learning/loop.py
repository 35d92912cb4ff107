"""The training loop and the optimiser's step, which every model and estimator goes through.

A *judge* finds the truth, a *sampler* the batch's mean estimate, and a *geometry* applies the
Fisher matrix. Where a stage is `General`, or can't vouch for its answer, the loop returns so that
Python can do that stage, and is then called again.
"""

import math
from typing import Any, NamedTuple

from tabpg.arrays import Floats
from tabpg.jit import inner_kernel, kernel
from tabpg.studies.learning.actor import TableGeometry, table_divergence, table_natural
from tabpg.studies.learning.compiling import borrowed, by_class
from tabpg.studies.learning.linear_judge import (
    System,
    linear_divergence,
    linear_natural,
    linear_truth,
)
from tabpg.studies.learning.linear_samplers import (
    LinearLearner,
    LinearSampler,
    linear_estimate,
    linear_lesson,
)
from tabpg.studies.learning.optimizers import (
    ADAM,
    NATURAL,
    TRUST_REGION,
    Bounds,
    Optimizer,
    adam,
    move,
    rate_at,
)
from tabpg.studies.learning.state import (
    ESTIMATE_FOR,
    FINISHED,
    NEEDS_ESTIMATE,
    NEEDS_TRUTH,
    OVERFLOW,
    PAUSED,
    STEPS,
    TRUTH_FOR,
    UPDATES,
    Exact,
    Flat,
    General,
    Run,
    Truth,
    Turn,
)
from tabpg.studies.learning.table_judge import TableJudge, table_truth
from tabpg.studies.learning.table_learner import TableLearner, table_lesson
from tabpg.studies.learning.table_samplers import (
    GroupSampler,
    RuleSampler,
    group_estimate,
    rule_estimate,
)

# The work of one call, in steps: about 20 ms, so that Ctrl-C is prompt.
CALL_WORK = 2**22
MAX_BACKTRACKS = 60


class Course(NamedTuple):
    """What all runs have in common."""

    updates: int
    record_every: int
    batch: int
    epochs: int
    exact: bool  # Whether the true gradient is followed.
    informed: bool  # Whether every update needs the truth, and not only those that are recorded.
    truth_work: float
    update_work: float  # Besides its steps.
    optimizer: Optimizer
    bounds: Bounds


class Stages(NamedTuple):
    """One thread's stages, with their scratch space."""

    judge: Any
    sampler: Any
    geometry: Any
    truth: Truth
    direction: Floats
    spare: Floats  # (2, d)


@inner_kernel()
def _no_truth(judge: General, theta: Floats, truth: Truth, sloped: bool) -> bool:
    return False


@inner_kernel()
def _no_estimate(sampler: General, run: Run, turn: Turn, truth: Truth, out: Floats) -> int:
    return NEEDS_ESTIMATE


@inner_kernel()
def _true_gradient(sampler: Exact, run: Run, turn: Turn, truth: Truth, out: Floats) -> int:
    for j in range(len(out)):
        out[j] = truth.gradient[j]
    return 0


@inner_kernel()
def _flat_natural(
    geometry: Flat, theta: Floats, visits: Floats, damping: float, x: Floats
) -> float:
    return 1.0


@inner_kernel()
def _flat_divergence(geometry: Flat, theta: Floats, trial: Floats, visits: Floats) -> float:
    return 0.0


# Fill `truth`, or return False. Its gradient is needed only if `sloped`.
find_truth = by_class({General: _no_truth, TableJudge: table_truth, System: linear_truth})
# Fill `out` with the batch's mean estimate, and return the steps that it took.
estimate = by_class(
    {
        General: _no_estimate,
        Exact: _true_gradient,
        RuleSampler: rule_estimate,
        GroupSampler: group_estimate,
        TableLearner: table_lesson,
        LinearSampler: linear_estimate,
        LinearLearner: linear_lesson,
    }
)
# Overwrite x with (F + damping · I)⁻¹ x, and return Σ ρ.
make_natural = by_class({Flat: _flat_natural, TableGeometry: table_natural, System: linear_natural})
# Σ ρ KL(π at theta ‖ π at trial). It follows `make_natural` at the same theta.
divergence = by_class(
    {Flat: _flat_divergence, TableGeometry: table_divergence, System: linear_divergence}
)


@kernel(_nrt=False)
def advance(course: Course, stages: Stages, run: Run) -> int:
    """Take a run further, and return why it stopped."""
    sampler, run = borrowed(stages.sampler), borrowed(run)
    counts, truth, direction, work = run.counts, borrowed(stages.truth), stages.direction, 0.0
    while work < CALL_WORK:
        update = counts[UPDATES]
        recorded = update % course.record_every == 0 or update == course.updates
        if (recorded or course.informed) and counts[TRUTH_FOR] != update:
            if not find_truth(stages.judge, run.theta, truth, recorded or course.exact):
                return NEEDS_TRUTH
            counts[TRUTH_FOR] = update
            work += course.truth_work
        if recorded and counts[ESTIMATE_FOR] != update:
            _record(run, (update + course.record_every - 1) // course.record_every, truth)
        if update == course.updates:
            return FINISHED
        for epoch in range(course.epochs):
            turn = Turn(update * course.batch, course.batch, epoch)
            given = counts[ESTIMATE_FOR] == update
            steps = 0 if given else estimate(sampler, run, turn, truth, direction)
            if steps < 0:
                return steps
            counts[STEPS] += steps
            work += steps + course.update_work
            for j in range(len(truth.bonus)):
                direction[j] += truth.bonus[j]
            if course.optimizer.kind == ADAM:
                adam(course.optimizer, update * course.epochs + epoch + 1, run.momenta, direction)
            if not _step(
                course, stages.geometry, update, run.theta, direction, truth, stages.spare
            ):
                return OVERFLOW
        counts[UPDATES] += 1
    return PAUSED


@inner_kernel()
def _record(run: Run, record: int, truth: Truth) -> None:
    peak = squares = 0.0
    for value in truth.gradient:
        peak = max(peak, abs(value))
    for value in truth.gradient:  # Scaled, as a plateau's gradient may underflow when squared.
        squares += (value / (peak or 1.0)) ** 2
    run.J[record], run.gradient_norm[record] = truth.J[0], peak * math.sqrt(squares)
    run.steps[record] = run.counts[STEPS]
    for j in range(len(run.theta) if len(run.thetas) else 0):
        run.thetas[record, j] = run.theta[j]


@inner_kernel()
def _step(
    course: Course,
    geometry: Any,
    update: int,
    theta: Floats,
    direction: Floats,
    truth: Truth,
    spare: Floats,
) -> bool:
    """Move theta along `direction`, or leave it as it is and return False if that overflows."""
    optimizer, trial, plain = course.optimizer, spare[0], spare[1]
    size = rate = rate_at(optimizer, update)
    limit = 0.0
    if optimizer.kind >= NATURAL:
        for j in range(len(theta)):
            plain[j] = direction[j]
        limit = rate * make_natural(geometry, theta, truth.visits, optimizer.damping, direction)
    if optimizer.kind == TRUST_REGION:
        curvature = 0.0
        for j in range(len(theta)):
            curvature += plain[j] * direction[j]
        size = math.sqrt(2 * limit) / math.sqrt(curvature) if curvature > 0 else 0.0
    for _ in range(MAX_BACKTRACKS):
        if not move(course.bounds, theta, size, direction, trial):
            return False
        moved = 0.0
        if optimizer.kind == TRUST_REGION:
            moved = divergence(geometry, theta, trial, truth.visits)
        if moved <= limit:
            for j in range(len(theta)):
                theta[j] = trial[j]
            break
        size *= 0.99 * math.sqrt(limit / moved) if moved < 100 * limit else 0.1
    return True
