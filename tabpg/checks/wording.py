"""The sentences of a verdict: its target, its scale's name, and what was and was not tried."""

import math
from collections.abc import Sequence

import numpy as np

from tabpg.checks.expectation import Finding
from tabpg.checks.formula import Formula
from tabpg.checks.options import Options
from tabpg.checks.readings import bootstraps, drops_discount
from tabpg.checks.trials import Trial

_FORMULAS = {
    "returns": "the discounted return from each step",
    "gae": "GAE",
    "rloo": "RLOO, the return less the mean of the group's others",
    "dr-grpo": "Dr. GRPO, the return less the group's mean",
    "grpo": "GRPO, the return standardised in its group",
    "ppo": "PPO's clipped objective",
}


def target(options: Options, formula: Formula | None, truncated: bool) -> str:
    """What the function was held to. `formula` is the reading that it came closest to."""
    cut = ""
    if options.expect == "unbiased":
        text = "the true gradient"
        if formula is None:
            return f"an expectation equal to {text}"
        if truncated:
            boots = bootstraps(formula, options)
            later = "the critic's value stands in for" if boots else "it omits"
            cut = f". Where a time limit cuts an episode, {later} the later rewards"
    else:
        text = _FORMULAS[options.expect] + "".join(_details(options, formula, truncated))
        text += ", against the reference under the same critic"
    if formula and drops_discount(formula, options) and options.expect != "ppo":
        text += ", with γᵗ dropped"
    elif formula and formula.discounted and options.level == "advantages":
        text += "; its weights carry γᵗ themselves"
    terms = [
        f"{name} of {size:g}"
        for name, size in (("an entropy bonus", options.entropy), ("a KL penalty", options.kl))
        if size
    ]
    return (f"{text}, plus {' and '.join(terms)}" if terms else text) + cut


def _details(options: Options, formula: Formula | None, truncated: bool) -> list[str]:
    if formula is None:
        return []
    details = []
    if formula.base == "returns" and truncated:
        details.append(
            f", {'with' if formula.boots_limit else 'without'} a bootstrap at a time limit"
        )
    if formula.deviation:
        details.append(f" by the {'sample' if formula.ddof else 'population'} deviation")
        details.append(f", {'and' if formula.divisor else 'not'} divided by the length")
    if formula.divisor == "call":
        details.append(", as a mean over the batch's steps")
    return details + [", skipping masked steps"] * bool(formula.holes)


def named_scales(options: Options, width: int, averaged: int, size: int) -> dict[str, float]:
    """The constants that code has a reason to be off by, for K episodes that it couples.

    T is a row's width, and B the number of rows or episodes in a call.
    """
    factors = {"1/T": 1 / width} if options.layout in ("padded", "packed") else {}
    if options.level != "advantages" and averaged > 1:
        factors |= {"B": averaged} | ({"B/T": averaged / width} if factors else {})
    if size == 1:
        return factors
    shrunk = (size - 1) / size
    products = {f"(K-1)/K × {name}": shrunk * value for name, value in factors.items()}
    return {"(K-1)/K": shrunk} | factors | products


def scale_name(scale: float, named: dict[str, float], size: int, tolerance: float) -> str | None:
    if size > 1:
        root = math.sqrt((size - 1) / size)
        named = named | {"K/(K-1)": root**-2, "sqrt((K-1)/K)": root, "1/K": 1 / size, "K": size}
    close = (name for name, value in named.items() if abs(scale / value - 1) <= 5 * tolerance)
    return None if scale == 1 else next(close, None)


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 10 else "over 1,000%"


def expectation_method(finding: Finding) -> str:
    """Which batches the expectation was taken over."""
    measurements = finding.measurements
    size, units = measurements[0].size, sum(each.units for each in measurements)
    what = f"{units:,} episodes" if size == 1 else f"{units:,} batches of K = {size}"
    models = ", ".join(dict.fromkeys(each.probe.mdp.name or "the model" for each in measurements))
    if finding.exact:
        return f"Exact: its expectation over all {what} (models: {models}), under an exact critic."
    text = f"Sampled: {what} (models: {models}), paired with a reference under an exact critic."
    if finding.detectable and finding.detectable < 10:
        text += f" A bias below {percent(finding.detectable)} of the target could go unseen."
    return text


def not_exercised(
    options: Options, trials: Sequence[Trial], read: set[str], finding: Finding | None = None
) -> tuple[str, ...]:
    """`trials` are those surveyed. Under "unbiased" it is the `finding` that decided."""
    cut_rows = any(trial.cut_rows.any() for trial in trials)
    if finding and options.expect == "unbiased":
        cut_rows = any(each.probe.limit == "row" for each in finding.measurements)

    def met(*fields: str) -> bool:
        return any(np.all([trial[name] for name in fields], axis=0).any() for trial in trials)

    limited = any(trial.probe.has_time_limit and trial["truncated"].any() for trial in trials)
    at_horizon = met("truncated") and not limited
    gammas = {trial.steps.gamma for trial in trials}
    on_policy = options.level == "loss" and options.expect != "ppo" and "old_logp" in read
    missed = {
        "time limits": not met("truncated"),
        "time limits, as nothing lies beyond the horizon (give a max_steps below it)": at_horizon,
        "steps with both flags": limited and not met("truncated", "terminated"),
        "rows cut mid-episode": not cut_rows,
        "resets inside a row (layout='packed')": options.layout in ("padded", "episode"),
        "masks with holes (holes=True)": not options.holes,
        f"any gamma but {min(gammas):g}": len(gammas) == 1,
        "a wrong critic (name the formula with expect=)": options.expect == "unbiased"
        and bool(read & {"values", "next_values"}),
        "ratios other than 1, and so any clip (expect='ppo')": on_policy,
        "the clip's exact range (clip=)": options.expect == "ppo" and not options.clip,
        "advantages that carry a gradient (attached=True)": options.level == "loss"
        and not options.attached,
    }
    return tuple(text for text, held in missed.items() if held)
