"""The commands that need no sample: `tabpg solve`, `show` and `list`."""

import click

import tabpg
from tabpg.cli import shared


@click.command()
@shared.model_options()
@shared.theta_option
@click.option("--optimal", is_flag=True, help="Solve for the best policy, with the state visible.")
@shared.plot_option
@shared.run_options
def solve(
    mdp: "tabpg.MDP | tabpg.LQ",
    theta: str | None,
    optimal: bool,
    plot: str | None,
    as_json: bool,
    **_: object,
) -> None:
    """Print the true J, values and gradient."""
    if optimal and theta:
        raise click.UsageError("--optimal finds its own policy, so it takes no --theta.")
    result = tabpg.optimal(mdp) if optimal else tabpg.solve(mdp, shared.read_policy(mdp, theta))
    shared.emit(result, as_json)
    shared.draw(result, plot)


@click.command()
@shared.model_options()
@click.option(
    "--save",
    type=shared.OutputFile(".toml", ".npz"),
    help="Also write the model to a .toml or .npz file.",
)
@shared.json_option
def show(mdp: "tabpg.MDP | tabpg.LQ", save: str | None, as_json: bool) -> None:
    """Summarise a model, and what was assumed in reading it."""
    if save:
        tabpg.save(mdp, save)
    shared.emit(mdp, as_json)


@click.command("list")
@shared.json_option
def list_problems(as_json: bool) -> None:
    """List the built-in problems."""
    shared.emit(tabpg.problems(), as_json)
