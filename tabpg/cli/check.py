"""`tabpg check`."""

import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import reduce
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from traceback import extract_tb
from typing import Any

import click

import tabpg
from tabpg.cli.shared import Count, emit, json_option, read_policy, seed_option, theta_option
from tabpg.errors import TabpgError, suggest

FAILED = 1
_LEVELS = ("advantages", "loss", "gradient", "collector")
_MODULE_NAME = "_tabpg_checked"


@click.command("check")
@click.argument("target", metavar="FILE.py:FUNCTION")
@click.option(
    "--level",
    type=click.Choice(_LEVELS),
    help="What it computes.  [default: advantages for (batch), gradient for (theta, batch), "
    "loss for any other two arguments, collector for four]",
)
@click.option("--expect", help="unbiased, returns, gae, rloo, dr-grpo, grpo or ppo.")
@click.option("--layout", help="padded, packed, flat or episode.  [default: padded]")
@click.option("--time-major", is_flag=True, default=None, help="Arrays are (time, rows).")
@click.option("--backend", help="numpy, torch or jax.")
@click.option("--group", type=int, help="Episodes per prompt.")
@click.option("--batch", type=int, help="Episodes per call.")
@click.option("--gamma", type=float, help="Pin the discount.")
@click.option("--lam", type=float, help="Pin lambda.")
@click.option("--allow", multiple=True, metavar="CAUSE", help="A fault that you intend.")
@click.option("--truncation/--no-truncation", default=None, help="Whether episodes may be cut.")
@click.option("--holes", is_flag=True, default=None, help="Add masked steps inside episodes.")
@click.option("--clip", type=float, help="PPO's epsilon.")
@click.option("--entropy", type=float, help="The coefficient of a loss's entropy bonus.")
@click.option("--kl", type=float, help="The coefficient of a loss's KL penalty.")
@click.option("--attached", is_flag=True, default=None, help="A loss must detach the advantages.")
@click.option("--tolerance", type=float, help="Relative to the summed terms.  [default: by dtype]")
@click.option("--model", metavar="MODEL", help="Use this model in place of the probes.")
@click.option("--horizon", type=Count(), help="The horizon of --model.")
@click.option("--max-steps", type=Count(), help="Where the episodes of --model are cut.")
@theta_option
@click.option("-n", "n", type=Count(), help="Episodes, if it has to sample.")
@seed_option
@json_option
def check(target: str, level: str | None, as_json: bool, **given: Any) -> None:
    """Check a function of your own, and name its fault.

    This runs FILE.py. Exit status 0 means that the function passed, and 1 that it did not.
    """
    from tabpg.checks import api

    options = {key: value for key, value in given.items() if value is not None and value != ()}
    if not options["seed"]:
        del options["seed"]
    model, theta, horizon = (options.pop(key, None) for key in ("model", "theta", "horizon"))
    if model is not None:
        options["mdp"] = tabpg.load(model, **({} if horizon is None else {"horizon": horizon}))
        options["policy"] = read_policy(options["mdp"], theta)
    elif theta is not None or horizon is not None:
        raise TabpgError("--theta and --horizon belong to a model of your own. Give --model too.")
    # What the user's code prints must not get into the verdict, which may be JSON.
    with redirect_stdout(sys.stderr):
        function = _load(target)
        verdict = getattr(api, f"check_{level or _level_of(function)}")(function, **options)
    emit(verdict, as_json)
    click.get_current_context().exit(0 if verdict.ok else FAILED)


def _load(target: str) -> Callable[..., Any]:
    file, _, name = target.rpartition(":")
    path = Path(file.removesuffix(":")).expanduser()
    if path.suffix != ".py" or not name:
        raise TabpgError(f"{target!r} is not of the form FILE.py:FUNCTION, as in agent.py:gae.")
    if not path.is_file():
        raise TabpgError(f"There is no file {str(path)!r}. Check the path.")
    spec = spec_from_file_location(_MODULE_NAME, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[_MODULE_NAME] = module_from_spec(spec)
    # As under `python FILE.py` and `python -m`, it may import its neighbours and its package.
    sys.path[:0] = [str(path.resolve().parent), str(Path.cwd())]
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in extract_tb(error.__traceback__) if f.filename == spec.origin]
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        raise TabpgError(
            f"{place}: importing it raised {type(error).__name__}: {error}. Correct the file."
        ) from None
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        known = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        advice = suggest(name, known) if known else "It defines none."
        raise TabpgError(f"{path} has no function {name!r}. {advice}") from None
    if not callable(function):
        raise TabpgError(f"{name} in {path} is a {type(function).__name__}. Name a function.")
    return function


def _level_of(function: Callable[..., Any]) -> str:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return "advantages"
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [p.name for p in parameters if p.kind in kinds and p.default is p.empty]
    if len(names) == 2:
        return "gradient" if names[0] in ("theta", "params") else "loss"
    if len(names) not in (0, 1, 4):
        raise TabpgError(
            f"The function takes ({', '.join(names)}). Wrap it in one that takes (batch), "
            "(logits, batch) or (theta, batch)."
        )
    return "collector" if len(names) == 4 else "advantages"
