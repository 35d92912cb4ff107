"""The known faults. Each is a small change to the reference, in each of its usual forms."""

from itertools import product
from typing import Any, NamedTuple

UNEXPLAINED = "unexplained"
DROPPED_DISCOUNT = "gamma-t-dropped"

CAUSES = {
    "time-limit-as-termination": "A time limit is treated as termination, so a truncated step does "
    "not bootstrap. The fault may equally be the adapter's: see that it passes `terminated`, or "
    "`bootstrapped_rewards`, and not `done` alone.",
    "trace-through-truncation": "The trace runs on through a truncation. Stop it at `done`. The "
    "fault may equally be the adapter's, if it passes `terminated` where `done` belongs.",
    "trace-through-end": "The trace runs on through an episode's end, into what lies after it. "
    "Multiply it by 1 − done.",
    "trace-cut-early": "The trace is cut a step early, because end flags are read one step ahead. "
    "The fault may equally be the adapter's, if it passes end flags where start flags belong.",
    "bootstrap-from-reset-state": "A truncated step bootstraps from the state after the reset. Use "
    "the value of the true next state.",
    "bootstrap-from-state-before-action": "The bootstrap is from the state before the action. Use "
    "the value of the next state. The fault may equally be in what the adapter passes.",
    "bootstrap-where-both-flags": "A step bootstraps where both flags are set. Termination wins: "
    "bootstrap only where it is truncated and not terminated.",
    "no-terminal-mask": "There is no terminal mask, so a terminated step bootstraps. The fault may "
    "equally be the adapter's, if the function expects next values that are masked already.",
    "start-flags-as-end-flags": "Start flags are taken for end flags, as when dones[t] is read in "
    "place of dones[t + 1]. The fault may equally be the adapter's, if it passes `episode_starts` "
    "where `done` belongs.",
    "stale-last-value": "The last value of a row is stale or missing. Evaluate the critic after "
    "the last step. The fault may equally be the adapter's, if it doesn't pass `last_values`.",
    "rewards-a-step-late": "Rewards are a step late, or early: rewards[t] is what actions[t] "
    "earned. The fault may equally be the adapter's, if the function counts time differently.",
    "discounted-not-summed": "Rewards are discounted but never summed over the rest of the "
    "episode.",
    "lambda-ignored": "λ (lambda) is ignored. If the function supports one value, pin it with "
    "lam=.",
    "gamma-missing-from-trace": "γ (gamma) is missing from the trace. If the function has no "
    "discount by design, pin gamma=1.",
    "stale-value-targets": "The value targets are built from stale advantages. Add the values to "
    "the advantages just computed, before any normalising.",
    "action-dependent-baseline": "The baseline depends on the action, directly or through the next "
    "state. It may depend on the state and the time only.",
    "same-batch-baseline": "The baseline is fitted on the same batch that it is applied to, so it "
    "depends on each action. Leave the episode out, or use an earlier batch.",
    "bootstrap-from-padding": "The last step of a row bootstraps from padding. Use `next_values`, "
    "masked where the step terminated.",
    "return-reset-at-masked-tokens": "The return is reset at masked tokens inside an episode. "
    "Carry the sum across them.",
    "normalised-within-episode": "The weights are normalised within an episode, which can even "
    "reverse the gradient's sign.",
    "divided-by-group-deviation": "The weights are divided by the standard deviation of the group "
    "or the batch, which favours the prompts whose rewards vary least.",
    "divided-by-episode-length": "Each episode is divided by its own length, so long ones count "
    "for less. Divide by a constant.",
    "token-mean": "It takes a token mean per batch or micro-batch, and that divisor depends on the "
    "sample. Divide by a constant, such as the number of episodes.",
    "advantage-not-detached": "The advantage is not detached, so the gradient flows through it "
    "too.",
    "outer-product-broadcast": "Shape (N,) is broadcast against (N, 1), so every step meets every "
    "advantage.",
    "flipped-sign": "The sign is flipped, so it descends the return. The fault may equally be the "
    "adapter's: a loss is minimised, while weights and gradients point uphill.",
    "flipped-entropy-sign": "The sign of the entropy is flipped, so the bonus is a penalty.",
    "max-for-min-in-clip": "The clip takes the max where PPO takes the min.",
    "kl-estimate-as-loss": "A KL estimate is differentiated as a loss. The gradient of k1 has mean "
    "0, and k3's is that of KL(reference ‖ π). Use k2, or k1 detached and times the "
    "log-probability.",
    "undeclared-term": "There is an entropy bonus or a KL penalty other than the one declared. "
    "Give its coefficient as entropy= or kl=.",
}

# The faults that can make one episode's numbers depend on another's, in each of the two ways.
BATCH_STATISTICS = frozenset({"same-batch-baseline", "divided-by-group-deviation", "token-mean"})
LEAKS = frozenset(
    {
        *("trace-through-truncation", "trace-through-end", "trace-cut-early", "no-terminal-mask"),
        *("bootstrap-from-reset-state", "start-flags-as-end-flags", "rewards-a-step-late"),
    }
)


class Fault(NamedTuple):
    """`changes` are fields of a `Formula`. It can only arise in a check that has all of `needs`."""

    names: tuple[str, ...]
    changes: dict[str, Any]
    needs: frozenset[str]


def _forms(name: str, needs: str = "", **choices: Any) -> list[Fault]:
    """One fault for each way of choosing from the options that are lists."""
    lists = [value if isinstance(value, list) else [value] for value in choices.values()]
    return [
        Fault(
            tuple(name.split()), dict(zip(choices, values, strict=True)), frozenset(needs.split())
        )
        for values in product(*lists)
    ]


_EITHER = [False, True]
_EARLY = ["not next done", "not final done"]
_STALE = ["current", "first", "previous"]
_SHIFTS = [
    *("next", "next in episode", "next, wrapped"),
    *("previous", "previous in episode", "previous, wrapped"),
]
_PARTS = [
    *("call", "group", "parts 2", "parts 3", "parts 4"),
    *("rows 2", "rows 3", "rows 4", "rows 8", "rows 16", "strides 2"),
]
_OUTER = [
    f"{scope}: {power}"
    for scope in ("call", "call, all", "line", "line, all", "column, all")
    for power in range(2 if scope.endswith(", all") else 3)
]
_STARTS = "not episode_starts"
# dones[t] for dones[t + 1], where the last step has a branch of its own that is right.
_INNER_STARTS = "not inner episode_starts"
_FROM_PADDING: dict[str, Any] = {
    "needs": "padded",
    "shifted": True,
    "limit": "never",
    "last_value": ["", "zero"],
}

FAULTS: list[Fault] = [
    *_forms("time-limit-as-termination", limit="never"),
    *_forms("trace-through-truncation", trace="not terminated"),
    *_forms("trace-through-truncation", "padded", trace="not terminated", shifted=True),
    *_forms("trace-through-end", trace=["always", "not truncated", "not cut"]),
    *_forms("trace-through-end", "padded", trace="always", shifted=True),
    *_forms("trace-cut-early", trace=_EARLY[0], masked=_EITHER),
    *_forms("trace-cut-early", trace_stops=_EARLY[0]),
    *(
        form
        for flags in _EARLY
        for form in _forms("trace-cut-early", trace=flags, live=flags, shifted=True)
    ),
    *_forms("bootstrap-from-reset-state", "unpadded", limit_value="following"),
    *_forms("bootstrap-from-reset-state", "padded", limit_value="first"),
    *_forms("bootstrap-from-state-before-action", limit_value="current"),
    *_forms("bootstrap-from-state-before-action", ahead="current"),
    *_forms("bootstrap-where-both-flags", both_flags=True),
    *_forms("no-terminal-mask", live="not truncated", both_flags=True),
    *_forms("no-terminal-mask", live="not cut"),
    *_forms("no-terminal-mask", "unpadded", live=["not cut", "always"], shifted=True),
    *_forms(
        "no-terminal-mask trace-through-end", live="not cut", trace=["always", "not truncated"]
    ),
    *_forms("start-flags-as-end-flags", trace=_STARTS, masked=_EITHER),
    *_forms("start-flags-as-end-flags", live=_STARTS, limit="never", trace=["not done", _STARTS]),
    *_forms(
        "start-flags-as-end-flags",
        "padded",
        live=_STARTS,
        limit="never",
        trace=_STARTS,
        masked=True,
    ),
    *_forms(
        "start-flags-as-end-flags",
        live=_STARTS,
        trace=_STARTS,
        shifted=True,
        limit=["cut", "never"],
    ),
    *_forms("start-flags-as-end-flags", live=_INNER_STARTS, trace=_INNER_STARTS, shifted=True),
    *_forms("stale-last-value", last_value=_STALE, last_covers_limit=_EITHER),
    *_forms("stale-last-value", "batched", last_value="zero", last_covers_limit=_EITHER),
    *_forms("stale-last-value", "padded", limit_value="current"),
    *_forms("rewards-a-step-late", rewards=[*_SHIFTS, "left out"]),
    *_forms("rewards-a-step-late", "batched unpadded", rewards=["next", "previous"], shifted=True),
    *_forms("discounted-not-summed", summing=["one step", "by step", "by step and lam"]),
    *_forms("discounted-not-summed", "unpadded", summing="by column"),
    *_forms("discounted-not-summed", "returns", summing="none"),
    *_forms("lambda-ignored", "formula", lam=[1.0, 0.0, 0.95, 0.9, 0.97]),
    *_forms("gamma-missing-from-trace", trace_gamma=False),
    *_forms(
        "action-dependent-baseline", baseline=["next values", "live next values", "look-ahead"]
    ),
    *_forms("same-batch-baseline", "coupled", baseline=["call", "call, all", "group"]),
    *_forms("same-batch-baseline", "coupled", baseline=["column", "column, all", "state"]),
    *_forms(
        "same-batch-baseline divided-by-group-deviation",
        "coupled",
        baseline="call",
        deviation="call",
        ddof=[0, 1],
    ),
    *_forms("bootstrap-from-padding", "padded", limit_value="following"),
    *_forms("bootstrap-from-padding", live="not terminated", **_FROM_PADDING),
    *_forms("bootstrap-from-padding", live="always", trace=["not done", "always"], **_FROM_PADDING),
    *_forms("return-reset-at-masked-tokens", "holes", trace_stops=["next mask", "mask"]),
    *_forms("return-reset-at-masked-tokens", "holes", trace_stops="next mask", live="next mask"),
    *_forms("normalised-within-episode", centre=["episode", "episode, all"]),
    *_forms(
        "normalised-within-episode", centre=["episode", ""], own_deviation="episode", ddof=[0, 1]
    ),
    *_forms(
        "normalised-within-episode",
        "padded",
        centre="episode, all",
        own_deviation="episode, all",
    ),
    *_forms("divided-by-group-deviation", "coupled", deviation="totals"),
    *_forms("divided-by-group-deviation", "coupled", deviation=["call", "group"], ddof=[0, 1]),
    *_forms("divided-by-episode-length", divisor="length"),
    *_forms("divided-by-episode-length", "holes", divisor="span"),
    *_forms("token-mean", "coupled", divisor=_PARTS),
    *_forms("outer-product-broadcast", "reduced", outer=_OUTER),
    *_forms("flipped-entropy-sign", "entropy", entropy_sign=-1),
    *_forms("max-for-min-in-clip", "ppo", clip="max"),
    *_forms("kl-estimate-as-loss", "kl", kl=["k1 as loss", "k3 as loss"]),
]
