"""What is written down as runs go on, and how it becomes a `Training`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tabpg.arrays import Floats, frozen
from tabpg.errors import TabpgError
from tabpg.estimators.problem import Problem
from tabpg.models.lq import LQ
from tabpg.models.mdp import MDP
from tabpg.training.config import TrainConfig
from tabpg.training.result import Divergence, Training
from tabpg.verbs.truth import optimal


class Records:
    """A row for each run. Runs without noise are all alike, so one then stands for every seed."""

    def __init__(self, config: TrainConfig, seeds: int) -> None:
        self.config, self.seeds = config, seeds
        self.runs = runs = 1 if config.method.noiseless else seeds
        self.updates = np.append(np.arange(0, config.updates, config.record_every), config.updates)
        shape, size = (runs, len(self.updates)), config.start.thetas.size
        self.theta, self.steps = np.empty((runs, size)), np.zeros(shape, np.int64)
        self.J, self.gradient_norm = np.full(shape, np.nan), np.full(shape, np.nan)
        self.regularised_J = np.full(shape, np.nan) if config.schedules.entropy.any() else None
        self.thetas = np.full((*shape, size), np.nan) if config.keeps_thetas else None
        self.moments = np.full((*shape, 2), np.nan) if config.keeps_moments else None
        self.critics: dict[int, Floats] = {}
        self.states: list[object] = [None] * runs
        self.divergences: list[Divergence] = []

    def cut_off(self, run: int, reached: int, steps: int) -> None:
        """A run that diverged has only its first `reached` records, and took no further steps."""
        self.steps[run, reached:] = steps
        for table in (self.J, self.gradient_norm, self.regularised_J, self.thetas, self.moments):
            if table is not None:
                table[run, reached:] = np.nan

    def training(self, optimizer: str, notes: list[str]) -> Training:
        config, method = self.config, self.config.method
        mdp, policy, schedules = method.start.mdp, method.start.policy, config.schedules
        optimum, measured = _optimum(method.start)
        extras: dict[str, Any] = {}
        if self.moments is not None:
            extras["bias"] = self._per_seed(self.moments[..., 0])
            extras["variance"] = self._per_seed(self.moments[..., 1])
        if self.thetas is not None:
            extras["thetas"] = self._per_seed(self.thetas.reshape(*self.J.shape, *policy.shape))
        if self.critics:
            extras["critic"] = frozen([self.critics[run] for run in range(self.runs)])
        if self.regularised_J is not None:
            entropies, places = np.unique(schedules.entropy[self.updates], return_inverse=True)
            best = np.array([_regularised_optimum(mdp, float(each)) for each in entropies])
            extras["regularised_J"] = self._per_seed(self.regularised_J)
            extras["regularised_gap"] = self._per_seed(best[places] - self.regularised_J)
        if method.stateful:
            extras["states"] = tuple(self.states)
        return Training(
            mdp=mdp,
            policy=policy.source,
            name=method.name,
            optimizer=optimizer,
            rate=float(schedules.rate[0]),
            batch=method.batch,
            entropy=float(schedules.entropy[0]),
            barrier=float(schedules.barrier[0]),
            lag=method.lag,
            seed=config.seed,
            updates=frozen(self.updates, np.int64),
            theta=self._per_seed(self.theta.reshape(self.runs, *policy.shape)),
            J=self._per_seed(self.J),
            gradient_norm=self._per_seed(self.gradient_norm),
            steps=self._per_seed(self.steps),
            optimum=optimum,
            divergences=self._divergences(),
            notes=(*getattr(policy, "notes", ()), *notes, measured, *self._remarks()),
            **extras,
        )

    def _per_seed(self, table: NDArray[Any]) -> NDArray[Any]:
        return frozen(np.broadcast_to(table, (self.seeds, *table.shape[1:])), table.dtype)

    def _divergences(self) -> tuple[Divergence, ...]:
        if self.runs == self.seeds or not self.divergences:
            return tuple(sorted(self.divergences, key=lambda each: each.seed))
        (one,) = self.divergences
        return tuple(Divergence(one.seed + i, one.update, one.reason) for i in range(self.seeds))

    def _remarks(self) -> list[str]:
        method, schedules = self.config.method, self.config.schedules
        notes = list(self.config.source.notes)
        if method.noiseless:
            notes.append("Nothing is sampled, so all seeds are alike and take no steps.")
        if schedules.entropy.any():
            notes.append(
                f"Steps include an entropy bonus of {schedules.entropy[0]:g}. Of the records, only "
                "the regularised ones do."
            )
        if schedules.barrier.any():
            notes.append(
                f"Steps include a log-barrier of {schedules.barrier[0]:g}. No record does."
            )
        for what, numbers in schedules._asdict().items():
            if numbers.min() < numbers.max():
                first, last = numbers[0], numbers[-1]
                notes.append(f"The {what} follows a schedule, from {first:g} to {last:g}.")
        if method.lag:
            notes.append(f"Episodes are drawn from an older policy, with a lag of {method.lag:,}.")
        if self.moments is not None and np.isnan(self.moments[0, 0, 1]):
            notes.append("The estimator has no exact variance here, so that is nan.")
        return notes


def _optimum(start: Problem[Any, Any]) -> tuple[float, str]:
    """The J from which the gap is measured, and a sentence that says what it is."""
    mdp, policy = start.mdp, start.policy
    try:
        best = float(optimal(mdp).J)
    except TabpgError as reason:
        return math.nan, f"The gap is unknown, as the optimum was not found: {reason}"
    tabular, limits = isinstance(mdp, MDP), []
    if tabular and not mdp.fully_observed:
        limits.append("sees only observations")
    if not policy.source.is_table if tabular else policy.source.features is not None:
        limits.append("is bound to its features")
    if (mdp.horizon or 1) > policy.time_steps:
        limits.append("does not see the step")
    note = f"The gap is measured from {best:.8g}, the best J of any policy that sees the state."
    if limits:
        note += f" This one {' and '.join(limits)}, so its gap may never reach 0."
    return best, note


def _regularised_optimum(mdp: MDP | LQ, entropy: float) -> float:
    """The best J with this bonus, or nan if it can't be found."""
    try:
        if isinstance(mdp, LQ):
            return optimal(mdp).regularised_J(entropy)
        return optimal(mdp, entropy=entropy).J
    except TabpgError:
        return math.nan
