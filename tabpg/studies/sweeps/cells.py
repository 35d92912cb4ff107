"""The cells of a sweep: what each one is, how it is told from any other, and how it is run."""

import inspect
import itertools
import math
import platform
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numba
import numpy as np
import scipy

import tabpg
from tabpg.arrays import one_of, whole
from tabpg.display import builtin
from tabpg.errors import TabpgError, TooLargeError, suggest
from tabpg.estimators.specs import EstimatorLike, alternatives, as_estimator
from tabpg.lazy import cached_property
from tabpg.limits import MAX_SWEEP_CELLS
from tabpg.models.lq import LQ
from tabpg.models.mdp import MDP
from tabpg.studies.comparison import Progress
from tabpg.studies.sweeps.identity import Identity, identify
from tabpg.training.methods import as_method
from tabpg.training.optimizers import Optimizer

FORMAT = 1
JOBS = ("compare", "train")
MODEL_SETTINGS = ("gamma", "horizon", "average", "start", "memory")
_NOT_SETTINGS = ("mdp", "policy", "estimator", "estimators", "seed", "seeds", "threads", "progress")
_CURVES = "steps J gap gradient_norm bias variance regularised_J regularised_gap".split()

Scalar = str | bool | int | float | None
Record = dict[str, Scalar]


class CellResult(msgspec.Struct, kw_only=True):
    """A finished cell, as its file holds it. Version 0.1.0 wrote no `setup` and no notes."""

    format: int
    settings: Record
    model_hash: str
    rows: list[Record]
    error: str | None
    versions: dict[str, str]
    setup: str | None = None
    model_notes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Choice:
    """One value on an axis of the grid, and what stands for it in the records."""

    label: Scalar
    value: Any
    identity: Identity


@dataclass(frozen=True, eq=False)
class Setup:
    """A call of `compare` or `train`, but for its seed. `arguments` go by the call's keywords."""

    job: str
    model: Choice
    overrides: Mapping[str, Choice]
    arguments: Mapping[str, Choice]

    @cached_property
    def key(self) -> str:
        """A hash of everything that affects the results, and of nothing else."""
        arguments = sorted((name, each.identity.digest) for name, each in self.arguments.items())
        parts = FORMAT, tabpg.__version__, self.job, self.model.identity.digest, arguments
        return identify(parts).digest

    @property
    def mdp(self) -> MDP | LQ:
        return self.model.value

    @property
    def thread_safe(self) -> bool:
        return not any(each.identity.foreign for each in self.arguments.values())


@dataclass(frozen=True, eq=False)
class Cell:
    setup: Setup
    seed: int

    @cached_property
    def key(self) -> str:
        return identify((self.setup.key, self.seed)).digest

    def settings(self) -> Record:
        setup, mdp = self.setup, self.setup.mdp
        settings: Record = {"job": setup.job, "model": setup.model.label}
        settings |= {"objective": mdp.objective, "gamma": mdp.gamma, "horizon": mdp.horizon}
        for name, choice in (*setup.overrides.items(), *setup.arguments.items()):
            settings[name] = choice.label
        return settings | {"seed": self.seed}

    def result(
        self, rows: list[Record], notes: Iterable[str] = (), error: str | None = None
    ) -> CellResult:
        mdp = self.setup.mdp
        versions = {module.__name__: module.__version__ for module in (tabpg, np, scipy, numba)}
        return CellResult(
            format=FORMAT,
            settings=self.settings(),
            model_hash=mdp.fingerprint,
            rows=builtin(rows),
            error=error,
            versions=versions | {"python": platform.python_version()},
            setup=self.setup.key,
            model_notes=mdp.notes,
            notes=tuple(note for note in notes if note not in mdp.notes),
        )

    def failure(self, error: BaseException) -> CellResult:
        return self.result([{}], error=f"{type(error).__name__}: {error}")

    def run(self, threads: int, progress: Progress | None = None) -> CellResult:
        options = {name: choice.value for name, choice in self.setup.arguments.items()}
        options |= {"seed": self.seed, "threads": threads, "progress": progress}
        job = _compare if self.setup.job == "compare" else _train
        try:
            rows, notes = job(self.setup.mdp, **options)
        except Exception as error:  # A user's own code may raise anything.
            return self.failure(error)
        return self.result(rows, notes)


def _compare(
    mdp: MDP | LQ, estimator: EstimatorLike, **options: Any
) -> tuple[list[Record], Sequence[str]]:
    comparison = tabpg.compare(mdp, estimators=[estimator], **options)
    return [{"J": comparison.J} | comparison[0].figures], comparison[0].notes


def _train(mdp: MDP | LQ, **options: Any) -> tuple[list[Record], Sequence[str]]:
    run = tabpg.train(mdp, seeds=1, **options)
    curves = {name: table[0] for name in _CURVES if (table := getattr(run, name)) is not None}
    rows = [
        {"update": update}
        | {name: curve[record] for name, curve in curves.items()}
        | {"diverged": bool(run.diverged[0])}
        for record, update in enumerate(run.updates)
    ]
    return rows, run.notes


def setting_names(job: str) -> list[str]:
    """The keywords that a grid can vary."""
    own = inspect.signature(getattr(tabpg, one_of(job, "job", JOBS))).parameters
    return [*MODEL_SETTINGS, *(name for name in own if name not in _NOT_SETTINGS)]


def make_cells(
    job: str,
    models: object,
    policy: object,
    estimators: object,
    seeds: int | Sequence[int],
    first_seed: int,
    grid: Mapping[str, object],
) -> list[Cell]:
    """Every combination. A model or a spec that is not valid is refused before any work."""
    known = setting_names(job)
    for name in grid.keys() - known:
        raise TabpgError(
            f"A sweep of {job} has no setting {name!r}. {suggest(name, known, len(known))}"
        )
    axes = {"estimator": _estimator_axis(job, estimators)}
    if policy is not None:
        axes["policy"] = _axis(policy, "policy")
    axes |= {name: _axis(values, name) for name, values in grid.items()}
    sources = _labelled(models, "models")
    offsets = _listed(seeds, "seeds") if np.iterable(seeds) else range(whole(seeds, "seeds"))
    count = len(sources) * math.prod(map(len, axes.values())) * len(offsets)
    if count > MAX_SWEEP_CELLS:
        raise TooLargeError(
            f"The sweep has {count:,} cells, over the limit of {MAX_SWEEP_CELLS:,}. Split it."
        )
    first_seed = whole(first_seed, "seed", least=0)
    all_seeds = [first_seed + whole(offset, "seeds", least=0) for offset in offsets]
    variants = _product({name: axes.pop(name) for name in MODEL_SETTINGS if name in axes})
    setups = [
        Setup(job, model, overrides, arguments)
        for model, overrides in _models(sources, variants)
        for arguments in _product(axes)
    ]
    return [Cell(setup, seed) for setup in setups for seed in all_seeds]


def _models(
    sources: list[tuple[str | None, object]], variants: list[dict[str, Choice]]
) -> Iterable[tuple[Choice, dict[str, Choice]]]:
    """Each source under each variant of the overrides."""
    families = []
    for index, (label, source) in enumerate(sources):
        family = [
            tabpg.load(source, **{name: choice.value for name, choice in overrides.items()})
            for overrides in variants
        ]
        identity = identify([mdp.fingerprint for mdp in family])
        families.append(Choice(label or family[0].name or str(index), family, identity))
    for choice in _told_apart(families):
        for mdp, overrides in zip(choice.value, variants, strict=True):
            yield Choice(choice.label, mdp, Identity(mdp.fingerprint)), overrides


def _estimator_axis(job: str, estimators: object) -> list[Choice]:
    declare = as_method if job == "train" else as_estimator
    choices = []
    for label, given in _labelled(estimators, "estimators"):
        for estimator in map(declare, alternatives(given)):
            choices.append(Choice(label or str(estimator), estimator, identify(estimator)))
    return _told_apart(choices)


def _axis(values: object, name: str) -> list[Choice]:
    # A function's state may be any container, and a start may give each named state a probability.
    if name == "state" or (name == "start" and isinstance(values, Mapping)):
        values = [values]
    choices = []
    for label, given in _labelled(values, name):
        value = given.item() if isinstance(given, np.generic) else given
        choices.append(Choice(label or _label(value), value, identify(value)))
    return _told_apart(choices)


def _labelled(values: object, name: str) -> list[tuple[str | None, object]]:
    if isinstance(values, Mapping):
        return _listed([(str(label), value) for label, value in values.items()], name)
    return [(None, value) for value in _listed(values, name)]


def _listed(values: object, name: str) -> Any:
    listed = values if isinstance(values, list | tuple | range | np.ndarray) else [values]
    if not len(listed):
        raise TabpgError(f"{name} is an empty list. Give it at least one value.")
    if len(listed) > MAX_SWEEP_CELLS:
        raise TooLargeError(
            f"{name} has {len(listed):,} values, over the limit of {MAX_SWEEP_CELLS:,}."
        )
    return listed


def _label(value: object) -> Scalar:
    """Data as it is, and anything else by its name, which holds no address in memory."""
    if isinstance(value, Scalar):
        return value
    if isinstance(value, list | tuple | dict | np.ndarray):
        return str(builtin(value))
    if isinstance(value, Optimizer):
        return value.spec
    return getattr(value, "__name__", type(value).__name__)


def _told_apart(choices: list[Choice]) -> list[Choice]:
    """Different values that share a label are numbered, as in "garnet #2"."""
    numbers: dict[str, dict[str, int]] = defaultdict(dict)
    for choice in choices:
        sharing = numbers[repr(choice.label)]
        sharing.setdefault(choice.identity.digest, len(sharing) + 1)
    distinct = []
    for choice in choices:
        sharing = numbers[repr(choice.label)]
        if len(sharing) > 1:
            choice = replace(choice, label=f"{choice.label} #{sharing[choice.identity.digest]}")
        distinct.append(choice)
    return distinct


def _product(axes: Mapping[str, list[Choice]]) -> list[dict[str, Choice]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
