"""What a check is asked to do."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tabpg.arrays import flag, floats, fraction, whole
from tabpg.checks.diagnosis.findings import FAULTS, PRACTICES
from tabpg.checks.formulas.algorithms import ALGORITHMS, Algorithm
from tabpg.checks.formulas.objectives import Surrogate
from tabpg.errors import EstimatorError, TooLargeError, suggest
from tabpg.estimators.custom import BACKENDS, check_layout

DISTRIBUTIONS = ("categorical", "normal", "tanh-normal")
SCALE_NAMES = ("1/T", "B", "B/T", "(K-1)/K", "K/(K-1)", "1/K", "K")
SCALE_NAMES += tuple(f"(K-1)/K × {name}" for name in SCALE_NAMES[:3])  # type: ignore[assignment]
DEFAULT_GROUP = 4
_LIMITS = {"group": 4096, "batch": 4096, "heads": 16, "n": 10**8, "max_steps": 10**8}
_FLAGS = ("time_major", "truncation", "holes", "attached", "off_policy", "action_mask", "strict")
_SPELLINGS = {
    "pytorch": "torch",
    "v-trace": "vtrace",
    "dual-clip-ppo": "dual-clip",
    "reinforce-plus-plus": "reinforce++",
    "lambda-returns": "lambda-return",
    "n-step-returns": "n-step",
}


@dataclass(frozen=True, eq=False)
class Options:
    """The keywords of the checks, each in its one stored form. docs/checking.md explains them."""

    level: str
    expect: str | Callable[..., Any] = "unbiased"
    layout: str = "padded"
    time_major: bool = False
    backend: str | None = "numpy"
    group: int | None = None
    gamma: float | None = None
    allow: tuple[str, ...] = ()
    lam: float | None = None
    batch: int | None = None
    truncation: bool = True
    holes: bool = False
    tolerance: float | None = None
    scale: float | str | None = None
    strict: bool = False
    off_policy: bool = False
    kl: float = 0.0
    mdp: Any = None
    policy: Any = None
    max_steps: int | None = None
    n: int | None = None
    seed: int = 0
    clip: tuple[float, float] | None = None
    entropy: float = 0.0
    attached: bool = False
    distribution: str = "categorical"
    temperature: float = 1.0
    action_mask: bool = False
    heads: int | None = None

    def __post_init__(self) -> None:
        check_layout(self.layout, self.time_major)
        vars(self).update({key: _checked(key, value) for key, value in vars(self).items()})
        if self.algorithm.grouped and not self.group:
            vars(self)["group"] = DEFAULT_GROUP
        if self.expect == "vtrace":
            vars(self)["off_policy"] = True
        categorical_only = self.temperature != 1 or self.action_mask or self.heads
        refusals = {
            f"expect={self.expect!r} describes a loss. Use check_loss, or expect="
            f"{'grpo' if self.group else 'gae'!r}.": (
                self.algorithm.is_loss and self.level != "loss"
            ),
            "A call in the episode layout holds one episode, so it can't hold a group. Use another "
            "layout, or truncation=False in place of group.": (
                self.layout == "episode" and self.group
            ),
            f"batch is {self.batch}; it must be a multiple of the group's size, {self.group}.": (
                self.batch and self.batch % (self.group or 1)
            ),
            "policy and max_steps belong to a model of your own. Give mdp too.": (
                self.mdp is None and (self.policy is not None or self.max_steps)
            ),
            "Only the probes have holes. Drop either holes or mdp.": (
                self.mdp is not None and self.holes
            ),
            "max_steps cuts episodes, which group and truncation=False rule out. Give the model a "
            "horizon instead.": self.max_steps and not self.cuts,
            "NumPy can't detach anything. Drop attached, or use torch or jax.": (
                self.attached and self.backend == "numpy"
            ),
            "temperature, action_mask and heads belong to distribution='categorical'.": (
                self.continuous and categorical_only
            ),
        }
        for message in (message for message, holds in refusals.items() if holds):
            raise EstimatorError(message)

    @property
    def algorithm(self) -> Algorithm:
        """For a reference function, the one that accepts any sound formula."""
        return ALGORITHMS[self.expect if isinstance(self.expect, str) else "unbiased"]

    @property
    def surrogates(self) -> tuple[Surrogate, ...]:
        """The accepted uses of the ratio."""
        barred = Surrogate.ON_POLICY if self.off_policy else None
        return tuple(each for each in self.algorithm.surrogates if each != barred)

    @property
    def cuts(self) -> bool:
        """Whether the function may see an episode that still has a future."""
        return self.truncation and not self.group

    @property
    def on_prompts(self) -> bool:
        """Whether the probes are token trees, which pay at the end and have no discount."""
        timed = ("gae", "returns", "lambda-return", "n-step", "vtrace")
        return bool(self.group) and self.expect not in timed

    @property
    def continuous(self) -> bool:
        return self.distribution != "categorical"

    @property
    def plain_logits(self) -> bool:
        """Whether the function's input is the log-probabilities of the model's own policy."""
        return not (self.continuous or self.action_mask or self.heads or self.temperature != 1)


def names_in(allow: Any) -> list[str]:
    """`allow` may be one name, several or None."""
    if isinstance(allow, Iterable) and not isinstance(allow, str):
        return list(allow)
    return [] if allow is None else [allow]


def _checked(key: str, value: Any) -> Any:
    match key:
        case "expect":
            return value if callable(value) else _word(value, key, tuple(ALGORITHMS))
        case "distribution":
            return _word(value, key, DISTRIBUTIONS)
        case "allow":
            return tuple(_word(name, "fault", (*FAULTS, *PRACTICES)) for name in names_in(value))
        case _ if key in _FLAGS:
            return flag(value, key, EstimatorError)
        case "entropy" | "kl":
            return _number(value, key, positive=False)
        case "temperature":
            return _number(value, key, positive=True)
        case "seed":
            return whole(value, key, 0, EstimatorError)
        case _ if value is None:
            return None
        case "scale":
            if isinstance(value, str) and value not in SCALE_NAMES:
                names = ", ".join(SCALE_NAMES)
                raise EstimatorError(f"scale is {value!r}; give a number, or one of {names}.")
            return value if isinstance(value, str) else _number(value, key, positive=True)
        case "backend":
            return _word(value, key, BACKENDS)
        case "gamma" | "lam":
            return fraction(value, key, EstimatorError)
        case "tolerance" if not 0 < fraction(value, key, EstimatorError) <= 0.05:
            raise EstimatorError(f"tolerance is {value!r}; it must be above 0 and at most 0.05.")
        case _ if key in _LIMITS:
            count = whole(value, key, 2 if key in ("group", "heads") else 1, EstimatorError)
            if count > _LIMITS[key]:
                raise TooLargeError(f"{key} is {count:,}; a check takes up to {_LIMITS[key]:,}.")
            return count
        case "clip":
            sides = floats(value, key, EstimatorError)
            if sides.shape not in ((), (2,)) or not (sides > 0).all() or sides.flat[0] > 1:
                raise EstimatorError(
                    f"clip is {value!r}; give a number between 0 and 1, or two as (low, high)."
                )
            return tuple(np.broadcast_to(sides, 2).tolist())
    return value


def _number(value: Any, what: str, positive: bool) -> float:
    number = floats(value, what, EstimatorError)
    if number.ndim or number < 0 or (positive and number == 0):
        least = "above 0" if positive else "0 or more"
        raise EstimatorError(f"{what} is {value!r}; it must be one number, {least}.")
    return float(number)


def _word(value: Any, what: str, known: tuple[str, ...]) -> str:
    word = re.sub(r"[\s_]+", "-", str(value).strip().lower())
    word = _SPELLINGS.get(word, word)
    if word not in known:
        raise EstimatorError(f"{what} is {value!r}, which is not known. {suggest(word, known, 40)}")
    return word
