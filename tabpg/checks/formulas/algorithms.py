"""The published algorithms, as choices among the formulas. `expect` takes their names."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from tabpg.checks.formulas.normalisation import Divisor
from tabpg.checks.formulas.objectives import Surrogate


class Sum(Enum):
    """A family of raw advantages."""

    GAE = auto()
    LAMBDA_RETURN = auto()
    RETURNS = auto()
    RETURNS_LESS_VALUES = auto()
    N_STEP = auto()
    EPISODE_RETURN = auto()


@dataclass(frozen=True)
class Algorithm:
    """`sums`, `divisors` and `surrogates` hold every choice that is faithful to it.

    It subtracts the group's mean if `grouped`, divides by the group's deviation if `standardised`,
    and standardises over the batch if `whitened`. If it `is_loss`, it says how to use the ratio,
    takes any advantages that it is given, and has no γᵗ. If it `sums_to_end`, an advantage takes in
    every later step of its episode.
    """

    name: str
    title: str
    sums: tuple[Sum, ...]
    grouped: bool = False
    standardised: bool = False
    whitened: bool = False
    is_loss: bool = False
    sums_to_end: bool = False
    divisors: tuple[Divisor, ...] = (Divisor.NONE,)
    surrogates: tuple[Surrogate, ...] = (
        Surrogate.ON_POLICY,
        Surrogate.UNCLIPPED,
        Surrogate.PPO,
        Surrogate.DUAL_CLIP,
    )


_MEANS = (Divisor.NONE, Divisor.BATCH)
_LENGTHS = (Divisor.LENGTH, Divisor.SPAN)
_DR_GRPO = Algorithm("dr-grpo", "Dr. GRPO", (Sum.EPISODE_RETURN,), grouped=True)
_GRPO = replace(
    _DR_GRPO, name="grpo", title="GRPO", standardised=True, divisors=(Divisor.NONE, *_LENGTHS)
)
_PPO = Algorithm(
    "ppo", "PPO", tuple(Sum), is_loss=True, divisors=_MEANS, surrogates=(Surrogate.PPO,)
)
_TOKEN_LOSS = replace(_GRPO, is_loss=True, divisors=(*_MEANS, Divisor.GROUP))

ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in (
        Algorithm("unbiased", "the true gradient", tuple(Sum)),
        Algorithm(
            "returns", "the discounted return from each step", (Sum.RETURNS,), sums_to_end=True
        ),
        Algorithm("gae", "GAE", (Sum.GAE,), sums_to_end=True),
        Algorithm("lambda-return", "the λ-return", (Sum.LAMBDA_RETURN, Sum.GAE), sums_to_end=True),
        Algorithm("n-step", "the n-step return", (Sum.N_STEP,)),
        Algorithm(
            "vtrace",
            "V-trace",
            (Sum.GAE, Sum.LAMBDA_RETURN, Sum.RETURNS_LESS_VALUES),
            sums_to_end=True,
        ),
        replace(_DR_GRPO, name="rloo", title="RLOO"),
        _DR_GRPO,
        _GRPO,
        Algorithm(
            "reinforce++",
            "REINFORCE++",
            (Sum.RETURNS, Sum.EPISODE_RETURN),
            whitened=True,
            sums_to_end=True,
            divisors=(*_MEANS, *_LENGTHS),
        ),
        _PPO,
        replace(_PPO, name="dual-clip", title="dual-clip PPO", surrogates=(Surrogate.DUAL_CLIP,)),
        replace(
            _TOKEN_LOSS, name="dapo", title="DAPO", surrogates=(Surrogate.PPO, Surrogate.DUAL_CLIP)
        ),
        replace(
            _TOKEN_LOSS, name="gspo", title="GSPO", divisors=_LENGTHS, surrogates=(Surrogate.GSPO,)
        ),
        replace(_TOKEN_LOSS, name="cispo", title="CISPO", surrogates=(Surrogate.CISPO,)),
    )
}
