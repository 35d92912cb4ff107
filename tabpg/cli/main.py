"""The `tabpg` command. Subcommands are imported on demand, and import the library only to run."""

import gc
import io
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

import click

from tabpg import __version__
from tabpg.display import plain
from tabpg.errors import TabpgError
from tabpg.files import protect, protecting_inputs
from tabpg.limits import out_of_memory

BAD_INPUT, INTERRUPTED = 2, 130
_MODULE_OF = {
    "compare": "compare",
    "solve": "models",
    "show": "models",
    "list": "models",
    "audit": "audit",
    "check": "check",
    "train": "train",
    "sweep": "sweep",
    "report": "report",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_OF)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _MODULE_OF:
            return None
        members = vars(import_module(f"tabpg.cli.{_MODULE_OF[name]}")).values()
        return next(m for m in members if isinstance(m, click.Command) and m.name == name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="tabpg")
def commands() -> None:
    """A ground-truth laboratory for policy gradients.

    A MODEL is a name from `tabpg list`, a file, or gym:ID. Exit status 0 is success, 1 a failed
    check and 2 bad input.
    """


def main() -> NoReturn:
    signal.signal(signal.SIGINT, _interrupt)
    # Importing and compiling make millions of objects, and by default a tenth of their time goes
    # on looking through those for garbage.
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A redirected one may default to a code page.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Run a command line and return its exit status. Bad input gets one line on stderr."""
    try:
        with protecting_inputs():
            protect(1, "this command's own output")
            protect(2, "this command's own output")
            return commands.main(arguments or ["--help"], "tabpg", standalone_mode=False) or 0
    except click.ClickException as error:
        message = f"{error.format_message()} See --help."
    except TabpgError as error:
        message = str(error)
    except MemoryError:
        message = str(out_of_memory())
    except OSError as error:
        message = f"{error.strerror or error}{f': {error.filename}' if error.filename else '.'}"
    click.echo(f"Error: {plain(message)}", err=True)
    return BAD_INPUT


def _interrupt(*_: object) -> NoReturn:
    """Leave at once. A KeyboardInterrupt is lost if it is raised inside the compiler."""
    show_cursor = b"\x1b[?25h" if sys.stderr.isatty() else b""
    os.write(2, show_cursor + b"\nInterrupted.\n")
    os._exit(INTERRUPTED)
