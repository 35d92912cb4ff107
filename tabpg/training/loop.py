"""The loop over updates, which every model, policy, estimator and optimiser goes through."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from threading import Event
from typing import Any

import numpy as np

from tabpg.arrays import Floats, frozen, keep_freed_memory
from tabpg.errors import TabpgError
from tabpg.exact_moments import figures
from tabpg.jit import kernel
from tabpg.sampling.stages.random import seed_key
from tabpg.threads import map_in_order
from tabpg.training.gradients import OneRun, Update
from tabpg.training.iterates import Iterates
from tabpg.training.optimizers import State
from tabpg.training.records import Records
from tabpg.training.result import Divergence
from tabpg.training.tabular.tables import TabularIterates
from tabpg.verbs.estimates import moments

REPORT_SECONDS = 0.1
OVERFLOW = "The next step overflows, or is not a number."


class RunBlock:
    """Some runs, which take each update together.

    A run that diverges keeps its row, at the first policy, so that no array changes its shape.
    """

    def __init__(self, records: Records, runs: range) -> None:
        self.records, self.runs = records, runs
        self.config = config = records.config
        self.rows = slice(runs.start, runs.stop)
        self.keys = np.array([seed_key(config.seed + run) for run in runs])
        self.alive, self.steps = np.ones(len(runs), bool), np.zeros(len(runs), np.int64)
        self.n_alive, self.n_records = len(runs), 0
        self.records_reached: dict[int, int] = {}  # By each run that has diverged.
        self.policies = config.start.at(np.repeat(config.start.thetas, len(runs), axis=0))
        self.critic = config.new_critic(len(runs)) if config.new_critic else None
        self.states = [copy.deepcopy(config.state) for _ in runs if config.state is not None]

    def train(self) -> Iterator[None]:
        """It pauses after each update."""
        config = self.config
        state = config.optimizer.init(self.policies.thetas.copy())
        recent: deque[Iterates] = deque(maxlen=min(config.method.lag, config.updates) + 1)
        for index in range(config.updates + 1):
            is_recorded = index % config.record_every == 0 or index == config.updates
            gradients = self.policies.objective().gradient if is_recorded else None
            if failures := self.policies.unsolved():
                self._retire(index, failures)
                self.policies = self._at(self.policies.thetas)
            recent.append(self.policies)
            update = Update(
                index, self.keys, self.alive, self.policies, recent[0], self.critic, self.states
            )
            if gradients is not None:
                self._record(update, gradients)
            if index == config.updates or not self.n_alive:
                break
            state = self._update(update, state)
            yield
        self._finish()

    def _update(self, update: Update[Any], state: State) -> State:
        config, index = self.config, update.index
        estimate = config.source.estimate(update)
        np.add(self.steps, estimate.steps, out=self.steps, where=self.alive)
        self._retire(index, estimate.failures)
        rate, entropy, barrier = [schedule.item(index) for schedule in config.schedules]
        rate /= (1 + index / config.optimizer.delay) ** config.optimizer.decay
        for find_gradients in estimate.gradients:
            policies = self.policies
            gradients = find_gradients(policies)
            if entropy:
                bonus = policies.objective(entropy).gradient - policies.objective().gradient
                gradients = gradients + bonus
            if barrier:
                assert isinstance(policies, TabularIterates)
                gradients = gradients + barrier * policies.barrier_gradient()
            steps, state = config.optimizer.update(gradients, state, rate, policies)
            self._retire(index, policies.unsolved())
            moved = self._at(policies.project(policies.thetas + steps))
            if invalid := moved.invalid():
                self._retire(index, dict.fromkeys(invalid, OVERFLOW))
                moved = self._at(moved.thetas)
            self.policies = moved
        return state

    def _at(self, thetas: Floats) -> Iterates:
        if self.n_alive < len(thetas):
            thetas = np.where(self.alive[:, None], thetas, self.config.start.thetas)
        return self.policies.at(thetas)

    def _retire(self, index: int, failures: dict[int, str]) -> None:
        for row, reason in failures.items():
            if self.alive[row]:
                run = self.runs[row]
                self.alive[row] = False
                self.n_alive -= 1
                self.records_reached[run] = self.n_records
                self._keep(row)
                self.records.divergences.append(Divergence(self.config.seed + run, index, reason))

    def _keep(self, row: int) -> None:
        """Store where a run ended."""
        self.records.theta[self.runs[row]] = self.policies.thetas[row]
        if self.critic:
            self.records.critics[self.runs[row]] = self.critic.shown[row]
        if self.states:
            self.records.states[self.runs[row]] = self.states[row]

    def _record(self, update: Update[Any], gradients: Floats) -> None:
        records, policies = self.records, update.policies
        column = self.rows, self.n_records
        self.n_records += 1
        records.steps[column] = self.steps
        records.J[column] = policies.J
        records.gradient_norm[column] = _norms(frozen(gradients))
        if records.regularised_J is not None:
            entropy = float(self.config.schedules.entropy[update.index])
            records.regularised_J[column] = policies.objective(entropy).value
        if records.thetas is not None:
            records.thetas[column] = policies.thetas
        if records.moments is not None:
            records.moments[column] = _moments(self.config.moments_of, update)

    def _finish(self) -> None:
        for row in np.flatnonzero(self.alive).tolist():
            self._keep(row)
        for run, reached in self.records_reached.items():
            self.records.cut_off(run, reached, self.steps[run - self.runs.start])


def train_blocks(
    records: Records,
    blocks: list[range],
    threads: int,
    report: Callable[[float], object],
) -> None:
    """Threads work in short rounds, between which `report` gets the finished share."""
    config = records.config
    waiting, done = iter(blocks), dict.fromkeys(blocks, 0)

    def work() -> Iterator[None]:
        for runs in waiting:
            for _ in RunBlock(records, runs).train():
                done[runs] += 1
                yield
            done[runs] = config.updates

    @np.errstate(all="ignore")  # A run that overflows is reported as diverged.
    def has_more(worker: Iterator[None], stop: Event) -> bool:
        deadline = time.monotonic() + REPORT_SECONDS
        return any(stop.is_set() or time.monotonic() > deadline for _ in worker)

    keep_freed_memory()
    workers = [work() for _ in range(threads)]
    while workers:
        unfinished = list(map_in_order(has_more, workers, len(workers)))
        workers = [worker for worker, more in zip(workers, unfinished, strict=True) if more]
        report(sum(done.values()) / max(len(blocks) * config.updates, 1))


@kernel
def _norms(gradients: Floats) -> Floats:
    norms = np.empty(len(gradients))
    for run in range(len(gradients)):
        total = 0.0
        for j in range(gradients.shape[1]):
            total += gradients[run, j] * gradients[run, j]
        norm = math.sqrt(total)
        if norm < 1e-140 or norm == math.inf:  # On a plateau the squares underflow.
            norm = 0.0
            for j in range(gradients.shape[1]):
                norm = math.hypot(norm, gradients[run, j])
        norms[run] = norm
    return norms


def _moments(one: OneRun | None, update: Update[Any]) -> Floats:
    """(runs, 2): the norm of the bias and the total variance, or nan where they are unknown."""
    if one is None:
        return np.zeros((len(update.keys), 2))
    table = np.full((len(update.keys), 2), np.nan)
    runs = np.flatnonzero(update.alive).tolist()
    if update.index == 0:
        runs = runs[:1]  # Every run starts from the same policy.
    for run in runs:
        try:
            problem, estimator = one.at(update, run)
            found = moments(problem.mdp, problem.policy, estimator)
            if found.biased is not None:
                table[run, 0] = figures.norm(found.bias) if found.biased else 0.0
            table[run, 1] = found.total_variance
        except TabpgError as reason:
            if one.is_users_fault(reason):
                raise
    if update.index == 0:
        table[:] = table[0]
    return table
