"""`tabpg audit`."""

import inspect
import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import msgspec

import tabpg
from tabpg.cli.functions import load_function
from tabpg.cli.shared import json_option, seed_option
from tabpg.errors import TabpgError

FAILED = 1
_GRACE_SECONDS = 60  # for the imports before the program starts, and the verdict after it


@click.command("audit")
@click.argument("command", nargs=-1, metavar="SCRIPT.py [-- ARGS]", type=click.UNPROCESSED)
@click.option("-m", "module", metavar="MODULE", help="Run a module, as `python -m` does.")
@click.option("--expect", help="The algorithm that it must be, such as ppo.")
@click.option("--allow", multiple=True, metavar="CAUSE", help="A fault that you intend.")
@click.option("--env", metavar="CLASS", help="Your environment's class, if it is no gymnasium.Env.")
@click.option("--architecture", help="For a language model's trainer.  [default: llama]")
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=120,
    show_default=True,
    help="The time limit.",
)
@seed_option
@json_option
def audit(command: tuple[str, ...], module: str | None, as_json: bool, **given: Any) -> None:
    """Run a training script on a probe, and judge its gradient.

    It takes SCRIPT.py or -m MODULE, with their own arguments after --, or FILE.py:FUNCTION. A
    function of no arguments or of `make_env` trains on an environment, and one of `task` trains a
    language model. This runs your code, with its writes redirected, and is no sandbox. Exit status
    0 means that it passed, and 1 that it did not.
    """
    from tabpg.auditing.harm.process import Lost, run_apart

    if not (command or module):
        raise click.UsageError("Name the script to audit, as in `tabpg audit ppo.py`.")
    if find_spec("torch") is None:
        raise TabpgError("An audit needs PyTorch. Run: pip install torch gymnasium")
    options = {key: value for key, value in given.items() if value is not None and value != ()}
    name, arguments = (module, command) if module else (command[0], command[1:])
    if module or ".py:" not in name:
        job = partial(_audit_script, name, arguments, bool(module), options)
    elif arguments:
        raise click.UsageError(f"{name} names a function, which takes no arguments from here.")
    else:
        job = partial(_audit_function, name, options)
    try:
        text, ok = run_apart(lambda: _render(job(), as_json), given["seconds"] + _GRACE_SECONDS)
    except Lost as reason:
        from tabpg.auditing.verdict import Audit

        text, ok = _render(Audit(name, "inconclusive", "", remarks=(str(reason),)), as_json)
    click.echo(text)
    click.get_current_context().exit(0 if ok else FAILED)


def _render(verdict: Any, as_json: bool) -> tuple[str, bool]:
    text = msgspec.json.encode(verdict.to_dict()).decode() if as_json else repr(verdict)
    return text, verdict.ok


def _audit_script(
    name: str, arguments: tuple[str, ...], is_module: bool, options: dict[str, Any]
) -> Any:
    # It finds its neighbours as it would under `python SCRIPT.py` or `python -m MODULE`.
    sys.path.insert(0, str(Path.cwd() if is_module else Path(name).resolve().parent))
    sys.argv = [name, *arguments]
    if is_module and (name.startswith(".") or find_spec(name.partition(".")[0]) is None):
        raise TabpgError(f"There is no module {name!r}. Run this where `python -m` finds it.")
    if not is_module and not Path(name).is_file():
        raise TabpgError(f"There is no file {name!r}. Check the path.")

    def script() -> None:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(name).absolute()), run_name="__main__")

    script.__name__ = name
    return _call(tabpg.audit, script, options)


def _audit_function(target: str, options: dict[str, Any]) -> Any:
    from tabpg.auditing.harm.guard import guarded

    with guarded():  # The file may write or track as soon as it is imported.
        function = load_function(target)
        parameters = inspect.signature(function).parameters.values()
        needed = [each.name for each in parameters if each.default is each.empty]
        takes_task = bool(needed) and "env" not in needed[0] and "make" not in needed[0]
        is_language = takes_task or "architecture" in options
        return _call(tabpg.audit_llm if is_language else tabpg.audit, function, options)


def _call(verb: Callable[..., Any], program: Callable[..., Any], options: dict[str, Any]) -> Any:
    for option in options.keys() - inspect.signature(verb).parameters.keys():
        raise TabpgError(f"--{option} does not apply to this kind of audit. Leave it out.")
    return verb(program, **options)
