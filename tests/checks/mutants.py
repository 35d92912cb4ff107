"""Holding the checks to an independent judge, on every single edit of some sound functions.

Run this module for the figures over all the mutants. Its arguments may name styles, and other
`WAYS` to check them in.
"""

import ast
import re
import sys
from collections import Counter

import numpy as np

from tests.checks.judge import Judge
from tests.checks.mutator import STYLES, check, edits


def outcome(judge, source):
    """What the edit did, the verdict, and whether its explanation is true, false or untested."""
    backend = "torch" if judge.style.is_loss else "numpy"
    kind, verdict = judge.kind(source), check(judge.style, source, backend)
    if kind != "faulty" or verdict.status != "wrong":
        return kind, verdict, None
    with np.errstate(all="ignore"):
        claims = list(judge.claims(source, verdict))
    return kind, verdict, all(claims) if claims else None


def is_right(kind, verdict):
    return {
        "broken": not verdict.ok or "one at a time" in " ".join(verdict.notes),
        "harmless": verdict.ok,
        "accepted": verdict.ok,
        # An edit that divides by a reward gives an infinity on the probes, where some are 0.
        "faulty": verdict.status == "wrong"
        or bool(re.search("infinity|NaN", " ".join(verdict.notes))),
    }[kind]


WAYS = {
    "numpy": {},
    "torch": {"backend": "torch"},
    "jax": {"backend": "jax"},
    "batch": {"backend": "torch", "batch": 8},
}


def main(arguments):
    """Print each mutant that is misjudged or not truly explained, and then the tally."""
    tally, ways = Counter(), [WAYS[each] for each in arguments if each in WAYS]
    for name in [each for each in arguments if each not in WAYS] or STYLES:
        style = STYLES[name]
        judge, lines = Judge(style), ast.unparse(ast.parse(style.source)).splitlines()
        for source in edits(style):
            kind, verdict, true = outcome(judge, source)
            others = [check(style, source, **way) for way in ways if kind != "broken"]
            found = [(each.status, each.causes) for each in (verdict, *others)]
            flaws = {
                "misjudged": not is_right(kind, verdict),
                "other status elsewhere": len({status for status, _ in found}) > 1,
                "other causes elsewhere": len(set(found)) > 1,
                "explanation not confirmed": kind == "faulty" and not true,
            }
            flaws = [flaw for flaw, holds in flaws.items() if holds]
            tally.update([kind, *flaws])
            if flaws:
                edit = [line.strip() for line in source.splitlines() if line not in lines]
                print(name, edit, flaws, found, verdict.explanation, sep=" | ", flush=True)
    print(dict(tally))


if __name__ == "__main__":
    main(sys.argv[1:])
