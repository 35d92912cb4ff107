"""`tabpg.audit`: run a training program on a probe, and judge the gradient that it computes."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from typing import Any

from tabpg.auditing.cost import as_estimator, cost
from tabpg.auditing.judging.fitting import Measured
from tabpg.auditing.judging.judge import judge
from tabpg.auditing.report import Report
from tabpg.auditing.running import SECONDS, Ending
from tabpg.auditing.verdict import Audit, checked_options
from tabpg.checks.diagnosis.findings import DROPPED_DISCOUNT, Finding
from tabpg.checks.diagnosis.numbers import figure
from tabpg.checks.formulas.normalisation import Scope
from tabpg.checks.options import names_in
from tabpg.errors import TabpgError
from tabpg.estimators.base import function_name

_TITLES = {
    "reinforce": "REINFORCE",
    "a2c": "A2C",
    "ppo": "PPO",
    "grpo": "GRPO",
    "dr-grpo": "Dr. GRPO",
}
# What `expect` may call each kind of advantage. A return less V(s) is GAE with λ = 1.
_ADVANTAGES = {
    "GAE": ("gae",),
    "the λ-return less V(s)": ("gae",),
    "the 1-step return less V(s)": ("gae",),
    "the discounted return less V(s)": ("gae", "returns"),
    "the discounted return": ("returns",),
}
_CONSTANTS = {"gamma": "gamma", "lam": "lambda", "clip": "clip", "clip_high": "upper clip"}
_CONSTANTS |= {"dual_clip": "dual clip", "kl": "KL", "entropy": "entropy", "value": "value"}


def audit(
    train: Callable[..., object],
    *,
    expect: str | None = None,
    allow: str | Iterable[str] = (),
    env: str | type | None = None,
    seconds: float = SECONDS,
    seed: int = 0,
) -> Audit:
    """Run a PyTorch training program on a probe, and say what it computes and what is wrong.

    Every Gymnasium environment gets the probe's dynamics, and the program is stopped as soon as
    enough is seen. Its writes are redirected and its trackers are muted, but it is no sandbox.

    Args:
        train: A function of no arguments, or of `make_env`. `make_env()` gives an environment with
            CartPole's spaces. It also takes a Gymnasium id, or anything with `observation_space`
            and `action_space`, or those two as keywords.
        expect: The algorithm that it must be: "reinforce", "a2c", "ppo", "grpo" or "dr-grpo". Or
            the advantages that it must use: "gae" or "returns".
        allow: The names of faults that you intend.
        env: Your environment's class or its name, if it is no `gymnasium.Env`.
        seconds: The time limit.
        seed: Seeds the probe, and NumPy's and PyTorch's generators for the program.

    >>> def train(make_env):
    ...     from stable_baselines3 import A2C
    ...     A2C("MlpPolicy", make_env(), gamma=0.97).learn(100_000)
    >>> verdict = tabpg.audit(train)  # doctest: +SKIP
    >>> verdict.ok, verdict.found["gamma"]  # doctest: +SKIP
    (True, 0.97)
    """
    if not all(map(find_spec, ("torch", "gymnasium"))):
        raise TabpgError("An audit needs PyTorch and Gymnasium. Run: pip install torch gymnasium")
    seconds, seed = checked_options(expect, [*_TITLES, "gae", "returns"], seconds, seed)
    from tabpg.auditing.optimisers import EXPLANATIONS
    from tabpg.auditing.watching.watch import record

    named = env.__name__ if isinstance(env, type) else env
    run = partial(record, _without_arguments(train), seconds, seed, named)
    recording, outcome, faults = run(set())
    suspects = recording.signs & {"resumed", "widened"}
    if suspects and (outcome.ending == Ending.CRASHED or "stepped" not in recording.signs):
        # A finished run has nothing left to resume, and a table may count on the number of states.
        second = run(suspects)
        if second[1].ending != Ending.CRASHED or "resumed" not in suspects:
            recording, outcome, faults = second
    report = Report([Finding(name, text) for name, text in faults.items()])
    if outcome.ending != Ending.CRASHED and (measured := judge(recording, report)):
        _name_algorithm(measured, expect, report)
    if "maximises" in recording.signs and "flipped-sign" in report.faults:
        for name in ("flipped-sign", "flipped-critic-sign", "flipped-entropy-sign"):
            report.withdraw(name)
        report.fault("optimiser-ascends", EXPLANATIONS["optimiser-ascends"])
    if outcome.ending == Ending.OUT_OF_TIME and report.doubts:
        report.doubts.append(f"It was stopped after {seconds:g} s. A longer limit may help.")
    return Audit.concluded(function_name(train), report, outcome, names_in(allow))


def _without_arguments(train: Callable[..., object]) -> Callable[[], object]:
    from tabpg.auditing.watching.stand_in import make_env

    if not callable(train):
        raise TabpgError(
            f"audit was given a {type(train).__name__}. Give it a function that trains, or run "
            "`tabpg audit SCRIPT.py` for a script."
        )
    signature = inspect.signature(train)
    for arguments in ((), (make_env,)):
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        wants_one = not arguments and "make_env" in signature.parameters
        return partial(train, make_env=make_env) if wants_one else partial(train, *arguments)
    raise TabpgError(
        f"The function to audit takes {signature}. It must take no arguments, or `make_env` alone: "
        "wrap it in one that does."
    )


def _name_algorithm(measured: Measured, expect: str | None, report: Report) -> None:
    """Say what the program runs and what that costs, and hold it to `expect`."""
    found = report.found
    found["algorithm"] = algorithm = _algorithm(measured, found)
    found["advantages"] = measured.reading.form.title
    if measured.standardised:
        found["advantages"] += " less V(s)"
    report.description = _describe(found)
    estimator = as_estimator(measured, algorithm, is_sound=not measured.faults)
    if estimator:
        report.fields, sentence = cost(estimator, measured.gamma)
        report.fields["estimator"] = estimator
        report.notes.append(sentence)
    is_dropped = not getattr(estimator, "discount_states", True) and measured.gamma < 0.9999
    if is_dropped and algorithm != "ppo":  # PPO's own formula has none.
        report.practice(DROPPED_DISCOUNT, "No weight has the factor γᵗ.")
    if expect not in (None, algorithm, *_ADVANTAGES.get(found["advantages"], ())):
        report.fault(
            "other-algorithm", f"It runs {report.description}, and {expect!r} was expected."
        )


def _algorithm(measured: Measured, found: dict[str, Any]) -> str:
    normalisation = measured.reading.normalisation
    if measured.reading.form.whole and normalisation.baseline in (Scope.GROUP, Scope.BATCH):
        return "grpo" if normalisation.standardises else "dr-grpo"
    if "clip" in found or "kl" in found:
        return "ppo"
    return "a2c" if measured.bootstraps else "reinforce"


def _describe(found: dict[str, Any]) -> str:
    constants = [f"{word} {figure(found[key])}" for key, word in _CONSTANTS.items() if key in found]
    if found["whitening"] != "none":
        constants.append(f"advantages whitened per {found['whitening']}")
    return f"{_TITLES[found['algorithm']]} with {found['advantages']}: {', '.join(constants)}"
