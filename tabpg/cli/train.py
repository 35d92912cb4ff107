"""`tabpg train`."""

from typing import Any

import click

import tabpg
from tabpg.cli import shared


def _count(name: str, default: int, text: str) -> Any:
    return click.option(name, type=shared.Count(), default=default, show_default=True, help=text)


@click.command()
@shared.model_options()
@click.option(
    "-e",
    "--estimator",
    metavar="SPEC",
    multiple=True,
    help="An estimator, FILE.py:FUNCTION, or exact, ppo or online-actor-critic.  "
    "[default: reinforce, or gpomdp for average reward]",
)
@_count("--updates", 200, "How many to make.")
@_count("--batch", 16, "Estimates per update.")
@click.option(
    "--rate",
    type=float,
    help="The step size.  [default: 0.01 with --optimizer, and else one that suits the policy]",
)
@click.option(
    "--optimizer",
    metavar="SPEC",
    help="sgd, robbins-monro, rmsprop, adam, natural or trust-region, as in adam:beta1=0.8.  "
    "[default: sgd with --rate, and else adam]",
)
@_count("--seeds", 128, "How many runs, from --seed on.")
@_count("--record-every", 1, "Updates between records.")
@click.option("--entropy", type=float, default=0.0, help="The weight of an entropy bonus.")
@click.option("--barrier", type=float, default=0.0, help="The weight of a log-barrier.")
@_count("--lag", 0, "Draw episodes from the policy of this many updates ago.")
@click.option("--critic-rate", type=float, help="How fast critic=learned learns.  [default: 0.5]")
@click.option("--expected", is_flag=True, help="Follow the estimator's exact mean, with no noise.")
@click.option("--moments", is_flag=True, help="Record its exact bias and variance too.")
@click.option("--thetas", is_flag=True, help="Record the parameters too.")
@click.option(
    "--floor", type=float, help="The least probability of a Direct policy, or std of a Gaussian."
)
@click.option(
    "--out", type=shared.OutputFile(".npz"), help="Also save to an .npz file, which --theta reads."
)
@shared.theta_option
@shared.plot_option
@shared.run_options
def train(
    mdp: Any,
    estimator: tuple[str, ...],
    theta: str | None,
    out: str | None,
    plot: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Train many seeds, and score each exactly."""
    if len(estimator) > 1:
        raise tabpg.TabpgError("train takes one estimator. For several, use tabpg sweep.")
    policy = shared.read_policy(mdp, theta)
    spec = shared.read_estimator(estimator[0]) if estimator else None
    with shared.progress_bar() as progress:
        training = tabpg.train(mdp, policy, spec, progress=progress, **options)
    if out:
        training.save(out)
    shared.emit(training, as_json)
    shared.draw(training, plot)
