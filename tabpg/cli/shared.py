"""The options and the output that commands share."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tabpg
from tabpg.cli.functions import load_function
from tabpg.display import Printable, import_rich, plain
from tabpg.files import protect, writable_target

if TYPE_CHECKING:
    from tabpg import LQ, MDP

Command = Callable[..., Any]
Estimators = list[str | Callable[..., object]] | None
# A run that ends sooner than this shows no progress bar.
_QUIET_SECONDS = 1.5


class Count(click.ParamType):
    """A whole number as people type it: 100000, 100_000, 100,000 or 1e5."""

    name = "count"

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> int:
        try:
            number = float(str(value).replace(",", "_"))
        except ValueError:
            number = float("nan")
        if not number.is_integer() or any(len(part) != 3 for part in str(value).split(",")[1:]):
            self.fail(f"{value!r} is not a whole number.", param, ctx)
        return int(number)


class OutputFile(click.ParamType):
    """A file that a command will write. `model_options` checks it before the work begins."""

    name = "file"

    def __init__(self, *suffixes: str) -> None:
        self.suffixes = suffixes

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if self.suffixes and Path(value).suffix.lower() not in self.suffixes:
            self.fail(f"{value!r} must end in {' or '.join(self.suffixes)}.", param, ctx)
        return value


def _check_outputs() -> None:
    """Refuse an output that can't be written, is an input, or is also another output."""
    context = click.get_current_context()
    if theta := context.params.get("theta"):  # It is read later, and may be FILE:SEED.
        protect(os.path.expanduser(theta))
        protect(os.path.expanduser(theta.rpartition(":")[0]))
    writers: dict[Path, str] = {}
    for option in context.command.params:
        path = context.params.get(str(option.name))
        if isinstance(option.type, OutputFile) and path is not None:
            first = writers.setdefault(writable_target(path), option.opts[0])
            if first != option.opts[0]:
                raise click.UsageError(f"{first} and {option.opts[0]} both name {path}.")


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print JSON in place of a table."
)
seed_option = click.option(
    "--seed", type=int, default=0, show_default=True, help="The random seed."
)
threads_option = click.option("--threads", type=int, help="How many to use.  [default: all cores]")
plot_option = click.option(
    "--plot",
    type=OutputFile(".png", ".svg", ".pdf"),
    help="Also draw to a .png, .svg or .pdf file.",
)


def theta_option(command: Command) -> Command:
    """--theta, which `read_policy` reads, and the class that it is for."""
    theta = click.option(
        "--theta",
        metavar="FILE",
        help="The policy's parameters, as NumPy or `tabpg train` wrote them.  [default: zeros]",
    )
    policy_class = click.option(
        "--policy-class",
        metavar="NAME",
        expose_value=False,
        callback=lambda context, _, name: context.meta.update(policy_class=name),
        help="What --theta is for, such as softmax or direct.  [default: what the file says]",
    )
    return theta(policy_class(command))


def run_options(command: Command) -> Command:
    """--seed, --threads and --json."""
    return seed_option(threads_option(json_option(command)))


def comparison_options(command: Command) -> Command:
    """-e and -n. The command gets `estimators` as `compare` takes them."""
    about = "A spec such as gae:lam=0.9, or FILE.py:FUNCTION. Repeatable.  [default: a set]"
    specs = click.option(
        "-e",
        "--estimator",
        "estimators",
        metavar="SPEC",
        multiple=True,
        help=about,
        callback=lambda _, __, specs: list(map(read_estimator, specs)) or None,
    )
    count = click.option(
        "-n", type=Count(), help="Estimates per sample.  [default: a second's worth]"
    )
    return specs(count(command))


def objective_options(command: Command) -> Command:
    """--gamma, --horizon and --average. `objective_overrides` reads them."""
    gamma = click.option("--gamma", type=float, help="The discount, in place of the model's own.")
    horizon = click.option("--horizon", metavar="STEPS|none", help="The horizon; none lifts it.")
    average = click.option("--average", is_flag=True, help="Use the average-reward objective.")
    return gamma(horizon(average(command)))


def objective_overrides(gamma: float | None, horizon: str | None, average: bool) -> dict[str, Any]:
    """Those that were given, as keywords of `load`."""
    overrides: dict[str, Any] = {"average": True} if average else {}
    if gamma is not None:
        overrides["gamma"] = gamma
    if horizon is not None:
        lifted = horizon.lower() in ("none", "inf")
        overrides["horizon"] = None if lifted else Count().convert(horizon, None, None)
    return overrides


def model_options(default: str | None = None) -> Callable[[Command], Command]:
    """The MODEL argument and its overrides. The command gets the loaded model as `mdp`."""

    def decorate(command: Command) -> Command:
        @click.argument("model", required=default is None)
        @objective_options
        @click.option("--start", metavar="STATE", help="Start every episode in this state.")
        @click.option(
            "--memory", type=int, default=1, help="How many observations the policy sees."
        )
        @click.option("--idoutcome", metavar="ID", help="Which model of a CSV file with several.")
        @wraps(command)
        def with_model(
            model: str | None,
            gamma: float | None,
            horizon: str | None,
            average: bool,
            **options: object,
        ) -> object:
            overrides = objective_overrides(gamma, horizon, average)
            given = {key: options.pop(key) for key in ("start", "memory", "idoutcome")}
            overrides |= {key: value for key, value in given.items() if value is not None}
            announce_compiling()
            mdp = _load(str(model or default), overrides)
            _check_outputs()
            return command(mdp=mdp, **options)

        return with_model

    return decorate


def _load(model: str, overrides: dict[str, Any]) -> "MDP | LQ":
    if (start := overrides.get("start", "")).isdecimal():
        # A state may be named by a number that is not its index, so names come first.
        try:
            return tabpg.load(model, **overrides)
        except tabpg.ModelError:
            overrides["start"] = int(start)
    return tabpg.load(model, **overrides)


def read_policy(mdp: "MDP | LQ", theta: str | None) -> Any:
    policy_class = click.get_current_context().meta.get("policy_class")
    if theta is None and policy_class:
        raise click.UsageError("--policy-class says what --theta is for. Give that too.")
    return None if theta is None else tabpg.load_policy(mdp, theta, policy_class)


def read_estimator(spec: str) -> str | Callable[..., object]:
    """A spec as it is, or the function that FILE.py:FUNCTION names."""
    return load_function(spec) if ".py:" in spec else spec


def emit(result: Printable, as_json: bool) -> None:
    """Print a result. In JSON, a number that is not finite becomes null."""
    import msgspec

    click.echo(msgspec.json.encode(result.to_dict()) if as_json else repr(result))


def draw(result: Printable, plot: str | None) -> None:
    """Write the file of --plot, if one was asked for. Matplotlib is slow to import."""
    if plot:
        from tabpg.report.saving import save_plot

        save_plot(result, plot)


def announce_compiling() -> None:
    """Say once that kernels are being compiled, if any are."""
    from numba.core import event

    class Announcer(event.Listener):
        said = False

        def on_start(self, _: object) -> None:
            if not self.said:
                self.said = True
                click.echo("Compiling. Later runs reuse the result.", err=True)

        def on_end(self, _: object) -> None:
            pass

    click.get_current_context().with_resource(event.install_listener("numba:compile", Announcer()))


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """A function of a label and a finished share, which draws a bar on a terminal's stderr."""
    import_rich()
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    console, began = Console(stderr=True), time.monotonic()
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=1.0)

    def update(label: str, share: float) -> None:
        bar.update(task, description=plain(label), completed=share)
        if console.is_terminal and time.monotonic() - began > _QUIET_SECONDS:
            bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
