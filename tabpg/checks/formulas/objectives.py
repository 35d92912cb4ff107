"""What a loss multiplies the score by: the rules for importance ratios, and the KL estimators."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from tabpg.arrays import Floats
from tabpg.checks.formulas.advantages import traced
from tabpg.checks.formulas.rollout import Rollout, mean_within, total


class Surrogate(StrEnum):
    """How a loss uses the ratio ρ = π/π_old."""

    ON_POLICY = "no importance ratio"
    UNCLIPPED = "the importance ratio, unclipped"
    PPO = "PPO's clip"
    DUAL_CLIP = "PPO's clip with a dual clip"
    GSPO = "a clip on the geometric mean of the episode's ratios"
    CISPO = "a clipped importance weight on log π"


@dataclass(frozen=True)
class RatioRule:
    """The clip's range is 1 − `low` to 1 + `high`. `dual` is the ratio where a dual clip begins.

    >>> RatioRule(Surrogate.PPO).factors(np.array([0.5, 0.5, 1.5]), np.array([1, -1, 1])).tolist()
    [0.5, 0.0, 0.0]
    """

    surrogate: Surrogate
    low: float = 0.2
    high: float = 0.2
    dual: float = np.inf

    def factors(self, ratios: Floats, advantages: Floats) -> Floats:
        """The score's weight over the advantage. For GSPO, pass `sequence_ratios`."""
        if self.surrogate == Surrogate.ON_POLICY:
            return np.ones(len(ratios))
        if self.surrogate == Surrogate.UNCLIPPED:
            return ratios
        if self.surrogate == Surrogate.CISPO:
            return ratios.clip(1 - self.low, 1 + self.high)
        falls = (ratios >= 1 - self.low) & (ratios <= self.dual)
        return ratios * np.where(advantages > 0, ratios <= 1 + self.high, falls)


def sequence_ratios(rollout: Rollout, ratios: Floats) -> Floats:
    """At each step, the geometric mean of its episode's ratios."""
    return np.exp(mean_within(rollout.episode, np.log(ratios), rollout.mask))


class KL(StrEnum):
    """Ways to penalise KL(π ‖ reference), where k1 = log π − log reference at the action taken."""

    K2 = "k2 as a loss, or k1 detached and times log π"
    K1_PLUS_ONE = "k1 times the ratio as a loss"
    TO_GO = "k1 in the reward"
    EPISODE = "the episode's summed k1 in the reward"
    K3 = "k3 as a loss"
    K1 = "k1 as a loss"
    ABSOLUTE = "|k1| as a loss"

    @property
    def gradient_of(self) -> str:
        """What the term's expectation is the gradient of."""
        if self in (KL.K2, KL.K1_PLUS_ONE):
            return "the per-token KL(π ‖ reference), which ignores a token's effect on later ones"
        if self in (KL.TO_GO, KL.EPISODE):
            return "the per-sequence KL(π ‖ reference)"
        return "the per-token KL(reference ‖ π)" if self == KL.K3 else "no KL"

    def weights(self, rollout: Rollout, k1: Floats) -> Floats:
        """What multiplies each score in the penalty's gradient, at a ratio of 1.

        >>> KL.TO_GO.weights(Rollout.of([0, 0], [False, True]), np.array([1.0, 2.0])).tolist()
        [3.0, 2.0]
        """
        k1 = k1 * rollout.mask
        match self:
            case KL.K1_PLUS_ONE:
                return k1 + 1
            case KL.TO_GO:
                return traced(rollout, k1, rollout.gamma)
            case KL.EPISODE:
                return total(rollout.episode, k1)
            case KL.K3:
                return 1 - np.exp(-k1)
            case KL.K1:
                return np.ones(len(k1))
            case KL.ABSOLUTE:
                return np.sign(k1)
        return k1
