"""The settings of the reference: each correct formula and each known fault is a choice of them."""

from typing import NamedTuple

DEFAULT_CLIP = (0.2, 0.2)


class Formula(NamedTuple):
    """The defaults are GAE, computed correctly. `Reference` shows what each word means."""

    # The sum over time.
    base: str = "gae"  # Or returns, given, total, rloo, centred.
    boots_limit: bool = True  # Whether returns bootstrap at a truncation,
    boots_row: bool = True  # and at the end of a row.
    lam: float | None = None
    rewards: str = ""
    shifted: bool = False  # Next values are read one cell on, and not from next_values.
    live: str = "not done"  # Where a step bootstraps in the ordinary way.
    limit: str = "cut"  # Where it bootstraps because of a time limit,
    limit_value: str = "next"  # and from what.
    both_flags: bool = False  # Whether it does so at a step that terminated as well.
    ahead: str = "next"
    last_value: str = ""
    last_covers_limit: bool = False
    trace: str = "not done"  # Where the sum runs on into the next cell.
    trace_stops: str = "always"  # A further condition on that.
    trace_gamma: bool = True
    summing: str = ""
    masked: bool = False
    holes: str = ""
    # What is then done to the advantages.
    minus_values: bool = False
    baseline: str = ""
    centre: str = ""
    own_deviation: str = ""
    deviation: str = ""
    ddof: int = 0
    epsilon: float = 1e-8
    # How they become weights on the scores.
    outer: str = ""
    clip: str = ""
    kl: str = "k1"
    entropy_sign: int = 1
    divisor: str = ""
    discounted: bool = False
    discounted_terms: bool = True

    @property
    def standardises(self) -> bool:
        return bool(self.deviation or self.own_deviation)


SUM_FIELDS = Formula._fields.index("minus_values")
SUM_OPTIONS = frozenset(Formula._fields[:SUM_FIELDS])
WHOLE_RETURNS = ("total", "rloo", "centred")
