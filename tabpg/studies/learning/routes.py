"""Which stages train which estimator, on which model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tabpg.sampling.routing import job_for
from tabpg.studies.learning.general import Task
from tabpg.studies.learning.loop import Stages
from tabpg.studies.learning.methods import TrueGradient
from tabpg.studies.learning.optimizers import Optimizer
from tabpg.studies.learning.state import Exact, Flat, General, Truth


@dataclass(frozen=True)
class Route:
    stages: Callable[[], Stages]
    informed: bool
    threaded: bool
    steps: float
    truth_work: float = 0.0
    update_work: float = 0.0
    step_limit: int = 10**5
    critic_size: int = 0
    critic_shape: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()


def route_for(task: Task, optimizer: Optimizer) -> Route:
    size, exact = task.start.policy.size, isinstance(task.method, TrueGradient)
    steps = 0 if exact or task.expected else job_for(task.start, task.method, False).steps

    def stages() -> Stages:
        none = np.zeros((0, 0))
        truth = Truth(np.zeros(1), np.zeros(size), np.zeros(size * bool(task.entropy)), none, none)
        sampler = Exact() if exact else General()
        return Stages(General(), sampler, Flat(), truth, np.zeros(size), np.zeros((2, size)))

    return Route(stages, exact or bool(task.entropy), False, steps)
