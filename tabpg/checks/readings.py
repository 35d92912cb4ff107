"""The formulas that count as correct for each `expect`, the plainest first."""

from collections.abc import Iterable
from itertools import product
from typing import Any

from tabpg.checks.formula import WHOLE_RETURNS, Formula
from tabpg.checks.options import Options

GAE = Formula()
TD = Formula(lam=0.0)
RETURNS = Formula("returns", boots_limit=False, boots_row=False)
BOOTSTRAPPED = Formula("returns")
GIVEN = Formula("given")
# What `batch.advantages` holds, where it is not GAE.
SUPPLIED = {
    "returns": RETURNS,
    "rloo": Formula("rloo"),
    "dr-grpo": Formula("centred"),
    "grpo": Formula("centred", deviation="totals"),
}
# Estimates of the KL penalty whose gradient is right, for each step or for the whole episode.
KL_FORMS = ("k1", "k1 + 1", "ratio k1", "ratio k1 + 1", "in advantage", "to go", "episode")


def readings(options: Options, expect: str | None = None) -> list[Formula]:
    """Under "unbiased" these are only the usual formulas, from which a diagnosis starts."""
    formulas = _bases(options, expect or options.expect)
    if options.holes:
        timed = [formula for formula in formulas if formula.base in ("gae", "returns")]
        formulas += _varied(timed, holes=("skip", "skip values"))
    return _weighed(options, formulas, KL_FORMS)


def targets(options: Options, paired: bool) -> list[Formula]:
    """Formulas whose means are the gradients that an unbiased function may have.

    With `paired`, each mean comes in several formulas, so that one is near the function's own.
    """
    formulas = _returns(options)
    if paired:
        formulas += [*_varied(formulas, minus_values=[True]), GAE, TD, Formula("total")]
        formulas += [SUPPLIED["rloo"]] * bool(options.group)
        formulas += [GIVEN] * (options.level == "loss")
    return _weighed(options, formulas, ("k1", "to go"))


def bootstraps(formula: Formula, options: Options) -> bool:
    """Whether the formula adds the critic's value where a time limit cuts an episode."""
    if formula.base == "returns":
        return formula.boots_limit
    return options.cuts and not _is_whole(formula, options)


def drops_discount(formula: Formula, options: Options) -> bool:
    """Whether the formula lacks a γᵗ that nothing else supplies."""
    return options.level != "advantages" and lacks_discount(formula, options)


def lacks_discount(formula: Formula, options: Options) -> bool:
    """Whether weights from this formula still have to be multiplied by γᵗ."""
    return not (formula.discounted or options.undiscounted or _is_whole(formula, options))


def _is_whole(formula: Formula, options: Options) -> bool:
    """A whole episode's return carries its own discount."""
    return formula.base in WHOLE_RETURNS or (formula.base == "given" and options.on_prompts)


def _bases(options: Options, expect: str) -> list[Formula]:
    match expect:
        case "gae":
            return [GAE]
        case "returns":
            return _returns(options)
        case "grpo":
            divisors = ("", "length", "span")[: 2 + options.holes]
            return _varied(
                [SUPPLIED["grpo"]], divisor=divisors, ddof=(0, 1), epsilon=(1e-8, 1e-4, 1e-3)
            )
        case "ppo":
            return _varied([GIVEN._replace(clip="min")], divisor=("", "call"))
        case "unbiased":
            formulas = [GIVEN] * (options.level == "loss")
            formulas += [SUPPLIED["rloo"]] * bool(options.group)
            formulas += [GAE, *_varied(_returns(options), minus_values=(False, True))]
            return [*formulas, TD, Formula("total")]
    return [SUPPLIED[expect]]


def _returns(options: Options) -> list[Formula]:
    if not options.cuts:
        return [RETURNS]
    rows_only = [BOOTSTRAPPED._replace(boots_limit=False), BOOTSTRAPPED._replace(boots_row=False)]
    return [RETURNS, BOOTSTRAPPED, *rows_only * (options.layout == "packed")]


def _weighed(options: Options, formulas: list[Formula], kl_forms: Iterable[str]) -> list[Formula]:
    if options.kl:
        formulas = _varied(formulas, kl=kl_forms)
    if options.undiscounted:
        return formulas
    discounted = _varied([f for f in formulas if not _is_whole(f, options)], discounted=[True])
    if options.kl or options.entropy:
        discounted = _varied(discounted, discounted_terms=(True, False))
    return formulas + discounted if options.level == "advantages" else discounted + formulas


def _varied(formulas: list[Formula], **choices: Iterable[Any]) -> list[Formula]:
    settings = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    return [formula._replace(**setting) for formula in formulas for setting in settings]
