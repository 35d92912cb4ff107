"""The cells of a sweep: what each one is, how it is told from any other, and how it is run."""

import dataclasses
import hashlib
import inspect
import itertools
import math
import platform
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import scipy
import scipy.sparse as sp

import tabpg
from tabpg.arrays import whole
from tabpg.display import builtin
from tabpg.errors import TabpgError, TooLargeError, suggest
from tabpg.estimators.base import Estimator
from tabpg.estimators.custom import Custom
from tabpg.estimators.specs import alternatives, as_estimator
from tabpg.lazy import cached_property
from tabpg.studies.learning.methods import as_method

FORMAT = 1
MAX_CELLS = 200_000
JOBS = ("compare", "train")
MODEL_SETTINGS = ("gamma", "horizon", "average", "start", "memory")
_NOT_SETTINGS = ("mdp", "policy", "estimator", "estimators", "seed", "seeds", "threads", "progress")
_CURVES = ("steps", "J", "gap", "gradient_norm")

Record = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Case:
    """A model, a policy and an estimator. `overrides` are the settings that made the model."""

    label: str
    mdp: Any
    overrides: Mapping[str, Any]
    policy: Any
    estimator: Estimator

    @cached_property
    def identity(self) -> str:
        content = [self.mdp.fingerprint, _content(self.policy), _content(self.estimator)]
        if isinstance(self.estimator, Custom):
            # Source code doesn't show what a function reads, so its answers are hashed too.
            try:
                content.append(
                    _content(tabpg.sample(self.mdp, self.policy, self.estimator, 64).mean)
                )
            except Exception as error:
                content.append(repr(error))
        return _hash(content)


@dataclass(frozen=True, eq=False)
class Cell:
    """One call of `compare` or `train`, for one seed."""

    job: str
    case: Case
    settings: Mapping[str, Any]
    seed: int

    @cached_property
    def key(self) -> str:
        """A hash of everything that affects the cell's results, and of nothing else."""
        settings = sorted((key, _content(value)) for key, value in self.settings.items())
        return _hash([FORMAT, tabpg.__version__, self.job, self.case.identity, settings, self.seed])

    def describe(self) -> Record:
        case = self.case
        model = {"model": case.label, "objective": case.mdp.objective}
        model |= {"gamma": case.mdp.gamma, "horizon": case.mdp.horizon, **case.overrides}
        rest = {"estimator": str(case.estimator), **self.settings, "seed": self.seed}
        return {key: _scalar(value) for key, value in ({"job": self.job} | model | rest).items()}


def setting_names(job: str) -> list[str]:
    """The keywords that a grid can vary."""
    if job not in JOBS:
        raise TabpgError(f"job is {job!r}. {suggest(str(job), JOBS)}")
    own = inspect.signature(getattr(tabpg, job)).parameters
    return [*MODEL_SETTINGS, *(name for name in own if name not in _NOT_SETTINGS)]


def make_cells(
    job: str,
    models: Any,
    policy: Any,
    estimators: Any,
    seeds: Any,
    first: int,
    grid: Mapping[str, Any],
) -> list[Cell]:
    """Every combination. A model or a spec that is not valid is refused before any work."""
    known = setting_names(job)
    for key in grid.keys() - known:
        raise TabpgError(
            f"A sweep of {job} has no setting {key!r}. {suggest(key, known, len(known))}"
        )
    axes = {key: _axis(value, key) for key, value in grid.items()}
    seeds = _axis(seeds if isinstance(seeds, Iterable) else range(whole(seeds, "seeds")), "seeds")
    items = [item for given in _axis(estimators, "estimators") for item in alternatives(given)]
    sources = _axis(list(models.values()) if isinstance(models, Mapping) else models, "models")
    _limit(math.prod(map(len, [sources, items, seeds, *axes.values()])))
    seeds = [whole(first, "seed", least=0) + whole(seed, "seeds", least=0) for seed in seeds]
    declared = [_declared(job, item) for item in items]
    of_model = {key: axes.pop(key) for key in MODEL_SETTINGS if key in axes}
    cells = []
    for (index, source), overrides in itertools.product(enumerate(sources), _product(of_model)):
        mdp = tabpg.load(source, **overrides)
        label = str(list(models)[index]) if isinstance(models, Mapping) else mdp.name or str(index)
        for estimator in declared:
            case = Case(label, mdp, overrides, policy, estimator)
            cells += [Cell(job, case, own, seed) for own in _product(axes) for seed in seeds]
    return cells


def run_cell(cell: Cell, threads: int) -> Record:
    """The cell's rows of figures or its error, with the versions that produced them."""
    try:
        return outcome(_rows(cell, threads), None)
    except Exception as error:  # A user's own estimator may raise anything.
        return outcome([{}], error)


def outcome(rows: list[Record], error: BaseException | None) -> Record:
    versions = {module.__name__: module.__version__ for module in (tabpg, np, scipy, numba)}
    return {
        "format": FORMAT,
        "rows": builtin(rows),
        "error": error and f"{type(error).__name__}: {error}",
        "versions": versions | {"python": platform.python_version()},
    }


def _rows(cell: Cell, threads: int) -> list[Record]:
    case, options = cell.case, {"seed": cell.seed, "threads": threads, **cell.settings}
    if cell.job == "compare":
        comparison = tabpg.compare(case.mdp, case.policy, [case.estimator], **options)
        return [{"J": comparison.J} | comparison[0].figures]
    run = tabpg.train(case.mdp, case.policy, case.estimator, seeds=1, **options)
    return [
        {"update": update}
        | {key: getattr(run, key)[0, record] for key in _CURVES}
        | {"diverged": bool(run.diverged[0])}
        for record, update in enumerate(run.updates)
    ]


def _declared(job: str, estimator: Any) -> Estimator:
    return as_method(estimator) if job == "train" else as_estimator(estimator)


def _axis(value: Any, name: str) -> Any:
    values = value if isinstance(value, list | tuple | range | np.ndarray) else [value]
    if not len(values):
        raise TabpgError(f"{name} is an empty list. Give it at least one value.")
    return values


def _product(axes: Mapping[str, Any]) -> list[Record]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _limit(cells: int) -> None:
    if cells > MAX_CELLS:
        raise TooLargeError(
            f"The sweep has {cells:,} cells, over the limit of {MAX_CELLS:,}. Split it."
        )


def _scalar(value: Any) -> Any:
    value = builtin(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _content(value: Any) -> Any:
    """`value` as nested lists of text and numbers, with nothing abbreviated."""
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return [type(value).__name__, *(_content(getattr(value, field.name)) for field in fields)]
    if isinstance(value, sp.csr_array):
        return [value.shape, *map(_content, (value.data, value.indices, value.indptr))]
    if isinstance(value, np.ndarray):
        return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()]
    return _source(value) if callable(value) else builtin(value)


def _source(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return type(function).__name__


def _hash(content: Any) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:32]
