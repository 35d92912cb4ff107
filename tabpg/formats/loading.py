"""One way in for every kind of model."""

import os
import sys
from pathlib import Path
from typing import Unpack

from tabpg.arrays import flag
from tabpg.errors import ModelError, suggest
from tabpg.formats.catalogue import problem_files
from tabpg.limits import within_memory
from tabpg.models.lq import LQ
from tabpg.models.mdp import MDP
from tabpg.models.memory import with_memory
from tabpg.models.validation import Settings

_CSV = (".csv", ".tsv", ".txt")
_CASSANDRA = (".pomdp", ".mdp")
_SUFFIXES = (".toml", ".npz", *_CSV, *_CASSANDRA)

ModelLike = MDP | LQ | str | os.PathLike[str]
"""A model, or its name or path."""


@within_memory
def load(
    source: object,
    *,
    memory: int = 1,
    idoutcome: int | str | None = None,
    trust_P: bool = False,
    **overrides: Unpack[Settings],
) -> MDP | LQ:
    """A model from the catalogue, a file, Gymnasium, pymdptoolbox or QuantEcon.

    Args:
        source: A name from `problems()`; the path of a .toml, .npz, .csv, .tsv, .txt, .pomdp or
            .mdp file; "gym:ID" or an environment; a pymdptoolbox solver or a `DiscreteDP`; or a
            model.
        memory: How many of the last observations the policy sees, as in `with_memory`.
        idoutcome: Which model to read from a CSV file that holds several.
        trust_P: Take a Gymnasium environment's table P as the truth, without checking it against
            the environment's own `step` and wrappers.
        **overrides: Settings to use in place of the source's, such as `gamma`, `horizon` (None
            lifts it), `average` and `start`. They are the keywords of the model's `replace`.

    Returns:
        An `MDP`, or an `LQ` if the source is linear-quadratic. Its `notes` say what was assumed.

    >>> tabpg.load("forest", gamma=0.5).title
    'forest (discounted, gamma = 0.5)'
    >>> tabpg.load("gym:FrozenLake-v1").horizon
    100
    """
    if idoutcome is not None and _suffix(source) not in _CSV:
        raise ModelError(f"idoutcome is {idoutcome!r}, but only CSV files have one. Drop it.")
    if flag(trust_P, "trust_P", ModelError) and not _is_gymnasium(source):
        raise ModelError("trust_P is for Gymnasium environments. Drop it.")
    model: MDP | LQ
    if _is_gymnasium(source):
        from tabpg.formats.gymnasium.importing import read_gym

        model = read_gym(source, trust_P)
    elif isinstance(source, str | os.PathLike):
        model = _from_file(_find(os.fsdecode(source)), idoutcome, overrides)
    elif isinstance(source, MDP | LQ):
        model = source
    else:
        from tabpg.formats.foreign import from_object

        model = from_object(source)
    if overrides:
        model = model.replace(**overrides)
    return model if memory == 1 else with_memory(model, memory)


def as_model(source: ModelLike) -> MDP | LQ:
    """What every verb does first with its model, so that each takes whatever `load` does."""
    return source if isinstance(source, MDP | LQ) else load(source)


def _is_gymnasium(source: object) -> bool:
    if isinstance(source, str):
        return source.lower().startswith("gym:")
    gymnasium = sys.modules.get("gymnasium")  # No environment can exist before it is imported.
    return gymnasium is not None and isinstance(source, gymnasium.Env)


def _suffix(source: object) -> str:
    return Path(os.fsdecode(source)).suffix.lower() if isinstance(source, str | os.PathLike) else ""


def _find(source: str) -> Path:
    if _suffix(source) in _SUFFIXES and "\0" not in source:
        return Path(os.path.expanduser(source))
    known = problem_files()
    if path := known.get(source.strip().lower().replace("_", "-")):
        return path
    if _suffix(source) or os.path.exists(source):
        raise ModelError(
            f"The format of {source!r} is unknown. Use a file that ends in {', '.join(_SUFFIXES)}."
        )
    if "-v" in source and source[-1].isdigit():
        raise ModelError(f"There is no problem named {source!r}. Did you mean 'gym:{source}'?")
    raise ModelError(f"There is no problem named {source!r}. {suggest(source, known)}")


def _from_file(path: Path, idoutcome: int | str | None, overrides: Settings) -> MDP | LQ:
    """Each reader is imported on demand, as some of them are slow to import."""
    suffix = _suffix(path)
    if suffix == ".npz":
        from tabpg.formats.npz import read_npz

        return read_npz(path)
    if suffix in _CSV:
        from tabpg.formats.csv.transitions import read_csv

        overridden = [*overrides, "gamma", "horizon"] if overrides.get("average") else [*overrides]
        return read_csv(path, idoutcome=idoutcome, overridden=overridden)
    # These readers may pair states with observations, and the start speaks of the states alone.
    start = None if overrides.get("start") is None else overrides.pop("start")
    if suffix == ".toml":
        from tabpg.formats.toml.reader import read_toml

        return read_toml(path, start=start)
    from tabpg.formats.cassandra.parser import read_cassandra

    return read_cassandra(path, start=start).replace(name=path.stem)
