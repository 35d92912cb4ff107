"""`tabpg check`."""

import sys
from contextlib import redirect_stdout
from typing import Any

import click

import tabpg
from tabpg.cli.functions import load_function
from tabpg.cli.shared import Count, emit, json_option, read_policy, seed_option, theta_option
from tabpg.errors import TabpgError

FAILED = 1
_LEVELS = ("advantages", "loss", "gradient", "collector")


@click.command("check")
@click.argument("target", metavar="FILE.py:FUNCTION")
@click.option(
    "--level",
    type=click.Choice(_LEVELS),
    help="What it computes.  [default: advantages for (batch), gradient for (theta, batch), "
    "loss for any other two arguments, collector for (make_env, values, gamma, lam)]",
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
    from tabpg.checks.signatures import level_of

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
        function = load_function(target)
        verdict = getattr(api, f"check_{level or level_of(function)}")(function, **options)
    emit(verdict, as_json)
    click.get_current_context().exit(0 if verdict.ok else FAILED)
