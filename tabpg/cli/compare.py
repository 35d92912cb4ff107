"""`tabpg compare`."""

from typing import Any

import click

import tabpg
from tabpg.cli import shared


@click.command()
@shared.model_options(default="short-corridor")
@shared.comparison_options
@click.option("--exact/--no-exact", default=True, help="Whether to find exact moments too.")
@shared.theta_option
@shared.plot_option
@click.option("--csv", type=shared.OutputFile(), help="Also write the table to a CSV file.")
@shared.run_options
def compare(
    mdp: "tabpg.MDP | tabpg.LQ",
    estimators: shared.Estimators,
    theta: str | None,
    plot: str | None,
    csv: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare estimators with the true gradient."""
    policy = shared.read_policy(mdp, theta)
    with shared.progress_bar() as progress:
        comparison = tabpg.compare(mdp, policy, estimators, progress=progress, **options)
    shared.emit(comparison, as_json)
    if csv:
        comparison.to_csv(csv)
    shared.draw(comparison, plot)
