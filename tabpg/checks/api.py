"""The public checks. docs/checking.md describes their keywords, the batch and the verdict."""

from collections.abc import Callable, Iterable
from typing import Any

from tabpg.checks.collector import check_whole_collector
from tabpg.checks.judgement import check
from tabpg.checks.options import Options
from tabpg.checks.verdict import Verdict
from tabpg.errors import EstimatorError, suggest

_SHARED = (
    *("lam", "batch", "truncation", "holes", "tolerance"),
    *("mdp", "policy", "max_steps", "n", "seed"),
)
_FOR_LOSSES = ("clip", "entropy", "kl", "attached")
_POSITIONAL = ("expect", "layout", "time_major", "backend", "group", "gamma", "allow")
_OF_COLLECTORS = ("expect", "time_major", "gamma", "allow")


def check_advantages(
    fn: Callable[..., Any],
    expect: str = "unbiased",
    layout: str = "padded",
    time_major: bool = False,
    backend: str = "numpy",
    group: int | None = None,
    gamma: float | None = None,
    allow: Iterable[str] = (),
    **more: Any,
) -> Verdict:
    """Check `fn(batch)`, which gives a weight per step, or (weights, value targets).

    `expect` is "unbiased", or a formula: "returns", "gae", "rloo", "dr-grpo" or "grpo". `layout` is
    "padded", "packed", "flat" or "episode", and `backend` is "numpy", "torch" or "jax". `group` is
    the number of episodes per prompt, `gamma` pins the discount, and `allow` names intended faults.

    Further keywords: `lam` pins λ, `batch` is the number of episodes per call, `truncation=False`
    keeps cut episodes away, `holes=True` adds masked steps inside episodes, and `tolerance` is
    relative. `mdp`, `policy` and `max_steps` replace the probes; `n` and `seed` govern any sample.
    """
    given = expect, layout, time_major, backend or "numpy", group, gamma, allow
    return check(fn, _options("advantages", given, more, _SHARED))


def check_loss(
    fn: Callable[..., Any],
    expect: str = "unbiased",
    layout: str = "padded",
    time_major: bool = False,
    backend: str | None = None,
    group: int | None = None,
    gamma: float | None = None,
    allow: Iterable[str] = (),
    **more: Any,
) -> Verdict:
    """Check `fn(logits, batch)`, which gives a scalar to minimise. The backend is found if None.

    The keywords are those of `check_advantages`, and `expect` may also be "ppo". `clip` is its ε,
    `entropy` and `kl` are the coefficients of those terms, and with `attached=True` the advantages
    and values carry a gradient to the logits, so that `fn` has to detach them.
    """
    given = expect, layout, time_major, backend, group, gamma, allow
    options = _options("loss", given, more, _SHARED + _FOR_LOSSES)
    if options.attached and options.backend == "numpy":
        raise EstimatorError("NumPy can't detach anything. Drop attached, or use torch or jax.")
    return check(fn, options)


def check_gradient(
    fn: Callable[..., Any],
    expect: str = "unbiased",
    layout: str = "padded",
    time_major: bool = False,
    backend: str = "numpy",
    group: int | None = None,
    gamma: float | None = None,
    allow: Iterable[str] = (),
    **more: Any,
) -> Verdict:
    """Check `fn(theta, batch)`, which gives the mean gradient of the batch's episodes.

    On the probes the policy is softmax(theta[state]). The keywords are those of `check_advantages`.
    """
    given = expect, layout, time_major, backend or "numpy", group, gamma, allow
    return check(fn, _options("gradient", given, more, _SHARED))


def check_collector(
    fn: Callable[..., Any],
    expect: str = "gae",
    time_major: bool = False,
    gamma: float | None = None,
    allow: Iterable[str] = (),
    **more: Any,
) -> Verdict:
    """Check `fn(make_env, values, gamma, lam)`, which runs Gymnasium environments itself.

    `values` is the critic that it must use, one per observation. It gives the advantages of the
    steps that it took, or (advantages, value targets), as (environments, steps) in the order in
    which they were made. `expect` is "gae" or "returns". Further keywords: `lam`, `tolerance`.
    """
    given = expect, "packed", time_major, "numpy", None, gamma, allow
    _require_known("collector", more, ("lam", "tolerance"))
    return check_whole_collector(fn, Options("advantages", *given, **more))


def _options(
    level: str, given: tuple[Any, ...], more: dict[str, Any], known: tuple[str, ...]
) -> Options:
    _require_known(level, more, known)
    return Options(level, *given, **more)


def _require_known(level: str, more: dict[str, Any], known: tuple[str, ...]) -> None:
    named = _OF_COLLECTORS if level == "collector" else _POSITIONAL
    for key in sorted(more.keys() - set(known)):
        raise EstimatorError(
            f"check_{level} has no keyword {key!r}. {suggest(key, known + named, 30)}"
        )
