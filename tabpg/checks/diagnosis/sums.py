"""The raw advantages that an algorithm accepts, in each of their usual forms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from tabpg.arrays import Flags, Floats
from tabpg.checks.diagnosis.findings import Finding
from tabpg.checks.formulas import advantages as formulas
from tabpg.checks.formulas.algorithms import Algorithm, Sum
from tabpg.checks.formulas.rollout import Rollout

_GIVEN = "the advantages that it is given"
_LONGEST_N = 8
_OUTER_TD = Finding(
    "td-on-lambda-return",
    "It takes one more TD step on top of the λ-return: A = r + γG′ − V(s).",
    practice=True,
)
_DROPS: dict[str, Callable[[Rollout], Flags]] = {
    "each truncated step": lambda r: r.cut,
    "each step with the truncated flag": lambda r: r.truncated,
    "the last step of each row": lambda r: r.last & r.packed,
    "each truncated step and the last of each row": lambda r: r.cut | (r.last & r.packed),
}


@dataclass(frozen=True)
class Form:
    """One formula. It `bootstraps` if the critic stands in for what a time limit cuts off.

    A `whole` episode's return carries its own discount, so its weights need no γᵗ.
    """

    title: str
    compute: Callable[[Rollout], Floats]
    bootstraps: bool = True
    whole: bool = False
    findings: tuple[Finding, ...] = ()
    family: Sum = Sum.GAE

    @classmethod
    def of_given(cls, advantages: Floats, rollout: Rollout) -> "Form":
        """The batch's own advantages, used as they are. They belong to this rollout alone."""
        return cls(_GIVEN, lambda _: advantages, whole=rollout.group is not None)

    @property
    def is_given(self) -> bool:
        return self.title == _GIVEN


def accepted_forms(algorithm: Algorithm, rollout: Rollout) -> list[Form]:
    """The plainest first. Those that this rollout can't tell from an earlier one are left out."""
    sums = sorted(algorithm.sums, key=lambda s: rollout.group is None or s != Sum.EPISODE_RETURN)
    forms = [replace(form, family=family) for family in sums for form in _family(family, rollout)]
    if Sum.GAE in sums:
        forms += _practices()
    if rollout.holes.any():
        forms += _skipping(sums)
    distinct: dict[bytes, Form] = {}
    for form in forms:
        distinct.setdefault((form.compute(rollout).round(9) + 0.0).tobytes(), form)
    return list(distinct.values())


def misread_forms(forms: list[Form]) -> Iterator[Form]:
    """GAE, and the formulas that are no plain recursion, with each of the commonest faults."""

    def no_mask(r: Rollout) -> Rollout:
        return replace(r, rewards=r.rewards + r.gamma * r.next_values * r.terminated)

    def after_reset(r: Rollout) -> Rollout:
        return replace(r, next_values=np.where(r.last, r.next_values, np.roll(r.values, -1)))

    misreadings: list[tuple[Callable[[Rollout], Rollout], str, str]] = [
        (
            lambda r: replace(r, terminated=r.done),
            "time-limit-as-termination",
            "At a truncated step, A takes 0 of V(s′), and should take γ.",
        ),
        (
            no_mask,
            "no-terminal-mask",
            "At a terminated step, A takes γ of V(s′), and should take 0.",
        ),
        (
            after_reset,
            "bootstrap-from-reset-state",
            "At a truncated step, A takes γ of the next episode's first value in place of V(s′).",
        ),
    ]
    for form, (misread, name, text) in product(forms, misreadings):
        if form.family == Sum.N_STEP or _OUTER_TD in form.findings or form.compute is formulas.gae:
            compute = partial(_through, form.compute, misread)
            yield replace(form, compute=compute, findings=(*form.findings, Finding(name, text)))


def _family(family: Sum, rollout: Rollout) -> Iterator[Form]:
    if family == Sum.GAE:
        yield Form("GAE", formulas.gae)
    elif family == Sum.LAMBDA_RETURN:
        yield Form("the λ-return", partial(_plus_values, formulas.gae, 1))
    elif family == Sum.EPISODE_RETURN:
        yield Form("the episode's return", formulas.episode_returns, bootstraps=False, whole=True)
    elif family == Sum.N_STEP:
        for n in range(1, min(int(rollout.t.max()) + 1, _LONGEST_N) + 1):
            n_step = partial(formulas.n_step, n=n)
            yield Form(f"the {n}-step return less V(s)", n_step)
            yield Form(f"the {n}-step return", partial(_plus_values, n_step, 1))
    else:
        for at_limit, at_edge in product((False, True), repeat=2):
            to_go = partial(formulas.returns, at_limit=at_limit, at_edge=at_edge)
            if family == Sum.RETURNS:
                yield Form("the discounted return", to_go, at_limit)
            else:
                less = partial(_plus_values, to_go, -1)
                yield Form("the discounted return less V(s)", less, at_limit)


def _practices() -> Iterator[Form]:
    yield Form("GAE", formulas.td_on_lambda_return, findings=(_OUTER_TD,))
    for where, steps in _DROPS.items():
        text = f"It takes δ as 0 at {where}."
        named = {"truncated-step-dropped": "truncated", "last-step-dropped": "row"}
        found = tuple(Finding(n, text, practice=True) for n, word in named.items() if word in where)
        yield Form("GAE", partial(_dropping, formulas.gae, steps), findings=found)
        outer = partial(_dropping, formulas.td_on_lambda_return, steps)
        yield Form("GAE", outer, findings=(*found, _OUTER_TD))


def _skipping(sums: list[Sum]) -> Iterator[Form]:
    def gae(r: Rollout) -> Floats:
        return formulas.skipping_holes(r, formulas.td_errors(r), r.gamma * r.lam)

    def over_holes(r: Rollout) -> Rollout:
        later = formulas.skipping_holes(r, r.values, np.zeros(len(r.values)))
        return replace(r, next_values=np.where(r.ends, r.next_values, np.roll(later, -1)))

    if Sum.GAE in sums:
        yield Form("GAE, skipping masked steps", partial(_through, gae, over_holes))
        yield Form("GAE, skipping masked steps", gae)
    if Sum.RETURNS in sums:
        title = "the discounted return, skipping masked steps"
        yield Form(title, lambda r: formulas.skipping_holes(r, r.rewards, r.gamma), False)


def _plus_values(compute: Callable[[Rollout], Floats], sign: int, rollout: Rollout) -> Floats:
    return compute(rollout) + sign * rollout.values


def _through(
    compute: Callable[[Rollout], Floats], change: Callable[[Rollout], Rollout], rollout: Rollout
) -> Floats:
    return compute(change(rollout))


def _dropping(
    compute: Callable[[Rollout, Flags], Floats], steps: Callable[[Rollout], Flags], rollout: Rollout
) -> Floats:
    return compute(rollout, steps(rollout))
